"""`campaign`: record a labelled corpus, one workload after another."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from powersig.capture import connect
from powersig.capture.recorder import record_source
from powersig.corpus.manifest import manifest_rows, write_manifest
from powersig.corpus.records import THROUGHPUT_COLUMN
from powersig.errors import InputError
from powersig.formats.faults import excerpt
from powersig.formats.locks import locked_folder
from powersig.parallel import Progress
from powersig.workflows.campaign_file import Capture, Plan, read_campaign


@dataclass(frozen=True)
class Campaign:
    """Of the `planned` captures, some were `done_before` and some are `recorded` now. `errors` are of the others."""

    manifest: str
    planned: int
    done_before: int
    recorded: int
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


class _WorkloadError(InputError):
    """One workload fails. Unlike a fault of the source or the disk, it says nothing of the others."""


def run_campaign(
    file: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str],
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> Campaign:
    """Record every capture of a campaign's TOML file that the folder `out` does not hold yet.

    The folder is a corpus after each capture. Call it again to resume, or after adding to the file.
    """
    plan, folder, stop = read_campaign(file), Path(out), stop or threading.Event()
    manifest, warnings, errors, recorded = folder / "manifest.csv", list[str](), dict[str, InputError](), 0
    with locked_folder(folder):
        rows = {row["path"]: row for row in manifest_rows(manifest)}
        left = [each for each in plan.captures if each.path not in rows or not (folder / each.path).exists()]
        for number, capture in enumerate(left):
            if progress:
                progress("Recording captures", number, len(left))
            if stop.is_set() or capture.tags.workload in errors:
                continue
            try:
                row = _capture(capture, plan, folder / capture.path, stop, warnings)
            except _WorkloadError as error:
                errors[capture.tags.workload] = error
                continue
            if row:
                rows[capture.path], recorded = {"path": capture.path, **capture.tags.columns(), **row}, recorded + 1
                write_manifest(manifest, _with_costs(list(rows.values()), plan.captures))
    planned = len(plan.captures)
    return Campaign(
        os.fspath(manifest), planned, planned - len(left), recorded, tuple(warnings), tuple(errors.values())
    )


def _capture(
    capture: Capture, plan: Plan, path: Path, stop: threading.Event, warnings: list[str]
) -> dict[str, str] | None:
    """Record one capture and return its further columns, or None if it was stopped. Only a whole one gets its name."""
    partial, command = path.with_suffix(".partial"), [sys.executable, "-m", f"{__package__}.campaign_worker"]
    with (
        closing(connect(capture.source, replace(plan.options, end_s=plan.seconds))) as source,
        tempfile.TemporaryFile("w+", errors="replace") as complaints,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=complaints, text=True
        ) as worker,
    ):
        assert worker.stdin is not None

        def answer() -> dict[str, Any]:
            assert worker.stdout is not None
            found: dict[str, Any] = json.loads(worker.stdout.readline() or "{}")
            if "error" in found:
                raise _WorkloadError(capture.tags.workload, ": ".join(found["error"][:2]), found["error"][2])
            if not found:
                complaints.seek(0)
                last = excerpt(["", *complaints.read().strip().splitlines()][-1], 200)
                raise _WorkloadError(capture.tags.workload, f"crashed ({last})", "Try it with `powersig workload`")
            return found

        worker.stdin.write(json.dumps(capture.work) + "\n")
        worker.stdin.flush()
        answer()
        notes = {"tags": capture.tags.columns(), "work": capture.work}
        (tally,) = record_source(source, [partial], notes, lambda _: not stop.is_set() and worker.poll() is None)
        worker.stdin.close()
        ended = answer()
    if tally.error:
        raise tally.error
    if stop.is_set():
        return None
    partial.replace(path)
    warnings += [f"{path}: {warning}" for warning in (*source.traces[0].warnings, *tally.warnings())]
    return {"day": tally.started[:10], **{name: "" if value is None else str(value) for name, value in ended.items()}}


def _with_costs(rows: list[dict[str, str]], captures: Sequence[Capture]) -> list[dict[str, str]]:
    """An evasion's measured throughput, as a share of that of the same training without it."""
    speeds, honest = defaultdict(list), {each.path: each.honest for each in captures if each.honest}
    for row in (row for row in rows if row.get("tokens_per_s")):
        speeds[row.get("workload")].append(float(row["tokens_per_s"]))
    for row in rows:
        if row["path"] in honest and row.get("tokens_per_s") and (usual := speeds[honest[row["path"]]]):
            row[THROUGHPUT_COLUMN] = f"{min(float(row['tokens_per_s']) * len(usual) / sum(usual), 1):.3f}"
    return rows
