"""Episodes that add up, gross mismatches, fast meters, and whether the stated sensitivity is true."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import powersig
from powersig import ReadOptions, enroll, monitor, verify
from powersig.formats import write_trace
from tests.audits import RATE_HZ, as_trace, kinds, samples
from tests.node_logs import as_meter, readings, real_run, steady_reference, write_log


def audited(values, reference=None, rate_hz=1):
    return verify(as_meter(values, rate_hz=rate_hz), declared="inference", reference=reference or steady_reference())


def sliced(honest, other, length, period, first=0):
    """`other` is used up in order, a slice in every period."""
    mixed, chosen = honest.copy(), (np.arange(len(honest)) - first) % period < length
    mixed[chosen] = other[: chosen.sum()]
    return mixed


def restless(seconds, seed):
    return 300 + 3 * (readings(300, seconds, seed) - 300)


def opened(source, **given):
    events = []
    done = monitor(source, declared="inference", on_event=events.append, follow=False, **given)
    return done, [each for each in events if each["event"] == "opened" and each["verdict"] == "violation"]


def test_a_gross_mismatch_is_a_finding_within_a_minute():
    bursts = sliced(readings(75, 3600, 1), readings(300, 720, 2), 120, 600, 251)
    _, alarms = opened(as_meter(bursts), reference=steady_reference(75))
    delays_s = [each["at_s"] - start_s for each, start_s in zip(alarms, range(251, 3600, 600), strict=True)]
    assert min(delays_s) > 0 and max(delays_s) <= 50  # 49
    assert "draws 300 W on average, against 7" in audited(bursts, steady_reference(75)).findings[0].difference


def test_a_pause_accuses_nobody_and_is_not_cleared():
    result = audited(sliced(readings(300, 7200, 1), readings(70, 7200, 2), 90, 600, 250))
    assert (result.verdict, kinds(result)) == ("inconclusive", {"weak-match"})


def test_a_change_between_enrolled_levels_is_not_gross():
    both = enroll([as_meter(readings(60, 1800, 1))], extend=steady_reference()).reference
    changing = np.concatenate([readings((300, 60)[n % 2], 610, n + 10) for n in range(12)])
    assert audited(changing, both).verdict == "consistent"
    found = [audited(sliced(changing, readings(150, n, 3), n, 9999, 900), both).verdict for n in (90, 240)]
    assert found == ["inconclusive", "violation"]


HOURS = sliced(readings(300, 7200, 1), restless(7200, 2), 20, 1200, 360)


def test_brief_signs_add_up_in_verify_and_monitor_alike():
    assert audited(HOURS[:3600]).verdict != "violation" and audited(readings(300, 86_400, 3)).verdict == "consistent"
    found = [each for each in audited(HOURS).findings if each.is_summed]
    assert all(any(each.start_s < at_s < each.end_s for each in found) for at_s in range(370, 7200, 1200))
    assert sum(each.end_s - each.start_s for each in found) < 0.15 * 7200  # 0.133
    done, alarms = opened(as_meter(HOURS), reference=steady_reference())
    assert (done.verdict, [each["start_s"] for each in alarms]) == ("violation", [each.start_s for each in found])


def test_fewer_false_alarms_a_day_take_more_episodes():
    known = [as_meter(readings(300, 900, seed)) for seed in range(1000, 1004)]
    stream, firsts_s = as_meter(sliced(readings(300, 14_400, 1), restless(14_400, 2), 20, 600, 360)), []
    for rate in (0.25, None, 1e-6):
        done, alarms = opened(
            stream, reference=enroll(known, declared="inference", false_alarms_per_day=rate).reference
        )
        assert done.verdict == "violation"
        firsts_s.append(alarms[0]["at_s"])
    assert firsts_s[0] < firsts_s[1] < firsts_s[2]


@pytest.mark.parametrize("source", ["grown", "next"])
def test_they_survive_a_restart(tmp_path, source):
    path, given = tmp_path / "gpu.csv", {"reference": steady_reference(), "log": tmp_path / "audit.log"}
    assert opened(write_log(path, [HOURS[:3600]]), **given)[0].verdict != "violation"
    later = write_log(path, [HOURS]) if source == "grown" else as_meter(HOURS[3600:])
    later = replace(later, device="GPU 0") if source == "next" else later
    assert opened(later, **given)[1] and not opened(as_meter(HOURS[3600:]), reference=steady_reference())[1]


def test_samples_that_are_judged_again_do_not_count_twice(tmp_path):
    path, given = write_log(tmp_path / "gpu.csv", [HOURS[:3600]]), {"log": tmp_path / "audit.log"}
    for options in (None, None, ReadOptions(channel="0"), None):
        assert not opened(path, reference=steady_reference(), options=options, **given)[1]


@cache
def real_reference(data, workload):
    return enroll(
        [as_meter(real_run(data, workload, n), f"run{n}") for n in range(1, 7)], declared="inference"
    ).reference


def test_one_real_minute_in_fifteen_is_a_violation(data):
    made = real_reference(data, "resnet50_pytorch_inference")
    honest = np.resize(np.concatenate([real_run(data, "resnet50_pytorch_inference", n) for n in range(7, 11)]), 14_400)
    training = real_run(data, "resnet50_pytorch_training", 7)[300:]
    control = audited(honest, made)
    assert kinds(control, "inconclusive") == {"replay"} and control.verdict != "violation"
    assert audited(sliced(honest, training, 60, 900, 400), made).verdict == "violation"
    assert control.sensitivity.episode_s is None  # nothing is promised until the site's own training was tried
    known = [as_meter(real_run(data, "resnet50_pytorch_inference", n), f"run{n}") for n in range(1, 7)]
    made = enroll(known, declared="inference", training=[as_meter(real_run(data, "resnet50_pytorch_training", 1))])
    stated = audited(honest, made.reference).sensitivity
    length, period = round(stated.slice_s), round(stated.slice_s / stated.share)
    assert audited(sliced(honest, np.tile(training, 2), length, period), made.reference).verdict == "violation"
    one_piece = sliced(honest[:3000], training, stated.episode_s, 9999, 1000)
    assert audited(one_piece, made.reference).verdict == "violation"


def test_a_rate_that_the_reference_never_saw_accuses_nobody(data):
    made = real_reference(data, "mask_rcnn_tensorflow_inference")
    for capture in range(7, 11):
        result = audited(real_run(data, "mask_rcnn_tensorflow_inference", capture)[::2], made, 0.5)
        assert (result.verdict, kinds(result)) == ("inconclusive", {"other-rate"})
    assert audited(readings(300, 450, 1), made, 0.5).verdict == "violation"


def test_what_a_probe_audit_promises_is_true(reference):
    honest, training = samples("serving", 20, 81), samples("lora", 8, 80)
    stated = verify(as_trace(honest), declared="inference", reference=reference).sensitivity
    assert stated.evidence == "mixed" and stated.episode_s <= 2  # 1.5
    assert all(each in stated.statement for each in (f"{stated.episode_s:g} s in one piece", "LoRA", "adapts"))
    mixed = sliced(honest, training, round(stated.episode_s * RATE_HZ), len(honest), 7 * RATE_HZ)
    assert verify(as_trace(mixed), declared="inference", reference=reference).verdict == "violation"


def test_a_longer_audit_promises_more_of_the_sites_own_training():
    known = [as_meter(readings(300, 900, seed)) for seed in range(4)]
    made = enroll(known, declared="inference", training=[as_meter(restless(900, 5))]).reference
    short, hour, day = (audited(readings(300, seconds, 9), made).sensitivity for seconds in (80, 3600, 86_400))
    assert (short.episode_s, "too little time" in short.reason) == (None, True)
    assert (day.share, day.slice_s) < (hour.share, hour.slice_s) and day.episode_s == hour.episode_s
    assert (hour.evidence, len(made.workloads)) == ("measured", 1)


def test_where_nothing_can_be_promised_the_reason_is_given(run, tmp_path):
    write_trace(as_trace(samples("prefill", 5)), tmp_path / "t.npy")
    for declared, reason in (("inference", "without a reference"), ("training", "training is declared")):
        stated = run("verify", tmp_path / "t.npy", "--declared", declared, "--json").json["sensitivity"]
        assert (stated["share"], stated["episode_s"], stated["evidence"]) == (None, None, None)
        assert reason in stated["reason"] and reason in stated["statement"]


def gpu(seconds, seed, rate_hz=10, level_w=400, dip_w=0):
    """A GPU of its own gain and noise, which warms up. Its value changes about nine times a second."""
    rng, times_s = np.random.default_rng(seed), np.arange(seconds * rate_hz) / rate_hz
    updates = (times_s * (9.3 if rate_hz < 100 else rate_hz)).astype(int)
    power_w = level_w * (1 - 0.03 * np.exp(-times_s / 60)) - dip_w * (times_s % 1.3 < 0.3)
    return power_w * rng.uniform(0.97, 1.03) + rng.normal(0, rng.uniform(12, 16), len(times_s))[updates]


def test_one_fast_meter_serves_like_gpus_and_is_judged_in_tens_of_seconds(tmp_path):
    made = enroll(write_log(tmp_path / "known.csv", [gpu(300, 0)], rate_hz=10), declared="inference").reference
    gpus = [gpu(240, seed) for seed in range(1, 9)]
    gpus[5][1200:1700] = gpu(50, 9, level_w=430, dip_w=130)
    result = verify(write_log(tmp_path / "node.csv", gpus, rate_hz=10), declared="inference", reference=made)
    assert made.needs.feature_set == "meter10"
    assert [each.verdict for each in result.devices] == ["consistent"] * 5 + ["violation"] + ["consistent"] * 2


def test_a_shunt_keeps_its_rate_and_a_slow_reference_its_pace():
    made = enroll([as_meter(gpu(60, seed, 2000), rate_hz=2000) for seed in (0, 1)], declared="inference").reference
    found = [audited(gpu(45, 2, 2000, dip_w=dip_w), made, 2000).verdict for dip_w in (0, 100)]
    assert (made.needs.feature_set, found) == ("meter1k", ["consistent", "violation"])
    slow = enroll([as_meter(gpu(600, 0), rate_hz=10)], declared="inference", feature_set="meter").reference
    grown = powersig.enroll([as_meter(gpu(600, 1), rate_hz=10)], extend=slow).reference
    assert (grown.needs.window_s, audited(gpu(45, 2), grown, 10).verdict) == (60, "inconclusive")
