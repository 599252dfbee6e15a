"""Turn steps into a schedule: the host launches, the GPU runs what it has been given, and nothing repeats exactly."""

from collections.abc import Iterable, Iterator, Sequence
from operator import is_

import numpy as np
from numpy.typing import NDArray

from powersig.dsp.loops import compiled
from powersig.simulation.schedule import Kernels, Schedule, Step
from powersig.simulation.specs import Gpu
from powersig.trace import Floats

_STRETCH_S = 0.2  # short steps are timed together, as NumPy is slow on small arrays
_REMEMBERED = 64  # steps whose length is kept: a server has a few, which it takes in turns
_HOST_JITTER = 10  # Python's pace scatters this many times as much as a kernel's
_COLUMNS = {"kind": np.int8, "phase": np.int8, "duration_s": float, "host_s": float, "waits": bool}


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
        self._kind, self._phase, self._duration_s, self._host_s, self._waits = (
            np.concatenate([getattr(part, name) for part in parts], dtype=dtype, casting="unsafe")
            for name, dtype in _COLUMNS.items()
        )
        self._runs = 1 + np.count_nonzero(self._waits)

    def schedule(self, gpu: Gpu, rng: np.random.Generator) -> Schedule:
        """Each kernel's time scatters a little, and so does the host's pace in each run."""
        duration_s, gap_s = rng.random(len(self._kind)), np.empty(len(self._kind))
        paces = np.exp(min(_HOST_JITTER * gpu.jitter, 0.5) * rng.standard_normal(self._runs))
        width, least_s = float(gpu.jitter * 12**0.5), float(gpu.gap_s)
        _run(self._duration_s, self._host_s, self._waits, paces, width, least_s, duration_s, gap_s)
        return Schedule(self._kind, self._phase, duration_s, gap_s)


@compiled
def _run(
    usual_s: Floats,
    host_s: Floats,
    waits: NDArray[np.bool_],
    paces: Floats,
    width: float,
    least_s: float,
    draws: Floats,
    gap_s: Floats,
) -> None:
    """A kernel starts when it has been launched and the one before has ended. `draws` become the kernels' durations."""
    run = 0
    behind_s = 0.0  # how far the host is behind a GPU that never had to wait in this run
    delay_s = 0.0  # the GPU's delay is the worst of that so far
    for n in range(len(draws)):
        duration_s = ((draws[n] - 0.5) * width + 1.0) * usual_s[n]
        draws[n] = duration_s
        run += int(waits[n])
        own_s = host_s[n] * paces[run]
        before_s = 0.0 if waits[n] else delay_s
        behind_s = own_s if waits[n] else behind_s + own_s
        delay_s = max(before_s, behind_s)
        gap_s[n] = delay_s - before_s + least_s
        behind_s -= duration_s + least_s


def from_random_start(schedules: Iterator[Schedule], rng: np.random.Generator) -> Iterator[Schedule]:
    """Begin somewhere in the first stretch, as a recording does."""
    first = next(schedules)
    yield first.after(rng.random() * first.span_s)
    yield from schedules
