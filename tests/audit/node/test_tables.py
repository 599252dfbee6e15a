"""A feature table, or a folder's manifest, clears no more than its logs would."""

from datetime import timedelta

import numpy as np
import pytest

import powersig
from powersig import extract_features, verify
from tests.audits import kinds
from tests.node_logs import BEGAN, as_meter, declaration, readings, steady_reference, write_log


def audited(inputs, declared="inference"):
    return verify(inputs, declared=declared, reference=steady_reference(), jobs=1)


@pytest.mark.parametrize("as_frame", [False, True])
def test_a_table_holds_every_gpu(tmp_path, as_frame):
    log = write_log(tmp_path / "n.csv", [readings(300, 900, 1), readings(600, 900, 2)])
    for _ in range(2):  # the second time from the cache
        found = extract_features(log, out=tmp_path / "t.csv")
        result = audited(found.to_frame() if as_frame else tmp_path / "t.csv")
        assert {each.device: each.verdict for each in result.rows} == {"GPU 0": "consistent", "GPU 1": "violation"}


def test_a_table_of_one_chosen_gpu_names_the_others(tmp_path):
    log = write_log(tmp_path / "n.csv", [readings(300, 900, 1), readings(600, 900, 2)])
    result = audited(extract_features(log, options=powersig.ReadOptions(channel="0")).to_frame())
    assert ["GPU 1" in each.detail for each in result.findings if each.kind == "left-out"] == [True]


@pytest.mark.parametrize(("days", "verdict"), [(0, "consistent"), (2, "inconclusive")])
def test_a_table_clears_only_its_own_day(tmp_path, days, verdict):
    log = write_log(tmp_path / "n.csv", [readings(300, 900, 1)], BEGAN + timedelta(days))
    assert audited(extract_features(log).to_frame(), declaration(tmp_path / "d.json", 900)).verdict == verdict


def test_a_table_of_a_file_that_is_cut_short_is_not_cleared(tmp_path):
    log = write_log(tmp_path / "n.csv", [readings(300, 900, 1)])
    log.write_text(log.read_text()[:-12])
    assert "cut-short" in kinds(result := audited(extract_features(log).to_frame()))
    assert result.verdict == "inconclusive"


def test_a_few_windows_of_which_half_are_odd_are_not_cleared():
    log = as_meter(np.concatenate([readings(300, 120, 1), readings(250, 120, 2)]))
    assert audited(log).verdict == audited(extract_features(log).to_frame()).verdict == "inconclusive"


def test_a_fast_meters_table_suits_its_reference():
    known, later = (as_meter(readings(300, 3000, n), f"run{n}", rate_hz=10) for n in range(2))
    reference, table = powersig.enroll(known, declared="inference").reference, extract_features(later).to_frame()
    assert verify(table, declared="inference", reference=reference).verdict == "consistent"
    assert "no classifier ships" in str(powersig.classify(table).errors[0])


def test_a_log_that_a_folders_manifest_omits_is_named(tmp_path):
    for name, level_w in (("day1.csv", 300), ("day2.csv", 600)):
        write_log(tmp_path / name, [readings(level_w, 600, 1)])
    (tmp_path / "manifest.csv").write_text("path\nday1.csv\n")
    (tmp_path / "README.txt").write_text("Two days.\n")
    (detail,) = (each.detail for each in audited(tmp_path).findings if each.kind == "left-out")
    assert "day2.csv" in detail and "README" not in detail and "manifest.csv" not in detail


def test_each_probe_of_a_file_is_classified(tmp_path):
    traces = [powersig.simulate(work, seconds=5, rate_hz=50_000).trace for work in ("prefill", "full")]
    amperes = [np.concatenate([block.samples for block in trace.blocks()]) for trace in traces]
    path, header = tmp_path / "two.csv", "time_s,gpu0_current_a,gpu1_current_a"
    np.savetxt(path, np.c_[np.arange(250_000) / 50_000, *amperes], "%.7g", ",", header=header, comments="")
    found = powersig.classify(path)
    assert [(each.source[-7:], each.label) for each in found.results] == [
        ("(GPU 0)", "inference"),
        ("(GPU 1)", "training"),
    ]
    assert not found.warnings


def test_a_table_with_added_columns_is_not_replaced(tmp_path):
    log, table = write_log(tmp_path / "n.csv", [readings(300, 900, 1)]), tmp_path / "t.csv"
    extract_features(log, out=table).to_frame().assign(my_feature=1.5).to_csv(own := tmp_path / "own.csv", index=False)
    before = own.read_bytes()
    with pytest.raises(powersig.InputError, match="would be lost: my_feature"):
        extract_features(log, out=own)
    assert own.read_bytes() == before
    extract_features(log, out=table, hop_s=10)
