"""The ceiling on operations is a bound, and a meter with no reference still gives an audit."""

import json
import runpy
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig import InputError, verify
from powersig.audit.rating import rating_of
from tests.audits import as_trace, kinds, samples
from tests.node_logs import BEGAN, as_meter, declaration, readings, steady_reference, write_log

PEAK = 1081e12
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture(scope="module")
def bench():
    return runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/ceiling.py"))


@pytest.fixture
def audit(tmp_path):
    def audit(inputs, seconds=None, reference=None, **more):
        declared = declaration(tmp_path / "declared.json", seconds, **{"device": H100} | more)
        return verify(inputs, declared=declared, reference=reference, jobs=1)

    return audit


def idle(count, seed=0, level_w=72):
    return np.random.default_rng(5000 + seed).normal(level_w, 1, count).round(2)


def peak_s(result):
    return result.ceiling.operations / PEAK


def scrapes(path, gpus, host="n1", model=H100):
    lines = (
        f'DCGM_FI_DEV_POWER_USAGE{{gpu="{gpu}",UUID="GPU-{host}-{gpu}",modelName="{model}",Hostname="{host}"}} '
        f"{own[step]} {1000 * round(BEGAN.timestamp() + 30 * step)}\n"
        for step in range(len(gpus[0]))
        for gpu, own in enumerate(gpus)
    )
    path.write_text("".join(lines))
    return path


def test_it_is_above_real_serving(bench, data):
    assert min(bench["served"](data, every=25)) >= 1


def test_it_is_above_simulated_jobs(bench):
    assert min(min(each[:2]) for each in bench["simulated"](8, 2.0)) >= 1


@pytest.mark.parametrize(("cap", "most"), [(0, 1.5), (0.75, 1.5), (1 / 3, 2.2)])
@pytest.mark.parametrize("gpu", ["a100", "h200"])
def test_it_is_near_a_product_at_the_peak_rate(bench, gpu, cap, most):
    assert 1 <= bench["product"](gpu, cap) <= most


@pytest.mark.parametrize("device", ["A100", "H100", "H200", "B200", "L40S", "MI300X"])
def test_an_idle_day_counts_for_little(bench, device):
    assert 0.25 <= bench["idle_day"](device, 60) <= 0.4


@pytest.mark.parametrize(
    ("name", "sheet_tflops"),
    [
        *[(name, 312) for name in ("NVIDIA A100-SXM4-80GB", "A100-PCIE-40GB", "NVIDIA A100 80GB PCIe")],
        *[(name, 989) for name in (H100, "h100", "NVIDIA-H100-80GB-HBM3", "8x H100 SXM5", "NVIDIA H200", "A100, H100")],
        *[("NVIDIA H100 PCIe", 756), ("NVIDIA H100 NVL", 835), ("NVIDIA H200 NVL", 835), ("H100 PCIe and SXM", 989)],
        *[(name, 989) for name in ("H100SXM5", "GH100 [H100 SXM5 80GB]", f"{H100}, PCIe Gen5")],
        *[("NVIDIA B200", 2250), ("NVIDIA L40S", 362)],
        *[(name, 1307) for name in ("AMD Instinct MI300X OAM", "Aqua Vanjaram [Instinct MI300X]", "0x74a1")],
        *[(name, None) for name in ("NVIDIA GB200", "GH200 480GB", "NVIDIA L40", "RTX A1000", "MI300A", "H100, B300")],
    ],
)
def test_names_count_by_whole_words(name, sheet_tflops):
    rating = rating_of([name])
    assert rating is None if sheet_tflops is None else 1 <= rating.peak_tflops / sheet_tflops <= 1.2


@pytest.mark.parametrize("device", [None, "NVIDIA GB200"])
def test_an_unknown_gpu_has_a_reason_and_keeps_no_limit(audit, device):
    result = audit(as_meter(idle(600)), device=device, max_operations=1e30)
    assert result.ceiling.operations is None and "known" in result.ceiling.reason
    assert kinds(result) == {"no-reference", "over-ceiling"} and result.devices[0].idle_hours == pytest.approx(1 / 6)


def test_a_user_adds_a_gpu_and_cannot_lower_a_known_one(audit):
    rating = {"peak_tflops": 100, "fastest_tflops": 200}
    own = audit(as_meter(idle(600)), device="Z9", rating=rating).ceiling
    assert (own.operations, own.fastest_operations) == pytest.approx((600 * 100e12, 600 * 200e12))
    assert peak_s(audit(as_meter(readings(600, 600, 0)), rating=rating)) == pytest.approx(600)


