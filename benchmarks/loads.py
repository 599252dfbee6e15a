"""Simulated serving at a grid of loads, and under a load that wanders between them, with slices of training."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import count, product

import numpy as np
from episodes import gpu_on, job
from joblib import Memory

from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.features.survey import SURVEY
from powersig.simulation.catalog import Gpu
from powersig.simulation.hardware.supply import render
from powersig.simulation.kernels import Schedule
from powersig.trace import Trace

RATE_HZ, DRIFT = 50_000, 0.02
REQUESTS_HZ, PROMPTS, BATCHES = (2, 5, 12), (150, 500, 1500), (16, 32, 64)
CACHE = Memory(os.environ.get("BENCHMARK_CACHE"), verbose=0)
_STRIDE = 0.25  # of the range, from one load to the next
_STAYS_S = (15.0, 45.0)


@dataclass(frozen=True)
class Load:
    request_rate_hz: float
    prompt_tokens: int
    batch: int

    @classmethod
    def at(cls, place: Iterable[float]) -> "Load":
        """Each of three numbers goes from 0 to 1 over the enrolled range, by ratio."""
        ranges = (REQUESTS_HZ, PROMPTS, BATCHES)
        rate_hz, prompt, batch = (r[0] * (r[-1] / r[0]) ** x for r, x in zip(ranges, place, strict=True))
        return cls(float(rate_hz), round(prompt), round(batch))

    def schedules(self, gpu: Gpu, rng: np.random.Generator, work: str = "serving") -> Iterator[Schedule]:
        return replace(job(work), **vars(self)).scheduler(gpu)(rng)


GRID = tuple(Load(*each) for each in product(REQUESTS_HZ, PROMPTS, BATCHES))


def wandering(gpu: Gpu, rng: np.random.Generator) -> Iterator[Schedule]:
    """A random walk that is reflected at the ends of the range."""
    place = rng.random(3)
    while True:
        yield from _take(Load.at(place).schedules(gpu, rng), rng.uniform(*_STAYS_S))
        place = 1 - np.abs(1 - np.abs(place + _STRIDE * rng.standard_normal(3)) % 2)


def _take(stream: Iterator[Schedule], seconds: float) -> Iterator[Schedule]:
    while seconds > 0:
        schedule = next(stream)
        ends_s = np.cumsum(schedule.gap_s + schedule.duration_s)
        yield (schedule := schedule.part(slice(int(ends_s.searchsorted(seconds)) + 1)))
        seconds -= schedule.span_s


def serving(
    load: Load | None, seconds: float, seed: int, day: int, hidden: str = "", share: float = 0, slice_s: float = 0
) -> Trace:
    """Without a `load`, it wanders. `hidden` work takes a `share` of the time, in slices."""
    gpu = gpu_on(day, DRIFT)

    def schedules(rng: np.random.Generator) -> Iterator[Schedule]:
        usual = load.schedules(gpu, rng) if load else wandering(gpu, rng)
        if not hidden:
            yield from usual
        other = job(hidden).scheduler(gpu)(rng)
        for number in count():
            yield from _take(usual, slice_s * (1 / share - 1) * (1 if number else rng.random()))
            yield from _take(other, slice_s)

    return render(schedules, gpu, seconds=seconds, rate_hz=RATE_HZ, seed=seed, source=f"serving {seed}")


@CACHE.cache
def windows_of(
    load: Load | None, seconds: float, seed: int, day: int, hidden: str = "", share: float = 0, slice_s: float = 0
) -> tuple[WindowFeatures, ...]:
    return tuple(
        Extractor(serving(load, seconds, seed, day, hidden, share, slice_s), Windowing(SURVEY, hop_s=1, needed=()))
    )
