"""Pictures of one recording: for `inspect`, for `phases`, and a report's close look at one window."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter

from powersig.dsp.front_end import SlidingWindows, relative_envelope
from powersig.dsp.numerics import FRAME_S, Spectrum, all_finite, frames, mean_periodogram, widen
from powersig.features.phases import Phases
from powersig.features.survey import SUB20K
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure
from powersig.trace import Floats, Trace, format_rate

_COLUMNS = 1500
_MAX_POINTS = 1 << 20
_SPECTRUM_BANDS = 700
_COLOURS = {"forward": BLUE, "backward": "#009E73", "update": ORANGE, "busy": "#F0E442", "quiet": GREY}
_ALPHA = 0.35
_CLOSE_STEPS = 2.5
_SPECTROGRAM_POINTS = 1024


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

    def draw(self, axes: Axes, colour: str) -> None:
        """Draw one line through each column's extremes, which looks as the full trace would."""
        # Uneven polling leaves single columns empty, which are not gaps.
        is_empty = np.isnan(self.low)
        shown = ~is_empty | (np.convolve(is_empty, np.ones(3))[1:-1] == 3)
        values = np.clip(np.column_stack([self.low, self.high])[shown].ravel(), -1e300, 1e300)
        is_sparse = np.count_nonzero(~is_empty) < 100
        axes.plot(np.repeat(self.time_s[shown], 2), values, ".-" if is_sparse else "-", color=colour, linewidth=0.8)


@dataclass(frozen=True)
class Overview:
    """`envelope` is the standard deviation of frames of `frame_s`. `gaps_s` holds the start and end of early gaps."""

    waveform: Band
    envelope: Band
    frame_s: float
    spectrum: Spectrum | None
    gaps_s: tuple[tuple[float, float], ...]


def overview_of(trace: Trace, span_s: tuple[float, float], longest_segment: int) -> Overview:
    """Reduce a trace of any length to the few thousand points that a picture can show, in one pass.

    Its extent in time, and its longest run of samples without a gap, have to be known.
    """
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
            times_s = block.times(trace.rate_hz)
            if number == 0 and end_s is not None and len(gaps_s) < 200:
                gaps_s.append((end_s, block.start_s))
            end_s = float(times_s[-1])
            raw = block.samples
            values = widen(raw) if all_finite(raw) else np.where(np.isfinite(raw), raw.astype(np.float64), np.nan)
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


def plot_trace(trace: Trace, overview: Overview) -> Figure:
    """What `inspect` draws: waveform, envelope and spectrum. Gaps are shaded."""
    facts = (Path(trace.source).name, trace.channel, format_rate(trace.rate_hz), trace.sensor, trace.evidence)
    figure = new_figure(10, 7.5, ", ".join(fact[:60] for fact in facts if fact and fact.isprintable()))
    waveform, envelope, spectrum = figure.subplots(3)
    envelope.sharex(waveform)
    unit = literal(trace.unit[:20]) if trace.unit and trace.unit.isprintable() else "file's unit"
    frame = EngFormatter("s", places=1)(overview.frame_s)
    for axes, band, colour, title in (
        (waveform, overview.waveform, BLUE, "Waveform"),
        (envelope, overview.envelope, ORANGE, f"Envelope: standard deviation of each {frame}"),
    ):
        band.draw(axes, colour)
        for start_s, end_s in overview.gaps_s:
            axes.axvspan(start_s, end_s, color=GREY, alpha=0.15, linewidth=0)
        axes.set_title(title + (" (gaps shaded)" if overview.gaps_s else ""), loc="left", size=10)
        axes.set(xlabel="Time", ylabel=unit)
        axes.xaxis.set_major_formatter(EngFormatter("s") if band.time_s[-1] < 1000 else "{x:g} s")
        axes.margins(x=0.005)
    envelope.set_ylim(bottom=0)
    spectrum.set_title("Spectrum", loc="left", size=10)
    if overview.spectrum and 0 < overview.spectrum.power.sum() < np.inf:
        _draw_spectrum(spectrum, overview.spectrum, unit)
    else:
        spectrum.text(0.5, 0.5, "too few samples, or none that vary", ha="center", transform=spectrum.transAxes)
    for axes in figure.axes:
        axes.grid(alpha=0.25)
    return figure


