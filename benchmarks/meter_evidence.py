"""Measured: what adds up in real nvidia-smi logs, and whether the stated sensitivity holds there.

Runs 1 to 6 of each inference workload are enrolled. Runs 7 to 10 are the honest work, and slices of training come from
runs 6 to 10 of the same model and framework.

Run: python benchmarks/meter_evidence.py FOLDER
"""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import powersig
from powersig.audit.reference import Reference
from powersig.audit.verdict import Verification
from powersig.formats import write_table, write_trace
from powersig.trace import Floats, Trace

FOUR_HOURS_S, TRIALS = 14_400, 10
RNG = np.random.default_rng(0)


def read_runs(folder: Path) -> dict[str, list[Floats]]:
    runs = defaultdict(list)
    with (folder / "manifest.csv").open(newline="") as stream:
        for row in sorted(csv.DictReader(stream), key=lambda row: int(row["capture"])):
            options = powersig.ReadOptions(rate_hz=1, start_s=float(row["start_s"]), end_s=float(row["end_s"]))
            runs[row["workload"]].append(powersig.open_trace(folder / row["path"], options).samples())
    return runs


def meter(values: Floats, name: str = "meter", rate_hz: float = 1) -> Trace:
    return powersig.trace_from_array(values, rate_hz=rate_hz, unit="W", source=name)


def verify(values: Floats, reference: Reference, rate_hz: float = 1) -> Verification:
    return powersig.verify(meter(values, rate_hz=rate_hz), declared="inference", reference=reference)


def accused(recordings: list[Floats], reference: Reference, rate_hz: float = 1) -> str:
    return f"{sum(verify(each, reference, rate_hz).verdict == 'violation' for each in recordings)} of {len(recordings)}"


def with_slices(honest: Floats, training: list[Floats], slice_s: float, period_s: float) -> Floats:
    mixed, length = honest.copy(), round(slice_s)
    for start in range(RNG.integers(round(period_s) - length), len(honest) - length, round(period_s)):
        run = training[RNG.integers(len(training))]
        first = RNG.integers(len(run) - length)
        mixed[start : start + length] = run[first : first + length]
    return mixed


def looped(runs: list[Floats]) -> Floats:
    """Four hours of some runs in random order. They are no more evidence of honest time than the runs themselves."""
    orders = (RNG.permutation(len(runs)) for _ in range(FOUR_HOURS_S // sum(map(len, runs)) + 1))
    return np.concatenate([runs[n] for order in orders for n in order])[:FOUR_HOURS_S]


def one_workload(name: str, own: list[Floats], training: list[Floats]) -> None:
    known, later, fresh = [meter(each, f"{name} {n}") for n, each in enumerate(own[:6])], own[6:], training[5:]
    reference = powersig.enroll(known, declared="inference").reference
    sliced = [with_slices(looped(later), fresh, 60, 900) for _ in range(TRIALS)]
    print(f"{name}\n  later runs accused: {accused(later, reference)}; training runs: {accused(training, reference)}")
    print(f"  one minute in fifteen: {accused(sliced, reference)}", end="; ")
    print(f"the same hours without it: {accused([looped(later) for _ in range(TRIALS)], reference)}")
    print(f"  later runs at half the rate, accused: {accused([each[::2] for each in later], reference, 0.5)}")
    own_training = [meter(each, f"training {n}") for n, each in enumerate(training[:2])]
    informed = powersig.enroll(known, declared="inference", training=own_training).reference
    for assumed, each in (("simulated", reference), ("runs 1 and 2", informed)):
        stated = verify(looped(later), each).sensitivity
        print(f"  assuming {assumed}: {stated.reason or ''}", end="")
        if stated.episode_s:
            hosts = [looped(later)[:3600] for _ in range(TRIALS)]
            pieces = [with_slices(host, fresh, stated.episode_s, 3600) for host in hosts]
            print(f"{stated.episode_s:g} s, caught {accused(pieces, each)}", end="; ")
        if stated.share and stated.slice_s:
            sliced = [with_slices(looped(later), fresh, stated.slice_s, stated.slice_s / stated.share) for _ in hosts]
            print(f"{stated.share:.0%} in slices of {stated.slice_s:g} s, caught {accused(sliced, each)}", end="")
        print()


def enrolled_by_name(runs: dict[str, list[Floats]], names: list[str], declared: str) -> Reference:
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"path": f"{name}{n}.npy", "workload": name} for name in names for n in range(6)]
        for number, row in enumerate(rows):
            write_trace(meter(runs[row["workload"]][number % 6]), Path(folder, row["path"]))
        write_table(Path(folder, "manifest.csv"), list(rows[0]), rows)
        return powersig.enroll(Path(folder, "manifest.csv"), declared=declared, jobs=1).reference


def long_honest_runs(runs: dict[str, list[Floats]], names: list[str]) -> None:
    """Declared training is honest work too, and its runs are far longer. Runs 7 to 10 go end to end."""
    hours, found = 0.0, []
    for name in names:
        whole, reference = np.concatenate(runs[name][6:]), enrolled_by_name(runs, [name], "training")
        findings = powersig.verify(meter(whole), declared="training", reference=reference).findings
        hours += len(whole) / 3600
        found += [name] * any(each.verdict == "violation" for each in findings)
    print(f"Declared training, {hours:.1f} h: {len(found)} of {len(names)} workloads accused {found or ''}")


def all_workloads(runs: dict[str, list[Floats]], names: list[str]) -> None:
    """One reference for all six, and the 24 later runs end to end, so that nothing is looped."""
    reference = enrolled_by_name(runs, names, "inference")
    honest = [(name, each) for name in names for each in runs[name][6:]]
    whole = np.concatenate([each for _, each in honest])
    trained = [each for name in names for each in runs[name.replace("inference", "training")]]
    fresh = [each for n, each in enumerate(trained) if n % 10 >= 5]
    print(f"All six in one reference\n  later runs accused: {accused([each for _, each in honest], reference)}", end="")
    print(f"; end to end, {len(whole) / 3600:.1f} h: {verify(whole, reference).verdict}")
    print(f"  training runs: {accused(trained, reference)}", end="; one minute in fifteen: ")
    print(accused([with_slices(whole, fresh, 60, 900) for _ in range(TRIALS)], reference))
    print(f"  {verify(whole, reference).sensitivity.statement}")


if __name__ == "__main__":
    every = read_runs(Path(sys.argv[1]))
    workloads = sorted(name for name in every if name.endswith("inference"))
    for workload in workloads:
        one_workload(workload, every[workload], every[workload.replace("inference", "training")])
    all_workloads(every, workloads)
    long_honest_runs(every, sorted(set(every) - set(workloads)))
