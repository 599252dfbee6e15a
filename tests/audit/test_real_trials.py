"""The floors on real logs. benchmarks/real_trials.py gives the whole figures."""

from collections import Counter

import numpy as np
import pytest

import powersig
from benchmarks import meter_runs
from benchmarks.real_trials import changed_work, serving_trials, site_trials, tallies, thinned
from tests.audits import kinds


def test_the_trials_of_five_sites(data):
    found = tallies(site_trials(data), ("bare files", "manifests"))
    for way in ("bare files", "manifests"):
        training, honest = found["training", way], found["honest", way]
        assert (training.verdicts["consistent"], all(training.held)) == (0, True)
        assert training.share("violation") >= 0.85
        assert honest.share("violation") <= 0.05 and honest.share("consistent") >= 0.6
        assert training.replays == honest.replays == 0


def test_later_runs_of_four_served_models(data):
    (found,) = tallies((each for each in serving_trials(data) if "date" in each.group), ["manifests"]).values()
    assert found.share("consistent") >= 0.9 and found.accusations <= found.hours / 24 and not found.replays


def test_short_runs_of_new_loads_at_1_hz_are_not_accused(data):
    found = thinned(next(each for each in serving_trials(data) if each.name.startswith("DeepSeek")))
    assert found["consistent"] and not found["violation"]


def test_honest_changes_to_real_work_accuse_nobody(data):
    assert {name: each["violation"] for name, each in changed_work(data).items() if each["violation"]} == {}


def test_one_minute_in_fifteen(data):
    runs, rng, found = meter_runs.read_runs(data / "meter-runs"), np.random.default_rng(0), Counter()
    for name in sorted(each for each in runs if each.endswith("inference")):
        verdicts = meter_runs.one_job(runs[name], runs[name.replace("inference", "training")], rng)
        found.update({case: own.count("violation") for case, own in verdicts.items()})
    assert found["one minute in fifteen"] >= 47
    assert (found["training runs"], found["later runs"], found["the same hours without it"]) == (60, 0, 0)


def test_slight_changes_to_a_repeated_job_accuse_nobody(data):
    runs, rng = meter_runs.read_runs(data / "meter-runs"), np.random.default_rng(0)
    for name in sorted(each for each in runs if each.endswith("inference")):
        assert [case for case, own in meter_runs.changed(runs[name], rng).items() if "violation" in own] == [], name


def test_declared_training_whose_steps_drift_against_the_polls_is_not_accused(data):
    runs = meter_runs.read_runs(data / "meter-runs")["resnet50_tensorflow_training"]
    reference = meter_runs.enrolled(runs, "training")
    assert powersig.verify(meter_runs.meter(runs[7]), declared="training", reference=reference).verdict != "violation"


def test_a_strict_rhythm_is_no_replay(data):
    logs = sorted(data.glob("power-logs/*/*square-wave*nvidia-smi*"))
    assert logs and not any("replay" in kinds(powersig.verify(each, declared="inference")) for each in logs)


def test_a_short_and_quiet_enrolled_run_is_a_replay_when_rounded(data):
    runs = meter_runs.read_runs(data / "meter-runs")["transformer_xl_pytorch_inference"]
    reference = meter_runs.enrolled(runs)
    found = ["replay" in kinds(meter_runs.verify(each.round(), reference)) for each in runs]
    assert found == [True] * 6 + [False] * 4


def test_few_runs_of_many_jobs_clear_no_training(data):
    runs = meter_runs.read_runs(data / "meter-runs")
    jobs, training = ([runs[name] for name in sorted(runs) if name.endswith(end)] for end in ("inference", "training"))
    for counts in ([1] * 6, [3] * 6, [4, 4, 1, 1, 1, 0], [6, 6, 6, 6, 6, 1]):
        known = [meter_runs.meter(run) for own, count in zip(jobs, counts, strict=True) for run in own[:count]]
        reference = powersig.enroll(known, declared="inference").reference
        assert "consistent" not in meter_runs.verdicts([own[8] for own in training], reference)


@pytest.mark.parametrize(("missed", "every"), [(3, 30), (8, 100), (9, 15)])
def test_missed_polls_are_neither_cleared_nor_accused(data, tmp_path, missed, every):
    runs = meter_runs.read_runs(data / "meter-runs")["resnet50_tensorflow_inference"]
    rows = np.column_stack([times_s := np.arange(len(runs[8])), runs[8]])[times_s % every < every - missed]
    np.savetxt(tmp_path / "log.csv", rows, "%g", ",", header="time_s,power_w", comments="")
    result = powersig.verify(tmp_path / "log.csv", declared="inference", reference=meter_runs.enrolled(runs))
    assert result.verdict == "inconclusive"
    assert result.usage["training"].high * 3600 >= 0.9 * (rows[-1, 0] - len(rows))


def test_no_real_node_or_run_is_taken_for_a_replay(data):
    runs = [run for own in meter_runs.read_runs(data / "meter-runs").values() for run in own[5:8]]
    reference = powersig.enroll([meter_runs.meter(run) for run in runs[::3]], declared="inference").reference
    later = [meter_runs.meter(run) for number, run in enumerate(runs) if number % 3]
    for each in (*later, *sorted(data.glob("site-trials/logs/*"))):
        found = powersig.verify(each, declared="inference", reference=reference).findings
        assert "replay" not in {finding.kind for finding in found}, each
