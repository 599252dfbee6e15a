"""What a host does to any loop: it pauses, stalls, copies data in, and reads results out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, islice

import numpy as np

from powersig.simulation.schedule import Kernels, Kind, Phase, Step
from powersig.simulation.world.draws import between, one_of

_VARIANTS = 6  # different steps that a loop takes its own from


@dataclass(frozen=True)
class Host:
    """Before each step it pauses for `pause_s` times a log-normal factor of spread `pause_scatter`.

    A share `stalls` of the pauses lasts `stall_s` longer, as when a loader runs dry. Then it copies data for `copy_s`,
    and after the step it runs `chores` small kernels. A step's size scatters by `size_scatter`, the host's pace within
    it by `pace_scatter`, and `syncs` times in each it waits for the GPU, and then for `sync_s` more, as for another GPU
    or for Python. With a `cycle`, so many steps recur exactly, as when a few batches are used over and over.
    """

    pause_s: float
    pause_scatter: float
    stalls: float
    stall_s: float
    copy_s: float
    chores: int
    size_scatter: float
    pace_scatter: float
    syncs: int
    sync_s: float
    cycle: int

    def steps(self, work: Callable[[float], Kernels], rng: np.random.Generator) -> Iterator[Step]:
        """Run a loop, in which `work(size)` makes a step of `size` times the usual."""
        steps = self._steps(work, rng)
        return cycle(islice(steps, self.cycle)) if self.cycle else steps

    def _steps(self, work: Callable[[float], Kernels], rng: np.random.Generator) -> Iterator[Step]:
        sized, places = cache(work), rng.random(self.syncs)

        @cache
        def variant(number: int) -> Kernels:
            kernels = self._around(sized(float(np.exp(self.size_scatter * rng.standard_normal()))), rng)
            count, waits = len(kernels.kind), kernels.waits.copy()
            waits[at := (places * count).astype(np.intp)] = True
            # Python's pace varies from one launch to the next, and drifts over hundreds of them.
            drift = np.interp(np.arange(count), np.linspace(0, count, 6), rng.standard_normal(6))
            pace = np.exp(self.pace_scatter * (rng.standard_normal(count) + drift / 2))
            host_s = kernels.host_s * pace
            host_s[at] += self.sync_s * rng.exponential(size=self.syncs)
            return replace(kernels, host_s=host_s, waits=waits)

        while True:
            pause_s = self.pause_s * np.exp(self.pause_scatter * rng.standard_normal())
            pause_s += self.stall_s * rng.uniform(0.5, 1.5) * (rng.random() < self.stalls)
            yield Step(variant(int(rng.integers(_VARIANTS))).delayed(pause_s))

    def _around(self, kernels: Kernels, rng: np.random.Generator) -> Kernels:
        count, launch_s = 1 + self.chores, max(float(np.median(kernels.host_s)), 5e-6)
        kind, duration_s = np.full(count, Kind.MEMORY, np.int8), np.full(count, 3e-6)
        kind[0], duration_s[0] = Kind.TRANSFER, self.copy_s
        extra = Kernels(
            kind, np.full(count, Phase.OTHER, np.int8), duration_s, np.full(count, launch_s), rng.random(count) < 0.2
        )
        return Kernels.join([extra.part(slice(1)), kernels, extra.part(slice(1, None))])


def draw_host(step_s: float, rng: np.random.Generator) -> Host:
    """It knows only how long a step takes, so the share of pauses says nothing of the label."""
    loading_s = min(step_s * between(rng, 0.02, 4), 1.0)
    return Host(
        pause_s=one_of(rng, {between(rng, 2e-5, 1e-3): 4, loading_s: 4, between(rng, 1e-3, 0.6): 2}),
        pause_scatter=one_of(rng, {0.0: 3, between(rng, 0.02, 0.3): 4, rng.uniform(0.3, 1): 2}),
        stalls=one_of(rng, {0.0: 4, between(rng, 0.02, 0.3): 1}),
        stall_s=between(rng, 0.005, 2),
        copy_s=min(step_s * between(rng, 1e-3, 0.4), 0.2),
        chores=one_of(rng, {0: 1, round(between(rng, 2, 300)): 1}),
        size_scatter=one_of(rng, {0.0: 4, between(rng, 0.05, 0.8): 0.6}),
        pace_scatter=between(rng, 0.03, 0.7),
        syncs=one_of(rng, {0: 3, round(between(rng, 1, 20)): 1.3}),
        sync_s=min(step_s * between(rng, 1e-3, 0.2), 0.05),
        cycle=one_of(rng, {0: 5, round(between(rng, 1, 8)): 1}),
    )
