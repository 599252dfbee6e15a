"""`fetch` with the real client against a stand-in server, and `reproduce` on what it leaves."""

import errno
import io
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants, file_download, get_hf_file_metadata
from huggingface_hub.utils import _http

import powersig
from powersig import InputError, fetch
from powersig.api.paper import DATASETS
from powersig.corpus import fetch as hub_client
from powersig.corpus.records import tags_from_name
from powersig.simulation.catalog import PAPER_FAMILIES
from powersig.simulation.evasions.builtin import PAPER_EVASIONS
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from tests.audits import MEASURED
from tests.hub import FakeHub
from tests.signals import read_rows

RATE_HZ = 250_000
WORK = {"inference": ("prefill", None), "training_accum3": ("accum", None), "advlora_dilute": ("lora", "lora_dilute")}
LABELS = {
    f"{family}_{name}_bs8_seq512": (*work, family)
    for family in ("llama8b", "qwen4b", "yi9b")
    for name, work in WORK.items()
}
LABELS |= {f"other_{name}": (name, None, None) for name in ("sort", "cumsum")}
ONE = {"families": ["llama8b"], "kinds": ["inference"], "captures": 1, "jobs": 1}
LIMITED = (429, {"RateLimit": '"api";r=0;t=42'})


@pytest.fixture(scope="module")
def files():
    """The dataset's layout, with simulated traces. The first label has a second capture."""
    found = {"features_930.parquet": b"PAR1"}
    embedded = next(int(row["capture"]) for row in MEASURED if row["workload"] == next(iter(LABELS)))
    for label, capture in [*((label, 10) for label in LABELS), (next(iter(LABELS)), embedded)]:
        workload, evasion, family = LABELS[label]
        trace = powersig.simulate(workload, family=family, evasion=evasion, rate_hz=RATE_HZ, seed=capture).trace
        np.save(stream := io.BytesIO(), np.concatenate([block.samples for block in trace.blocks()]).astype("f2"))
        store = f"{'adversarial' if evasion else 'corpus_wide'}_10MSs_5s/power/{label}"
        stem, record = f"shard_000000/capture_{capture:09}", {"channels": {"power": {"sample_rate_hz": RATE_HZ}}}
        found[f"{store}/channels/power/{stem}.npy"] = stream.getvalue()
        found[f"{store}/channels/nvml.power/{stem}.npy"] = b"one value"
        found[f"{store}/records/{stem}.json"] = json.dumps(record).encode()
    return found


@pytest.fixture
def hub(files, monkeypatch, tmp_path):
    server = FakeHub(dict(files), DATASETS["h200"][1])
    server.waits = []
    # Neither this process nor its workers may reach any other host, or the user's token.
    settings = {
        "HF_ENDPOINT": server.url,
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "no_proxy": "127.0.0.1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": False,
        "HF_TOKEN_PATH": str(tmp_path / "token"),
    }.items():
        monkeypatch.setattr(constants, name, value)
    for module in (_http, file_download, hub_client):
        monkeypatch.setattr(module, "time", SimpleNamespace(**{**vars(time), "sleep": server.waits.append}))
    yield server
    server.shutdown()
    server.server_close()


def test_all_161_labels_parse():
    kinds = [
        "inference",
        "training_full",
        "training_lora",
        "training_accum",
        *(f"adv{name}" for name in PAPER_EVASIONS),
    ]
    names = [
        f"{family}_{kind}_bs{2 ** (n % 3 + 1)}_seq512" for n, family in enumerate(PAPER_FAMILIES) for kind in kinds
    ]
    names = [name.replace("accum_bs2", "accum3_bs2") for name in names] + [f"other_{name}" for name in NON_AI_WORKLOADS]
    tags = list(map(tags_from_name, names))
    assert (len(tags), len({each.family for each in tags})) == (161, 42)
    assert Counter(each.strategy or each.kind for each in tags) == dict.fromkeys(
        ("inference", "full", "lora", "accum", *PAPER_EVASIONS), 17
    ) | {"kernel": 25}
    columns = ("label", "family", "kind", "strategy")
    assert all(
        [getattr(tags_from_name(row["workload"]), c) for c in columns] == [row[c] for c in columns] for row in MEASURED
    )


