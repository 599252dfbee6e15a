"""The ceiling on operations against the true count: python benchmarks/ceiling.py DATA [JOBS]

A simulated job's count is the time that its matrix and attention kernels ran within the recording, at the clock that
its power cap left, times the rate at which the simulator timed them. Decoys count too. A schedule does not tell the
products that wait for memory from other kernels, so the bound is also held against a count that takes every kernel
for a product at that rate.
"""

import csv
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

import powersig
from powersig.audit.declaration import Declaration
from powersig.errors import InputError
from powersig.simulation.catalog import PAPER_FAMILIES, Gpu, load_catalog
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.hardware.supply import capped_span_s, render
from powersig.simulation.jobs.loops import MODEL_WORKLOADS, NON_AI_WORKLOADS
from powersig.simulation.kernels import Kind, Scheduler
from powersig.simulation.planning import Job
from powersig.trace import Floats

NAMES = {"a100": "NVIDIA A100-SXM4-80GB", "h100": "NVIDIA H100 80GB HBM3", "h200": "NVIDIA H200 NVL"}
DATA_SHEET_TFLOPS = {"A100": 312, "H100": 989, "H200": 989, "B200": 2250, "L40S": 362, "MI300X": 1307}
# A usual level at rest, and the power limit.
LEVELS_W = {
    "A100": (60, 400),
    "H100": (115, 700),
    "H200": (115, 700),
    "B200": (190, 1000),
    "L40S": (40, 350),
    "MI300X": (140, 750),
}
# All that a token could touch. The last model has experts, and uses 2.4 of its 15.7.
BILLIONS = {"CodeLlama-34b": 33.7, "Codestral-22B": 22.2, "CodeLlama-7b": 6.74, "DeepSeek-Coder": 2.4}
_ATTENTION_SPEED = 0.45  # of a plain product's, as the simulator times it


def ceiling(trace: powersig.Trace, device: str) -> float:
    return powersig.verify(trace, declared=Declaration(("inference",), device), jobs=1).ceiling.operations


