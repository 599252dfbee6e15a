"""pandas and NumPy go in and come out."""

import numpy as np
import pandas as pd
import pytest

import powersig
from powersig import InputError
from powersig.corpus.sources import EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.detection.model_file import model_bytes
from tests.audits import RATE_HZ, as_trace, samples, save

TABLE = EMBEDDED_TABLES[0]
QUICK = {"folds": 2, "shuffles": 1, "recipe": "baseline"}


@pytest.fixture
def frame():
    return pd.read_csv(TABLE)


@pytest.mark.parametrize(
    "kept_as",
    [
        lambda frame: frame,
        lambda frame: frame.set_index(["family", "workload"]),
        lambda frame: frame.convert_dtypes().astype({"label": "category"}).rename(columns=str.upper),
    ],
)
def test_a_frame_is_classified_as_its_file_is(frame, kept_as):
    ours, theirs = (powersig.classify(each).to_frame() for each in (kept_as(frame), TABLE))
    columns = ["label", "probabilities.training", "tags.family", "tags.capture"]
    pd.testing.assert_frame_equal(ours[columns], theirs[columns].set_axis(kept_as(frame).index))
    assert len(ours) == len(frame) and ours["label"].nunique() >= 3


def test_frames_are_corpora(frame):
    halves = [frame.iloc[:200], frame.iloc[200:]]
    ours, theirs = (powersig.evaluate(each, control=False, **QUICK) for each in (halves, TABLE))
    assert (ours.macro_f1, ours.auc) == (theirs.macro_f1, pytest.approx(theirs.auc))
    predictions = ours.to_frame()
    assert (predictions["predicted"] == predictions["label"]).mean() == pytest.approx(ours.accuracy)
    few = frame[frame["family"].isin(frame["family"].unique()[::3])]
    assert set(powersig.train(few, **QUICK).model.families) == set(few["family"])


def test_a_frame_of_paths_is_a_manifest_and_features_come_back_as_a_frame(tmp_path):
    works = {"inference": "prefill", "training": "full"}
    listed = pd.DataFrame(
        {"path": [save(samples(w, 8), tmp_path / f"{w}.npy") for w in works.values()], "label": [*works]}
    )
    features = powersig.extract_features(listed, feature_set="survey+structure").to_frame()
    for given in (listed, listed["path"], features):
        assert list(powersig.classify(given).to_frame()["label"]) == [*works]


def test_a_report_is_bound_to_a_frame(frame, tmp_path, keys):
    few = frame.iloc[:3]
    powersig.verify(few, declared="inference", report=tmp_path, key=keys[0].private_key)
    found = [powersig.check(tmp_path, public_key=keys[0].public_key, recording=each) for each in (few, frame.iloc[1:4])]
    assert [each.status for each in found] == ["valid", "invalid"]


@pytest.mark.parametrize("array", [np.zeros(9), np.zeros((2, 9)), [np.zeros(9)], [1.0, 2.0], pd.Series([1.0, 2.0])])
@pytest.mark.parametrize("function", [powersig.classify, powersig.evaluate])
def test_a_bare_array_gets_a_clear_error(function, array):
    with pytest.raises(InputError, match=r"bare array.*trace_from_array"):
        function(array)


def test_a_frame_that_is_no_corpus_says_why(frame):
    for given, complaint in [
        (pd.DataFrame({"current": [1.0]}), "neither"),
        (frame.iloc[:0], "no rows"),
        (frame.drop(columns="label"), "no `label` column"),
        (pd.concat([frame, frame["env_cv"]], axis=1), "env_cv"),
    ]:
        with pytest.raises(InputError, match=complaint):
            powersig.evaluate(given)


