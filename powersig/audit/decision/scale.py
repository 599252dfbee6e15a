"""The fixed scale on which windows are compared, and the ways in which honest work moves on it.

A unit is about as much as a coordinate varies between honest windows of one kind of work. The units are constants, so
that nothing which is enrolled can stretch them.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.features.feature_set import Column, FeatureSet
from powersig.trace import Floats

Mask = NDArray[np.bool_]

# The first pattern that ends a column's name gives its unit. Most columns are logarithms.
_PROBE_UNITS = {
    "env_(cv|ac_lag1)": 0.15,
    "env_ac_peak": 0.2,
    "env_p9._over_p50": 0.25,
    "env_(skew|iqr_over_median)": 0.3,
    "env_(p10_over_p50|spec_flatness)": 0.4,
    "env_kurtosis": 0.6,
    "env_.*_0p5_2hz": 2.0,
    "env_.*_2_10hz": 1.0,
    "env_.*_10_50hz": 0.65,
    "env_.*hz": 0.5,
    "frac_34_100hz": 0.35,
    "frac_100hz_1khz": 0.08,
    "frac_1_10khz": 0.05,
    "frac_10_(16|20)khz|flatness": 0.4,
    "frac_0_34hz": 0.8,
    "frac_(100_300hz|300hz_1khz)": 0.15,
    "frac_(1_3|3_10)khz|centroid_hz|rolloff95_hz": 0.1,
}
# A meter's coordinates. All but the level are relative to it, so another gain moves only that.
_METER_UNITS = {
    "level": 0.045,
    "duty": 0.1,
    "floor": 0.08,
    "median": 0.07,
    "dips": 0.5,
    "peaks": 0.5,
    "skew": 0.8,
    "kurtosis": 2.0,
    "rhythm": 0.6,
}
_SWING_UNIT = 0.4
_LEAST_SWING = 0.004  # of the level: below this, swings are the sensor's own noise and rounding
LOCKSTEP_UNIT = 0.11

# An H100 idles at 70 to 125 W, and a B200 at about 140 W. A server's feed is never taken for idle.
_USUAL_IDLE_W, _MOST_IDLE_W = 135.0, 160.0
_IDLE_OF_BUSY, _PAUSE_OF_BUSY = 0.35, 0.5
_IDLE_RIPPLE = 0.015  # an A100 that serves one request at a time swings by more
_LIKE_IDLE = 1.12  # idle power follows a GPU's temperature, and differs between GPUs
_FLAT_TOP = 0.02
# Measured H200 inference that never pauses stays over 0.39 and under 3.
_QUIET, _LOUD = math.log(0.15), math.log(8)

_ANY, _LESS, _MORE = (-math.inf, math.inf), (-math.inf, 0.0), (0.0, math.inf)
# A cap slows the matrix kernels and not the others. Simulated prefill moves so far under one of 250 W, and LoRA moves
# the other way.
_CAPPED_PROBE = {"skew": (0, 5), "kurtosis": (-5, 0), "_1khz": (-6, 0), "0khz": (0, 5), "": (-0.75, 0.75)}


@dataclass(frozen=True)
class HonestChange:
    """Something that changes how enrolled work looks, and is no other work. Its `words` go into a finding.

    It can explain the windows to which it `applies`. `allows` gives, by a pattern of their names, how many units it
    may move coordinates. One that `lowers` the level has to lower it by that share. One that moves too little
    to be accused for `excuses` nothing, and only gives the cause. One that `lasts` cannot explain a brief episode.
    """

    words: str
    allows: Mapping[str, tuple[float, float]]
    applies: Callable[[Floats], Mask] = lambda rows: np.ones(len(rows), bool)
    lowers: float | None = None
    excuses: bool = True
    lasts: bool = True


def signature_columns(feature_set: FeatureSet) -> tuple[Column, ...]:
    """A classifier's columns but for the lag of the rhythm, which jumps between multiples of the period."""
    return tuple(column for column in feature_set.columns if not column.name.endswith("_lag_s"))


