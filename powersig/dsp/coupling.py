"""Make a DC-coupled probe look like the Rogowski coil that the measured corpus was recorded with."""

import numpy as np

from powersig.dsp.spectrum import Spectrum
from powersig.trace import Floats

COIL_CORNER_HZ = 34.0

# Load steps seen through the coil leave about 9% of their power below 5 Hz, and the measured H200 traces hold under
# 6% even below 34 Hz. The mean is no guide: an amplifier's offset must not change a feature.
_SLOW_HZ = 5.0
_SLOW_SHARE = 0.2


def passes_dc(slow: Spectrum, variance: float) -> bool:
    """Whether a window holds more slow power than could have come through the coil."""
    return bool(slow.between(0, _SLOW_HZ).power.sum() > _SLOW_SHARE * variance)


def high_pass(samples: Floats, rate_hz: float) -> Floats:
    """Apply the coil's first-order high-pass, settled on the level at which the samples start."""
    settle = round(rate_hz * 0.1)  # 21 time constants, so that the end does not wrap round into the start
    size = -(-(len(samples) + settle) // 16384) * 16384
    level = samples[: round(rate_hz / COIL_CORNER_HZ / (2 * np.pi)) + 1].mean()
    response = 1j * np.fft.rfftfreq(size, 1 / rate_hz)
    response /= response + COIL_CORNER_HZ
    return np.fft.irfft(np.fft.rfft(samples - level, size) * response, size)[: len(samples)].astype(samples.dtype)
