"""The front end: bring a trace to a feature set's rate and cut it into checked windows, in constant memory.

A probe's invalid samples are bridged, its mains hum is removed, and if it is DC-coupled it is made to look like the
Rogowski coil of the measured corpus. A meter's readings are averaged into an even grid.
"""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from powersig.dsp import health
from powersig.dsp.compiled import compiled
from powersig.dsp.health import Problem
from powersig.dsp.mains import HUM_NOTES, Hum, find_hum
from powersig.dsp.numerics import Spectrum, envelope, frame_means, frames, mean_periodogram, overlapping, widen
from powersig.dsp.resample import LowPass, Resampler
from powersig.errors import InputError
from powersig.trace import Block, Floats, Sensor, Trace

COIL_CORNER_HZ = 34.0
SLOW_RATE_HZ = 4000  # of the means in which hum and DC coupling are looked for
# Load steps seen through the coil leave about 9% of their power below 5 Hz, and the measured H200 traces hold under
# 6% even below 34 Hz. The mean is no guide: an amplifier's offset must not change a feature.
_SLOW_HZ = 5.0
_SLOW_SHARE = 0.2
# Clipping and sticking are seen only in raw samples, which are too many to keep. An excerpt is kept this often; the
# period is no round number, so that it does not keep step with a workload.
_EXCERPT_PERIOD_S = 0.00243
_HEALTH_EXCERPT, _MAX_EXCERPT = 128, 8192
# Instruments round their rate and length, so a "5 s" capture often falls a little short.
_SHORTFALL = 0.02
_CACHED_READINGS = 1 << 16  # of the windows of a meter that are worked on together
_HIGH_PASSED = "looks DC-coupled, so it was high-passed at 34 Hz (--coupling overrides this)"
_OFFSET = "has a large offset and was not high-passed; if the probe is DC-coupled, pass --coupling dc"


@dataclass(frozen=True)
class FrontEnd:
    """How a feature set wants its windows, whatever the rate of the recording.

    Parameters
    ----------
    sensor : {"probe", "meter"}
    rate_hz : float
        The rate at which windows are delivered.
    low_pass : LowPass, optional
        Narrows a probe's band below the Nyquist rate.
    excerpt_s : float, optional
        Asks for a probe's raw excerpts of at least this length, for features above the Nyquist rate.

    Examples
    --------
    >>> FrontEnd("probe", 40_000).rate_hz
    40000
    """

    sensor: Sensor
    rate_hz: float
    low_pass: LowPass | None = None
    excerpt_s: float = 0.0


@dataclass(frozen=True)
class Window:
    """A stretch of a recording with no gap in it.

    Parameters
    ----------
    start_s, end_s : float
    samples : ndarray or None
        At `rate_hz`. A probe's have zero mean and unit variance, and a meter's keep their level.
    problem : Problem or None
        Why it cannot be judged. A window that also has samples is clipped or full of hum.
    notes : tuple of str
        The repairs that were made.
    excerpts : ndarray or None
        Evenly spread runs of the raw samples, which came at `raw_rate_hz`: one to a row, on the scale of `samples`.
    noise_only, coloured : bool
        Noise alone is no fault, as an idle GPU gives it too, though never such as is coloured.
    loudness : float
        The standard deviation that a probe's samples had, in its own unit.

    Examples
    --------
    >>> Window(0.0, 3.0, np.array([200.0, 600.0, 400.0]), rate_hz=1.0).samples.mean().item()
    400.0
    """

    start_s: float
    end_s: float
    samples: Floats | None = None
    rate_hz: float = 0.0
    problem: Problem | None = None
    notes: tuple[str, ...] = ()
    excerpts: Floats | None = None
    raw_rate_hz: float = 0.0
    noise_only: bool = False
    coloured: bool = False
    loudness: float = 0.0


@dataclass(frozen=True)
class MeterRows:
    """Many windows of a meter, one to a row of `samples`. Those with invalid or flat readings are also in `odd`."""

    starts_s: Floats
    ends_s: Floats
    samples: Floats
    rate_hz: float
    raw_rates_hz: Floats
    odd: Mapping[int, Window]

    def __getitem__(self, number: int) -> Window:
        span, raw_hz = (self.starts_s.item(number), self.ends_s.item(number)), self.raw_rates_hz.item(number)
        return self.odd.get(number) or Window(*span, self.samples[number].copy(), self.rate_hz, raw_rate_hz=raw_hz)


