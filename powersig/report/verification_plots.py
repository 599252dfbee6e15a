"""The pictures in a report: what each window showed, and a close look at the stretch that matters most."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator
from scipy.signal import spectrogram

from powersig.audit.verdict import Reading, RowVerdict
from powersig.dsp.front_end import Window
from powersig.dsp.spectrum import FRAME_S
from powersig.dsp.windows import sliding_windows
from powersig.features.dips import find_dips
from powersig.features.envelope import relative_envelope
from powersig.features.meter import METER
from powersig.features.sub20k import SUB20K
from powersig.report.figures import BLUE, GREY, ORANGE, new_figure
from powersig.trace import Trace

_AMBER = "#E69F00"
_STATES = {"agrees": (BLUE, "o"), "disagrees": (ORANGE, "^"), "unjudged": (GREY, "x")}
_SHADES = {"violation": ORANGE, "inconclusive": _AMBER}


def plot_timeline(row: RowVerdict) -> Figure:
    """One recording's windows at their middles, with the findings shaded."""
    figure = new_figure(10, 3)
    axes = figure.subplots()
    _draw_readings(axes, [(each.start_s + each.end_s) / 2 for each in row.readings], row.readings)
    shaded = set()
    for each in row.findings:
        if each.verdict in _SHADES and each.start_s is not None and each.end_s is not None:
            label = None if each.verdict in shaded else each.verdict
            axes.axvspan(each.start_s, each.end_s, color=_SHADES[each.verdict], alpha=0.15, linewidth=0, label=label)
            shaded.add(each.verdict)
    axes.set(xlabel="Time in the recording (s)", xlim=(row.start_s, row.start_s + max(row.time.read_s, 1e-3)))
    figure.legend(loc="outside upper right", ncols=6, frameon=False)
    return figure


def plot_rows(rows: Sequence[RowVerdict]) -> Figure:
    """The middle window, by its score, of each recording or table row."""
    figure = new_figure(10, 3)
    axes = figure.subplots()
    states: dict[str, Literal["agrees", "disagrees", "unjudged"]]
    states = {"consistent": "agrees", "violation": "disagrees", "inconclusive": "unjudged"}
    drawn = {
        number: replace(
            sorted(row.readings, key=lambda each: each.score)[len(row.readings) // 2], state=states[row.verdict]
        )
        for number, row in enumerate(rows, 1)
        if row.readings
    }
    _draw_readings(axes, list(drawn), list(drawn.values()))
    axes.set_xlabel("Row")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    return figure


def _draw_readings(axes: Axes, places: Sequence[float], readings: Sequence[Reading]) -> None:
    distances = [each.distance for each in readings if each.distance]
    floor = min([*distances, 0.3]) / 1.5 if distances else 0.0
    for state, (colour, marker) in _STATES.items():
        if own := [n for n, each in enumerate(readings) if each.state == state]:
            heights = [max(readings[n].score, floor) for n in own]
            size = 5 if len(readings) < 200 else 2
            axes.plot([places[n] for n in own], heights, marker, color=colour, markersize=size, label=state)
    if distances:
        axes.axhline(1, color="black", linewidth=0.8, linestyle="--", label="limit")
        axes.set(yscale="log", ylabel="Distance to the reference")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
    else:
        axes.set(ylim=(-0.05, 1.05), ylabel="Probability of training")
    axes.grid(alpha=0.25)


def plot_close_look(trace: Trace, reading: Reading) -> Figure | None:
    """The envelope and the spectrogram of a probe's window, or a meter's power over the minutes around it."""
    is_probe, length_s = trace.sensor == "probe", reading.end_s - reading.start_s
    front_end = (SUB20K if is_probe else METER).front_end
    for reach_s in (0,) if is_probe else (2 * length_s, 0):
        part = replace(
            trace,
            start_s=max(reading.start_s - reach_s, trace.start_s),
            end_s=min(reading.end_s + reach_s, trace.end_s),
        )
        window_s = min(part.end_s, reading.end_s + reach_s) - part.start_s
        if window_s * front_end.rate_hz < 30:
            return None
        window = next(sliding_windows(part, front_end, window_s=window_s))
        if window.samples is not None and len(window.samples) >= 30:
            break
    else:
        return None
    figure = new_figure(10, 5.2)
    above, below = figure.subplots(2, sharex=True)
    if is_probe:
        _draw_envelope(above, window)
    else:
        above.plot(window.start_s + np.arange(len(window.samples)), window.samples, color=BLUE, linewidth=0.9)
        above.set_ylabel("Power (W)")
    _draw_spectrogram(below, window, 1024 if is_probe else 20)
    below.set(xlabel="Time in the recording (s)", xlim=(window.start_s, window.end_s))
    return figure


def _draw_envelope(axes: Axes, window: Window) -> None:
    envelope = relative_envelope(window)
    axes.plot(window.start_s + np.arange(len(envelope)) * FRAME_S, envelope, color=BLUE, linewidth=0.5)
    dips = find_dips(envelope)
    for dip in dips:
        start_s = window.start_s + dip.first * FRAME_S
        axes.axvspan(start_s, start_s + dip.duration_s, color=ORANGE, alpha=0.35, linewidth=0)
    axes.set(ylabel="Envelope over its mean", ylim=(0, None))
    axes.set_title(f"Dips, as an optimizer update makes them, are shaded: {len(dips)}", loc="left", size=10)


def _draw_spectrogram(axes: Axes, window: Window, points: int) -> None:
    frequency_hz, time_s, power = spectrogram(window.samples, window.rate_hz, "hann", points, points * 3 // 4)
    kept = (frequency_hz > 0) & (frequency_hz <= 16e3)
    level_db = 10 * np.log10(np.maximum(power[kept] / max(power.max(), 1e-30), 1e-6))
    mesh = axes.pcolormesh(window.start_s + time_s, frequency_hz[kept], level_db, cmap="cividis", rasterized=True)
    axes.set(yscale="log" if points > 100 else "linear", ylabel="Frequency")
    axes.yaxis.set_major_formatter(EngFormatter("Hz"))
    axes.figure.colorbar(mesh, ax=axes, label="dB below the peak", pad=0.01)
