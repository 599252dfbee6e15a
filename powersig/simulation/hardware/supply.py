"""The GPU model: from a schedule to the current that the board draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import ndtri

from powersig.simulation.catalog import Gpu
from powersig.simulation.kernels import Kind, Schedule
from powersig.trace import Floats

RATE_HZ = 200_000.0
_BLOCK = 100_000
_SLOW = 10  # background noise is made at a tenth of the rate
# Poles at 25 Hz and 400 Hz with a zero between them: roughly the 1/f noise of an idle board, with unit variance.
_BACKGROUND = ([0.35, -0.336], [1, -1.874, 0.874944])
_CLOCK_MEMORY_S = 0.3


@dataclass(frozen=True)
class Current:
    """A board's supply current in amperes: `blocks` at `RATE_HZ`, and the regulator's line far above that.

    It is the same whichever sensor looks at it, so that one seed is one recording at any sample rate.
    """

    blocks: Callable[[], Iterator[Floats]]
    supply_v: float
    line_hz: float
    line_a: float


def supply_current(
    schedules: Callable[[], Iterable[Schedule]], gpu: Gpu, seed: np.random.SeedSequence, *, recorded: bool = False
) -> Current:
    """Follow a schedule through the loads of its kernels, the power cap and the supply's response."""
    amperes = gpu.peak_w / gpu.supply_v

    def blocks() -> Iterator[Floats]:
        rng = np.random.default_rng(seed)
        background, supply = streamed_filter(*_BACKGROUND), None
        for load, ripple in rasterise(_segments(schedules(), gpu, rng, recorded), RATE_HZ, _BLOCK):
            supply = supply or streamed_filter(*_response(gpu, amperes), level=float(load[0]))
            ripple *= uniform(rng, _BLOCK)  # the supply's low-pass makes it Gaussian
            load += ripple
            load += np.repeat(background(uniform(rng, _BLOCK // _SLOW)) * gpu.background_load, _SLOW)
            yield supply(load)

    return Current(blocks, gpu.supply_v, gpu.regulator_hz, gpu.regulator_load * amperes)


@lru_cache(maxsize=8)
def _response(gpu: Gpu, gain: float) -> tuple[Floats, Floats]:
    """The supply as a digital filter, with its poles and zeros where the analogue ones are."""
    resonance = np.roots([1, 1 / gpu.supply_q + 1e-4, 1]) * gpu.supply_hz  # never quite a double pole
    zeros, poles = [-gpu.supply_zero_hz, -gpu.bulk_hz * gpu.bulk_gain], [*resonance, -gpu.bulk_hz]
    above, below = (np.poly(np.exp(2 * np.pi * np.array(roots) / RATE_HZ)).real for roots in (zeros, poles))
    return above * gain * below.sum() / above.sum(), below


def _segments(
    schedules: Iterable[Schedule], gpu: Gpu, rng: np.random.Generator, recorded: bool
) -> Iterator[tuple[Floats, Floats]]:
    """For each stretch, the times at which its gaps and kernels end in turn, and rows of their load and ripple."""
    on_tensor_cores = np.array([kind in (Kind.MATRIX, Kind.ATTENTION) for kind in Kind])
    tails_s = np.where(on_tensor_cores, gpu.matrix_tail_s, gpu.memory_tail_s)
    ripples = np.where(on_tensor_cores, gpu.matrix_ripple, gpu.memory_ripple)
    ripples[Kind.TRANSFER] = 0
    wander = rng.standard_normal()
    for schedule in schedules:
        filled, span_s = _filled(schedule, gpu), schedule.span_s
        kept = np.exp(-span_s / _CLOCK_MEMORY_S)
        wander = kept * wander + np.sqrt(1 - kept**2) * rng.standard_normal()
        clock = _capped_clock(schedule, filled, span_s, gpu) * np.exp(gpu.clock_wander * wander)
        # The clock sets the pace of arithmetic and not of memory. Power goes as frequency times voltage squared.
        slowing = np.where((np.arange(len(Kind)) <= Kind.ARITHMETIC) & (not recorded), 1 / clock, 1)
        by_kind = np.stack([slowing, tails_s, _loads(gpu) * clock**3, ripples], axis=1)
        yield jitted(_lay_out)(schedule.kind, schedule.duration_s, schedule.gap_s, filled, by_kind, gpu.idle_load)


def _lay_out(
    kinds: NDArray[np.int8], duration_s: Floats, gap_s: Floats, filled: Floats, by_kind: Floats, idle_load: float
) -> tuple[Floats, Floats]:
    """A kernel's tail, in which the GPU is emptying, counts as part of a gap."""
    ends_s, levels, end_s = np.empty(2 * len(kinds)), np.empty((2, 2 * len(kinds)), np.float32), 0.0
    for n, kind in enumerate(kinds):
        slowing, longest_tail_s, load, ripple = by_kind[kind, 0], by_kind[kind, 1], by_kind[kind, 2], by_kind[kind, 3]
        own_s = slowing * duration_s[n]
        tail_s = min(longest_tail_s, own_s * 0.25)
        end_s += gap_s[n] + tail_s
        ends_s[2 * n], levels[0, 2 * n], levels[1, 2 * n] = end_s, idle_load, 0
        end_s += own_s - tail_s
        ends_s[2 * n + 1] = end_s
        levels[0, 2 * n + 1], levels[1, 2 * n + 1] = load * filled[n] + idle_load, ripple * filled[n]
    return ends_s, levels


def capped_span_s(schedule: Schedule, gpu: Gpu) -> float:
    """How long a stretch takes once the power cap has lowered the clock."""
    clock = _capped_clock(schedule, _filled(schedule, gpu), span_s := schedule.span_s, gpu)
    return span_s + float(schedule.duration_s[schedule.kind <= Kind.ARITHMETIC].sum()) * (1 / clock - 1)


def _filled(schedule: Schedule, gpu: Gpu) -> Floats:
    """The share of its kind's load that each kernel reaches. A short one never fills the GPU."""
    return schedule.duration_s / (schedule.duration_s + gpu.ramp_s)


def _loads(gpu: Gpu) -> Floats:
    """The load of each kind of kernel, above idle."""
    return np.array([getattr(gpu, f"{kind.name.lower()}_load") - gpu.idle_load for kind in Kind])


def _capped_clock(schedule: Schedule, filled: Floats, span_s: float, gpu: Gpu) -> float:
    """The share of the full clock at which a stretch's mean load stays within the power cap."""
    mean_load = (_loads(gpu).take(schedule.kind) * filled) @ schedule.duration_s / max(span_s, 1e-12)
    room = gpu.power_cap_w / gpu.peak_w - gpu.idle_load
    return float((room / mean_load) ** (1 / 3)) if mean_load > room else 1.0


def rasterise(stretches: Iterable[tuple[Floats, Floats]], rate_hz: float, size: int) -> Iterator[tuple[Floats, Floats]]:
    """Yield blocks of the load, averaged exactly over each sample, and of the ripple's size.

    Each stretch has the times at which its segments end, which are overwritten, and rows of their load and ripple.
    A gap of a microsecond is a fifth of a sample, and such gaps are all that a steady benchmark loop shows.
    """
    block, reached = np.zeros((2, size + 1), np.float32), 0.0
    for ends, (loads, ripples) in stretches:
        ends *= rate_hz
        ends += reached
        while len(ends):
            reached, done = jitted(_fill)(ends, loads, ripples, reached, *block)
            ends, loads, ripples = ends[done:], loads[done:], ripples[done:]
            if len(ends):
                yield block[0, :size], block[1, :size]
                block, reached = np.zeros_like(block), 0.0
                ends -= size


def _fill(
    ends: Floats, loads: Floats, ripples: Floats, start: float, load: Floats, ripple: Floats
) -> tuple[float, int]:
    """Add segments to a block that has one spare sample. Return how far they reach, and how many end within it.

    Places count in samples. A sample has the ripple of the segment that it ends in.
    """
    size = len(load) - 1
    for n in range(len(ends)):
        end = min(ends[n], size)
        first, last = int(start), int(end)
        load[first] += (min(end, first + 1) - start) * loads[n]
        ripple[first] = ripples[n]
        if last > first:
            for sample in range(first + 1, last):
                load[sample], ripple[sample] = loads[n], ripples[n]
            load[last] = (end - last) * loads[n]
        if end == size:
            return end, n
        start = end
    return start, len(ends)


def streamed_filter(above: ArrayLike, below: ArrayLike, level: float = 0.0) -> Callable[[Floats], Floats]:
    """The filter `above / below`, block after block. It starts as if the input had always been `level`."""
    from scipy import signal  # it takes most of a second to import

    state = level * signal.lfilter_zi(above, below)

    def filtered(samples: Floats) -> Floats:
        passed, state[:] = signal.lfilter(above, below, samples, zi=state)
        return np.asarray(passed, np.float32)

    return filtered


@cache
def jitted(loop: Callable[..., Any]) -> Callable[..., Any]:
    """A loop as machine code. numba takes half a second to import, so that waits until a trace is read."""
    from numba import njit

    compiled: Callable[..., Any] = njit(cache=True, boundscheck=True)(loop)
    return compiled


def _random_bits(rng: np.random.Generator, count: int) -> NDArray[np.uint16]:
    """Noise is made from 16 bits a sample, since NumPy's normal variates cost several times as much."""
    return rng.bit_generator.random_raw(-(-count // 4)).view(np.uint16)[:count]


@cache
def _quantiles() -> Floats:
    return np.asarray(ndtri((np.arange(1 << 16) + 0.5) / (1 << 16)), np.float32)


def gaussian(rng: np.random.Generator, count: int) -> Floats:
    """Noise of unit variance. The bits pick one of 65,536 quantiles, so the tails end at 4.3."""
    return _quantiles().take(_random_bits(rng, count))


def uniform(rng: np.random.Generator, count: int) -> Floats:
    """Cheaper still, for noise that is filtered afterwards."""
    return _random_bits(rng, count).view(np.int16) * np.float32(12**0.5 / (1 << 16))
