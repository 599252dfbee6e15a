"""Remember features by the content of the recording that they came from.

Every item is one small file that is written whole and then renamed, under a name that its content determines. So
writers need no lock, and a killed one leaves nothing that is ever read. An item that fails its checksum is a miss.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from powersig.corpus.records import Entry, Recording
from powersig.corpus.sources import PACKAGE
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.features.joined import members
from powersig.formats.binary.npy import record_of
from powersig.formats.files import UPDATE, atomic_write
from powersig.formats.own import sidecar_of
from powersig.trace import Note

# Some file systems keep times to 2 s. A younger file could change again without its times showing it.
_SETTLE_S = 2.0
# Hashing a larger file whole would cost far more than reading a stretch of it.
_STRETCH_BYTES = 256 << 20


def cache_folder() -> Path | None:
    """The folder that POWERSIG_CACHE names, by default in the user's cache folder. None if it is `off`."""
    chosen = os.environ.get("POWERSIG_CACHE", "").strip()
    if chosen.lower() == "off":
        return None
    try:
        if chosen:
            return Path(chosen).expanduser().absolute()
        home = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
        return Path(os.environ.get("XDG_CACHE_HOME") or home or "~/.cache", "powersig").expanduser().absolute()
    except RuntimeError:  # there is no home folder
        return None


@dataclass(frozen=True)
class FeatureCache:
    """The items in `folder` that one way of computing features, spelled out in `method`, has made."""

    folder: Path
    method: str

    def peek(self, entry: Entry, base: Path) -> list[Recording] | None:
        """An entry's features, if they can be had without reading its samples. Its path counts from `base`."""
        with suppress(OSError, ValueError):
            digest = (files := _files(entry, base)) and self._read("files", _identity(files))
            if digest and (found := self._read("features", self._key(entry, files, digest))):
                return [decode_recording(each, entry) for each in found]
        return None

    def through(self, entry: Entry, base: Path, compute: Callable[[Entry], list[Recording]]) -> list[Recording]:
        """An entry's features from the cache, or else from `compute`, and then they are kept."""
        key = None
        with suppress(OSError, ValueError):  # `compute` says what is wrong with the file
            if files := _files(entry, base):
                key = self._key(entry, files, self._digest(files, identity := _identity(files)))
        if key is None:
            return compute(entry)
        if (found := self._read("features", key)) is None:
            # A manifest may override the evidence and the device, and what is kept has to be the file's own.
            found = [encode_recording(each) for each in compute(replace(entry, evidence=None, device=""))]
            with suppress(OSError):
                if _identity(files) == identity:  # a recording that is still being written is not the one hashed
                    self._write("features", key, found)
        return [decode_recording(each, entry) for each in found]

    def _digest(self, files: Sequence[Path], identity: str) -> str:
        """Hash the files, unless their sizes and times show that they are as they were when last hashed."""
        if (known := self._read("files", identity)) is not None:
            return str(known)
        changed_s = max(max(stat.st_mtime, stat.st_ctime) for stat in map(os.stat, files))
        is_settled = time.time() - changed_s > _SETTLE_S
        digest = "+".join(map(_content_hash, files))
        if is_settled and _identity(files) == identity:
            self._write("files", identity, digest)
        return digest

    def _key(self, entry: Entry, files: Sequence[Path], digest: str) -> str:
        # In a store, the folder's name says which of the record's channels the samples are.
        channel = files[0].parents[1].name if record_of(files[0]) else ""
        return _sha256(repr((digest, channel, astuple(entry.options), self.method)).encode())

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / key[:2] / f"{key[2:]}.jsonl"

    def _read(self, kind: str, key: str) -> Any:
        with suppress(OSError, ValueError):
            head, _, body = self._path(kind, key).read_bytes().partition(b"\n")
            if head == _head(key, body):
                return json.loads(body)
        return None

    def _write(self, kind: str, key: str, value: object) -> None:
        body = json.dumps(value).encode() + b"\n"
        with suppress(InputError), atomic_write(self._path(kind, key), UPDATE) as stream:
            stream.write(_head(key, body) + b"\n" + body)


