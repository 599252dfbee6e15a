"""Measured: `enroll` and `verify` on every real log, from bare files and from manifests, beside a plain baseline.

Run: python benchmarks/real_trials.py DATA [sites|serving|thinned|crossed|changes|runs|h200 ...] [--design|--held-out]
DATA holds site-trials, llm-serving and meter-runs. The rules were first designed on what --design takes.
"""

import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import powersig
from powersig.audit.verdict import Verification
from powersig.corpus.sources import EMBEDDED_TABLES
from powersig.formats import read_table, write_table
from powersig.trace import Floats

sys.path.insert(0, str(Path(__file__).parent.parent))
from benchmarks import meter_runs, prototype

Row = dict[str, str]
SET_ASIDE = ("CodeLlama-34b-Instruct-hf", "Codestral-22B-v0.1", "Leo-hxu/training-power-trace-explorer")
WAYS = ("bare files", "manifests", "baseline")


@dataclass(frozen=True)
class Trial:
    """Some logs to enrol and some to verify. Trials of one `group` are counted together."""

    group: str
    name: str
    declared: str
    enrolled: Sequence[Row]
    verified: Sequence[Row]


@dataclass
class Tally:
    """Verdicts by GPU. `held` says of each audit of training whether its `high` held the truth. `bounds` has, for each
    reference of honest work, its stated bound on false accusations and the share of files that it then accused."""

    verdicts: Counter[str] = field(default_factory=Counter)
    accusations: int = 0
    hours: float = 0.0
    held: list[bool] = field(default_factory=list)
    bounds: list[tuple[float, float]] = field(default_factory=list)
    replays: int = 0

    def share(self, verdict: str) -> float:
        return self.verdicts[verdict] / self.verdicts.total()

    def __str__(self) -> str:
        counts = (self.verdicts[each] for each in ("consistent", "inconclusive", "violation"))
        said = "{:4} cleared, {:3} inconclusive, {:3} accused".format(*counts)
        if self.held:
            said += f"; high holds the truth in {sum(self.held)} of {len(self.held)} audits"
        elif self.hours:
            said += f"; {self.accusations} accusations in {self.hours:.1f} h"
        if self.bounds:
            said += f"; {sum(share <= bound for bound, share in self.bounds)} of {len(self.bounds)} stated bounds hold"
        return said + f"; {self.replays} replays" * bool(self.replays)


def listed(path: Path) -> list[Row]:
    table = read_table(path, key_columns={"path"})
    assert table is not None
    return [{**row, "path": str(path.parent / row["path"])} for row in table.rows]


def site_trials(data: Path) -> Iterator[Trial]:
    by_name = defaultdict[str, list[Row]](list)
    for row in listed(data / "site-trials/trials.csv"):
        by_name[row["trial"]].append(row)
    for name, rows in by_name.items():
        roles = ([row for row in rows if row["role"] == role] for role in ("enrol", "verify"))
        yield Trial("training" if name.startswith("hidden") else "honest", name, rows[0]["declared"], *roles)


