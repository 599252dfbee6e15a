"""Enrolled jobs as honest changes would leave them. docs/decision.md gives the equations.

On a job's own scale, a change that is slight on the fixed one is already far. No table of allowances could tell it from
training, which often lies nearer. So the changes are made to the enrolled readings themselves.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from powersig.audit.decision.neighbours import Cloud
from powersig.audit.decision.scale import LOCKSTEP_UNIT, Mask, MeterScale
from powersig.audit.decision.signature import Matcher, Matches, Pattern
from powersig.detection.scorers import Integers
from powersig.features.feature_set import column_values
from powersig.features.meter import METER, MeterFeatures
from powersig.trace import Floats

_VARIANTS, _FEWEST = 3000, 300  # of each change: for all jobs together, and for one
_RIPPLE = 0.006  # the most by which a capped or a waiting GPU's readings scatter
_AVERAGED = 4
# A change may leave as much as honest windows differ by on a job's own scale, or a share of what it had to explain.
_NEAR, _LEFT = 1.55, 0.3
# One job's training can look like another job under a cap. So little may be left on the fixed scale too, unless the
# level is so many units above the usual one that the GPU is warming up.
_NEAR_FIXED, _WARM_UP, _LOOSER_WARM = 0.8, 1.7, 2.0
_IN_ANY_ORDER = 0.6  # of a distance, which is about what the readings' sizes alone give
# Real training pauses too. So pauses have to explain nearly all, or come near on the fixed scale as well.
_LEFT_BY_DEEP, _LEFT_BY_SHALLOW, _NEAR_PAUSED = 0.2, 0.45, 1.2
_PACE, _CAP, _PAUSES = "another pace", "a power cap", "idle time between the work"


def _slowed(watts: Floats, rng: np.random.Generator) -> Floats:
    """As a sensor that averages would show it."""
    places = rng.uniform(0.6, 1, (len(watts), 1)) * np.arange(watts.shape[1])
    places += rng.random((len(watts), 1)) * (watts.shape[1] - 1 - places[:, -1:])
    before, after = (np.take_along_axis(watts, whole(places).astype(int), 1) for whole in (np.floor, np.ceil))
    return np.asarray(before + places % 1 * (after - before))


def _capped(watts: Floats, rng: np.random.Generator) -> Floats:
    """Anywhere in the upper three quarters of the job's readings, so that it cuts a warm-up too."""
    return np.minimum(watts, _held_at(np.quantile(watts, rng.uniform(0.25, 1, (len(watts), 1))), watts, rng))


def _paused(watts: Floats, rng: np.random.Generator) -> Floats:
    phase, share, level, period = rng.random((4, len(watts), 1))
    is_paused = (np.arange(watts.shape[1]) / (4 * 40**period) + phase) % 1 < 0.9 * share**1.5
    level_w = (0.45 + 0.35 * level) * np.median(watts, axis=1, keepdims=True)
    return np.where(is_paused, _held_at(level_w, watts, rng), watts)


def _held_at(level_w: Floats, watts: Floats, rng: np.random.Generator) -> Floats:
    return level_w * rng.normal(1, rng.uniform(0, _RIPPLE, level_w.shape), watts.shape)


class _Scaled:
    """Examples on the scale that a `whitening` matrix gives."""

    def __init__(self, examples: Floats, whitening: Floats) -> None:
        self._whitening, self._cloud = whitening, Cloud(examples @ whitening)

    def distance(self, points: Floats) -> Floats:
        ours = points @ self._whitening
        return self._cloud.nearest(ours, _AVERAGED).from_mean(ours, self._cloud.examples)

    def least(self, points: Floats) -> Floats:
        """A bound on the `distance`, which costs little and rules most points out."""
        return self._cloud.from_box(points @ self._whitening)

    def are_within(self, points: Floats, limits: Floats) -> Mask:
        if (is_within := limits > 0).any():
            is_within = self.least(points) < limits
        if is_within.any():
            is_within[is_within] = self.distance(points[is_within]) < limits[is_within]
        return is_within


class _Change(NamedTuple):
    """What a change makes of a job, on its own scale and on the fixed one."""

    own: _Scaled
    fixed: _Scaled

    def are_near(self, points: Floats, own: Floats, fixed: Floats) -> Mask:
        """The job's own scale comes first, as it rules more out."""
        is_near = self.own.are_within(points, own * (self.fixed.least(points) < fixed))
        return self.fixed.are_within(points, fixed * is_near)


