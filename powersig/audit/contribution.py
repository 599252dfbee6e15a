"""One recording's part in a reference, whether it was just read or is what an earlier reference kept of it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from powersig.audit.fine_series import FineSeries
from powersig.audit.observation import Observation
from powersig.audit.reference import Enrolled, Origin
from powersig.corpus.records import Recording
from powersig.detection.signature import Pattern
from powersig.detection.signature_fit import Mask, Sample
from powersig.features.columns import column_values
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, features_of
from powersig.trace import Floats, Sensor

LOAD_COLUMNS = ("request_rate_hz", "prompt_tokens", "answer_tokens", "batch", "sequence", "load")
OTHERS = " and others"
# To show where a load lies. A meter's short recording is mostly warm-up, and alone would give a loose pattern.
_LEAST_WINDOWS = {"probe": 3, "meter": 16}
_DAY_COLUMNS = ("day", "date")


@dataclass(frozen=True)
class Contribution:
    """Its `rows` are in order of time. Only a recording that was just read has `windows`, and perhaps a `series`."""

    origin: Origin
    label: str
    rows: Floats
    windows: tuple[WindowFeatures, ...] = ()
    series: FineSeries | None = None
    excerpt: tuple[float, tuple[float, ...]] = (0.0, ())

    @classmethod
    def of(cls, recording: Recording, windows: Sequence[WindowFeatures], columns: tuple[Column, ...]) -> "Contribution":
        other, load = recording.tags.other, dict[str, float]()
        for name in LOAD_COLUMNS:
            with suppress(KeyError, ValueError):
                load |= {name: value} if 0 < (value := float(other[name])) < math.inf else {}
        day, starts_s = next(filter(None, map(other.get, _DAY_COLUMNS)), ""), np.array([w.start_s for w in windows])
        origin = Origin(Path(recording.source).name, recording.tags.workload, day, load, starts_s)
        made = cls(origin, recording.tags.label, rows_of(windows, columns), tuple(windows))
        if isinstance(recording, Observation):
            return replace(made, series=recording.series, excerpt=recording.excerpt)
        return made

    @cached_property
    def median(self) -> Floats:
        return np.asarray(np.median(self.rows, axis=0))

    def can_bridge(self, sensor: Sensor) -> bool:
        """A meter cannot tell another load from another workload, so there the manifest has to."""
        return len(self.rows) >= _LEAST_WINDOWS[sensor] and (sensor == "probe" or bool(self.origin.workload))

    def part(self, chosen: Mask) -> "Contribution":
        windows = tuple(each for each, is_chosen in zip(self.windows, chosen, strict=False) if is_chosen)
        origin = replace(self.origin, starts_s=self.origin.starts_s[chosen])
        return replace(self, origin=origin, rows=self.rows[chosen], windows=windows)


def rows_of(windows: Sequence[WindowFeatures], columns: tuple[Column, ...]) -> Floats:
    features = features_of(columns)
    values = np.array([[window.features[name] for name in features] for window in windows])
    return column_values(columns, features, values.reshape(-1, len(features)))


def contributions_of(
    workload: Enrolled, pattern: Pattern, sources: Sequence[str], hop_s: float
) -> Iterator[Contribution]:
    """The first references kept their examples in order and nothing of whose they are, so those are shared evenly."""
    origins, count = workload.origins, len(pattern.examples)
    if not origins:
        name = "" if workload.name.removesuffix(OTHERS) in sources else workload.name
        starts_s = np.arange(count) * (hop_s * max(round(workload.windows / count), 1))
        parts = enumerate(np.array_split(starts_s, min(max(workload.recordings, 1), count)))
        days = [f"day {n + 1} of {workload.name}" for n in range(min(workload.days, count))] or [""]
        origins = tuple(Origin(workload.name, name, days[n % len(days)], {}, part) for n, part in parts)
    ends = np.cumsum([len(each.starts_s) for each in origins])
    for origin, rows in zip(origins, np.split(pattern.examples, ends[:-1]), strict=True):
        yield Contribution(origin, workload.label, rows, excerpt=(workload.excerpt_step_s, workload.excerpt))


def sample_of(parts: Sequence[Contribution], window_s: float) -> Sample:
    """Days are held out whole where they are known."""
    owners = np.repeat(np.arange(len(parts)), [len(each.rows) for each in parts])
    units = np.unique([each.origin.day or f"recording {n}" for n, each in enumerate(parts)], return_inverse=True)[1]
    hops_s = [np.median(np.diff(each.origin.starts_s)) for each in parts if len(each.rows) > 1]
    overlap = max(window_s / max(float(np.median(hops_s)), 1e-9), 1.0) if hops_s else 1.0
    return Sample(np.vstack([each.rows for each in parts]), owners, units[owners], overlap)
