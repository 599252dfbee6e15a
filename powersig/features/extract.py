"""From a trace to its windows with their features. Every command comes this way, from a file or a live source."""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.digest import DigestingConditioner
from powersig.dsp.front_end import FrontEnd, MeterRows, ProbeConditioner, SlidingWindows, Window, one_by_one
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.joined import members
from powersig.features.meter import MeterFeatures
from powersig.features.structure import structure_features, without_structure
from powersig.features.survey import rolled
from powersig.trace import Block, Floats, Trace


@dataclass(frozen=True)
class WindowFeatures:
    """The features of one window, empty if there are none. With a `problem`, they are not fit to be judged.

    `raw_rate_hz` is how fast its samples came, or 0 where that is not known. Noise that is `coloured` is no idle GPU's.
    `deferred` computes any features that were put off, and holds the window's samples meanwhile. `changing` is the
    share of a meter's readings that differ from the one before, and `loudness` is as in a `Window`.
    """

    start_s: float
    end_s: float
    features: Mapping[str, float]
    problem: Problem | None = None
    noise_only: bool = False
    raw_rate_hz: float = field(default=0.0, compare=False)
    coloured: bool = False
    deferred: Callable[[], Mapping[str, float]] | None = field(default=None, compare=False, repr=False)
    changing: float = field(default=1.0, compare=False)
    loudness: float = field(default=0.0, compare=False)

    def completed(self) -> "WindowFeatures":
        """The same with all its features."""
        if self.deferred is None:
            return self
        return _checked(replace(self, features={**self.features, **self.deferred()}, deferred=None))


@dataclass(frozen=True)
class WindowTable:
    """Many windows, with an array for each field of `WindowFeatures`, since an object for each would take too long.

    `values` has a row of the `names` for each, which is NaN where there is a problem. Any window that has more to
    it than these is `given` whole.
    """

    names: tuple[str, ...]
    starts_s: Floats
    ends_s: Floats
    raw_rates_hz: Floats
    changing: Floats
    values: Floats
    given: NDArray[Any]

    @classmethod
    def of(cls, windows: Sequence[WindowFeatures], names: tuple[str, ...]) -> "WindowTable":
        fields = np.array([(w.start_s, w.end_s, w.raw_rate_hz, w.changing) for w in windows], float).reshape(-1, 4)
        values = np.array([[math.nan if w.problem else w.features[name] for name in names] for w in windows])
        return cls(names, *fields.T, values.reshape(len(windows), len(names)), np.fromiter(windows, object))  # type: ignore[call-arg]

    @classmethod
    def joined(cls, tables: Sequence["WindowTable"]) -> "WindowTable":
        names, *fields = zip(*(vars(each).values() for each in tables), strict=True)
        return cls(names[0], *map(np.concatenate, fields))

    def __len__(self) -> int:
        return len(self.given)

    def part(self, numbers: NDArray[np.intp]) -> "WindowTable":
        names, *fields = vars(self).values()
        return WindowTable(names, *(each.take(numbers, axis=0) for each in fields))

    def __iter__(self) -> Iterator[WindowFeatures]:
        names, *fields = vars(self).values()
        for start_s, end_s, rate_hz, changing, values, given in zip(*(each.tolist() for each in fields), strict=True):
            if given is None:
                features = dict(zip(names, values, strict=True))
                yield WindowFeatures(start_s, end_s, features, raw_rate_hz=rate_hz, changing=changing)
            else:
                is_moved = (given.start_s, given.end_s) != (start_s, end_s)
                yield replace(given, start_s=start_s, end_s=end_s) if is_moved else given


def healthy_share(windows: Sequence[WindowFeatures]) -> float:
    """The share of a recording's time that healthy windows cover. An end too short for a window does not count."""

    def covered_s(chosen: list[WindowFeatures]) -> float:
        total, reached = 0.0, -math.inf
        for window in sorted(chosen, key=lambda each: each.start_s):
            total += max(window.end_s - max(window.start_s, reached), 0)
            reached = max(reached, window.end_s)
        return total

    whole_s = covered_s([window for window in windows if not (window.problem and window.problem.kind == "too-short")])
    return covered_s([window for window in windows if not window.problem]) / whole_s if whole_s else 1.0


@dataclass(frozen=True)
class Windowing:
    """How a trace is cut, as for `SlidingWindows`, and what is computed of each window.

    With `needed`, only those features are sure to be there, and any of `structure`, which lets windows that overlap
    share work. `front_end` stands in for the set's own. With `defer`, those of `structure` wait until a window is
    `completed`.
    """

    feature_set: FeatureSet
    hop_s: float | None = None
    cover_end: bool = False
    needed: Collection[str] | None = None
    front_end: FrontEnd | None = None
    defer: bool = False


