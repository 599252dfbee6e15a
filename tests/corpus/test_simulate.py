"""`simulate` and `simulator`: the commands, and the simulator against the measured rows."""

from dataclasses import replace

import numpy as np
import pytest

import powersig
from powersig.corpus.dataset import build_dataset
from powersig.corpus.records import tags_from_name
from powersig.corpus.simulated import PAPER_WORKLOADS, plan_jobs, takes_of
from powersig.corpus.sources import EARLIER_MODELS, EMBEDDED_TABLES
from powersig.evaluation import simulator
from powersig.features.survey import SURVEY
from powersig.simulation.catalog import PAPER_FAMILIES, load_catalog
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS
from tests.signals import read_rows, write_rows

CATALOG = load_catalog()
H200 = CATALOG.gpu("h200")
LLM = EMBEDDED_TABLES[0]


@pytest.mark.parametrize("name", ["t.npy", "t.npz", "t.wav"])
def test_a_simulated_recording_reads_back_without_a_rate(run, tmp_path, name):
    made = run("simulate", "full", "--family", "qwen4b", "--rate", 48_000, "--out", tmp_path / name, "--json").json
    assert (made["label"], made["evidence"], made["samples"]) == ("training", "simulated", 240_000)
    seen = run("inspect", tmp_path / name, "--json").json
    assert (seen["rate_hz"], seen["samples"], seen["evidence"]) == (48_000, 240_000, "simulated")
    assert run("classify", tmp_path / name, "--json").json[0]["label"] == "training"


def test_writing_changes_no_sample(tmp_path):
    made = powersig.simulate("lora", seconds=0.3, out=tmp_path / "t.npy")
    assert np.array_equal(np.load(tmp_path / "t.npy"), next(made.trace.blocks()).samples)


def test_the_papers_design_has_930_recordings_with_the_datasets_names():
    jobs, skipped = plan_jobs(CATALOG, (*PAPER_WORKLOADS, *NON_AI_WORKLOADS), PAPER_FAMILIES, H200)
    takes = takes_of(jobs, H200, 10, 0)
    assert (len(takes), len({take.seed for take in takes}), skipped) == (930, 930, [])
    assert all(tags_from_name(take.tags.workload) == replace(take.tags, capture="") for take in takes)


def test_a_simulated_corpus_is_a_corpus(run, tmp_path):
    design = (
        "--family",
        "qwen4b,yi9b,llama70b",
        "--workloads",
        "prefill,full,sort,cumsum",
        "--captures",
        1,
        "--rate",
        40e3,
    )
    done = run("simulate", "corpus", *design, "--out", tmp_path / "c", "--jobs", 1, "--json")
    assert done.json["labels"] == {"inference": 2, "training": 2, "non-ai": 2}
    assert "llama70b is left out" in done.err
    assert run("simulate", "corpus", *design, "--set", "sub20k", "--out", tmp_path / "f", "--jobs", 1).code == 0
    scored = [powersig.evaluate(tmp_path / name, control=False, jobs=1) for name in "cf"]
    assert [(each.evidence, each.recordings) for each in scored] == [("simulated", 6)] * 2
    assert scored[0].calibration.brier == pytest.approx(scored[1].calibration.brier, abs=1e-4)


