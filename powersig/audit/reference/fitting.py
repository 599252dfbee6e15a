"""Fit a signature to enrolled windows. Nothing that is fitted here can do more than narrow the fixed scale.

The patterns follow from the windows and their labels alone. So a manifest's names and days change how time is booked,
and never what is cleared.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from powersig.audit.decision.neighbours import NEAREST, neighbours
from powersig.audit.decision.rules import Rules
from powersig.audit.decision.scale import Mask, MeterScale, Scale
from powersig.audit.decision.signature import Examples, Pattern
from powersig.detection.scorers import Integers, squared_distances
from powersig.trace import Floats

# In their own deviations: how near the runs of one job lie, an odd run that shares their scale, and any odd run.
_SAME_JOB, _SAME_SCALE, _ODD_RUN = 1.5, 2.2, 3.5
_LEAST_DEVIATION, _LEAST_LEVEL_DEVIATION = 0.1, 0.4  # in units; the level may be another GPU's
# A site that repeats a few jobs runs those again. One that has shown many loads will show others.
_REPEATED_SHARE, _MOST_JOBS = 0.75, 16
# In units of the fixed scale, what honest windows differ by at the least: on a job's own scale, and toward training.
_OWN_FLOOR, _TOWARD_FLOOR = 0.05, 0.2
_GAIN = 1.5  # units of level, which is 7%
_SHRINKAGE, _TRIMMED = 0.1, 0.9
_HONEST_MARGIN = 1.25  # of the near limit toward training, over the highest honest score
_LEAST_RUNS, _MOSTLY = 3, 0.6
_MAD_TO_DEVIATION = 1.4826  # of a normal distribution
_HONEST_DISTANCE = 1.5  # on a scale that is measured, about as on the fixed ones


@dataclass(frozen=True)
class Sample:
    """The `examples` on a `scale`. For each recording: the number of its run, and its label."""

    examples: Examples
    scale: Scale
    runs: Integers
    labels: Sequence[str]
    window_s: float

    def hidden_among(self, members: Integers) -> Callable[[slice], Floats]:
        """For a part of some examples, an infinite distance to those that must not vouch for each: those of its run
        or, if there is no other, of its time."""
        runs, starts_s = self.runs[self.examples.recording[members]], self.examples.starts_s[members]
        places, reach = (runs, 0.5) if np.ptp(runs) else (starts_s, self.window_s)

        def more(part: slice) -> Floats:
            hidden = np.abs(places[part, np.newaxis] - places) < reach
            return np.where(hidden & ~hidden.all(axis=1, keepdims=True), np.inf, 0)

        return more


def measured_units(rows: Floats, recordings: Integers) -> Floats:
    """Units for columns that have no fixed ones. They go by the spread within recordings, which mixing cannot widen."""
    parts = [own for number in np.unique(recordings) if len(own := rows[recordings == number]) > 1] or [rows]
    deviations = np.median([each.std(axis=0) for each in parts], axis=0)
    least = 1e-4 * np.abs(rows).mean(axis=0) + 1e-9
    return np.asarray(np.maximum(deviations, least) * np.sqrt(rows.shape[1]) / _HONEST_DISTANCE)


def fit_patterns(sample: Sample, rules: Rules) -> tuple[tuple[Pattern, ...], int]:
    """Sort the examples of work into patterns, with a slow meter's on scales of their own. Also count the jobs."""
    examples, scale = sample.examples, sample.scale
    points = scale.coordinates(examples.rows)
    is_work = ~scale.are_idle(examples.rows) if isinstance(scale, MeterScale) else np.ones(len(points), bool)
    recordings = np.unique(examples.recording[is_work])
    parts = [points[is_work & (examples.recording == number)] for number in recordings]
    medians, labels = np.array([np.median(each, axis=0) for each in parts]), np.array(sample.labels)[recordings]
    is_alike = labels[:, np.newaxis] == labels
    groups, own_groups = _jobs(parts, medians, is_alike, isinstance(scale, MeterScale))
    is_repeated = np.array([len(set(sample.runs[recordings[groups == each]])) >= rules.repeats for each in groups])
    jobs = int(groups.max()) + 1
    is_repeated &= jobs <= _MOST_JOBS and is_repeated.mean() >= _REPEATED_SHARE
    has_scales = math.isfinite(rules.repeats)
    if has_scales:
        groups = own_groups
    else:
        links = is_alike & (squared_distances(medians, medians) < np.mean(rules.fixed) ** 2)
        groups = connected_components(links, directed=False)[1]
    patterns = []
    for group in dict.fromkeys(groups.tolist()):
        members = np.flatnonzero(is_work & np.isin(examples.recording, recordings[groups == group]))
        pattern = Pattern(members, is_repeated=bool(is_repeated[groups == group][0]))
        patterns.append(_with_own_scale(pattern, points, sample) if has_scales else pattern)
    return tuple(patterns), jobs


