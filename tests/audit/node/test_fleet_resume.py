"""A fleet that is killed and run again, and its signed summary."""

import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import powersig
from powersig import InputError, ReadOptions
from powersig.formats.files import locked_folder
from powersig.interop import plain
from powersig.report import fleet as fleet_run
from tests.node_logs import steady_gpus, write_log
from tests.signals import write_rows


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """`d` is `a` without its first poll, `b` breaks the claim, `c` has a file that is no log, and `e` has no file."""
    folder = tmp_path_factory.mktemp("site")
    known = [write_log(folder / f"known{seed}.csv", steady_gpus(1, 900, seed)) for seed in (7, 8, 9)]
    powersig.enroll(known, declared="inference", out=folder / "reference.json", jobs=1)
    (folder / "logs/c").mkdir(parents=True)
    write_log(folder / "logs/a.csv", first := steady_gpus(2, 600, 1))
    write_log(folder / "logs/b.csv", [each + 200 for each in steady_gpus(2, 600, 2)])
    write_log(folder / "logs/c/1.csv", steady_gpus(2, 600, 3))
    (folder / "logs/c/2.csv").write_text("The disk was full.\n")
    write_log(folder / "logs/d.csv", [each[1:] for each in first])
    paths = ["a.csv", "b.csv", "c", "d.csv", "e.csv"]
    write_rows(folder / "nodes.csv", [{"node": each[0], "path": f"logs/{each}", "rack": 1} for each in paths])
    return folder


@pytest.fixture
def site(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "site"))


@pytest.fixture
def examined(monkeypatch):
    """The first letter of each node that was examined."""
    audit, found = fleet_run.audit, []

    def noted(sources, *rest, **more):
        found.append(sources[0].name.partition("logs/")[2][0])
        return audit(sources, *rest, **more)

    monkeypatch.setattr(fleet_run, "audit", noted)
    return found


def fleet(site, out="out", **more):
    terms = {"declared": "inference", "reference": site / "reference.json", "jobs": 1}
    return powersig.fleet(site / "nodes.csv", report=site / out, **terms | more)


def interrupt(site, after=3, **more):
    def progress(task, done, _):
        if "Verifying" in task and done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fleet(site, progress=progress, **more)


def summary(folder):
    found = json.loads((folder / "fleet.json").read_text())
    return found | {"created": "", "reports": list(found["reports"])}


@pytest.mark.parametrize("is_signed", [False, True])
def test_a_resumed_fleet_gives_the_summary_of_an_unbroken_one(site, keys, examined, is_signed):
    key = keys[0].private_key if is_signed else None
    unbroken = fleet(site, "whole", key=key)
    interrupt(site, key=key)
    (left_over := site / "out/nodes/.powersig-0.tmp").mkdir()
    examined.clear()
    assert plain(fleet(site, key=key)) == plain(unbroken) and examined == ["d", "e"]
    assert summary(site / "out") == summary(site / "whole") and not left_over.exists()
    assert unbroken.copies == (("a", "d"),)
    copies = [
        (each.node, each.verdict, each.usage["inference"].low) for each in unbroken.nodes if "replay" in each.kinds
    ]
    assert sorted(copies) == [("a", "inconclusive", 0), ("d", "inconclusive", 0)]


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


def reword(path):
    path.write_text(path.read_text().replace('"violation"', '"consistent"'))


