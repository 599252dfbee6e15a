"""Fast handling of float16, the type of the public H200 traces. NumPy converts and compares it one value at a time."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from powersig.trace import Floats

_SIGN_AND_BODY = np.int32(-0x70002000)  # 0x8FFFE000
_EXPONENT_SHIFT = np.float32(2.0**112)
_EXPONENT = 0x7C00  # all ones in NaN and the infinities
_PASS, _PIECE = 8, 128  # outputs that are summed together, and outputs whose samples are widened together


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
    return bool(samples.view(np.int16).max() < _EXPONENT and samples.view(np.uint16).max() < 0x8000 | _EXPONENT)


def _decimate(bits: NDArray[np.int16], even: Floats, odd: Floats, step: int, wide: Floats, out: Floats) -> None:
    """Fill `out` with the product of the taps with every `step`-th run of samples. `wide` is room to work in.

    Loads bound the speed. So a piece is widened where it stays in the cache, a pair of outputs shares each load of
    samples, as `odd` holds the `even` taps a step later, and four pairs share each load of taps.
    """
    for first in range(0, len(out), _PIECE):
        part = out[first : first + _PIECE]
        piece = bits[first * step : (first + len(part) - 2) * step + len(even)]
        for k in range(len(piece)):
            value = np.int32((piece[k] << 13) & _SIGN_AND_BODY).view(np.float32) * _EXPONENT_SHIFT
            wide[k] = np.float32(np.nan) if piece[k] & _EXPONENT == _EXPONENT else value
        for n in range(0, len(part), _PASS):
            a, b, c, d = wide[n * step :], wide[(n + 2) * step :], wide[(n + 4) * step :], wide[(n + 6) * step :]
            a0 = a1 = b0 = b1 = c0 = c1 = d0 = d1 = np.float32(0)
            for k in range(len(even)):
                a0, a1 = a0 + a[k] * even[k], a1 + a[k] * odd[k]
                b0, b1 = b0 + b[k] * even[k], b1 + b[k] * odd[k]
                c0, c1 = c0 + c[k] * even[k], c1 + c[k] * odd[k]
                d0, d1 = d0 + d[k] * even[k], d1 + d[k] * odd[k]
            for k, total in enumerate((a0, a1, b0, b1, c0, c1, d0, d1)):
                part[n + k] = total


@cache
def _compiled_decimate() -> Callable[..., None]:
    """numba is imported only here, and compiles only until the result is in its cache."""
    import numba
    from numba.core.runtime.nrt import rtsys

    # Free sums let it use vectors. Full `fastmath` would also let it assume that there is no NaN.
    options: dict[str, Any] = {"fastmath": {"reassoc", "contract"}, "nogil": True}
    bits, floats = numba.types.Array(numba.int16, 1, "C", readonly=True), numba.float32[::1]
    signature = (bits, floats, floats, numba.intp, floats, floats)
    loop: Any
    try:
        loop = numba.njit(_decimate, cache=True, **options)
        # Before it reads its cache, numba imports all of its compiler and scipy.linalg, which takes as long as the rest
        # of `classify`. This loop needs only the runtime. If these private names change, the start is merely slower.
        with suppress(AttributeError):
            rtsys.initialize(loop.targetctx)
            loop._cache.load_overload = loop._cache._load_overload
            loop.compile(signature)
            loop.disable_compile()
    except (OSError, RuntimeError):  # there is no folder for the cache, or it is full
        loop = numba.njit(signature, **options)(_decimate)
    return cast("Callable[..., None]", loop)


class HalfDecimator:
    """Filter float16 samples with centred taps, more than `step` and odd in number, and keep every `step`-th.

    On a paper-size trace this is about four times as fast as `widen` and a matrix product.
    """

    def __init__(self, taps: Floats, step: int) -> None:
        length = -(-(len(taps) + step) // 32) * 32  # the samples that a pair of outputs reads, in whole vectors
        self._step, self._reach = step, length + (_PASS - 2) * step  # and those that a pass reads
        # Loads that straddle two cache lines run at half the speed.
        room = np.zeros(3 * length + _PIECE * step + 16, np.float32)
        self._even, self._odd, self._wide = np.split(room[-room.ctypes.data % 64 // 4 :], [length, 2 * length])
        self._even[: len(taps)] = self._odd[step : step + len(taps)] = taps
        self._held: Floats = np.zeros(len(taps) // 2, np.float16)
        self.lag = 2 * self._reach  # this many zeros bring out all that is owed

    def push(self, samples: Floats) -> Floats:
        samples = np.require(samples, np.float16, ("C_CONTIGUOUS", "ALIGNED"))
        # Only the seam with the held samples is copied. The rest of the block is filtered where it lies.
        seam = np.concatenate([self._held, samples[: self._reach]])
        head = self._filter(seam)
        skip = len(head) * self._step - len(self._held)
        if len(samples) <= self._reach:
            self._held = seam[len(head) * self._step :]
            return head
        body = self._filter(samples[skip:])
        self._held = samples[skip + len(body) * self._step :].copy()
        return np.concatenate([head, body])

    def push_if_finite(self, samples: Floats) -> Floats | None:
        """Take no samples unless all are finite. One that is not spoils an output, and those are far fewer to check."""
        held, filtered = self._held, self.push(samples)
        if np.isfinite(filtered).all() and np.isfinite(self._held).all():
            return filtered
        self._held = held
        return None

    def _filter(self, samples: Floats) -> Floats:
        out = np.empty(_PASS * max((len(samples) - self._reach) // (_PASS * self._step) + 1, 0), np.float32)
        _compiled_decimate()(samples.view(np.int16), self._even, self._odd, self._step, self._wide, out)
        return out
