"""The signature of enrolled work, and how far a window lies from it. docs/decision.md gives the equations."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from powersig.audit.decision.neighbours import AVERAGED, NEAREST, Cloud, Neighbours, in_cache, neighbours
from powersig.audit.decision.rules import Rules
from powersig.audit.decision.scale import LOCKSTEP_UNIT, HonestChange, Mask, MeterScale, Scale, scale_of
from powersig.detection.scorers import Integers, squared_distances
from powersig.dsp.numerics import percentiles
from powersig.features.feature_set import Column, features_of
from powersig.trace import Floats

UNKNOWN_LOCKSTEP = -1.0
_MOST_FOR_CHANGES = 600
_JUST_BEYOND = 1.01
_GROSS = 1.5  # times the highest enrolled power. In the real logs a cold GPU draws 1.35 times its steady power
_WARM_UP = 1.08  # times a job's settled level
_LOOSEST, _LOOSEST_WARM = 1.3, 4.0  # how much looser a job's own scale may be where its runs differ most

LOOKALIKE = "known training passes for this work"
UNENROLLED_IDLE = "the power is as low and steady as an idle GPU's, and no idling at this level was enrolled"
LOCKSTEP = "it moves in lockstep with other GPUs, and the enrolled work did not"
_KNOTS = 128  # of each workload, at which the densities are worked out
_LEAST_SHARE = 0.01  # of a column's deviation over all workloads: the narrowest bandwidth


@dataclass(frozen=True)
class Examples:
    """The enrolled windows, in rows of the columns. The other fields give, for each, its lockstep with other GPUs, its
    start, and the numbers of its recording and of its workload."""

    rows: Floats
    lockstep: Floats
    starts_s: Floats
    recording: Integers
    workload: Integers

    def part(self, chosen: Mask) -> "Examples":
        return Examples(*(each[chosen] for each in vars(self).values()))


@dataclass(frozen=True)
class Pattern:
    """Examples that are alike, by their numbers.

    A job may have its own scale: a `whitening` matrix, and each example's `typical` distance on it when held out. That
    accuses only if the job `is_repeated`. The rows of `directions` point toward known training, in honest deviations.
    """

    members: Integers
    is_repeated: bool = False
    whitening: Floats | None = None
    typical: Floats | None = None
    directions: Floats | None = None


@dataclass(frozen=True)
class Signature:
    """An idle GPU's examples are in no pattern. `lookalikes` are rows that known training could not be told from.
    `units` are there only where the columns have no fixed scale. `loads` counts the distinct jobs enrolled."""

    columns: tuple[Column, ...]
    examples: Examples
    patterns: tuple[Pattern, ...]
    lookalikes: Floats | None = None
    units: Floats | None = None
    loads: int = 1

    @property
    def features(self) -> tuple[str, ...]:
        return features_of(self.columns)


class Match(NamedTuple):
    """What a signature makes of one window.

    `distance` is in near limits and `excess` in far ones. `excused` is the least excess that an honest change leaves,
    and `paused` the least that one leaves which need not last. The window `is_strong` if its excess, unless excused,
    counts in the slow sum, and `is_plain` if that shows without a job's own scale.
    `cause` says what keeps it from being cleared, where that is known. `workload` is the
    number of the likeliest, and `rival` the label of any other that it matches. `point` is its `row` on the scale.
    """

    distance: float
    excess: float
    excused: float
    paused: float
    is_strong: bool
    is_plain: bool
    cause: str
    workload: int
    rival: str
    is_idle: bool
    row: Floats
    point: Floats


class Matches:
    """The `Match` of each of many rows, kept as an array for each of its `fields`."""

    def __init__(self, *fields: NDArray[Any]) -> None:
        self.fields = dict(zip(Match._fields, fields, strict=True))

    def part(self, numbers: Integers) -> "Matches":
        return Matches(*(each.take(numbers, axis=0) for each in self.fields.values()))

    def __iter__(self) -> Iterator[Match]:
        """Their arrays are copies, as a view would keep all the rows in memory."""
        columns = (each.tolist() if each.ndim == 1 else map(np.ndarray.copy, each) for each in self.fields.values())
        return map(Match._make, zip(*columns, strict=True))


class Distances(NamedTuple):
    """For each row, in multiples of a limit: from the `near` one, from the `far` one, from the far ones that count
    in the `slow` sum, and from the `plain` ones, without a job's own scale. `example` is the nearest's number."""

    near: Floats
    far: Floats
    slow: Floats
    plain: Floats
    example: Floats


class NaiveBayes:
    """Says which of several enrolled `workloads` a window is, where it matches more than one.

    The near limit is wide enough for other days and other GPUs, and so for workloads that differ by a hundredth in
    power. So this is naive Bayes, with a kernel estimate of each column's density (John and Langley, UAI 1995). The
    bandwidth follows Silverman's rule with a robust scale. The kernel is Cauchy's, so that no single column decides.
    """

    def __init__(self, rows: Floats, workloads: Integers) -> None:
        self._rows, self._workloads = rows, workloads

    def likeliest(self, rows: Floats, candidates: Mask, nearest: Integers) -> Integers:
        """`candidates` are by workload and row. A row that has one or none keeps its `nearest`."""
        candidates = candidates & (is_open := candidates.sum(axis=0) > 1)
        scores = np.full(candidates.shape, -np.inf)
        for number in np.flatnonzero(candidates.any(axis=1)).tolist():
            columns = zip(rows[candidates[number]].T, *self._tables[number], strict=True)
            scores[number, candidates[number]] = sum(np.interp(*each) for each in columns)
        return np.where(is_open, scores.argmax(axis=0), nearest)

    @cached_property
    def _tables(self) -> dict[int, tuple[Floats, Floats]]:
        least = _LEAST_SHARE * self._rows.std(axis=0) + 1e-9
        return {n: _log_densities(self._rows[self._workloads == n], least) for n in set(self._workloads.tolist())}


def _log_densities(examples: Floats, least: Floats) -> tuple[Floats, Floats]:
    """For each column: knots, which reach far into both tails, and the logarithm of the density at each."""
    centres = np.quantile(examples, (np.arange(_KNOTS) + 0.5) / _KNOTS, axis=0).T
    low, high = np.quantile(examples, [0.25, 0.75], axis=0)
    width = np.maximum(0.9 * (high - low) / 1.34 * len(examples) ** -0.2, least)[:, np.newaxis]
    tails = width * np.geomspace(0.5, 1000, 16)
    knots = np.hstack([centres[:, :1] - tails[:, ::-1], centres, centres[:, -1:] + tails])
    knots = np.sort(np.hstack([knots, (knots[:, 1:] + knots[:, :-1]) / 2]))
    apart = (knots[:, :, np.newaxis] - centres[:, np.newaxis]) / width[:, :, np.newaxis]
    return knots, np.log((1 / (1 + apart**2)).mean(axis=2) / width)


@dataclass(frozen=True)
class Matcher:
    """Holds windows against a signature. `labels` are those of its workloads."""

    signature: Signature
    rules: Rules
    labels: tuple[str, ...] = field(default=())

    @cached_property
    def scale(self) -> Scale:
        found = scale_of(self.signature.columns, self.signature.examples.rows, self.signature.units)
        assert found is not None
        return found

    @cached_property
    def points(self) -> Floats:
        """The coordinates of the examples."""
        return self.scale.coordinates(self.signature.examples.rows)

    def match(self, rows: Floats, lockstep: Floats | None = None, hidden: Mask | None = None) -> Matches:
        """What the signature makes of rows of its columns, without any examples that are `hidden`.

        No honest change is tried yet. That costs far more, and is left to `excuse`.
        """
        scale, points, count = self.scale, self.scale.coordinates(rows), len(rows)
        lockstep = np.zeros(count) if lockstep is None else lockstep
        near, far, slow, plain, example = self._by_pattern(points, lockstep, hidden)
        best = near.argmin(axis=0), np.arange(count)
        distance, excess, causes = near[best], far.min(axis=0), np.full(count, "", object)
        workload, rivals = self.signature.examples.workload[example[best].astype(int)], np.full(count, "", object)
        if hidden is None:  # else naive Bayes would still know those examples, and a trial needs no names
            workload, rivals = self._workloads(rows, near <= 1, workload)
        is_low = is_idle = np.zeros(count, bool)
        if isinstance(scale, MeterScale):  # steady and low is no work, whatever it lies near
            is_idle = (is_low := scale.are_idle(rows)).copy()
            is_idle[is_low] = scale.are_enrolled_idle(rows[is_low])
            distance = np.maximum(distance, _JUST_BEYOND * is_low)
        distance[is_idle] = excess[is_idle] = 0.5
        if self.signature.lookalikes is not None:
            (squares,) = neighbours(points, scale.coordinates(self.signature.lookalikes), 1).squares
            causes[(distance <= 1) & ~is_idle & (squares <= self.rules.fixed.near**2)] = LOOKALIKE
        if isinstance(scale, MeterScale):
            causes[is_low & ~is_idle] = UNENROLLED_IDLE
            excess[scale.are_above(rows, "p50", _GROSS * scale.highest_w)] = np.inf
        excused = np.array([excess, excess])
        is_strong, is_plain = (each.min(axis=0) >= self.rules.strong for each in (slow, plain))
        return Matches(distance, excess, *excused, is_strong, is_plain, causes, workload, rivals, is_idle, rows, points)

    def excuse(self, matches: Matches, lockstep: Floats, hidden: Mask | None = None) -> None:
        """Lower the excess of the windows that an honest change explains, and name what keeps them from matching."""
        fields = matches.fields
        odd = np.flatnonzero(fields["distance"] > 1)
        for own in (odd[part] for part in in_cache(len(odd), len(self._working) // 2 + 1)):
            least, causes = self._explained(fields["row"][own], fields["point"][own], lockstep[own], hidden)
            excess, known = fields["excess"][own], fields["cause"][own]
            fields["excused"][own], fields["paused"][own] = np.where(excess < np.inf, np.minimum(excess, least), excess)
            fields["cause"][own] = np.where(known == "", causes, known)

    def _by_pattern(self, points: Floats, lockstep: Floats, hidden: Mask | None) -> Distances:
        """By pattern and point. They are left infinite where a pattern neither matches nor can be the nearest.

        No example is nearer than the box round its pattern. That spares most of the work with a broad reference.
        """
        patterns, limits = self.signature.patterns, self.rules.fixed
        least = np.array([fixed.from_box(points) for fixed, _ in self._clouds])
        if hidden is not None:
            least[[hidden[each.members].all() for each in patterns]] = np.inf
        found = np.full((len(Distances._fields), *least.shape), np.inf)
        reached, reach = np.full(len(points), -1.0), np.maximum(least.min(axis=0), limits.near)
        for _ in range(2):
            is_due = (reached < least) & (least <= reach)
            for number in np.flatnonzero(is_due.any(axis=1)).tolist():
                own = np.flatnonzero(is_due[number])
                found[:, number, own] = self._distances(number, points[own], lockstep[own], hidden)
            reached, reach = reach, np.maximum(found[0].min(axis=0) * limits.near, found[1].min(axis=0) * limits.far)
        return Distances(*found)

    def _distances(self, number: int, points: Floats, lockstep: Floats, hidden: Mask | None) -> Distances:
        pattern, (cloud, own_cloud) = self.signature.patterns[number], self._clouds[number]
        rules, known, examples = self.rules, cloud.examples, self.signature.examples
        unseen = None if hidden is None else np.where(hidden[pattern.members], np.inf, 0)
        theirs, toward = examples.lockstep[pattern.members].clip(0), np.zeros(len(points))
        own: Floats = np.zeros(len(points))
        # A cold GPU draws more, and less evenly. That does not last, but it comes again with every start.
        is_warm = points[:, 0] > percentiles(known[:, 0], (25,))[0] + self._warm_up
        fixed, first = np.full(len(points), np.inf), np.zeros(len(points), np.intp)
        if own_cloud:
            own, nearest = _on_own_scale(pattern, points, own_cloud, is_warm, unseen)
            if hidden is None and pattern.directions is None and not np.ptp(examples.workload[pattern.members]):
                # Any examples bound the distance on the fixed scale. Where the job's own decides, that is enough.
                first, apart = nearest.numbers[0], known.take(few := nearest.numbers[:NEAREST], axis=0)
                apart -= points
                more = np.maximum(lockstep - theirs[few], 0) / LOCKSTEP_UNIT
                fixed = np.sqrt(np.einsum("rpk,rpk->rp", apart, apart) + more**2).mean(axis=0)
        rest = np.flatnonzero(fixed > np.minimum(own / rules.own.near * rules.fixed.near, rules.fixed.far))
        count = NEAREST if pattern.directions is None else AVERAGED
        found = _on_fixed_scale((points[rest], lockstep[rest]), (cloud, theirs), count, unseen)
        fixed[rest], first[rest] = found.distance(), found.numbers[0]
        if pattern.directions is not None:
            toward[rest] = (pattern.directions @ (points[rest] - found.of(known).mean(axis=0)).T).max(axis=0)
        # Farther off, the finer scales add nothing.
        own, toward = np.where(fixed < rules.strong * rules.fixed.far, [own, toward], 0)
        near = np.max([fixed / rules.fixed.near, own / rules.own.near, toward / rules.toward.near], axis=0)
        plain = np.maximum(fixed / rules.fixed.far, toward / rules.toward.far)
        far = np.maximum(plain, own * pattern.is_repeated / rules.own.far)
        return Distances(near, far, np.where(is_warm, plain, far), plain, pattern.members[first] * 1.0)

    def _explained(
        self, rows: Floats, points: Floats, lockstep: Floats, hidden: Mask | None
    ) -> tuple[Floats, NDArray[np.object_]]:
        """The `excused` and the `paused` excess of each row, and what keeps it from matching."""
        chosen = self._working if hidden is None else self._working[~hidden[self._working]]
        least, causes = np.full((2, len(rows)), np.inf), np.full(len(rows), "", object)
        if not len(chosen):
            return least, causes
        known, theirs, limits = self._settled[chosen], self.signature.examples.lockstep[chosen], self.rules.fixed
        alone = neighbours(points, self.points[chosen], 1).distance()
        for change, bounds in self._changes:
            is_open = change.applies(rows) & (change.excuses or not change.lasts or alone > limits.near)
            if change.lowers and isinstance(self.scale, MeterScale):
                is_open &= points[:, 0] <= known[:, 0].max() + self.scale.lowering(change.lowers)
            if not len(own := np.flatnonzero(is_open)):
                continue
            squares = self._after(change, bounds, points[own], known)
            if change.lasts and lockstep[own].any():  # else GPUs that start and stop together move together
                squares += _more_lockstep(lockstep[own], np.where(theirs == UNKNOWN_LOCKSTEP, np.inf, theirs))
            left = np.sqrt(squares.min(axis=1))
            is_cause = (left <= limits.near) & (causes[own] == "") & (change.excuses or alone[own] > limits.near)
            causes[own[is_cause]] = f"{change.words} would explain it"
            for row in (0, 1)[: change.excuses + (not change.lasts)]:
                # A change can explain much, so it has to explain it well.
                least[row, own] = np.minimum(least[row, own], left / limits.near)
        together = np.flatnonzero((lockstep > limits.near * LOCKSTEP_UNIT) & (alone <= limits.far))
        causes[together[_more_lockstep(lockstep[together], theirs.clip(0)).mean(axis=1) > limits.near**2]] = LOCKSTEP
        return least, causes

    def _after(self, change: HonestChange, bounds: Floats, points: Floats, known: Floats) -> Floats:
        """The squared distances that are left once a change has had its allowances. Single precision is faster."""
        low, high = bounds
        ours, theirs = (np.ascontiguousarray((each - known[0]).T, np.float32) for each in (points, known))
        squares = squared_distances(points[:, low == high], known[:, low == high]).astype(np.float32)
        for n in np.flatnonzero((low < high) & (np.isfinite(low) | np.isfinite(high))):
            moved = ours[n, :, np.newaxis] - theirs[n]
            moved -= moved.clip(float(low[n]), float(high[n]))
            squares += np.square(moved, out=moved)
        if change.lowers and isinstance(scale := self.scale, MeterScale):
            for one, other in ((ours[0], theirs[0]), (scale.mean_level(ours.T), scale.mean_level(theirs.T))):
                np.putmask(squares, one[:, np.newaxis] > other + scale.lowering(change.lowers), np.inf)
        return squares

    def _workloads(self, rows: Floats, matches: Mask, nearest: Integers) -> tuple[Integers, NDArray[np.object_]]:
        """The likeliest workload among the patterns that each row matches, and any other label among them."""
        candidates = (self._holds.T @ matches) > 0
        found = self._naive_bayes.likeliest(rows, candidates, nearest) if len(candidates) > 1 else nearest
        labels, rivals = np.array(self.labels or [""] * len(candidates), object), np.full(len(rows), "", object)
        for label in dict.fromkeys(self.labels):
            rivals[candidates[labels == label].any(axis=0) & (labels[found] != label)] = label
        return found, rivals

    @cached_property
    def _clouds(self) -> list[tuple[Cloud, Cloud | None]]:
        """Each pattern's examples on the fixed scale, and on any of its own."""
        owns = ((self.points[each.members], each.whitening) for each in self.signature.patterns)
        return [(Cloud(known), None if on is None else Cloud(known @ on)) for known, on in owns]

    @cached_property
    def _changes(self) -> list[tuple[HonestChange, Floats]]:
        return [(each, self.scale.bounds(each)) for each in self.scale.changes]

    @cached_property
    def _holds(self) -> Floats:
        """By pattern and workload, how many examples they share."""
        numbers = self.signature.examples.workload
        count = max(len(self.labels), numbers.max() + 1)
        return np.array(
            [np.bincount(numbers[each.members], minlength=count) for each in self.signature.patterns], float
        )

    @cached_property
    def _naive_bayes(self) -> NaiveBayes:
        working = np.concatenate([each.members for each in self.signature.patterns])
        return NaiveBayes(self.signature.examples.rows[working], self.signature.examples.workload[working])

    @cached_property
    def _working(self) -> Integers:
        members = np.sort(np.concatenate([each.members for each in self.signature.patterns]))
        return members[:: -(-len(members) // _MOST_FOR_CHANGES)]

    @cached_property
    def _settled(self) -> Floats:
        """The examples at no more than their recording's usual level, as steady work is no warm-up slowed down."""
        points, recordings = self.points.copy(), self.signature.examples.recording
        for pattern in self.signature.patterns if isinstance(self.scale, MeterScale) else ():
            for number in np.unique(recordings[pattern.members]) if pattern.whitening is not None else ():
                own = recordings == number
                points[own, 0] = np.minimum(points[own, 0], np.median(points[own, 0]))
        return points

    @cached_property
    def _warm_up(self) -> float:
        """How many units above its settled level a job is still warming up."""
        return self.scale.lowering(1 - _WARM_UP) if isinstance(self.scale, MeterScale) else np.inf


def _on_own_scale(
    pattern: Pattern, points: Floats, known: Cloud, is_warm: Mask, unseen: Floats | None
) -> tuple[Floats, Neighbours]:
    """How far points lie from the mean of their neighbours among a job's `known` examples, and those neighbours."""
    assert pattern.whitening is not None and pattern.typical is not None
    ours, theirs = points @ pattern.whitening, known.examples
    nearest = known.nearest(ours, AVERAGED, None if unseen is None else lambda _: unseen)
    (usual,) = percentiles(nearest.of(pattern.typical).T.copy(), (50,))
    return nearest.from_mean(ours, theirs) / usual.clip(1, np.where(is_warm, _LOOSEST_WARM, _LOOSEST)), nearest


def _on_fixed_scale(
    windows: tuple[Floats, Floats], examples: tuple[Cloud, Floats], count: int, unseen: Floats | None
) -> Neighbours:
    """The windows and the examples each come as their points and their lockstep."""
    (points, lockstep), (known, theirs) = windows, examples
    if theirs.min() < theirs.max() and lockstep.any():
        hide = 0 if unseen is None else unseen
        return known.nearest(points, count, lambda part: _more_lockstep(lockstep[part], theirs) + hide)
    # A coordinate that all examples share changes no order, and can be added afterwards.
    found = known.nearest(points, count, None if unseen is None else lambda _: unseen)
    found.squares[:] += _more_lockstep(lockstep, theirs[:1]).T
    return found


def _more_lockstep(lockstep: Floats, enrolled: Floats) -> Floats:
    """Squared distances by lockstep. Less than was enrolled is no difference, as a GPU can be examined alone."""
    return np.asarray((np.maximum(lockstep[:, np.newaxis] - enrolled, 0) / LOCKSTEP_UNIT) ** 2)
