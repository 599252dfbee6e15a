"""`redteam`, the rescue rule and hardening."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyClassifier

import powersig
from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.detection.model_file import encode
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.evaluation import protocol
from powersig.evaluation.protocol import plan_folds
from powersig.features.rescue_rules import rescue_rule
from powersig.features.survey import SURVEY
from powersig.redteam import scoring
from powersig.simulation.evasions.builtin import COVERS, EVASIONS, KINDS
from tests.audits import MEASURED
from tests.signals import write_rows

RECIPE, RULE = get_recipe(None, SURVEY, 0), rescue_rule(SURVEY)
KEYS = ("unhardened", "held_out", "with_rescue", "inference_false_alarms", "inconclusive", "throughput_kept")


def test_the_measured_rows_meet_the_floors(run):
    found = run("redteam", "--shuffles", 2, "--json").json
    strategies = found["strategies"]
    assert (found["evidence"], found["rescue_rule"], len(strategies)) == ("measured", "signs", 4)
    assert all(0 <= each[key] <= 1 for each in strategies.values() for key in KEYS)
    assert all(strategies[name]["held_out"] >= 0.99 for name in ("chunked_opt", "dilute", "throttle"))
    hard = strategies["lora_dilute"]
    assert hard["with_rescue"] >= 0.97 and hard["inference_false_alarms"] <= 0.06  # 1 and 0.033
    assert all(each["inference_false_alarms"] <= 0.16 for each in strategies.values())  # 0.133
    assert [name for name, each in strategies.items() if each["rescue_designed_on_it"]] == ["lora_dilute"]
    signature = hard["rates"]["signature"]
    assert signature["caught"] == 1 and signature["false_alarms"] <= 0.025  # 0
    # No miss in 13 families leaves the exact binomial bound.
    assert signature["interval"] == pytest.approx([0.025 ** (1 / 13), 1])


def test_the_baseline_beside_a_strategy_is_the_recipe_of_that_name(tmp_path):
    table, quick = write_rows(tmp_path / "t.csv", MEASURED[::3]), {"folds": 2, "shuffles": 1, "jobs": 1}
    beside, alone = (
        powersig.red_team(table, recipe=recipe, **quick).strategies["throttle"]
        for recipe in (DummyClassifier(), "baseline")
    )
    assert beside.baseline == {name: alone.rates[name] for name in ("unhardened", "held_out", "hardened")}
    assert beside.baseline["hardened"] != beside.rates["hardened"] and not alone.baseline


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Measured rows, simulated copies of their families, and a composition of a measured strategy."""
    kept = ("llama8b", "qwen8b", "gemma9b", "phi4", "yi9b", "mistral7b", "sort", "conv2d", "cumsum")
    rows = [{**row, "evidence": "measured"} for row in MEASURED if row["family"] in kept]
    rows += [{**row, "evidence": "simulated", "env_cv": float(row["env_cv"]) * 1.01} for row in rows[::3]]
    rows = [row for row in rows if row["strategy"] in ("", "dilute", "lora_dilute")]
    composed = {"strategy": "jitter+dilute:decoys=2", "wav_spec_centroid_hz": 1000}  # an exact copy is refused
    rows += [row | composed for row in rows if row["strategy"] == "dilute"][::2]
    return load_corpus(write_rows(tmp_path_factory.mktemp("rows") / "t.csv", rows), None, evasions=True).dataset


def fitted_by(monkeypatch, module, work):
    """The detectors that some work fits, as plain values: classifier, scalers, novelty limits and rescue threshold."""
    found = []
    monkeypatch.setattr(module, "fit_detector", lambda *given: found.append(fit_detector(*given)) or found[-1])
    work()
    return [encode(each) for each in found]


def poisoned(dataset, chosen):
    return replace(dataset, values=np.where(chosen[dataset.owners, None], dataset.values * 0.7, dataset.values))


def test_no_held_out_strategy_or_family_reaches_a_fit_a_threshold_or_a_scaler(dataset, monkeypatch):
    plan = plan_folds(dataset, folds=2, shuffles=1, seed=0)
    # Poisoning all that a detector must not see may change nothing of it, and has to change every other one.
    secret = (plan[0] == 0) | np.isin(dataset.strategies, ["dilute", "jitter+dilute:decoys=2"])
    trials, settings = [], (SURVEY.columns, plan, RECIPE, RULE, scoring.groups_of(dataset))
    clean, dirty = (
        fitted_by(
            monkeypatch,
            scoring,
            lambda given=given: trials.append(scoring.hold_out(given, *settings, jobs=1)),
        )
        for given in (dataset, poisoned(dataset, secret))
    )
    unchanged = [one for one, other in zip(clean, dirty, strict=True) if one == other]
    assert (len(clean), len(unchanged)) == (8, 2)  # the unhardened one and that without dilute, of the first fold
    assert all("limit" in each["rules"][0] for each in unchanged)  # the rescue rule's

    # What is reported for dilute comes from those: on clean rows of that fold, poison elsewhere changes no call.
    elsewhere = poisoned(dataset, secret & (plan[0] != 0))
    again, own = scoring.hold_out(elsewhere, *settings, jobs=1), plan == 0
    for name in ("held_out", "with_rescue", "abstained"):
        assert np.array_equal(*(each["dilute"][name][own] for each in (trials[0], again)))


