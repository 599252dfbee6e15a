"""`record`: write a live source to a file, by itself or while a command runs."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from powersig.capture.node import Recorded, record_node
from powersig.corpus.manifest import manifest_rows, write_manifest
from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats.locks import locked_folder
from powersig.parallel import Progress
from powersig.trace import LABELS, ReadOptions


def record(
    source: str,
    *,
    out: str | os.PathLike[str],
    seconds: float | None = None,
    command: Sequence[str] = (),
    manifest: str | os.PathLike[str] | None = None,
    tags: Mapping[str, str] | None = None,
    warmup_s: float = 0.0,
    options: ReadOptions | None = None,
    stop: threading.Event | None = None,
    progress: Progress | None = None,
) -> Recorded:
    """Record `picoscope`, `nvml` or `replay:FILE` for some `seconds`, while a `command` runs, or until `stop`.

    Of several GPUs the first goes to `out` and the others beside it; the result's `node` lists them for `verify`.
    With `tags`, which need a label and a family, a row for `out` goes into `manifest`, by default manifest.csv beside
    it. The row leaves out the first `warmup_s`. There is none if the command fails or is stopped. The command's output
    goes to standard error. It is never cut short by `seconds`, only by `stop`.
    """
    tags, listing = _checked_tags(tags or {}, manifest), Path(manifest or Path(out).parent / "manifest.csv")
    if (seconds is not None and not seconds > warmup_s) or warmup_s < 0:
        raise InputError("--seconds", "leaves nothing after the warm-up", "Give a time above 0 and above --warmup")
    if tags:
        manifest_rows(listing)
    options = replace(options or ReadOptions(), start_s=None, end_s=seconds)
    made = record_node(source, out, options, command, tags, stop or threading.Event(), progress)
    if made.errors or not tags:
        return made
    if made.seconds <= warmup_s:
        error = InputError(out, "ended within the warm-up, so it is in no manifest", "Record for longer")
        return replace(made, errors=(error,))
    row = {"path": Path(os.path.relpath(out, listing.parent)).as_posix(), **tags, "day": made.started[:10]}
    with locked_folder(listing.parent, wait=True):
        write_manifest(listing, [*manifest_rows(listing), row | ({"start_s": str(warmup_s)} if warmup_s else {})])
    # The label says nothing of which GPU did the work, and the others may have been idle.
    only = [f"only {first} is labelled; name the GPU that works, as nvml:UUID" for first in list(made.devices)[:1]]
    return replace(made, manifest=os.fspath(listing), warnings=(*made.warnings, *only))


def _checked_tags(given: Mapping[str, str], manifest: object) -> dict[str, str]:
    tags = {name: parse_label(value) if name == "label" else value for name, value in given.items() if value}
    if (tags or manifest) and (tags.get("label") not in LABELS or "family" not in tags):
        raise InputError(
            "--label", "and --family are needed for a manifest's row", f"Give both; labels are {', '.join(LABELS)}"
        )
    return tags | ({"kind": "evasion"} if "strategy" in tags and "kind" not in tags else {})
