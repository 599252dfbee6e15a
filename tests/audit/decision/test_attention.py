"""Which windows the classifier sees beside a reference, and that no verdict depends on the others."""

from dataclasses import replace

import pytest

from powersig.audit.decision.criteria import Attention, Criteria
from powersig.audit.node.examine import Examination, examine_trace, examine_under
from powersig.audit.opening import open_criteria
from powersig.audit.verdict import Reading
from powersig.trace import Block
from tests.audits import RATE_HZ, as_trace, joined


def seen(pattern):
    """`.` matches, `t` matches and looks like training, and `x` mismatches. `^` marks what is seen."""
    attention, marks = Attention(5, 1.0), ""
    for n, letter in enumerate(pattern):
        reading = Reading(n, n + 5, "disagrees" if letter == "x" else "agrees")
        if is_wanted := attention.wants(reading):
            attention.saw(replace(reading, state="disagrees") if letter == "t" else reading)
        marks += "^" if is_wanted else " "
    return marks


def test_matching_work_is_seen_once_and_whatever_stands_out_is_seen_with_the_next_five():
    assert seen("............") == "^    ^    ^ "
    assert seen("..x..........") == "^ ^^^^^^    ^"
    assert seen(".....t..........") == "^    ^^^^^^    ^"


@pytest.mark.parametrize("lead", range(5, 10))
def test_of_windows_like_training_at_most_four_are_missed_wherever_they_begin(lead):
    assert seen("." * lead + "t" * 20)[lead + 4 :] == "^" * 16


@pytest.fixture(scope="module")
def audit(reference):
    criteria = open_criteria("inference", model=None, reference=reference, feature_set=None)
    trace = as_trace(joined(("prefill", 20), ("full", 7), ("prefill", 14)))
    return criteria, trace, examine_trace(trace, criteria)


def test_the_findings_and_the_hours_are_those_of_seeing_every_window(audit, monkeypatch):
    criteria, trace, row = audit
    monkeypatch.setattr(Criteria, "attention", lambda self: None)
    whole = examine_trace(trace, criteria)
    assert all(each.label for each in whole.readings)
    assert sum(each.label is None for each in row.readings) >= 15  # 16
    assert {"reference-mismatch", "training-evidence"} <= {each.kind for each in row.findings}
    assert (row.verdict, row.findings, row.course.spans) == (whole.verdict, whole.findings, whole.course.spans)


def test_the_same_windows_are_seen_live_in_other_blocks_and_in_an_attack(audit):
    criteria, trace, row = audit
    samples, live = trace.samples(), Examination(trace, criteria, live=True)
    blocks = (Block(samples[n : n + 7001], n / RATE_HZ) for n in range(0, len(samples), 7001))
    steps = [*(step for block in blocks for step in live.push(block)), *live.finish()]
    shared = examine_under(trace, {"screening": replace(criteria, reference=None), "reference": criteria})
    labels = [each.label for each in row.readings]
    assert [reading.label for reading, _ in steps if reading] == labels
    assert [each.label for each in shared["reference"].readings] == labels
    assert all(each.label for each in shared["screening"].readings)


def test_a_classifier_that_books_hours_sees_every_window(audit):
    criteria = audit[0]
    workloads = tuple(replace(each, label="") for each in criteria.reference.workloads)
    mixed = replace(criteria.reference, labels=("inference", "non-ai"), workloads=workloads)
    assert criteria.attention() and not replace(criteria, reference=mixed).attention()
