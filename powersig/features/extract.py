"""From a trace to its windows with their features. Every command comes this way, from a file or a live source."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import compress, islice

import numpy as np

from powersig.dsp.digest import DigestingConditioner
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.health import Problem
from powersig.dsp.windows import Cutter
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.meter import MeterFeatures
from powersig.features.structure import structure_features, without_structure
from powersig.features.survey import rolled
from powersig.trace import Block, Trace

_BATCH_SAMPLES = 1 << 16  # of a meter's windows; more would leave the cache


@dataclass(frozen=True)
class WindowFeatures:
    """The features of one window, empty if there are none. With a `problem`, they are not fit to be judged.

    `raw_rate_hz` is how fast its samples came, or 0 where that is not known. Noise that is `coloured` is no idle GPU's.
    `deferred` computes any features that were put off, and holds the window's samples meanwhile.
    """

    start_s: float
    end_s: float
    features: Mapping[str, float]
    problem: Problem | None = None
    noise_only: bool = False
    raw_rate_hz: float = field(default=0.0, compare=False)
    coloured: bool = False
    deferred: Callable[[], Mapping[str, float]] | None = field(default=None, compare=False, repr=False)

    def completed(self) -> "WindowFeatures":
        """The same with all its features."""
        if self.deferred is None:
            return self
        return _checked(replace(self, features={**self.features, **self.deferred()}, deferred=None))


@dataclass(frozen=True)
class TraceFeatures:
    """Windows that account for a whole trace, and what its reader and the front end had to say."""

    windows: tuple[WindowFeatures, ...]
    warnings: tuple[str, ...]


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
    """How a trace is cut, as for a `Cutter`, and what is computed of each window.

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
        shared = None if windowing.needed is None else rolled(windowing.feature_set, windowing.needed)
        whole = shared or windowing.feature_set
        self._trace, self._set = trace, without_structure(whole) if windowing.defer else whole
        self._defers = self._set is not whole
        self._cutter = Cutter(
            trace,
            windowing.front_end or self._set.front_end,
            window_s=self._set.window_s,
            hop_s=windowing.hop_s,
            cover_end=windowing.cover_end,
            condition=DigestingConditioner if shared else None,
        )
        self._repairs: Counter[str] = Counter()
        self.windows = 0

    @property
    def wants_samples(self) -> bool:
        """False if the sensor or its rate rule out every window."""
        return self._cutter.refusal is None

    @property
    def warnings(self) -> tuple[str, ...]:
        """What the reader had to say, and in how many windows the front end made each repair."""
        trace = self._trace
        warnings = [*trace.warnings, *(f"{n} of {self.windows} windows: {what}" for what, n in self._repairs.items())]
        if self._set.front_end.sensor == trace.sensor == "meter" and trace.unit not in ("W", ""):
            warnings.append(f"the readings are in {trace.unit}, and the meter features take them for watts")
        return tuple(warnings)

    def push(self, block: Block) -> Iterator[WindowFeatures]:
        return self._computed(self._cutter.push(block))

    def finish(self) -> Iterator[WindowFeatures]:
        return self._computed(self._cutter.finish())

    def __iter__(self) -> Iterator[WindowFeatures]:
        """Read the whole trace."""
        for block in self._trace.blocks() if self.wants_samples else ():
            yield from self.push(block)
        yield from self.finish()

    def _computed(self, windows: Iterator[Window]) -> Iterator[WindowFeatures]:
        chosen, compute = self._set, self._set.compute
        is_batched = isinstance(compute, MeterFeatures) and compute.names == chosen.names
        size = math.ceil(_BATCH_SAMPLES / (chosen.window_s * chosen.front_end.rate_hz)) if is_batched else 1
        while batch := list(islice(windows, size)):
            self.windows += len(batch)
            self._repairs.update(note for window in batch for note in window.notes)
            yield from _meter_features(batch, chosen) if is_batched else (self._single(batch[0]),)

    def _single(self, window: Window) -> WindowFeatures:
        found = _window_features(window, self._set)
        if self._defers and not found.problem:
            return replace(found, deferred=cache(partial(structure_features, window)))
        return found


def extract(
    trace: Trace, feature_set: FeatureSet, *, hop_s: float | None = None, cover_end: bool = False
) -> TraceFeatures:
    """All windows of a trace, with all features of a set."""
    extractor = Extractor(trace, Windowing(feature_set, hop_s, cover_end))
    return TraceFeatures(tuple(extractor), extractor.warnings)


def stream_features(
    trace: Trace,
    feature_set: FeatureSet,
    *,
    hop_s: float | None,
    cover_end: bool = False,
    needed: Collection[str] | None = None,
) -> Iterator[WindowFeatures]:
    """The windows as their samples arrive, with the `needed` features: by default those of the set's columns."""
    needed = features_of(feature_set.columns) if needed is None else needed
    return iter(Extractor(trace, Windowing(feature_set, hop_s, cover_end, needed)))


def _meter_features(windows: Sequence[Window], feature_set: FeatureSet) -> Iterator[WindowFeatures]:
    assert isinstance(feature_set.compute, MeterFeatures)
    # All windows of a segment are equally long, unless it falls short of one.
    longest = max((len(window.samples) for window in windows if window.samples is not None), default=0)
    whole = {n: w.samples for n, w in enumerate(windows) if w.samples is not None and len(w.samples) == longest}
    rows = {}
    if whole:
        with np.errstate(all="ignore"):
            values = feature_set.compute.of_rows(np.array(list(whole.values())), windows[min(whole)].rate_hz)
        rows = dict(compress(zip(whole, values.tolist(), strict=True), np.asarray(np.isfinite(values).all(axis=1))))
    for n, window in enumerate(windows):
        if n in rows:
            features = dict(zip(feature_set.names, rows[n], strict=True))
            yield WindowFeatures(window.start_s, window.end_s, features, None, False, window.raw_rate_hz)
        else:
            yield _window_features(window, feature_set)


def _window_features(window: Window, feature_set: FeatureSet) -> WindowFeatures:
    """Compute the features of one window, if it has samples."""
    if window.samples is None:
        return WindowFeatures(window.start_s, window.end_s, {}, window.problem)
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
    features = {name: computed[name] for name in feature_set.names}
    about = window.problem, window.noise_only, window.raw_rate_hz, window.coloured
    return _checked(WindowFeatures(window.start_s, window.end_s, features, *about))


def _checked(window: WindowFeatures) -> WindowFeatures:
    if undefined := [name for name, value in window.features.items() if not math.isfinite(value)]:
        problem = Problem("non-finite", f"{', '.join(undefined)} cannot be computed")
        return WindowFeatures(window.start_s, window.end_s, {}, problem)
    return window
