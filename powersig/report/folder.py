"""A report's folder: the page, its JSON, and the envelope that signs both. docs/evidence.md describes them."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from powersig import __version__
from powersig.audit.bindings import Bindings, hash_inputs
from powersig.audit.checking import DOCUMENT, ENVELOPE, PAGE, PREDICATE_TYPE
from powersig.audit.log import now
from powersig.audit.reference import Reference
from powersig.audit.signing import key_id, load_private_key, seal
from powersig.audit.verdict import RowVerdict, Verification
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.route import open_devices
from powersig.corpus.sources import Source
from powersig.errors import InputError
from powersig.formats.atomic import atomic_write
from powersig.plain import plain
from powersig.trace import ReadOptions, Sensor, Trace

FORMAT = "powersig-report"
VERSION = 1


class ReportWriter:
    """Whatever can be refused is refused before the recording is examined. With no `options`, the input is a log."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        key: str | os.PathLike[str] | None,
        sources: Sequence[Source],
        options: ReadOptions | None,
    ) -> None:
        self._folder, self._sources, self._options = Path(folder), sources, options
        self._key = None if key is None else load_private_key(key)
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(folder, "is a file", "Name a folder for the report")
        if (self._folder / ENVELOPE).exists():
            raise InputError(folder, "holds a signed report", "Name another folder")
        for name in (PAGE, DOCUMENT, ENVELOPE):
            protect_inputs(self._folder / name, list(sources))
        self._hashes = hash_inputs(sources)

    def write(self, result: Verification, bindings: Bindings, sensor: Sensor, reference: Reference | None) -> None:
        from powersig.report.verification_page import render_verification  # matplotlib is slow to import

        inputs = {"recording": self._hashes, **asdict(bindings)}
        document: dict[str, Any] = {
            "format": FORMAT,
            "format_version": VERSION,
            "powersig_version": __version__,
            "created": now(),
            "inputs": inputs,
            "options": asdict(self._options or ReadOptions()),
            "from_log": self._options is None,
            "key_id": key_id(self._key.public_key()) if self._key else None,
        }
        page = render_verification(result, document, sensor, self._trace_of)
        if hash_inputs(self._sources) != self._hashes:
            cause = "changed while it was examined, so no report can be bound to it"
            raise InputError(self._sources[0].name, cause, "Use a copy, or follow it with `powersig monitor`")
        files = {PAGE: page, DOCUMENT: json.dumps(document | plain(result), indent=1, allow_nan=False).encode() + b"\n"}
        if self._key:
            predicate = {"verdict": result.verdict, "created": document["created"], "inputs": inputs}
            files[ENVELOPE] = seal(self._key, files, PREDICATE_TYPE, predicate)
        for name, content in files.items():
            with atomic_write(self._folder / name) as stream:
                stream.write(content)

    def _trace_of(self, row: RowVerdict) -> Trace | None:
        """The very samples that a row was made from, if it was made from one file."""
        entries = [entry for source in self._sources for entry in source.entries]
        if row.course.entry is None:
            return None
        return open_devices(entries[row.course.entry[0]], Path.cwd())[row.course.entry[1]]