class Variants:
    """Of one `pattern`, which has a scale of its own. `readings` has some windows of each enrolled recording."""

    def __init__(self, matcher: Matcher, pattern: Pattern, readings: Sequence[Floats | None]) -> None:
        assert pattern.whitening is not None and isinstance(matcher.scale, MeterScale)
        self._matcher, self._members, self._readings = matcher, pattern.members, readings
        self._own, self._level = pattern.whitening, np.median(matcher.points[pattern.members, 0])
        self._scales, ordered = (self._own, np.eye(len(self._own))), matcher.scale.ordered
        # Steps of under two seconds alias, so at another pace the same readings can come in any order.
        self._unordered = [on - on @ np.linalg.pinv(on[ordered]) @ on[ordered] for on in self._scales]

    def excuse(self, matches: Matches, lockstep: Floats, hidden: Mask | None) -> None:
        """Lower the excess of the windows that a change explains, and name it."""
        fields, members = matches.fields, self._members if hidden is None else self._members[~hidden[self._members]]
        odd = np.flatnonzero((fields["paused"] > 1) & np.isfinite(fields["excess"]))
        if not (len(odd) and len(members)):
            return
        enrolled = self._matcher.signature.examples.lockstep[members].max()
        is_apart = lockstep[odd] <= enrolled + self._matcher.rules.fixed.near * LOCKSTEP_UNIT
        for words, is_lasting, is_brief in self._explained(fields["point"][odd], members, is_apart):
            if len(own := odd[is_lasting | is_brief]):
                fields["cause"][own[fields["excused"][own] > 1]] = f"{words} would explain it"
                fields["excused"][own] = fields["paused"][odd[is_brief]] = 1

    def _explained(self, points: Floats, members: Integers, is_apart: Mask) -> Iterator[tuple[str, Mask, Mask]]:
        """For each change: the points that it explains if it lasts, unless an earlier one did, and those that it
        explains however brief."""
        known, reordered, *made = self._whole if len(members) == len(self._members) else self._changes(members)
        unchanged, never = known.own.distance(points), np.zeros(len(points), bool)
        reach = np.maximum(_NEAR, _LEFT * unchanged) * is_apart
        near = np.where(points[:, 0] > self._level + _WARM_UP, _LOOSER_WARM, 1) * _NEAR_FIXED
        yield _PACE, (is_reordered := reordered.are_near(points, _IN_ANY_ORDER * reach, _IN_ANY_ORDER * near)), never
        if not made:
            return
        slowed, capped, paused = made
        yield _PACE, (is_slowed := slowed.are_near(points, reach, near * ~is_reordered)), never
        # A cap within a unit of a job's usual peaks bites only now and then.
        is_open, is_high = ~(is_reordered | is_slowed), points[:, 0] > self._level - 1
        yield _CAP, (is_capped := capped.are_near(points, reach, near * (is_open | is_high))), is_capped & is_high
        is_shallow = paused.are_near(points, np.maximum(reach, _LEFT_BY_SHALLOW * unchanged), _NEAR_PAUSED * is_open)
        is_low = points[:, 0] < self._matcher.points[members, 0].max() + _WARM_UP
        is_deep = paused.own.are_within(points, _LEFT_BY_DEEP * unchanged * is_low)
        yield _PAUSES, is_shallow, is_deep  # whatever the lockstep, as GPUs that pause together move together

    @cached_property
    def _whole(self) -> list[_Change]:
        return self._changes(self._members)

    def _changes(self, members: Integers) -> list[_Change]:
        """Some examples as they are, in any order, and after each change if their readings were kept."""
        known, (recordings, made) = self._matcher.points[members], self._made
        is_known = np.isin(recordings, self._matcher.signature.examples.recording[members])
        sets = [(known, self._scales), (known, self._unordered), *((each[is_known], self._scales) for each in made)]
        return [_Change(*(_Scaled(own, on) for on in scales)) for own, scales in sets if len(own)]

    @cached_property
    def _made(self) -> tuple[Integers, list[Floats]]:
        """The recordings that the variants are made of, and their coordinates after each change."""
        signature, rng, made = self._matcher.signature, np.random.default_rng(0), []
        numbers = np.unique(signature.examples.recording[self._members]).tolist()
        windows = [(n, window) for n in numbers if (own := self._readings[n]) is not None for window in own]
        if not windows:
            return np.empty(0, int), [np.empty(0)] * 3
        chosen = rng.integers(len(windows), size=max(_VARIANTS // len(signature.patterns), _FEWEST))
        recordings, watts = (np.array(each)[chosen] for each in zip(*windows, strict=True))
        for change in (_slowed, _capped, _paused):
            values = cast(MeterFeatures, METER.compute).of_rows(change(watts, rng), METER.front_end.rate_hz)
            rows = np.nan_to_num(column_values(signature.columns, METER.names, values))
            made.append(self._matcher.scale.coordinates(rows))
        made[-1][:, 0] = np.minimum(made[-1][:, 0], self._level)  # steady work is no warm-up with pauses
        return recordings, made
