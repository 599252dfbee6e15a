"""Streamed, anti-aliased resampling between any two rates.

Each filter is a banded matrix product, so BLAS does the work. No library fits:
`resample_poly` is not streamed and is many times slower (benchmarks/speed.py), and soxr's filter is not the one that
the measured features were made with.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache

import numpy as np

from powersig.dsp.half import HalfDecimator, all_finite, widen, working_type
from powersig.trace import Floats

_MAX_PHASES = 4096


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

    @classmethod
    def at_nyquist(cls, rate_hz: float) -> "LowPass":
        """The slope of `resample_poly`'s default filter (0.7 dB at 0.9 Nyquist, 23 dB at 1.1), 80 dB deep."""
        return cls(rate_hz / 2, 12.8 / rate_hz, 8.0)

    def weights(self, lag_s: Floats) -> Floats:
        """The impulse response, unscaled."""
        inside = 1 - (lag_s / self.half_width_s) ** 2
        near = inside > 0
        weights = np.zeros(lag_s.shape)
        weights[near] = np.sinc(2 * self.cutoff_hz * lag_s[near]) * np.i0(self.beta * np.sqrt(inside[near]))
        return weights


@dataclass(frozen=True)
class _Bands:
    """One period of a polyphase filter: `inputs` samples in and `outputs` out.

    The outputs come in small groups. Group g is the product of `matrices[g]` with the inputs from `g * step` on,
    where the input has been delayed by `lead` samples.
    """

    inputs: int
    outputs: int
    step: int
    lead: int
    matrices: Floats


@lru_cache(maxsize=8)
def _bands(rate_hz: float, ratio: Fraction, low_pass: LowPass, dtype: np.dtype[np.floating]) -> _Bands:
    lead = math.ceil(low_pass.half_width_s * rate_hz)
    # Wide groups suit BLAS, but each further output in a group adds `ratio` rows that are mostly zeros.
    # A group also has to span a whole input, or the groups would not advance.
    group = 8 if ratio >= 4 else max(16, math.ceil(1 / ratio))
    step = math.floor(group * ratio)
    periods = 1
    while True:
        inputs, outputs = periods * ratio.numerator, periods * ratio.denominator
        groups = math.ceil(outputs / group)
        span = math.ceil((groups * group - 1) * ratio) - (groups - 1) * step + 2 * lead + 1
        # BLAS takes rows in place only if they do not overlap.
        if inputs >= span:
            break
        periods += 1
    centres = np.arange(groups * group).reshape(groups, 1, group) * float(ratio) + lead
    taps = np.arange(groups).reshape(groups, 1, 1) * step + np.arange(span).reshape(1, span, 1)
    matrices = low_pass.weights((taps - centres) / rate_hz)
    # With a gain of exactly one in every phase, an offset stays an offset and does not become a tone.
    matrices /= matrices.sum(axis=1, keepdims=True)
    return _Bands(inputs, outputs, step, lead, matrices.astype(dtype))


class _Polyphase:
    """A polyphase filter with its unconsumed input. Beyond both ends the input counts as zero."""

    def __init__(self, bands: _Bands) -> None:
        self._bands = bands
        self._buffer = np.zeros(bands.lead, bands.matrices.dtype)
        self._held = bands.lead
        groups, span, group = bands.matrices.shape
        self._reach = (groups - 1) * bands.step + span
        self.lag = self._reach + bands.inputs  # this many zeros bring out all that is owed
        # OpenBLAS is three times as fast on products of under a million steps, and such pieces stay in the cache.
        self._piece = max(min(900_000 // (span * group) * bands.inputs, 1 << 17), 8 * bands.inputs)

    def push(self, samples: Floats) -> Floats:
        if len(samples) <= self._piece:
            return self._push(samples)
        return np.concatenate([self._push(samples[n : n + self._piece]) for n in range(0, len(samples), self._piece)])

    def _push(self, samples: Floats) -> Floats:
        bands, size = self._bands, self._held + len(samples)
        if size > len(self._buffer):
            grown = np.empty(size + self._reach, self._buffer.dtype)
            grown[: self._held] = self._buffer[: self._held]
            self._buffer = grown
        widen(samples, self._buffer[self._held : size])
        self._held = size
        periods = (size - self._reach) // bands.inputs + 1
        if periods <= 0:
            return np.empty(0, self._buffer.dtype)
        groups, span, group = bands.matrices.shape
        item = self._buffer.itemsize
        strides = (bands.step * item, bands.inputs * item, item)
        rows = np.ndarray((groups, periods, span), self._buffer.dtype, self._buffer, strides=strides)
        out = np.empty((periods, groups, group), self._buffer.dtype)
        np.matmul(rows, bands.matrices, out=out.transpose(1, 0, 2))
        self._held = size - periods * bands.inputs
        self._buffer[: self._held] = self._buffer[size - self._held : size]
        return out.reshape(periods, -1)[:, : bands.outputs].ravel()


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
            self._plan.append((middle_hz, ratio, low_pass or LowPass.at_nyquist(min(middle_hz, output_rate_hz))))
        reach_s = sum(each.half_width_s + 1 / rate_hz for rate_hz, _, each in self._plan)
        self._edge = math.ceil(reach_s * self.rate_hz)
        self._stages: list[_Polyphase | HalfDecimator] = []
        self._pending: Floats = np.empty(0, np.float32)
        self._started = False
        self._ratio = factor * ratio
        self._received = self._sent = 0

    def push(self, samples: Floats) -> Floats:
        """Take the next samples and return the output that is ready, which may be none."""
        if not self._plan:
            return widen(samples)
        return self._passed_on(self._first_stage(samples).push(samples), len(samples))

    def push_if_finite(self, samples: Floats) -> Floats | None:
        """The same for samples that may not all be finite. If they are not, nothing is taken and this gives None."""
        if self._plan and isinstance(first := self._first_stage(samples), HalfDecimator):
            filtered = first.push_if_finite(samples)
            return None if filtered is None else self._passed_on(filtered, len(samples))
        return self.push(samples) if all_finite(samples) else None

    def whole(self, samples: Floats) -> Floats:
        """Resample all samples at once."""
        return np.concatenate([self.push(samples), self.finish()])

    def _first_stage(self, samples: Floats) -> _Polyphase | HalfDecimator:
        """The stages are made when the first samples show their type."""
        if not self._stages:
            for rate_hz, ratio, low_pass in self._plan:
                if not self._stages and samples.dtype == np.float16 and ratio.denominator == 1 and ratio >= 8:
                    lead = math.ceil(low_pass.half_width_s * rate_hz)
                    taps = low_pass.weights(np.arange(-lead, lead + 1) / rate_hz)
                    self._stages.append(HalfDecimator(taps / taps.sum(), ratio.numerator))
                else:
                    self._stages.append(_Polyphase(_bands(rate_hz, ratio, low_pass, working_type(samples))))
        return self._stages[0]

    def _passed_on(self, samples: Floats, received: int) -> Floats:
        """Take the first stage's output through the others."""
        self._received += received
        for stage in self._stages[1:]:
            samples = stage.push(samples)
        ready = self._join(samples)
        # The end is mirrored from the last sound outputs, so those wait too.
        keep = 2 * self._edge + 1 if self._started else len(ready)
        self._pending = ready[len(ready) - keep :]
        self._sent += len(ready) - keep
        return ready[: len(ready) - keep]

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
