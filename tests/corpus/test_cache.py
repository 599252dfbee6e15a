"""The feature cache: what it serves, what it must not serve, and what cannot break it."""

import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig import ReadOptions
from powersig.corpus import cache, extraction
from powersig.corpus.extraction import extract_sources
from powersig.corpus.sources import open_sources
from powersig.features.survey import SUB20K
from powersig.formats import write_trace
from tests.signals import work, write_rows

RATE = ReadOptions(rate_hz=40_000)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POWERSIG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def computed(folder, monkeypatch):
    """The sources whose samples were turned into features."""
    sources, extract = [], extraction.record

    def counted(entry, trace, *arguments, **options):
        sources.append(trace.source)
        return extract(entry, trace, *arguments, **options)

    monkeypatch.setattr(extraction, "record", counted)
    return sources


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "a.npy")


def save(path, seed=0):
    np.save(path, work(rate_hz=40_000, seconds=7, seed=seed).astype(np.float32))
    return path


def found(inputs, feature_set=SUB20K, options=RATE, **settings):
    return extract_sources(open_sources(inputs, options), feature_set, needed=(), **settings).outcomes


def uncached(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POWERSIG_CACHE", "off")
        return found(path)


def test_a_second_run_gives_the_same_without_computing(path, computed):
    fresh = uncached(path)
    assert fresh[0].windows[1].problem.kind == "too-short"
    assert found(path) == found(path) == fresh
    assert len(computed) == 2


def test_a_settled_file_is_not_even_hashed_again_and_an_edit_is_still_seen(path, computed, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLE_S", 0.0)
    first = found(path)
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_content_hash", None)
        assert found(path) == first
    time.sleep(0.05)
    shutil.copystat(path, stamp := save(path.with_name("stamp.npy")))
    shutil.copystat(stamp, save(path, seed=1))
    assert found(path) == uncached(path) != first


def test_a_copy_is_served_under_its_own_name_tags_and_evidence(path, computed, tmp_path):
    shutil.copy(path, tmp_path / "b.npy")
    rows = [
        {"path": "a.npy", "label": "training", "evidence": "simulated"},
        {"path": "b.npy", "label": "inference", "evidence": ""},
    ]
    first, second = found(write_rows(tmp_path / "manifest.csv", rows))
    assert len(computed) == 1 and first.windows == second.windows
    assert (Path(second.source).name, second.tags.label) == ("b.npy", "inference")
    assert (first.evidence, second.evidence) == ("simulated", "measured")


@pytest.mark.parametrize(
    "change",
    [
        {"feature_set": replace(SUB20K, version=2)},
        {"feature_set": SUB20K.with_window(2)},
        {"options": ReadOptions(rate_hz=50_000)},
        {"options": replace(RATE, start_s=1)},
        {"options": replace(RATE, coupling="dc")},
        {"hop_s": 1},
        {"cover_end": True},
    ],
)
def test_whatever_could_change_a_number_is_a_miss(path, computed, change):
    found(path)
    found(path, **change)
    assert len(computed) == 2


def test_an_edit_in_any_folder_of_the_code_is_a_miss(path, computed, tmp_path, monkeypatch):
    package = shutil.copytree(cache.PACKAGE, tmp_path / "code", ignore=shutil.ignore_patterns("__pycache__", "_data"))
    monkeypatch.setattr(cache, "PACKAGE", package)
    monkeypatch.setattr(cache, "_code", cache._code.__wrapped__)  # as a new process would see it
    one_of_each = {each.parent: each for each in package.rglob("*.py")}.values()
    assert found(path) == found(path) and len(computed) == 1
    for module in one_of_each:
        module.write_bytes(module.read_bytes() + b"# edited\n")
        found(path)
    assert len(computed) == 1 + len(one_of_each) > 10


def test_an_edited_sidecar_is_a_miss(tmp_path, folder):
    write_trace(powersig.trace_from_array(work(rate_hz=40_000), rate_hz=40_000), tmp_path / "a.npy")
    assert found(tmp_path / "a.npy", options=ReadOptions())[0].evidence == "measured"
    sidecar = tmp_path / "a.npy.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"evidence": "simulated"}))
    assert found(tmp_path / "a.npy", options=ReadOptions())[0].evidence == "simulated"


def test_a_file_that_changes_while_it_is_read_is_not_kept(path, folder, monkeypatch):
    extract = extraction.record
    monkeypatch.setattr(extraction, "record", lambda *a, **k: save(path, seed=1) and extract(*a, **k))
    found(path)
    assert not list(folder.glob("features/*/*"))


def test_off_and_a_set_of_ones_own_leave_no_trace(path, folder, monkeypatch):
    found(path, replace(SUB20K, compute=lambda window: SUB20K.compute(window)))
    monkeypatch.setenv("POWERSIG_CACHE", "off")
    monkeypatch.chdir(path.parent)
    found(path)
    assert [each.name for each in path.parent.iterdir()] == ["a.npy"]


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("POWERSIG_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "powersig"


def test_a_cache_that_cannot_be_written_is_no_error(path, folder, run):
    folder.write_text("a file, where a folder should be")
    result = run("classify", path, "--rate", 40_000, "--json")
    assert result.code == 0 and result.json[0]["probabilities"]["training"] is not None


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b.replace(b": 0.", b": 1."), bytes.hex])
def test_a_damaged_item_is_computed_and_written_again(path, folder, computed, damage):
    first = found(path)
    (item,) = folder.glob("features/*/*")
    damaged = damage(item.read_bytes())
    item.write_bytes(damaged if isinstance(damaged, bytes) else damaged.encode())
    assert found(path) == found(path) == first
    assert len(computed) == 2


def test_the_study_over_rates_is_cached(corpus, folder, monkeypatch):
    first = powersig.evaluate_rates(corpus, [40_000, 100], folds=3, shuffles=1, control=False, jobs=1)
    monkeypatch.setattr(extraction, "open_entry", None)
    assert powersig.evaluate_rates(corpus, [40_000, 100], folds=3, shuffles=1, control=False, jobs=1) == first


WRITER = """
import sys
from pathlib import Path
from powersig.corpus.cache import FeatureCache

cache = FeatureCache(Path(sys.argv[1]), "")
while True:
    cache._write("features", "abcd", [int(sys.argv[2])] * 100_000)
    print(flush=True)
"""


def test_concurrent_and_killed_writers_leave_only_whole_items(folder):
    reader = cache.FeatureCache(folder, "")
    whole = [[n] * 100_000 for n in range(3)]
    writers = [
        subprocess.Popen([sys.executable, "-c", WRITER, folder, str(n)], stdout=subprocess.PIPE) for n in range(3)
    ]
    try:
        assert all(writer.stdout.readline() for writer in writers)
        for writer in writers:
            assert all(reader._read("features", "abcd") in whole for _ in range(10))
            writer.kill()
    finally:
        for writer in writers:
            writer.kill()
            writer.communicate()
    assert reader._read("features", "abcd") in whole
