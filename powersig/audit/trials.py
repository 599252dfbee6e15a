"""Judge the trials with known training, each by a signature from which its own honest windows are held out."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np

from powersig.audit.alarm_rule import rule_of
from powersig.audit.reference import Enrolled, Outcome
from powersig.audit.sequential import strength_of, weight_of
from powersig.audit.signs import Scorer
from powersig.detection.signature import NEIGHBOURS, Signature
from powersig.features.feature_set import FeatureSet
from powersig.trace import Floats

# In an audit a sign also has to stand out from its neighbours, which a trial is too short to have.
# In the real 1 Hz logs, training also gave weaker signs than the simulated steps do.
_MARGINS = {"probe": 1.1, "meter": 1.75}


def outcomes_of(workload: Enrolled, number: int, signature: Signature, feature_set: FeatureSet) -> tuple[Outcome, ...]:
    """For each length of training, from the shortest. The workload is that of the pattern with this `number`."""
    rule, window_s, margin = rule_of(feature_set), feature_set.window_s, _MARGINS[feature_set.front_end.sensor]
    found = defaultdict[float, list[tuple[bool, float]]](list)
    for seconds, rows, scorer in _held_out(workload, number, signature, window_s):
        scores = scorer.score(rows)
        recent = np.convolve(scores.distances > 1, np.ones(rule.among))
        strength = strength_of((np.maximum(scores.rarity, scores.lean) / margin).tolist())
        found[seconds].append((recent.max() >= rule.needed or bool(scores.is_gross.any()), weight_of(strength)))
    return tuple(_outcome(seconds, *np.array(found[seconds]).T) for seconds in sorted(found))


def _outcome(seconds: float, alarms: Floats, weights: Floats) -> Outcome:
    mean, deviation = (round(float(each), 3) for each in (weights.mean(), weights.std()))
    return Outcome(seconds, len(alarms), int(alarms.sum()), mean, deviation)


def _held_out(
    workload: Enrolled, number: int, signature: Signature, window_s: float
) -> Iterator[tuple[float, Floats, Scorer]]:
    patterns, pattern, first = list(signature.patterns), signature.patterns[number], 0
    for origin in workload.origins:
        for start_s, mixtures in groupby(origin.mixtures, key=lambda each: each.start_s):
            overlapping = np.flatnonzero(np.abs(origin.starts_s - start_s - window_s / 2) < 1.5 * window_s)
            others = np.delete(pattern.examples, first + overlapping, axis=0)
            patterns[number] = replace(pattern, examples=others) if len(others) >= NEIGHBOURS else pattern
            scorer = Scorer(replace(signature, patterns=tuple(patterns)))
            yield from ((each.seconds, each.rows, scorer) for each in mixtures)
        first += len(origin.starts_s)
