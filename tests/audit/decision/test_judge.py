"""The sums, the ledger and the judge, each on readings that are made by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.decision.rules import FAST_METER, PROBE, SLOW_METER
from powersig.audit.decision.sums import Alarm, Ledger, Stretch
from powersig.audit.declaration import parse_declaration
from powersig.audit.verdict import Reading, Weights
from powersig.features.meter import METER
from powersig.features.survey import SURVEY
from tests.node_logs import steady_reference

# One letter for each window: agrees with a or b, weak, far, far and training, gross, noise, and clipped.
ROW = steady_reference().signature.examples.rows[0]
FAR = {"state": "disagrees", "kind": "reference-mismatch", "distance": 3.0, "nearest": "a"}
LETTERS = {
    "a": {"state": "agrees", "label": "inference", "distance": 0.3, "nearest": "a", "row": ROW, "point": ROW},
    "b": {"state": "agrees", "label": "inference", "distance": 0.3, "nearest": "b", "row": ROW + 0.5, "point": ROW},
    "w": {"state": "disagrees", "kind": "weak-match", "distance": 1.2, "nearest": "a", "weights": Weights(1.2)},
    "x": {**FAR, "label": "inference", "weights": Weights(3, 2, True, True)},
    "t": {**FAR, "label": "training", "weights": Weights(3, 2, True, True)},
    "G": {**FAR, "weights": Weights(30, math.inf, True, True)},
    "n": {"state": "unjudged", "kind": "idle-or-detached"},
    "c": {"state": "unjudged", "kind": "clipped"},
}


def readings(letters, window_s=5, hop_s=1):
    return [Reading(n * hop_s, n * hop_s + window_s, **LETTERS[each]) for n, each in enumerate(letters) if each != " "]


def alarms(letters, rules):
    """The first and the last window of each alarm of the quick sum, and the window at which it was raised."""
    alarm, opened, found = Alarm(rules.quick, rules.least_windows), [], []
    for each in readings(letters):
        was_raised = alarm.raised
        found.append(alarm.push(Stretch.of(each), each.weights.mismatch))
        opened += [each.start_s] * bool(alarm.raised and not was_raised)
    found = [(each.first.start_s, each.last.start_s) for each in (*found, alarm.finish(len(letters))) if each]
    return [(*span, at) for span, at in zip(found, [*opened, None], strict=False)]


@given(st.text("ax", min_size=1, max_size=60))
def test_an_alarm_is_raised_when_the_textbook_sum_says_so(letters):
    totals = np.cumsum([0, *(1 if each == "x" else -PROBE.quick.leak for each in letters)])
    full = np.flatnonzero(totals - np.minimum.accumulate(totals) >= PROBE.quick.threshold) - 1
    is_most = 2 * letters.count("x") > len(letters)
    assert [at for *_, at in alarms(letters, PROBE)][:1] == (full[:1].tolist() or [None] * is_most)


@pytest.mark.parametrize(
    ("letters", "rules", "expected"),
    [
        ("aaxxxaaaaaaaaxaxaxa", PROBE, [(2, 4, 4), (13, 17, 17)]),
        ("a" * 9 + "x" * 5 + "a" * 9, SLOW_METER, []),
        ("a" + "x" * 12 + "a" * 9 + "x" + "a" * 20, SLOW_METER, [(1, 12, 6)]),  # the odd window is no part of it
        ("axaaaxGGx" + "a" * 20, SLOW_METER, [(5, 8, 6)]),
        ("xxx", SLOW_METER, []),
        ("xxxxa", SLOW_METER, [(0, 3, None)]),
    ],
)
def test_where_alarms_begin_and_end(letters, rules, expected):
    assert alarms(letters, rules) == expected


@pytest.mark.parametrize("rules", [FAST_METER, SLOW_METER])
def test_the_windows_that_one_change_of_work_spoils_cannot_fill_a_meters_quick_sum(rules):
    assert (rules.hops + 1) * rules.quick.cap < rules.quick.threshold


@pytest.mark.parametrize("rules", [PROBE, FAST_METER, SLOW_METER])
@pytest.mark.parametrize("rate", [1e-9, 0.25])
def test_no_setting_widens_what_is_cleared(rules, rate):
    tuned = rules.tuned(rate, rate, loads=100)
    assert all(getattr(tuned, each).near <= getattr(rules, each).near for each in ("fixed", "own", "toward"))
    assert (tuned.fixed.far > rules.fixed.far, tuned.slow.threshold > rules.slow.threshold) == (rate < 0.01,) * 2


@given(st.text("axc ", max_size=40))
def test_the_ledger_gives_each_second_to_the_best_window_that_covers_it(letters):
    windows, ledger, expected = readings("a" + letters), Ledger(), {}
    pairs = [pair for each in windows for pair in ledger.push(each)] + list(ledger.finish())
    for second in range(windows[-1].end_s):
        states = {each.state for each in windows if each.start_s <= second < each.end_s}
        kind = next((each for each in ("agrees", "disagrees") if each in states), "clipped" if states else "gaps")
        expected[kind] = expected.get(kind, 0) + 1
    assert ledger.seconds == pytest.approx(expected)
    stretches = [ended for ended, _ in pairs if ended]
    assert [each.start_s for each in stretches] == [0, *(each.end_s for each in stretches[:-1])]


def judged(letters, feature_set=SURVEY, **declared):
    declaration = replace(parse_declaration(declared.pop("labels", "inference")), **declared)
    criteria = Criteria(declaration, feature_set, None, steady_reference())
    judge = Judge(criteria, "test")
    changes = [c for each in readings(letters, feature_set.window_s, criteria.hop_s) for c in judge.push(each)]
    return sorted((each.finding.kind, each.finding.verdict) for each in (*changes, *judge.finish()) if each.is_closed)


MISMATCH, REVIEW = ("reference-mismatch", "violation"), ("unenrolled-work", "inconclusive")
WEAK = ("weak-match", "inconclusive")


@pytest.mark.parametrize(
    ("letters", "declared", "expected"),
    [
        ("aaaaaxxaaaaa", {}, []),  # windows that agree cover all of its time
        ("aaaaaaxx", {}, [("brief-mismatch", "inconclusive")]),
        ("aaaaaxxxxaaaaaa", {}, [MISMATCH]),
        ("aaaaawwwaaaaaaaa", {}, []),
        ("aaaaa" + "w" * 8 + "a" * 9, {}, [WEAK]),
        ("ww", {}, [WEAK]),
        ("w" * 20 + "x" * 20, {}, [MISMATCH, WEAK]),
        ("w" * 20, {"budget": {"training": 1.0}}, [("weak-match", "consistent")]),
        ("aaaaaxxxxbbbbbb", {}, [("transition", "consistent")]),
        ("aaaaaxxxxxxxxbbbbbbbb", {}, [MISMATCH]),
        ("aaaaattttaaaaaa", {}, [MISMATCH, ("training-evidence", "consistent")]),
        ("aaaaaxxxxaaaaaa", {"allow_unenrolled": True}, [REVIEW]),
        ("aaaaattttaaaaaa", {"allow_unenrolled": True}, [("training-evidence", "violation"), REVIEW]),
        ("aa        aa", {}, [("gaps", "inconclusive")]),
        ("aannnnnnnnaa", {}, [("idle-or-detached", "inconclusive")]),
        ("aannnnnnnnaa", {"labels": "inference,idle"}, [("idle", "consistent")]),
        ("aannnnnnnn", {"labels": "inference,idle"}, [("idle-or-detached", "inconclusive")]),
        ("", {}, [("too-short", "inconclusive")]),
    ],
)
def test_the_judge(letters, declared, expected):
    assert judged(letters, **declared) == expected


def test_a_gross_mismatch_is_no_transition():
    assert judged("aaaaaGGbbbbb" + "b" * 15, METER) == [MISMATCH]


def test_brief_episodes_add_up_and_leak_away():
    assert judged(("a" * 40 + "xxx") * 9 + "a", METER).count(MISMATCH) == 9
    assert judged(("a" * 90 + "xx") * 40 + "a", METER) == judged(("a" * 9 + "x") * 99 + "a", METER) == []


@given(st.text("abwxtGnc", max_size=80), st.sampled_from([SURVEY, METER]))
def test_every_finding_that_opens_is_closed(letters, feature_set):
    criteria = Criteria(parse_declaration("inference"), feature_set, None, steady_reference())
    judge, still_open = Judge(criteria, "test"), []
    changes = [c for each in readings(letters, feature_set.window_s, criteria.hop_s) for c in judge.push(each)]
    for change in (*changes, *judge.finish()):
        if not change.is_closed:
            still_open.append(change.finding.start_s)
        elif change.finding.start_s in still_open:
            still_open.remove(change.finding.start_s)
    assert still_open == []
