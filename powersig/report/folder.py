"""A report's folder: the page, its JSON, and the envelope that signs both. docs/evidence.md describes them."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from powersig import __version__
from powersig.audit.monitor.log import now
from powersig.audit.reference.contents import Reference
from powersig.audit.signing.bindings import Bindings, hash_inputs
from powersig.audit.signing.checking import DOCUMENT, ENVELOPE, PAGE, PREDICATE_TYPE
from powersig.audit.signing.keys import key_id, load_private_key, seal
from powersig.audit.verdict import RowVerdict, Verification
from powersig.corpus.records import open_devices
from powersig.corpus.sources import InputSource, protect_inputs
from powersig.errors import InputError
from powersig.formats.files import atomic_write
from powersig.interop import plain
from powersig.trace import ReadOptions, Sensor, Trace

FORMAT = "powersig-report"
VERSION = 1


@dataclass(frozen=True)
class Report:
    """The page and the JSON by their names, and what a signature says of them."""

    files: Mapping[str, bytes]
    predicate: Mapping[str, Any]


class ReportMaker:
    """Made before the input is examined, to see that it does not change. With no `options`, the input is a log.

    It needs only the id of the key that will sign, so a worker of a cluster never holds the key.
    """

    def __init__(self, sources: Sequence[InputSource], options: ReadOptions | None, signer: str | None) -> None:
        self._sources, self._options, self._signer = sources, options, signer
        self._hashes = hash_inputs(sources)

    def make(self, result: Verification, bindings: Bindings, sensor: Sensor, reference: Reference | None) -> Report:
        from powersig.report.verification_page import render_verification  # a plain `verify` need not load Jinja

        inputs = {"recording": self._hashes, **asdict(bindings)}
        document: dict[str, Any] = {
            **header(FORMAT, VERSION),
            "inputs": inputs,
            "options": asdict(self._options or ReadOptions()),
            "from_log": self._options is None,
            "key_id": self._signer,
        }
        page = render_verification(result, document, sensor, reference, self._trace_of)
        if hash_inputs(self._sources) != self._hashes:
            cause = "changed while it was examined, so no report can be bound to it"
            raise InputError(self._sources[0].name, cause, "Use a copy, or follow it with `powersig monitor`")
        predicate = {"verdict": result.verdict, "created": document["created"], "inputs": inputs}
        return Report({PAGE: page, DOCUMENT: as_json(document | plain(result))}, predicate)

    def _trace_of(self, row: RowVerdict) -> Trace | None:
        """The very samples that a row was made from, if it was made from one file."""
        entries = [entry for source in self._sources for entry in source.entries]
        if row.course.entry is None:
            return None
        return open_devices(entries[row.course.entry[0]], Path.cwd())[row.course.entry[1]]


class ReportWriter:
    """Whatever can be refused is refused before the recording is examined."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        key: str | os.PathLike[str] | None,
        sources: Sequence[InputSource],
        options: ReadOptions | None,
    ) -> None:
        self._folder, self._key = Path(folder), None if key is None else load_private_key(key)
        check_folder(folder, sources)
        self._maker = ReportMaker(sources, options, key_id(self._key.public_key()) if self._key else None)

    def write(self, result: Verification, bindings: Bindings, sensor: Sensor, reference: Reference | None) -> None:
        store(self._maker.make(result, bindings, sensor, reference), self._folder, self._key)


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": kind, "format_version": version, "powersig_version": __version__, "created": now()}


def as_json(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


def check_folder(folder: str | os.PathLike[str], sources: Sequence[InputSource]) -> None:
    """Refuse a folder in which a report would replace something."""
    path = Path(folder)
    if path.exists() and not path.is_dir():
        raise InputError(folder, "is a file", "Name a folder for the report")
    if (path / ENVELOPE).exists():
        raise InputError(folder, "holds a signed report", "Name another folder")
    for name in (PAGE, DOCUMENT, ENVELOPE):
        protect_inputs(path / name, sources)


def store(report: Report, folder: Path, key: Ed25519PrivateKey | None) -> None:
    files = dict(report.files)
    if key:
        files[ENVELOPE] = seal(key, files, PREDICATE_TYPE, report.predicate)
    for name, content in files.items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