def _jobs(parts: Sequence[Floats], medians: Floats, is_alike: Mask, has_level: bool) -> tuple[Integers, Integers]:
    """Number the recordings by job. Each job gathers round the recording that has the most others near it.

    An odd run counts as one of the job that it is near. The second numbers keep one that is very odd apart, lest it
    widen that job's scale.
    """
    spreads = [np.median(np.abs(each - median), axis=0) for each, median in zip(parts, medians, strict=True)]
    deviations = np.hypot(_MAD_TO_DEVIATION * np.array(spreads), _LEAST_DEVIATION)
    deviations[:, 0] = np.hypot(deviations[:, 0], _LEAST_LEVEL_DEVIATION * has_level)
    # The steadier of two recordings sets the scale, or a restless one would be near everything.
    apart = [
        (((medians - median) / np.minimum(deviations, own)) ** 2).mean(axis=1)
        for median, own in zip(medians, deviations, strict=True)
    ]
    squares, groups = np.where(is_alike, apart, np.inf), np.full(len(parts), -1)
    own_groups = groups.copy()
    while (free := groups < 0).any():
        links = (squares < _SAME_JOB**2) & free
        leader = int(np.where(free, links.sum(axis=1), 0).argmax())
        nearest = int(np.where(free, np.inf, squares[leader]).argmin())
        is_odd = links[leader].sum() < _LEAST_RUNS and not free[nearest] and squares[leader, nearest] < _ODD_RUN**2
        groups[links[leader]] = groups[nearest] if is_odd else groups.max() + 1
        own_groups[links[leader]] = (
            own_groups[nearest] if is_odd and squares[leader, nearest] < _SAME_SCALE**2 else leader
        )
    return groups, own_groups


def _held_out(points: Floats, hidden: Callable[[slice], Floats], on_scale: Floats | None = None) -> Floats:
    """Each point less the mean of the nearest that are not hidden from it, perhaps by their places on another scale."""
    places = points if on_scale is None else on_scale
    return np.asarray(points - neighbours(places, places, more=hidden).of(points).mean(axis=0))


def _covariance(differences: Floats, floor: float) -> Floats:
    lengths = np.linalg.norm(differences, axis=1)
    usual = differences[lengths <= np.quantile(lengths, _TRIMMED)]
    own = usual.T @ usual / len(usual)
    return np.asarray((1 - _SHRINKAGE) * own + np.diag(_SHRINKAGE * np.diag(own) + floor**2))


def _with_own_scale(pattern: Pattern, points: Floats, sample: Sample) -> Pattern:
    """Whiten by how each run differs from the others, and by how another GPU's gain may."""
    members = pattern.members
    hidden, own, whitening = sample.hidden_among(members), points[members], np.eye(points.shape[1])
    for _ in range(2):  # the neighbours depend on the scale, and the scale on them
        covariance = _covariance(_held_out(own, hidden, own @ whitening), _OWN_FLOOR + sample.scale.noise(own))
        covariance[0, 0] += _GAIN**2 * isinstance(sample.scale, MeterScale)
        variances, axes = np.linalg.eigh(covariance)
        whitening = axes / np.sqrt(variances)
    lengths = np.linalg.norm(_held_out(own @ whitening, hidden), axis=1)
    median = max(float(np.median(lengths)), 1.0)
    return replace(pattern, whitening=(whitening / median).round(5), typical=(lengths / median).round(2))


def with_directions(pattern: Pattern, sample: Sample, mixed: Sequence[Floats], rules: Rules) -> Pattern:
    """Add Fisher's discriminant for each set of rows in which known training was `mixed` into a pattern's work."""
    if not mixed:
        return pattern
    known = sample.scale.coordinates(sample.examples.rows[pattern.members])
    honest = _held_out(known, sample.hidden_among(pattern.members))
    covariance, directions = _covariance(honest, _TOWARD_FLOOR), []
    for points in map(sample.scale.coordinates, mixed):
        shift = points.mean(axis=0) - neighbours(points, known).of(known).mean(axis=(0, 1))
        weights = np.linalg.solve(covariance, shift)
        weights[0] *= not isinstance(sample.scale, MeterScale)  # nor can a gain point toward training
        weights /= np.sqrt(weights @ covariance @ weights) + 1e-12
        highest = _HONEST_MARGIN * np.quantile(honest @ weights, 0.999) / rules.toward.near
        directions.append(weights / max(highest, 1))
    return replace(pattern, directions=np.round(directions, 5))


def outliers(sample: Sample, patterns: Sequence[Pattern], rules: Rules) -> Mask:
    """Mark what is far from all other runs, in a recording that is mostly near them.

    Whatever is enrolled passes every later audit, so a little training that was slipped into one run must not be.
    """
    found, recordings = np.zeros(len(sample.examples.rows), bool), sample.examples.recording
    points, runs = sample.scale.coordinates(sample.examples.rows), sample.runs[recordings]
    for members in (each.members for each in patterns):
        if len(set(runs[members])) >= _LEAST_RUNS:
            for number in np.unique(recordings[members]):
                own = members[recordings[members] == number]
                apart = neighbours(points[own], points[runs != sample.runs[number]], NEAREST).distance()
                found[own] = (apart > rules.fixed.far) & (np.mean(apart <= rules.fixed.near) >= _MOSTLY)
    return found
