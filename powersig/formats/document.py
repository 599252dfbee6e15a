"""Stored JSON: the metadata of recordings, and the versioned, checksummed container of models and references."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from powersig.errors import InputError
from powersig.formats.files import MAX_METADATA_BYTES, atomic_write, damaged, excerpt

MAX_BYTES = 64 << 20
_T = TypeVar("_T")


def canonical(value: Any) -> bytes:
    """The one spelling of a JSON value that is hashed or signed."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False).encode()


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _digest(body: dict[str, Any]) -> str:
    return sha256(canonical(body))


def load_json(path: Path, content: bytes | None = None) -> dict[str, Any]:
    """Parse a JSON object of bounded size, from `content` or else from the file."""
    if content is None:
        with path.open("rb") as stream:
            content = stream.read(min(path.stat().st_size, MAX_METADATA_BYTES) + 1)
    if len(content) > MAX_METADATA_BYTES:
        raise damaged(path, f"has more than {MAX_METADATA_BYTES >> 20} MB of metadata")
    try:
        # Not msgspec's parser, which refuses the NaN that Python programs write.
        return checked(path, json.loads(content), dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise damaged(path, "has metadata that is not valid JSON") from error


def checked(path: Path, value: Any, kind: type[_T]) -> _T:
    """Build a value of a type from a file's JSON values, or say where they do not fit it."""
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise damaged(path, f"has damaged metadata ({excerpt(str(error), 120)})") from error


@dataclass(frozen=True)
class DocumentKind:
    """`noun` names the kind, `version` is the newest that can be read, and `command` is what makes one."""

    noun: str
    version: int
    command: str

    @property
    def format(self) -> str:
        return f"powersig-{self.noun}"

    def encode(self, body: dict[str, Any]) -> bytes:
        head = {"format": self.format, "format_version": self.version, "sha256": _digest(body)}
        # One line for each part keeps the first ones readable with `head`.
        lines = (
            f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in (head | body).items()
        )
        data = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
        if len(data) > MAX_BYTES:
            cause = f"would hold {len(data) >> 20} MB, above the {MAX_BYTES >> 20} MB limit"
            raise InputError(f"the {self.noun}", cause, "Use fewer trees or workloads")
        return data

    def save(self, path: str | os.PathLike[str], data: bytes) -> None:
        with atomic_write(path, self.noun) as stream:
            stream.write(data)

    @contextmanager
    def opened(self, path: str | os.PathLike[str], *, is_own: bool = False) -> Iterator[dict[str, Any]]:
        """Give the checked body. Whatever goes wrong while the block takes it apart is reported as damage.

        A file that `is_own` was installed with the code and is as sound as that, so its checksum is not computed.
        """
        body = self._read(path, is_own)
        try:
            del body["format"], body["format_version"]
            checksum = body.pop("sha256")
            if not (is_own or checksum == _digest(body)):
                raise ValueError("its checksum does not match")
            yield body
        except (ArithmeticError, LookupError, RecursionError, TypeError, msgspec.ValidationError, ValueError) as error:
            detail = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
            raise self._damaged(path, f"({detail:.200})") from error

    def _damaged(self, path: str | os.PathLike[str], how: str) -> InputError:
        return InputError(path, f"the {self.noun} file is damaged {how}", f"Copy or {self.command} it again")

    def _read(self, path: str | os.PathLike[str], is_own: bool) -> dict[str, Any]:
        if not isinstance(path, str | os.PathLike):
            mend = f"Give a path or a {self.noun.title()}, such as the `.{self.noun}` of what `{self.command}` returns"
            raise InputError(f"the {self.noun}", f"is of the type {type(path).__name__}", mend)
        try:
            with Path(path).open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(path, f"cannot be read ({error.strerror})", f"Name a {self.noun} file") from error
        mend = f"Name a file that `powersig {self.command}` wrote"
        foreign = InputError(path, f"is not a powersig {self.noun}", mend)
        if len(data) > MAX_BYTES:
            raise foreign
        try:
            body = msgspec.json.decode(data) if is_own else json.loads(data)
        except (RecursionError, ValueError, msgspec.DecodeError) as error:
            raise self._damaged(path, "or cut short") if self.format.encode() in data[:100] else foreign from error
        if not isinstance(body, dict) or (body.get("format"), type(body.get("format_version"))) != (self.format, int):
            raise foreign
        if body["format_version"] > self.version:
            cause = f"has {self.noun} format {body['format_version']}, newer than this powersig's {self.version}"
            raise InputError(path, cause, "Upgrade powersig")
        return body