def served(data: Path, every: int = 1) -> Iterator[float]:
    """For each real run, the ceiling over two operations for each token and parameter."""
    with (data / "llm-serving/manifest.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    for row in rows[::every]:
        parameters = next(1e9 * count for name, count in BILLIONS.items() if row["workload"].startswith(name))
        options = powersig.ReadOptions(start_s=float(row["start_s"]), end_s=float(row["end_s"]))
        trace = powersig.open_trace(data / "llm-serving" / row["path"], options)
        yield ceiling(trace, "A100") / (2 * parameters * (int(row["input_tokens"]) + int(row["output_tokens"])))


def true_count(scheduler: Scheduler, gpu: Gpu, seconds: float, seed: int) -> Floats:
    """Both counts, of the very schedule that `render` draws for this seed."""
    rate, count, left_s = gpu.matrix_tflops * 1e12 * gpu.matrix_efficiency, np.zeros(2), seconds
    for schedule in scheduler(np.random.default_rng(np.random.SeedSequence(seed).spawn(3)[0])):
        follows = schedule.kind <= Kind.ARITHMETIC
        slower = (capped_span_s(schedule, gpu) - schedule.span_s) / max(schedule.duration_s[follows].sum(), 1e-12)
        own_s = schedule.duration_s * (1 + slower * follows)
        ends_s = np.cumsum(schedule.gap_s + own_s)
        done = np.clip((left_s - ends_s + own_s) / np.maximum(own_s, 1e-12), 0, 1)
        by_kind = np.bincount(schedule.kind, schedule.duration_s * done, len(Kind)) * rate
        count += by_kind[Kind.MATRIX] + _ATTENTION_SPEED * by_kind[Kind.ATTENTION], by_kind[: Kind.TRANSFER].sum()
        if (left_s := left_s - ends_s[-1]) <= 0:
            break
    return count


def simulated_ratio(job: Job, name: str, gpu: Gpu, seed: int, seconds: float) -> Floats:
    """The ceiling over each count, and over the recording at the peak rate."""
    scheduler, board = job.scheduler(gpu), job.board(gpu)
    bound = ceiling(render(scheduler, board, seconds=seconds, instrument="meter", seed=seed), NAMES[name])
    return bound / np.array([*true_count(scheduler, board, seconds, seed).clip(1), gpu.matrix_tflops * 1e12 * seconds])


def simulated(count: int, seconds: float = 4.0) -> Iterator[Floats]:
    """Half of the jobs are disguised, half capped and half paused. One that does not fit its GPU is drawn again."""
    catalog, rng, seed = load_catalog(), np.random.default_rng(0), 0
    while seed < count:
        name, family = str(rng.choice(list(NAMES))), str(rng.choice(PAPER_FAMILIES))
        gpu = catalog.gpu(name)
        gpu = replace(gpu, power_cap_w=gpu.power_cap_w * rng.choice([1, rng.uniform(1 / 3, 1)]))
        disguise = parse_disguise(str(rng.choice(list(EVASIONS)))) if rng.random() < 0.5 else None
        workload = (disguise.workload or "full") if disguise else str(rng.choice(MODEL_WORKLOADS))
        pause_s, batch = rng.choice([0, 10 ** rng.uniform(-2, 0.3)]), int(rng.choice([1, 2, 4, 8]))
        job = Job(workload, family, catalog.model(family), batch, disguise=disguise, pause_s=float(pause_s))
        if not disguise and rng.random() < 0.2:
            job = Job(
                loop := str(rng.choice([each for each in NON_AI_WORKLOADS if "matmul" in each and "int8" not in each])),
                loop,
            )
        with suppress(InputError):
            yield simulated_ratio(job, name, gpu, seed, seconds)
            seed += 1


def product(name: str, cap: float) -> float:
    """A matrix product that reaches the data sheet's rate, under a cap at some share of the power limit, or none."""
    gpu = load_catalog().gpu(name)
    gpu = replace(gpu, matrix_efficiency=1.0, power_cap_w=cap * gpu.power_cap_w if cap else 1e4)
    return simulated_ratio(Job("matmul_bf16", "matmul_bf16"), name, gpu, 0, 3.0)[0]


def idle_day(device: str, poll_s: float) -> float:
    """The ceiling of six hours at full power in a day at rest, over that day at the data sheet's rate."""
    times_s, (idle_w, full_w) = np.arange(0, 86_400, poll_s), LEVELS_W[device]
    watts = np.where(times_s % 28_800 < 7200, full_w, idle_w) + np.random.default_rng(0).normal(0, 2, len(times_s))
    trace = powersig.trace_from_array(watts.round(2), rate_hz=1 / poll_s, unit="W")
    return ceiling(trace, device) / (DATA_SHEET_TFLOPS[device] * 1e12 * 86_400)


def spread(ratios: list[float]) -> str:
    return f"{sum(each < 1 for each in ratios)} of {len(ratios)} below; least and median: " + ", ".join(
        f"{each:.3g}" for each in np.quantile(ratios, [0, 0.5])
    )


if __name__ == "__main__":
    print("llm-serving (measured):", spread(list(served(Path(sys.argv[1])))))
    ratios, uppers, shares = zip(*simulated(int(sys.argv[2]) if sys.argv[2:] else 1000), strict=True)
    print("jobs and disguises (simulated):", spread(list(ratios)))
    print("with every kernel as a product:", spread(list(uppers)))
    print(f"the readings put {sum(each < 1 for each in shares)} of them below the data sheet's rate")
    for name in NAMES:
        print(
            f"product on {name} (simulated; a cap of 0% is none):",
            *(f"cap {cap:.0%}: {product(name, cap):.2f};" for cap in (0, 1, 0.75, 0.6, 0.5, 1 / 3)),
        )
    for device in LEVELS_W:
        print(
            f"idle day on {device} (made up):",
            *(f"{poll_s} s: {idle_day(device, poll_s):.3f};" for poll_s in (1, 30, 60)),
        )
