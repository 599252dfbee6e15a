"""How fast an audit moves: the step between windows, and how many have to disagree."""

from dataclasses import dataclass

from powersig.detection.signature_fit import PROBE_FALSE_ALARM_RATE
from powersig.features.feature_set import FeatureSet
from powersig.features.meter import FAST_METERS


@dataclass(frozen=True)
class Pace:
    """An m-of-n rule: a violation is `needed` disagreeing windows `among` the last few.

    `false_alarm_rate` is what `enroll` aims at for a single window. Less than `least_windows` decide nothing.
    """

    hops_per_window: int
    needed: int
    among: int
    false_alarm_rate: float
    least_windows: int


# Kimpson's monitor uses 3 of 5 windows at a 1 s hop.
PROBE_PACE = Pace(5, 3, 5, PROBE_FALSE_ALARM_RATE, 1)
# A slow meter's windows differ too little between workloads for a strict limit, so it has a loose one and a long
# count. Both were chosen on real 1 Hz logs.
METER_PACE = Pace(3, 12, 15, 0.1, 4)
# The shortest count that one brief dip cannot fill, as that spoils four windows. No real logs were there to tune it on.
FAST_METER_PACE = Pace(3, 6, 8, 0.02, 4)


def pace_of(feature_set: FeatureSet) -> Pace:
    """A reference names its features, and so keeps the pace that it was enrolled at."""
    if feature_set.front_end.sensor == "probe":
        return PROBE_PACE
    return FAST_METER_PACE if any(feature_set.compute == each.compute for each in FAST_METERS) else METER_PACE


def hop_of(feature_set: FeatureSet) -> float:
    """The seconds from one window to the next, in enrolment and in every audit."""
    return feature_set.window_s / pace_of(feature_set).hops_per_window