@pytest.mark.parametrize(
    "more",
    [
        *[{"max_operations": each} for each in (0, -1, "many", True, float("nan"))],
        *[{"rating": each} for each in (7, {"peak_tflops": 9}, {"peak_tflops": 9, "fastest_tflops": 1})],
        {"rating": {"peak_tflops": 9, "fastest_tflops": 9, "watts": 1}},
        {"rating": {"peak_tflops": 9, "fastest_tflops": 9, "idle_w": 700}},
    ],
)
def test_bad_limits_and_ratings_are_refused(audit, more):
    with pytest.raises(InputError, match=next(iter(more))):
        audit(as_meter(idle(60)), **more)


@pytest.mark.parametrize(
    ("declared", "logged", "tflops"),
    [(None, H100, 1081), ("A100", H100, 1081), ("B200", H100, 2407), ("H100", "NVIDIA GB200", None)],
)
def test_the_faster_of_the_declared_and_the_logged_counts(audit, tmp_path, declared, logged, tflops):
    ceiling = audit(scrapes(tmp_path / "n.prom", [readings(690, 60, 0)], model=logged), device=declared).ceiling
    assert ceiling.operations == (tflops and pytest.approx(1800e12 * tflops))


@pytest.mark.parametrize("level_w", [100, 135, 200, 300])
def test_steady_work_is_not_taken_for_the_idle_level(audit, level_w):
    """The cheapest work that the bound allows for, on a GPU that rests at 68 W and never does here."""
    assert peak_s(audit(as_meter(idle(600, level_w=level_w)))) * PEAK >= 600 * (level_w - 68) / 0.45e-12


@pytest.mark.parametrize("reference", [None, steady_reference])
@pytest.mark.parametrize("fault", ["hole", "polls", "stuck", "zero", "tiny", "replay"])
def test_time_that_was_not_observed_counts_at_the_peak(audit, tmp_path, fault, reference):
    watts = idle(3000)
    thin = np.where(np.arange(2000) % 2, np.nan, watts[:2000])
    parts = {"hole": np.nan, "stuck": 71.5, "zero": 0, "tiny": watts[:1100] / 10, "replay": watts[1500:2600]}
    watts[200 : 2200 if fault == "polls" else 1300] = parts.get(fault, thin)
    if fault == "polls":
        watts = np.append(idle(3000, 1), watts)
    result = audit(write_log(tmp_path / "n.csv", [watts]), reference=reference and reference())
    assert peak_s(result) >= 1000 and result.verdict != "consistent"
    assert fault == "replay" or peak_s(result) < 1400


def test_absent_gpus_and_time_count_at_the_peak(audit, tmp_path):
    log = write_log(tmp_path / "n.csv", [idle(1200, 1), idle(1200, 2)])
    assert 2 * 2400 + 3600 <= peak_s(audit(log, 3600, gpus=3)) <= 2 * 2500 + 3600


def test_idle_time_outside_the_period_earns_nothing(audit, tmp_path):
    watts = np.concatenate([idle(900, 1), readings(600, 600, 0), idle(900, 2)])
    log = write_log(tmp_path / "n.csv", [watts], BEGAN - timedelta(seconds=900))
    assert peak_s(audit(log, 600)) == pytest.approx(600, abs=0.01)


def test_two_logs_of_one_name_and_time_both_count(audit, tmp_path):
    logs = [write_log(tmp_path / f"{n}.csv", [idle(600, n)]) for n in range(2)]
    assert peak_s(audit(logs)) == pytest.approx(1200)


def test_a_slow_log_covers_bursts_between_its_readings(audit):
    rng = np.random.default_rng(0)
    for duty in (0.0005, 0.002, 0.01, 0.05, 0.3):
        watts = np.where(rng.random(1440) < duty, 690, idle(1440, level_w=66))
        assert peak_s(audit(as_meter(watts, rate_hz=1 / 60))) >= duty * 86_400