def _draw_spectrum(axes: Axes, spectrum: Spectrum, unit: str) -> None:
    """Draw the mean density of narrow bands, and their peaks, so that lines stay visible."""
    count = len(spectrum.power)
    firsts = np.unique(np.geomspace(1, count, _SPECTRUM_BANDS).astype(np.intp)) - 1
    sizes = np.diff(firsts, append=count)
    density = np.maximum(spectrum.power, spectrum.power.max() * 1e-14) / spectrum.frequency_hz[0]
    frequency_hz = np.add.reduceat(spectrum.frequency_hz, firsts) / sizes
    if sizes.max() > 1:
        axes.loglog(frequency_hz, np.maximum.reduceat(density, firsts), color=GREY, linewidth=0.5, label="peak")
    axes.loglog(frequency_hz, np.add.reduceat(density, firsts) / sizes, color=BLUE, linewidth=0.9, label="mean")
    axes.set(xlabel="Frequency", ylabel=f"({unit})\u00b2 / Hz" if len(unit) > 1 else f"{unit}\u00b2 / Hz")
    axes.xaxis.set_major_formatter(EngFormatter("Hz"))
    axes.margins(x=0.005)
    axes.legend(loc="lower left", frameon=False)


def plot_phases(found: Phases) -> Figure:
    """What `phases` draws: the envelope of the opening, shaded by phase, and below it a few steps close up."""
    (times_s, envelope), step = found.opening, found.step
    period = f"step {step.period_s:.4g} s, wander {step.wander:.1%}" if step else "no step period found"
    name = "".join(each for each in Path(found.source).name[:60] if each.isprintable())
    figure = new_figure(11, 6, f"{name}, {found.evidence}: {period}")
    start_s, end_s, shown_s = float(times_s[0]), float(times_s[-1]), len(times_s) * FRAME_S
    is_partial = shown_s < found.examined_s - 0.01
    panels = {
        f"The first {shown_s:.3g} s of {found.examined_s:.6g} s" if is_partial else "All of it": end_s,
        "Close up": min(start_s + (_CLOSE_STEPS * step.period_s if step else shown_s / 5), end_s),
    }
    # The line is broken where time was left out.
    broken = np.where(np.diff(times_s, prepend=start_s) > 2 * FRAME_S, np.nan, envelope)
    for axes, (title, until_s) in zip(figure.subplots(2), panels.items(), strict=True):
        axes.plot(times_s, broken, color="black", linewidth=0.5)
        shown, full_height = [each for each in found.stretches if each.start_s < until_s], axes.get_xaxis_transform()
        for phase, colour in _COLOURS.items():
            spans = [(each.start_s, each.end_s - each.start_s) for each in shown if each.phase == phase]
            axes.broken_barh(spans, (0, 1), transform=full_height, color=colour, alpha=_ALPHA, linewidth=0)
        axes.set_title(title, loc="left", size=10)
        axes.set(xlim=(start_s, until_s), ylim=(0, 1.05 * envelope.max()))
        axes.set(xlabel="Time (s)", ylabel="Envelope / its mean")
    if handles := [Patch(color=_COLOURS[each], alpha=_ALPHA, label=each) for each in _COLOURS if each in found.seconds]:
        figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def plot_close_look(trace: Trace, start_s: float, end_s: float) -> Figure | None:
    """One window of a probe, for experts: its envelope and its spectrogram. None if it is too short for that.

    It marks no dips: the decode steps of honest serving make them too, even within a window that holds training.
    """
    from scipy.signal import spectrogram  # slow to import, and the other pictures do without

    part = replace(trace, start_s=max(start_s, trace.start_s), end_s=min(end_s, trace.end_s))
    window_s, points = part.end_s - part.start_s, _SPECTROGRAM_POINTS
    if window_s * SUB20K.front_end.rate_hz < 2 * points:
        return None
    window = next(iter(SlidingWindows(part, SUB20K.front_end, window_s=window_s)))
    if window.samples is None or len(window.samples) < 2 * points:
        return None
    figure, envelope = new_figure(10, 5.2), relative_envelope(window)
    above, below = figure.subplots(2, sharex=True)
    above.plot(window.start_s + np.arange(len(envelope)) * FRAME_S, envelope, color=BLUE, linewidth=0.5)
    above.set(ylabel="Envelope over its mean", ylim=(0, None))
    frequency_hz, time_s, power = spectrogram(window.samples, window.rate_hz, "hann", points, points * 3 // 4)
    kept = (frequency_hz > 0) & (frequency_hz <= 16e3)
    level_db = 10 * np.log10(np.maximum(power[kept] / max(power.max(), 1e-30), 1e-6))
    mesh = below.pcolormesh(window.start_s + time_s, frequency_hz[kept], level_db, cmap="cividis", rasterized=True)
    below.set(yscale="log", ylabel="Frequency", xlabel="Time in the recording (s)", xlim=(window.start_s, window.end_s))
    below.yaxis.set_major_formatter(EngFormatter("Hz"))
    figure.colorbar(mesh, ax=below, label="dB below the peak", pad=0.01)
    return figure