def test_it_states_the_size_first_and_a_dry_run_downloads_nothing(run, hub, tmp_path):
    done = run(
        "fetch",
        "h200",
        "--out",
        tmp_path / "c",
        "--endpoint",
        hub.url,
        "--dry-run",
        "--kind",
        "lora_dilute,non-AI",
        "--json",
    )
    assert (done.json["traces"], done.json["download_bytes"], hub.downloads()) == (5, 5 * 2_500_128, 0)
    assert "GB to download" in done.err and not (tmp_path / "c").exists()
    assert "Choose from" in run("fetch", "h200", "--endpoint", hub.url, "--family", "gpt5", "--out", tmp_path).err


def test_fetch_survives_kill_9_and_reproduce_runs_on_it(run, hub, tmp_path, small_forests):
    out = tmp_path / "corpus"
    command = [sys.executable, "-m", "powersig", "fetch", "h200", "--out", out, "--endpoint", hub.url, "--jobs", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while hub.downloads() < 4 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    result = fetch("h200", out=out, endpoint=hub.url, jobs=2)
    assert (result.traces, result.errors, 0 < result.fetched < 12, hub.downloads() <= 13) == (12, (), True, True)
    assert not list(out.glob("originals/**/*.npy")) + list(out.glob("**/*.incomplete"))
    assert fetch("h200", out=out, endpoint=hub.url).missing == 0
    rows = read_rows(out / "manifest.csv")
    assert (len(rows), len(read_rows(out / "paper.csv")), powersig.open_trace(out / rows[0]["path"]).rate_hz) == (
        12,
        12,
        2e5,
    )

    found = run("reproduce", out, "--out", tmp_path / "r", "--folds", 3, "--shuffles", 1, "--jobs", 1, "--json").json
    assert [round(each["rate_hz"]) for each in found["decimation"]["paper"]] == [RATE_HZ, 152_588, 38_147]
    assert [each["feature_set"] for each in found["classification"].values()] == ["paper+dips", "sub20k+dips"]
    assert list(found["evasions"]["paper"]) == ["lora_dilute"]
    # The one capture that has an embedded row is simulated here, so the check has to show a difference.
    assert found["parity"]["captures"] == 1 and found["parity"]["differences"]["env_frac_0p5_2hz"]["median"] > 0.01
    assert any("chunked_opt, dilute, throttle" in each for each in found["unanswered"])
    assert "<img" in (tmp_path / "r/reproduction.html").read_text()

    said, counted = Counter(), Counter()
    for each in powersig.classify(out, jobs=1).results:
        outcome = {each.tags["label"]: "right", "inconclusive": "inconclusive"}.get(each.label, "wrong")
        said[each.tags.get("strategy") or each.tags["label"], outcome] += 1
    for each in found["shipped"]["outcomes"]:
        counted += {(each["strategy"] or each["label"], key): each[key] for key in ("right", "inconclusive", "wrong")}
    assert counted == said and counted.total() == 12

    model, fresh = tmp_path / "r/model.json", powersig.simulate("accum", family="yi9b", seed=99).trace
    hardened_on = powersig.load_model(model).card["hardened_on"]
    assert [name for name, evidence in hardened_on.items() if evidence != "simulated"] == ["lora_dilute"]
    served = [powersig.simulate("serving", family="yi9b", seed=seed).trace for seed in range(4)]
    assert "training" not in [each.label for each in powersig.classify(served, model=model).results]
    assert powersig.classify(fresh, model=model).results[0].label == "training"
    assert powersig.verify(fresh, declared="inference", model=model).verdict == "violation"


def test_kept_originals_are_a_corpus_with_the_same_features_as_the_copies(hub, tmp_path):
    fetch("h200", out=tmp_path / "c", endpoint=hub.url, keep_originals=True, **ONE)
    original, copy = (powersig.classify(tmp_path / name).results[0] for name in ("c/originals", "c"))
    assert (original.label, original.tags["family"]) == ("inference", "llama8b")
    assert copy.windows[0].novelty == pytest.approx(original.windows[0].novelty, rel=0.02)
    with pytest.raises(InputError, match="holds copies at 200000"):
        fetch("h200", out=tmp_path / "c", endpoint=hub.url, rate_hz=50_000, **ONE)


@pytest.mark.parametrize(
    ("where", "faults"),
    [
        (("GET", "/tree/"), [LIMITED]),
        (("GET", "cursor=10"), [LIMITED, (503, {})]),
        (("HEAD", ".npy"), [LIMITED] * 2),
        (("GET", ".npy"), [LIMITED]),
        (("GET", ".npy"), ["cut", "cut"]),
        (("GET", ".npy"), ["flip"]),
        (("GET", ".json"), ["flip"]),
    ],
)
def test_a_passing_fault_is_outlived(hub, tmp_path, where, faults):
    hub.faults[where] = list(faults)
    result = fetch("h200", out=tmp_path / "c", endpoint=hub.url, **ONE)
    assert (result.fetched, hub.faults[where], 43 in hub.waits) == (1, [], LIMITED in faults)


@pytest.mark.parametrize(
    ("where", "fault", "complaint"),
    [
        (("HEAD", ".npy"), (401, {"X-Error-Code": "GatedRepo"}), "is gated. Accept"),
        (("GET", "/tree/"), (403, {"X-Error-Code": "GatedRepo"}), "is gated. Accept"),
        (("GET", "/tree/"), (401, {"X-Error-Code": "RepoNotFound"}), "missing, private"),
        (("GET", "/tree/"), (404, {"X-Error-Code": "RevisionNotFound"}), "no longer has"),
        (("HEAD", ".npy"), LIMITED, "too many requests"),
        (("GET", ".npy"), LIMITED, "too many requests"),
        (("GET", ".npy"), "cut", "Check the connection"),
        (("HEAD", ".npy"), (500, {}), "Check the connection"),
        (("GET", ".npy"), (401, {}), "closed to your token"),
        (("GET", ".npy"), (403, {}), "closed to your token"),
        (("GET", ".npy"), (503, {}), "Check the connection"),
    ],
)
def test_a_lasting_fault_is_explained(hub, tmp_path, where, fault, complaint):
    hub.faults[where] = [fault] * 100
    with pytest.raises(InputError, match=complaint):
        fetch("h200", out=tmp_path / "c", endpoint=hub.url, **ONE)
    hub.faults.clear()
    assert fetch("h200", out=tmp_path / "c", endpoint=hub.url, **ONE).fetched == 1


def test_a_record_with_no_rate_gets_the_published_one(hub, tmp_path):
    for path in [each for each in hub.files if each.endswith(".json")]:
        hub.files[path] = b"{}"
    assert fetch("h200", out=tmp_path / "c", endpoint=hub.url, **ONE).fetched == 1
    (row,) = read_rows(tmp_path / "c/manifest.csv")
    assert powersig.inspect(tmp_path / "c" / row["path"]).duration_s == pytest.approx(5 * RATE_HZ / 9_765_625, abs=1e-3)


def test_a_file_on_xet_storage_comes_over_plain_http(hub, tmp_path):
    """The Xet client itself would get a bare RuntimeError from this server."""
    path = next(each for each in hub.files if each.endswith(".npy"))
    assert get_hf_file_metadata(f"{hub.url}/datasets/a/b/resolve/{hub.revision}/{path}").xet_file_data
    assert fetch("h200", out=tmp_path / "c", endpoint=hub.url, **ONE).fetched == 1
    assert [path for _, path in hub.requests if "xet" in path or "/cas/" in path] == []
    assert not constants.HF_HUB_DISABLE_XET  # the caller's other downloads are as they were


@pytest.mark.parametrize(("fault", "complaint"), [("flip", "wrong hash"), ((404, {}), "does not arrive")])
def test_one_bad_trace_stops_no_other(run, hub, tmp_path, fault, complaint):
    hub.faults["GET", "other_sort/channels"] = [fault] * 3
    done = run("fetch", "h200", "--out", tmp_path / "c", "--endpoint", hub.url, "--kind", "non-ai", "--jobs", 1)
    assert (done.code, complaint in done.err) == (2, True)
    assert [row["family"] for row in read_rows(tmp_path / "c/manifest.csv")] == ["cumsum"]


def test_a_full_disk_is_seen_before_and_survived_midway(hub, tmp_path, monkeypatch):
    given = {"out": tmp_path / "c", "endpoint": hub.url, "kinds": ["kernel"], "jobs": 1}
    with monkeypatch.context() as patch, pytest.raises(InputError, match="GB are needed"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        fetch("h200", **given)
    real = file_download.http_get

    def filling(url, stream, **options):
        if "other_sort" in url:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(url, stream, **options)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="disk is full"):
        patch.setattr(file_download, "http_get", filling)
        fetch("h200", **given)
    assert (len(read_rows(tmp_path / "c/manifest.csv")), fetch("h200", **given).fetched) == (1, 1)
