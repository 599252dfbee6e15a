"""Streamed, anti-aliased resampling between any two rates.

Each filter is a banded matrix product, so BLAS does the work, but for the first on fast float16 samples, which numba
compiles. No library fits: `resample_poly` is not streamed and is many times slower (benchmarks/speed.py), and soxr's
filter is not the one that the measured features were made with.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.compiled import compiled
from powersig.dsp.numerics import HALF_EXPONENT, HALF_SCALE, HALF_SIGN_AND_BODY, all_finite, widen, working_type
from powersig.trace import Floats

_MAX_PHASES = 4096
_PASS, _PIECE = 8, 128  # outputs of the float16 filter that are summed together, and whose samples are widened together


@dataclass(frozen=True)
class LowPass:
    """A Kaiser-windowed sinc that is 6 dB down at `cutoff_hz` and reaches `half_width_s` to either side."""

    cutoff_hz: float
    half_width_s: float
    beta: float

    @classmethod
    def between(cls, pass_hz: float, stop_hz: float, attenuation_db: float) -> "LowPass":
        """Design a filter from its band edges by Kaiser's formulas, which hold above 50 dB."""
        length_s = (attenuation_db - 7.95) / (2.285 * 2 * math.pi * (stop_hz - pass_hz))
        return cls((pass_hz + stop_hz) / 2, length_s / 2, 0.1102 * (attenuation_db - 8.7))

    def weights(self, lag_s: Floats) -> Floats:
        """The impulse response, unscaled."""
        inside = 1 - (lag_s / self.half_width_s) ** 2
        near = inside > 0
        weights = np.zeros(lag_s.shape)
        weights[near] = np.sinc(2 * self.cutoff_hz * lag_s[near]) * np.i0(self.beta * np.sqrt(inside[near]))
        return weights


@lru_cache(maxsize=8)
def _bands(rate_hz: float, ratio: Fraction, low_pass: LowPass, dtype: np.dtype[Any]) -> tuple[Floats, int, int, int]:
    """One period of a polyphase filter: its matrices, the inputs that it takes, a step and a lead.

    The outputs come in small groups. Group g is the product of `matrices[g]` with the inputs from `g * step` on,
    where the input has been delayed by `lead` samples.
    """
    lead = math.ceil(low_pass.half_width_s * rate_hz)
    # Wide groups suit BLAS, but each further output in a group adds `ratio` rows that are mostly zeros.
    # A group also has to span a whole input, or the groups would not advance.
    group = 8 if ratio >= 4 else max(16, math.ceil(1 / ratio))
    step = math.floor(group * ratio)
    for periods in count(1):
        inputs, groups = periods * ratio.numerator, math.ceil(periods * ratio.denominator / group)
        span = math.ceil((groups * group - 1) * ratio) - (groups - 1) * step + 2 * lead + 1
        if inputs >= span:  # BLAS takes rows in place only if they do not overlap
            break
    centres = np.arange(groups * group).reshape(groups, 1, group) * float(ratio) + lead
    taps = np.arange(groups).reshape(groups, 1, 1) * step + np.arange(span).reshape(1, span, 1)
    matrices = low_pass.weights((taps - centres) / rate_hz)
    # With a gain of exactly one in every phase, an offset stays an offset and does not become a tone.
    matrices /= matrices.sum(axis=1, keepdims=True)
    return matrices.astype(dtype), inputs, step, lead


