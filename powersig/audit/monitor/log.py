"""The monitor's log: JSON lines, each chained to the one before and, given a key, signed. See docs/stored-files.md."""

import base64
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from powersig.audit.monitor.history import History, further_of, rows_of
from powersig.audit.node.conclusion import conclude
from powersig.audit.signing.bindings import Bindings
from powersig.audit.signing.keys import BrokenEvidenceError, is_signed, key_id, sign
from powersig.audit.terms import Terms
from powersig.audit.verdict import Finding, Verification
from powersig.errors import InputError
from powersig.formats.document import canonical, sha256
from powersig.formats.files import check_target, lock, reading, writing

FORMAT = "powersig-log"
VERSION = 1
_PAYLOAD_TYPE = "application/vnd.powersig.log"
_MAX_LINE_BYTES = 1 << 20
_FROM_LOG = "This report was made from a monitor's log, which holds findings and hashes, and no samples."
_UNCHECKED = "The log's chain is whole, but no key was given to check who wrote it."


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass
class LogState:
    """How far a log is whole: its `records`, their `size` in bytes, and the `torn` start of one more."""

    records: int = 0
    size: int = 0
    head: str = ""
    torn: bytes = b""
    last: Mapping[str, Any] = field(default_factory=dict)


def read_log(stream: BinaryIO, state: LogState, key: Ed25519PublicKey | None) -> Iterator[dict[str, Any]]:
    """Yield each record once it is checked, and keep `state` up to date. Without a key, only the chain is checked."""
    for line in iter(partial(stream.readline, _MAX_LINE_BYTES), b""):
        where = f"line {state.records + 1}"
        if not line.endswith(b"\n") and len(line) < _MAX_LINE_BYTES:
            state.torn = line
            return
        try:
            record = json.loads(line)
            is_as_written = canonical(record) + b"\n" == line
            digest, signature = record.pop("hash"), record.pop("signature", None)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise BrokenEvidenceError(f"{where} is damaged") from error
        if not is_as_written or digest != sha256(canonical(record)):
            raise BrokenEvidenceError(f"{where} was changed")
        if (record.get("number"), record.get("previous")) != (state.records, state.head):
            raise BrokenEvidenceError(f"{where} does not follow the one before: a line was removed, added or moved")
        if key is not None and not _is_signed(key, signature, digest):
            raise BrokenEvidenceError(f"{where} is not signed by this key")
        if record.get("event") == "started" and record.get("format_version", VERSION) != VERSION:
            cause = f"has log format {record['format_version']}, newer than this powersig's {VERSION}"
            raise InputError(stream.name, cause, "Upgrade powersig")
        state.records, state.size, state.head, state.last = state.records + 1, state.size + len(line), digest, record
        yield record


def read_history(path: Path, key: Ed25519PublicKey | None) -> tuple[History, LogState]:
    """Check a whole log, and gather its runs."""
    history, state = History(), LogState()
    with reading(path), path.open("rb") as stream:
        for record in read_log(stream, state, key):
            history.add(record)
    if not state.records:
        raise BrokenEvidenceError("it holds no whole record")
    return history, state


def _is_signed(key: Ed25519PublicKey, signature: Any, digest: str) -> bool:
    with suppress(TypeError, ValueError):
        raw = bytes.fromhex(signature)
        return raw.hex() == signature and is_signed(key, raw, _PAYLOAD_TYPE, digest.encode())
    return False


class LogWriter:
    """Appends to a log, after checking what it holds. Each record is on the disk before `append` returns.

    `history` holds the runs that the log had before.
    """

    def __init__(self, path: str | os.PathLike[str], key: Ed25519PrivateKey | None) -> None:
        self._path, self._key, self.state = path, key, LogState()
        self.history = History()
        check_target(path, "log")
        with writing(path):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).touch()
            self._stream = Path(path).open("r+b")  # noqa: SIM115
        try:
            self._take_over()
        except BaseException:
            self.close()
            raise

    def _take_over(self) -> None:
        public = self._key.public_key() if self._key else None
        mend = "Keep it as evidence and name a new log, or give the key that it was signed with"
        lock(self._stream.fileno(), self._path)
        try:
            for record in read_log(self._stream, self.state, public):
                self.history.add(record)
        except BrokenEvidenceError as error:
            raise InputError(self._path, f"cannot be continued: {error}", mend) from error
        if self.history.runs and self.history.runs[-1].started.get("key_id") and not public:
            raise InputError(self._path, "is signed, and no key is given", mend)

    def start(self, body: Mapping[str, Any]) -> None:
        """Write the `started` record. It takes in what a crash left of a line, so that not even that is lost."""
        torn = base64.b64encode(self.state.torn[: _MAX_LINE_BYTES // 2]).decode() or None
        identity = key_id(self._key.public_key()) if self._key else None
        self.append({**body, "format": FORMAT, "format_version": VERSION, "key_id": identity, "torn": torn})

    def append(self, body: Mapping[str, Any]) -> None:
        state = self.state
        record = {**body, "number": state.records, "previous": state.head}
        record["hash"] = digest = sha256(canonical(record))
        if self._key:
            record["signature"] = sign(self._key, _PAYLOAD_TYPE, digest.encode()).hex()
        line = canonical(record) + b"\n"
        try:
            self._stream.seek(state.size)
            self._stream.write(line)
            self._stream.truncate()
            os.fsync(self._stream.fileno())
        except OSError as error:
            cause = f"cannot be written ({error.strerror})"
            raise InputError(self._path, cause, "Free some space and start again; the log resumes") from error
        state.records, state.size, state.head, state.torn = state.records + 1, state.size + len(line), digest, b""

    def close(self) -> None:
        with suppress(OSError):
            self._stream.close()


def conclude_log(path: str | os.PathLike[str], key: Ed25519PublicKey | None) -> tuple[Verification, Terms, Bindings]:
    """The runs under the terms of the last one are one audit. What others found is kept as findings."""
    try:
        history, _ = read_history(Path(path), key)
    except BrokenEvidenceError as error:
        raise InputError(path, f"does not check: {error}", "Name a monitor's log, as it was written") from error
    last = next((run for run in reversed(history.runs) if run.marks), None)
    if last is None or last.terms is None:
        raise InputError(path, "holds no account of any samples", "Run `powersig verify --report` on the recording")
    runs = history.under(last.started["inputs"])
    further = list(further_of(runs))
    for run in (run for run in history.runs if run not in runs):
        detail = f"the run that began at {run.started['time']} had another model, reference or declaration"
        further += [Finding("other-terms", "consistent", detail, run.started["source"]), *run.findings]
    result = conclude(list(rows_of(runs)), further, last.terms)
    limits = (_FROM_LOG, *([] if key else [_UNCHECKED]), *result.limits)
    return replace(result, limits=limits), last.terms, Bindings(**last.started["inputs"])
