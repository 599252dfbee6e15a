"""Fit the simulator's constants to measured rows. Every constant is physical and shared by all workloads."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from powersig.corpus.dataset import Dataset
from powersig.corpus.simulated import Bench, Take, job_for, takes_of
from powersig.features.columns import column_values
from powersig.features.survey import SURVEY
from powersig.formats.atomic import atomic_write
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import Catalog
from powersig.simulation.specs import Gpu
from powersig.trace import Floats

# Each with the factor by which it may move from its start.
FITTED = {
    "attention_load": 1.35,
    "arithmetic_load": 1.45,
    "memory_load": 1.7,
    "latency_load": 2,
    **dict.fromkeys(("launch_s", "paging_s", "gap_s", "supply_hz", "supply_q", "bulk_gain", "sensor_noise_a"), 3),
    **dict.fromkeys(("step_pause_s", "sync_pause_s", "sync_every_s", "supply_zero_hz", "bulk_hz"), 5),
    **dict.fromkeys(("ramp_s", "matrix_tail_s", "memory_tail_s", "matrix_ripple", "memory_ripple"), 10),
    **dict.fromkeys(("clock_wander", "background_load"), 10),
}
# The lag jumps between multiples of the period, which no slope can follow.
COLUMNS = tuple(column for column in SURVEY.columns if column.name != "env_ac_peak_lag_s")
_NUDGE = 0.15  # large, because a layer's rhythm beats against the 2 ms frames and makes the loss rough
_PULL = 1.5  # towards the start: a factor of e costs as much as one feature that is off by 1.5 deviations


@dataclass(frozen=True)
class SimulatorFit:
    """The fitted constants, and the mean distance of a simulated feature from its measured one, in deviations."""

    constants: dict[str, float]
    distance_before: float
    distance_after: float


def simulated_columns(gpu: Gpu, takes: Sequence[Take]) -> Floats:
    """A row of `COLUMNS` for each take. Zeros where it has no features, which counts as far off."""
    windows = (Bench(gpu).recording(take, SURVEY).windows[0] for take in takes)
    values = [[window.features.get(name, np.nan) for name in SURVEY.names] for window in windows]
    return np.nan_to_num(column_values(COLUMNS, SURVEY.names, np.array(values)))


def fit_constants(
    start: Gpu,
    catalog: Catalog,
    dataset: Dataset,
    *,
    rounds: int,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatorFit:
    """Robust least squares on the logarithms of the constants. The simulator must know all of the dataset's work.

    Every try uses the same seeds, so that differences come from the constants. SciPy's trust-region
    solver minimises a soft L1 loss, with slopes from finite differences and a ridge towards the start. The loss's
    scale (0.7 deviations), the ridge, the step and the bounds were chosen by trial on the embedded measurements.
    """
    rows = column_values(COLUMNS, dataset.features, dataset.values)
    pairs, workload = np.unique(
        np.column_stack([dataset.families, dataset.kinds])[dataset.owners], axis=0, return_inverse=True
    )
    takes = takes_of([job for family, kind in pairs.tolist() if (job := job_for(catalog, family, kind))], 1, 0)
    measured = np.array([rows[workload.ravel() == number].mean(axis=0) for number in range(len(pairs))])
    # Deviations within a kind of work: those across kinds would excuse errors as large as the gap between labels.
    kinds = np.array([take.tags.kind for take in takes])
    centred = measured - np.array([measured[kinds == kind].mean(axis=0) for kind in kinds])
    deviation = np.sqrt((centred**2).mean(axis=0)) + 0.05
    known: dict[bytes, Floats] = {}
    done = 0

    def constants(logs: Floats) -> dict[str, float]:
        return {name: getattr(start, name) * float(np.exp(log)) for name, log in zip(FITTED, logs, strict=True)}

    def errors(points: list[Floats]) -> list[Floats]:
        new = [point for point in points if point.tobytes() not in known]
        calls = [(replace(start, **constants(point)), takes) for point in new]
        found = run_all(simulated_columns, calls, task=f"Round {done + 1}", jobs=jobs, progress=progress)
        known.update(
            (point.tobytes(), ((rows - measured) / deviation).ravel()) for point, rows in zip(new, found, strict=True)
        )
        return [np.concatenate([known[point.tobytes()], _PULL * point]) for point in points]

    def slopes(logs: Floats) -> Floats:
        nonlocal done
        steps = np.where(logs > 0, -_NUDGE, _NUDGE)
        here, *moved = errors([logs, *(logs + step for step in np.diag(steps))])
        done += 1
        return np.asarray((np.array(moved) - here).T / steps)

    reach, origin = np.log(list(FITTED.values())), np.zeros(len(FITTED))
    best = least_squares(
        lambda logs: errors([logs])[0],
        origin,
        slopes,
        (-reach, reach),
        loss="soft_l1",
        f_scale=0.7,
        max_nfev=rounds + 1,
    ).x
    before, after = (float(np.abs(known[point.tobytes()]).mean()) for point in (origin, best))
    return SimulatorFit({name: float(f"{value:.3g}") for name, value in constants(best).items()}, before, after)


def save_constants(fit: SimulatorFit, gpu: str, out: str | os.PathLike[str]) -> None:
    """Write a catalog that gives the GPU of this name the fitted constants."""
    lines = [f"{name} = {value}" for name, value in fit.constants.items()]
    with atomic_write(out) as stream:
        stream.write("\n".join(["# Written by `powersig simulator fit`.", f'[gpus."{gpu}"]', *lines, ""]).encode())
