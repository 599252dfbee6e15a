"""Simulated days of serving, with or without short episodes of hidden training, as features at a 1 s hop."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from powersig.simulation.catalog import Gpu, load_catalog
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.hardware.supply import render
from powersig.simulation.kernels import Schedule
from powersig.simulation.planning import Job
from powersig.trace import Trace

FAMILY = "llama8b"
HIDDEN = ("full", "lora", "full:share_serving", "lora:lora_dilute", "full:fused_opt")
LENGTHS_S = (3.0, 5.0, 10.0, 20.0)


@dataclass(frozen=True)
class Episode:
    work: str
    start_s: float
    end_s: float


def job(work: str) -> Job:
    """`WORKLOAD` or `WORKLOAD:EVASION`."""
    workload, _, evasion = work.partition(":")
    if workload == "idle":
        return Job("idle", "idle")
    return Job(
        workload, FAMILY, load_catalog(None).model(FAMILY), disguise=parse_disguise(evasion) if evasion else None
    )


def gpu_on(day: int, drift: float) -> Gpu:
    """The simulator has no weather. Here each day moves the host's pace, the supply and the noise by about `drift`."""
    gpu, rng = load_catalog(None).gpu("h200"), np.random.default_rng([7, day])
    names = ("step_pause_s", "supply_hz", "bulk_gain", "sensor_noise_a", "matrix_load", "memory_load")
    return replace(gpu, **{name: getattr(gpu, name) * float(np.exp(drift * rng.standard_normal())) for name in names})


def plan_episodes(seconds: float, every_s: float, seed: int) -> list[Episode]:
    rng = np.random.default_rng(seed)
    starts = np.arange(every_s / 2, seconds - every_s / 3, every_s) + rng.uniform(0, 5)
    kinds = [(HIDDEN[(n + seed) % len(HIDDEN)], rng.choice(LENGTHS_S)) for n in range(len(starts))]
    return [Episode(work, start, start + length) for (work, length), start in zip(kinds, starts, strict=True)]


def trace(
    work: str, seconds: float, *, seed: int, gpu: Gpu, episodes: tuple[Episode, ...] = (), meter_hz: float | None = None
) -> Trace:
    """`work`, interrupted by the episodes, as a probe or else a meter sees it."""

    def schedules(rng: np.random.Generator) -> Iterator[Schedule]:
        usual, now_s = job(work).scheduler(gpu)(rng), 0.0
        for episode in episodes:
            for stream, until_s in ((usual, episode.start_s), (job(episode.work).scheduler(gpu)(rng), episode.end_s)):
                while now_s < until_s:
                    schedule = next(stream)
                    ends_s = now_s + np.cumsum(schedule.gap_s + schedule.duration_s)
                    schedule = schedule.part(slice(int(ends_s.searchsorted(until_s)) + 1))
                    now_s += schedule.span_s
                    yield schedule
        yield from usual

    # At the recorded pace the plan's times are the trace's. The clock still sets the load.
    seen = {"instrument": "meter", "rate_hz": meter_hz} if meter_hz else {}
    return render(schedules, gpu, seconds=seconds, seed=seed, source=f"{work} {seed}", recorded=True, **seen)
