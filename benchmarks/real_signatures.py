"""Measured: `enroll` and `verify` on the embedded H200 rows and, given their folder, on nvidia-smi logs.

Run: python benchmarks/real_signatures.py [FOLDER]
"""

import csv
import sys
import tempfile
from collections import Counter
from pathlib import Path

import powersig
from powersig.corpus.embedded import EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.formats import write_table

Rows = list[dict[str, str]]


def read(path: Path) -> Rows:
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def table(folder: str, name: str, rows: Rows) -> Path:
    write_table(Path(folder, name), list(rows[0]), rows)
    return Path(folder, name)


def h200(folder: str) -> None:
    """Each capture is the third in turn. The borrowed spread has not seen the family, and the classifier only advises.

    The control is the honest inference of the other families: it is other work too.
    """
    rows, tally = read(EMBEDDED_TABLES[0]), Counter[str]()
    model, inference = powersig.load_model(SHIPPED_MODEL), [row for row in rows if row["label"] == "inference"]
    for third in inference:
        own = [row for row in inference if row["family"] == third["family"]]
        known = table(folder, "known.csv", [row for row in own if row is not third])
        made = powersig.enroll(known, declared="inference", model=model, accept_training_like=True).reference
        hidden = [row for row in rows if (row["family"], row["label"]) == (third["family"], "training")]
        others = [row for row in inference if row not in own]
        tried = table(folder, "tried.csv", [third, *hidden, *others])
        names = ["own inference", *["training"] * len(hidden), *["other inference"] * len(others)]
        found = powersig.verify(tried, declared="inference", model=model, reference=made)
        tally.update(f"{name}: {row.verdict}" for name, row in zip(names, found.rows, strict=True))
    print(*(f"{name} {count}" for name, count in sorted(tally.items())), sep="\n")


def meters(folder: str, logs: Path) -> None:
    """Enrol runs 1 to 6 of each inference workload. Try its other runs, and training of that model and framework."""
    rows = [row | {"path": str(logs.resolve() / row["path"])} for row in read(logs / "manifest.csv")]
    tally = Counter[str]()
    for workload in sorted({row["workload"] for row in rows if row["label"] == "inference"}):
        known = [row for row in rows if row["workload"] == workload and int(row["capture"]) <= 6]
        tried = [
            r for r in rows if r["workload"] in (workload, workload.replace("inference", "training")) and r not in known
        ]
        made = powersig.enroll(table(folder, "known.csv", known), declared="inference").reference
        found = powersig.verify(table(folder, "tried.csv", tried), declared="inference", reference=made)
        tally.update(f"meter, {row.tags['label']}: {row.verdict}" for row in found.rows)
    print(*(f"{name} {count}" for name, count in sorted(tally.items())), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        h200(scratch)
        if sys.argv[1:]:
            meters(scratch, Path(sys.argv[1]))
