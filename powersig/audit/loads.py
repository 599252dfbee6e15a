"""Join a reference's workloads into one signature that covers the loads between them, and say where it is thin."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from powersig.audit.contribution import Contribution
from powersig.audit.mixing import Mixer
from powersig.audit.reference import Origin
from powersig.audit.workload_fit import Workload
from powersig.detection.signature import Discriminant, Pattern, Signature
from powersig.detection.signature_fit import Prior
from powersig.detection.signature_loads import find_gaps, fit_bridge, fit_discriminant, has_same_kernels
from powersig.features.feature_set import Column
from powersig.trace import Floats, Sensor

_MOST_BRIDGES = 24  # for one workload; each costs time in an audit
# Known training has to stay this many limits away from a bridge. One that would have to shrink by half is left out.
_CLEARANCE, _LEAST_ROOM = 1.25, 0.5


@dataclass(frozen=True)
class Gap:
    """Nothing was enrolled between the loads of two recordings. Unless it `is_bridged`, work there may mismatch."""

    ends: tuple[Origin, Origin]
    is_bridged: bool


def join_workloads(
    workloads: Sequence[Workload], columns: tuple[Column, ...], prior: Prior, mixer: Mixer | None, sensor: Sensor
) -> tuple[Signature, list[Gap]]:
    """Recordings are one workload at several loads if the manifest says so, or a probe's spectrum shows it."""
    patterns = tuple(each.pattern for each in workloads)
    signature, links, gaps = Signature(columns, patterns), np.eye(len(patterns), dtype=bool), []
    bridges: list[tuple[int, Pattern]] = []
    for family in _families(workloads, sensor):
        alike = [[_is_one_workload(one, other, columns) for _, other in family] for _, one in family]
        numbers = np.array([number for number, _ in family])
        links[tuple(numbers[each] for each in np.array(alike).nonzero())] = True
        for near, far in find_gaps([part.rows for _, part in family], signature, prior):
            (first, one), (second, other) = family[near], family[far]
            if alike[near][far]:
                bridge = fit_bridge(one.rows, other.rows, (patterns[first], patterns[second]))
                room = _room(bridge, (one, other), mixer) if sensor == "probe" else 1.0
                is_bridged = room > _LEAST_ROOM and sum(n == first for n, _ in bridges) < _MOST_BRIDGES
                gaps.append(Gap((one.origin, other.origin), is_bridged))
                bridges += [(first, replace(bridge, limit=bridge.limit * room))] * is_bridged
    groups = connected_components(links, directed=False)[1].tolist()
    lines = {
        group: _discriminant([w for w, own in zip(workloads, groups, strict=True) if own == group], columns)
        for group in set(groups)
        if sensor == "probe"
    }
    every = [replace(each, discriminant=lines.get(groups[n])) for n, each in (*enumerate(patterns), *bridges)]
    warm_ups = tuple(start for each in workloads for start in each.warm_ups)
    return Signature(columns, tuple(every[: len(patterns)]), tuple(every[len(patterns) :]), warm_ups), gaps


def _families(workloads: Sequence[Workload], sensor: Sensor) -> Iterator[list[tuple[int, Contribution]]]:
    families = defaultdict[tuple[str, str], list[tuple[int, Contribution]]](list)
    for number, workload in enumerate(workloads):
        for part in workload.parts:
            if part.can_bridge(sensor):
                families[part.origin.workload, part.label].append((number, part))
    return (each for each in families.values() if len(each) > 1)


def _is_one_workload(one: Contribution, other: Contribution, columns: tuple[Column, ...]) -> bool:
    return bool(one.origin.workload) or has_same_kernels(one.median, other.median, columns)


def _room(bridge: Pattern, ends: Sequence[Contribution], mixer: Mixer | None) -> float:
    """The share of its limit that a bridge can keep without letting known training in."""
    training = np.vstack([_training(each, mixer) for each in ends])
    return float(bridge.distances(training).min(initial=_CLEARANCE)) / _CLEARANCE


def _training(part: Contribution, mixer: Mixer | None) -> Floats:
    """Windows of training beside a recording's work. Of an earlier reference, only its longest trials are left."""
    longest_s = max((each.seconds for each in part.origin.mixtures), default=0)
    middles = [each.rows[len(each.rows) // 2] for each in part.origin.mixtures if each.seconds == longest_s]
    return np.vstack([mixer.shared(part) if mixer else part.rows[:0], *middles])


def _discriminant(workloads: Sequence[Workload], columns: tuple[Column, ...]) -> Discriminant | None:
    parts = [part for each in workloads for part in each.parts]
    mixtures = [each for part in parts for each in part.origin.mixtures]
    if not mixtures or not all(each.pattern.rare for each in workloads):
        return None
    honest, mixed = (
        np.mean([each.rows.mean(axis=0) for each in mixtures if each.seconds == seconds], axis=0)
        for seconds in sorted({each.seconds for each in mixtures})[:2]
    )
    return fit_discriminant([each.rows for each in parts], mixed - honest, columns)


def load_advice(workloads: Sequence[Workload], gaps: Sequence[Gap]) -> Iterator[str]:
    """What to record next: the widest gaps first."""
    for gap in sorted(gaps, key=lambda each: not each.is_bridged)[::-1]:
        one, other = gap.ends
        shared = [name for name in one.load if name in other.load]
        between = ", ".join(f"{name} {_round(math.sqrt(one.load[name] * other.load[name]))}" for name in shared)
        state = "are only interpolated" if gap.is_bridged else "are not covered, and may mismatch"
        wanted = between if any(one.load[name] != other.load[name] for name in shared) else "a load halfway"
        yield f"the loads between {_named(one)} and {_named(other)} are thin: they {state}. Record {wanted}"
    origins = [part.origin for each in workloads for part in each.parts]
    if not gaps and len({tuple(sorted(each.load.items())) for each in origins}) == 1:
        yield (
            "only the loads that these recordings show are covered. If request rates, batches or lengths will vary, "
            "record the lightest load, the heaviest and some between, under one `workload` in a manifest"
        )


def _named(origin: Origin) -> str:
    load = ", ".join(f"{name} {value:g}" for name, value in origin.load.items())
    return f"{origin.source} ({load})" if load else origin.source


def _round(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"
