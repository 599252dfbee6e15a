"""Record a labelled corpus, one workload after another."""

import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from powersig.capture import connect
from powersig.corpus.campaign_file import Capture, Plan
from powersig.corpus.manifest import manifest_rows, write_manifest
from powersig.corpus.real_jobs import record_work
from powersig.corpus.records import THROUGHPUT_COLUMN
from powersig.errors import InputError
from powersig.formats.locks import locked_folder
from powersig.parallel import Progress
from powersig.workloads.worker import StoppedError, Worker, WorkloadError


@dataclass(frozen=True)
class Campaign:
    """Of the `planned` captures, some were `done_before` and some are `recorded` now. `errors` are of the others."""

    manifest: str
    planned: int
    done_before: int
    recorded: int
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def record_campaign(plan: Plan, folder: Path, stop: threading.Event, progress: Progress | None) -> Campaign:
    """Record the captures that the folder does not hold yet. It is a corpus after each."""
    manifest, warnings, errors, recorded = folder / "manifest.csv", list[str](), dict[str, InputError](), 0
    with locked_folder(folder), closing(Worker(stop)) as worker:
        rows = {row["path"]: row for row in manifest_rows(manifest)}
        left = [each for each in plan.captures if each.path not in rows or not (folder / each.path).exists()]
        if left:  # a missing instrument should not show only after a model has loaded
            connect(left[0].source, plan.options, every=True).close()
        with suppress(StoppedError):
            for number, capture in enumerate(left):
                if progress:
                    progress("Recording captures", number, len(left))
                if stop.is_set() or capture.tags.workload in errors:
                    continue
                try:
                    row = _capture(worker, capture, plan, folder / capture.path, stop, warnings)
                except WorkloadError as error:
                    errors[capture.tags.workload] = error
                    continue
                rows[capture.path], recorded = {"path": capture.path, **capture.tags.columns(), **row}, recorded + 1
                write_manifest(manifest, _with_costs(list(rows.values()), plan.captures))
    planned = len(plan.captures)
    return Campaign(
        os.fspath(manifest), planned, planned - len(left), recorded, tuple(warnings), tuple(errors.values())
    )


def _capture(
    worker: Worker, capture: Capture, plan: Plan, path: Path, stop: threading.Event, warnings: list[str]
) -> dict[str, str]:
    """Record one capture and return its further columns. Only a whole one gets its name."""
    partial, notes = path.with_suffix(".partial"), {"tags": capture.tags.columns(), "work": asdict(capture.job)}
    warm = worker.begin(capture.tags.workload, capture.job, plan.timeout_s + capture.job.warmup_s)
    options = replace(plan.options, end_s=plan.seconds)
    watched = record_work(worker, warm["uuid"], capture.source, options, partial, notes, stop)
    if stop.is_set():
        raise StoppedError
    ended = worker.end(plan.timeout_s)
    partial.replace(path)
    warnings += [f"{path}: {warning}" for warning in watched.warnings]
    return {"day": watched.tally.started[:10], **{key: "" if own is None else str(own) for key, own in ended.items()}}


def _with_costs(rows: list[dict[str, str]], captures: Sequence[Capture]) -> list[dict[str, str]]:
    """An evasion's measured throughput, as a share of that of the same training without it."""
    speeds, honest = defaultdict(list), {each.path: each.honest for each in captures if each.honest}
    for row in (row for row in rows if row.get("tokens_per_s")):
        speeds[row.get("workload")].append(float(row["tokens_per_s"]))
    for row in rows:
        if row["path"] in honest and row.get("tokens_per_s") and (usual := speeds[honest[row["path"]]]):
            row[THROUGHPUT_COLUMN] = f"{min(float(row['tokens_per_s']) * len(usual) / sum(usual), 1):.3f}"
    return rows
