"""Health checks: the reasons why a stretch of a recording cannot be judged, and what tells noise from work."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from powersig.dsp.numerics import Spectrum, autocorrelation, frames, mean_periodogram
from powersig.trace import PROBE_MIN_RATE_HZ, Floats, Sensor, Trace, format_rate

METER_MIN_RATE_HZ = 0.45  # a reading every 2 s, and polling is never quite on time
MAX_INVALID_SHARE: dict[Sensor, float] = {"probe": 1e-4, "meter": 0.1}
_MAX_CLIPPED_SHARE = 0.005
_MAX_STUCK_SHARE, _MAX_LOST_SHARE = 0.2, 0.001
MAX_HUM_SHARE = 0.5
_FLOOR_BANDS_HZ = (2.5e3, 10e3, 15e3)  # the slowest probe still passes the last
_MAX_FLOOR_FALL = 10**0.4  # 4 dB
_MAX_NEAR_CORRELATION = 0.35
_SHARES = np.array([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
_GAUSSIAN = np.array([-2.326, -1.645, -0.674, 0, 0.674, 1.645, 2.326])


@dataclass(frozen=True)
class Problem:
    """Why something cannot be judged: a `kind` for programs and a `detail` for people.

    The kinds are too-short, too-slow, wrong-sensor, clipped, flat, gaps, non-finite, mains-hum, unfamiliar,
    idle-or-detached, and ambiguous.
    """

    kind: str
    detail: str

    def __str__(self) -> str:
        return f"{self.kind.replace('too-', 'too ')}: {self.detail}"

    @classmethod
    def parse(cls, text: str) -> "Problem":
        """Undo `str`."""
        kind, _, detail = text.partition(": ")
        return cls(kind.replace("too ", "too-"), detail)


def check_sensor(trace: Trace, sensor: Sensor) -> Problem | None:
    """Check that a trace comes from the right kind of sensor, at a rate that is high enough."""
    found = f"{format_rate(trace.rate_hz)} from a {trace.sensor}"
    if sensor == "probe" and trace.rate_hz < PROBE_MIN_RATE_HZ:
        return Problem("too-slow", f"the sample rate is {found}, and a current probe at 38 kS/s or more is needed")
    if trace.sensor != sensor:
        return Problem("wrong-sensor", f"this is {found}, and a {sensor} is needed (--sensor says which it is)")
    if trace.rate_hz < METER_MIN_RATE_HZ:
        return Problem("too-slow", f"the sample rate is {found}, and a reading every 2 s or more often is needed")
    return None


def check_length(duration_s: float, window_s: float, *, beside_gap: bool) -> Problem:
    """Describe a stretch that is too short for a window."""
    if beside_gap:
        return Problem("gaps", f"a gap leaves a stretch of {duration_s:.3g} s, and a window needs {window_s:g} s")
    return Problem("too-short", f"there are {duration_s:.3g} s of signal, and a window needs {window_s:g} s")


def check_invalid(share: float, sensor: Sensor) -> Problem | None:
    """Check the share of samples that are NaN or missing."""
    if share > MAX_INVALID_SHARE[sensor]:
        return Problem("non-finite", f"{100 * share:.3g}% of the samples are invalid (NaN or missing)")
    return None


def check_flat(excerpts: Floats) -> Problem | None:
    """Check for a sensor that is stuck, given runs of raw samples as rows."""
    suspects = excerpts[excerpts[:, -1] == excerpts[:, 0]] if excerpts.size > 10_000 else excerpts  # few, as a rule
    stuck = np.count_nonzero((suspects == suspects[:, :1]).all(axis=1)) / len(excerpts)
    if stuck > _MAX_STUCK_SHARE:
        return Problem("flat", f"the signal is constant for {stuck:.0%} of the time; is the sensor stuck or off?")
    return None


def check_dropouts(excerpts: Floats) -> Problem | None:
    """Check for samples that a logger lost and filled in. Their edges would pass for the pauses between updates."""
    suspects = excerpts[excerpts[:, -1] == excerpts[:, 0]]
    if not len(suspects):
        return None
    changes, levels = np.count_nonzero(np.diff(suspects), axis=1), suspects[:, 0]
    # A level at either extreme is clipping. A coarse converter also stands still in a lull, and as often nearly so.
    lost = np.count_nonzero((changes == 0) & ((levels == 0) | ((excerpts.min() < levels) & (levels < excerpts.max()))))
    nearly = np.count_nonzero((changes > 0) & (changes < excerpts.shape[1] / 5))
    if lost > _MAX_LOST_SHARE * len(excerpts) and lost > 2 * nearly:
        return Problem(
            "flat", f"the signal stands still for {lost / len(excerpts):.1%} of the time; were samples lost?"
        )
    return None


def check_clipping(samples: Floats, overrange_share: float) -> Problem | None:
    """Check for samples that are marked as over range or that pile up at either extreme."""
    share = max(overrange_share, _piled_up(samples, np.max) + _piled_up(samples, np.min))
    if share > _MAX_CLIPPED_SHARE:
        return Problem("clipped", f"{share:.1%} of the samples are at the limit of the range; record with a wider one")
    return None


def _piled_up(samples: Floats, extreme: Callable[[Floats], object]) -> float:
    at_top = samples == extreme(samples)
    count = int(np.count_nonzero(at_top))
    if count <= _MAX_CLIPPED_SHARE / 10 * samples.size or count == samples.size:
        return 0.0
    # A coarse converter also puts many samples on its top level, but about as many on the level below.
    others = samples[~at_top]
    return count / samples.size if count > 3 * np.count_nonzero(others == extreme(others)) else 0.0


def check_hum(slow: Spectrum) -> Problem | None:
    """Check whether the lines of 50 Hz or 60 Hz mains hold most of the power, at unit variance."""
    if slow.frequency_hz[0] > 2:
        return None  # so short a window cannot tell a line from its surroundings
    for mains_hz in (50, 60):
        # A grid strays by 0.2 Hz, and the Hann window spreads a line over two more bins to either side.
        reach_hz = [(n * mains_hz, 0.2 * n + 2 * float(slow.frequency_hz[0])) for n in range(1, 8)]
        lines = [float(slow.between(line - reach, line + reach).power.sum()) for line, reach in reach_hz]
        # Hum shows at the mains frequency or, rectified, at twice that. A lone higher line is a layer rhythm.
        if sum(lines) > MAX_HUM_SHARE and sum(lines[:2]) > 0.2 * sum(lines):
            return hum_dominates(min(sum(lines), 1), mains_hz)
    return None


def hum_dominates(share: float, mains_hz: int) -> Problem:
    return Problem("mains-hum", f"{share:.0%} of the power is {mains_hz} Hz hum; check probe and grounding")


def is_coloured(noise: Floats, rate_hz: float) -> bool:
    """Whether noise falls off above 10 kHz, as a sensor's floor does not. The sum of many busy GPUs is Gaussian too.

    The density falls by 2 dB there for a measured idle H200, and by 11 dB or more for its measured AI work.
    """
    rows = frames(noise, max(round(rate_hz / 250), 1))
    if rate_hz < 2 * _FLOOR_BANDS_HZ[-1] or not len(rows):
        return False
    spectrum = mean_periodogram(rows[:: max(len(rows) // 64, 1)], rate_hz)
    lower, upper = (spectrum.between(*band).power.mean() for band in pairwise(_FLOOR_BANDS_HZ))
    return bool(lower > _MAX_FLOOR_FALL * upper)


def is_gaussian(samples: Floats, level: float = 0.0, scale: float = 1.0) -> bool:
    """Whether samples have the quantiles of a Gaussian with this mean and standard deviation."""
    picks = np.sort(samples[:: max(len(samples) // 20_000, 1) | 1])  # an odd step keeps step with no frame
    return bool(np.abs((picks[(_SHARES * len(picks)).astype(int)] - level) / scale - _GAUSSIAN).max() <= 0.12)


def has_no_rhythm(loudness: Floats) -> bool:
    """Whether a 2 ms envelope is as uncorrelated as that of noise, which reaches about 0.1.

    Every measured language model has an autocorrelation of 0.24 or more. A measured idle H200 has 0.2 at one frame.
    """
    if len(loudness) <= 100:
        return False
    centred = loudness - loudness.mean()
    if centred[1:] @ centred[:-1] > _MAX_NEAR_CORRELATION * (centred @ centred):  # which settles it for most work
        return False
    correlation = autocorrelation(loudness)
    return float(correlation[10:].max()) < 0.15 and float(correlation[1:10].max()) < _MAX_NEAR_CORRELATION
