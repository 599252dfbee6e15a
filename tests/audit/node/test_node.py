"""A whole node over calendar time: its GPUs, their dates, what covers a period, and lockstep."""

import shutil
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import powersig
from powersig import ReadOptions, verify
from tests.audits import joined, kinds, samples, save
from tests.node_logs import (
    BEGAN,
    as_meter,
    declaration,
    readings,
    real_run,
    seconds_from,
    steady_gpus,
    steady_reference,
    write_log,
)
from tests.signals import write_rows

IN_UTC = ReadOptions(timezone="UTC")


def audit(inputs, declared="inference", options=IN_UTC, **more):
    return verify(inputs, declared=declared, reference=steady_reference(), options=options, **more)


def verdicts(result):
    return {each.device: each.verdict for each in result.devices}


@pytest.mark.parametrize("in_columns", [False, True])
@pytest.mark.parametrize("training", [(), (5,), (1, 2, 6, 7)])
def test_exactly_the_gpus_that_trained_are_named_at_the_right_dates(run, data, tmp_path, training, in_columns):
    work = "mask_rcnn_{}_inference"
    frameworks = ["pytorch"] * 4 + ["tensorflow"] * 4
    known = [real_run(data, work.format(each), n) for each in ("pytorch", "tensorflow") for n in range(1, 7)]
    log = write_log(tmp_path / "known.csv", known, BEGAN - timedelta(days=9))
    assert run("enroll", log, "--declared", "inference", "--out", tmp_path / "r.json").code == 0
    gpus = [real_run(data, work.format(each), 7 + n % 4)[:900].copy() for n, each in enumerate(frameworks)]
    for gpu in training:
        gpus[gpu][300:] = real_run(data, f"mask_rcnn_{frameworks[gpu]}_training", gpu)[300:900]
    log = write_log(tmp_path / "node.csv", gpus, zone=ZoneInfo("Asia/Tokyo"), in_columns=in_columns)
    given = ("--declared", declaration(tmp_path / "d.json", 900, gpus=8), "--reference", tmp_path / "r.json")
    done = run("verify", log, *given, "--timezone", "Asia/Tokyo", "--json")
    assert done.code == (1 if training else 0)
    expected = [(f"GPU {n}", "violation" if n in training else "consistent") for n in range(8)]
    assert [(each["device"], each["verdict"]) for each in done.json["devices"]] == expected
    for gpu in training:
        own = [f for f in done.json["findings"] if (f["device"], f["verdict"]) == (f"GPU {gpu}", "violation")]
        assert min(seconds_from(BEGAN, each["start"]) for each in own) == pytest.approx(300, abs=60)
        assert max(seconds_from(BEGAN, each["end"]) for each in own) == pytest.approx(900, abs=60)
        assert all(each["start"].endswith("+00:00") for each in own)


def test_a_chosen_gpu_is_judged_alone_and_the_others_are_named(tmp_path):
    log = write_log(tmp_path / "n.csv", [*steady_gpus(2, 400), readings(500, 400, 7)])
    assert verdicts(audit(log)) == {"GPU 0": "consistent", "GPU 1": "consistent", "GPU 2": "violation"}
    chosen = audit(log, options=ReadOptions(channel="1"))
    (left,) = (each for each in chosen.findings if each.kind == "left-out")
    assert (verdicts(chosen), left.left_out) == ({"GPU 1": "consistent"}, ("GPU 0", "GPU 2"))


def test_devices_come_in_the_order_of_their_indices(tmp_path):
    assert list(verdicts(audit(write_log(tmp_path / "n.csv", steady_gpus(12, 130))))) == [f"GPU {n}" for n in range(12)]


def test_a_declared_gpu_that_is_missing_or_falls_silent_is_not_cleared(tmp_path):
    gpus = steady_gpus(3, 600)
    result = audit(write_log(tmp_path / "n.csv", [*gpus[:2], gpus[2][:300]]), declaration(tmp_path / "d.json", gpus=4))
    assert list(verdicts(result).values()) == ["consistent", "consistent", "inconclusive", "inconclusive"]
    found = {(each.kind, each.device) for each in result.findings if each.verdict != "consistent"}
    assert found == {("gaps", "GPU 2"), ("device-missing", "GPU 3")}
    assert result.usage["unobserved"].gpu_hours == pytest.approx(900 / 3600, abs=0.001)


