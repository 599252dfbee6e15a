"""The GPU model: from a schedule to the current that the board draws."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from powersig.simulation.noise import uniform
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
        for load, ripple in _rasterise(_segments(schedules(), gpu, rng, recorded)):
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
    """For each stretch, the durations of its gaps and kernels in turn, and rows of their load and their ripple."""
    loads = _loads(gpu)
    on_tensor_cores = np.array([kind in (Kind.MATRIX, Kind.ATTENTION) for kind in Kind])
    tails_s = np.where(on_tensor_cores, gpu.matrix_tail_s, gpu.memory_tail_s)
    ripples = np.where(on_tensor_cores, gpu.matrix_ripple, gpu.memory_ripple)
    ripples[Kind.TRANSFER] = 0
    wander, kind = rng.standard_normal(), None
    for schedule in schedules:
        if schedule.kind is not kind:  # the stretches of one repeated step share it
            kind, places = schedule.kind, schedule.kind.astype(np.intp)
            own_loads, own_tails_s, own_ripples = (each.take(places) for each in (loads, tails_s, ripples))
        duration_s, span_s = schedule.duration_s, schedule.span_s
        filled = duration_s + gpu.ramp_s
        np.divide(duration_s, filled, out=filled)
        load = own_loads * filled
        kept = np.exp(-span_s / _CLOCK_MEMORY_S)
        wander = kept * wander + np.sqrt(1 - kept**2) * rng.standard_normal()
        clock = _capped_clock(gpu, float(load @ duration_s) / max(span_s, 1e-12)) * np.exp(gpu.clock_wander * wander)
        # The clock sets the pace of arithmetic and not of memory. Power goes as frequency times voltage squared.
        if not recorded:
            duration_s = np.where(np.arange(len(Kind)) <= Kind.ARITHMETIC, 1 / clock, 1).take(places) * duration_s
        tail_s = duration_s * 0.25
        np.minimum(own_tails_s, tail_s, out=tail_s)
        lengths_s, levels = np.empty(2 * len(places)), np.zeros((2, 2 * len(places)), np.float32)
        np.add(schedule.gap_s, tail_s, out=lengths_s[::2])
        np.subtract(duration_s, tail_s, out=lengths_s[1::2])
        load *= clock**3
        load += gpu.idle_load
        filled *= own_ripples
        levels[0, ::2], levels[0, 1::2], levels[1, 1::2] = gpu.idle_load, load, filled
        yield lengths_s, levels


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


def _rasterise(stretches: Iterator[tuple[Floats, Floats]]) -> Iterator[tuple[Floats, Floats]]:
    """Yield blocks of the load, averaged exactly over each sample, and of the ripple's size.

    A gap of a microsecond is a fifth of a sample, and such gaps are all that a steady benchmark loop shows.
    """
    ends = np.zeros(0)  # of each segment, in samples from the start of the block
    loads = ripples = np.zeros(0, np.float32)
    while True:
        parts, reached = [(ends, loads, ripples)], ends[-1] if len(ends) else 0
        while reached <= _BLOCK:
            if (stretch := next(stretches, None)) is None:
                return
            later = stretch[0].cumsum()
            later *= RATE_HZ
            later += reached
            parts.append((later, stretch[1][0], stretch[1][1]))
            reached = later[-1] if len(later) else reached
        if len(parts) > 1:
            ends, loads, ripples = (np.concatenate(each) for each in zip(*parts, strict=True))
        whole = int(ends.searchsorted(_BLOCK))  # segments that end within the block
        edges = ends[:whole].astype(np.intp)
        if whole > _BLOCK // 8:  # `repeat` is slow on short runs, so count the segments that end by each sample
            owners = np.bincount(edges, minlength=_BLOCK).cumsum()
            load, ripple = loads.take(owners), ripples.take(owners)
        else:
            counts = np.diff(edges, prepend=0, append=_BLOCK)
            load, ripple = loads[: whole + 1].repeat(counts), ripples[: whole + 1].repeat(counts)
        # The sample in which a segment ends has been given the next one's load. It keeps its share of this one's.
        shares = (ends[:whole] - edges).astype(np.float32)
        shares *= loads[:whole] - loads[1 : whole + 1]
        np.add.at(load, edges, shares)
        yield load, ripple
        ends, loads, ripples = ends[whole:] - _BLOCK, loads[whole:], ripples[whole:]
