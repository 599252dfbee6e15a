"""Read the recordings that a reference is made of, by the route that an audit will take."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powersig.audit.node.calendar import Clock
from powersig.audit.node.lockstep import Peers, Track
from powersig.audit.node.replay import Fingerprints, ReplayWatch
from powersig.audit.series import Series
from powersig.corpus.dataset import join_rows
from powersig.corpus.extraction import suitable_jobs, table_recordings
from powersig.corpus.records import Entry, Recording, as_meter, open_devices, record
from powersig.corpus.sources import InputSource
from powersig.dsp.front_end import MeterConditioner
from powersig.dsp.numerics import FRAME_S, envelope, frames, widen
from powersig.errors import InputError
from powersig.features.extract import Windowing
from powersig.features.feature_set import FeatureSet
from powersig.formats.doubts import settled
from powersig.parallel import Progress, run_all
from powersig.trace import Block, Floats, Trace

_MAX_FINGERPRINTS = 60_000
_MAX_FINE_VALUES = 20_000_000  # 80 MB


class FineSeries:
    """What training is mixed into: a meter's readings at its features' rate, or a probe's envelope in frames of 2 ms.

    It keeps the first `most` values of a trace, whose blocks pass through `tap`.
    """

    def __init__(self, trace: Trace, feature_set: FeatureSet, most: int) -> None:
        self._front_end, self._room = feature_set.front_end, most
        self._pooled = max(int(trace.rate_hz / self._front_end.rate_hz), 1)
        self._frame = max(round(trace.rate_hz / self._pooled * FRAME_S), 2) * self._pooled
        self.rate_hz = self._front_end.rate_hz if self._front_end.sensor == "meter" else trace.rate_hz / self._frame
        self._segments: list[tuple[float, Floats]] = []

    def tap(self, trace: Trace, blocks: Iterator[Block]) -> Iterator[Block]:
        segments: list[tuple[float, list[Floats]]] = []
        number, bins, left = None, None, np.empty(0, np.float32)
        for block in blocks:
            if self._room > 0:
                if block.segment != number:
                    number, left = block.segment, left[:0]
                    bins = MeterConditioner(trace, self._front_end) if self._front_end.sensor == "meter" else None
                    segments.append((block.start_s, []))
                with np.errstate(all="ignore"):
                    if bins:
                        values = bins.push(block)
                    else:
                        samples = np.concatenate([left, widen(block.samples)])
                        used = len(samples) // self._frame * self._frame
                        values, left = self._envelope(samples[:used]), samples[used:]
                    segments[-1][1].append(values.astype(np.float32))
                self._room -= len(values)
            yield block
        self._segments = [(start_s, np.concatenate(parts)) for start_s, parts in segments]

    def take(self, start_s: float, count: int) -> Floats | None:
        """So many values from a time on, if all are there and valid. A value or two may be missing at the end."""
        for first_s, values in self._segments:
            first = round((start_s - first_s) * self.rate_hz)
            if 0 <= first <= len(values) - count + 2 and len(values) >= count:
                part = values[min(first, len(values) - count) :][:count].astype(np.float64)
                return part if np.isfinite(part).all() else None
        return None

    def _envelope(self, samples: Floats) -> Floats:
        """A fast probe's samples are pooled first, as the features do not see the regulator's line either."""
        pooled = frames(samples, self._pooled).mean(axis=1) if self._pooled > 1 else samples
        return envelope(pooled, self._frame / self._pooled / FRAME_S)


@dataclass(frozen=True, kw_only=True)
class Observation(Recording):
    """One device of a recording, with what only its samples can give. `excerpt` is a `Series.excerpt` of its middle.

    The devices of one `file` share its number. `lockstep` is that of its windows with other GPUs, by their starts.
    """

    unit: str
    channel: str
    dates: tuple[str, ...]
    file: int
    lockstep: Mapping[float, float]
    track: Track | None
    fingerprints: Fingerprints
    excerpt: tuple[float, tuple[float, ...]]
    series: FineSeries


def observe(
    sources: Sequence[InputSource],
    windowing: Windowing,
    jobs: int | None,
    progress: Progress | None,
    enrolled: Sequence[Fingerprints] = (),
) -> list[Recording]:
    """Every device of every recording as an `Observation`, and then the recordings in tables. Errors are raised.

    Samples that are `enrolled` already are refused.
    """
    entries = [entry for source in sources for entry in source.entries]
    calls = [(entry, Path.cwd(), windowing, enrolled, len(entries)) for entry in entries]
    observed = run_all(_observe_entry, calls, task="Enrolling", jobs=suitable_jobs(entries, jobs), progress=progress)
    tables = (source.table for source in sources if source.table)
    rows = [row for table in tables for row in table_recordings(table, windowing.feature_set, windowing.needed or ())]
    for error in (row for row in rows if isinstance(row, InputError)):
        raise error
    joined = join_rows([row for row in rows if isinstance(row, Recording)])
    numbered = [replace(each, file=number) for number, own in enumerate(observed) for each in own]
    return [*_in_step(numbered), *joined]


def _in_step(observations: list[Observation]) -> list[Observation]:
    """Measure the lockstep among some GPUs, and let go of their series."""
    peers, found = Peers(each.track for each in observations if each.track), []
    for each in observations:
        starts_s, ends_s = np.array([(window.start_s, window.end_s) for window in each.windows]).T
        if each.track and (lockstep := peers.lockstep(each.track, starts_s, ends_s)) is not None:
            each = replace(each, lockstep=dict(zip(starts_s.tolist(), lockstep.tolist(), strict=True)))
        found.append(replace(each, track=None))
    return found


def _observe_entry(
    entry: Entry, folder: Path, windowing: Windowing, enrolled: Sequence[Fingerprints], among: int
) -> list[Observation]:
    traces = open_devices(entry, folder)
    if windowing.feature_set.front_end.sensor == "meter":
        traces = [settled(as_meter(trace)) for trace in traces]
    names = [f"{entry.source} ({trace.device})" if len(traces) > 1 else entry.source for trace in traces]
    found = [
        _observe(replace(entry, source=name), trace, windowing, enrolled, among * len(traces))
        for name, trace in zip(names, traces, strict=True)
    ]
    # A file of one GPU can have its peers in others, if a date or a manifest says which belong together.
    return found if len(traces) == 1 and (entry.device or traces[0].started) else _in_step(found)


def _observe(
    entry: Entry, trace: Trace, windowing: Windowing, enrolled: Sequence[Fingerprints], among: int
) -> Observation:
    replays, series = ReplayWatch(trace, enrolled, keeps=_MAX_FINGERPRINTS // among), Series(trace)
    fine = FineSeries(trace, windowing.feature_set, _MAX_FINE_VALUES // among)

    def read(_: float) -> Iterator[Block]:
        for block in fine.tap(trace, trace.blocks()):
            replays.push(block)
            series.push(block)
            yield block

    recording = record(entry, replace(trace, read=read), windowing)
    series.finish()
    if repeats := replays.finish():
        what = "loops or repeats an enrolled recording" if enrolled else "loops"
        cause = f"{what} from {repeats[0].finding.start_s:g} s on, which would make the work look steadier than it is"
        raise InputError(entry.source, cause, "Enrol the part before that with --end, or record it again")
    working = [each for each in recording.windows if not (each.problem or each.noise_only)] or recording.windows
    middle, half_s = working[len(working) // 2], windowing.feature_set.window_s / 2
    shift_s, clock = Clock.origin_of(trace), Clock.of(trace.started)
    extent = shift_s + recording.windows[0].start_s, shift_s + recording.windows[-1].end_s
    return Observation(
        **vars(recording),
        unit=trace.unit,
        channel=trace.channel,
        dates=tuple(sorted({date[:10] for each in working if clock and (date := clock.date(each.start_s))})),
        file=0,
        lockstep={},
        track=Track(trace.device, series, shift_s, extent) if trace.sensor == "meter" and trace.device else None,
        fingerprints=replace(replays.fingerprints(_MAX_FINGERPRINTS // among), source=Path(entry.source).name),
        excerpt=series.excerpt(max(middle.start_s - half_s, 0), middle.end_s + half_s),
        series=fine,
    )
