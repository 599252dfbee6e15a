"""Reduce a trace of any length to the few thousand points that a picture can show, in one pass."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np

from powersig.dsp.half import all_finite, widen
from powersig.dsp.spectrum import FRAME_S, Spectrum, frames, mean_periodogram
from powersig.trace import Floats, Trace

_COLUMNS = 1500
_MAX_POINTS = 1 << 20


class Band:
    """The lowest and highest value in each column of a picture. Columns that get none hold NaN."""

    def __init__(self, span_s: tuple[float, float], columns: int) -> None:
        self._start_s, self._width_s = span_s[0], (span_s[1] - span_s[0]) / columns
        self.time_s = span_s[0] + (np.arange(columns) + 0.5) * self._width_s
        self.low, self.high = np.full(columns, np.nan), np.full(columns, np.nan)

    def add(self, times_s: Floats, values: Floats) -> None:
        """Take values at rising times."""
        if not len(values):
            return
        columns = np.clip(((times_s - self._start_s) / self._width_s + 1e-6).astype(np.intp), 0, len(self.low) - 1)
        firsts = np.flatnonzero(np.diff(columns, prepend=-1))
        for extreme, pick in ((self.low, np.fmin), (self.high, np.fmax)):
            extreme[columns[firsts]] = pick(extreme[columns[firsts]], pick.reduceat(values, firsts))


@dataclass(frozen=True)
class Overview:
    """`envelope` is the standard deviation of frames of `frame_s`. `gaps_s` holds the start and end of early gaps."""

    waveform: Band
    envelope: Band
    frame_s: float
    spectrum: Spectrum | None
    gaps_s: tuple[tuple[float, float], ...]


def overview_of(trace: Trace, span_s: tuple[float, float], longest_segment: int) -> Overview:
    """Stream a trace whose extent in time, and longest run of samples without a gap, are known."""
    count = (span_s[1] - span_s[0]) * trace.rate_hz
    # The 2 ms of the features where that makes sense; longer for meters, and shorter for brief captures.
    wanted = trace.rate_hz * FRAME_S if trace.sensor == "probe" else count / 300
    frame = int(max(min(wanted, longest_segment / 50, _MAX_POINTS), 4))
    points = 1 << int(np.log2(max(min(longest_segment / 4, _MAX_POINTS), min(longest_segment, 64))))
    waveform = Band(span_s, int(np.clip(round(count), 1, _COLUMNS)))
    envelope = Band(span_s, int(np.clip(count // frame, 1, _COLUMNS)))
    spectrum, spectra, gaps_s, end_s = None, 0, list[tuple[float, float]](), None
    for _, blocks in groupby(trace.blocks(), key=lambda block: block.segment):
        unframed = unframed_s = waiting = np.empty(0, np.float32)
        for number, block in enumerate(blocks):
            times_s = block.times_s
            if times_s is None:
                times_s = block.start_s + np.arange(len(block.samples)) / trace.rate_hz
            if number == 0 and end_s is not None and len(gaps_s) < 200:
                gaps_s.append((end_s, block.start_s))
            end_s = float(times_s[-1])
            values = widen(block.samples) if all_finite(block.samples) else _with_nan(block.samples)
            waveform.add(times_s, values)
            unframed, unframed_s = np.concatenate([unframed, values]), np.concatenate([unframed_s, times_s])
            whole = len(unframed) // frame * frame
            with np.errstate(all="ignore"):
                envelope.add(unframed_s[frame // 2 : whole : frame], frames(unframed, frame).std(axis=1))
                unframed, unframed_s = unframed[whole:], unframed_s[whole:]
                # Invalid samples are left out, which blurs the spectrum less than any stand-in would.
                waiting = np.concatenate([waiting, values[~np.isnan(values)]])
                if points >= 4 and len(rows := frames(waiting, points)):
                    part, spectra = mean_periodogram(rows, trace.rate_hz), spectra + len(rows)
                    before = spectrum.power if spectrum else part.power
                    spectrum = Spectrum(part.frequency_hz, before + (part.power - before) * (len(rows) / spectra))
                    waiting = waiting[rows.size :]
    return Overview(waveform, envelope, frame / trace.rate_hz, spectrum, tuple(gaps_s))


def _with_nan(samples: Floats) -> Floats:
    return np.where(np.isfinite(samples), samples.astype(np.float64), np.nan)