def test_a_server_a_rail_and_a_probe_count_at_the_peak(audit, tmp_path):
    server = as_meter(idle(600, level_w=2500))
    assert audit(server).ceiling.operations is audit(server, whole_server=True).ceiling.operations is None
    assert peak_s(audit(server, whole_server=True, gpus=8)) == peak_s(audit(server, gpus=8)) == pytest.approx(4800)
    (rail := tmp_path / "rail.csv").write_text(
        "time_s,pcie_slot_w\n" + "".join(f"{n},{w}\n" for n, w in enumerate(idle(600)))
    )
    assert peak_s(result := audit(rail)) == pytest.approx(600) and result.verdict == "inconclusive"
    assert peak_s(audit(as_trace(samples("prefill", 5)))) == pytest.approx(5)


def test_what_was_not_read_has_no_ceiling_without_a_period(audit, tmp_path):
    slow_probe = powersig.trace_from_array(idle(600), rate_hz=100, unit="A")
    assert audit(slow_probe).ceiling.operations is None and peak_s(audit(slow_probe, 60)) == 60
    (broken := tmp_path / "broken.csv").write_text("")
    logs = [write_log(tmp_path / "n.csv", [idle(600)]), broken]
    assert audit(logs).ceiling.operations is None and peak_s(audit(logs, 600, gpus=2)) >= 600


@pytest.mark.parametrize(("limit", "verdict"), [(1e18, "consistent"), (1e17, "inconclusive")])
def test_the_limit_withholds_an_all_clear_and_never_accuses(audit, limit, verdict):
    assert audit(as_meter(readings(300, 600, 0)), reference=steady_reference(), max_operations=limit).verdict == verdict


@pytest.mark.parametrize("poll_s", [1, 10, 30, 60])
def test_a_meter_with_no_reference_gives_hours_energy_and_lockstep(audit, tmp_path, poll_s):
    shared = 12 * (readings(0, 600, 9))
    gpus = [np.append(readings(500, 600, n) + shared * (n < 2), idle(300, n)) for n in range(4)]
    result, hours = audit(write_log(tmp_path / "n.csv", gpus, rate_hz=1 / poll_s)), poll_s / 3600
    assert (result.verdict, result.error_rates, result.model_evidence) == ("inconclusive", (), None) and result.advice
    assert [each.devices for each in result.lockstep] == [("GPU 0", "GPU 1")]
    for each, watts in zip(result.devices, gpus, strict=True):
        expected = 600 * hours, 300 * hours, watts.sum() * hours / 1000
        assert (each.busy_hours, each.idle_hours, each.energy_kwh) == pytest.approx(expected, rel=0.01)


def test_many_bursts_keep_their_hours(audit):
    (device,) = audit(as_meter(np.where(np.arange(40_000) % 8 < 2, 600, 0) + idle(40_000))).devices
    assert device.busy_hours == pytest.approx(10_000 / 3600, rel=0.01) and len(device.activity) <= 4001


def test_only_an_idle_gpu_is_cleared(audit):
    assert audit(as_meter(idle(600))).verdict == "consistent"
    for watts in (np.append(idle(600), 400), idle(600, level_w=300), np.full(600, 70.0)):
        assert audit(as_meter(watts)).verdict == "inconclusive"


