"""The front end for current probes: bridge invalid samples, resample, remove mains hum, and check each window."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from powersig.dsp import health
from powersig.dsp.backlog import Backlog
from powersig.dsp.coupling import high_pass, passes_dc
from powersig.dsp.front_end import FrontEnd, Window
from powersig.dsp.half import widen, working_type
from powersig.dsp.mains import NOTES, Hum, find_hum
from powersig.dsp.resample import Resampler
from powersig.dsp.spectrum import Spectrum, frames, mean_periodogram
from powersig.trace import Block, Floats, Trace

# Clipping and sticking are seen only in raw samples, which are too many to keep. An excerpt is kept this often; the
# period is no round number, so that it does not keep step with a workload.
_EXCERPT_PERIOD_S = 0.00243
_HEALTH_EXCERPT = 128
_MAX_EXCERPT = 8192
SLOW_RATE_HZ = 4000


@dataclass(frozen=True)
class RawHealth:
    """What the raw samples behind a window show. With `unusable`, there is nothing to compute on."""

    excerpts: Floats
    clipped: health.Problem | None
    unusable: health.Problem | None
    notes: tuple[str, ...]


class ProbeConditioner:
    """A `Conditioner` for one segment of a probe recording."""

    def __init__(self, trace: Trace, front_end: FrontEnd) -> None:
        self._trace, self._front_end = trace, front_end
        self._resampler = Resampler(trace.rate_hz, front_end.rate_hz, front_end.low_pass)
        self.rate_hz = self._resampler.rate_hz
        self._period = max(round(trace.rate_hz * _EXCERPT_PERIOD_S), _HEALTH_EXCERPT)
        wanted = 1 << math.ceil(math.log2(max(trace.rate_hz * front_end.excerpt_s, _HEALTH_EXCERPT)))
        self._length = min(wanted, _MAX_EXCERPT, self._period)
        self._excerpts = Backlog()
        self._invalid: Counter[int] = Counter()  # by excerpt period, as is the next
        self._overrange: Counter[int] = Counter()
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

    def window(self, samples: Floats, first: int, start_s: float) -> Window:
        end_s = start_s + len(samples) / self.rate_hz
        raw = self._check_raw(first, len(samples))
        if raw.unusable:
            return Window(start_s, end_s, problem=raw.unusable)
        return self._conditioned(samples, start_s, raw, find_hum(samples, self.rate_hz))

    def _conditioned(self, samples: Floats, start_s: float, raw: RawHealth, hum: Hum | None) -> Window:
        end_s = start_s + len(samples) / self.rate_hz
        if hum:  # first, or it would hide the slow power that shows a probe to be DC-coupled
            hum.subtract(samples, self.rate_hz)
        level = float(samples.mean())
        samples -= level
        scale = _normalise(samples)
        if not scale:
            return Window(start_s, end_s, problem=health.Problem("flat", "nothing varies within the band that is used"))
        slow = self._slow_spectrum(samples)
        is_dc, note = self._coupling(slow, level, scale)
        if is_dc:
            samples = high_pass(samples, self.rate_hz)
            samples -= samples.mean()
            scale *= _normalise(samples)
            slow = self._slow_spectrum(samples)
        scaled = None
        if self._front_end.excerpt_s:
            scaled = widen(raw.excerpts)
            scaled /= scale
        problem = raw.clipped or (hum.problem(scale) if hum else None) or health.check_hum(slow, 1.0)
        notes = raw.notes + note + ((NOTES[hum.grid_hz],) if hum and not problem else ())
        rate_hz = self._front_end.rate_hz
        noise_only = health.is_noise(samples, max(rate_hz, 1000))
        noise = noise_only, noise_only and health.is_coloured(samples, rate_hz)
        return Window(start_s, end_s, samples, rate_hz, problem, notes, scaled, self._trace.rate_hz, *noise)

    def _check_raw(self, first: int, count: int) -> RawHealth:
        """Check the raw samples behind `count` output samples from position `first`."""
        periods_per_sample = self._trace.rate_hz / self.rate_hz / self._period
        periods = range(int(first * periods_per_sample), math.ceil((first + count) * periods_per_sample))
        raw_count = count * periods_per_sample * self._period
        repaired = _count(self._invalid, periods) + _count(self._overrange, periods)
        # The periods at either end are shared with a neighbour, whose faults must not condemn this window.
        own = range(periods.start, periods.stop - 1)
        invalid, overrange = (_count(each, own) - each[own.start] for each in (self._invalid, self._overrange))
        self._excerpts.forget(periods.start * self._length)
        excerpts = frames(self._excerpts.take(periods.start * self._length, periods.stop * self._length), self._length)
        brief = excerpts[:, :_HEALTH_EXCERPT]
        brief = brief if brief.dtype == working_type(brief) else widen(brief)

        clipped = health.check_clipping(brief, overrange / raw_count)
        unusable = health.check_invalid(invalid / raw_count, "probe")
        if not unusable and (flat := health.check_flat(brief)):
            # Bridging makes a long stretch over range look flat.
            unusable = clipped if overrange and clipped else flat
        notes = ("invalid or over-range samples were replaced by the last valid one",) if repaired else ()
        return RawHealth(excerpts, clipped, unusable, notes)

    def _coupling(self, slow: Spectrum, level: float, scale: float) -> tuple[bool, tuple[str, ...]]:
        """Whether a window has to be high-passed, and any note on that, given its slow spectrum at unit variance."""
        if self._trace.coupling != "auto":
            return self._trace.coupling == "dc", ()
        if passes_dc(slow, 1.0):
            return True, ("looks DC-coupled, so it was high-passed at 34 Hz (--coupling overrides this)",)
        if abs(level) > 3 * scale:
            return False, (
                "has a large offset and was not high-passed; if the probe is DC-coupled, pass --coupling dc",
            )
        return False, ()

    def _slow_spectrum(self, samples: Floats) -> Spectrum:
        length = max(round(self.rate_hz / SLOW_RATE_HZ), 1)
        means = frames(samples, length) @ np.full(length, 1 / length, samples.dtype)
        return mean_periodogram(means[np.newaxis], self.rate_hz / length)

    def _bridge(self, samples: Floats) -> Floats:
        """Count the non-finite samples, and replace each by the last valid one."""
        valid = np.isfinite(samples)
        for counter, marked in ((self._invalid, np.isnan(samples)), (self._overrange, np.isinf(samples))):
            periods, counts = np.unique((np.flatnonzero(marked) + self._position) // self._period, return_counts=True)
            counter.update(dict(zip(periods.tolist(), counts.tolist(), strict=True)))
        before = self._last
        if before is None:
            before = float(samples[valid.argmax()]) if valid.any() else 0.0
        latest = np.maximum.accumulate(np.where(valid, np.arange(len(samples)), -1))
        return np.where(latest < 0, samples.dtype.type(before), samples[latest])

    def _keep_excerpts(self, samples: Floats) -> None:
        into_period = self._position % self._period
        head = samples[: -into_period % self._period]
        body = frames(samples[len(head) :], self._period)
        tail = samples[len(head) + body.size :]
        parts = [head[: max(self._length - into_period, 0)], body[:, : self._length].ravel(), tail[: self._length]]
        self._excerpts.append(np.concatenate(parts))


def _count(counter: Counter[int], periods: range) -> int:
    """Sum the counts within the periods, and forget earlier ones."""
    for period in [period for period in counter if period < periods.start]:
        del counter[period]
    return sum(count for period, count in counter.items() if period < periods.stop)


def _normalise(samples: Floats) -> float:
    """Scale zero-mean samples to unit variance in place, and return the standard deviation that they had."""
    # Going by the peak first keeps the squares within range at any gain.
    peak = max(float(samples.max()), -float(samples.min()))
    if peak == 0:
        return 0.0
    samples /= peak
    deviation = math.sqrt(float(samples @ samples) / len(samples))
    samples *= 1 / deviation
    return peak * deviation
