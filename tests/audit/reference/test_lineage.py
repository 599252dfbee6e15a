"""References that live: extending one, retiring a workload, inspecting one, and work that was not enrolled."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest

import powersig
from powersig import InputError, enroll, load_reference, verify
from powersig.audit.reference.contents import reference_bytes, save_reference
from powersig.formats import write_trace
from tests.audits import as_trace, kinds, samples
from tests.node_logs import as_meter, declaration, readings, steady_reference

RELEASED = Path(__file__).parents[2] / "stored" / "1" / "reference.json"


def verdicts(reference, *levels_w, declared="inference"):
    return [verify(as_meter(readings(w, 600, 9)), declared=declared, reference=reference).verdict for w in levels_w]


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.fixture
def first(tmp_path):
    save_reference(steady_reference(), tmp_path / "first.json")
    return tmp_path / "first.json"


def test_a_reference_grows_and_shrinks_and_reports_show_its_history(run, first, tmp_path):
    second, third, new = tmp_path / "second.json", tmp_path / "third.json", tmp_path / "vision.npy"
    write_trace(as_meter(readings(150, 1800, 1)), new)
    assert run("enroll", new, "--extend", first, "--out", second).code == 0
    assert run("enroll", "--extend", second, "--retire", "known1000 and others", "--out", third).code == 0
    assert [verdicts(each, 300, 150) for each in (first, second, third)] == [
        ["consistent", "violation"],
        ["consistent", "consistent"],
        ["violation", "consistent"],
    ]
    result = verify(as_meter(readings(150, 7200, 2)), declared="inference", reference=third)
    steps = [(each["parent"], each["added"], each["retired"]) for each in result.reference["history"]]
    assert steps == [(sha256(first), ["vision.npy"], []), (sha256(second), [], ["known1000 and others"])]
    assert result.reference["sources"] == ["vision.npy"]
    shown = run("enroll", "--show", third)
    assert all(each in shown.out for each in (sha256(first), sha256(third), "retired known1000 and others"))
    assert run("enroll", "--show", third, "--json").json["sha256"] == sha256(third)
    assert reference_bytes(load_reference(third)) == third.read_bytes()


def test_more_of_a_workload_is_fitted_as_if_all_had_come_at_once():
    more = as_meter(readings(300, 900, 5), "more")
    grown = enroll([more], extend=steady_reference()).reference
    whole = enroll(
        [*(as_meter(readings(300, 900, n)) for n in range(1000, 1004)), more], declared="inference"
    ).reference
    assert [(each.name, each.recordings) for each in grown.workloads] == [("known1000 and others", 5)]
    assert np.array_equal(grown.signature.patterns[0].whitening, whole.signature.patterns[0].whitening)


def test_a_label_comes_and_goes_with_its_workload():
    both = enroll([as_meter(readings(600, 900, 1), "tuning")], declared="training", extend=steady_reference()).reference
    assert (both.labels, [each.label for each in both.workloads]) == (
        ("training", "inference"),
        ["inference", "training"],
    )
    assert enroll(extend=both, retire="tuning").reference.labels == ("inference",)


def test_a_released_reference_can_be_extended_and_keeps_its_features():
    released = load_reference(RELEASED)
    assert reference_bytes(released) == RELEASED.read_bytes()
    known = [as_trace(samples("serving", 20, seed), f"serving{seed}") for seed in (1, 2)]
    grown = enroll(known, extend=RELEASED, accept_training_like=True).reference
    assert (grown.needs, grown.history[0].parent) == (released.needs, sha256(RELEASED))
    honest = as_trace(samples("serving", 8, 80))
    found = [verify(honest, declared="inference", reference=each).verdict for each in (released, grown)]
    assert found == ["violation", "consistent"]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"retire": "nothing"}, "no workload called 'nothing'"),
        ({"retire": "known1000 and others"}, "no workload"),
        ({}, "is empty"),
        ({"inputs": [as_meter(readings(300, 900, 1000))]}, "repeats an enrolled recording"),
        ({"inputs": [as_trace(samples("prefill", 5))]}, "no window of work"),
        ({"extend": None, "retire": "a"}, "Add --extend"),
        ({"extend": None}, "--declared"),
    ],
)
def test_what_cannot_be_done_is_explained(given, complaint):
    with pytest.raises(InputError, match=complaint):
        enroll(**{"extend": steady_reference(), **given})


def test_no_reference_is_lost_in_silence(run, first, tmp_path):
    write_trace(as_meter(readings(150, 900, 1)), new := tmp_path / "new.npy")
    before = first.read_bytes()
    assert run("enroll", new, "--extend", first, "--out", first).code == 2 and first.read_bytes() == before
    assert run("enroll", new, "--extend", first, "--extend", first, "--out", tmp_path / "r.json").code == 2
    for command in ("verify", "monitor"):
        done = run(command, new, "--declared", "inference", "--reference", first, "--reference", RELEASED)
        assert done.code == 2 and "--extend" in done.err


def test_allowed_new_work_asks_for_review_and_training_is_still_a_violation(tmp_path, reference):
    allowing = declaration(tmp_path / "d.json", allow_unenrolled=True)
    new = verify(as_meter(readings(500, 600, 9)), declared=allowing, reference=steady_reference())
    assert (new.verdict, kinds(new, "inconclusive")) == ("inconclusive", {"unenrolled-work"})
    assert "accuses nobody" in new.meaning
    assert verdicts(steady_reference(), 300, declared=allowing) == ["consistent"]
    trained = verify(as_trace(samples("full", 8, 80)), declared=allowing, reference=reference)
    assert kinds(trained, "violation") == {"training-evidence"}


def test_a_file_whose_new_parts_do_not_fit_is_refused(first):
    body = {key: value for key, value in json.loads(first.read_text()).items() if not key.startswith(("format", "sha"))}
    body["workloads"][0]["origins"].pop()
    first.write_bytes(powersig.audit.reference.contents.REFERENCE_FILE.encode(body))
    with pytest.raises(InputError, match="do not fit"):
        load_reference(first)