def open_cache(sets: Iterable[FeatureSet], *settings: object) -> FeatureCache | None:
    """The cache for some feature sets and whatever else decides their numbers. None if it is off or cannot serve.

    A researcher's own set is never cached: nothing tells when its code, or code that it calls, has been edited.
    """
    folder, described = cache_folder(), []
    for each in (part for joined in sets for part in members(joined)):
        function = getattr(each.compute, "func", each.compute)
        if folder is None or not getattr(function, "__module__", "").startswith("powersig."):
            return None
        code = (function.__module__, getattr(function, "__qualname__", type(function).__name__))
        described.append((each.name, each.version, each.front_end, each.window_s, each.names, code))
    return None if folder is None else FeatureCache(folder, _sha256(repr((_code(), described, settings)).encode()))


def _content_hash(path: Path) -> str:
    """SHA-256 would take twice as long as the features themselves. No verdict ever rests on this cache."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()


@cache
def _code() -> str:
    """A hash of all of powersig's code. A mended reader changes numbers under the same set version."""
    return _sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py"))))


def _files(entry: Entry, base: Path) -> list[Path]:
    """The recording's file and those that describe it. Empty if the entry is not to be cached."""
    if not isinstance(entry.recording, str) or not (path := base / entry.recording).is_file():
        return []
    options, record = entry.options, record_of(path)
    if record and options.channel is not None:  # the samples may then lie in another file
        return []
    if (options.start_s, options.end_s) != (None, None) and path.stat().st_size > _STRETCH_BYTES:
        return []
    return recording_files(path)


def recording_files(path: Path) -> list[Path]:
    """A recording's file, and those beside it that say how to read it."""
    return [path, *(each for each in (sidecar_of(path), record_of(path)) if each and each.is_file())]


def _identity(files: Sequence[Path]) -> str:
    """What changes whenever the files do. The time of the last change of status cannot be set back."""
    stats = ((str(path), path.stat()) for path in files)
    return _sha256(repr([(name, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]).encode())


def _head(key: str, body: bytes) -> bytes:
    return json.dumps({"format": "powersig-cache", "version": 1, "key": key, "sha256": _sha256(body)}).encode()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def encode_recording(recording: Recording) -> dict[str, Any]:
    """What was found in the samples, as exact JSON values. The name and the tags belong to the corpus instead."""
    windows = [
        {
            "start_s": float(window.start_s),
            "end_s": float(window.end_s),
            "features": dict(window.features),
            "problem": window.problem and [window.problem.kind, window.problem.detail],
            "noise_only": bool(window.noise_only),
            **({"coloured": True} if window.coloured else {}),
        }
        for window in recording.windows
    ]
    return {
        "evidence": recording.evidence,
        "sensor": recording.sensor,
        "warnings": list(recording.warnings),
        "windows": windows,
        **({"notes": list(map(astuple, recording.notes))} if recording.notes else {}),
        **{name: known for name in ("device", "started") if (known := getattr(recording, name))},
    }


def decode_recording(found: Mapping[str, Any], entry: Entry) -> Recording:
    """Undo `encode_recording`, for the entry that names and tags these samples now."""
    fields = (each | {"problem": each["problem"] and Problem(*each["problem"])} for each in found["windows"])
    windows = tuple(WindowFeatures(**each) for each in fields)
    evidence = entry.evidence or found["evidence"]
    notes = tuple(Note(kind, text, at_s, tuple(names)) for kind, text, at_s, names in found.get("notes", ()))
    origin = entry.device or found.get("device", ""), found.get("started")
    said = tuple(found["warnings"])
    return Recording(entry.source, entry.tags, windows, evidence, said, found["sensor"], notes, *origin)
