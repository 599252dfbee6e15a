"""`record`: write a live source to a file, by itself or while a command runs."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from powersig.capture.recorder import Recorded, record_node
from powersig.corpus.sources import add_to_manifest, checked_tags, manifest_rows
from powersig.errors import InputError
from powersig.parallel import Progress
from powersig.trace import ReadOptions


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
    tags, listing = checked_tags(tags or {}, manifest), Path(manifest or Path(out).parent / "manifest.csv")
    if (seconds is not None and not seconds > warmup_s) or warmup_s < 0:
        raise InputError("--seconds", "leaves nothing after the warm-up", "Give a time above 0 and above --warmup")
    if tags:
        manifest_rows(listing)
    options = replace(options or ReadOptions(), start_s=None, end_s=seconds)
    made = record_node(source, out, options, command, tags, stop or threading.Event(), progress)
    return made if made.errors or not tags else add_to_manifest(made, listing, tags, warmup_s)
