"""Checks before writing: that there is room, and that nothing is lost which cannot be made again."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from powersig.corpus.sources import Source
from powersig.errors import InputError
from powersig.formats import read_table


def protect_inputs(out: str | os.PathLike[str], sources: Sequence[Source]) -> None:
    """Refuse to write over a file that is being read."""
    read = [source.table.source if source.table else source.name for source in sources]
    read += [os.path.join(source.name, "manifest.csv") for source in sources]  # noqa: PTH118
    read += [entry.source for source in sources for entry in source.entries]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise InputError(out, "is one of the inputs", "Write to another file")


def protect_manifest(manifest: Path) -> None:
    """A simulated corpus can be made again, and a measured one cannot."""
    if manifest.is_file():
        table = read_table(manifest, key_columns={"evidence"})
        if table is None or any(row["evidence"] != "simulated" for row in table.rows):
            raise InputError(manifest, "exists and lists more than simulated recordings", "Write to another folder")


def free_bytes(folder: Path) -> int:
    """The room on the disk of a folder, which need not exist yet."""
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if not existing.is_dir():
        raise InputError(existing, "is a file", "Name a folder")
    return shutil.disk_usage(existing).free
