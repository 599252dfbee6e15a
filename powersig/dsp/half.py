"""Fast handling of float16, the type of the public H200 traces. NumPy converts and compares it one value at a time."""

from typing import Any

import numpy as np

from powersig.trace import Floats

_SIGN_AND_BODY = np.int32(-0x70002000)  # 0x8FFFE000
_EXPONENT_SHIFT = np.float32(2.0**112)


def working_type(samples: Floats) -> np.dtype[np.floating[Any]]:
    """The narrowest type that computes quickly and loses nothing of these samples."""
    return np.dtype(np.float64 if samples.dtype.itemsize > 4 else np.float32)


def widen(samples: Floats, out: Floats | None = None) -> Floats:
    """Copy finite samples into their working type, exactly.

    A float16's exponent and mantissa, moved 13 bits up, spell a float32 that is 2**112 times too small.
    """
    if out is None:
        out = np.empty(samples.shape, working_type(samples))
    if samples.dtype != np.float16 or out.dtype != np.float32:
        np.copyto(out, samples)
        return out
    bits = out.view(np.int32)
    np.copyto(bits, samples.view(np.int16))
    bits <<= 13
    bits &= _SIGN_AND_BODY
    out *= _EXPONENT_SHIFT
    return out


def all_finite(samples: Floats) -> bool:
    """Whether a non-empty array holds neither NaN nor an infinity."""
    if samples.dtype != np.float16:
        return bool(np.isfinite(samples).all())
    # An exponent of all ones makes the largest signed integers if the sign is clear, the largest unsigned if set.
    return bool(samples.view(np.int16).max() < 0x7C00 and samples.view(np.uint16).max() < 0xFC00)