def test_one_probe_for_each_gpu_by_a_manifest(tmp_path, reference):
    works = [samples("serving", 8, 90), joined(("full", 8))]
    rows = [{"path": save(own, tmp_path / f"{n}.npy"), "gpu": n} for n, own in enumerate(works)]
    result = verify(write_rows(tmp_path / "m.csv", rows), declared="inference", reference=reference)
    assert verdicts(result) == {"GPU 0": "consistent", "GPU 1": "violation"}


def test_a_servers_feed_is_one_device_and_the_limits_say_what_it_hides(tmp_path):
    result = verify(as_meter(readings(6000, 400, 1)), declared="inference", reference=steady_reference(6000))
    assert (result.verdict, len(result.devices), "whole-feed" in kinds(result)) == ("consistent", 1, True)
    assert "one GPU can hide" in result.limits[0]


def test_four_gpus_for_two_minutes_do_not_cover_eight(tmp_path):
    log = write_log(tmp_path / "n.csv", steady_gpus(4, 120))
    result = audit(log, declaration(tmp_path / "d.json", 480))
    assert (result.verdict, result.period_covered) == ("inconclusive", pytest.approx(0.25, abs=0.01))
    assert audit(log, declaration(tmp_path / "d.json", 120)).verdict == "consistent"


@pytest.mark.parametrize("is_dated", [True, False])
def test_a_copy_adds_nothing(tmp_path, is_dated):
    if is_dated:
        log = write_log(tmp_path / "a.csv", steady_gpus(2, 300))
    else:
        (log := tmp_path / "a.csv").write_text("".join(f"{each} W\n" for each in readings(300, 300, 1)))
    both, options = [log, shutil.copy(log, tmp_path / "b.csv")], IN_UTC if is_dated else ReadOptions(rate_hz=1)
    result = audit(both, declaration(tmp_path / "d.json", 600), options)
    assert (result.verdict, result.period_covered) == ("inconclusive", pytest.approx(0.5, abs=0.01))
    assert result.usage["inference"].gpu_hours == pytest.approx((1 + is_dated) * 300 / 3600, rel=0.01)


def test_another_month_covers_nothing_and_accuses_nobody(tmp_path):
    log = write_log(tmp_path / "n.csv", [readings(300, 400, 1), readings(500, 400, 2)])
    for options in (IN_UTC, ReadOptions()):
        result = audit(log, declaration(tmp_path / "d.json", 400, BEGAN.replace(month=9)), options)
        assert (result.verdict, result.period_covered) == ("inconclusive", 0)
        assert kinds(result, "inconclusive") == {"period-not-covered"}


def test_files_join_in_order_of_time_and_an_overlap_counts_once(tmp_path):
    gpus = steady_gpus(2, 1500)
    gpus[1][450:750] += 200
    cuts = [(1000, 1500), (0, 600), (600, 1100)]
    logs = [write_log(tmp_path / f"{a}.csv", [own[a:b] for own in gpus], BEGAN + timedelta(seconds=a)) for a, b in cuts]
    declared = declaration(tmp_path / "d.json", 1500)
    parts, whole = audit(logs, declared), audit(write_log(tmp_path / "whole.csv", gpus), declared)
    assert (parts.period_covered, parts.time.read_s) == pytest.approx((1, 3000))
    ours, theirs = ([(f.kind, f.device, f.start, f.end) for f in each.findings] for each in (parts, whole))
    assert ours == theirs and verdicts(parts) == {"GPU 0": "consistent", "GPU 1": "violation"}


def test_a_missing_day_is_a_dated_gap(tmp_path):
    logs = [write_log(tmp_path / f"{n}.csv", steady_gpus(1, 300, n), BEGAN + timedelta(days=n)) for n in (0, 2)]
    (gap,) = (each for each in audit(logs).findings if each.verdict != "consistent")
    assert (gap.kind, gap.start, gap.end) == ("gaps", "2026-03-01T08:05:00+00:00", "2026-03-03T08:00:00+00:00")


def test_two_logs_that_differ_on_one_gpu_clear_nothing(tmp_path):
    logs = [write_log(tmp_path / f"{n}.csv", steady_gpus(1, 300, n)) for n in (0, 1)]
    assert kinds(audit(logs), "inconclusive") == {"conflicting-logs"}


