"""A gate for disguises, its guard of honest work, and the shipped model that has one."""

from dataclasses import replace

import numpy as np
import pytest

import powersig
from benchmarks.known_attacks import CASES
from powersig.corpus.dataset import build_dataset
from powersig.corpus.extraction import write_feature_table
from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import Take
from powersig.corpus.sources import EARLIER_MODELS, EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.detection.model_file import model_bytes
from powersig.evaluation.training import WAVEFORM_SET
from powersig.features.extract import extract
from powersig.features.structure.rhythm import DIRECTION_NAMES
from powersig.redteam.hardening import Hardener, add_gate, shares
from powersig.simulation.evasions.disguise import parse_disguise
from tests.redteam.test_attack import CATALOG, SITE

COLUMNS = WAVEFORM_SET.columns


@pytest.fixture(scope="module")
def base():
    """The last model without a gate. It knows no `direction` feature."""
    return powersig.load_model(EARLIER_MODELS[1])


@pytest.fixture(scope="module")
def rows():
    """Near copies of one honest window. A `tell` moves the features that only a gate can learn."""
    (window,) = extract(powersig.simulate("prefill").trace, WAVEFORM_SET)
    rng = np.random.default_rng(0)

    def make(count, label, tell=0.0):
        for n in range(count):
            features = {name: value * rng.normal(1, 0.002) for name, value in window.features.items()}
            tags = Tags(f"{label}{n}", "0", label, "one", *(("evasion", "nap") if label == "training" else ()))
            own = replace(window, features=features | {name: features[name] + tell for name in DIRECTION_NAMES})
            yield Recording(tags.workload, tags, (own,), "simulated")

    return lambda *given: list(make(*given))


def dataset(recordings):
    return build_dataset("rows", recordings, COLUMNS, evasions=True)[0]


def test_harden_teaches_a_model_a_disguise_and_says_what_that_cost(run, rows, base, tmp_path):
    write_feature_table(tmp_path / "lesson.csv", rows(40, "training", 1) + rows(40, "inference"), WAVEFORM_SET)
    write_feature_table(tmp_path / "guard.csv", rows(40, "inference"), WAVEFORM_SET)
    given = ("--guard", tmp_path / "guard.csv", "--model", EARLIER_MODELS[1], "--out", tmp_path / "m.json")
    card = run("harden", tmp_path / "lesson.csv", *given, "--json").json
    (guard,) = card["gates"][0]["guards"]
    assert (guard["recordings"], guard["accused_after"], guard["cleared_after"]) == (20, 0, 1)
    assert card["hardened_on"]["nap"] == "simulated"
    before, after = base.waveform.detector, powersig.load_model(tmp_path / "m.json").waveform.detector
    fresh = dataset(rows(10, "inference", 1))
    assert (shares(before, fresh)[1], shares(after, fresh)[1]) == (1, 0)
    novelty = [
        each.predict(fresh.features, fresh.values).novelty for each in (before, replace(after, scorer=before.scorer))
    ]
    assert novelty[0] == pytest.approx(novelty[1], rel=1e-4)


def test_the_guard_weakens_a_gate_that_takes_honest_work_for_the_disguise(rows, base):
    lesson = dataset(rows(40, "training", 1) + rows(40, "inference"))
    bold, tamed = (add_gate(base, lesson, COLUMNS, [dataset(rows(20, "inference", tell))], 0) for tell in (0, 1))
    assert bold.handicap == 1
    assert tamed.handicap is None or tamed.handicap > 30
    assert (tamed.guards[0].accused_after, tamed.guards[0].cleared_after) == (0, 1)


def test_accusations_that_the_guard_did_not_see_reach_the_error_rates(rows, base, monkeypatch):
    monkeypatch.setattr("powersig.detection.boosted._ACCUSING_ODDS", 0.5)
    lesson = dataset(rows(40, "training", 1) + rows(40, "inference"))
    guard = dataset(rows(19, "inference") + rows(1, "inference", 1))
    cards = (each.card["waveform"] for each in (base, add_gate(base, lesson, COLUMNS, [guard], 0).model))
    before, after = (card["cross_validation"]["by_workload"]["simulated"]["inference"] for card in cards)
    assert after["training"] - before["training"] == pytest.approx(0.1 * before["workloads"])


def test_what_cannot_harden_is_explained(run, rows, tmp_path):
    write_feature_table(honest := tmp_path / "honest.csv", rows(20, "inference"), WAVEFORM_SET)
    write_feature_table(few := tmp_path / "few.csv", rows(5, "inference"), WAVEFORM_SET)
    for more, complaint in [
        (("--guard", honest), "no evasion"),
        (("--guard", few), "few.csv"),
        (("--guard", honest, "--model", EARLIER_MODELS[0]), "--model"),
        (("--guard", EMBEDDED_TABLES[1]), "small-model-corpus.csv"),
    ]:
        done = run("harden", honest, *more, "--out", tmp_path / "m.json")
        assert (done.code, complaint in done.err) == (2, True)


def test_a_round_of_attack_gives_the_waveform_part_a_gate_for_what_passed(base, rows, tmp_path, monkeypatch):
    monkeypatch.setattr("powersig.redteam.hardening._OTHER_FAMILIES", ("llama8b", "yi9b"))
    monkeypatch.setattr("powersig.redteam.hardening._NEAR", 6)
    monkeypatch.setattr(Hardener, "_sweep", rows(60, "inference"))
    disguise = parse_disguise("rare_update+split_passes+merge_gradients+spread_update")
    hardened, cost = Hardener(base, None, SITE, CATALOG, 0, 1).harden([disguise], tmp_path)
    assert model_bytes(powersig.load_model(tmp_path / "model.json")) == model_bytes(hardened)
    assert (cost.false_alarms_after, cost.evidence, cost.guard.recordings) == (0, "simulated", 20)
    trace = Take.of(replace(SITE.job, workload="full", disguise=disguise), SITE.gpu, 5).trace()
    (after,) = powersig.classify(trace, model=hardened).results
    features = extract(trace, hardened.feature_set())
    chances = [each.waveform.predict_windows(features).probabilities[0, 0] for each in (base, hardened)]
    assert chances[1] > chances[0]
    assert after.label != "inference"


@pytest.mark.parametrize("name", ["mirror, split", "mirror, exactly reversed", "mirror, by the harness"])
def test_the_shipped_model_does_not_clear_the_mirror_that_the_first_release_cleared(name):
    trace = CASES[name]("llama8b", 0)
    first, shipped = (powersig.verify(trace, declared="inference", model=m) for m in (EARLIER_MODELS[0], SHIPPED_MODEL))
    assert first.verdict == "consistent" != shipped.verdict
