"""Whose readings they are, and of when: dates, copies and quantities, by `verify`, `monitor` and `fleet` alike."""

import json
from datetime import timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pytest

import powersig
from powersig import ReadOptions, enroll, fleet, monitor, verify
from tests.audits import kinds
from tests.node_logs import BEGAN, as_meter, declaration, readings, real_run, steady_gpus, steady_reference, write_log

IN_UTC = ReadOptions(timezone="UTC")


def audited(log, declared="inference", reference=None, options=None):
    """What `verify` gives, once the monitor and a fleet of one have agreed with it."""
    given = {"declared": declared, "reference": reference or steady_reference(), "options": options}
    result, watched, (node,) = verify(log, **given), monitor(log, follow=False, **given), fleet([log], **given).nodes
    weighty = {each.kind for each in result.findings if each.verdict != "consistent"}
    assert result.verdict == watched.verdict == node.verdict and weighty == set(node.kinds) <= set(watched.findings)
    return result


def replayed(result):
    return sorted({each.device for each in result.findings if each.kind == "replay"})


@pytest.mark.parametrize("earlier", [timedelta(days=420), timedelta(days=1), timedelta(hours=3, minutes=7)])
@pytest.mark.parametrize("options", [None, IN_UTC])
def test_a_logs_own_dates_stand(tmp_path, earlier, options):
    declared = declaration(tmp_path / "d.json", 600, recording_start=BEGAN.isoformat())
    result = audited(write_log(tmp_path / "n.csv", steady_gpus(1, 600), BEGAN - earlier), declared, options=options)
    assert (result.verdict, result.period_covered, "misdated" in kinds(result)) == ("inconclusive", 0, True)


@pytest.mark.parametrize("zone", ["Asia/Kathmandu", "America/Los_Angeles", "UTC"])
def test_the_start_of_a_recording_gives_its_zone(tmp_path, zone):
    declared = declaration(tmp_path / "d.json", 600, recording_start=BEGAN.isoformat())
    result = audited(write_log(tmp_path / "n.csv", steady_gpus(1, 600), zone=ZoneInfo(zone)), declared)
    assert (result.verdict, result.period_covered) == ("consistent", pytest.approx(1))


def test_a_clock_that_was_never_set_is_dated_by_the_declaration(tmp_path):
    declared = declaration(tmp_path / "d.json", 600, recording_start=BEGAN.isoformat())
    log = write_log(tmp_path / "n.csv", steady_gpus(1, 600), BEGAN.replace(year=1970, month=1, day=2))
    assert audited(log, declared).verdict == "consistent"


def test_a_bare_end_holds_its_whole_day(tmp_path):
    (tmp_path / "d.toml").write_text('labels = ["inference"]\nstart = 2026-03-01\nend = 2026-03-01\n')
    result = audited(write_log(tmp_path / "n.csv", [readings(600, 600, 1)]), tmp_path / "d.toml", options=IN_UTC)
    assert (result.verdict, result.period.end_s) == ("violation", 86_400)


@pytest.mark.parametrize("before_s", [1, 10, 30, 47, 90])
@pytest.mark.parametrize("options", [None, IN_UTC])
def test_work_that_ended_before_the_period_accuses_nobody(tmp_path, before_s, options):
    watts = np.concatenate([readings(600, 611, 1), readings(300, 900 + before_s, 2)])
    declared = declaration(tmp_path / "d.json", 900, BEGAN + timedelta(seconds=611 + before_s))
    result = audited(write_log(tmp_path / "n.csv", [watts]), declared, options=options)
    assert result.verdict == "consistent" if options and before_s >= 30 else result.verdict != "violation"


def test_work_that_goes_on_into_the_period_does(tmp_path):
    watts = np.concatenate([readings(600, 700, 1), readings(300, 800, 2)])
    declared = declaration(tmp_path / "d.json", 900, BEGAN + timedelta(seconds=600))
    assert audited(write_log(tmp_path / "n.csv", [watts]), declared, options=IN_UTC).verdict == "violation"


@pytest.mark.parametrize("year", [1970, 9026])
def test_time_follows_the_rows(tmp_path, year):
    odd, sound = (
        write_log(tmp_path / "n.csv", steady_gpus(2, seconds, seconds), began).read_text().splitlines()
        for seconds, began in ((5, BEGAN.replace(year=year)), (720, BEGAN))
    )
    (tmp_path / "n.csv").write_text("\n".join([*odd, *sound[1:]] if year < 2026 else [*sound, *odd[1:]]) + "\n")
    result = verify(tmp_path / "n.csv", declared="inference", reference=steady_reference(), report=tmp_path / "report")
    assert (result.verdict, result.time.used_s) == ("inconclusive", pytest.approx(1440))


