"""What the shipped model and its recipe may not get wrong. benchmarks/ has the whole figures."""

from collections import Counter
from dataclasses import replace

import numpy as np

import powersig
from benchmarks.screening import minutes
from powersig.corpus.dataset import load_corpus
from powersig.corpus.simulated import sweep_takes
from powersig.corpus.sources import EMBEDDED_TABLES, SIMULATED_TABLES
from powersig.detection.classification import classify_recording
from powersig.detection.recipes import fit_detector, get_recipe
from powersig.evaluation.protocol import plan_folds, predict_dataset
from powersig.features.rescue_rules import rescue_rule
from powersig.features.survey import SURVEY
from powersig.trace import LABELS


def test_evasions_of_unseen_families_are_never_cleared_and_inference_is_seldom_accused():
    rows = load_corpus([*EMBEDDED_TABLES, *SIMULATED_TABLES], None, evasions=True).dataset
    (folds,) = plan_folds(rows, folds=5, shuffles=1, seed=0)
    said, is_measured = np.full(len(folds), "", object), rows.evidences == "measured"
    for held in (folds == fold for fold in range(5)):
        fitted = fit_detector(rows.select(~held), SURVEY.columns, get_recipe(None, SURVEY, 0), rescue_rule(SURVEY))
        probabilities, conclusive = predict_dataset(fitted, rows.select(held & is_measured))
        said[held & is_measured] = np.where(conclusive, np.array(LABELS)[probabilities.argmax(axis=1)], "?")
    assert set(said[is_measured & ~rows.genuine]) <= {"training", "?"}
    assert np.mean(said[is_measured & (rows.strategies == "lora_dilute")] == "training") >= 0.8
    assert len(set(rows.workloads[(rows.labels == "inference") & np.isin(said, ["training", "non-ai"])])) <= 1


def test_honest_work_with_pauses_is_seldom_accused_as_a_table():
    table_part = replace(powersig.load_model(), waveform=None)
    honest = [take for take in sweep_takes(120, 78) if take.tags.label == "inference"]
    said = Counter(classify_recording(table_part, take.recording(SURVEY)).label for take in honest)
    assert said["training"] + said["non-ai"] <= 0.03 * said.total() + 1  # one more for so small a sample


def test_honest_serving_is_cleared_through_imperfect_probes(data):
    said = Counter(each.label for _, trace in minutes(data, 6, 50, 5) for each in powersig.classify(trace).results)
    assert said["inference"] >= 0.8 * said.total() and said["inference"] + said["inconclusive"] == said.total()