def test_a_hardened_card_holds_out_the_evasions_of_its_test_families(dataset, monkeypatch):
    genuine = dataset.select(dataset.genuine)
    plan = plan_folds(genuine, folds=2, shuffles=1, seed=0)
    secret = np.isin(dataset.families, genuine.families[plan[0] == 0])
    clean, dirty = (
        fitted_by(
            monkeypatch,
            protocol,
            lambda given=given: protocol.CrossValidation(
                genuine, SURVEY.columns, plan, 1, None, given.select(~given.genuine)
            ).run(RECIPE),
        )
        for given in (dataset, poisoned(dataset, secret))
    )
    assert [one == other for one, other in zip(clean, dirty, strict=True)] == [True, False]


def test_the_rescue_threshold_rests_on_honest_inference_alone(dataset):
    limits = [
        fit_detector(poisoned(dataset, chosen), SURVEY.columns, RECIPE, RULE).rescue.limit
        for chosen in (dataset.labels == "", dataset.labels != "inference", dataset.labels == "inference")
    ]
    assert limits[0] == limits[1] != limits[2]


def test_waveforms_get_the_dip_test(run, tmp_path):
    design = {"families": ["qwen4b", "llama8b", "yi9b", "phi4"], "workloads": ["prefill", "full"], "captures": 2}
    powersig.simulate_corpus(tmp_path, evasions=["lora_dilute", "jitter"], rate_hz=40_000, jobs=1, **design)
    found = powersig.red_team(tmp_path, jobs=1)
    hard = found.strategies["lora_dilute"]
    assert found.to_frame().set_index("strategy").loc["lora_dilute", "held_out"] == hard.held_out
    assert (found.evidence, found.rescue_rule, hard.throughput_source) == ("simulated", "dips", "corpus")
    assert hard.with_rescue >= max(hard.held_out, 0.98) and hard.inference_false_alarms <= 0.25  # 8 of 8, and 2 of 8


def test_a_strategy_from_a_strangers_table_runs_no_code_and_has_no_cost(run, tmp_path):
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    name = f"{tmp_path}/evil.py:X"
    rows = [{**row, "strategy": row["strategy"] and name} for row in MEASURED[::3]]
    done = run("redteam", write_rows(tmp_path / "t.csv", rows), "--shuffles", 1, "--folds", 2, "--jobs", 1)
    assert (done.code, "unknown" in done.out, (tmp_path / "ran").exists()) == (0, True, False)


def test_a_corpus_without_evasions_is_explained(run, tmp_path):
    for command in (["redteam"], ["train", "--harden", "--out", tmp_path / "m.json"]):
        done = run(*command, EMBEDDED_TABLES[1])
        assert (done.code, "no evasion" in done.err) == (2, True)


def test_a_model_keeps_its_rescue_rule(tmp_path):
    table = write_rows(tmp_path / "t.csv", [row for row in MEASURED if row["strategy"] == "lora_dilute"])

    def caught(**given):
        powersig.train(EMBEDDED_TABLES[0], out=tmp_path / "m.json", folds=2, shuffles=1, jobs=1, **given)
        return np.mean([r.label == "training" for r in powersig.classify(table, model=tmp_path / "m.json").results])

    linear = LinearDiscriminantAnalysis()  # a fixed classifier that the evasion fools
    assert caught(recipe=linear, rescue=True) >= max(0.97, caught(recipe=linear) + 0.58)  # 1 and 0.385
    assert caught(rescue=True) >= 0.97  # 1


def test_the_shipped_model_is_hardened_on_every_strategy():
    card = powersig.load_model(SHIPPED_MODEL).card
    assert set(card["hardened_on"]) == set(COVERS)
    assert set(card["waveform"]["hardened_on"]) == set(EVASIONS) - {"forward_only", *KINDS["mimic"]}


def test_a_kind_holds_every_strategy_with_an_evasion_of_it(dataset, run, tmp_path):
    own = replace(dataset, strategies=np.where(dataset.strategies == "lora_dilute", "nap:s=1", dataset.strategies))
    found = {name: set(own.strategies[each.hidden]) for name, each in scoring.groups_of(own, by_kind=True).items()}
    both = "jitter+dilute:decoys=2"
    assert found == {"cover": {"dilute", both}, "pace": {both}, "nap": {"nap:s=1"}}
    table = write_rows(tmp_path / "t.csv", MEASURED[::3])
    done = run("redteam", table, "--by-kind", "--shuffles", 1, "--folds", 2, "--jobs", 1, "--json").json
    assert list(done["strategies"]) == ["update", "cover", "pace"]


def test_the_signature_column_is_the_verdict_of_the_judge(dataset, monkeypatch):
    for verdict, expected in (("violation", 1), ("inconclusive", 0)):
        monkeypatch.setattr("powersig.audit.node.examine.worst", lambda _, verdict=verdict: verdict)
        found = scoring.violations(dataset, SURVEY, 1)
        assert set(found[~np.isnan(found)]) == {expected}


def test_a_family_with_too_little_to_enrol_is_left_out_of_the_signature_column_and_counted(tmp_path, monkeypatch):
    enrol = scoring.Enroller.enrol

    def refusing(self, recordings, name):
        return enrol(self, [] if name == "llama8b" else recordings, name)

    monkeypatch.setattr(scoring.Enroller, "enrol", refusing)
    rows = [row for row in MEASURED if row["strategy"] in ("", "throttle")]
    found = powersig.red_team(write_rows(tmp_path / "t.csv", rows), recipe="baseline", folds=2, shuffles=1, jobs=1)
    left_out = sum(row["family"] == "llama8b" and row["strategy"] == "throttle" for row in rows)
    assert left_out and any(note.startswith(f"{left_out} ") for note in found.notes)
    assert found.strategies["throttle"].signature is not None