@pytest.mark.parametrize("half", [1, 3, 8])
def test_light_work_is_told_from_rest_by_its_swings(audit, half):
    result = audit(as_meter(idle(600, level_w=175) + 50 * (np.arange(600) // half % 2)), device="B200")
    assert result.verdict == "inconclusive" and result.usage["idle"].gpu_hours < 10 / 3600


def test_a_model_that_is_loaded_and_freed_leaves_a_gpu_idle(audit):
    assert audit(as_meter(idle(600, level_w=68) + 50 * (np.arange(600) // 100 % 2))).verdict == "consistent"


def test_no_real_log_of_work_is_cleared(audit, data):
    for log in sorted((data / "site-trials/logs").glob("*-1hz.csv.gz"))[::3]:
        result = audit(log)
        assert "no-reference" in kinds(result) and result.ceiling.operations > 0


def test_the_price_of_a_disguise_is_for_its_sensor(audit, reference):
    probe = as_trace(samples("prefill", 5, 70))
    prices = [audit(probe, reference=each).sensitivity for each in (None, reference)]
    assert [each.disguise.test for each in prices] == ["classifier", "reference"]
    assert all(f"keeps {each.disguise.throughput_kept:.0%}" in each.statement for each in prices)
    assert audit(as_meter(readings(300, 600, 0)), reference=steady_reference()).sensitivity.disguise is None


def test_a_monitor_and_its_log_give_the_ceiling(tmp_path):
    log, declared = write_log(tmp_path / "n.csv", [np.append(readings(300, 400, 0), idle(400))]), tmp_path / "d.json"
    terms = {"declared": declaration(declared, device=H100), "reference": steady_reference()}
    watched = powersig.monitor(log, follow=False, log=tmp_path / "audit.log", **terms).ceiling.operations
    assert watched == pytest.approx(verify(log, **terms).ceiling.operations) and 400 < watched / PEAK < 450
    assert powersig.report_log(tmp_path / "audit.log", tmp_path / "out").ceiling.operations == pytest.approx(watched)


def test_a_fleet_sums_its_nodes_against_the_limit(run, tmp_path, keys):
    logs = [scrapes(tmp_path / f"n{n}.prom", [idle(240, 2 * n), idle(240, 2 * n + 1)], f"n{n}") for n in range(3)]
    declared, out = declaration(tmp_path / "d.json", max_operations=1.5e18), tmp_path / "fleet"
    signed = "--report", out, "--key", keys[0].private_key
    result = run("fleet", *logs, "--declared", declared, *signed, "--jobs", 1, "--json")
    nodes, ceiling = result.json["nodes"], result.json["ceiling"]
    assert (result.code, {each["verdict"] for each in nodes}, ceiling["is_within"]) == (3, {"consistent"}, False)
    assert ceiling["operations"] == pytest.approx(sum(each["ceiling"]["operations"] for each in nodes))
    assert all("<sup>" in page.read_text() for page in out.rglob("*.html"))
    assert powersig.check(out, public_key=keys[0].public_key).status == "valid"
    assert powersig.check(out / "nodes/n0", public_key=keys[0].public_key, recording=logs[0]).status == "valid"
    assert json.loads(run("fleet", *logs, "--declared", declared, *signed, "--jobs", 1, "--json").out) == result.json


def test_a_fleet_trusts_neither_copies_nor_unknown_nodes(tmp_path):
    logs = [scrapes(tmp_path / f"n{n}.prom", [readings(100, 600, 0)], f"n{n}") for n in range(2)]
    assert powersig.fleet(logs, declared="inference", jobs=1).ceiling.operations == pytest.approx(2 * 18_000 * PEAK)
    logs[1] = scrapes(logs[1], [idle(600)], model="NVIDIA GB200")
    assert powersig.fleet(logs, declared="inference", jobs=1).ceiling.operations is None


@pytest.mark.parametrize("text", ["2.5e25", "2.5E+25", "2.5 x 10^25", "25*10**24"])
def test_a_limit_may_be_written_as_an_agreement_has_it(audit, text):
    assert audit(as_meter(idle(60)), max_operations=text).ceiling.limit == 2.5e25


def test_a_smaller_gpu_than_the_power_shows_gets_no_ceiling(audit):
    assert audit(as_meter(readings(620, 600, 0)), device="A100").ceiling.operations is None
    spiky = np.where(np.arange(600) % 50 < 2, 620, readings(380, 600, 0))
    assert audit(as_meter(spiky), device="A100").ceiling.operations


def test_stamps_with_no_zone_count_in_the_worst_that_fits(tmp_path):
    log = write_log(tmp_path / "n.csv", [np.append(idle(120), readings(600, 120, 0))], rate_hz=1 / 30)
    declared = declaration(tmp_path / "d.json", 3600, device=H100)
    assert peak_s(verify(log, declared=declared)) == pytest.approx(3600, abs=1)
    assert peak_s(verify(log, declared=declared, options=powersig.ReadOptions(timezone="UTC"))) < 400


@pytest.mark.parametrize("poll_s", [300, 3600])
def test_rare_readings_clear_nothing(audit, poll_s):
    result = audit(as_meter(idle(300), rate_hz=1 / poll_s))
    assert (result.verdict, result.cleared) == ("inconclusive", 0) and peak_s(result) >= 300 * (poll_s - 75)


def test_lockstep_ends_where_the_work_does(audit, tmp_path):
    shared = 12 * readings(0, 240, 9)
    gpus = [np.concatenate([idle(110, n), readings(500, 240, n) + shared, idle(130, n + 2)]) for n in range(2)]
    (group,) = audit(write_log(tmp_path / "n.csv", gpus, rate_hz=1 / 30)).lockstep
    assert 6000 < group.seconds <= 7200 and group.periods[0].start_s >= 3300


def test_a_page_says_which_figures_are_above_the_limit(tmp_path):
    for limit, is_above in ((1e18, True), (1e19, False)):
        declared = declaration(tmp_path / "d.json", device=H100, max_operations=limit)
        assert verify(as_meter(readings(600, 600, 0)), declared=declared, report=tmp_path / "out").ceiling.is_within
        assert ("above the limit" in (tmp_path / "out/report.html").read_text()) == is_above


def test_a_broken_node_counts_at_the_peak_where_it_is_declared(tmp_path):
    (broken := tmp_path / "broken.prom").write_text("")
    logs = [scrapes(tmp_path / "n.prom", [idle(120)]), broken]
    declared = declaration(tmp_path / "d.json", 3600, device=H100, gpus=2)
    assert 3 * 3600 <= peak_s(powersig.fleet(logs, declared=declared, jobs=1)) < 4 * 3600
    assert powersig.fleet(logs, declared="inference", jobs=1).ceiling.operations is None


def test_a_node_whose_log_ends_early_counts_at_the_peak_for_the_rest(tmp_path):
    logs = [scrapes(tmp_path / f"n{n}.prom", [idle(count, n)], f"n{n}") for n, count in enumerate((240, 120))]
    result = powersig.fleet(logs, declared="inference", jobs=1)
    assert 3600 <= peak_s(result) < 4500 and result.ceiling.gpu_hours == pytest.approx(4)


def test_no_node_is_said_to_be_within_the_limit_of_its_fleet(tmp_path):
    declared, out = declaration(tmp_path / "d.json", max_operations=1e25), tmp_path / "fleet"
    result = powersig.fleet(scrapes(tmp_path / "n.prom", [idle(120)]), declared=declared, report=out, jobs=1)
    assert result.ceiling.is_within and "10<sup>25" not in (out / "nodes/n/report.html").read_text()


@pytest.fixture
def site(tmp_path):
    """An hour of three machines with two GPUs. One works, and the last lacks a GPU."""
    gpus = {"a": [idle(120, 0), idle(120, 1)], "b": [readings(600, 120, 2), idle(120, 3)], "c": [idle(120, 4)]}
    (folder := tmp_path / "site").mkdir()
    logs = [scrapes(folder / f"{host}.prom", own, host) for host, own in gpus.items()]
    return logs, declaration(tmp_path / "d.json", 3600, gpus=2)


@pytest.mark.parametrize("is_one_file", [False, True])
def test_one_input_of_several_machines_gives_the_same_fleet(site, tmp_path, keys, is_one_file):
    (logs, declared), whole = site, tmp_path / "all.prom"
    whole.write_text("".join(each.read_text() for each in logs))
    terms = {"declared": declared, "report": tmp_path / "fleet", "key": keys[0].private_key, "jobs": 1}
    first, resumed = (powersig.fleet(whole if is_one_file else logs[0].parent, **terms) for _ in range(2))
    apart = powersig.fleet(logs, declared=declared, jobs=1)
    assert first == resumed and powersig.check(terms["report"], public_key=keys[0].public_key).status == "valid"
    assert len(first.nodes) == 1 and peak_s(first) == pytest.approx(peak_s(apart))
    assert "of 3 nodes" in (terms["report"] / "fleet.html").read_text().replace("\xa0", " ")
    for one, other in zip(first.machines, apart.nodes, strict=True):
        assert (one.node, one.verdict, one.kinds) == (other.node, other.verdict, other.kinds)
        assert peak_s(one) == pytest.approx(peak_s(other)) and (terms["report"] / one.report).exists()


def test_an_unread_input_among_several_machines_leaves_no_ceiling(site):
    logs, declared = site
    logs[2].write_text("")
    assert powersig.fleet(logs[0].parent, declared=declared, jobs=1).ceiling.operations is None


def test_too_many_gpus_to_compare_are_compared_by_machine(audit, tmp_path, monkeypatch):
    for module in ("lockstep", "conclusion"):
        monkeypatch.setattr(f"powersig.audit.node.{module}.MAX_DEVICES", 3)
    pairs = [[readings(500, 240, n + k) + 12 * readings(0, 240, 9 + n) for k in range(2)] for n in (0, 2)]
    result = audit([scrapes(tmp_path / f"{host}.prom", gpus, host) for host, gpus in zip("ab", pairs, strict=True)])
    assert sorted(each.devices for each in result.lockstep) == [("a GPU 0", "a GPU 1"), ("b GPU 0", "b GPU 1")]
