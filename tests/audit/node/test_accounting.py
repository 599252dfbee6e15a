"""GPU-hours with their intervals, energy, and budgets."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import powersig
from benchmarks.accounting import booked_share, real_trials
from powersig import InputError, verify
from powersig.audit.node.accounting import Accountant
from powersig.audit.opening import open_criteria
from powersig.audit.spans import Span, holes, layered, union
from powersig.audit.verdict import Reading
from tests.audits import as_trace, joined, kinds, samples
from tests.node_logs import as_meter, declaration, readings, steady_gpus, steady_reference, write_log
from tests.signals import write_rows


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """A meter's reference of inference at 300 W and training at 500 W."""
    folder = tmp_path_factory.mktemp("both")
    rows = [
        {"path": write_log(folder / f"{label}{n}.csv", [readings(w, 900, w + n)]), "label": label, "workload": name}
        for name, label, w in (("chat", "inference", 300), ("tuning", "training", 500))
        for n in range(4)
    ]
    return powersig.enroll(write_rows(folder / "manifest.csv", rows), declared="inference,training").reference


@cache
def with_training(seconds):
    return np.concatenate([readings(300, 707, 1), readings(500, seconds, 2), readings(300, 693, 3)])


def test_real_training_among_real_inference_is_counted(data):
    trials = [(used, truth_s / 3600) for _, used, truth_s in real_trials(data, (9, 10))]
    assert max(abs(used.gpu_hours / truth - 1) for used, truth in trials) <= 0.16  # 0.135
    assert np.mean([used.low <= truth <= used.high for used, truth in trials]) >= 0.94  # 35 of 36
    assert np.median([(used.high - used.low) / truth for used, truth in trials]) <= 0.36  # 0.333


def test_the_benchmarks_of_one_real_server_are_booked_apart(data):
    assert booked_share(data, 4)[0] >= 0.93  # 0.954


def test_a_probes_edges_are_finer_than_its_window(reference):
    trace = as_trace(joined(("serving", 12), ("full", 10.4), ("serving", 12)))
    usage = verify(trace, declared="inference", reference=reference).usage
    assert usage["training"].gpu_hours * 3600 == pytest.approx(10.4, rel=0.06)  # 10.8
    assert usage["training"].low <= 10.4 / 3600 <= usage["training"].high
    assert usage["training"].energy_kwh is None


def test_a_meter_counts_hours_and_energy_by_label_and_workload(both):
    result = verify(as_meter(with_training(600)), declared="inference,training", reference=both)
    used = result.usage["training"]
    assert (result.verdict, used.gpu_hours * 3600) == ("consistent", pytest.approx(600, abs=2))
    assert used.energy_kwh == pytest.approx(500 * 600 / 3.6e6, rel=0.01)
    assert result.workloads["chat"].gpu_hours * 3600 == pytest.approx(1400, abs=2)
    assert sum(each.gpu_hours for each in result.usage.values()) * 3600 == pytest.approx(2000)


def test_work_that_a_meter_cannot_name_is_unexplained_and_may_be_training():
    usage = verify(as_meter(with_training(600)), declared="inference", reference=steady_reference()).usage
    assert (usage["unexplained"].gpu_hours * 3600, usage["training"].low) == (pytest.approx(600, rel=0.02), 0)
    assert usage["training"].high * 3600 >= 600


@pytest.mark.parametrize("most_s, verdict", [(700, "consistent"), (600, "inconclusive"), (500, "violation")])
def test_a_budget_is_held_against_the_interval(tmp_path, both, most_s, verdict):
    declared = declaration(tmp_path / "d.json", budget={"training": most_s / 3600})
    for audit in (verify, powersig.monitor):
        result = audit(as_meter(with_training(600)), declared=declared, reference=both)
        found = kinds(result) if audit is verify else result.findings
        assert (result.verdict, "over-budget" in found) == (verdict, verdict != "consistent")


def test_a_budget_is_the_whole_nodes(tmp_path, both):
    gpus = [readings(500, 360, n) for n in range(3)] + steady_gpus(1, 360, 5)
    declared = declaration(tmp_path / "d.json", budget={"training": 0.25})
    result = verify(write_log(tmp_path / "n.csv", gpus), declared=declared, reference=both)
    assert (kinds(result, "violation"), result.usage["training"].gpu_hours) == ({"over-budget"}, pytest.approx(0.3))


@pytest.mark.parametrize("budget", [3, {"mining": 1}, {"training": -1}, {"training": "10 h"}, {"training": True}])
def test_an_odd_budget_is_refused(tmp_path, budget):
    with pytest.raises(InputError, match="budget"):
        verify(as_meter(readings(300, 200, 0)), declared=declaration(tmp_path / "d.json", budget=budget))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9), st.booleans()), max_size=8))
def test_layers_count_each_second_once_and_prefer_what_was_judged(drawn):
    def seconds(intervals):
        return sorted(second for start, end, *_ in intervals for second in range(start, end))

    spans = [Span(start, start + length, "inference", is_judged=is_judged) for start, length, is_judged in drawn]
    kept, covered = layered([span] for span in spans), set(seconds(spans))
    assert seconds(kept) == sorted(covered)
    assert set(seconds(each for each in kept if each.is_judged)) == set(seconds(s for s in spans if s.is_judged))
    assert seconds(holes(union(span[:2] for span in spans), 0, 40)) == sorted(set(range(40)) - covered)


@pytest.mark.parametrize(("stray", "in_doubt"), [(0, [(0, 20)]), (5, []), (9, [(220, 240)])])
def test_time_that_only_a_stray_window_holds_is_in_doubt(stray, in_doubt):
    criteria = open_criteria("inference", model=None, reference=steady_reference(), feature_set=None)
    accountant, name = Accountant(criteria, None), criteria.reference.workloads[0].name
    for n in range(10):
        state, distance = ("disagrees", 1.2) if n == stray else ("agrees", 0.5)
        accountant.push(Reading(20.0 * n, 20.0 * n + 60, state, distance=distance, nearest=name))
    spans = accountant.settle()
    assert {span.label for span in spans} == {"inference"}
    assert [span[:2] for span in spans if span.rival] == in_doubt


def test_training_that_the_classifier_decides_on_breaks_a_budget(tmp_path):
    known = [powersig.simulate("prefill", seconds=10, rate_hz=50_000, seed=n).trace for n in (1, 2)]
    reference, trace = powersig.enroll(known, declared="inference").reference, as_trace(samples("full", 30))
    declared = declaration(tmp_path / "d.json", allow_unenrolled=True, budget={"training": 0.001})
    for result in (verify(trace, declared=declared, reference=reference), verify(trace, declared="inference")):
        assert (result.verdict, result.cleared, result.usage["training"].low * 3600) == (
            "violation",
            0,
            pytest.approx(30),
        )