class Scale:
    """Each column over its unit. This serves features of a user's own, whose `units` enrolment has to measure."""

    changes: tuple[HonestChange, ...] = ()

    def __init__(self, columns: Sequence[Column], units: Floats) -> None:
        self.names, self._units = [each.name for each in columns], units

    def coordinates(self, rows: Floats) -> Floats:
        return rows / self._units

    def differ(self, rows: Sequence[Floats], points: Sequence[Floats], near: float) -> bool:
        """Whether two rows, with their coordinates, show two states, and not the same one twice."""
        return math.dist(points[0].tolist(), points[1].tolist()) > near

    def noise(self, points: Floats) -> float:
        """How many units of some work's look may be its sensor's own, and so differ on another GPU."""
        return 0.0

    def bounds(self, change: HonestChange) -> Floats:
        """The least and the most by which a change may move each coordinate."""
        found = (next((to for key, to in change.allows.items() if re.search(key, name)), (0, 0)) for name in self.names)
        return np.array(list(found), float).T


class ProbeScale(Scale):
    """For the envelope and the bands of `survey` and its like."""

    def __init__(self, columns: Sequence[Column], units: Floats) -> None:
        super().__init__(columns, units)
        quiet, loud = (
            [n for n, name in enumerate(self.names) if name.endswith(end)] for end in ("p10_over_p50", "p90_over_p50")
        )

        def has_lull(rows: Floats) -> Mask:
            return np.asarray((rows[:, quiet] < _QUIET).any(axis=1) | (rows[:, loud] > _LOUD).any(axis=1))

        self.changes = (
            HonestChange("a slower clock", {"khz$": (-1.5, 1.5)}),
            HonestChange("a power cap", _CAPPED_PROBE),
            HonestChange("pauses between the work", {"khz$": (0, 0), "": _ANY}, has_lull, lasts=False),
        )


