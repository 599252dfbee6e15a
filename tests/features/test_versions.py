"""The two versions of `survey`, and what was stored under the first."""

from dataclasses import replace
from functools import cache, partial

import pytest

import powersig
from benchmarks.baseline import survey as textbook_survey
from powersig import InputError
from powersig.audit.opening import open_criteria
from powersig.corpus.dataset import load_corpus
from powersig.corpus.rates import FetchedFolder
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.detection.model import inputs_of
from powersig.features.extract import Extractor, Windowing, extract
from powersig.features.registry import get_feature_set, in_version
from powersig.features.survey import SUB20K, SURVEY, SURVEY_1, ZERO_BIN_FEATURES
from tests.audit.test_stored import STORED
from tests.signals import read_rows, work, write_rows

MODEL, REFERENCE, TABLE = (STORED / name for name in ("model.json", "reference.json", "table.csv"))


@cache
def samples():
    return work(seconds=6, period_s=1.7)


def trace():
    return powersig.trace_from_array(samples(), rate_hz=200_000)


def as_version(stored, version, name="survey"):
    return replace(stored, needs=replace(stored.needs, version=version, feature_set=name))


def tagged(path, tag):
    return write_rows(path, [{**row, "feature_set": tag} for row in read_rows(TABLE)])


@pytest.mark.parametrize("feature_set", [SURVEY_1, SURVEY])
def test_each_version_follows_its_definition_on_both_paths(feature_set):
    expected = textbook_survey(samples()[:1_000_000], feature_set.version)
    assert extract(trace(), feature_set)[0].features == pytest.approx(expected, rel=1e-8)
    rolled = next(iter(Extractor(trace(), Windowing(feature_set, hop_s=1, needed=())))).features
    assert rolled["env_spec_flatness"] == pytest.approx(expected["env_spec_flatness"], rel=1e-4)


def test_the_versions_differ_only_where_they_say():
    slow = powersig.trace_from_array(samples()[:1_000_000].cumsum(), rate_hz=200_000)
    old, new = (extract(replace(slow, coupling="ac"), each)[0].features for each in (SURVEY_1, SURVEY))
    assert "wav_spec_centroid_hz" in {name for name in old if old[name] != new[name]} <= set(ZERO_BIN_FEATURES)


@pytest.mark.parametrize("given", [None, "survey"])
def test_a_released_model_gives_the_answers_of_its_release(given):
    """The numbers are what powersig 0.1.0 printed."""
    found = powersig.classify([trace(), TABLE], model=MODEL, feature_set=given)
    expected = [0.47577895603356796, 0.01737884928372395, 0.9512587240972658]
    assert [each.probabilities["training"] for each in found.results] == pytest.approx(expected, rel=1e-7)
    assert not found.warnings


def test_a_table_of_the_other_version_warns_only_if_it_matters(tmp_path):
    newer, model = tagged(tmp_path / "t.csv", "survey+dips v2"), powersig.load_model(MODEL)
    found = powersig.classify(newer, model=model)
    assert [each.label for each in found.results] == ["inference", "training"]
    (warning,) = found.warnings
    assert "env_spec_flatness" in warning and "wav_spec" not in warning
    assert len(powersig.verify(newer, declared="inference", model=model, reference=REFERENCE).warnings) == 1

    columns = tuple(column for column in SURVEY.columns if column.name not in ZERO_BIN_FEATURES)
    mixed = [with_families(tmp_path, "survey v1"), with_families(tmp_path, "survey v2")]
    assert not any("survey v1" in each for each in load_corpus(mixed, replace(SURVEY, columns=columns)).warnings)
    assert sum("survey v1" in each for each in load_corpus(mixed, None).warnings) == 1
    assert "holds survey v3" in str(powersig.classify(tagged(newer, "survey v3"), model=model).errors[0])


def with_families(folder, tag):
    rows = read_rows(EMBEDDED_TABLES[0])[int(tag[-1]) :: 9]
    return write_rows(folder / f"{tag[-1]}.csv", [{**r, "feature_set": tag} for r in rows])


def test_tables_choose_the_version_unless_a_model_does(tmp_path):
    old, new = with_families(tmp_path, "survey v1"), with_families(tmp_path, "survey v2")
    corpora = ([EMBEDDED_TABLES[1]], [EMBEDDED_TABLES[1], old], [old, new])
    assert [load_corpus(each, "survey").feature_set.version for each in corpora] == [2, 1, 2]
    scoring = partial(inputs_of, powersig.load_model(MODEL))
    assert load_corpus(new, SURVEY_1, purpose=scoring).feature_set.version == 1
    powersig.extract_features(TABLE, feature_set="survey", out=tmp_path / "copy.csv")
    assert read_rows(tmp_path / "copy.csv")[0]["feature_set"] == "survey v1"


@pytest.mark.parametrize("name", ["survey", "survey+dips"])
@pytest.mark.parametrize("version", [1, 2])
def test_beside_a_model_of_the_other_version_the_references_is_computed(name, version):
    model = as_version(powersig.load_model(MODEL), 3 - version, name)
    reference = as_version(powersig.load_reference(REFERENCE), version)
    criteria = open_criteria("inference", model=model, reference=reference, feature_set="survey")
    assert (criteria.model, criteria.feature_set) == (model, in_version(get_feature_set(name), version))
    assert criteria.feature_set.version == version
    assert powersig.verify(trace(), declared="inference", model=model, reference=reference).verdict != "consistent"


def test_only_versions_that_exist_are_resolved():
    with pytest.raises(InputError, match="version 3"):
        as_version(powersig.load_model(MODEL), 3).feature_set()
    namesake = replace(SUB20K, name="survey", version=2)
    assert in_version(namesake, 1) is namesake


def test_a_fetched_folder_knows_its_version():
    assert FetchedFolder(STORED / "fetched").read("other_sort", 0).survey_version == 1
