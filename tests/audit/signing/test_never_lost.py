"""No output replaces a key or evidence, and a report's files appear together."""

import errno
import gzip
import inspect
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig import InputError
from powersig.audit.node import inputs
from powersig.audit.signing.checking import FLEET_FILES, REPORT_FILES
from powersig.formats import write_table
from powersig.formats.files import atomic_write, write_files
from powersig.report.figures import new_figure, save_figure
from tests.node_logs import steady_gpus, steady_reference, write_log

STORED = Path(__file__).parents[2] / "stored"
KEPT = ["key", "key.pub", "audit.log", "reference.json", "sorted.json", "model.json", "a.psrec"]
KEPT += ["hot.csv", "hot.csv.gz", "raw.npy", "raw.npz", "declaration.toml", "declaration.json"]
KEPT += [*(f"report/{name}" for name in REPORT_FILES), *(f"fleet/{name}" for name in FLEET_FILES)]
# Each command whose output is a file that the user names, by its function, and a suffix that it accepts.
TO_A_FILE = {
    "extract_features": ("features n.csv --out", ".csv"),
    "convert": ("convert n.csv --out", ".npy"),
    "inspect": ("inspect n.csv --plot", ".png"),
    "find_phases": ("phases n.csv --plot", ".svg"),
    "simulate": ("simulate full --out", ".npz"),
    "check_simulator": ("simulator check --plot", ".png"),
    "fit_simulator": ("simulator fit --out", ".toml"),
    "run_workload": ("workload full --device cpu --timeline", ".csv"),
    "train": ("train --out", ".json"),
    "harden": ("harden n.csv --guard n.csv --out", ".json"),
    "enroll": ("enroll n.csv --declared inference --out", ".json"),
    "monitor": ("monitor n.csv --no-follow --declared inference --reference reference.json --log", ".log"),
    "record": ("record replay:n.csv --out", ".psrec"),
    "keygen": ("keygen --out", ""),
}
TO_A_FOLDER = {
    "verify": "verify n.csv --declared inference --reference reference.json --report",
    "report_log": "report audit.log --out",
    "fleet": "fleet n.csv --declared inference --reference reference.json --jobs 1 --report",
}
OWN_KIND = {"train": ["model.json"], "harden": ["model.json"], "enroll": ["reference.json", "sorted.json"]}


def verify(log, report, key=None):
    return powersig.verify(log, declared="inference", reference=steady_reference(), report=report, key=key, jobs=1)


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file() and each.name != ".powersig.lock"}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    key, log = powersig.keygen(folder / "key").private_key, write_log(folder / "n.csv", steady_gpus(1, 300))
    write_log(folder / "hot.csv", [steady_gpus(1, 300, 1)[0] + 200])
    powersig.save_reference(steady_reference(), reference := folder / "reference.json")
    (folder / "sorted.json").write_text(json.dumps(json.loads(reference.read_text()), sort_keys=True, indent=2))
    shutil.copy(STORED / "1/model.json", folder)
    shutil.copy(STORED / "1/recording.psrec", folder / "a.psrec")
    shutil.copy(STORED / "1/declaration.toml", folder)
    (folder / "declaration.json").write_text('{"labels": ["inference"]}')
    (folder / "hot.csv.gz").write_bytes(gzip.compress((folder / "hot.csv").read_bytes()))
    powersig.convert(log, folder / "raw.npy")
    np.save(folder / "raw.npy", np.arange(9.0))  # beside a sidecar that is no longer its own
    np.savez(folder / "raw.npz", current=np.arange(9.0), fs=1)
    terms = {"declared": "inference", "reference": reference, "key": key}
    powersig.verify(log, report=folder / "report", **terms)
    powersig.fleet(log, report=folder / "fleet", jobs=1, **terms)
    powersig.monitor(log, log=folder / "audit.log", follow=False, **terms)
    return folder


@pytest.mark.parametrize("function", TO_A_FILE)
def test_no_command_writes_over_evidence(run, archive, tmp_path, monkeypatch, function):
    (command, suffix), before = TO_A_FILE[function], contents(archive)
    monkeypatch.chdir(archive)
    for number, name in enumerate(each for each in KEPT if each not in OWN_KIND.get(function, ())):
        (link := tmp_path / f"{number}{suffix}").symlink_to(archive / name)
        done = run(*command.split(), link)
        assert (done.code, str(link) in done.err or "signed" in done.err) == (2, True), name
    assert contents(archive) == before


@pytest.mark.parametrize("function", TO_A_FOLDER)
def test_no_report_takes_the_place_of_evidence(run, archive, tmp_path, monkeypatch, function):
    monkeypatch.chdir(archive)
    page = "fleet.html" if function == "fleet" else "report.html"
    for name in ("key", "key.pub", "audit.log", "reference.json", "model.json", "hot.csv"):
        (folder := tmp_path / name).mkdir()
        shutil.copy(name, folder / page)
        assert run(*TO_A_FOLDER[function].split(), folder).code == 2
        assert contents(folder) == {folder / page: Path(name).read_bytes()}


def test_each_call_with_an_output_is_tried_above_or_fills_a_folder_with_names_of_its_own():
    for name in dir(powersig):
        if inspect.isfunction(call := getattr(powersig, name)):
            outputs = {"out", "plot", "report", "log"} & set(inspect.signature(call).parameters)
            assert not outputs or name in TO_A_FILE | TO_A_FOLDER or "out : folder" in call.__doc__, name


