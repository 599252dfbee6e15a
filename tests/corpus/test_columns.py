"""A researcher's own columns, joined sets, duplicates, and the table that `features` writes by default."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import powersig
from powersig import InputError
from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.features.extract import extract
from powersig.features.registry import FEATURE_SETS, get_feature_set
from tests.audits import as_trace, samples, save
from tests.signals import in_blocks, read_rows, work, write_rows

LLM, SMALL = EMBEDDED_TABLES
QUICK = {"folds": 2, "shuffles": 1, "jobs": 1}
SURVEY = list(FEATURE_SETS["survey"].names)
MINE = """
from powersig import FeatureSet, FrontEnd
MINE = FeatureSet("mine", 1, FrontEnd("probe", 38_000), 5.0, ("peak",), lambda w: {"peak": w.samples.max()})
"""


@pytest.fixture
def frame():
    """Measured rows, with a column that tells their labels apart."""
    found = pd.read_csv(LLM).iloc[::3]
    return found.assign(mine=found.label.factorize()[0] + np.random.default_rng(0).normal(0, 0.1, len(found)))


def features_of(corpora, feature_set=None):
    found = load_corpus(corpora, feature_set, structure=True)
    return found.dataset.features, " ".join(found.warnings)


def test_an_own_column_reaches_the_default_recipe(frame):
    blind = frame.assign(**{name: np.random.default_rng(1).permutation(frame[name]) for name in SURVEY})
    scores = [powersig.evaluate(each, control=False, **QUICK).accuracy for each in (blind, blind.drop(columns="mine"))]
    assert scores[0] > 0.75 > 0.55 > scores[1]
    assert powersig.red_team(frame, recipe="baseline", **QUICK).feature_set == "survey+columns"


@pytest.mark.parametrize("without", [[], SURVEY], ids=["beside survey", "alone"])
def test_a_saved_model_reads_own_columns_and_names_them_where_they_lack(frame, tmp_path, without):
    frame, path = frame.drop(columns=without), tmp_path / "model.json"
    powersig.train(frame, out=path, harden=True, **QUICK)
    said = powersig.classify(frame, model=path).to_frame()
    assert (said.label == frame.label).mean() > 0.8 and powersig.evaluate(frame, model=path).accuracy > 0.9
    assert powersig.verify(frame[frame.kind == "full"], declared="inference", model=path).verdict == "violation"
    for lacking in (LLM, as_trace(samples("prefill", 5))):
        assert "mine" in str(powersig.classify(lacking, model=path).errors[0])
    with pytest.raises(InputError, match="mine"):
        powersig.benchmark(path)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("site", lambda frame: frame.family + " lab"),
        ("blank", lambda frame: np.nan),
        ("same", lambda frame: 512),
        ("counter", lambda frame: frame.index),
        ("job_id", lambda frame: frame.mine),
    ],
)
def test_a_column_that_is_no_feature_is_named(frame, name, values):
    features, warnings = features_of(frame.assign(**{name: values}))
    assert "mine" in features and name not in features and name in warnings


@pytest.mark.parametrize(
    "values",
    [
        lambda frame: (frame.label == "training").astype(int),
        lambda frame: frame.kind.factorize()[0],
        lambda frame: frame.family.factorize()[0] / 3,
        lambda frame: frame.mine.mask(frame.index == 3),
        lambda frame: frame.mine.mask(frame.index == 3, np.inf),
        lambda frame: frame.mine.astype(object).mask(frame.index == 3, "oops"),
    ],
)
def test_a_column_that_leaks_or_has_gaps_is_refused_unless_a_set_is_chosen(frame, values):
    with pytest.raises(InputError, match="column bad"):
        features_of(frame.assign(bad=values))
    features, warnings = features_of(frame.assign(bad=values), "survey")
    assert "bad" not in features and "bad" in warnings and "mine" in warnings


def test_a_column_that_one_corpus_lacks_is_refused(frame, corpus):
    for corpora in ([frame, SMALL], [SMALL, frame], [frame, corpus]):
        with pytest.raises(InputError, match="lacks the column mine"):
            features_of(corpora)


def test_what_a_manifest_carries_is_no_feature_and_what_is_added_later_is(corpus):
    listed = pd.read_csv(corpus).assign(path=lambda f: [corpus.parent / each for each in f.path])
    listed["joules"] = np.sqrt(listed.index + 2)
    table = powersig.extract_features(listed, feature_set="survey+structure", jobs=1).to_frame()
    table.insert(0, "first", table.joules)
    features, warnings = features_of(table.assign(last=table.joules))
    assert len(features) == 20 + 314 + 2 and "joules" in warnings and "joules" in features_of(listed)[1]
    assert len(features_of([table.drop(columns="first"), SMALL])[0]) == 20


def test_joined_sets_give_the_numbers_of_each_alone(tmp_path):
    (folder := tmp_path / "c++").mkdir()
    (folder / "mine.py").write_text(MINE)
    names, values = ["sub20k", f"{folder}/mine.py:MINE", "survey"], work(seconds=12, rate_hz=50_000)
    trace = in_blocks(values, 50_000, 30_001)
    alone = zip(*(extract(trace, get_feature_set(name), cover_end=True) for name in names), strict=True)
    expected = [one.features | two.features | three.features for one, two, three in alone]
    for choice in (names, "+".join(names), [FEATURE_SETS["sub20k"], "+".join(names[1:]), "survey"]):
        assert [each.features for each in extract(trace, get_feature_set(choice), cover_end=True)] == expected


@pytest.mark.parametrize(
    ("choice", "complaint"),
    [
        ("survey+nothing", "nothing"),
        ([], "no feature set"),
        (["survey", FEATURE_SETS["meter10"].with_window(10)], "windows"),
        ([FEATURE_SETS["survey"].with_window(15), "meter10"], "sensor"),
        (["survey", replace(FEATURE_SETS["survey"], name="copy")], "env_cv twice"),
    ],
)
def test_sets_that_do_not_join_say_why(choice, complaint):
    with pytest.raises(InputError, match=complaint):
        get_feature_set(choice)


def test_every_repeated_set_is_fitted_and_saved(run, corpus, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    mine, path, quick = f"{tmp_path}/mine.py:MINE", tmp_path / "m.json", ("--shuffles", 1, "--folds", 3, "--jobs", 1)
    card = run("train", corpus, "--set", "sub20k", "--set", mine, "--out", path, *quick, "--json").json
    assert {"sub_env_cv", "peak"} <= set(card["features"])
    recording = corpus.parent / "training-0.npy"
    reading = {"model": path, "options": powersig.ReadOptions(40_000)}
    assert powersig.classify(recording, feature_set=f"sub20k+{mine}", **reading).results[0].label == "training"
    card = run("train", corpus, "--set", "survey+structure", "--out", path, *quick, "--json").json
    assert len(card["features"]) >= 20 + 314
    assert powersig.verify(recording, declared="inference", **reading).verdict == "violation"


def test_no_option_keeps_only_its_last_value(run, tmp_path):
    done = run("evaluate", "--recipe", "forest", "--recipe=baseline")
    assert (done.code, "--recipe" in done.err) == (2, True)
    chosen = "--family", "phi4", "--workloads", "full", "--workloads", "prefill", "--captures", 1, "--evasion", "none"
    assert run("simulate", "corpus", *chosen, "--out", tmp_path, "--jobs", 1, "--json").json["recordings"] == 2


def test_duplicates_are_refused(frame, corpus, tmp_path):
    copy = frame.iloc[:1].assign(family="other", workload="renamed", kind="full", mine=0.123)
    few = frame[["label", "family", "workload", "capture", "mine"]]
    rows = [row | {"path": corpus.parent / row["path"]} for row in read_rows(corpus)[:3]]
    again = rows[0] | {"path": shutil.copy(rows[0]["path"], tmp_path / "again.npy")}
    manifests = [write_rows(tmp_path / f"{n}.csv", [*rows, row]) for n, row in enumerate((rows[0], again))]
    for corpora in ([SMALL, SMALL], pd.concat([frame, copy]), [few, few], *manifests):
        with pytest.raises(InputError, match="duplicate"):
            powersig.train(corpora, harden=True, **QUICK)
    with pytest.raises(InputError, match="duplicate"):
        powersig.evaluate_rates(manifests[0], [1000], jobs=1)
    assert features_of(few.assign(mine=few.mine.mul(10).round()))[0] == ("mine",)


def test_the_default_table_is_judged_as_its_recording_is(tmp_path):
    path = save(np.concatenate([samples("prefill", 5), samples("full", 7)]), tmp_path / "r.npy")
    powersig.extract_features(path, out=tmp_path / "t.csv")
    (direct,), rows = (powersig.classify(each).results for each in (path, tmp_path / "t.csv"))
    assert [row.label for row in rows] == [each.label for each in direct.windows] and len(rows) == 3
    assert [row.probabilities for row in rows] == [pytest.approx(each.probabilities) for each in direct.windows]
    assert {powersig.verify(each, declared="inference").verdict for each in (path, tmp_path / "t.csv")} == {"violation"}


def test_the_default_table_is_screened_as_its_recording_is(tmp_path):
    for kind in ("full", "prefill"):
        powersig.extract_features([as_trace(samples(kind, 15, n)) for n in (1, 2)], out=tmp_path / f"{kind}.csv")
    with pytest.raises(InputError, match="training"):
        powersig.enroll(tmp_path / "full.csv", declared="inference")
    made = powersig.enroll(tmp_path / "prefill.csv", declared="inference").reference
    assert made.needs.feature_set == "survey"
    assert powersig.verify(tmp_path / "full.csv", declared="inference", reference=made).verdict == "violation"


def test_the_default_table_gets_the_rescue_rule_of_its_recordings(tmp_path):
    kinds, families = ["prefill", "full"], ["phi4", "yi9b", "llama8b", "qwen4b"]
    powersig.simulate_corpus(tmp_path, workloads=kinds, families=families, evasions="none", captures=1, jobs=1)
    powersig.extract_features(tmp_path, out=tmp_path / "t.csv", jobs=1)
    rules = [powersig.train(each, **QUICK).model.card["rescue"] for each in (tmp_path, tmp_path / "t.csv")]
    assert rules == ["signs", "signs"]


def test_redteam_scores_a_model_as_it_is(run, frame, tmp_path):
    frame, path = frame.drop(columns="mine"), tmp_path / "m.json"
    powersig.train(frame[(frame.family != "dsv2lite") & (frame.strategy != "dilute")], harden=True, out=path, **QUICK)
    found, said = powersig.red_team(frame, model=path), powersig.classify(frame, model=path).to_frame().label
    table, diluted = found.to_frame(), said[frame.strategy == "lora_dilute"]
    own = table[table.strategy == "lora_dilute"][["right", "inconclusive", "recordings"]].sum().tolist()
    assert own == [sum(diluted == "training"), sum(diluted == "inconclusive"), len(diluted)]
    assert found.model.unseen_families == ("dsv2lite",) and table.recordings.sum() == len(frame)
    assert set(table[table.strategy_seen == "no"].strategy) == {"dilute"}
    assert "cleared" in run("redteam", write_rows(tmp_path / "t.csv", read_rows(LLM)[::7]), "--model", "shipped").out
    assert "--folds" in run("redteam", "--model", path, "--folds", 2).err


def test_a_column_of_flags_is_named_with_the_mend(frame):
    warnings = load_corpus(frame.assign(flag=np.arange(len(frame)) % 2 == 0), None, jobs=1).warnings
    assert any("flag" in each and "1 and 0" in each for each in warnings)