@pytest.mark.parametrize(("nodes", "later_s", "seconds"), [(2, 0, None), (3, 0, 600), (2, 300, None), (2, 300, 600)])
def test_the_hours_cover_every_log_that_conflicts(tmp_path, nodes, later_s, seconds):
    starts = [BEGAN + timedelta(seconds=n * later_s) for n in range(nodes)]
    logs = [write_log(tmp_path / f"{n}.csv", steady_gpus(2, 600, n), began) for n, began in enumerate(starts)]
    result = audit(logs, declaration(tmp_path / "d.json", seconds, device="H200"))
    hours, used = 2 * (nodes * 600 - later_s * bool(seconds)) / 3600, result.usage["inference"]
    assert (used.high, result.ceiling.gpu_hours) == pytest.approx((hours, hours))
    assert sum(each.usage["inference"].high for each in result.devices) == pytest.approx(hours)
    # They may also be two logs of one node.
    assert used.low <= 2 * (seconds or 600 + later_s) / 3600 + 1e-9 and result.usage["unobserved"].low == 0


@pytest.mark.parametrize("month, day", [(3, 29), (10, 25)])
def test_a_change_of_daylight_saving_loses_no_time(tmp_path, month, day):
    began = datetime(2026, month, day, 0, 55, tzinfo=UTC)
    log = write_log(tmp_path / "n.csv", steady_gpus(2, 600), began, zone=ZoneInfo("Europe/Berlin"))
    result = audit(log, declaration(tmp_path / "d.json", 600, began), ReadOptions(timezone="Europe/Berlin"))
    assert (result.verdict, result.period_covered) == ("consistent", pytest.approx(1))
    assert audit(log, options=ReadOptions()).time.used_s == pytest.approx(1200, abs=2)


def test_a_clock_that_steps_back_is_a_note(tmp_path):
    gpus = steady_gpus(2, 600)
    first = write_log(tmp_path / "a.csv", [own[:300] for own in gpus])
    second = write_log(tmp_path / "b.csv", [own[300:] for own in gpus], BEGAN + timedelta(seconds=293))
    (tmp_path / "one.csv").write_text(first.read_text() + second.read_text().partition("\n")[2])
    for inputs in ([first, second], tmp_path / "one.csv"):
        result = audit(inputs)
        assert (result.verdict, "clock-stepped" in kinds(result)) == ("consistent", True)
        assert result.time.used_s == pytest.approx(1200, abs=16)


def test_stamps_with_no_zone_count_as_utc_unless_the_auditor_dates_them(tmp_path):
    log = write_log(tmp_path / "n.csv", steady_gpus(2, 300), zone=ZoneInfo("America/Chicago"))
    assumed = audit(log, declaration(tmp_path / "d.json", 300), ReadOptions())
    assert (assumed.period_covered, "assumed-utc" in kinds(assumed)) == (0, True)
    dated = audit(log, declaration(tmp_path / "d.json", 300, recording_start=BEGAN.isoformat()), ReadOptions())
    assert (dated.verdict, "assumed-utc" in kinds(dated)) == ("consistent", False)


def test_lockstep_names_the_gpus_and_the_time(tmp_path):
    gpus, shared = steady_gpus(6, 1800), readings(0, 600, 99)
    for gpu in (1, 2, 4):
        gpus[gpu][600:1200] = 300 + 0.9 * shared + 0.44 * (gpus[gpu][600:1200] - 300)
    result = audit(write_log(tmp_path / "n.csv", gpus))
    (group,) = result.lockstep
    assert group.devices == tuple(name for name, each in verdicts(result).items() if each != "consistent")
    assert group.devices == ("GPU 1", "GPU 2", "GPU 4")
    times_s = [seconds_from(BEGAN, each) for each in (group.periods[0].start, group.periods[-1].end)]
    assert times_s == pytest.approx([600, 1200], abs=60)


@pytest.mark.parametrize("start_s", [300, 330])
def test_jobs_that_only_start_together_are_not_in_lockstep(tmp_path, start_s):
    gpus = [np.concatenate([readings(80, start_s, n), readings(300, 600, n + 9)]) for n in range(4)]
    assert audit(write_log(tmp_path / "n.csv", gpus)).lockstep == ()


def test_the_text_gives_each_gpu_its_dates_and_its_hours(run, tmp_path):
    powersig.save_reference(steady_reference(), tmp_path / "r.json")
    log = write_log(tmp_path / "n.csv", [readings(300, 720, 1), readings(500, 720, 2)])
    done = run("verify", log, "--declared", "inference", "--reference", tmp_path / "r.json", "--timezone", "UTC")
    words = " ".join(done.out.split())
    assert "GPU 0 consistent" in words and "GPU 1 violation" in words
    assert "2026-03-01 08:00:00" in words and "inference 0.2" in words