def test_a_measured_manifest_is_never_overwritten(run, corpus):
    before = corpus.read_bytes()
    assert "more than simulated" in run("simulate", "corpus", "--small", "--out", corpus.parent).err
    assert corpus.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["mining"], "prefill, decode"),
        (["full", "--family", "llama9b"], "llama8b, mistral7b"),
        (["full", "--gpu", "b200"], "h200, h100"),
        (["full", "--sensor", "shunt"], "coil, clamp, meter"),
        (["full", "--family", "llama70b"], "141 GB"),
        (["prefill", "--batch", 100_000], "141 GB"),
        (["full", "--seconds", 0], "--seconds"),
        (["full", "--seconds", "nan"], "--seconds"),
        (["full", "--rate", 2e7], "9,765,625"),
        (["full", "--batch", 0], "--batch"),
        (["full", "--small"], "--small"),
        (["sort", "--family", "llama8b"], "does not apply to sort"),
        (["corpus", "--workloads", "mining"], "prefill, decode"),
        (["corpus", "--seconds", -1], "--seconds"),
        (["corpus", "--recordings", 5], "does not apply to a corpus"),
        (["full", "--recordings", 5], "does not apply to full"),
        (["world", "--gpu", "a100"], "does not apply to a world"),
        (["world", "--small"], "does not apply to a world"),
        (["world", "--recordings", 0], "--recordings"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(run, tmp_path, arguments, message):
    done = run("simulate", *arguments, "--out", tmp_path / "t.npy")
    assert (done.code, done.err.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert message in done.err


def test_each_of_simulation_and_measurement_classifies_the_other(run, tmp_path):
    found = run("simulator", "check", "--plot", tmp_path / "p.png", "--json").json
    assert found["simulated_to_measured"]["macro_f1"] >= 0.98  # 1
    right = {"inference": 0.941, "full": 1, "lora": 0.961, "accum": 1, "kernel": 1}
    assert list(found["measured_to_simulated"]) == list(right)
    for kind, each in found["measured_to_simulated"].items():
        assert each["right"] > right[kind] - 0.025, kind
    assert len(found["features"]) == 5 * 20
    assert "In-sample" in found["notes"][0]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_fit_finds_a_constant_that_was_changed(monkeypatch):
    monkeypatch.setattr(simulator, "FITTED", {"supply_hz": 3, "memory_ripple": 10})
    truth = replace(H200, supply_hz=0.7 * H200.supply_hz)
    takes = takes_of(plan_jobs(CATALOG, ["full", "prefill", "cumsum"], ["qwen4b", "yi9b"], H200)[0], truth, 1, 5)
    dataset, _ = build_dataset("made", [take.recording(SURVEY) for take in takes], SURVEY.columns)
    fit = simulator.fit_constants(H200, CATALOG, dataset, rounds=4, jobs=1)
    assert fit.constants["supply_hz"] == pytest.approx(truth.supply_hz, rel=0.1)
    assert fit.distance_after < min(fit.distance_before, 0.25)  # 0.225, from 0.835


def test_the_fit_writes_a_catalog_and_keeps_held_out_families_from_it(run, tmp_path, monkeypatch):
    monkeypatch.setattr(simulator, "FITTED", {"supply_hz": 3})
    monkeypatch.setattr(simulator, "CAPTURES", 1)
    monkeypatch.setattr(simulator, "PAPER_FAMILIES", ("qwen4b", "phi4"))
    monkeypatch.setattr(simulator, "NON_AI_WORKLOADS", ("sort", "cumsum"))
    seen, fit = [], simulator.fit_constants

    def watched(start, catalog, dataset, **options):
        seen.append(set(dataset.families))
        return fit(start, catalog, dataset, **options)

    monkeypatch.setattr(simulator, "fit_constants", watched)
    table = write_rows(tmp_path / "t.csv", [row for row in read_rows(LLM) if row["family"] in ("qwen4b", "phi4")])
    done = run("simulator", "fit", table, "--hold-out", "--rounds", 1, "--jobs", 1, "--out", tmp_path / "f.toml")
    assert "never saw" in done.out
    assert load_catalog(tmp_path / "f.toml").gpu("h200").supply_hz != H200.supply_hz
    assert sorted(map(sorted, seen)) == [["phi4"], ["phi4", "qwen4b"], ["qwen4b"]]


def test_the_shipped_simulated_rows_are_what_the_simulator_gives():
    stored = {
        row["source"]: row
        for name in ("paper", "tokens")
        for row in read_rows(LLM.parent / f"simulated-{name}" / "manifest.csv")
    }
    for take in takes_of(plan_jobs(CATALOG, ["lora", "decode", "sort"], ["phi4"], H200)[0], H200, 1, 0):
        fresh = take.recording(SURVEY).windows[0].features
        for name in ("env_cv", "env_frac_2_10hz", "wav_frac_1_10khz"):
            assert float(stored[take.name][name]) == pytest.approx(fresh[name], rel=0.01), "run `make model`"


@pytest.mark.parametrize(("workload", "least"), [("decode", 16), ("serving", 15)])  # 17 and 15, of 17
def test_the_shipped_model_calls_token_generation_inference(workload, least):
    traces = [powersig.simulate(workload, family=family, seed=n).trace for n, family in enumerate(PAPER_FAMILIES)]
    labels = [each.label for each in powersig.classify(traces).results]
    assert labels.count("inference") >= least
    assert set(labels) <= {"inference", "inconclusive"}


def test_decode_from_a_graph_is_never_given_another_label():
    traces = [powersig.simulate("graph_decode", family=family, seed=1).trace for family in PAPER_FAMILIES]
    labels = [each.label for each in powersig.classify(traces).results]
    assert labels.count("inference") >= 13  # 14 of 17
    assert set(labels) <= {"inference", "inconclusive"}
    # A frozen model is unsure of the fifth and the seventh, and says so.
    unsure = powersig.classify(traces[4:7:2], model=EARLIER_MODELS[1]).results
    assert ("inconclusive", "ambiguous") in {(each.label, each.reason[:9]) for each in unsure}


@pytest.mark.parametrize("workload", ["prefill", "decode", "full", "lora"])
def test_the_label_does_not_depend_on_the_rate_or_the_probe(workload):
    ways = [{"rate_hz": rate_hz} for rate_hz in (9_765_625, 200_000, 48_000, 38_000)] + [{"sensor": "clamp"}]
    labels = {
        each.label for each in powersig.classify([powersig.simulate(workload, **way).trace for way in ways]).results
    }
    assert labels == {"inference" if workload in ("prefill", "decode") else "training"}


def test_no_fold_learns_a_simulated_copy_of_its_test_families():
    found = powersig.evaluate([LLM, LLM.parent / "simulated-paper"], shuffles=1, control=False)
    assert all(
        len({p.fold for p in found.predictions if p.family == family}) == 1 for family in found.accuracy_by_family
    )
    assert (found.evidence, found.by_evidence["measured"].recordings) == ("mixed", 216)
    assert any("constants" in note for note in found.notes)
