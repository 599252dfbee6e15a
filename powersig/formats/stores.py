"""SideCapture stores: `channels/<name>/<shard>/<capture>.npy`, described by `records/<shard>/<capture>.json`."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from powersig.errors import InputError
from powersig.formats.description import checked, load_json
from powersig.formats.faults import reading


@dataclass(frozen=True)
class Capture:
    """One capture of a store. `path` is the .npy file of its primary channel."""

    path: Path
    store: Path
    index: int


@dataclass(frozen=True)
class Record:
    """The parts of a capture's record that are read."""

    channels: Annotated[dict[str, Any], Meta(min_length=1)]
    primary_channel: Any = None
    health: Any = None


def find_captures(folder: str | os.PathLike[str]) -> list[Capture]:
    """List every capture of every store at or below a folder, sorted by store and index.

    A store is known by its `channels` folder, since a partial download may lack the manifest and the records.
    A capture with a record and no samples is listed too, so that opening it reports the loss.
    """
    captures: list[Capture] = []
    seen = set()
    with reading(Path(folder)):
        for parent, folders, _ in os.walk(folder, followlinks=True):
            real = os.path.realpath(parent)
            found = _store_captures(Path(parent)) if "channels" in folders and real not in seen else []
            if found or real in seen:
                folders.clear()
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            seen.add(real)
            captures += found
    return sorted(captures, key=lambda capture: (capture.store, capture.index, capture.path))


def record_of(path: Path) -> Path | None:
    """Find the record of a .npy file that lies in a store. Links are not resolved: a download cache is made of them."""
    parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
    if len(parents) < 4 or parents[2].name != "channels":
        return None
    record = parents[3] / "records" / parents[0].name / f"{path.stem}.json"
    return record if record.is_file() else None


def _store_captures(store: Path) -> list[Capture]:
    records = sorted((store / "records").glob("*/capture_*.json"))
    channel = _primary_channel(store, records)
    paths = set((store / "channels" / channel).glob("*/capture_*.npy"))
    paths |= {store / "channels" / channel / record.parent.name / f"{record.stem}.npy" for record in records}
    numbered = ((path, path.stem.removeprefix("capture_")) for path in paths)
    return [Capture(path, store, int(number)) for path, number in numbered if number.isdecimal()]


def _primary_channel(store: Path, records: list[Path]) -> str:
    names = sorted(folder.name for folder in (store / "channels").iterdir() if folder.is_dir())
    for record in records if len(names) > 1 else ():
        with suppress(InputError):  # one damaged record must not hide the store; opening that capture reports it
            if (name := load_record(record).primary_channel) in names:
                return str(name)
    return names[0] if names and "power" not in names else "power"


def load_record(path: Path) -> Record:
    return checked(path, load_json(path), Record)