class MeterScale(Scale):
    """For watts. `enrolled` are the rows of all that was enrolled, which show how low a GPU of this site idles."""

    def __init__(self, columns: Sequence[Column], enrolled: Floats) -> None:
        self._places = {each.name.removeprefix("meter_"): n for n, each in enumerate(columns)}
        self._bands = [name for name in self._places if name.startswith("frac_")]
        # A slow meter's two bands leave out the one between them.
        swings = ["step", "deviation", *self._bands, *["middle"] * ("frac_slow" in self._bands)]
        self.names = [*_METER_UNITS, *(f"swing_{each}" for each in swings)]
        self.ordered = [n for n, name in enumerate(self.names) if re.match("rhythm|swing_(?!deviation)", name)]
        self._units = np.array([*_METER_UNITS.values(), *[_SWING_UNIT] * len(swings)])
        p10, p50, p90 = self.watts(enrolled, "p10", "p50", "p90")
        self._busy_w, self.highest_w = float(p50.max()), float(p90.max())
        is_idle = self.are_idle(enrolled)
        self._idle_w = np.sort(p50[is_idle])
        floors_w = self._idle_w if is_idle.any() else p10[p10 < np.minimum(_MOST_IDLE_W, _IDLE_OF_BUSY * p90)]
        floor_w = _LIKE_IDLE * float(np.quantile(floors_w, 0.9)) if len(floors_w) else _USUAL_IDLE_W
        self._floor_w = min(floor_w, _PAUSE_OF_BUSY * self._busy_w)
        lower, gain = (self.lowering(0.36), 0.0), (-2.5, 2.5)
        capped = {"level": (self.lowering(0.5), 0.0), "duty|floor|median": _MORE, "dips|swing": _LESS, "": _ANY}
        self.changes = (
            HonestChange("another gain", {"level": gain}, excuses=False),
            HonestChange("a slower clock", {"level": lower, "swing|rhythm": (-0.5, 0.5)}, lowers=0.1),
            HonestChange("a power cap", capped, self._have_flat_tops, lowers=0.01),
            HonestChange(
                "idle time between the work", {"level": (-math.inf, gain[1]), "": _ANY}, self._have_pauses, lasts=False
            ),
            HonestChange("idle time between the work", {"level": gain, "": _ANY}, self._have_dips, lasts=False),
        )

    def watts(self, rows: Floats, *names: str) -> Floats:
        return np.sinh(rows.T[[self._places[f"{name}_w"] for name in names]])

    def coordinates(self, rows: Floats) -> Floats:
        mean, p10, p50, p90, deviation, step = self.watts(rows, "mean", "p10", "p50", "p90", "std", "step")
        shares = [np.sinh(rows[:, self._places[name]]) for name in self._bands]
        shares += [1 - np.sum(shares, axis=0)] * ("frac_slow" in self._bands)
        level = np.maximum(np.abs(p90), 1e-9)
        swings = [p50 - p10, p90 - p50, step, deviation, *(deviation * np.sqrt(np.abs(each)) for each in shares)]
        logs = np.log(np.abs([mean, p10, p50, *swings]) / level + _LEAST_SWING)
        shape = [rows[:, self._places[name]] for name in ("skew", "kurtosis", "ac_peak")]
        return np.divide(np.array([np.log(level), *logs[:5], *shape, *logs[5:]]).T, self._units, order="C")

    def differ(self, rows: Sequence[Floats], points: Sequence[Floats], near: float) -> bool:
        means, deviations = ([math.sinh(row[self._places[name]]) for row in rows] for name in ("mean_w", "std_w"))
        return abs(means[0] - means[1]) > max(deviations) or super().differ(rows, points, near)

    def noise(self, points: Floats) -> float:
        swing = np.exp(np.median(points[:, self.names.index("swing_deviation")]) * _SWING_UNIT)
        return float((_LEAST_SWING / swing) ** 2)

    def mean_level(self, points: Floats) -> Floats:
        """The level of the mean power, where the first coordinate is that of the 90th percentile."""
        return np.asarray(points[:, 0] + points[:, 1] * _METER_UNITS["duty"] / _METER_UNITS["level"])

    def lowering(self, share: float) -> float:
        """How many units the level moves when it falls by a share."""
        return math.log(1 - share) / _METER_UNITS["level"]

    def are_idle(self, rows: Floats) -> Mask:
        """Which windows are steady and low. A GPU that waits in the middle of a job can be so too."""
        is_low = ~self.are_above(rows, "p90", min(_MOST_IDLE_W, _IDLE_OF_BUSY * self._busy_w))
        p90, deviation = self.watts(rows[is_low], "p90", "std")
        is_low[is_low] = deviation < _IDLE_RIPPLE * p90
        return is_low

    def are_above(self, rows: Floats, name: str, limit_w: float) -> Mask:
        return np.asarray(rows[:, self._places[f"{name}_w"]] > math.asinh(limit_w))

    def are_enrolled_idle(self, rows: Floats) -> Mask:
        """Which idle windows lie at a level at which a GPU idled while it was enrolled."""
        (p50,) = self.watts(rows, "p50")
        low, high = (self._idle_w.searchsorted(p50 * each) for each in (1 / _LIKE_IDLE, _LIKE_IDLE))
        return np.asarray(high > low)

    def _have_flat_tops(self, rows: Floats) -> Mask:
        p50, p90 = self.watts(rows, "p50", "p90")
        return np.asarray(p90 - p50 < _FLAT_TOP * p90)

    def _have_dips(self, rows: Floats) -> Mask:
        """A pause that is too brief to show in the tenth percentile. Two levels follow from the first three moments."""
        (mean, deviation), skew = self.watts(rows, "mean", "std"), np.sinh(rows[:, self._places["skew"]])
        lower_w = mean - deviation * (np.hypot(skew, 2) - skew) / 2
        return np.asarray(lower_w < self._floor_w)

    def _have_pauses(self, rows: Floats) -> Mask:
        """A GPU that waits above the site's idle level is in the middle of a job, as at a checkpoint."""
        return np.asarray(self.watts(rows, "p10")[0] < self._floor_w)


def scale_of(columns: Sequence[Column], enrolled: Floats, units: Floats | None) -> Scale | None:
    """The scale for some columns: by the `units` that were measured, or else a fixed one, if there is any."""
    if units is not None:
        return Scale(columns, units)
    if {"meter_p90_w", "meter_step_w", "meter_ac_peak"} <= {each.name for each in columns}:
        return MeterScale(columns, enrolled)
    fixed = [next((to for key, to in _PROBE_UNITS.items() if re.search(f"({key})$", c.name)), 0) for c in columns]
    return ProbeScale(columns, np.array(fixed)) if all(fixed) else None
