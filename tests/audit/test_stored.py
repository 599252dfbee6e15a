"""What a release wrote has to open in every later one. Add files to tests/stored/, and never change one."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig.corpus.rates import FetchedFolder
from powersig.redteam.search import Journal
from powersig.simulation.evasions.disguise import parse_disguise
from tests.audits import as_trace, samples
from tests.formats.helpers import read
from tests.node_logs import as_meter, readings

STORED = Path(__file__).parents[1] / "stored" / "1"
GIVEN = {"model": STORED / "model.json", "reference": STORED / "reference.json"}


@pytest.mark.parametrize("name", ["trace.npz", "trace.wav", "trace.csv", "trace.npy", "recording.psrec"])
def test_a_recording(name):
    trace, expected = powersig.open_trace(STORED / name), np.load(STORED / "trace.npy")
    assert (trace.rate_hz, trace.unit, trace.evidence) == (40_000, "A", "simulated")
    assert np.array_equal(read(STORED / name).samples, np.tile(expected, 1 + name.endswith("psrec")))


def test_a_model():
    model = powersig.load_model(GIVEN["model"])  # which checks its stored answers
    assert (model.evidence, model.detector.rescue.rule.name, len(model.families)) == ("measured", "signs", 6)


def test_a_reference_a_table_and_a_declaration():
    result = powersig.verify(STORED / "table.csv", declared=STORED / "declaration.toml", **GIVEN)
    assert [row.verdict for row in result.rows] == ["consistent", "violation"]
    enrolled = powersig.load_reference(GIVEN["reference"])
    assert [len(each.hashes) > 20 for each in enrolled.fingerprints] == [True, True]


def test_a_report_and_a_log():
    key = STORED / "key.pub"
    report = powersig.check(STORED / "report", public_key=key, recording=STORED / "table.csv", **GIVEN)
    log = powersig.check(STORED / "monitor.log", public_key=key, declared="inference", **GIVEN)
    assert [(each.status, each.verdict) for each in (report, log)] == [("valid", "violation")] * 2


def test_a_recipe_and_a_journal():
    disguise = parse_disguise(STORED / "recipe.json")
    assert (disguise.workload, str(disguise)) == ("lora", "dilute:decoys=16+jitter")
    first, second = Journal(STORED / "search.json", {"seed": "0"}).outcomes.values()
    assert (first.caught, second) == ({"screening": 3}, None)


def test_the_features_of_a_fetched_trace():
    kept = FetchedFolder(STORED / "fetched").read("other_sort", 0)
    assert [len(each.windows[0].features) for each in kept.recordings] == [25, 32, 28]


NODE = STORED / "node"  # release 0.1 read only the first of its two GPUs


def test_a_report_stays_valid_where_todays_rules_give_another_verdict():
    given = {"public_key": NODE / "key.pub", "reference": NODE / "reference.json", "recording": NODE / "node.csv"}
    found = powersig.check(NODE / "report", **given)
    assert (found.status, found.verdict, found.problem.endswith("verdict is violation")) == (
        "valid",
        "consistent",
        True,
    )


SECOND = STORED.with_name("2")


def test_references_of_the_second_release_are_judged_by_todays_rules_and_keep_their_bytes(tmp_path):
    meter, probe = (powersig.load_reference(SECOND / f"{each}-reference.json") for each in ("meter", "probe"))
    assert [(each.name, each.recordings, each.days) for each in meter.workloads] == [("chat", 4, 4), ("vision", 1, 0)]
    assert len(meter.history) == 1
    cases = [(meter, as_meter(readings(level_w, 600, 50))) for level_w in (300, 150, 600)]
    cases += [(probe, as_trace(samples(work, 6, 50))) for work in ("prefill", "full")]
    found = [powersig.verify(trace, declared="inference", reference=each).verdict for each, trace in cases]
    assert found == ["consistent", "consistent", "violation", "consistent", "violation"]
    powersig.save_reference(meter, tmp_path / "copy.json")
    assert (tmp_path / "copy.json").read_bytes() == (SECOND / "meter-reference.json").read_bytes()
    powersig.enroll(extend=meter, retire="vision", out=tmp_path / "less.json")
    assert powersig.verify(cases[1][1], declared="inference", reference=tmp_path / "less.json").verdict != "consistent"


def test_a_report_and_a_log_of_the_second_release_stay_valid(tmp_path):
    given = {"public_key": SECOND / "key.pub", "recording": SECOND / "node.csv"}
    reference = powersig.load_reference(SECOND / "meter-reference.json")
    report, log = (powersig.check(SECOND / each, reference=reference, **given) for each in ("report", "monitor.log"))
    assert [(each.status, each.verdict) for each in (report, log)] == [("valid", "violation")] * 2
    assert report.problem.endswith("consistent")  # 5% more gain no longer accuses
    assert powersig.report_log(SECOND / "monitor.log", tmp_path / "report").verdict == "violation"


def test_a_log_is_continued_and_nothing_is_skipped_on_its_word(tmp_path):
    given = {"reference": NODE / "reference.json", "log": shutil.copy(NODE / "monitor.log", tmp_path)}
    result = powersig.monitor(NODE / "node.csv", declared="inference", follow=False, **given)
    assert [(each.verdict, each.time.used_s) for each in result.devices] == [("consistent", 130), ("violation", 130)]
    assert Path(given["log"]).read_bytes().startswith((NODE / "monitor.log").read_bytes())
