"""How well `powersig phases` agrees with the simulator's own schedule. Every figure is simulated.

Run: python -m benchmarks.phase_accuracy [--seconds S] [--seed N] [--timelines FOLDER]
"""

import argparse
import csv
from collections import Counter, defaultdict
from itertools import tee
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import powersig
from powersig import InputError, find_phases, trace_from_array
from powersig.simulation.catalog import load_catalog
from powersig.simulation.hardware import supply
from powersig.simulation.hardware.supply import render
from powersig.simulation.jobs.loops import MODEL_WORKLOADS, NON_AI_WORKLOADS, model_steps
from powersig.simulation.jobs.steps import Setup
from powersig.simulation.kernels import Phase
from powersig.simulation.planning import Job

GRID_S = 0.001
TRUTH = {"forward": Phase.FORWARD, "backward": Phase.BACKWARD, "update": Phase.OPTIMIZER}
TRAINING = ("full", "accum", "lora", "ddp")


def simulate(job, gpu, seconds, seed):
    """A trace, the true phase in each millisecond, and the true period of its steps (or NaN).

    The GPU's clock stretches a schedule, so the times are taken from the GPU model as it runs.
    """
    timed, segments = [], supply._segments

    def noting(schedules, *rest):
        ours, theirs = tee(schedules)
        for rows, schedule in zip(segments(theirs, *rest), ours, strict=True):
            timed.append((np.diff(rows[0][1::2], prepend=0), schedule.phase))
            yield rows

    with mock.patch.object(supply, "_segments", noting):
        trace = render(job.scheduler(gpu), gpu, seconds=seconds, seed=seed)
        samples = trace.samples()
    durations_s, phases = (np.concatenate(column) for column in zip(*timed, strict=True))
    ends_s = np.cumsum(durations_s)
    if job.workload in TRAINING:
        steps_s = np.diff(ends_s[:-1][(phases[:-1] == Phase.OPTIMIZER) & (phases[1:] != Phase.OPTIMIZER)])
    elif job.workload in ("prefill", "decode"):
        kernels = len(next(job_steps(job, gpu)).phase)
        steps_s = np.diff(ends_s[::kernels])
    else:
        steps_s = []
    truth = phases[ends_s.searchsorted(np.arange(GRID_S / 2, seconds, GRID_S))]
    return trace_from_array(samples, rate_hz=trace.rate_hz), truth, np.median(steps_s) if len(steps_s) else np.nan


def job_steps(job, gpu):
    setup = Setup(job.family, job.shape, gpu, job.sequences, job.sequence)
    return model_steps(job.workload, setup, np.random.default_rng(0))


def named(found, count):
    """The phase that was named in each millisecond, and `Phase.OTHER` where none was."""
    said = np.full(count, Phase.OTHER)
    for each in found.stretches:
        said[round(each.start_s / GRID_S) : round(each.end_s / GRID_S)] = TRUTH.get(each.phase, Phase.OTHER)
    return said


def tally(job, gpu, seconds, seed):
    trace, truth, period_s = simulate(job, gpu, seconds, seed)
    found = find_phases(trace)
    said = named(found, len(truth))
    counts = Counter(traces=1, passes=found.passes is not None, time=len(truth), named=np.count_nonzero(said))
    counts.update(right=np.count_nonzero((said == truth) & (said > 0)), steady=not found.stretches)
    if found.step:
        counts["period right" if abs(found.step.period_s / period_s - 1) < 0.05 else "period other"] += 1
    if found.passes and job.shape:
        counts["layers right"] += abs(found.passes.layers / job.shape.layers - 1) <= 0.1
    for name, phase in TRUTH.items():
        counts[f"{name} true"] += np.count_nonzero(truth == phase)
        counts[f"{name} said"] += np.count_nonzero(said == phase)
        counts[f"{name} both"] += np.count_nonzero((said == phase) & (truth == phase))
    return counts


def replay(folder, seconds):
    """Count the real timelines, as listed in a folder's index.csv, in whose replay passes are found."""
    totals, with_passes = Counter(), Counter()
    with (folder / "index.csv").open() as index, TemporaryDirectory() as scratch:
        for row in csv.DictReader(index):
            out = Path(scratch) / "replay.npy"
            powersig.simulate(str(next(folder.glob(row["name"] + ".csv*"))), out=out, seconds=seconds)
            totals[row["label"]] += 1
            with_passes[row["label"]] += find_phases(out).passes is not None
    for label, total in totals.items():
        print(f"{label}: passes found in {with_passes[label]} of {total}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--timelines", type=Path)
    arguments = parser.parse_args()
    if arguments.timelines:
        replay(arguments.timelines, arguments.seconds)
        return
    catalog = load_catalog()
    gpu = catalog.gpu("h200")
    jobs = [Job(workload, name, shape) for workload in MODEL_WORKLOADS for name, shape in catalog.models.items()]
    totals = defaultdict(Counter)
    for number, job in enumerate([*jobs, *(Job(name, name) for name in NON_AI_WORKLOADS)]):
        try:
            job.scheduler(gpu)
        except InputError:  # too large for the GPU
            continue
        counts = tally(job, gpu, arguments.seconds, 1000 * arguments.seed + number)
        size = "" if job.workload not in TRAINING else ", 4B up" if job.shape.parameters > 3.5e9 else ", smaller"
        totals[(job.workload if job.shape else "non-AI") + size].update(counts)
    print("| Simulated | Traces | Period within 5% | Another period | Passes found | Layers within 10% ", end="")
    print("| Time named | Right where named | Steady |\n" + "|---" * 9 + "|")
    for name, each in totals.items():
        right = f"{each['right'] / each['named']:.1%}" if each["named"] else ""
        cells = [name, *(each[key] for key in ("traces", "period right", "period other", "passes", "layers right"))]
        print("|", " | ".join(map(str, [*cells, f"{each['named'] / each['time']:.0%}", right, each["steady"]])), "|")
    training = sum((each for name, each in totals.items() if name.startswith(TRAINING)), Counter())
    print("\n| In training | Share of its time found | Share of other time given its name |\n|---|---|---|")
    for name in TRUTH:
        true, said, both = (training[f"{name} {key}"] for key in ("true", "said", "both"))
        print(f"| {name} | {both / true:.1%} | {(said - both) / (training['time'] - true):.1%} |")


if __name__ == "__main__":
    main()