def test_the_extractor_takes_paths_in_any_container(tmp_path):
    values, extractor = samples("prefill", 8), powersig.FeatureExtractor("survey")
    path, expected = save(values, tmp_path / "t.npy"), extractor.transform([as_trace(values)])
    for given in ([path], str(path), pd.Series([str(path)]), pd.DataFrame({"path": [path]})):
        assert np.array_equal(extractor.transform(given), expected)
    assert np.array_equal(extractor.set_params(rate_hz=RATE_HZ).transform(pd.DataFrame(values[np.newaxis])), expected)


def test_the_shipped_model_is_read_once():
    assert powersig.load_model() is powersig.load_model()
    assert model_bytes(powersig.load_model()) == SHIPPED_MODEL.read_bytes()


def test_a_trace_gives_its_samples_and_their_times(tmp_path):
    (tmp_path / "t.csv").write_text(
        "time_s,power_w\n" + "".join(f"{t},{t + 50}\n" for t in (*range(30), *range(90, 99)))
    )
    trace = powersig.open_trace(tmp_path / "t.csv", powersig.ReadOptions(start_s=28, end_s=92))
    assert (trace.times_s().tolist(), trace.samples().tolist()) == ([28, 29, 90, 91], [78, 79, 140, 141])


def test_labels_come_back_under_the_index_of_their_rows(frame):
    shuffled = frame.sample(30, random_state=0)
    joined = shuffled.assign(said=powersig.classify(shuffled).to_frame()["tags.workload"])
    assert list(joined.said) == list(shuffled.workload)


def test_a_bad_row_of_a_manifest_keeps_its_place(tmp_path):
    paths = [str(save(samples(work, 5), tmp_path / f"{work}.npy")) for work in ("full", "prefill")]
    listed = pd.DataFrame(
        {"path": [None, paths[0], paths[0], paths[1]], "rate_hz": [RATE_HZ, RATE_HZ, "fast", RATE_HZ]}
    )
    assert list(powersig.classify(listed).to_frame().label) == ["inconclusive", "training", "inconclusive", "inference"]


def test_a_frame_with_no_rows_has_its_columns():
    assert list(powersig.verify(as_trace(samples("prefill", 8)), declared="inference").to_frame()["kind"]) == []
    nothing = powersig.classify([])
    assert (list(nothing.to_frame()["label"]), len(nothing.warnings)) == ([], 1)


@pytest.mark.parametrize("function", [powersig.verify, powersig.monitor])
def test_options_choose_a_stretch_of_a_trace(function):
    trace = as_trace(np.concatenate([samples("full", 8), samples("prefill", 8)]))
    result = function(trace, declared="inference", options=powersig.ReadOptions(start_s=8))
    assert (result.verdict, result.time.read_s) == ("consistent", pytest.approx(8))
    assert "trimmed" in str(result.findings)
    assert function(trace, declared="inference", options=powersig.ReadOptions(end_s=8)).verdict == "violation"


def test_masked_samples_are_invalid():
    masked = np.ma.masked_array([1, 2, 3], [False, True, False])
    np.testing.assert_array_equal(powersig.trace_from_array(masked, rate_hz=1).samples(), [1, np.nan, 3])


@pytest.mark.parametrize(
    ("slip", "advice"),
    [
        (lambda trace: powersig.classify(trace, model=object()), r"`\.model` of what `train` returns"),
        (lambda trace: powersig.verify(trace, declared="inference", reference=object()), r"`\.reference`"),
        (lambda trace: powersig.classify(trace, options={"rate_hz": 1}), "ReadOptions"),
        (lambda trace: powersig.classify(powersig.simulate("prefill")), r"`\.trace`"),
        (lambda trace: powersig.trace_from_array([1.0], rate_hz="5"), "not a number"),
        (lambda trace: powersig.FeatureExtractor().transform([None]), "is None"),
        (lambda trace: powersig.FeatureExtractor().transform(pd.DataFrame({"path": ["a"], "label": ["b"]})), "only"),
    ],
)
def test_a_likely_slip_gets_its_mend(slip, advice):
    with pytest.raises(InputError, match=advice):
        slip(as_trace(samples("prefill", 5)))
