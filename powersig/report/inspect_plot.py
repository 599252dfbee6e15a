"""The picture that `inspect` draws: waveform, envelope and spectrum."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from powersig.dsp.spectrum import Spectrum
from powersig.report.figures import BLUE, GREY, ORANGE, literal, new_figure
from powersig.report.overview import Band, Overview
from powersig.trace import Trace, format_rate

_SPECTRUM_BANDS = 700


def plot_trace(trace: Trace, overview: Overview) -> Figure:
    """Draw three panels. Gaps are shaded."""
    figure = new_figure(10, 7.5)
    facts = (Path(trace.source).name, trace.channel, format_rate(trace.rate_hz), trace.sensor, trace.evidence)
    figure.suptitle(literal(", ".join(fact[:60] for fact in facts if fact and fact.isprintable())), size=11)
    waveform, envelope, spectrum = figure.subplots(3)
    envelope.sharex(waveform)
    unit = literal(trace.unit[:20]) if trace.unit and trace.unit.isprintable() else "file's unit"
    frame = EngFormatter("s", places=1)(overview.frame_s)
    for axes, band, colour, title in (
        (waveform, overview.waveform, BLUE, "Waveform"),
        (envelope, overview.envelope, ORANGE, f"Envelope: standard deviation of each {frame}"),
    ):
        _draw_band(axes, band, colour)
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


def _draw_band(axes: Axes, band: Band, colour: str) -> None:
    """Draw one line through each column's extremes, which looks as the full trace would."""
    # Uneven polling leaves single columns empty, which are not gaps.
    is_empty = np.isnan(band.low)
    shown = ~is_empty | (np.convolve(is_empty, np.ones(3))[1:-1] == 3)
    values = np.clip(np.column_stack([band.low, band.high])[shown].ravel(), -1e300, 1e300)
    is_sparse = np.count_nonzero(~is_empty) < 100
    axes.plot(np.repeat(band.time_s[shown], 2), values, ".-" if is_sparse else "-", color=colour, linewidth=0.8)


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
