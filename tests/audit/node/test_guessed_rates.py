"""A log whose rate or number of GPUs is a guess can be looked at, and no verdict rests on the guess."""

import json

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions, open_traces
from powersig.audit.signing import checking
from tests.node_logs import BEGAN, declaration, readings, steady_gpus, steady_reference

WATTS, UNIX = readings(300, 600, 7), int(BEGAN.timestamp())


def save(folder, header, *columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    (folder / "n.csv").write_text("\n".join([header, *rows, ""]))
    return folder / "n.csv"


def audited(log, declared="inference", **options):
    return powersig.verify(log, declared=declared, reference=steady_reference(), options=ReadOptions(**options))


def limited(folder, **limit):
    (folder / "limit.json").write_text(json.dumps({"labels": ["inference"], **(limit or {"budget": {"inference": 1}})}))
    return folder / "limit.json"


def booked_s(log, **options):
    return powersig.verify(log, declared=limited(log.parent), options=ReadOptions(**options)).time.read_s


@pytest.mark.parametrize("name", ["power_w", "gpu0", "value"])
@pytest.mark.parametrize("step", [1, 5, 1.02, 0.5, 0.25, 1000, 1.06 / 60, 10.5 / 60])
def test_times_with_no_unit_are_held_to_a_limit_only_at_a_given_rate(tmp_path, name, step):
    log = save(tmp_path, f"time,{name}", np.arange(600) * step, WATTS)
    assert audited(log).time.read_s == pytest.approx(audited(log, rate_hz=1 / step).time.read_s)
    with pytest.raises(InputError, match=f"time_min.*--rate {1 / step:.4g}"):
        audited(log, limited(tmp_path))
    assert booked_s(log, rate_hz=1 / step) == pytest.approx(600 * step, abs=1)


@pytest.mark.parametrize("suffix", [".csv", ".npz"])
@pytest.mark.parametrize("limit", [{"budget": {"inference": 1}}, {"max_operations": 1e25, "device": "H100"}])
def test_no_limit_is_held_against_times_with_no_unit(tmp_path, suffix, limit):
    log, declared = save(tmp_path, "time,power_w", range(600), WATTS).with_suffix(suffix), limited(tmp_path, **limit)
    np.savez(log.with_suffix(".npz"), time=np.arange(600), power_w=WATTS)
    for given in (log, powersig.open_trace(log)):
        with pytest.raises(InputError, match="no unit"):
            powersig.verify(given, declared=declared)
    watched = powersig.monitor(log, declared=declared, reference=steady_reference(), follow=False)
    assert watched.verdict == "inconclusive" and "no unit" in str(watched.error)


@pytest.mark.parametrize(
    ("header", "times", "seconds"),
    [
        ("time_min", np.arange(600), 36_000),
        ("time", UNIX + np.arange(600), 600),
        ("time", np.arange(600) / 10, 60),
        ("_runtime", np.arange(600), 600),
        ("# rate: 1 Hz\ntime", np.arange(600), 600),
    ],
)
def test_times_that_leave_no_doubt_need_no_rate(tmp_path, header, times, seconds):
    assert booked_s(save(tmp_path, f"{header},power_w", times, WATTS)) == pytest.approx(seconds)


def test_minutes_that_are_read_as_seconds_do_not_cover_their_period(tmp_path):
    log, word = save(tmp_path, "time,power_w", range(600), WATTS), {"recording_start": BEGAN.isoformat()}
    assert audited(log, declaration(tmp_path / "d.json", 600, **word)).verdict == "consistent"
    assert audited(log, declaration(tmp_path / "d.json", 36_000, **word)).verdict == "inconclusive"


def test_an_earlier_report_of_such_a_log_stays_valid(tmp_path, monkeypatch):
    log, report, key = (
        save(tmp_path, "time,power_w", UNIX + np.arange(600) // 2, WATTS),
        tmp_path / "report",
        tmp_path / "a.key",
    )
    pair = powersig.keygen(key)
    with monkeypatch.context() as earlier:
        earlier.setattr("powersig.audit.node.inputs.settled", lambda trace, **_: trace)
        powersig.verify(log, declared="inference", report=report, key=key)
    monkeypatch.setattr(checking, "__version__", "9")
    checked = powersig.check(report, public_key=pair.public_key, recording=log)
    assert checked.status == "valid" and "merged nodes" in checked.problem


@pytest.mark.parametrize(("apart_s", "joins"), [(0, 0), (0.3, 0), (0, 2500)])
def test_merged_nodes_that_draw_alike_are_not_audited_as_one(tmp_path, apart_s, joins):
    polls = [(n, node, gpu) for n in range(joins + 600) for node in range(1 + (n >= joins)) for gpu in range(2)]
    (steps, nodes, gpus), watts = np.array(polls).T, readings(300, len(polls), 1)
    with pytest.raises(InputError, match="merged nodes"):
        audited(save(tmp_path, "time,gpu,power_w", UNIX + steps + apart_s * nodes, gpus, watts))
    log = save(tmp_path, "time,host,gpu,power_w", UNIX + steps + apart_s * nodes, [f"n{n}" for n in nodes], gpus, watts)
    assert len(audited(log).devices) == 4


def test_a_fast_logger_with_whole_seconds_is_audited_once_that_is_known(tmp_path):
    stamps = UNIX + np.arange(600) // 2
    for given in ({"rate_hz": 2}, {"gpus": 1}):
        assert audited(save(tmp_path, "time,power_w", stamps, WATTS), **given).time.read_s == pytest.approx(300, abs=1)
    assert audited(save(tmp_path, "time,host,gpu,power_w", stamps, ["a"] * 600, [0] * 600, WATTS)).errors == ()
    early = UNIX + (0.98 * np.arange(600)).astype(int)
    assert audited(save(tmp_path, "time,power_w", early, WATTS)).errors == ()


def test_like_gpus_with_no_stamps_do_not_push_each_other_out_of_the_period(tmp_path):
    gpus = np.array(steady_gpus(4, 600))
    gpus[:, 300:] += 200
    log = save(tmp_path, "power_w", gpus.T.ravel())
    declared = declaration(tmp_path / "d.json", 600, recording_start=BEGAN.isoformat())
    with pytest.raises(InputError, match=r"4 times.*--gpus"):
        audited(log, declared, rate_hz=1)
    assert audited(log, declared, rate_hz=1, gpus=4).verdict == "violation"
    assert len(audited(log, declared, rate_hz=1, gpus=1).devices) == 1


@pytest.mark.parametrize("name", ["17-speculative-decoding", "35-falcon-40b", "56-speculative-decoding"])
def test_real_gpus_that_draw_alike_are_told_by_their_own_courses(data, tmp_path, name):
    gpus = [each.samples()[:600] for each in open_traces(data / f"site-trials/logs/{name}.csv.gz")]
    with pytest.raises(InputError, match=f"--gpus {len(gpus)}"):
        open_traces(save(tmp_path, "power_w", np.array(gpus).T.ravel()), ReadOptions(rate_hz=10))


def test_polls_that_wander_across_a_whole_second_are_one_gpus(tmp_path):
    stamps = UNIX + np.floor(1 + np.arange(600) + np.random.default_rng(0).normal(0, 0.02, 600)).astype(int)
    assert audited(save(tmp_path, "time,index,power_w", stamps, [0] * 600, WATTS)).verdict == "consistent"


@pytest.mark.parametrize("middle_step_s", [1, 2])
def test_an_even_file_between_uneven_ones_is_neither_lost_nor_counted_twice(tmp_path, middle_step_s):
    paths, rng = [], np.random.default_rng(0)
    for number, (step_s, late_s) in enumerate([(1, 0.45), (middle_step_s, 0), (1, 0.45)]):
        times = UNIX + 600 * number + np.arange(0, 600, step_s) + rng.uniform(0, late_s, 600 // step_s)
        log = save(tmp_path, "time,power_w", times.round(3), readings(300, len(times), 20 + number))
        paths.append(log.rename(tmp_path / f"{number}.csv"))
    result = audited(paths)
    assert result.usage["inference"].high * 3600 == pytest.approx(1800, abs=3)
    assert middle_step_s > 1 or result.verdict == "consistent"