CHANGES = {
    "the same": lambda w: w,
    "rounded": np.round,
    "noisy": lambda w: w + np.random.default_rng(len(w)).normal(0, 0.2, len(w)),
    "scaled and late": lambda w: np.roll(1.01 * w - 2, 17),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_column_that_was_copied_is_a_replay(tmp_path, change):
    first, other = steady_gpus(2, 600)
    result = audited(write_log(tmp_path / "n.csv", [first, other, CHANGES[change](first)], in_columns=True))
    assert (result.verdict, replayed(result)) == ("inconclusive", ["GPU 2"])
    assert result.usage["training"].high * 3600 > 550


def test_yesterdays_log_with_two_gpus_swapped_is_a_replay(tmp_path):
    gpus = steady_gpus(2, 600)
    logs = [write_log(tmp_path / f"{n}.csv", gpus[:: 1 - 2 * n], BEGAN + timedelta(days=n)) for n in (0, 1)]
    assert replayed(verify(logs, declared="inference", reference=steady_reference())) == ["GPU 0", "GPU 1"]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("job", ["resnet50_pytorch", "mask_rcnn_tensorflow", "transformer_xl_tensorflow"])
def test_an_enrolled_run_is_a_replay_and_the_next_is_not(data, job, change):
    runs = [real_run(data, f"{job}_inference", n) for n in range(1, 6)]
    reference = enroll([as_meter(each) for each in runs[:4]], declared="inference").reference
    found = [verify(as_meter(CHANGES[change](runs[n])), declared="inference", reference=reference) for n in (2, 4)]
    assert ["replay" in kinds(each) for each in found] == [True, False]


def test_gpus_in_lockstep_are_no_replay(tmp_path):
    job = 300 + 100 * np.sin(np.arange(900) ** 1.3)
    result = audited(write_log(tmp_path / "n.csv", [job + readings(0, 900, n) / 8 for n in range(4)]))
    assert result.lockstep and not replayed(result)


def test_one_probes_recording_is_not_of_two_gpus(tmp_path):
    powersig.simulate("prefill", seconds=6, rate_hz=50_000, out=tmp_path / "a.npy")
    (tmp_path / "node.csv").write_text("path,gpu,start_s\na.npy,0,0\na.npy,1,0.5\n")
    assert replayed(verify(tmp_path / "node.csv", declared="inference")) == ["GPU 1"]


@pytest.mark.parametrize("change", ["the same", "rounded", "scaled and late"])
def test_a_fleets_copy_is_found_however_it_is_cut(tmp_path, change):
    gpus = steady_gpus(2, 600)
    nodes = {"a": gpus, "b": [CHANGES[change](each)[1:-40] for each in gpus[::-1]], "c": steady_gpus(2, 600, 1)}
    logs = [write_log(tmp_path / f"{name}.csv", own) for name, own in nodes.items()]
    found = fleet(logs, declared="inference", reference=steady_reference(), jobs=1)
    assert (found.copies, [each.kinds for each in found.nodes]) == ((("a", "b"),), [("replay",), ("replay",), ()])


def test_an_average_is_not_held_against_instant_readings(tmp_path):
    def log(name, watts, column):
        path = write_log(tmp_path / name, [watts])
        path.write_text(path.read_text().replace("power.draw", column))
        return path

    known = [log(f"{n}.csv", readings(300, 900, n), "power.draw.instant") for n in range(4)]
    reference = enroll(known, declared="inference").reference
    smooth = np.convolve(readings(300, 903, 9), np.ones(4) / 4, "valid")
    assert kinds(audited(log("a.csv", smooth, "power.draw"), reference=reference)) >= {"other-rate"}
    found = [
        verify(log("a.csv", watts, column), declared="inference", reference=reference).verdict
        for watts, column in ((smooth, "power.draw"), (smooth, "power.draw.instant"), (2 * smooth, "power.draw"))
    ]
    assert found == ["inconclusive", "violation", "violation"]


def test_enroll_counts_the_days_of_dated_logs(tmp_path):
    logs = [write_log(tmp_path / f"{n}.csv", steady_gpus(1, 600, n), BEGAN + timedelta(days=n // 2)) for n in range(6)]
    reference = enroll(logs, declared="inference").reference
    assert [each.days for each in reference.workloads] == [3] and "drift" not in json.dumps(reference.notes)


def test_a_signed_report_stays_valid_beside_a_fleet(tmp_path, keys):
    log, terms = (
        write_log(tmp_path / "n.csv", steady_gpus(1, 300)),
        {"declared": "inference", "reference": steady_reference()},
    )
    fleet([log], report=tmp_path / "first", **terms)
    for folder in (tmp_path / "first", tmp_path / "second"):
        verify(log, report=folder, key=keys[0].private_key, **terms)
        with pytest.raises(powersig.InputError, match="signed"):
            fleet([log], report=folder, **terms)
        assert powersig.check(folder, public_key=keys[0].public_key).status == "valid"


def test_each_file_of_a_gpu_is_judged_by_its_own_column(tmp_path):
    def log(name, watts, column, later_s=0):
        path = write_log(tmp_path / name, [watts], BEGAN + timedelta(seconds=later_s))
        path.write_text(path.read_text().replace("power.draw", column))
        return path

    known = [log(f"{n}.csv", readings(300, 900, n), "power.draw.instant") for n in range(4)]
    reference, smooth = (
        enroll(known, declared="inference").reference,
        np.convolve(readings(300, 903, 9), np.ones(4) / 4, "valid"),
    )
    logs = [log("a.csv", readings(300, 900, 8), "power.draw.instant"), log("b.csv", smooth, "power.draw", 900)]
    result = verify(logs, declared="inference", reference=reference)
    assert (result.verdict, len(result.devices), "other-rate" in kinds(result)) == ("inconclusive", 1, True)