def one_by_one(parts: Iterable[Window | MeterRows]) -> Iterator[Window]:
    for part in parts:
        yield from (part[n] for n in range(len(part.samples))) if isinstance(part, MeterRows) else [part]


def relative_envelope(window: Window) -> Floats:
    """The 2 ms envelope over its mean."""
    assert window.samples is not None
    values = envelope(window.samples, window.rate_hz)
    return values / float(values.mean())


class Backlog:
    """The recent part of a stream, addressed by position in the whole stream."""

    def __init__(self) -> None:
        self._pieces: deque[Floats] = deque()
        self._start = self.end = 0

    def append(self, values: Floats) -> None:
        """Add values, which must not be changed afterwards."""
        if len(values):
            self._pieces.append(values)
            self.end += len(values)

    def take(self, start: int, stop: int) -> Floats:
        """Copy out the values in [start, stop) that are held."""
        parts, position = [], self._start
        for piece in self._pieces:
            if position >= stop:
                break
            if position + len(piece) > start:
                parts.append(piece[max(start - position, 0) : stop - position])
            position += len(piece)
        return np.concatenate(parts) if parts else np.empty(0)

    def forget(self, before: int) -> None:
        """Let go of values before a position."""
        while self._pieces and self._start + len(self._pieces[0]) <= before:
            self._start += len(self._pieces.popleft())


