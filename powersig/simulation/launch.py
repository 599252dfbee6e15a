"""Turn steps into a schedule: the host launches, the GPU runs what it has been given, and nothing repeats exactly."""

from collections.abc import Iterable, Iterator

import numpy as np

from powersig.simulation.schedule import Kernels, Schedule, Step
from powersig.simulation.specs import Gpu

_STRETCH_S = 0.2  # short steps are timed together, as NumPy is slow on small arrays
_HOST_JITTER = 10  # Python's pace scatters this many times as much as a kernel's


def launch(steps: Iterable[Step], gpu: Gpu, rng: np.random.Generator) -> Iterator[Schedule]:
    """Stream the schedule of some steps, in stretches of whole steps."""
    gathered: list[Kernels] = []
    total_s, step_s = 0.0, 0.0
    previous = None
    for step in steps:
        if step is not previous:
            previous, step_s = step, max(float(step.kernels.duration_s.sum()), float(step.kernels.host_s.sum()))
        gathered.append(step.kernels)
        total_s += step_s
        if total_s >= _STRETCH_S:
            yield _schedule(gathered[0] if len(gathered) == 1 else Kernels.join(gathered), gpu, rng)
            gathered, total_s = [], 0.0
    if gathered:
        yield _schedule(Kernels.join(gathered), gpu, rng)


def _schedule(kernels: Kernels, gpu: Gpu, rng: np.random.Generator) -> Schedule:
    """A kernel starts when it has been launched and the one before has ended, whichever is later."""
    duration_s = kernels.duration_s * (1 + gpu.jitter * 12**0.5 * (rng.random(len(kernels.kind)) - 0.5))
    run = np.cumsum(kernels.waits)  # each wait starts a run, with host and GPU level again
    host_s = kernels.host_s * np.exp(min(_HOST_JITTER * gpu.jitter, 0.5) * rng.standard_normal(run[-1] + 1))[run]
    # How far the host is behind a GPU that never had to wait, within each run. The GPU's delay is the worst so far.
    busy_s = duration_s + gpu.gap_s
    behind_s = np.cumsum(host_s - busy_s) + busy_s
    starts = np.flatnonzero(np.diff(run, prepend=-1))
    behind_s -= (behind_s - host_s)[starts][run - run[0]]
    # Lifting each run above the last lets one running maximum serve all of them.
    lift = run * (float(behind_s.max()) + 1e-9)
    delay_s = np.maximum.accumulate(np.maximum(behind_s, 0) + lift) - lift
    gap_s = np.diff(delay_s, prepend=0)
    gap_s[starts] = delay_s[starts]
    return Schedule(kernels.kind, kernels.phase, duration_s, np.maximum(gap_s, 0) + gpu.gap_s)


def from_random_start(schedules: Iterator[Schedule], rng: np.random.Generator) -> Iterator[Schedule]:
    """Begin somewhere in the first stretch, as a recording does."""
    first = next(schedules)
    yield first.after(rng.random() * first.span_s)
    yield from schedules
