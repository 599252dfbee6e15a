"""A report's folder: the page, its JSON, and the envelope that signs both. docs/evidence.md describes them."""

import hashlib
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from powersig import __version__
from powersig.audit.criteria import Criteria
from powersig.audit.log import now
from powersig.audit.signing import key_id, load_private_key, seal
from powersig.audit.verdict import RowVerdict, Verification
from powersig.corpus.cache import recording_files
from powersig.corpus.extraction import open_entry
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.sources import Source
from powersig.errors import InputError
from powersig.formats.atomic import atomic_write
from powersig.report.plain import plain
from powersig.trace import ReadOptions, Trace
from powersig.workflows.criteria import Bindings, hash_of

FORMAT = "powersig-report"
VERSION = 1
PREDICATE_TYPE = "urn:powersig:verification:v1"
PAGE, DOCUMENT, ENVELOPE = "report.html", "report.json", "report.dsse.json"


def hash_input(source: Source) -> list[dict[str, str]]:
    """Every file that a verdict rests on: a table or manifest, each recording, and what describes those."""
    given = Path(source.name)
    listing = Path(source.table.source) if source.table else given / "manifest.csv" if given.is_dir() else given
    named = [Path(entry.source) for entry in source.entries if isinstance(entry.recording, str)]
    in_memory = [entry.recording for entry in source.entries if isinstance(entry.recording, Trace)]
    if in_memory:
        return [{"name": trace.source, "sha256": _hash_samples(trace)} for trace in in_memory]
    files = dict.fromkeys(file for path in (listing, *named) if path.is_file() for file in recording_files(path))
    return [{"name": file.name, "sha256": hash_of(file)} for file in files]


def _hash_samples(trace: Trace) -> str:
    digest = hashlib.sha256()
    for block in trace.blocks():
        digest.update(block.samples.astype("<f8").tobytes())
    return digest.hexdigest()


class ReportWriter:
    """Whatever can be refused is refused before the recording is examined."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        key: str | os.PathLike[str] | None,
        source: Source,
        options: ReadOptions,
        bindings: Bindings,
    ) -> None:
        self._folder, self._source, self._options, self._bindings = Path(folder), source, options, bindings
        self._key = None if key is None else load_private_key(key)
        if self._folder.exists() and not self._folder.is_dir():
            raise InputError(folder, "is a file", "Name a folder for the report")
        if (self._folder / ENVELOPE).exists():
            raise InputError(folder, "holds a signed report", "Name another folder")
        for name in (PAGE, DOCUMENT, ENVELOPE):
            protect_inputs(self._folder / name, [source])
        self._hashes = hash_input(source)

    def write(self, result: Verification, criteria: Criteria) -> None:
        from powersig.report.verification_page import render_verification  # matplotlib is slow to import

        inputs = {"recording": self._hashes, **asdict(self._bindings)}
        document: dict[str, Any] = {
            "format": FORMAT,
            "format_version": VERSION,
            "powersig_version": __version__,
            "created": now(),
            "inputs": inputs,
            "options": asdict(self._options),
            "key_id": key_id(self._key.public_key()) if self._key else None,
        }
        page = render_verification(result, document, criteria.sensor, self._trace_of)
        if hash_input(self._source) != self._hashes:
            cause = "changed while it was examined, so no report can be bound to it"
            raise InputError(self._source.name, cause, "Verify a copy, or follow it with `powersig monitor`")
        files = {PAGE: page, DOCUMENT: json.dumps(document | plain(result), indent=1, allow_nan=False).encode() + b"\n"}
        if self._key:
            predicate = {"verdict": result.verdict, "created": document["created"], "inputs": inputs}
            files[ENVELOPE] = seal(self._key, files, PREDICATE_TYPE, predicate)
        for name, content in files.items():
            with atomic_write(self._folder / name) as stream:
                stream.write(content)

    def _trace_of(self, row: RowVerdict) -> Trace | None:
        # One file may be listed several times, each with its own stretch.
        for entry in self._source.entries:
            if entry.source == row.source and row.error is None:
                trace = open_entry(entry, Path.cwd())
                if trace.start_s == row.start_s:
                    return trace
        return None
