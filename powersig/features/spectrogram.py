"""A spectrogram on a logarithmic frequency axis, and how it changes over a window."""

from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from powersig.trace import Floats

POINTS = 2048  # 51 ms at 40 kS/s: within one pass of a large model, and fine enough for the lowest octave
_LOWEST_HZ = 62.5
OCTAVES = 8
_FLOOR = 1e-6  # of the mean power, so that a band with next to nothing in it does not swing widely


@lru_cache(maxsize=2)
def octave_bank(rate_hz: float) -> Floats:
    """Triangles over log frequency as rows, centred on 62.5 Hz to 8 kHz. The last falls to nothing at 16 kHz."""
    # `librosa.filters` takes seconds to import, and its mel bank is linear below 1 kHz, where the layer rhythms are.
    import librosa

    corners = np.log2(librosa.cqt_frequencies(OCTAVES + 2, fmin=_LOWEST_HZ / 2, bins_per_octave=1))
    bins = np.log2(np.maximum(librosa.fft_frequencies(sr=rate_hz, n_fft=POINTS), 1))
    return np.array([np.interp(bins, corners[n : n + 3], (0, 1, 0)) for n in range(OCTAVES)])


def octave_spectrogram(samples: Floats, rate_hz: float) -> Floats:
    """The power in each octave, unscaled, with a row for each half-overlapping Hann frame."""
    padded = np.pad(samples, (0, max(POINTS - len(samples), 0)))
    spectra = np.fft.rfft(sliding_window_view(padded, POINTS)[:: POINTS // 2] * np.hanning(POINTS))
    return np.asarray((spectra.real**2 + spectra.imag**2) @ octave_bank(rate_hz).T)


def spectrogram_statistics(power: Floats) -> list[float]:
    """Each octave's share, each octave's swing, and the swing and the flux of the spectrum's shape.

    A swing is the standard deviation of log10 power over time. The shape is what is left once each frame's mean over
    the octaves is taken out, and its flux is the RMS change from frame to frame.
    """
    levels = np.log10(power / power.mean() + _FLOOR)
    shape = levels - levels.mean(axis=1, keepdims=True)
    flux = float(np.sqrt(np.mean(np.diff(shape, axis=0) ** 2))) if len(shape) > 1 else 0.0
    shares = power.sum(axis=0) / power.sum()
    return [*shares.tolist(), *levels.std(axis=0).tolist(), float(np.sqrt(shape.var(axis=0).mean())), flux]
