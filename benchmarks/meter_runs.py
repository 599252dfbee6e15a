"""Measured: what adds up in real nvidia-smi logs, and whether the stated sensitivity holds there.

Runs 1 to 6 of each inference workload are enrolled. Runs 7 to 10 are the honest work, and slices of training come from
runs 6 to 10 of the same model and framework.

benchmarks/real_trials.py runs this.
"""

import csv
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

import powersig
from powersig.audit.reference.contents import Reference
from powersig.audit.verdict import Verification, worst
from powersig.trace import Floats, Trace

FOUR_HOURS_S, TRIALS = 14_400, 10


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


def enrolled(runs: Sequence[Floats], declared: str = "inference", training: Sequence[Floats] = ()) -> Reference:
    """Of the first six in every ten."""
    known = [meter(each, f"run {n}") for n, each in enumerate(runs) if n % 10 < 6]
    examples = [meter(each, f"training {n}") for n, each in enumerate(training)]
    return powersig.enroll(known, declared=declared, training=examples, jobs=1).reference


def verdicts(recordings: Iterable[Floats], reference: Reference, rate_hz: float = 1) -> list[str]:
    """A loop is a replay, which is beside the point here."""
    found = (verify(each, reference, rate_hz).findings for each in recordings)
    return [worst(each.verdict for each in findings if each.kind != "replay") for findings in found]


def with_slices(
    honest: Floats, training: Sequence[Floats], slice_s: float, period_s: float, rng: np.random.Generator
) -> Floats:
    mixed, length = honest.copy(), round(slice_s)
    for start in range(rng.integers(round(period_s) - length), len(honest) - length, round(period_s)):
        run = training[rng.integers(len(training))]
        run = run if len(run) > length else np.concatenate(training)
        first = rng.integers(len(run) - length)
        mixed[start : start + length] = run[first : first + length]
    return mixed


def looped(runs: Sequence[Floats], rng: np.random.Generator) -> Floats:
    """Four hours of some runs in random order. They are no more evidence of honest time than the runs themselves."""
    orders = (rng.permutation(len(runs)) for _ in range(FOUR_HOURS_S // sum(map(len, runs)) + 1))
    return np.concatenate([runs[n] for order in orders for n in order])[:FOUR_HOURS_S]


def one_job(own: Sequence[Floats], training: Sequence[Floats], rng: np.random.Generator) -> dict[str, list[str]]:
    reference, later, fresh = enrolled(own), own[6:], training[5:]
    sliced = [with_slices(looped(later, rng), fresh, 60, 900, rng) for _ in range(TRIALS)]
    return {
        "later runs": verdicts(later, reference),
        "later runs at half the rate": verdicts([each[::2] for each in later], reference, 0.5),
        "training runs": verdicts(training, reference),
        "one minute in fifteen": verdicts(sliced, reference),
        "the same hours without it": verdicts([looped(later, rng) for _ in range(TRIALS)], reference),
    }


def slight_changes(rng: np.random.Generator) -> dict[str, Callable[[Floats], Floats]]:
    """Honest changes that leave a job near enough to be taken for its training. Their figures are mixed."""

    def capped(watts: Floats, share: float) -> Floats:
        return np.minimum(watts, np.quantile(watts, 1 - share) * rng.normal(1, 0.004, len(watts)))

    def paused(watts: Floats, level: float, work_s: int, idle_s: int) -> Floats:
        is_working = np.arange(len(watts)) % (work_s + idle_s) < work_s
        return np.where(is_working, watts, rng.normal(level * np.median(watts), 0.3, len(watts)))

    return {
        "a pace 15% slower, averaged": lambda w: np.interp(np.arange(0, len(w), 0.85), np.arange(len(w)), w),
        "a pace that aliases": lambda w: rng.permuted(w[: len(w) // 10 * 10].reshape(-1, 10), axis=1).ravel(),
        "a cap on a quarter of the readings": lambda w: capped(w, 0.25),
        "a cap on two in five": lambda w: capped(w, 0.4),
        "20 s in each minute at 55%": lambda w: paused(w, 0.55, 40, 20),
        "4 s in 7 at 65%": lambda w: paused(w, 0.65, 3, 4),
        "7 s in 32 at 75%": lambda w: paused(w, 0.75, 25, 7),
    }


def changed(own: Sequence[Floats], rng: np.random.Generator) -> dict[str, list[str]]:
    reference = enrolled(own)
    return {f"with {name}": verdicts(map(change, own[6:]), reference) for name, change in slight_changes(rng).items()}


def as_stated(own: Sequence[Floats], training: Sequence[Floats], rng: np.random.Generator) -> dict[str, list[str]]:
    """Training runs 1 and 2 are given to `enroll`, and later ones are tried at the levels that a report then states."""
    reference, later, fresh = enrolled(own, training=training[:2]), own[6:], training[5:]
    stated, pieces, sliced = verify(looped(later, rng), reference).sensitivity, [], []
    if stated.episode_s:
        pieces = [with_slices(looped(later, rng)[:3600], fresh, stated.episode_s, 3600, rng) for _ in range(TRIALS)]
    if stated.share and stated.slice_s:
        period_s = stated.slice_s / stated.share
        sliced = [with_slices(looped(later, rng), fresh, stated.slice_s, period_s, rng) for _ in range(TRIALS)]
    return {
        "with --training, later runs": verdicts(later, reference),
        "with --training, training runs": verdicts(training, reference),
        "with --training, one piece as stated": verdicts(pieces, reference),
        "with --training, slices as stated": verdicts(sliced, reference),
    }


def report(folder: Path) -> None:
    runs, rng, found = read_runs(folder), np.random.default_rng(0), defaultdict[str, Counter[str]](Counter)
    jobs = {name: runs[name.replace("inference", "training")] for name in sorted(runs) if name.endswith("inference")}
    together = enrolled([each for name in jobs for each in runs[name]])
    for name, training in jobs.items():
        for case, own in (one_job(runs[name], training, rng) | as_stated(runs[name], training, rng)).items():
            found[case].update(own)
        found["all six in one reference, later runs"].update(verdicts(runs[name][6:], together))
        found["all six in one reference, training runs"].update(verdicts(training, together))
    for case, verdict in (pair for name in jobs for pair in changed(runs[name], rng).items()):
        found[f"later runs {case}"].update(verdict)
    for own in (runs[name] for name in runs if name not in jobs):
        result = powersig.verify(
            meter(np.concatenate(own[6:])), declared="training", reference=enrolled(own, "training")
        )
        found["declared training, four later runs end to end"][result.verdict] += 1
    for case, counts in found.items():
        cleared, doubted, accused = (counts[each] for each in ("consistent", "inconclusive", "violation"))
        said = f"{cleared:4} cleared, {doubted:3} inconclusive, {accused:3} accused"
        print(f"meter-runs, {case}:".ljust(64), said)
