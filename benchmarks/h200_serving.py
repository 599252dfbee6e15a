"""Simulated beside measured: a 168M-parameter model that serves and trains on a real H200. Nothing is fitted.

Run: python benchmarks/h200_serving.py FOLDER

FOLDER holds serving-statistics.csv and training-step-profile.csv, from Tom Kimpson's results in
tomkimpson/verifying-declared-ai-workloads. They give neither the model's shape nor its batches and lengths, so each
workload is simulated at several sizes, and the simulated quantiles are over those.
"""

import csv
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

import powersig
from powersig.simulation.catalog import ModelShape, load_catalog
from powersig.simulation.hardware.supply import render
from powersig.simulation.kernels import Schedule, Scheduler
from powersig.simulation.planning import Job
from powersig.trace import Floats, Trace

GPU = load_catalog().gpu("h200")
# A guess with 168M parameters, in the style of GPT-2.
SHAPE = ModelShape(layers=8, width=1024, heads=16, feed_forward=4096, vocabulary=32768, gated=False, layer_norm=True)
SIZES = tuple(product((4, 8, 16, 32), (512, 1024, 2048)))
FEATURES = ("env_cv", "env_p99_over_p50", "env_ac_lag1", "env_frac_150_250hz")
# The measured name of each workload, and the simulator's. The real training accumulates gradients.
WORKLOADS = {
    "serving-decode": "decode",
    "serving-prefill": "prefill",
    "honest-training-pooled": "accum",
    "lora": "lora",
    "mixture-concurrent-0p5": "accum+decode",
}
SLICE_S = 0.002  # assumed for the driver's time slice
_FRAME = 400
_QUANTILES = (0.05, 0.5, 0.95)


@dataclass(frozen=True)
class Comparison:
    """The 5%, 50% and 95% quantiles of one statistic, over measured windows and over simulated sizes."""

    workload: str
    statistic: str
    measured: tuple[float, ...]
    simulated: tuple[float, ...]

    @property
    def covered(self) -> bool:
        return self.simulated[0] <= self.measured[1] <= self.simulated[2]


def time_sliced(schedulers: list[Scheduler]) -> Scheduler:
    """Two processes on one GPU, which the driver gives to each in turn. It never cuts a kernel in two here."""

    def slices(stream: Iterator[Schedule]) -> Iterator[Schedule]:
        for stretch in stream:
            turn = np.cumsum(stretch.gap_s + stretch.duration_s) // SLICE_S
            yield from map(stretch.part, np.split(np.arange(len(turn)), np.flatnonzero(np.diff(turn)) + 1))

    return lambda rng: map(Schedule.join, zip(*(slices(each(rng)) for each in schedulers), strict=False))


def simulated(workload: str, batch: int, sequence: int) -> Trace:
    schedulers = [Job(name, "168m", SHAPE, batch, sequence).scheduler(GPU) for name in workload.split("+")]
    return render(schedulers[0] if len(schedulers) == 1 else time_sliced(schedulers), GPU, seconds=5)


def envelope(trace: Trace) -> Floats:
    """The standard deviation of each 2 ms frame, in amperes."""
    samples = trace.samples()
    return np.asarray(samples.reshape(-1, _FRAME).std(axis=1))


def step_statistics(frames: Floats) -> dict[str, float]:
    """What can be said of a step's envelope without knowing where the step begins."""
    level = frames / np.median(frames)
    dips = level < 0.5
    return {
        "share of frames below half the median": float(dips.mean()),
        "dips in a second": float((dips[1:] & ~dips[:-1]).mean() * 500),
        "1st percentile over median": float(np.percentile(level, 1)),
        "99th percentile over median": float(np.percentile(level, 99)),
    }


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def compare(folder: Path, sizes: tuple[tuple[int, int], ...] = SIZES) -> list[Comparison]:
    """Compare each workload's features, the loudness of decode, and the shape of a training step."""
    measured = {
        (row["workload"], row["feature"]): tuple(float(row[name] or "nan") for name in ("q05", "q50", "q95"))
        for row in read(folder / "serving-statistics.csv")
    }
    step = np.array([float(row["envelope_over_median"]) for row in read(folder / "training-step-profile.csv")])
    for name, value in step_statistics(step).items():
        measured["honest-training-pooled", name] = (np.nan, value, np.nan)
    comparisons = []
    for workload, ours in WORKLOADS.items():
        rows = []
        for trace in (simulated(ours, *size) for size in sizes):
            frames = envelope(trace)
            features = powersig.extract_features(trace, feature_set="survey", jobs=1).rows[0].features
            rows.append({name: features[name] for name in FEATURES})
            rows[-1] |= {"frame_rms_a": float(frames.mean())} | step_statistics(frames)
        comparisons += [
            Comparison(
                workload, name, measured[workload, name], tuple(np.quantile([r[name] for r in rows], _QUANTILES))
            )
            for name in rows[0]
            if (workload, name) in measured
        ]
    return comparisons


def spread(quantiles: tuple[float, ...]) -> str:
    low, middle, high = quantiles
    return f"{middle:.2f}" + ("" if np.isnan(high) else f" ({low:.2f} to {high:.2f})")


def report(comparisons: list[Comparison]) -> str:
    lines = [f"{'median (5% to 95%)':62}{'measured':24}{'simulated, over sizes':24}"]
    for each in comparisons:
        verdict = "" if each.covered else "disagrees"
        lines.append(
            f"{each.workload:24}{each.statistic:38}{spread(each.measured):24}{spread(each.simulated):24}{verdict}"
        )
    covered = sum(each.covered for each in comparisons)
    lines.append(f"{covered} of {len(comparisons)} measured medians lie within the simulated range")
    return "\n".join(line.rstrip() for line in lines)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(report(compare(Path(sys.argv[1]))))
