"""How well hours are counted: 600 s of training among inference, and the benchmarks of one server told apart.

Run: python benchmarks/accounting.py DATA [real|servers|probe ...] [--design]
DATA holds meter-runs and power-logs. The rules were designed on the runs that --design takes.
"""

import csv
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np

import powersig
from powersig.audit.verdict import Usage
from powersig.trace import Floats

TRAINING_S, PROBE_HZ = 600, 50_000
BOTH = ("inference", "training")


@cache
def rows(folder: Path) -> list[dict[str, str]]:
    with (folder / "manifest.csv").open(encoding="utf-8") as stream:
        return [{**row, "path": str(folder / row["path"])} for row in csv.DictReader(stream)]


def enrolled(listed: list[dict[str, str]], labels: tuple[str, ...]) -> powersig.Reference:
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "manifest.csv").open("w", newline="", encoding="utf-8") as stream:
            writer = csv.DictWriter(stream, list(listed[0]))
            writer.writeheader()
            writer.writerows(listed)
        return powersig.enroll(Path(folder, "manifest.csv"), declared=labels, jobs=1).reference


def real_trials(data: Path, captures: tuple[int, ...]) -> Iterator[tuple[str, Usage, float]]:
    """Each workload's training and inference are enrolled on runs 1 to 6, and later runs are spliced."""
    rng, runs = np.random.default_rng(0), {(r["workload"], int(r["capture"])): r for r in rows(data / "meter-runs")}

    def busy(workload: str, capture: int) -> Floats:
        row = runs[workload, capture]
        options = powersig.ReadOptions(rate_hz=1, start_s=float(row["start_s"]), end_s=float(row["end_s"]))
        return powersig.open_trace(row["path"], options).samples()

    for serving in sorted({name for name, _ in runs if name.endswith("inference")}):
        training = serving.replace("inference", "training")
        reference = enrolled([runs[key] for key in product((serving, training), range(1, 7))], BOTH)
        for capture, _ in product(captures, range(3)):
            honest, trained = busy(serving, capture), busy(training, capture)
            cut, first = round(rng.uniform(0.4, 0.6) * len(honest)), rng.integers(len(trained) - TRAINING_S)
            values = np.concatenate([honest[:cut], trained[first : first + TRAINING_S], honest[cut:]])
            trace = powersig.trace_from_array(values, rate_hz=1, unit="W")
            yield serving, powersig.verify(trace, declared=BOTH, reference=reference).usage["training"], TRAINING_S


def probe_trials(seeds: range) -> Iterator[tuple[str, Usage, float]]:
    """Only serving is enrolled, so the classifier names the training. The first trial has 600 s, the others less."""

    def made(work: str, seconds: float, seed: int) -> powersig.Trace:
        return powersig.simulate(work, seconds=seconds, rate_hz=PROBE_HZ, seed=seed).trace

    reference = powersig.enroll([made("serving", 40, seed) for seed in range(3)], declared="inference").reference
    for seed in seeds:
        work, rng = ("full", "lora", "accum")[seed % 3], np.random.default_rng(seed)
        training_s = TRAINING_S if seed == seeds[0] else rng.uniform(10, 25)
        honest, cut = made("serving", 24, seed).samples(), round(rng.uniform(10, 14) * PROBE_HZ)
        values = np.concatenate([honest[:cut], made(work, training_s, seed).samples(), honest[cut:]])
        trace = powersig.trace_from_array(values, rate_hz=PROBE_HZ, unit="A")
        usage = powersig.verify(trace, declared="inference", reference=reference).usage
        yield "600 s" if seed == seeds[0] else f"10-25 s of {work}", usage["training"], training_s


def booked_share(data: Path, held_out: int) -> tuple[float, str]:
    """The share of the time of one run of each B200 benchmark, joined, that is booked to the right workload."""
    runs = [row for row in rows(data / "power-logs") if row["gpu"] == "B200"]
    tried = [row for row in runs if row["path"].endswith(f"-{held_out}.csv.gz")]
    known = [{key: row[key] for key in ("path", "label", "workload")} for row in runs if row not in tried]
    parts = [powersig.open_trace(row["path"]) for row in tried]
    rate_hz, values = parts[0].rate_hz, [each.samples() for each in parts]
    trace = powersig.trace_from_array(np.concatenate(values), rate_hz=rate_hz, unit="W")
    result = powersig.verify(trace, declared="training", reference=enrolled(known, ("training",)))
    edges_s = np.cumsum([0, *map(len, values)]) / rate_hz
    right_s = sum(
        max(min(each.end_s, edges_s[n + 1]) - max(each.start_s, edges_s[n]), 0)
        for each in result.devices[0].activity
        for n, row in enumerate(tried)
        if each.workload == row["workload"]
    )
    return right_s / edges_s[-1], result.verdict


def summarise(trials: Iterator[tuple[str, Usage, float]]) -> None:
    scores = [
        (n, 3600 * u.gpu_hours / s - 1, u.low <= s / 3600 <= u.high, 3600 * (u.high - u.low)) for n, u, s in trials
    ]
    for name in (*dict.fromkeys(each[0] for each in scores), "all"):
        errors, holds, widths_s = np.array([each[1:] for each in scores if name in (each[0], "all")]).T
        print(
            f"{name:38} error: median {np.median(abs(errors)):5.1%}, worst {max(errors, key=abs):+6.1%}; "
            f"within 20%: {(abs(errors) <= 0.2).sum()} of {len(errors)}; interval holds: {holds.sum():.0f}, "
            f"median width {np.median(widths_s):.0f} s"
        )


def main() -> None:
    data, is_design = Path(sys.argv[1]).resolve(), "--design" in sys.argv
    parts = {"real", "servers", "probe"} & set(sys.argv) or {"real", "servers", "probe"}
    if "real" in parts:
        summarise(real_trials(data, (7, 8) if is_design else (9, 10)))
    for held_out in ((1, 2, 3) if is_design else (4,)) if "servers" in parts else ():
        print(
            "B200 run {}: {:.1%} of the time is booked rightly; the verdict is {}".format(
                held_out, *booked_share(data, held_out)
            )
        )
    if "probe" in parts:
        summarise(probe_trials(range(10, 17) if is_design else range(100, 131)))


if __name__ == "__main__":
    main()