def high_pass(samples: Floats, rate_hz: float) -> Floats:
    """Apply the coil's first-order high-pass, settled on the level at which the samples start."""
    settle = round(rate_hz * 0.1)  # 21 time constants, so that the end does not wrap round into the start
    size = -(-(len(samples) + settle) // 16384) * 16384
    level = samples[: round(rate_hz / COIL_CORNER_HZ / (2 * np.pi)) + 1].mean()
    response = 1j * np.fft.rfftfreq(size, 1 / rate_hz)
    response /= response + COIL_CORNER_HZ
    return np.fft.irfft(np.fft.rfft(samples - level, size) * response, size)[: len(samples)].astype(samples.dtype)


class ProbeConditioner:
    """Takes the blocks of one segment of a probe recording, and gives the samples that are ready."""

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        self._trace, self._front_end = trace, front_end
        self._resampler = Resampler(trace.rate_hz, front_end.rate_hz, front_end.low_pass)
        self.rate_hz = self._resampler.rate_hz
        self._period = max(round(trace.rate_hz * _EXCERPT_PERIOD_S), _HEALTH_EXCERPT)
        wanted = 1 << math.ceil(math.log2(max(trace.rate_hz * front_end.excerpt_s, _HEALTH_EXCERPT)))
        self._length = min(wanted, _MAX_EXCERPT, self._period)
        self._excerpts = Backlog()
        self._faults: Counter[tuple[int, np.ufunc]] = Counter()  # by excerpt period, and the test that found them
        self._position = 0
        self._last: float | None = None

    def push(self, block: Block) -> Floats:
        samples = block.samples
        if (ready := self._resampler.push_if_finite(samples)) is None:
            ready = self._resampler.push(samples := self._bridge(samples))
        self._last = float(samples[-1])
        self._keep_excerpts(samples)
        self._position += len(samples)
        return ready

    def finish(self) -> Floats:
        return self._resampler.finish()

    def windows(self, stream: Backlog, starts: range, length: int, origin_s: float) -> Iterator[Window]:
        """The windows that begin at some positions of the output, which never go back. A segment may fall short."""
        for first in starts:
            raw = self._raw_window(first, min(length, stream.end), origin_s + first / self.rate_hz)
            yield raw if raw.excerpts is None else self._window(stream, first, length, raw)

    def _raw_window(self, first: int, count: int, start_s: float) -> Window:
        """What the raw samples behind `count` outputs show. Without excerpts, there is nothing to compute on."""
        periods_per_sample = self._trace.rate_hz / self.rate_hz / self._period
        start, stop = int(first * periods_per_sample), math.ceil((first + count) * periods_per_sample)
        raw_count, end_s = count * periods_per_sample * self._period, start_s + count / self.rate_hz
        self._excerpts.forget(start * self._length)
        self._faults = Counter({key: number for key, number in self._faults.items() if key[0] >= start})
        excerpts = frames(self._excerpts.take(start * self._length, stop * self._length), self._length)
        brief = widen(excerpts[:, :_HEALTH_EXCERPT])
        # The periods at either end are shared with a neighbour, whose faults must not condemn this window.
        invalid, overrange = (
            sum(number for (period, kind), number in self._faults.items() if kind is own and start < period < stop - 1)
            for own in (np.isnan, np.isinf)
        )
        clipped = health.check_clipping(brief, overrange / raw_count)
        if problem := health.check_invalid(invalid / raw_count, "probe"):
            return Window(start_s, end_s, problem=problem)
        if flat := health.check_flat(brief) or (None if clipped else health.check_dropouts(brief)):
            # Bridging makes a long stretch over range look flat.
            return Window(start_s, end_s, problem=clipped if overrange and clipped else flat)
        is_repaired = any(period < stop for period, _ in self._faults)
        notes = ("invalid or over-range samples were replaced by the last valid one",) if is_repaired else ()
        return Window(start_s, end_s, None, self._front_end.rate_hz, clipped, notes, excerpts, self._trace.rate_hz)

    def _window(self, stream: Backlog, first: int, length: int, raw: Window) -> Window:
        samples = stream.take(first, first + length)
        return self._conditioned(raw, samples, find_hum(samples, self.rate_hz))

    def _conditioned(self, raw: Window, samples: Floats, hum: Hum | None) -> Window:
        if hum:  # first, or it would hide the slow power that shows a probe to be DC-coupled
            hum.subtract(samples, self.rate_hz)
        level, scale = _standardise(samples)
        if not scale:
            return Window(
                raw.start_s, raw.end_s, problem=Problem("flat", "nothing varies within the band that is used")
            )
        slow = self._slow_spectrum(samples)
        is_dc, note = self._coupling(slow, level, scale)
        if is_dc:
            samples = high_pass(samples, self.rate_hz)
            scale *= _standardise(samples)[1]
            slow = self._slow_spectrum(samples)
        excerpts = None
        if self._front_end.excerpt_s and raw.excerpts is not None:
            excerpts = widen(raw.excerpts)
            excerpts /= scale  # in place, as they can be far larger than the samples
        problem = raw.problem or (hum.problem(scale) if hum else None) or health.check_hum(slow)
        is_noise = health.is_gaussian(samples) and health.has_no_rhythm(envelope(samples, max(raw.rate_hz, 1000)))
        return replace(
            raw,
            samples=samples,
            problem=problem,
            notes=raw.notes + note + ((HUM_NOTES[hum.grid_hz],) if hum and not problem else ()),
            excerpts=excerpts,
            noise_only=is_noise,
            coloured=is_noise and health.is_coloured(samples, raw.rate_hz),
            loudness=scale,
        )

    def _coupling(self, slow: Spectrum, level: float, scale: float) -> tuple[bool, tuple[str, ...]]:
        """Whether a window has to be high-passed, and any note on that, given its slow spectrum at unit variance."""
        if self._trace.coupling != "auto":
            return self._trace.coupling == "dc", ()
        if slow.between(0, _SLOW_HZ).power.sum() > _SLOW_SHARE:
            return True, (_HIGH_PASSED,)
        return False, (_OFFSET,) if abs(level) > 3 * scale else ()

    def _slow_spectrum(self, samples: Floats) -> Spectrum:
        length = max(round(self.rate_hz / SLOW_RATE_HZ), 1)
        return mean_periodogram(frame_means(samples, length)[np.newaxis], self.rate_hz / length)

    def _bridge(self, samples: Floats) -> Floats:
        """Count the non-finite samples, and replace each by the last valid one."""
        for kind in (np.isnan, np.isinf):
            periods, counts = np.unique_counts((np.flatnonzero(kind(samples)) + self._position) // self._period)
            self._faults.update(
                {(period, kind): n for period, n in zip(periods.tolist(), counts.tolist(), strict=True)}
            )
        return hold_valid(samples, self._last)

    def _keep_excerpts(self, samples: Floats) -> None:
        into_period = self._position % self._period
        head = samples[: -into_period % self._period]
        body = frames(samples[len(head) :], self._period)
        tail = samples[len(head) + body.size :]
        parts = [head[: max(self._length - into_period, 0)], body[:, : self._length].ravel(), tail[: self._length]]
        self._excerpts.append(np.concatenate(parts))


def hold_valid(samples: Floats, before: float | None = None) -> Floats:
    """Replace each non-finite sample by the last valid one, which keeps a clipped peak a peak."""
    valid = np.isfinite(samples)
    if before is None:
        before = float(samples[valid.argmax()]) if valid.any() else 0.0
    latest = np.maximum.accumulate(np.where(valid, np.arange(len(samples)), -1))
    return np.where(latest < 0, samples.dtype.type(before), samples[latest])


def _standardise(samples: Floats) -> tuple[float, float]:
    """Bring samples to zero mean and unit variance in place. Return the mean and standard deviation that they had."""
    level = float(samples.mean())
    samples -= level
    # Going by the peak first keeps the squares within range at any gain.
    peak = max(float(samples.max()), -float(samples.min()))
    if peak == 0:
        return level, 0.0
    samples /= peak
    deviation = math.sqrt(float(samples @ samples) / len(samples))
    samples *= 1 / deviation
    return level, peak * deviation


class MeterConditioner:
    """Averages one segment of a meter log, evenly spaced or not, into even bins.

    A bin is the mean of its valid readings, or NaN if it has only invalid ones. A bin with none repeats the last.
    To make `windows` it needs `counts`, where it keeps the readings behind each bin, as a logger can slow down.
    """

    def __init__(self, trace: Trace, front_end: FrontEnd, counts: Backlog | None = None) -> None:
        self._raw_rate_hz, self.rate_hz, self._counts = trace.rate_hz, front_end.rate_hz, counts
        self._origin_s: float | None = None
        self._open = np.zeros(3)

    def push(self, block: Block) -> Floats:
        if self._origin_s is None:
            # Half a step early, so that jitter in the polling does not move readings between bins.
            self._origin_s = block.start_s - 0.5 / max(self._raw_rate_hz, self.rate_hz)
        times_s, samples = (
            np.require(each, float, ("C", "W")) for each in (block.times(self._raw_rate_hz), block.samples)
        )
        means, counts = _binned(times_s, samples, self._origin_s, float(self.rate_hz), self._open)
        if self._counts:
            self._counts.append(counts)
        return means

    def finish(self) -> Floats:
        _, total, count = self._open.tolist()
        if self._counts:
            self._counts.append(np.array([count]))
        return np.array([total / count if count else np.nan])

    def windows(self, stream: Backlog, starts: range, length: int, origin_s: float) -> Iterator[MeterRows]:
        """As for a probe. A day has thousands, so they come together."""
        assert self._counts
        length = min(length, stream.end)
        size = math.ceil(_CACHED_READINGS / length)
        for part in (starts[first : first + size] for first in range(0, len(starts), size)):
            readings, counts = (each.take(part[0], part[-1] + length) for each in (stream, self._counts))
            rows = overlapping(readings, length)[:: part.step].copy()
            totals = np.append(0, counts.cumsum())
            rates_hz = (totals[length:] - totals[:-length])[:: part.step] / length * self.rate_hz
            starts_s, odd = origin_s + np.arange(part.start, part.stop, part.step) / self.rate_hz, dict[int, Window]()
            found = MeterRows(starts_s, starts_s + length / self.rate_hz, rows, self.rate_hz, rates_hz, odd)
            suspects = np.flatnonzero((rows[:, 0] == rows[:, -1]) | np.isnan(readings).any())
            # An invalid reading makes the comparison false.
            for number in suspects[~(np.ptp(rows[suspects], axis=1) > 0)].tolist():
                odd[number] = window = _interpolated(found[number], rows[number])
                rows[number] = np.nan if window.samples is None else window.samples
            yield found
        self._counts.forget(starts[-1])


@compiled
def _binned(times_s: Floats, samples: Floats, origin_s: float, rate_hz: float, last: Floats) -> tuple[Floats, Floats]:
    """The means and the counts of the bins that are complete. `last` keeps the open one's number, sum and count."""
    first, total, count, done, latest_s = int(last[0]), last[1], last[2], 0, origin_s
    for time_s in times_s:
        latest_s = time_s if time_s > latest_s else latest_s
    size = max(int((latest_s - origin_s) * rate_hz) - first, 0)
    means, counts = np.empty(size), np.zeros(size)
    for n in range(len(samples)):
        own = min(int((times_s[n] - origin_s) * rate_hz) - first, size)
        if own > done:
            means[done], counts[done] = total / count, count
            for empty in range(done + 1, own):
                means[empty] = means[done]
            done, total, count = own, 0.0, 0.0
        if math.isfinite(samples[n]):
            total, count = total + samples[n], count + 1
    last[0], last[1], last[2] = first + done, total, count
    return means, counts


def _interpolated(window: Window, readings: Floats) -> Window:
    valid = ~np.isnan(readings)
    if problem := health.check_invalid(1 - float(valid.mean()), "meter") or health.check_flat(readings[valid][None]):
        return Window(window.start_s, window.end_s, problem=problem)
    bridged = np.interp(np.arange(len(readings)), np.flatnonzero(valid), readings[valid])
    return replace(window, samples=bridged, notes=("invalid readings were interpolated",))


def check_hop(front_end: FrontEnd, window_s: float, hop_s: float | None) -> float:
    """Return the time between windows, by default their length. A longer one would skip signal."""
    shortest_s = max(1 / front_end.rate_hz, window_s / 1000)
    if hop_s is not None and not shortest_s <= hop_s <= window_s:
        cause = f"{hop_s:g} s does not suit a window of {window_s:g} s"
        raise InputError("--hop", cause, f"Give a hop from {shortest_s:g} to {window_s:g} s")
    return window_s if hop_s is None else hop_s


class SlidingWindows:
    """Windows that account for all of a trace. Iterate to read it whole, or `push` its blocks as they come.

    What cannot be used comes as a window with a problem, and no window spans a gap. `hop_s` defaults to the window's
    length. With `cover_end`, what is left at the end of a segment gets one more window, which overlaps the one
    before. With a `refusal`, no block will be of use.
    """

    def __init__(
        self,
        trace: Trace,
        front_end: FrontEnd,
        *,
        window_s: float,
        hop_s: float | None = None,
        cover_end: bool = False,
        probe_conditioner: type[ProbeConditioner] = ProbeConditioner,
    ) -> None:
        self._hop = round(check_hop(front_end, window_s, hop_s) * front_end.rate_hz)
        self._length, self._window_s, self._cover_end = round(window_s * front_end.rate_hz), window_s, cover_end
        self._trace, self._front_end, self._probe_conditioner = trace, front_end, probe_conditioner
        self.refusal = health.check_sensor(trace, front_end.sensor)
        self._segment: int | None = None
        self._origin_s, self._has_gap = trace.start_s, False

    def __iter__(self) -> Iterator[Window]:
        for block in () if self.refusal else self._trace.blocks():
            yield from self.push(block)
        yield from self.finish()

    def push(self, block: Block) -> Iterator[Window]:
        return one_by_one(self.parts(block))

    def finish(self) -> Iterator[Window]:
        return one_by_one(self.parts(None))

    def parts(self, block: Block | None) -> Iterator[Window | MeterRows]:
        """The windows that a block completes, or with None those that are left. A meter's come many at a time."""
        return self._begun(block) if block else self._ended()

    def _begun(self, block: Block) -> Iterator[Window | MeterRows]:
        if self.refusal:
            return
        if self._segment != block.segment:
            if self._segment is not None:
                self._has_gap = True
                yield from self._ended()
            given, is_probe = (self._trace, self._front_end), self._front_end.sensor == "probe"
            self._conditioner = self._probe_conditioner(*given) if is_probe else MeterConditioner(*given, Backlog())
            self._segment, self._origin_s = block.segment, block.start_s
            self._stream, self._next, self._covered = Backlog(), 0, 0
        yield from self._cut(self._conditioner.push(block))

    def _ended(self) -> Iterator[Window | MeterRows]:
        """End the segment. Any stretch that is left over comes as a last window, with samples or with a problem."""
        if self._segment is None:
            problem = self.refusal or health.check_length(0, self._window_s, beside_gap=False)
            yield Window(self._origin_s, self._origin_s, problem=problem)
            return
        yield from self._cut(self._conditioner.finish())
        end, length = self._stream.end, self._length
        if self._covered and end - self._covered <= 0.001 * length:
            return  # a matter of rounding, not a stretch of signal
        if end - self._next >= length - _SHORTFALL * length or (self._cover_end and self._covered):
            last = max(end - length, 0)
            yield from self._conditioner.windows(self._stream, range(last, last + 1), length, self._origin_s)
        else:
            start_s, end_s = (self._origin_s + each / self._conditioner.rate_hz for each in (self._covered, end))
            problem = health.check_length(end_s - start_s, self._window_s, beside_gap=self._has_gap)
            yield Window(start_s, end_s, problem=problem)

    def _cut(self, samples: Floats) -> Iterator[Window | MeterRows]:
        """Yield the windows that some more samples complete."""
        stream, length = self._stream, self._length
        stream.forget(stream.end - length)
        stream.append(samples)
        if starts := range(self._next, stream.end - length + 1, self._hop):
            self._next, self._covered = starts[-1] + self._hop, starts[-1] + length
            yield from self._conditioner.windows(stream, starts, length, self._origin_s)