CHANGES = {
    "its log": (lambda site: cut(site / "logs/b.csv"), {}),
    "a cut page": (lambda site: cut(site / "out/nodes/b/report.html"), {}),
    "an edited verdict": (lambda site: reword(site / "out/nodes/b/report.json"), {}),
    "no JSON": (lambda site: (site / "out/nodes/b/report.json").unlink(), {}),
    "the declaration": (None, {"declared": ["inference", "idle"]}),
    "the options": (None, {"options": ReadOptions(timezone="UTC")}),
    "the version": (None, {}),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_report_is_made_again_or_if_signed_is_kept(site, keys, examined, monkeypatch, name):
    (change, more), key, signed = CHANGES[name], keys[0].private_key, shutil.copytree(site, site.parent / "signed")
    interrupt(site, after=2)
    interrupt(signed, after=2, key=key)
    if name == "the version":
        monkeypatch.setattr(fleet_run, "__version__", "99")
    for each in (site, signed) if change else ():
        change(each)
    examined.clear()
    with pytest.raises(InputError, match="signed"):
        fleet(signed, key=key, **more)
    assert not examined
    fleet(site, **more)
    assert "".join(examined) == ("bcde" if change else "abcde")


def test_only_reports_that_this_key_signed_are_used(site, keys, examined):
    interrupt(site)
    examined.clear()
    interrupt(site, after=1, key=keys[0].private_key)
    assert examined == ["a", "b"]
    for key in (None, keys[1].private_key):
        with pytest.raises(InputError, match="signed"):
            fleet(site, key=key)


def test_no_summary_outlasts_the_reports_that_it_tells_of(site):
    fleet(site)
    interrupt(site, after=1, declared=["inference", "idle"])
    assert not list((site / "out").glob("fleet.*"))


def test_a_signed_summary_is_final_and_binds_each_report(run, site, keys):
    key, out = keys[0].private_key, site / "out"
    first, sealed = fleet(site, key=key), (out / "fleet.dsse.json").read_bytes()
    assert plain(fleet(site, key=key)) == plain(first)
    write_log(site / "logs/e.csv", steady_gpus(2, 600, 5))
    with pytest.raises(InputError, match="signed"):
        fleet(site, key=key)
    assert (out / "fleet.dsse.json").read_bytes() == sealed and not (out / "nodes/e").exists()
    done = run("check", out, "--public-key", keys[0].public_key, "--reference", site / "reference.json", "--json")
    assert (done.code, done.json["kind"], done.json["verdict"]) == (0, "fleet", "violation")
    assert powersig.check(out, public_key=keys[1].public_key).status == "invalid"
    for number, change in enumerate(
        [
            lambda own: reword(own / "fleet.json"),
            lambda own: cut(own / "fleet.html"),
            lambda own: (own / "fleet.dsse.json").unlink(),
            lambda own: (own / "nodes/b/report.dsse.json").unlink(),
            lambda own: shutil.rmtree(own / "nodes/b"),
            lambda own: shutil.copytree(own / "nodes/a", own / "nodes/b", dirs_exist_ok=True),
        ]
    ):
        change(own := shutil.copytree(out, site / str(number)))
        assert powersig.check(own, public_key=keys[0].public_key).status == "invalid", number


def test_no_report_names_an_absolute_path(site, original):
    fleet(site)
    shutil.copy(site / "logs/b.csv", site / "logs/c/a.csv")
    logs = [site / "logs/a.csv", site / "logs/c/a.csv", site / "none.csv"]
    powersig.fleet(logs, declared="inference", reference=site / "reference.json", report=site / "out/more", jobs=1)
    texts = [each.read_text() for each in (site / "out").rglob("*.*")]
    assert any("logs/c/2.csv" in each for each in texts)
    assert not any(original.parent.name in each for each in texts)


def test_a_folder_takes_one_fleet_at_a_time(site):
    with locked_folder(site / "out"), pytest.raises(InputError, match="in use"):
        fleet(site)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows hands no orphan on")
def test_workers_end_with_a_parent_that_is_killed():
    code = "import time, powersig.parallel as p\n"
    code += "p.run_all(time.sleep, [(0,), (60,), (60,)], task='', jobs=2, progress=print)"
    with subprocess.Popen([sys.executable, "-uc", code], stdout=subprocess.PIPE) as parent:
        for _ in range(2):
            parent.stdout.readline()
        workers = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    deadline = time.monotonic() + 20
    while (alive := [each for each in workers if is_alive(each)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    for each in alive:
        each.kill()
    assert len(workers) >= 2 and not alive


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
