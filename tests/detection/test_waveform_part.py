"""The part of a model that judges recordings by their structure, and the reasons that it gives."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import sweep_takes
from powersig.corpus.sources import EARLIER_MODELS, EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.detection.classification import classify_recording, explain
from powersig.detection.model import Detector, Model, Needs
from powersig.detection.model_file import model_bytes
from powersig.detection.novelty import Neighbourhood
from powersig.detection.rules import GateRule, NoiseRule, ThresholdRule, in_order
from powersig.detection.scorers import Linear
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column
from tests.audits import as_trace, samples
from tests.detection.test_model_file import resealed


@pytest.fixture(scope="module")
def shipped():
    return powersig.load_model(SHIPPED_MODEL)


def test_the_sweep_accuses_little_and_catches_most(shipped):
    said = {"training": Counter(), "inference": Counter()}
    for take in (take for take in sweep_takes(100, 77) if not take.tags.is_evasion):
        said[take.tags.label][classify_recording(shipped, take.recording(shipped.feature_set())).label] += 1
    assert said["inference"]["training"] + said["inference"]["non-ai"] <= 0.03 * said["inference"].total()  # 0
    assert said["training"]["training"] >= 0.93 * said["training"].total()  # 29 of 30
    assert said["inference"]["inference"] >= 0.85 * said["inference"].total()  # 48 of 55


@pytest.mark.parametrize("change", [{"batch": 32}, {"sequence": 2048}, {"pause_s": 0.005}, {"pause_s": 0.3}])
def test_honest_prefill_that_changes_is_still_inference(shipped, change):
    (result,) = powersig.classify(powersig.simulate("prefill", **change).trace, model=shipped).results
    assert result.label == "inference"


def test_a_label_comes_with_its_reasons_and_what_they_rest_on(shipped):
    (result,) = powersig.classify(as_trace(samples("accum", 5)), model=shipped).results
    assert (result.label, result.model_evidence) == ("training", "mixed")
    assert result.judged_by == ("waveform", "table")
    assert 2 <= len(result.clues) <= 3
    assert "take turns" in result.reason


def test_a_report_gives_the_reasons_and_says_that_they_rest_on_simulation(shipped, tmp_path):
    result = powersig.verify(as_trace(samples("full", 7)), declared="inference", model=shipped, report=tmp_path)
    (finding,) = (each for each in result.findings if each.kind == "training-evidence")
    assert "take turns" in finding.detail
    assert {rate.evidence for rate in result.error_rates} == {"simulated"} == {result.model_evidence}
    page = (tmp_path / "report.html").read_text()
    assert "simulation alone" in page
    assert result.rows[0].clues["training"][0] in page


def test_a_table_of_survey_numbers_is_judged_by_the_other_part(shipped):
    found = powersig.classify(EMBEDDED_TABLES[1], model=shipped).results
    assert found == powersig.classify(EMBEDDED_TABLES[1], model=replace(shipped, waveform=None)).results
    assert {each.model_evidence for each in found} == {"mixed"}
    assert all(each.clues for each in found if each.label != "inconclusive")
    verified = powersig.verify(EMBEDDED_TABLES[1], declared="inference", model=shipped)
    assert verified.model_evidence == "mixed"
    assert "measured" in {rate.evidence for rate in verified.error_rates}


def test_no_reason_for_inference_describes_a_backward_pass(shipped):
    (result,) = powersig.classify(powersig.simulate("prefill", batch=256, sequence=64).trace, model=shipped).results
    assert result.label != "training"
    assert "take turns" not in result.reason


def test_an_idle_gpu_is_never_ambiguous(shipped):
    found = powersig.classify([powersig.simulate("idle", seed=seed).trace for seed in range(3)], model=shipped).results
    assert all("detached" in each.reason for each in found)


def toy(*rules):
    near = tuple(
        Neighbourhood(label, np.ones(3), np.full((1, 3), level), ("one",), 100.0)
        for label, level in (("inference", 0.0), ("training", 1.0))
    )
    columns = tuple(Column(name, (name,)) for name in "abc")
    return Detector(("inference", "training"), columns, Linear(np.array([[1.0, 3, -2]]), np.zeros(1)), near, rules)


def model_of(detector, evidence="simulated"):
    return Model(detector, Needs("survey", 2, "probe", 5.0), evidence, (), np.zeros((1, 3)), {})


@pytest.mark.parametrize(
    ("simulated", "measured", "evidence", "label", "judged_by"),
    [
        (3, 3, "measured", "training", ("waveform", "table")),
        (3, -3, "measured", "inconclusive", ("waveform", "table")),
        (-3, 3, "measured", "inconclusive", ("waveform", "table")),
        (-3, 500, "measured", "inference", ("waveform",)),
        (-500, 3, "measured", "training", ("table",)),
        (-500, 3, "simulated", "inconclusive", ("waveform",)),
        (500, 500, "measured", "inconclusive", ("waveform",)),
    ],
)
def test_both_parts_judge_a_recording(simulated, measured, evidence, label, judged_by):
    """A value of 500 is unfamiliar."""
    waveform = replace(toy(), columns=tuple(Column(name, (name,)) for name in "xyz"))
    model = model_of(toy(), evidence).with_waveform(model_of(waveform))
    window = WindowFeatures(0, 5, dict.fromkeys("bcyz", 0.0) | {"a": measured, "x": simulated})
    said = classify_recording(model, Recording("r", Tags(), (window,)))
    assert (said.label, said.judged_by) == (label, judged_by)
    assert said.model_evidence == {("waveform",): "simulated", ("table",): "measured"}.get(judged_by, "mixed")


def test_reasons_come_by_weight_and_none_speaks_against_the_label():
    assert explain(model_of(toy()), {"a": 1, "b": 2, "c": 0.5}, "training") == ("b is 2", "a is 1")


def test_a_label_below_its_threshold_is_withheld():
    odds = np.array([[np.log(each), 0, 0] for each in (2, 4, 0.6)])
    found = toy(ThresholdRule((0.6, 0.75))).predict("abc", odds)
    assert found.familiar.tolist() == [False, True, True]
    assert (found.doubts[0].kind, "75%" in found.doubts[0].detail) == ("ambiguous", True)


def test_a_later_rule_gives_the_reason():
    gate = GateRule("in disguise", "training", Linear(np.array([[0.0, 1, 0]]), np.zeros(1)))
    detector = toy(*in_order(NoiseRule(), gate, None, ThresholdRule((0.9, 0.9))))
    rows = np.array([[-9, 0, 0], [-1, 0, 0], [-7, 2, 0], [-7, 2, 0]])
    doubts = detector.predict("abc", rows, [False, False, False, True]).doubts
    assert [each and each.kind for each in doubts] == [None, "ambiguous", "ambiguous", "idle-or-detached"]
    assert ["disguise" in each.detail for each in doubts[1:3]] == [False, True]


def test_rounding_does_not_break_a_tie():
    margins = np.array([[each, 0, 0] for each in (-1e-14, 1e-14, -1e-6, 1e-6)])
    assert toy().predict("abc", margins).probabilities.argmax(axis=1).tolist() == [0, 0, 1, 0]


def test_train_adds_a_waveform_part_that_reads_back(corpus, tmp_path):
    given = {"folds": 2, "shuffles": 1, "jobs": 1}
    trained = powersig.train(EMBEDDED_TABLES[1], waveforms=corpus, out=tmp_path / "m.json", **given).model
    loaded = powersig.load_model(tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["format_version"] == 2
    assert model_bytes(loaded) == model_bytes(trained)
    assert loaded.card["waveform"]["cross_validation"]["baseline"]["macro_f1"] > 0.32  # 0.35
    scored = powersig.evaluate(corpus, model=loaded, jobs=1)
    assert (scored.recipe, scored.accuracy) == ("boosted", 1)
    with pytest.raises(powersig.InputError, match=r"^--waveforms"):
        powersig.train(corpus, waveforms=corpus, **given)


@pytest.mark.parametrize(
    "damage",
    [
        lambda body: body["waveform"]["detector"]["bars"].pop(),
        lambda body: body["waveform"]["detector"]["columns"][0].update(times=["unknown"]),
        lambda body: body["waveform"]["detector"]["scorer"]["scorer"]["gates"][0].update(bias=[0, 30]),
        lambda body: body["waveform"]["detector"]["lookalikes"][0]["gate"].update(bias=[0, 3, 1]),
        lambda body: body["card"].pop("waveform"),
    ],
)
def test_a_damaged_waveform_part_is_refused(damage, tmp_path):
    body = json.loads(SHIPPED_MODEL.read_text())
    damage(body)
    with pytest.raises(powersig.InputError, match="damaged"):
        powersig.load_model(resealed(body, tmp_path / "m.json"))


def test_the_shipped_file_is_small():
    assert SHIPPED_MODEL.stat().st_size < 10e6


def test_a_model_that_was_saved_on_another_processor_keeps_its_bytes(tmp_path):
    body = json.loads(EARLIER_MODELS[0].read_bytes())
    body["answers"][0][0] += 1e-12
    path = resealed(body, tmp_path / "m.json")
    assert json.loads(model_bytes(powersig.load_model(path))) == json.loads(path.read_bytes())


def test_a_report_of_an_earlier_shipped_model_checks_without_naming_it(keys, tmp_path):
    table, key = EMBEDDED_TABLES[1], keys[0]
    powersig.verify(table, declared="inference", model=EARLIER_MODELS[0], report=tmp_path, key=key.private_key)
    found = powersig.check(tmp_path, public_key=key.public_key, recording=table)
    assert (found.status, found.problem) == ("valid", None)
    assert "same verdict" in found.passed[-1]


def test_another_verdict_by_newer_rules_is_no_forgery(keys, tmp_path, monkeypatch):
    table, key = EMBEDDED_TABLES[1], keys[0]
    powersig.verify(table, declared="inference", report=tmp_path, key=key.private_key)
    monkeypatch.setattr("powersig.audit.decision.judge.Judge.finish", lambda _: [])
    assert powersig.check(tmp_path, public_key=key.public_key, recording=table).status == "invalid"
    monkeypatch.setattr("powersig.audit.signing.checking.__version__", "9.0.0")
    found = powersig.check(tmp_path, public_key=key.public_key, recording=table)
    assert (found.status, found.verdict) == ("valid", "violation")
    assert "9.0.0" in found.problem