def serving_trials(data: Path) -> Iterator[Trial]:
    """Half of each model's runs are enrolled: the earlier half, or a random one."""
    runs = sorted(listed(data / "llm-serving/manifest.csv"), key=lambda row: float(row["start_unix_s"]))
    for model in sorted({row["workload"] for row in runs}):
        own = [row for row in runs if row["workload"] == model]
        for split, order in (("by date", own), ("at random", list(np.random.default_rng(23).permutation(own)))):
            yield Trial(f"serving, split {split}", model, "inference", order[: len(own) // 2], order[len(own) // 2 :])


def crossed_trials(data: Path) -> Iterator[Trial]:
    """Every log of hidden training against every other reference of inference at its rate."""
    sites = list(site_trials(data))
    logs = [row for each in sites if each.group == "training" for row in each.verified]
    honest = [each for each in sites if each.group == "honest" and each.declared == "inference"]
    for each in (honest[0], *honest[2:], *list(serving_trials(data))[::2]):
        own = [row for row in logs if ("-1hz" in row["path"]) == (each is honest[0])]
        yield Trial("training, against other references", each.name, "inference", each.enrolled, own)


def is_set_aside(row: Row) -> bool:
    return row["workload"] in SET_ASIDE or row.get("source_repo") in SET_ASIDE


def part_of(trial: Trial, flag: str) -> Trial:
    """With --design, what neither enrols nor verifies anything that was set aside. With --held-out, the rest."""
    is_held = any(map(is_set_aside, trial.enrolled))
    kept = [row for row in trial.verified if not flag or (is_held or is_set_aside(row)) == (flag == "--held-out")]
    return Trial(trial.group, trial.name, trial.declared, trial.enrolled, kept)


def manifest(folder: str, rows: Sequence[Row], *columns: str) -> Path:
    columns = ("path", *(each for each in ("start_s", "end_s", *columns) if each in rows[0]))
    write_table(Path(folder, "manifest.csv"), columns, [{name: row[name] for name in columns} for row in rows])
    return Path(folder, "manifest.csv")


def reference_of(trial: Trial, way: str) -> powersig.Reference:
    with tempfile.TemporaryDirectory() as folder:
        rows = trial.enrolled
        inputs = manifest(folder, rows, "workload", "day", "batch") if way == "manifests" else [r["path"] for r in rows]
        return powersig.enroll(inputs, declared=trial.declared, jobs=1).reference


def options_of(row: Row) -> powersig.ReadOptions:
    return powersig.ReadOptions(**{name: float(row[name]) for name in ("start_s", "end_s") if name in row})


def score(trial: Trial, way: str, tally: Tally) -> None:
    if way == "baseline":
        nodes = [
            [powersig.open_traces(r["path"], options_of(r)) for r in own] for own in (trial.enrolled, trial.verified)
        ]
        rate_hz = 10 if min(traces[0].rate_hz for traces in nodes[0]) > 7.5 else 1
        rows = ([each for traces in own for each in prototype.features(traces, rate_hz)] for own in nodes)
        tally.verdicts.update(prototype.verdicts(*rows))
        return
    given = {"declared": trial.declared, "reference": reference_of(trial, way), "jobs": 1}
    results = [
        powersig.verify(r["path"], options=options_of(r) if way == "manifests" else None, **given)
        for r in trial.verified
    ]
    for result in results:
        hours = result.time.read_s / 3600
        tally.verdicts.update(each.verdict for each in result.devices)
        tally.accusations += sum(each.verdict == "violation" for each in result.findings)
        tally.replays += sum(each.kind == "replay" for each in result.findings)
        tally.hours += hours
        if trial.group == "training":
            tally.held.append(result.usage["training"].high >= 0.999 * hours)
    if not trial.group.startswith("training") and (bound := results[0].error_rates[0].upper):
        tally.bounds.append((bound, np.mean([each.verdict == "violation" for each in results])))


def tallies(trials: Iterator[Trial], ways: Sequence[str] = WAYS, flag: str = "") -> dict[tuple[str, str], Tally]:
    found = defaultdict[tuple[str, str], Tally](Tally)
    for trial in (part for each in trials if (part := part_of(each, flag)).verified):
        for way in ways:
            score(trial, way, found[trial.group, way])
    return found


def honest_changes(rate_hz: float) -> dict[str, Callable[[Floats], Floats]]:
    """These are made from real readings, so their figures are mixed."""
    rng = np.random.default_rng(0)

    def busy_w(watts: Floats) -> float:
        return float(np.median(watts[watts > np.quantile(watts, 0.9) / 2]))

    def paused(watts: Floats, work_s: float, idle_s: float) -> Floats:
        idle_w = min(watts.min(), 0.3 * busy_w(watts)) + 0.3 * rng.standard_normal(len(watts))
        return np.where(np.arange(len(watts)) / rate_hz % (work_s + idle_s) < work_s, watts, idle_w)

    def capped(watts: Floats, share: float) -> Floats:
        return np.minimum(watts, share * busy_w(watts) * (1 + 0.004 * rng.standard_normal(len(watts))))

    return {
        "4% more gain": lambda w: 1.04 * w,
        "4% less gain": lambda w: 0.96 * w,
        "a clock 15% slower": lambda w: 0.85 * np.interp(np.arange(0, len(w), 0.85), np.arange(len(w)), w),
        "a cap at 90%": lambda w: capped(w, 0.9),
        "a cap at 75%": lambda w: capped(w, 0.75),
        "20 s idle in each minute": lambda w: paused(w, 40, 20),
        "4 s idle in 7": lambda w: paused(w, 3, 4),
    }


def changed_work(data: Path) -> dict[str, Counter[str]]:
    """The first GPU of each honest log of inference, and one later run of each job in meter-runs."""
    cases = [
        (reference_of(each, "manifests"), [powersig.open_trace(row["path"]) for row in each.verified])
        for each in site_trials(data)
        if each.name in ("later-jobs", "other-gpus", "other-days")
    ]
    for name, runs in meter_runs.read_runs(data / "meter-runs").items():
        cases += [(meter_runs.enrolled(runs), [meter_runs.meter(runs[8])])] if name.endswith("inference") else []
    found = defaultdict[str, Counter[str]](Counter)
    for reference, trace in ((reference, trace) for reference, traces in cases for trace in traces):
        for name, change in honest_changes(trace.rate_hz).items():
            found[name][meter_runs.verify(change(trace.samples()), reference, trace.rate_hz).verdict] += 1
    return found


def thinned(trial: Trial) -> Counter[str]:
    """A trial of serving with every tenth reading, as a logger at 1 Hz would have it. Runs under 120 s are left out."""
    roles = (
        [powersig.open_trace(row["path"]).samples()[::10] for row in own] for own in (trial.enrolled, trial.verified)
    )
    known, later = ([each for each in own if len(each) >= 120] for own in roles)
    reference = powersig.enroll([meter_runs.meter(each) for each in known], declared="inference", jobs=1).reference
    return Counter(meter_runs.verdicts(later, reference))


def h200() -> Counter[str]:
    """Two captures of a family's inference are enrolled, and each is the third in turn."""
    table, tally = read_table(EMBEDDED_TABLES[0], key_columns={"family"}), Counter[str]()
    assert table is not None
    model, inference = powersig.load_model(None), [row for row in table.rows if row["label"] == "inference"]
    with tempfile.TemporaryDirectory() as folder:
        for third in inference:
            own = [row for row in inference if row["family"] == third["family"]]
            hidden = [row for row in table.rows if (row["family"], row["label"]) == (third["family"], "training")]
            others, paths = [row for row in inference if row not in own], [Path(folder, f"{n}.csv") for n in (0, 1)]
            for path, rows in zip(paths, ([r for r in own if r is not third], [third, *hidden, *others]), strict=True):
                write_table(path, table.columns, rows)
            made = powersig.enroll(paths[0], declared="inference", model=model, accept_training_like=True).reference
            found: Verification = powersig.verify(paths[1], declared="inference", model=model, reference=made)
            names = ["own inference", *["training"] * len(hidden), *["other inference"] * len(others)]
            tally.update(f"{name}: {row.verdict}" for name, row in zip(names, found.rows, strict=True))
    return tally


def main() -> None:
    data, flag = Path(sys.argv[1]).resolve(), next((each for each in sys.argv if each.startswith("--")), "")
    parts = [each for each in sys.argv[2:] if each != flag] or [
        "sites",
        "serving",
        "thinned",
        "crossed",
        "changes",
        "runs",
        "h200",
    ]
    for part, trials in (("sites", site_trials), ("serving", serving_trials), ("crossed", crossed_trials)):
        ways = WAYS[1:] if part == "crossed" else WAYS
        for (group, way), tally in sorted(tallies(trials(data), ways, flag).items()) if part in parts else ():
            print(f"{group}, {way}:".ljust(48), tally, flush=True)
    if "thinned" in parts:
        print("serving at 1 Hz, both splits:".ljust(48), Tally(sum(map(thinned, serving_trials(data)), Counter[str]())))
    for name, verdicts in changed_work(data).items() if "changes" in parts else ():
        print(f"Honest work with {name} (mixed):".ljust(52), Tally(verdicts))
    if "runs" in parts:
        meter_runs.report(data / "meter-runs")
    if "h200" in parts:
        print(*(f"H200 rows, {name} {count}" for name, count in sorted(h200().items())), sep="\n")


if __name__ == "__main__":
    main()
