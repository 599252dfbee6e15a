"""The rules by which windows become alarms, for each kind of sensor. docs/sensitivity.md gives their reasons."""

from dataclasses import dataclass

from powersig.features.feature_set import FeatureSet
from powersig.features.meter import FAST_METERS


@dataclass(frozen=True)
class AlarmRule:
    """An m-of-n rule: a violation is `needed` disagreeing windows `among` the last few.

    `false_alarm_rate` is what `enroll` aims at for a single window. Less than `least_windows` decide nothing.
    For the sequential test, `sign_rate` of honest windows may be rare, honest work may give at least
    `signs_per_hour` and at least `unseen_signs` in as much time as was enrolled,
    and two signs are at least `spacing` windows' lengths apart.
    """

    hops_per_window: int
    needed: int
    among: int
    false_alarm_rate: float
    least_windows: int
    sign_rate: float
    signs_per_hour: float
    unseen_signs: float
    spacing: int


# Kimpson's monitor uses 3 of 5 windows at a 1 s hop. The sequential test's settings were chosen on simulated serving.
PROBE_RULE = AlarmRule(5, 3, 5, 1e-4, 1, 1e-3, 3.0, 1.0, 6)
# A slow meter's windows differ too little between workloads for a strict limit, so it has a loose one and a long
# count. All were chosen on real 1 Hz logs.
METER_RULE = AlarmRule(3, 12, 15, 0.1, 4, 0.06, 1.5, 0.5, 3)
# The shortest count that one brief dip cannot fill, as that spoils four windows. No real logs were there to tune it on.
FAST_METER_RULE = AlarmRule(3, 6, 8, 0.02, 4, 1e-3, 3.0, 2.0, 8)


def is_fast_meter(feature_set: FeatureSet) -> bool:
    return any(feature_set.compute == each.compute for each in FAST_METERS)


def rule_of(feature_set: FeatureSet) -> AlarmRule:
    """A reference names its features, and so keeps the rule that it was enrolled under."""
    if feature_set.front_end.sensor == "probe":
        return PROBE_RULE
    return FAST_METER_RULE if is_fast_meter(feature_set) else METER_RULE


def hop_of(feature_set: FeatureSet) -> float:
    """The seconds from one window to the next, in enrolment and in every audit."""
    return feature_set.window_s / rule_of(feature_set).hops_per_window