class _Polyphase:
    """A polyphase filter with its unconsumed input. Beyond both ends the input counts as zero."""

    def __init__(self, rate_hz: float, ratio: Fraction, low_pass: LowPass, dtype: np.dtype[Any]) -> None:
        self._matrices, self._inputs, self._step, self._held = _bands(rate_hz, ratio, low_pass, dtype)
        groups, span, group = self._matrices.shape
        self._outputs, self._reach = int(self._inputs / ratio), (groups - 1) * self._step + span
        self.lag = self._reach + self._inputs  # this many zeros bring out all that is owed
        # OpenBLAS is three times as fast on products of under a million steps, and such pieces stay in the cache.
        self._piece = max(min(900_000 // (span * group) * self._inputs, 1 << 17), 8 * self._inputs)
        self._buffer = np.zeros(self._reach + self._piece, dtype)

    def push(self, samples: Floats) -> Floats:
        firsts = range(0, max(len(samples), 1), self._piece)
        return np.concatenate([self._filter(samples[first : first + self._piece]) for first in firsts])

    def _filter(self, samples: Floats) -> Floats:
        buffer, size, (groups, span, group) = self._buffer, self._held + len(samples), self._matrices.shape
        widen(samples, buffer[self._held : size])
        periods = max((size - self._reach) // self._inputs + 1, 0)
        strides = [each * buffer.itemsize for each in (self._step, self._inputs, 1)]
        rows = np.ndarray((groups, periods, span), buffer.dtype, buffer, strides=strides)
        out = np.empty((periods, groups, group), buffer.dtype)
        np.matmul(rows, self._matrices, out=out.transpose(1, 0, 2))
        self._held = size - periods * self._inputs
        buffer[: self._held] = buffer[size - self._held : size]
        return out.reshape(periods, groups * group)[:, : self._outputs].ravel()


@compiled
def _decimate(bits: NDArray[np.int16], even: Floats, odd: Floats, step: int, wide: Floats, out: Floats) -> None:
    """Fill `out` with the product of the taps with every `step`-th run of samples. `wide` is room to work in.

    Loads bound the speed. So a piece is widened where it stays in the cache, a pair of outputs shares each load of
    samples, as `odd` holds the `even` taps a step later, and four pairs share each load of taps.
    """
    for first in range(0, len(out), _PIECE):
        part = out[first : first + _PIECE]
        piece = bits[first * step : (first + len(part) - 2) * step + len(even)]
        for k in range(len(piece)):
            value = np.int32((piece[k] << 13) & HALF_SIGN_AND_BODY).view(np.float32) * HALF_SCALE
            wide[k] = np.float32(np.nan) if piece[k] & HALF_EXPONENT == HALF_EXPONENT else value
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
        """Unless all samples are finite, this takes none and raises FloatingPointError."""
        samples = np.require(samples, np.float16, ("C_CONTIGUOUS", "ALIGNED"))
        # Only the seam with the held samples is copied. The rest of the block is filtered where it lies.
        out, left = self._filter(np.concatenate([self._held, samples[: self._reach]]))
        if len(samples) > self._reach:
            body, left = self._filter(samples[self._reach - len(left) :])
            out = np.concatenate([out, body])
        # A sample that is not finite spoils an output, and those are far fewer to check.
        if not (np.isfinite(out).all() and np.isfinite(left).all()):
            raise FloatingPointError
        self._held = left.copy()
        return out

    def _filter(self, samples: Floats) -> tuple[Floats, Floats]:
        """The outputs of whole passes, and the samples that later ones need."""
        out = np.empty(_PASS * max((len(samples) - self._reach) // (_PASS * self._step) + 1, 0), np.float32)
        bits = samples.view(np.int16)
        bits.flags.writeable = False  # else a mapped file and a copy would each need their own machine code
        _decimate(bits, self._even, self._odd, self._step, self._wide, out)
        return out, samples[len(out) * self._step :]


def _coarse_factor(ratio: float) -> int:
    """Choose a whole factor that leaves about twice the wanted rate, and if possible an exact, simple remainder."""
    most = int(ratio / 1.9)
    if most < 3:
        return 1
    if most > 512:
        return 50  # and then again: a filter's memory grows with its factor

    def phases(factor: int) -> float:
        rest = Fraction(ratio / factor).limit_denominator(_MAX_PHASES)
        return max(rest.denominator, 64) if math.isclose(rest, ratio / factor, rel_tol=1e-12) else math.inf

    return min(range(most, max(most * 3 // 4, most - 64) - 1, -1), key=phases)


class Resampler:
    """Resample a stream of finite samples. The output does not depend on how the input is cut into blocks.

    Output n stands at time n / `rate_hz`. That rate is the wanted one, or within about 1e-4 of it where the ratio is
    no simple fraction. The few outputs at either end whose filter would reach past the data mirror their neighbours:
    padding the input instead would let an offset or an out-of-band tone ring there.

    `low_pass` defaults to a cut at the lower of the two Nyquist rates, and then equal rates pass unchanged.
    """

    def __init__(self, input_rate_hz: float, output_rate_hz: float, low_pass: LowPass | None = None) -> None:
        self._plan: list[tuple[float, Fraction, LowPass]] = []
        # Only what would fold into the final band has to go in the coarse stages, so their filters can be short.
        # They are as deep as the final one: Kaiser's beta is 0.11 for each decibel.
        depth_db = 76 if low_pass is None else max(low_pass.beta / 0.1102 + 8.7, 76)
        middle_hz, factor = input_rate_hz, 1
        while (step := _coarse_factor(middle_hz / output_rate_hz)) > 1:
            coarse = LowPass.between(0.45 * output_rate_hz, middle_hz / step - 0.5 * output_rate_hz, depth_db)
            self._plan.append((middle_hz, Fraction(step), coarse))
            middle_hz, factor = middle_hz / step, factor * step
        ratio = Fraction(middle_hz / output_rate_hz).limit_denominator(_MAX_PHASES)
        if ratio == 0:
            raise ValueError(f"cannot raise a rate from {input_rate_hz:g} to {output_rate_hz:g} S/s")
        self.rate_hz = middle_hz / float(ratio)
        if low_pass is not None or ratio != 1:
            # The slope of `resample_poly`'s default filter (0.7 dB at 0.9 Nyquist, 23 dB at 1.1), 80 dB deep.
            lower_hz = min(middle_hz, output_rate_hz)
            self._plan.append((middle_hz, ratio, low_pass or LowPass(lower_hz / 2, 12.8 / lower_hz, 8.0)))
        reach_s = sum(each.half_width_s + 1 / rate_hz for rate_hz, _, each in self._plan)
        self._edge = math.ceil(reach_s * self.rate_hz)
        self._stages: list[_Polyphase | HalfDecimator] = []
        self._pending: Floats = np.empty(0, np.float32)
        self._ratio, self._started = factor * ratio, False
        self._received = self._sent = 0

    def push(self, samples: Floats) -> Floats:
        """Take the next samples and return the output that is ready, which may be none."""
        if not self._plan:
            return widen(samples)
        self._stages, filtered = self._stages or self._stages_for(samples), samples
        for stage in self._stages:
            filtered = stage.push(filtered)
        ready = self._join(filtered)
        # The end is mirrored from the last sound outputs, so those wait too.
        ready, self._pending = np.split(ready, [len(ready) - 2 * self._edge - 1 if self._started else 0])
        self._received, self._sent = self._received + len(samples), self._sent + len(ready)
        return ready

    def push_if_finite(self, samples: Floats) -> Floats | None:
        """The same for samples that may not all be finite. If they are not, nothing is taken and this gives None."""
        checks_itself = self._stages and isinstance(self._stages[0], HalfDecimator)
        try:
            return self.push(samples) if checks_itself or all_finite(samples) else None
        except FloatingPointError:
            return None

    def whole(self, samples: Floats) -> Floats:
        """Resample all samples at once."""
        return np.concatenate([self.push(samples), self.finish()])

    def _stages_for(self, samples: Floats) -> list[_Polyphase | HalfDecimator]:
        """The stages are made when the first samples show their type."""
        (rate_hz, ratio, low_pass), dtype = self._plan[0], working_type(samples)
        if samples.dtype != np.float16 or ratio.denominator > 1 or ratio < 8:
            return [_Polyphase(*each, dtype) for each in self._plan]
        lead = math.ceil(low_pass.half_width_s * rate_hz)
        taps = low_pass.weights(np.arange(-lead, lead + 1) / rate_hz)
        return [HalfDecimator(taps / taps.sum(), int(ratio)), *(_Polyphase(*each, dtype) for each in self._plan[1:])]

    def finish(self) -> Floats:
        """Return the rest of the output. The resampler cannot be used afterwards."""
        samples = self._pending[:0]
        for stage in self._stages:
            samples = stage.push(np.concatenate([samples, np.zeros(stage.lag, samples.dtype)]))
        owed = math.ceil(self._received / self._ratio) - self._sent
        rest, edge = self._join(samples[: owed - len(self._pending)]), self._edge
        if self._started and edge:
            rest[-edge:] = rest[-2 * edge - 1 : -edge - 1][::-1]
        return rest

    def _join(self, samples: Floats) -> Floats:
        joined, edge = np.concatenate([self._pending, samples]), self._edge
        if not self._started and len(joined) > 3 * edge:
            joined[:edge] = joined[edge + 1 : 2 * edge + 1][::-1]
            self._started = True
        return joined
