"""The model file, and the model that ships."""

import hashlib
import json
import os
import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import RandomForestClassifier

import powersig
from powersig import InputError, load_model, save_model
from powersig.corpus.sources import EARLIER_MODELS, EMBEDDED_TABLES, SHIPPED_MODEL

SMALL = EMBEDDED_TABLES[1]
STORED = Path(__file__).parent.parent / "stored"
COMMITTEE = STORED / "2" / "committee.json"  # of a recipe that release 0.2 had


def probabilities(model):
    return [list(each.probabilities.values()) for each in powersig.classify(EMBEDDED_TABLES, model=model).results]


def resealed(body, path):
    """Write a changed model with a checksum that fits, as a stranger could."""
    signed = {key: value for key, value in body.items() if key not in ("format", "format_version", "sha256")}
    digest = hashlib.sha256(json.dumps(signed, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(body | {"sha256": digest}))
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The text of small models, by the kind of classifier."""
    path = tmp_path_factory.mktemp("models") / "model.json"
    texts = {"committee": COMMITTEE.read_text()}
    for name, recipe in (("kernel", "kernel"), ("trees", RandomForestClassifier(3, random_state=0))):
        powersig.train(SMALL, recipe=recipe, out=path, folds=2, shuffles=1, jobs=1)
        texts[name] = path.read_text()
    return texts


@pytest.mark.parametrize("recipe", ["kernel", "forest", "xgboost"])
def test_a_model_reads_back_with_the_same_answers(recipe, tmp_path):
    trained = powersig.train(SMALL, recipe=recipe, out=tmp_path / "m", folds=2, shuffles=1, jobs=1).model
    loaded = load_model(tmp_path / "m")
    assert json.dumps(loaded.card) == json.dumps(trained.card)
    np.testing.assert_allclose(probabilities(loaded), probabilities(trained), atol=1e-12)


@pytest.mark.parametrize(
    "path", [SHIPPED_MODEL, *EARLIER_MODELS, STORED / "1" / "model.json", COMMITTEE], ids=lambda path: path.name
)
def test_a_stored_model_gives_its_stored_answers_and_saves_to_the_same_bytes(path, tmp_path):
    save_model(load_model(path), tmp_path / "m")
    assert (tmp_path / "m").read_bytes() == path.read_bytes()


def test_stored_inputs_may_hold_features_that_the_detector_does_not_take(tmp_path):
    model = load_model(COMMITTEE)
    save_model(replace(model, samples=np.pad(model.samples, ((0, 0), (0, 2)))), tmp_path / "wide.json")
    assert load_model(tmp_path / "wide.json").samples.shape[1] == len(model.detector.features) + 2


def test_a_model_of_a_recipe_that_is_gone_still_classifies():
    found = powersig.classify(SMALL, model=COMMITTEE).results
    assert load_model(COMMITTEE).card["recipe"] == "committee"
    assert [each.label for each in found] == [each.tags["label"] for each in found]


def test_the_shipped_model_is_what_the_documented_command_fits():
    corpora = [*EMBEDDED_TABLES, *sorted(SMALL.parent.glob("simulated-*"))]
    fresh, shipped = powersig.train(corpora, harden=True, folds=2, shuffles=1).model, load_model(SHIPPED_MODEL)
    assert fresh.card["corpus"] == shipped.card["corpus"]
    np.testing.assert_allclose(probabilities(shipped), probabilities(fresh), atol=0.01)


def test_the_shipped_card_states_its_limits():
    card = load_model(SHIPPED_MODEL).card
    assert (card["evidence"], card["feature_set"], len(card["features"])) == ("mixed", "survey", 20)
    assert card["corpus"]["kinds_simulated_only"] == ["ddp", "decode", "graph_decode", "serving"]
    assert card["cross_validation"]["scored_on"] == "measured"
    assert card["cross_validation"]["shuffles"] >= 8
    for limit in ("Optimistic", "38 kS/s", "envelope is wider", "unchecked on real waveforms"):
        assert limit in " ".join(card["notes"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: b"", "not a powersig model"),
        (lambda text: pickle.dumps({"format": "powersig-model"}), "model"),
        (lambda text: b"[" * 100_000, "not a powersig model"),
        (lambda text: b'{"a": 1}', "not a powersig model"),
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: text.replace(b'"measured"', b'"simulated"', 1), "checksum"),
        (lambda text: text.replace(b'"format_version":2', b'"format_version":3'), "newer.*Upgrade"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(change, message, tmp_path):
    (tmp_path / "m").write_bytes(change(SHIPPED_MODEL.read_bytes()))
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m")


def test_changed_answers_are_noticed_even_with_a_good_checksum(saved, tmp_path):
    body = json.loads(saved["committee"])
    body["detector"]["scorer"]["second"]["weights"][0] += 1
    with pytest.raises(InputError, match="stored answers"):
        load_model(resealed(body, tmp_path / "m"))


def test_a_number_whose_square_overflows_is_refused(saved, tmp_path):
    body = json.loads(saved["committee"])
    body["detector"]["neighbourhoods"][0]["examples"][2][0] = 1e308
    with pytest.raises(InputError, match="damaged"):
        load_model(resealed(body, tmp_path / "m"))


def test_a_tree_with_a_loop_is_refused(saved, tmp_path):
    body = json.loads(saved["trees"])
    body["detector"]["scorer"]["members"][0]["left"][0] = 0
    with pytest.raises(InputError, match="tree is malformed"):
        load_model(resealed(body, tmp_path / "m"))


def test_a_model_cannot_name_code_to_run(saved, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "plugin.py").write_text(f"open({str(marker)!r}, 'w').close()\nSET = 1\n")
    body = json.loads(saved["committee"])
    body["needs"]["feature_set"] = f"{tmp_path / 'plugin.py'}:SET"
    with pytest.raises(InputError, match="not built in"):
        powersig.classify(SMALL, model=resealed(body, tmp_path / "m"))
    assert not marker.exists()


@settings(max_examples=300)
@given(kind=st.sampled_from(["committee", "kernel", "trees"]), choices=st.data())
def test_any_changed_value_gives_a_clean_error_or_sound_probabilities(saved, tmp_path_factory, kind, choices):
    body = json.loads(saved[kind])
    holder, key = body, choices.draw(st.sampled_from(["detector"] * 5 + ["needs", "samples", "answers", "families"]))
    for _ in range(choices.draw(st.integers(0, 12))):
        if isinstance(inner := holder[key], dict | list) and inner:
            holder, key = (
                inner,
                choices.draw(st.sampled_from(list(inner if isinstance(inner, dict) else range(len(inner))))),
            )
    holder[key] = choices.draw(st.sampled_from([None, -1, 0, 10**30, 1e308, 1e-320, "x", [], [[]], {}, True]))
    with suppress(InputError):
        for result in powersig.classify(SMALL, model=resealed(body, tmp_path_factory.getbasetemp() / "m")).results:
            assert result.label == "inconclusive" or sum(result.probabilities.values()) == pytest.approx(1)


def test_a_failed_write_leaves_the_old_model(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    old = '{"format":"powersig-model"}'
    (tmp_path / "m").write_text(old)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        save_model(load_model(SHIPPED_MODEL), tmp_path / "m")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("m", old)]
