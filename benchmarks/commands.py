"""Time each command and its Python call, on an input and on one ten times as large, beside the cost of reading that.

Run: python benchmarks/commands.py [WORD ...] (needs 2.5 GB of temporary disk; Linux or macOS)
With words, only the rows whose titles hold one are timed. Without, the table also goes into benchmarks/README.md.
"""

import os

os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "POWERSIG_CACHE": "off"}

import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import inputs
import numpy as np
import pandas as pd
from inputs import DAY_S, fresh, node, reference
from timing import best_times, process_cost, processor_s
from workload import RATE_HZ

import powersig

README = Path(__file__).resolve().with_name("README.md")
HEAD = """\
| Command | Larger input | Reading, s | Call, s | Growth | Over reading | Process, s | Growth | Over pandas | Peak MB |
|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"""
FLAGS = {"feature_set": "set", "rate_hz": "rate", "to_rate_hz": "to-rate"}
SLOW_S = 8
FEW_FITS = {"folds": 2, "shuffles": 1, "jobs": 1}


class Call(NamedTuple):
    """The arguments of a function, from which those of its command follow. `read` are its inputs, if not `first`."""

    first: list[Any]
    named: dict[str, Any]
    read: list[str] | None = None


def call(*first: Any, read: list[str] | None = None, **named: Any) -> Call:
    return Call(list(first), named, read)


def audit(*first: Any, **named: Any) -> Call:
    return call(*first, **{"declared": "inference,idle", "reference": named.get("reference") or reference()} | named)


def listed(manifest: str) -> list[str]:
    return [str(Path(manifest).parent / each) for each in pd.read_csv(manifest)["path"]]


