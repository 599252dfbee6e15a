"""The GPU model: from a schedule to the current that the board draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.loops import compiled
from powersig.simulation.noise import uniform
from powersig.simulation.raster import rasterise
from powersig.simulation.recursive import RecursiveFilter
from powersig.simulation.schedule import Kind, Schedule
from powersig.simulation.specs import Gpu
from powersig.trace import Floats

RATE_HZ = 200_000.0
_BLOCK = 100_000
_SLOW = 10  # background noise is made at a tenth of the rate
# Poles at 25 Hz and 400 Hz with a zero between them: roughly the 1/f noise of an idle board, with unit variance.
_BACKGROUND = ([0.35, -0.336], [1, -1.874, 0.874944])
_CLOCK_MEMORY_S = 0.3
_Kinds = NDArray[np.int8]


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
        background, supply = RecursiveFilter(*_BACKGROUND), None
        for load, ripple in rasterise(_segments(schedules(), gpu, rng, recorded), RATE_HZ, _BLOCK):
            supply = supply or RecursiveFilter(*_response(gpu, amperes), level=float(load[0]))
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
    loads = _loads(gpu)
    on_tensor_cores = np.array([kind in (Kind.MATRIX, Kind.ATTENTION) for kind in Kind])
    tails_s = np.where(on_tensor_cores, gpu.matrix_tail_s, gpu.memory_tail_s)
    ripples = np.where(on_tensor_cores, gpu.matrix_ripple, gpu.memory_ripple)
    ripples[Kind.TRANSFER] = 0
    wander, sums = rng.standard_normal(), np.zeros(2)
    for schedule in schedules:
        kind = np.ascontiguousarray(schedule.kind, np.int8)
        duration_s, gap_s = (np.ascontiguousarray(each, float) for each in (schedule.duration_s, schedule.gap_s))
        _add_up(kind, duration_s, gap_s, loads, float(gpu.ramp_s), filled := np.empty(len(kind)), sums)
        span_s, work_s = sums.tolist()
        kept = np.exp(-span_s / _CLOCK_MEMORY_S)
        wander = kept * wander + np.sqrt(1 - kept**2) * rng.standard_normal()
        clock = _capped_clock(gpu, work_s / max(span_s, 1e-12)) * np.exp(gpu.clock_wander * wander)
        # The clock sets the pace of arithmetic and not of memory. Power goes as frequency times voltage squared.
        slowing = np.where((np.arange(len(Kind)) <= Kind.ARITHMETIC) & (not recorded), 1 / clock, 1)
        ends_s, levels = np.empty(2 * len(kind)), np.empty((2, 2 * len(kind)), np.float32)
        _lay_out(kind, duration_s, gap_s, slowing, tails_s, ends_s)
        _set_levels(kind, filled, loads, ripples, clock**3, float(gpu.idle_load), *levels)
        yield ends_s, levels


@compiled
def _add_up(
    kind: _Kinds, duration_s: Floats, gap_s: Floats, loads: Floats, ramp_s: float, filled: Floats, sums: Floats
) -> None:
    """Give how far each kernel fills the GPU, a stretch's span, and the integral of its load above idle."""
    span_s = 0.0
    work_s = 0.0
    for n in range(len(kind)):
        own_s = duration_s[n]
        share = own_s / (own_s + ramp_s)
        span_s += gap_s[n] + own_s
        work_s += loads[kind[n]] * share * own_s
        filled[n] = share
    sums[0] = span_s
    sums[1] = work_s


@compiled
def _lay_out(kind: _Kinds, duration_s: Floats, gap_s: Floats, slowing: Floats, tails_s: Floats, out_s: Floats) -> None:
    """A kernel's tail, in which the GPU is emptying, counts as part of a gap."""
    end_s = 0.0
    for n in range(len(kind)):
        own_s = slowing[kind[n]] * duration_s[n]
        tail_s = min(tails_s[kind[n]], own_s * 0.25)
        end_s += gap_s[n] + tail_s
        out_s[2 * n] = end_s
        end_s += own_s - tail_s
        out_s[2 * n + 1] = end_s


@compiled
def _set_levels(
    kind: _Kinds, filled: Floats, loads: Floats, ripples: Floats, gain: float, idle: float, load: Floats, ripple: Floats
) -> None:
    for n in range(len(kind)):
        own = kind[n]
        share = filled[n]
        load[2 * n] = idle
        load[2 * n + 1] = loads[own] * share * gain + idle
        ripple[2 * n] = 0.0
        ripple[2 * n + 1] = share * ripples[own]


def capped_span_s(schedule: Schedule, gpu: Gpu) -> float:
    """How long a stretch takes once the power cap has lowered the clock."""
    duration_s = schedule.duration_s
    load = _loads(gpu)[schedule.kind] * duration_s / (duration_s + gpu.ramp_s)
    clock = _capped_clock(gpu, float(load @ duration_s) / max(schedule.span_s, 1e-12))
    return schedule.span_s + float(duration_s[schedule.kind <= Kind.ARITHMETIC].sum()) * (1 / clock - 1)


def _loads(gpu: Gpu) -> Floats:
    """The load of each kind of kernel, above idle."""
    return np.array([getattr(gpu, f"{kind.name.lower()}_load") - gpu.idle_load for kind in Kind])


def _capped_clock(gpu: Gpu, mean_load: float) -> float:
    """The share of the full clock at which a mean load above idle stays within the power cap."""
    room = gpu.power_cap_w / gpu.peak_w - gpu.idle_load
    return float((room / mean_load) ** (1 / 3)) if mean_load > room else 1.0