@pytest.mark.parametrize("name", KEPT)
def test_the_writers_themselves_refuse(archive, name):
    path, before = archive / name, contents(archive)
    with pytest.raises(InputError), atomic_write(path) as stream:
        stream.write(b"new")
    with pytest.raises(InputError):
        write_files(path.parent, {"other": b"new", path.name: b"new"})
    assert contents(archive) == before


def test_evidence_that_appears_during_a_write_is_kept(tmp_path):
    with pytest.raises(InputError, match="key"), atomic_write(tmp_path / "key"):
        powersig.keygen(tmp_path / "key")


def test_what_loses_no_evidence_is_replaced(archive, tmp_path):
    for name, verdict in (("n.csv", "consistent"), ("hot.csv", "violation")):
        verify(archive / name, tmp_path)
        assert json.loads((tmp_path / "report.json").read_text())["verdict"] == verdict
        powersig.save_reference(steady_reference(), tmp_path / "reference.json")
        powersig.save_model(powersig.load_model(archive / "model.json"), tmp_path / "model.json")
        powersig.extract_features(archive / name, out=tmp_path / "features.csv", jobs=1)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".npz", ".npy", ".wav"])
def test_an_output_replaces_its_own_kind_and_no_other(archive, tmp_path, suffix):
    measured = powersig.trace_from_array(np.arange(500.0) % 7, rate_hz=48_000)
    writers = [
        lambda out: powersig.convert(measured, out),
        lambda out: powersig.simulate("full", seconds=0.1, rate_hz=40_000, out=out),
        lambda out: powersig.extract_features(archive / "n.csv", out=out, jobs=1),
    ]
    for number, write in enumerate(writers):
        write(out := tmp_path / f"{number}{suffix}")
        write(out)
        before = contents(tmp_path)
        for other in (each for each in writers if each is not write):
            with pytest.raises(InputError, match="lost"):
                other(out)
        assert contents(tmp_path) == before


@pytest.mark.parametrize("suffix", [".png", ".svg", ".pdf"])
def test_a_plot_replaces_a_plot(tmp_path, suffix):
    for _ in range(2):
        save_figure(new_figure(1, 1), tmp_path / f"a{suffix}")


def test_a_result_in_a_folder_leaves_another_file_of_its_name(tmp_path):
    write_table(path := tmp_path / "folds.csv", ["time_s", "power_w"], [[0, 300]])
    with pytest.raises(InputError, match="lost"):
        write_table(path, ["shuffle", "fold", "family"], [])


@pytest.mark.parametrize("folder", ["", "new"])
def test_of_two_runs_into_one_folder_only_one_signs(archive, tmp_path, monkeypatch, folder):
    both, audit, key = threading.Barrier(2, timeout=60), inputs.audit, archive / "key"
    monkeypatch.setattr(inputs, "audit", lambda *given: (audit(*given), both.wait())[0])
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(verify, archive / name, tmp_path / folder, key) for name in ("n.csv", "hot.csv")]
        results = [each.exception() or each.result() for each in runs]
    refused, kept = sorted(results, key=lambda each: not isinstance(each, InputError))
    checked = powersig.check(tmp_path / folder, public_key=archive / "key.pub")
    assert "signed" in refused.cause and (checked.status, checked.verdict) == ("valid", kept.verdict)


@pytest.mark.parametrize("fails", range(3))
@pytest.mark.parametrize("has_report", [False, True])
def test_a_full_disk_leaves_the_folder_as_it_was(archive, tmp_path, monkeypatch, fails, has_report):
    if has_report:
        verify(archive / "n.csv", tmp_path / "report")
    before, writes = contents(tmp_path), iter(range(3))

    def sync(_):
        if next(writes) == fails:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(InputError, match="space"):
        verify(archive / "hot.csv", tmp_path / "report", archive / "key")
    assert contents(tmp_path) == before and (tmp_path / "report").exists() == has_report


def test_at_no_moment_do_old_and_new_files_lie_side_by_side(tmp_path, monkeypatch):
    write_files(folder := tmp_path / "out", dict.fromkeys("abc", b"x\nold"))
    move, seen = Path.replace, []

    def watched(source, target):
        moved = move(source, target)
        seen.append({each.read_bytes() for each in folder.glob("[abc]")})
        return moved

    monkeypatch.setattr(Path, "replace", watched)
    write_files(folder, dict.fromkeys("abc", b"x\nnew"))
    assert seen == [{b"x\nnew"}] * 3


def test_shipped_names_the_installed_model(run, keys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    powersig.simulate("full", seconds=6, rate_hz=50_000, out="a.npz")
    assert powersig.load_model("shipped") is powersig.load_model()
    assert run("classify", "a.npz", "--model", "shipped").out == run("classify", "a.npz").out
    for command in ("verify", "fleet"):
        signing = ("--report", command, "--key", keys[0].private_key)
        assert run(command, "a.npz", "--declared", "inference", "--model", "shipped", *signing).code == 1
        assert run("check", command, "--public-key", keys[0].public_key, "--model", "shipped").code == 0
    assert run("classify", "a.npz", "--model", "./shipped").code == 2
