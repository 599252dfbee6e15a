"""Turn steps into a schedule: the host launches, the GPU runs what it has been given, and nothing repeats exactly."""

from collections.abc import Iterable, Iterator, Sequence
from operator import is_

import numpy as np

from powersig.simulation.schedule import Kernels, Schedule, Step
from powersig.simulation.specs import Gpu

_STRETCH_S = 0.2  # short steps are timed together, as NumPy is slow on small arrays
_REMEMBERED = 64  # steps whose length is kept: a server has a few, which it takes in turns
_HOST_JITTER = 10  # Python's pace scatters this many times as much as a kernel's


def launch(steps: Iterable[Step], gpu: Gpu, rng: np.random.Generator) -> Iterator[Schedule]:
    """Stream the schedule of some steps, in stretches of whole steps."""
    lined_up: list[Kernels] = []
    for gathered in _stretches(steps):
        if len(gathered) != len(lined_up) or not all(map(is_, gathered, lined_up)):  # most workloads repeat one step
            lined_up, queue = gathered, _Queue(gathered)
        yield queue.schedule(gpu, rng)


def _stretches(steps: Iterable[Step]) -> Iterator[list[Kernels]]:
    gathered: list[Kernels] = []
    total_s = 0.0
    lengths_s: dict[int, tuple[Kernels, float]] = {}  # holding the kernels keeps their id their own
    for step in steps:
        if (key := id(step.kernels)) not in lengths_s:
            if len(lengths_s) >= _REMEMBERED:
                lengths_s.clear()
            lengths_s[key] = step.kernels, step.kernels.seconds
        gathered.append(step.kernels)
        total_s += lengths_s[key][1]
        if total_s >= _STRETCH_S:
            yield gathered
            gathered, total_s = [], 0.0
    if gathered:
        yield gathered


class _Queue:
    """The kernels of a stretch, in runs. Each wait starts a run, with host and GPU level again."""

    def __init__(self, parts: Sequence[Kernels]) -> None:
        self._kind, self._phase, self._duration_s, self._host_s, waits = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("kind", "phase", "duration_s", "host_s", "waits")
        )
        self._first_run, waits[0] = int(waits[0]), True
        self._starts = np.flatnonzero(waits)
        self._counts = np.append(self._starts[1:], len(waits)) - self._starts

    def schedule(self, gpu: Gpu, rng: np.random.Generator) -> Schedule:
        """A kernel starts when it has been launched and the one before has ended, whichever is later.

        Decoding launches tens of thousands of kernels a second, so the arithmetic is done in place.
        """
        starts, counts, first_run = self._starts, self._counts, self._first_run
        duration_s = rng.random(len(self._kind))
        duration_s -= 0.5
        duration_s *= gpu.jitter * 12**0.5
        duration_s += 1
        duration_s *= self._duration_s
        paces = np.exp(min(_HOST_JITTER * gpu.jitter, 0.5) * rng.standard_normal(first_run + len(starts)))
        host_s = paces[first_run:].repeat(counts)
        host_s *= self._host_s
        # How far the host is behind a GPU that never had to wait, within each run. The GPU's delay is the worst so far.
        busy_s = duration_s + gpu.gap_s
        behind_s = (host_s - busy_s).cumsum()
        behind_s += busy_s
        behind_s -= (behind_s[starts] - host_s[starts]).repeat(counts)
        # Lifting each run above the last lets one running maximum serve all of them.
        lift = ((first_run + np.arange(len(starts))) * (float(behind_s.max()) + 1e-9)).repeat(counts)
        delay_s = np.maximum(behind_s, 0, out=behind_s)
        delay_s += lift
        # Numbers that are not negative are in the order of their bits, and whole numbers compare faster.
        np.maximum.accumulate(delay_s.view(np.int64), out=host_s.view(np.int64))
        delay_s, gap_s = np.subtract(host_s, lift, out=delay_s), busy_s
        np.subtract(delay_s[1:], delay_s[:-1], out=gap_s[1:])
        gap_s[starts] = delay_s[starts]
        np.maximum(gap_s, 0, out=gap_s)
        gap_s += gpu.gap_s
        return Schedule(self._kind, self._phase, duration_s, gap_s)


def from_random_start(schedules: Iterator[Schedule], rng: np.random.Generator) -> Iterator[Schedule]:
    """Begin somewhere in the first stretch, as a recording does."""
    first = next(schedules)
    yield first.after(rng.random() * first.span_s)
    yield from schedules
