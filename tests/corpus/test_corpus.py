"""Manifests, feature tables and folders of stores."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig import InputError, ReadOptions
from powersig.corpus.records import parse_label, tags_from_name
from powersig.corpus.sources import EMBEDDED_TABLES, open_sources
from tests.signals import read_rows, work, write_rows

STORED = Path(__file__).parent.parent / "stored" / "1"
LLM, SMALL = EMBEDDED_TABLES
QUICK = {"shuffles": 1, "control": False, "jobs": 1}


def test_the_embedded_tables_are_the_originals(data):
    for path in EMBEDDED_TABLES:
        assert path.read_bytes() == (data / "h200-features" / path.name).read_bytes()


def test_every_measured_workload_name_gives_its_tags():
    for row in read_rows(LLM):
        tags = tags_from_name(row["workload"])
        assert [getattr(tags, n) for n in ("label", "family", "kind", "strategy")] == [
            row[n] for n in ("label", "family", "kind", "strategy")
        ]


def test_a_folder_of_stores_is_labelled_by_name(data, tmp_path):
    shutil.copytree(data / "sidecapture-h100" / "1p5MSs", tmp_path / "power" / "yi9b_training_accum3_bs4_seq512")
    shutil.copytree(data / "sidecapture-h100" / "10MSs", tmp_path / "power" / "other_topk")
    (source,) = open_sources(tmp_path, ReadOptions(), labelled=True)
    found = [(each.tags.family, each.tags.label, each.tags.capture) for each in source.entries]
    assert found == [("topk", "non-ai", "0"), *(("yi9b", "training", n) for n in "012")]
    with pytest.raises(InputError, match="gives no label"):
        open_sources(data / "sidecapture-h100", ReadOptions(), labelled=True)


def test_a_feature_table_keeps_the_columns_and_scores_as_its_manifest(corpus, tmp_path):
    powersig.extract_features(corpus.parent, out=tmp_path / "t.csv", window_s=2.5)
    rows = read_rows(tmp_path / "t.csv")
    assert [(r["label"], r["family"], r["site"], r["start_s"]) for r in rows[:2]] == [
        ("training", "model0", "lab", "0.0"),
        ("training", "model0", "lab", "2.5"),
    ]
    direct, stored = powersig.evaluate(corpus, window_s=2.5, **QUICK), powersig.evaluate(tmp_path / "t.csv", **QUICK)
    assert (direct.feature_set, direct.recordings, direct.accuracy) == ("sub20k", 9, 1)
    assert stored.predictions == direct.predictions


def test_a_table_of_other_windows_is_refused_by_a_model(corpus, tmp_path):
    powersig.extract_features(corpus, feature_set="survey", out=tmp_path / "t.csv", window_s=2.5)
    (error,) = powersig.classify(tmp_path / "t.csv", model=STORED / "model.json").errors
    assert "2.5 s" in error.cause and "5 s" in error.cause.replace("2.5 s", "")


def test_the_manifest_stretch_always_applies(tmp_path):
    np.save(tmp_path / "a.npy", work(rate_hz=40_000, seconds=20))
    manifest = write_rows(tmp_path / "m.csv", [{"path": "a.npy", "rate_hz": 40_000, "start_s": 3, "end_s": 13}])

    def starts(**options):
        return [row.start_s for row in powersig.extract_features(manifest, options=ReadOptions(**options)).rows]

    assert starts() == starts(start_s=1, end_s=19) == [3, 8]
    assert starts(start_s=8) == [8]
    assert "--rate gives 50000" in str(powersig.extract_features(manifest, options=ReadOptions(50_000)).errors[0])


def test_a_table_saved_by_a_spreadsheet_scores_the_same(tmp_path):
    spellings = {"training": "Training", "inference": " INFERENCE", "non-ai": "Non_AI"}
    rows = [
        {name.title(): spellings.get(cell, cell).replace(".", ",") for name, cell in row.items()}
        for row in read_rows(SMALL)
    ]
    rows[0]["Family"] = rows[0]["Family"].upper()
    resaved = powersig.evaluate(write_rows(tmp_path / "t.csv", rows, delimiter=";"), **QUICK)
    assert resaved.calibration == powersig.evaluate(SMALL, **QUICK).calibration


def test_evidence_travels_from_corpus_to_model(tmp_path):
    simulated = write_rows(tmp_path / "t.csv", [row | {"evidence": "simulated"} for row in read_rows(SMALL)])
    assert powersig.evaluate(simulated, **QUICK).evidence == "simulated"
    measured = write_rows(tmp_path / "m.csv", read_rows(LLM)[::9])
    model = powersig.train([simulated, measured], folds=2, shuffles=1, jobs=1).model
    assert model.card["evidence"] == powersig.classify(SMALL, model=model).evidence == "mixed"


def test_rows_that_cannot_be_used_are_counted(tmp_path):
    rows = read_rows(SMALL)
    rows[0]["env_cv"], rows[2]["env_frac_2_10hz"] = "", "-0.5"
    table = write_rows(tmp_path / "t.csv", rows)
    found = powersig.evaluate(table, **QUICK)
    assert found.recordings == 16
    assert "(non-finite)" in found.warnings[0]
    assert "(impossible values)" in found.warnings[1]
    assert [each.label == "inconclusive" for each in powersig.classify(table).results[:3]] == [True, False, True]


def test_an_unreadable_file_is_reported_and_the_rest_are_scored(corpus, tmp_path):
    rows = [row | {"path": corpus.parent / row["path"]} for row in read_rows(corpus)]
    found = powersig.evaluate(write_rows(tmp_path / "m.csv", [rows[0] | {"path": "lost.npy"}, *rows]), **QUICK)
    assert found.recordings == 9
    assert "lost.npy" in str(found.errors[0])


def test_workers_give_the_same_features_wherever_they_started(corpus, monkeypatch):
    alone = powersig.extract_features(corpus, jobs=2)
    monkeypatch.chdir(corpus.parent)
    for jobs in (1, 2):
        moved = powersig.extract_features("manifest.csv", jobs=jobs)
        assert [pytest.approx(row.features) for row in moved.rows] == [row.features for row in alone.rows]


def test_an_input_is_never_overwritten(corpus):
    for write in (powersig.extract_features, powersig.train):
        with pytest.raises(InputError, match="one of the inputs"):
            write(corpus.parent, out=corpus)


def test_a_users_own_columns_are_not_misread(tmp_path):
    rows = [{k: v for k, v in row.items() if k not in ("capture", "workload")} for row in read_rows(SMALL)]
    table = write_rows(tmp_path / "t.csv", [row | {"strategy": "ddp", "source": "lab"} for row in rows])
    assert powersig.evaluate(table, **QUICK).recordings == 18


def test_a_table_cannot_be_given_another_window():
    with pytest.raises(InputError, match="over 1 s"):
        powersig.train(SMALL, window_s=1)


def test_a_label_may_be_typed_in_full_width_letters():
    assert parse_label("\uff2e\uff4f\uff4e\uff0d\uff21\uff29") == "non-ai"
