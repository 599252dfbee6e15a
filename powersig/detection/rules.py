"""The rules that override a classifier's label. A detector holds one list of them, and applies each in turn.

A rule withholds a label by giving the window a doubt, or changes the label. A later rule's doubt replaces an earlier's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Mask, Texts
from powersig.detection.scorers import ClassScorer
from powersig.dsp.health import Problem
from powersig.features.feature_set import column_values
from powersig.features.rescue_rules import RescueRule
from powersig.trace import Floats

# Chosen by trial on the embedded measurements, on which the rule is also scored.
# The bound is cautious on so few families: at this nominal rate it accuses about 3% of held-out measured inference.
FALSE_ALARM_RATE = 0.07
_FEWEST_FAMILIES = 3  # with two, the bound would rest on one degree of freedom


@dataclass(frozen=True)
class ScoredWindows:
    """Some windows as the classifier and the rules so far have left them. `probabilities` follow `labels`.

    `values` hold the `features`, and `rows` the classifier's inputs. `forward_passes` marks inference that is nearest
    to the examples of forward passes. `doubts` holds None, or a reason not to stand by a window's label.
    """

    labels: tuple[str, ...]
    features: Sequence[str]
    values: Floats
    rows: Floats
    noise_only: Mask
    probabilities: Floats
    novelty: Floats
    forward_passes: Mask
    doubts: NDArray[np.object_]

    def doubting(self, marked: Mask, problem: Problem) -> "ScoredWindows":
        return replace(self, doubts=np.where(marked, np.array(problem), self.doubts))


@dataclass(frozen=True)
class ThresholdRule:
    """A label stands only if its probability reaches its threshold."""

    thresholds: tuple[float, ...]

    def apply(self, windows: ScoredWindows) -> ScoredWindows:
        own, labels, doubts = windows.probabilities, windows.labels, windows.doubts.copy()
        weak = own.max(axis=1) < np.array(self.thresholds)[own.argmax(axis=1)]
        # Noise is non-AI or has a reason of its own, and being unfamiliar is the better reason.
        for number in np.flatnonzero(weak & ~windows.noise_only & (windows.novelty <= 1)):
            first, second = np.argsort(-own[number], kind="stable")[:2]
            odds = f"{int(100 * own[number, first])}%, and {self.thresholds[first]:.0%} is needed"
            detail = f"this leans to {labels[first]} ({odds}), but could be {labels[second]}"
            doubts[number] = Problem("ambiguous", detail)
        return replace(windows, doubts=doubts)


@dataclass(frozen=True)
class GateRule:
    """A `kind` of work with this `label` passes for other work. Where its `gate` finds it, no other label stands.

    A gate that was fitted against `only` one other label withholds only that.
    """

    kind: str
    label: str
    gate: ClassScorer
    only: str = ""

    @property
    def doubt(self) -> Problem:
        return Problem("ambiguous", f"this could as well be {self.label} ({self.kind})")

    def apply(self, windows: ScoredWindows) -> ScoredWindows:
        said = np.array(windows.labels)[windows.probabilities.argmax(axis=1)]
        if not (is_other := said == self.only if self.only else said != self.label).any():
            return windows
        # The odds that a gate of `Gated` needs to outweigh a certain label.
        likely = np.diff(self.gate.scores(windows.rows))[:, 0] > np.log(len(windows.labels))
        return windows.doubting(likely & is_other, self.doubt)


@dataclass(frozen=True)
class NoiseRule:
    """Noise alone is never called AI, as the features of coloured noise can pass for those of token decode."""

    def apply(self, windows: ScoredWindows) -> ScoredWindows:
        own = windows.probabilities
        is_ai = own[:, np.array(windows.labels) != "non-ai"].max(axis=1) == own.max(axis=1)
        problem = Problem("idle-or-detached", "this is noise alone; is the probe attached?")
        return windows.doubting(windows.noise_only & is_ai, problem)


@dataclass(frozen=True)
class Rescue:
    """A second look at what the classifier takes for forward passes, after Gargiulo and Kulp, arXiv 2609.00309.

    Where the `rule`'s conditions hold and the mean of its signs, each over its `scale`, exceeds `limit`, the
    probabilities of inference and training change places. The paper's statistic and threshold are not known to us.
    """

    rule: RescueRule
    scale: Floats
    limit: float

    def apply(self, windows: ScoredWindows) -> ScoredWindows:
        if not windows.forward_passes.any():
            return windows
        strength = (_signs(self.rule, windows.features, windows.values) / self.scale).mean(axis=1)
        fires = windows.forward_passes & _applies(self.rule, windows.features, windows.values) & (strength > self.limit)
        places = {"inference": "training", "training": "inference"}
        swapped = windows.probabilities[:, [windows.labels.index(places.get(each, each)) for each in windows.labels]]
        return replace(windows, probabilities=np.where(fires[:, np.newaxis], swapped, windows.probabilities))


LabelRule = Rescue | ThresholdRule | GateRule | NoiseRule  # in the order in which they apply


def in_order(*rules: LabelRule | None) -> tuple[LabelRule, ...]:
    """Those of some rules that are given, in the order in which they apply."""
    return tuple(rule for kind in get_args(LabelRule) for rule in rules if isinstance(rule, kind))


def _signs(rule: RescueRule, features: Sequence[str], values: Floats) -> Floats:
    directions = np.array([sign.direction for sign in rule.signs])
    return np.asarray(column_values([sign.column for sign in rule.signs], features, values) * directions)


def _applies(rule: RescueRule, features: Sequence[str], values: Floats) -> Mask:
    return np.asarray(np.all([column_values(g.columns, features, values).sum(axis=1) > g.floor for g in rule.gates], 0))


def fit_rescue(rule: RescueRule, features: Sequence[str], honest: Floats, families: Texts) -> Rescue | None:
    """Set a rule's scales and limit on honest inference alone. With too few families of it, there is no rule.

    The limit is Student's prediction bound for one more family: mean + t * deviation * sqrt(1 + 1 / families). It
    is one-sided, assumes a normal statistic, and counts families and not windows as its observations.
    """
    from scipy.special import stdtrit

    used = _applies(rule, features, honest)
    signs, count = _signs(rule, features, honest[used]), len(np.unique(families[used]))
    if count < _FEWEST_FAMILIES:
        return None
    scale = signs.std(axis=0)
    scale[scale < 1e-12] = 1
    strength = (signs / scale).mean(axis=1)
    reach = stdtrit(count - 1, 1 - FALSE_ALARM_RATE) * np.sqrt(1 + 1 / count) * strength.std(ddof=1)
    # Where honest windows are all alike, as when none has a dip, a sign must still rise by a unit.
    return Rescue(rule, scale, float(strength.mean() + (reach if reach > 1e-9 else 1.0)))
