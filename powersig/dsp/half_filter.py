"""A decimating filter that reads float16 directly, compiled for this processor on first use.

Converting a paper-size trace in NumPy and then filtering it takes about twice as long as this one loop.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from powersig.dsp.machine_code import address_of, processor
from powersig.trace import Floats

# Loads bound the speed, so a pair of outputs shares each converted sample, and four pairs share each load of taps.
_PAIRS = 4
_WIDEST = 16  # lanes; without AVX-512 there are registers for only half as many

# Each pass makes eight outputs. Pair P begins `advance` samples after the one before, and its output J is
# sum(taps[J, k] * x[k]) over `length` samples. The taps are stored L lanes at a time, output by output.
# A line is repeated for each P and J that it holds.
_SOURCE = """
define void @decimate(ptr %samples, ptr %taps, ptr %out, i64 %pairs, i64 %length, i64 %advance) {
entry:
  br label %pass
pass:
  %n = phi i64 [0, %entry], [%next_n, %store]
  %nP = add i64 %n, P
  %firstP = mul i64 %nP, %advance
  %xP = getelementptr half, ptr %samples, i64 %firstP
  br label %products
products:
  %k = phi i64 [0, %pass], [%next_k, %products]
  %sumPJ = phi <L x float> [zeroinitializer, %pass], [%next_sumPJ, %products]
  %taps_at = getelementptr [2 x float], ptr %taps, i64 %k
  %weights_atJ = getelementptr <L x float>, ptr %taps_at, i64 J
  %weightsJ = load <L x float>, ptr %weights_atJ, align 4
  %x_atP = getelementptr half, ptr %xP, i64 %k
  %narrowP = load <L x half>, ptr %x_atP, align 1
  %wideP = fpext <L x half> %narrowP to <L x float>
  %productPJ = fmul contract <L x float> %wideP, %weightsJ
  %next_sumPJ = fadd contract <L x float> %sumPJ, %productPJ
  %next_k = add i64 %k, L
  %more_taps = icmp ult i64 %next_k, %length
  br i1 %more_taps, label %products, label %store
store:
  {totals}
  %out_at = getelementptr [2 x float], ptr %out, i64 %n
  store <8 x float> %totals, ptr %out_at, align 4
  %next_n = add i64 %n, 4
  %more_pairs = icmp ult i64 %next_n, %pairs
  br i1 %more_pairs, label %pass, label %done
done:
  ret void
}
"""


def _totals(lanes: int) -> str:
    """Add up the lanes of all eight sums together, which takes half the steps of doing so for each."""
    sums, lines = [f"%next_sum{pair}{output}" for pair in range(_PAIRS) for output in range(2)], list[str]()

    def added(one: str, other: str, places: list[int], apart: int) -> str:
        name, kind = f"%tree{len(lines)}", f"<{len(places)} x float>"
        for side, shift in (("a", 0), ("b", apart)):
            mask = f"<{len(places)} x i32> <{', '.join(f'i32 {place + shift}' for place in places)}>"
            lines.append(f"{name}{side} = shufflevector <{lanes} x float> {one}, <{lanes} x float> {other}, {mask}")
        lines.append(f"{name} = fadd {kind} {name}a, {name}b")
        return name

    if lanes > 8:
        sums, lanes = [added(each, each, list(range(8)), 8) for each in sums], 8
    # Shuffles within each half of a vector are the cheap ones, so the halves are added last.
    for places, apart in [([0, 2, 8, 10, 4, 6, 12, 14], 1)] * 2 + [([0, 1, 2, 3, 8, 9, 10, 11], 4)]:
        sums = [added(one, other, places, apart) for one, other in zip(sums[::2], sums[1::2], strict=True)]
    return "\n".join(lines).replace(sums[0], "%totals")


class Loop(NamedTuple):
    """A compiled loop, and the width of its vectors."""

    run: Callable[..., None]
    lanes: int


@cache
def compiled_loop(lanes: int | None = None) -> Loop | None:
    """By default its `lanes` suit the processor. None where it cannot be made, and the caller uses BLAS instead."""
    host = processor()
    # Without these instructions LLVM would call a library function that is not linked in.
    if host is None or not (host.features.get("f16c") or platform.machine().lower() in ("aarch64", "arm64")):
        return None
    # Zen 4 works through 512 bits in two halves, and is measurably faster on narrow vectors.
    is_wide = host.features.get("avx512f") and host.name != "znver4"
    lanes = lanes or (_WIDEST if is_wide else _WIDEST // 2)
    lines = (
        line.replace("P", str(pair)).replace("J", str(output))
        for line in _SOURCE.replace("L", str(lanes)).splitlines()
        for pair in range(_PAIRS if "P" in line else 1)
        for output in range(2 if "J" in line else 1)
    )
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)
    source = "\n".join(lines).replace("{totals}", _totals(lanes))
    return Loop(signature(address_of("decimate", source, host)), lanes)


class HalfDecimator:
    """Filter float16 samples with centred taps, more than `step` and odd in number, and keep every `step`-th."""

    def __init__(self, loop: Loop, taps: Floats, step: int) -> None:
        self._loop, self._step = loop.run, step
        self._length = -(-(len(taps) + step) // loop.lanes) * loop.lanes  # the samples that one pair reads
        self._reach = self._length + 2 * (_PAIRS - 1) * step  # and one pass
        shifted = np.zeros((2, self._length))
        shifted[0, : len(taps)] = shifted[1, step : step + len(taps)] = taps
        # Loads that straddle two cache lines run at half the speed.
        room = np.empty(shifted.size + _WIDEST, np.float32)
        self._taps = room[-room.ctypes.data % 64 // room.itemsize :][: shifted.size]
        self._taps[:] = shifted.reshape(2, -1, loop.lanes).swapaxes(0, 1).ravel()
        self._taps_address = self._taps.ctypes.data
        self._held: Floats = np.zeros(len(taps) // 2, np.float16)
        self.lag = 2 * self._reach  # this many zeros bring out all that is owed

    def push(self, samples: Floats) -> Floats:
        samples = np.ascontiguousarray(samples, np.float16)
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
        advance = 2 * self._step
        pairs = _PAIRS * max((len(samples) - self._reach) // (_PAIRS * advance) + 1, 0)
        out = np.empty(2 * pairs, np.float32)
        if pairs:
            self._loop(samples.ctypes.data, self._taps_address, out.ctypes.data, pairs, self._length, advance)
        return out