# The command's words, what the larger input is, the function, and its arguments at a size of 1 or 10.
CASES: list[tuple[str, str, Callable[..., object], Callable[[int], Call]]] = [
    ("verify", "10 days of 8 GPUs at 1 Hz", powersig.verify, lambda n: audit(node(n, DAY_S))),
    (
        "verify",
        "A day of 8 at 10 Hz",
        powersig.verify,
        lambda n: audit(node(n, DAY_S // 10, 10), reference=reference(10)),
    ),
    (
        "verify",
        "10 days at 1 Hz, of 12 jobs, idle and other work",
        powersig.verify,
        lambda n: audit(node(n, DAY_S, 1, True), reference=reference(1, True)),
    ),
    (
        "verify",
        "A day at 10 Hz, likewise",
        powersig.verify,
        lambda n: audit(node(n, DAY_S // 10, 10, True), reference=reference(10, True)),
    ),
    (
        "verify",
        "10 days at 1 Hz, as `time,gpu,watts`",
        powersig.verify,
        lambda n: audit(inputs.plain_node(n)),
    ),
    ("verify", "10 days at 1 Hz, with no reference", powersig.verify, lambda n: call(node(n, DAY_S), declared="idle")),
    (
        "verify",
        "A day at 1 Hz, with a signed report",
        powersig.verify,
        lambda n: audit(node(n, DAY_S // 10), report=fresh("out"), key=inputs.key()),
    ),
    (
        "verify",
        "100 s of a probe at 200 kS/s",
        powersig.verify,
        lambda n: audit(inputs.probe(n), reference=inputs.probe_reference()),
    ),
    (
        "check",
        "That signed report and its log",
        powersig.check,
        lambda n: call(
            inputs.signed_report(n),
            public_key=inputs.key() + ".pub",
            recording=(log := node(n, DAY_S // 10)),
            reference=reference(),
            read=[log],
        ),
    ),
    (
        "enroll",
        "100 workloads at 1 Hz",
        powersig.enroll,
        lambda n: call(
            rows := inputs.workloads(10 * n), declared="inference", out=fresh("out.json"), jobs=1, read=listed(rows)
        ),
    ),
    ("fleet", "20 nodes, an hour each", powersig.fleet, lambda n: audit(inputs.nodes(n), jobs=1, read=inputs.nodes(n))),
    (
        "monitor",
        "10 hours of 8 GPUs at 1 Hz",
        powersig.monitor,
        lambda n: audit(node(n, 3600), log=fresh("out.log"), follow=False),
    ),
    ("report", "That monitor's log", powersig.report_log, lambda n: call(inputs.monitor_log(n), out=fresh("out"))),
    *(
        (
            "inspect",
            f"3 million rows of CSV{words}",
            powersig.inspect,
            lambda n, layout=layout: call(inputs.waveform_csv(n, layout)),
        )
        for layout, words in (("plain", ""), ("comments", ", a comment every 300"), ("commas", ", decimal commas"))
    ),
    ("classify", "50 s at 9.77 MS/s", powersig.classify, lambda n: call(inputs.paper_trace(n), rate_hz=RATE_HZ)),
    (
        "features",
        "The same, as `paper` features",
        powersig.extract_features,
        lambda n: call(inputs.paper_trace(n), rate_hz=RATE_HZ, feature_set="paper", out="out.csv"),
    ),
    ("phases", "100 s at 200 kS/s", powersig.find_phases, lambda n: call(inputs.probe(n, "full"))),
    ("phases", "300 s of the same", powersig.find_phases, lambda n: call(inputs.probe(3 * n, "full"))),
    (
        "convert",
        "100 s of the same, to 50 kS/s",
        powersig.convert,
        lambda n: call(inputs.probe(n, "full"), out="out.npz", to_rate_hz=50_000),
    ),
    (
        "record",
        "2 s of the same, replayed",
        powersig.record,
        lambda n: call(f"replay:{inputs.probe(1, 'full')}", out=fresh("out.psrec"), seconds=n / 5, read=[]),
    ),
    ("train", "1,240 rows, two folds", powersig.train, lambda n: call(inputs.table(n), out="out.json", **FEW_FITS)),
    ("evaluate", "The same", powersig.evaluate, lambda n: call(inputs.table(n), **FEW_FITS)),
    ("redteam", "The same", powersig.red_team, lambda n: call(inputs.table(n), **FEW_FITS)),
    (
        "reproduce",
        "60 recordings, two folds",
        powersig.reproduce,
        lambda n: call(folder := inputs.corpus(n), out=fresh("out"), **FEW_FITS, read=listed(f"{folder}/manifest.csv")),
    ),
    (
        "attack",
        "10 trials",
        powersig.attack,
        lambda n: call(out=fresh("out"), target="screening", trials=n, confirm=n, jobs=1),
    ),
    ("simulate", "100 s", powersig.simulate, lambda n: call("full", seconds=10 * n, out="out.npy", read=[])),
    (
        "simulate sweep",
        "30 recordings",
        powersig.simulate_sweep,
        lambda n: call(out=fresh("out"), recordings=3 * n, feature_set="survey", jobs=1),
    ),
]


def in_python(function: Callable[..., object], made: Callable[[], Call]) -> float:
    first, named, _ = made()
    if "rate_hz" in named:
        named["options"] = powersig.ReadOptions(rate_hz=named.pop("rate_hz"))
    return best_times({"": partial(function, *first, **named)}, rounds=1)[""]


def typed(command: str, made: Call) -> list[object]:
    words = ["-m", "powersig", *command.split(), *np.hstack([[], *made.first]), "--quiet"]
    for name, value in made.named.items():
        flag = FLAGS.get(name, name).replace("_", "-")
        words += [f"--no-{flag}"] if value is False else [f"--{flag}", value]
    return words


def read(path: str) -> object:
    """As a user would who only wants the numbers. pandas is left with the text of any dates and units."""
    if path.endswith(".csv"):
        comment, is_german = "#" if "comments" in path else None, "commas" in path
        return pd.read_csv(path, comment=comment, sep=";" if is_german else ",", decimal="," if is_german else ".")
    return np.load(path) if path.endswith(".npy") else Path(path).read_bytes()


@cache
def reading_s(paths: tuple[str, ...]) -> float:
    return best_times({"": lambda: [read(each) for each in paths]}, rounds=2)[""]


def row(command: str, title: str, function: Callable[..., object], arguments: Callable[[int], Call]) -> str:
    small, large = partial(arguments, 1), partial(arguments, 10)
    # A first call pays for imports, and a first process for bytecode. That matters only if there is little else.
    if (small_s := in_python(function, small)) < SLOW_S:
        small_s = in_python(function, small)
        process_cost(*typed(command, small()))
    large_s = in_python(function, large)
    few, many = (process_cost(*typed(command, each())) for each in (small, large))
    paths = tuple(large().first[:1] if large().read is None else large().read)
    read_s, over_pandas = reading_s(paths) if paths else 0, ""
    if len(paths) == 1 and paths[0].startswith("node"):
        parse = partial(process_cost, "-c", f"import pandas; pandas.read_csv({paths[0]!r})")
        pairs = [(process_cost(*typed(command, large())), parse()) for _ in range(2)]
        ours, theirs = (min(each.processor_s for each in own) for own in zip(*pairs, strict=True))
        over_pandas = f"{ours / theirs:.1f}"
    cells = (
        *(f"`{command}`", title, f"{read_s:.2g}" * bool(paths)),
        *(f"{small_s:.2f}, {large_s:.2f}", f"{large_s / small_s:.1f}", f"{large_s / read_s:,.1f}" if paths else ""),
        *(f"{few.processor_s:.1f}, {many.processor_s:.1f}", f"{many.processor_s / few.processor_s:.1f}", over_pandas),
        f"{few.peak_mb:.0f}, {many.peak_mb:.0f}",
    )
    return f"| {' | '.join(cells)} |"


def main(words: list[str]) -> None:
    rows = [HEAD]
    print(HEAD)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        # An installed package has its bytecode, as pandas does.
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(Path(folder, "bytecode"))}
        for case in CASES:
            if not words or any(word in f"{case[0]} {case[1]}" for word in words):
                try:
                    rows.append(row(*case))
                except (powersig.InputError, RuntimeError) as error:  # one refusal must not cost the other rows
                    rows.append(f"| `{case[0]}` | Failed: {' '.join(str(error).split())} |")
                print(rows[-1], flush=True)
    print(f"\nThis took {processor_s():.0f} s of processor time")
    if not words:
        table = "\n".join(rows) + "\n"
        README.write_text(re.sub(r"^\| Command .*\n(\|.*\n)*", lambda _: table, README.read_text(), flags=re.MULTILINE))


if __name__ == "__main__":
    main(sys.argv[1:])
