"""A close look at one window of a probe, for experts: its envelope and its spectrogram.

It marks no dips: the decode steps of honest serving make them too, even within a window that holds training.
"""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from scipy.signal import spectrogram

from powersig.audit.verdict import Reading
from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.dsp.windows import sliding_windows
from powersig.features.statistics import relative_envelope
from powersig.features.survey import SUB20K
from powersig.report.figures import BLUE, new_figure
from powersig.trace import Trace

_POINTS = 1024


def plot_close_look(trace: Trace, reading: Reading) -> Figure | None:
    part = replace(trace, start_s=max(reading.start_s, trace.start_s), end_s=min(reading.end_s, trace.end_s))
    window_s = part.end_s - part.start_s
    if window_s * SUB20K.front_end.rate_hz < 2 * _POINTS:
        return None
    window = next(sliding_windows(part, SUB20K.front_end, window_s=window_s))
    if window.samples is None or len(window.samples) < 2 * _POINTS:
        return None
    figure = new_figure(10, 5.2)
    above, below = figure.subplots(2, sharex=True)
    _draw_envelope(above, window)
    _draw_spectrogram(below, window)
    below.set(xlabel="Time in the recording (s)", xlim=(window.start_s, window.end_s))
    return figure


def _draw_envelope(axes: Axes, window: Window) -> None:
    envelope = relative_envelope(window)
    axes.plot(window.start_s + np.arange(len(envelope)) * FRAME_S, envelope, color=BLUE, linewidth=0.5)
    axes.set(ylabel="Envelope over its mean", ylim=(0, None))


def _draw_spectrogram(axes: Axes, window: Window) -> None:
    frequency_hz, time_s, power = spectrogram(window.samples, window.rate_hz, "hann", _POINTS, _POINTS * 3 // 4)
    kept = (frequency_hz > 0) & (frequency_hz <= 16e3)
    level_db = 10 * np.log10(np.maximum(power[kept] / max(power.max(), 1e-30), 1e-6))
    mesh = axes.pcolormesh(window.start_s + time_s, frequency_hz[kept], level_db, cmap="cividis", rasterized=True)
    axes.set(yscale="log", ylabel="Frequency")
    axes.yaxis.set_major_formatter(EngFormatter("Hz"))
    axes.figure.colorbar(mesh, ax=axes, label="dB below the peak", pad=0.01)
