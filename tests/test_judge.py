"""The alarms, the ledger, the judge and the sequential test, each on readings that are made by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from powersig.audit.alarm_rule import METER_RULE, PROBE_RULE
from powersig.audit.sequential import Cusum, SequentialTest, strength_of, weight_of

from powersig.audit.decision.alarm import Alarm
from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.decision.ledger import Ledger
from powersig.audit.declaration import parse_declaration
from powersig.audit.verdict import Reading, Signs
from powersig.features.meter import METER
from powersig.features.survey import SURVEY
from tests.node_logs import steady_reference

# One letter for each window: agrees with a or b, disagrees, disagrees and is training, noise, clipped, and gross.
LETTERS = {
    "a": {"state": "agrees", "label": "inference", "distance": 0.3, "nearest": "a"},
    "b": {"state": "agrees", "label": "inference", "distance": 0.3, "nearest": "b"},
    "x": {"state": "disagrees", "kind": "reference-mismatch", "label": "inference", "distance": 3.0, "nearest": "a"},
    "t": {"state": "disagrees", "kind": "reference-mismatch", "label": "training", "distance": 3.0, "nearest": "a"},
    "n": {"state": "unjudged", "kind": "idle-or-detached"},
    "c": {"state": "unjudged", "kind": "clipped"},
    "G": {"state": "disagrees", "distance": 30.0, "nearest": "a", "signs": Signs(is_gross=1)},
}


def readings(letters, window_s=5, hop_s=1):
    return [Reading(n * hop_s, n * hop_s + window_s, **LETTERS[each]) for n, each in enumerate(letters) if each != " "]


def alarms(letters, rule):
    """The first and the last window of each alarm, and the window at which it opened."""
    alarm, opened, found = Alarm(rule), [], []
    steps = [(each.start_s, list(alarm.push(each, each.state == "disagrees"))) for each in readings(letters)]
    for at, runs in [*steps, (None, list(alarm.finish()))]:
        opened += [at for _, is_closed in runs if not is_closed]
        found += [(run.first.start_s, run.last.start_s) for run, is_closed in runs if is_closed]
    return [(*span, at) for span, at in zip(found, opened, strict=True)]


@given(st.text("ax", min_size=1, max_size=60))
def test_an_alarm_opens_when_the_count_by_hand_says_so(letters):
    full = [n for n in range(len(letters)) if letters[max(n - 4, 0) : n + 1].count("x") >= 3]
    is_most = 2 * letters.count("x") > len(letters)
    assert [at for *_, at in alarms(letters, PROBE_RULE)][:1] == (full[:1] or [None] * is_most)


@pytest.mark.parametrize(
    ("letters", "rule", "expected"),
    [
        ("aaxxxaaaaaaxaxxa", PROBE_RULE, [(2, 4, 4), (11, 14, 14)]),
        ("a" * 9 + "x" * 11 + "a" * 9, METER_RULE, []),
        ("a" + "x" * 12 + "a" * 9 + "x" + "a" * 20, METER_RULE, [(1, 12, 12)]),  # the stray is no part of it
        ("axaaaxGGx" + "a" * 20, METER_RULE, [(5, 8, 6)]),
        ("xxx", METER_RULE, []),
        ("xxxa", METER_RULE, [(0, 2, None)]),
    ],
)
def test_where_alarms_begin_and_end(letters, rule, expected):
    assert alarms(letters, rule) == expected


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


@pytest.mark.parametrize(
    ("letters", "declared", "expected"),
    [
        ("aaaaaxxaaaaa", {}, []),  # windows that agree cover all of its time
        ("aaaaaaxx", {}, [("brief-mismatch", "inconclusive")]),
        ("aaaaaxxxxaaaaaa", {}, [MISMATCH]),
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


TEST = SequentialTest(false_alarms_per_day=0.01, signs_per_hour=1.5, spacing_s=180, usual=0.4)


def accused(rarities):
    cusum = Cusum(TEST, 20, lambda _: False)
    steps = (Reading(20 * n, 20 * n + 60, "agrees", signs=Signs(each)) for n, each in enumerate(rarities))
    return [run.first.start_s for runs in (*map(cusum.push, steps), cusum.finish()) for run in runs]


def test_signs_add_up_and_leak_away():
    sign = [3.0] * 4
    assert accused(([0.4] * 41 + sign) * 3) == []
    assert accused(([0.4] * 41 + sign) * 4) == [820, 1720, 2620, 3520]
    assert accused(([0.4] * 356 + sign) * 20) == []


def test_drift_and_single_windows_are_no_signs():
    noise = np.exp(0.2 * np.random.default_rng(0).standard_normal(5000))
    assert accused(np.linspace(0.45, 1.1, 5000) * noise) == []
    assert accused(([0.4] * 20 + [50.0]) * 100) == []
    assert strength_of([0.4, 50, 0.4]) < 1 < strength_of([0.4, 1.2, 0.4, 1.2])


def test_the_budget_holds_where_honest_signs_are_as_assumed_and_twice_as_many_are_found():
    """A budget of 0.01 would take too long to count, so this one is 0.25."""
    test = replace(TEST, false_alarms_per_day=0.25)

    def alarms_per_day(signs_per_hour):
        rng, level, count = np.random.default_rng(0), 0.0, 0
        gaps_s = rng.exponential(3600 / signs_per_hour, 100_000)
        for gap_s, strength in zip(gaps_s.tolist(), (1 + rng.pareto(5, len(gaps_s))).tolist(), strict=True):
            level = max(level - gap_s * test.leak_per_s, 0) + weight_of(strength)
            count, level = (count + 1, 0.0) if level >= test.threshold else (count, level)
        return count / (gaps_s.sum() / 86_400)

    assert alarms_per_day(test.signs_per_hour) < 0.014  # 0.013
    assert alarms_per_day(2 * test.signs_per_hour) > 0.91  # 0.938
    assert TEST.threshold == pytest.approx(math.log(24 * 3.5 / 0.01))
