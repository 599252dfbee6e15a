"""Give a new recording its row in a manifest."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from powersig.capture.node import Recorded
from powersig.corpus.manifest import manifest_rows, write_manifest
from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats.locks import locked_folder
from powersig.trace import LABELS


def checked_tags(given: Mapping[str, str], manifest: object) -> dict[str, str]:
    """The tags that are set. Any of them, or a `manifest`, asks for a row, which needs a label and a family."""
    tags = {name: parse_label(value) if name == "label" else value for name, value in given.items() if value}
    if (tags or manifest) and (tags.get("label") not in LABELS or "family" not in tags):
        mend = f"Give both; labels are {', '.join(LABELS)}"
        raise InputError("--label", "and --family are needed for a manifest's row", mend)
    return tags | ({"kind": "evasion"} if "strategy" in tags and "kind" not in tags else {})


def add_to_manifest(made: Recorded, manifest: Path, tags: Mapping[str, str], warmup_s: float) -> Recorded:
    """The row leaves out the warm-up. A recording that holds nothing else gets an error in place of a row."""
    if made.seconds <= warmup_s:
        error = InputError(made.path, "ended within the warm-up, so it is in no manifest", "Record for longer")
        return replace(made, errors=(error,))
    row = {"path": Path(os.path.relpath(made.path, manifest.parent)).as_posix(), **tags, "day": made.started[:10]}
    with locked_folder(manifest.parent, wait=True):
        write_manifest(manifest, [*manifest_rows(manifest), row | ({"start_s": str(warmup_s)} if warmup_s else {})])
    # The label says nothing of which GPU did the work, and the others may have been idle.
    only = [f"only {first} is labelled; name the GPU that works, as nvml:UUID" for first in list(made.devices)[:1]]
    return replace(made, manifest=os.fspath(manifest), warnings=(*made.warnings, *only))
