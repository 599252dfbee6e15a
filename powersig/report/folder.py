"""A report's folder: the page, its JSON, and the envelope that signs both. docs/stored-files.md describes them."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

from powersig import __version__
from powersig.audit.monitor.log import now
from powersig.audit.reference.contents import Reference
from powersig.audit.signing.bindings import Bindings, hash_inputs
from powersig.audit.signing.checking import DOCUMENT, ENVELOPE, PAGE, PREDICATE_TYPE, REPORT_FILES, Checker
from powersig.audit.verdict import RowVerdict, Verification
from powersig.corpus.records import open_devices
from powersig.corpus.sources import InputSource, protect_inputs
from powersig.errors import InputError
from powersig.formats.document import sha256
from powersig.formats.files import check_target, write_files
from powersig.interop import plain
from powersig.report import as_json
from powersig.trace import ReadOptions, Trace

FORMAT = "powersig-report"
VERSION = 1
Report: TypeAlias = tuple[Mapping[str, bytes], Mapping[str, Any]]
"""The page and the JSON by their names, and what a signature says of them."""


class ReportMaker:
    """Made before the input is examined, to see that it does not change. With no `options`, the input is a log.

    It needs only the id of the key that will sign, so a worker of a cluster never holds the key.
    """

    def __init__(self, sources: Sequence[InputSource], options: ReadOptions | None, signer: str | None) -> None:
        self._sources, self._options, self._signer = sources, options, signer
        self.hashes = hash_inputs(sources)

    def make(
        self, result: Verification, bindings: Bindings, reference: Reference | None, node: object = None
    ) -> Report:
        """`node` is what a fleet needs in order to resume. A checksum then tells whether the report is whole."""
        from powersig.report.page import render_verification  # a plain `verify` need not load Jinja

        inputs = {"recording": self.hashes, **asdict(bindings)}
        document = header(FORMAT, VERSION) | {
            "inputs": inputs,
            "options": asdict(self._options or ReadOptions()),
            "from_log": self._options is None,
            "key_id": self._signer,
        }
        page = render_verification(result, document, reference, self._trace_of)
        if hash_inputs(self._sources) != self.hashes:
            cause = "changed while it was examined, so no report can be bound to it"
            raise InputError(self._sources[0].name, cause, "Use a copy, or follow it with `powersig monitor`")
        predicate = {"verdict": result.verdict, "created": document["created"], "inputs": inputs}
        document |= plain(result)
        if node:
            document["node"] = node
            document["sha256"] = checksum(page, document)
        return {PAGE: page, DOCUMENT: as_json(document)}, predicate

    def _trace_of(self, row: RowVerdict) -> Trace | None:
        """The very samples that a row was made from, if it was made from one file."""
        entries, place = [entry for source in self._sources for entry in source.entries], row.course.entry
        return None if place is None else open_devices(entries[place[0]], Path.cwd())[place[1]]


class ReportWriter:
    """A folder for the report on some `sources`, or with none for the reports that others make, and the key that signs.

    Whatever can be refused is refused before anything is examined.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        key: str | os.PathLike[str] | None,
        sources: Sequence[InputSource] = (),
        options: ReadOptions | None = None,
    ) -> None:
        from powersig.audit.signing.keys import key_id, load_private_key  # a plain `verify` need not load cryptography

        self.path, self._key = Path(folder), None if key is None else load_private_key(key)
        self.signer = key_id(self._key.public_key()) if self._key else None
        if sources:
            self.check(sources)
        self._maker = ReportMaker(sources, options, self.signer)

    def check(self, sources: Sequence[InputSource] = (), within: str = "") -> None:
        """Refuse a place in which a report would replace something."""
        path = self.path / within
        if path.exists() and not path.is_dir():
            raise InputError(path, "is a file", "Name a folder for the report")
        for name in REPORT_FILES:
            protect_inputs(path / name, sources)
            check_target(path / name, "report")

    def is_valid(self, name: str) -> bool:
        """Whether the report or the fleet that has this file is signed by the key, and unchanged."""
        checker = Checker(self._key.public_key(), (), None, None, None, None) if self._key else None
        return checker is not None and checker.check(self.path / name).status == "valid"

    def signed(self, report: Report, envelope: str, predicate_type: str) -> dict[str, bytes]:
        """A report's files, and with a key their envelope."""
        files, predicate = report
        from powersig.audit.signing.keys import seal

        return {**files, **({envelope: seal(self._key, files, predicate_type, predicate)} if self._key else {})}

    def store(self, report: Report, within: str = "") -> None:
        write_files(self.path / within, self.signed(report, ENVELOPE, PREDICATE_TYPE), "report", locks=True)

    def write(self, result: Verification, bindings: Bindings, reference: Reference | None) -> None:
        self.store(self._maker.make(result, bindings, reference))


def checksum(page: bytes, document: Mapping[str, Any]) -> str:
    return sha256(page + json.dumps(document).encode())


def header(kind: str, version: int) -> dict[str, Any]:
    return {"format": kind, "format_version": version, "powersig_version": __version__, "created": now()}
