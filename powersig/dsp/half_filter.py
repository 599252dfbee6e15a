"""A decimating filter that reads float16 directly, compiled for this processor on first use.

Converting a paper-size trace in NumPy and then filtering it takes about twice as long as this one loop. It is written
for llvmlite, which is ready in a tenth of a second; numba would make the same loop but takes half a second to start.
"""

import ctypes
import platform
from collections.abc import Callable
from functools import cache

import numpy as np

from powersig.trace import Floats

_LANES = 16
_TOGETHER = 4  # outputs that share each converted sample, as converting costs more than multiplying

# Each pass moves `advance` samples on and makes four outputs, out[n + j] = sum(taps[j, k] * x[k]) over `length`
# samples. The taps are stored 16 at a time, output by output. A line with a # is repeated for each of the outputs.
_SOURCE = """
declare float @llvm.vector.reduce.fadd.v16f32(float, <16 x float>)
define void @decimate(ptr %samples, ptr %taps, ptr %out, i64 %passes, i64 %length, i64 %advance) {
entry:
  br label %pass
pass:
  %n = phi i64 [0, %entry], [%next_n, %store]
  %first = mul i64 %n, %advance
  %x = getelementptr half, ptr %samples, i64 %first
  br label %products
products:
  %k = phi i64 [0, %pass], [%next_k, %products]
  %sum# = phi <16 x float> [zeroinitializer, %pass], [%next_sum#, %products]
  %x_at = getelementptr half, ptr %x, i64 %k
  %narrow = load <16 x half>, ptr %x_at, align 1
  %wide = fpext <16 x half> %narrow to <16 x float>
  %taps_at = getelementptr [4 x float], ptr %taps, i64 %k
  %weights_at# = getelementptr <16 x float>, ptr %taps_at, i64 #
  %weights# = load <16 x float>, ptr %weights_at#, align 4
  %product# = fmul contract <16 x float> %wide, %weights#
  %next_sum# = fadd contract <16 x float> %sum#, %product#
  %next_k = add i64 %k, 16
  %more_taps = icmp ult i64 %next_k, %length
  br i1 %more_taps, label %products, label %store
store:
  %total# = call reassoc float @llvm.vector.reduce.fadd.v16f32(float -0.0, <16 x float> %next_sum#)
  %out# = getelementptr [4 x float], ptr %out, i64 %n, i64 #
  store float %total#, ptr %out#, align 4
  %next_n = add i64 %n, 1
  %more_passes = icmp ult i64 %next_n, %passes
  br i1 %more_passes, label %pass, label %done
done:
  ret void
}
"""


@cache
def compiled_loop() -> tuple[Callable[..., None], object] | None:
    """The loop and the engine that owns its memory. None where it cannot be made, and the caller uses BLAS instead."""
    try:
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        features = llvm.get_host_cpu_features()
        # Without these instructions LLVM would call a library function that is not linked in.
        if not features.get("f16c") and platform.machine().lower() not in ("aarch64", "arm64"):
            return None
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features.flatten(), jit=True)
        lines = (
            line.replace("#", str(n)) for line in _SOURCE.splitlines() for n in range(_TOGETHER if "#" in line else 1)
        )
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly("\n".join(lines)), machine)
        engine.finalize_object()
    except (ImportError, OSError, RuntimeError):
        return None
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3)
    return signature(engine.get_function_address("decimate")), engine


class HalfDecimator:
    """Filter float16 samples with centred taps, more than `step` and odd in number, and keep every `step`-th."""

    def __init__(self, loop: Callable[..., None], taps: Floats, step: int) -> None:
        self._loop, self._step = loop, step
        self._reach = -(-(len(taps) + (_TOGETHER - 1) * step) // _LANES) * _LANES  # the samples that one pass reads
        shifted = np.zeros((_TOGETHER, self._reach))
        for n in range(_TOGETHER):
            shifted[n, n * step : n * step + len(taps)] = taps
        # Loads that straddle two cache lines run at half the speed.
        room = np.empty(shifted.size + _LANES, np.float32)
        self._taps = room[-room.ctypes.data % 64 // room.itemsize :][: shifted.size]
        self._taps[:] = shifted.reshape(_TOGETHER, -1, _LANES).swapaxes(0, 1).ravel()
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

    def _filter(self, samples: Floats) -> Floats:
        advance = _TOGETHER * self._step
        passes = max((len(samples) - self._reach) // advance + 1, 0)
        out = np.empty(passes * _TOGETHER, np.float32)
        if passes:
            self._loop(samples.ctypes.data, self._taps_address, out.ctypes.data, passes, self._reach, advance)
        return out
