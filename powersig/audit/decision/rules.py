"""Every constant of the decision, in one table for each kind of sensor. docs/decision.md explains the rules."""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple

from powersig.features.feature_set import FeatureSet
from powersig.features.meter import FAST_METERS

FALSE_ALARMS_PER_DAY = 0.01
_MANY_LOADS = 8
_LONGEST_EPISODE = 3  # windows' lengths
_LOG_DEVIATION = 0.35  # of honest windows' distances, in the real logs


class Limits(NamedTuple):
    """A window is cleared up to `near`, and accused beyond `far`."""

    near: float
    far: float


class SumRule(NamedTuple):
    """A cumulative sum gains at most `cap` at a time, loses `leak` with each window that adds nothing, and alarms at
    `threshold`. Where most of a recording's windows added to it, `at_end` is enough once the recording ends."""

    cap: float
    leak: float
    threshold: float
    at_end: float = 0.0


@dataclass(frozen=True)
class Rules:
    """How one kind of sensor is judged.

    Attributes
    ----------
    hops
        How many windows begin within the length of one.
    least_windows
        Fewer decide nothing.
    fixed
        The limits on the fixed scale, which no enrolment can widen.
    own, repeats
        The limits on a job's own scale, which it gets once it was enrolled in `repeats` runs.
    toward
        The limits in the direction of known training, in honest deviations.
    doubt, quick, slow
        The sums that raise a weak match, a lasting mismatch and a recurring one.
    strong
        A window counts in the slow sum from this many times the far limit.
    weak
        What each other window of its episode counts for.
    patience
        How many times higher the quick sum's threshold is at a site that has enrolled many loads, and will show others.
    stretch_s
        A shorter match next to a finding is not cleared.
    false_alarm_rate
        The setting of `enroll` at which the limits are as they stand here.
    """

    hops: int
    least_windows: int
    fixed: Limits
    own: Limits
    repeats: float
    toward: Limits
    doubt: SumRule
    quick: SumRule
    slow: SumRule
    strong: float
    weak: float
    patience: float
    stretch_s: float
    false_alarm_rate: float

    def recurrence(self, strong: int, windows: int) -> float:
        """What an episode of some windows adds to the slow sum. Honest work has a single strong one now and then, and
        what lasts is left to the quick sum, as a slower clock can explain it."""
        weight = strong - 1 + self.weak * (windows - strong)
        return min(weight, self.slow.cap) * (strong > 1 and windows <= _LONGEST_EPISODE * self.hops)

    def tuned(self, false_alarm_rate: float, false_alarms_per_day: float, loads: int = 1) -> "Rules":
        """The rules at an auditor's settings, which can only draw the near limits in, and for so many `loads`."""
        scores = [NormalDist().inv_cdf(1 - each) for each in (false_alarm_rate, self.false_alarm_rate)]
        factor = math.exp(_LOG_DEVIATION * (scores[0] - scores[1]))
        fixed, own, toward = (
            Limits(each.near * min(factor, 1), each.far * factor) for each in (self.fixed, self.own, self.toward)
        )
        # The chance that a cumulative sum reaches a level falls exponentially with the level.
        threshold = self.slow.threshold + math.log(FALSE_ALARMS_PER_DAY / false_alarms_per_day)
        patience = self.patience ** min(math.log(loads, _MANY_LOADS), 1)
        quick = self.quick._replace(threshold=patience * self.quick.threshold, at_end=patience**2 * self.quick.at_end)
        return replace(
            self, fixed=fixed, own=own, toward=toward, quick=quick, slow=self.slow._replace(threshold=threshold)
        )


# Chosen on simulated serving and the measured H200 rows. The quick sum is as near as a sum comes to Kimpson's three
# windows in five.
PROBE = Rules(
    hops=5,
    least_windows=1,
    fixed=Limits(3.5, 5.2),
    own=Limits(math.inf, math.inf),
    repeats=math.inf,
    toward=Limits(5.5, 8.0),
    doubt=SumRule(cap=2, leak=0.25, threshold=8),
    quick=SumRule(cap=1, leak=1 / 3, threshold=2.3),
    slow=SumRule(cap=3, leak=0.002, threshold=10),
    strong=1.0,
    weak=0.0,
    patience=1.0,
    stretch_s=5.0,
    false_alarm_rate=1e-4,
)
# Chosen on real logs at 10 Hz. A change of work spoils four windows at most, and the quick sum's cap keeps those short
# of its threshold.
FAST_METER = Rules(
    hops=3,
    least_windows=4,
    fixed=Limits(3.5, 5.3),
    own=Limits(math.inf, math.inf),
    repeats=math.inf,
    toward=Limits(5.5, 8.0),
    doubt=SumRule(cap=2, leak=0.33, threshold=10),
    quick=SumRule(cap=2, leak=0.5, threshold=10, at_end=7),
    slow=SumRule(cap=3, leak=0.01, threshold=12),
    strong=1.35,
    weak=0.0,
    patience=2.4,
    stretch_s=120.0,
    false_alarm_rate=0.02,
)
# Chosen on real logs at 1 Hz. There, training and inference of one model can differ by less than like GPUs do, so a
# job that repeats is also held to its own scale.
SLOW_METER = Rules(
    hops=3,
    least_windows=4,
    fixed=Limits(3.5, 5.3),
    own=Limits(1.65, 1.7),
    repeats=4,
    toward=Limits(5.5, 8.0),
    doubt=SumRule(cap=2, leak=0.5, threshold=13),
    quick=SumRule(cap=2.5, leak=1, threshold=11, at_end=7),
    slow=SumRule(cap=3, leak=0.012, threshold=10),
    strong=1.2,
    weak=0.25,
    patience=1.5,
    stretch_s=300.0,
    false_alarm_rate=0.1,
)

CONTRADICTION = 0.5
"""What a matching window adds to the doubt where the classifier calls it training."""
MISSED_POLLS = 2.5
"""A longer step between two readings, in polls and in seconds, is a stall."""
MISSED_SHARE = 0.03
"""Briefer holes may take this share of the time. In real logs they take up to 0.018."""
STALL_S, STALL_SHARE = 10.0, 0.02
"""A meter's logger may stall for this long at a time, and in all for as long and this share of its time."""


def rules_of(feature_set: FeatureSet) -> Rules:
    if feature_set.front_end.sensor == "probe":
        return PROBE
    return FAST_METER if any(feature_set.compute == each.compute for each in FAST_METERS) else SLOW_METER


def hop_of(feature_set: FeatureSet) -> float:
    """The seconds from one window to the next, in enrolment and in every audit."""
    return feature_set.window_s / rules_of(feature_set).hops