class Extractor:
    """Takes a trace's blocks as they come, and gives each window as soon as it is whole, in constant memory."""

    def __init__(self, trace: Trace, windowing: Windowing) -> None:
        self._names, (first, *others) = windowing.feature_set.names, members(windowing.feature_set)
        if others:
            windowing = replace(windowing, feature_set=first, needed=None, defer=False)
        self._others = [Extractor(trace, replace(windowing, feature_set=part)) for part in others]
        self._waiting = [deque[WindowFeatures]() for _ in (first, *others)]
        shared = None if windowing.needed is None else rolled(windowing.feature_set, windowing.needed)
        whole = shared or windowing.feature_set
        self._trace, self._set = trace, without_structure(whole) if windowing.defer else whole
        self._defers = self._set is not whole
        self._windows = SlidingWindows(
            trace,
            windowing.front_end or self._set.front_end,
            window_s=self._set.window_s,
            hop_s=windowing.hop_s,
            cover_end=windowing.cover_end,
            probe_conditioner=DigestingConditioner if shared else ProbeConditioner,
        )
        self.wants_samples = self._windows.refusal is None  # not if the sensor or its rate rule out every window
        self._repairs, self._count = Counter[str](), 0

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the reader had to say, and in how many windows the front end made each repair."""
        trace = self._trace
        warnings = [*trace.warnings, *(f"{n} of {self._count} windows: {what}" for what, n in self._repairs.items())]
        if self._set.front_end.sensor == trace.sensor == "meter" and trace.unit not in ("W", ""):
            warnings.append(f"the readings are in {trace.unit}, and the meter features need watts; give --scale")
        return tuple(warnings)

    def push(self, block: Block) -> Iterator[WindowFeatures]:
        return chain.from_iterable(self.tables(block))

    def finish(self) -> Iterator[WindowFeatures]:
        return chain.from_iterable(self.tables(None))

    def __iter__(self) -> Iterator[WindowFeatures]:
        """Read the whole trace."""
        for block in self._trace.blocks() if self.wants_samples else ():
            yield from self.push(block)
        yield from self.finish()

    def tables(self, block: Block | None) -> Iterator[WindowTable]:
        """The windows that a block completes, or with None those that are left."""
        if not self._others:
            return self._own_tables(block)
        return (WindowTable.of([window], self._names) for window in self._joined(block))

    def _joined(self, block: Block | None) -> Iterator[WindowFeatures]:
        """Give a window once every part of a joined set has it. Their filters hold samples back for different times."""
        for queue, part in zip(self._waiting, (self, *self._others), strict=True):
            queue.extend(chain.from_iterable(part._own_tables(block)))
        rates_hz = [each._set.front_end.rate_hz for each in (self, *self._others)]
        while (any if block is None else all)(self._waiting):
            latest_s = min(queue[0].start_s for queue in self._waiting if queue) + 2 / min(rates_hz)
            found = [queue.popleft() for queue in self._waiting if queue and queue[0].start_s <= latest_s]
            problem = next((each.problem for each in found if each.problem), None)
            if len(found) < len(rates_hz) or not all(each.features for each in found):
                problem = problem or Problem("too-short", "not every one of the joined sets has this window")
                yield WindowFeatures(found[0].start_s, found[0].end_s, {}, problem)
            else:  # the widest band tells best whether there is only noise
                features = {name: value for each in found for name, value in each.features.items()}
                yield replace(found[rates_hz.index(max(rates_hz))], features=features, problem=problem)

    def _own_tables(self, block: Block | None) -> Iterator[WindowTable]:
        names, compute = self._set.names, self._set.compute
        for part in self._windows.parts(block):
            if isinstance(part, MeterRows) and isinstance(compute, MeterFeatures) and compute.names == names:
                yield self._of_rows(part, compute)
            else:
                yield from (WindowTable.of([self._of_one(window)], names) for window in one_by_one([part]))

    def _of_one(self, window: Window) -> WindowFeatures:
        self._count += 1
        self._repairs.update(window.notes)
        if window.samples is None:
            return WindowFeatures(window.start_s, window.end_s, {}, window.problem)
        features = dict(zip(self._set.names, _values(window, self._set), strict=True))
        about = window.problem, window.noise_only, window.raw_rate_hz, window.coloured
        deferred = cache(partial(structure_features, window)) if self._defers and not window.problem else None
        return _checked(
            WindowFeatures(window.start_s, window.end_s, features, *about, deferred, loudness=window.loudness)
        )

    @np.errstate(all="ignore")
    def _of_rows(self, rows: MeterRows, compute: MeterFeatures) -> WindowTable:
        self._count += len(samples := rows.samples)
        self._repairs.update(note for window in rows.odd.values() for note in window.notes)
        values, changing = compute.of_rows(samples, rows.rate_hz), (samples[:, 1:] != samples[:, :-1]).mean(axis=1)
        given = np.full(len(samples), None)
        table = WindowTable(compute.names, rows.starts_s, rows.ends_s, rows.raw_rates_hz, changing, values, given)
        unsound = np.flatnonzero(~np.isfinite(values.sum(axis=1)))
        for number, window in zip(unsound.tolist(), table.part(unsound), strict=True):
            problem = rows[number].problem
            given[number] = WindowFeatures(window.start_s, window.end_s, {}, problem) if problem else _checked(window)
        return table


def extract(trace: Trace, feature_set: FeatureSet, *, cover_end: bool = False) -> tuple[WindowFeatures, ...]:
    """All windows of a trace, with all features of a set."""
    return tuple(Extractor(trace, Windowing(feature_set, cover_end=cover_end)))


def _values(window: Window, feature_set: FeatureSet) -> list[float]:
    """Compute a set's features in the order of its names. A fault in a researcher's own set is bad input."""
    try:
        computed = {name: float(value) for name, value in feature_set.compute(window).items()}
    except Exception as error:
        if feature_set.compute.__module__.startswith("powersig."):
            raise
        cause = f"failed ({type(error).__name__}: {error})"
        raise InputError(f"feature set {feature_set.name}", cause, "Mend its `compute`") from error
    if missing := [name for name in feature_set.names if name not in computed]:
        cause = f"did not compute {', '.join(missing)}"
        raise InputError(f"feature set {feature_set.name}", cause, "Return a value for each of its `names`")
    return [computed[name] for name in feature_set.names]


def _checked(window: WindowFeatures) -> WindowFeatures:
    if undefined := [name for name, value in window.features.items() if not math.isfinite(value)]:
        problem = Problem("non-finite", f"{', '.join(undefined)} cannot be computed")
        return WindowFeatures(window.start_s, window.end_s, {}, problem)
    return window
