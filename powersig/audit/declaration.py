"""What the operator claims: labels, and perhaps the hardware and the period. docs/verify.md shows the file."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Any, TypeAlias

from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats.settings import read_settings
from powersig.trace import LABELS

IDLE = "idle"
_ALLOWED = (*LABELS, IDLE)
_TIMES = ("start", "end", "recording_start")
_NO_REASON = ("", "0", "1", "false", "true", "no", "yes", "n", "y", "none", "unknown", "n/a", "-", "?")


@dataclass(frozen=True)
class Declaration:
    """Only work of the `labels` ran, from `start` to `end`. Times are in ISO 8601, in UTC.

    Two fields are the auditor's own word: `recording_start`, for a file that does not say when it began, and
    `attached`, which says how it is known that the probe stayed on its cable.
    """

    labels: tuple[str, ...]
    device: str | None = None
    probe: str | None = None
    start: str | None = None
    end: str | None = None
    recording_start: str | None = None
    attached: str | None = None
    note: str | None = None

    @property
    def period_s(self) -> tuple[float, float] | None:
        """The start and the end in seconds since 1970."""
        return (seconds_of(self.start), seconds_of(self.end)) if self.start and self.end else None


Declared: TypeAlias = Declaration | str | os.PathLike[str] | Iterable[str]


def seconds_of(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def parse_declaration(declared: Declared) -> Declaration:
    """Read a list of labels, as text with commas or as a sequence, or a TOML or JSON file."""
    if isinstance(declared, Declaration):
        return _from_mapping(vars(declared), "the declaration")
    if not isinstance(declared, str | os.PathLike):
        return _from_mapping({"labels": list(declared)}, "--declared")
    text = os.fspath(declared)
    # A folder or file that happens to be called `inference` must not change what is declared.
    is_list = all(_label(part) in _ALLOWED for part in text.split(",") if part.strip())
    if not is_list and (Path(text).suffix or os.path.isfile(text)):  # noqa: PTH113
        return _from_mapping(read_settings(text), text)
    return _from_mapping({"labels": text}, "--declared")


def _label(text: str) -> str:
    return IDLE if text.strip().lower() == IDLE else parse_label(text.strip())


def _from_mapping(given: Mapping[str, Any], where: str) -> Declaration:
    known = [field.name for field in fields(Declaration)]
    if unknown := [key for key in given if key not in known]:
        raise InputError(where, f"has the unknown key {unknown[0]!r}", f"Use only {', '.join(known)}")
    listed = given.get("labels") or ()
    listed = listed.split(",") if isinstance(listed, str) else listed if isinstance(listed, list | tuple) else [listed]
    labels = {_label(str(each)) for each in listed if str(each).strip()}
    if not labels or not labels <= set(_ALLOWED):
        cause = f"{min(labels - set(_ALLOWED))!r} is not a label" if labels else "names no label"
        raise InputError(where, cause, f"List some of {', '.join(_ALLOWED)}, or name a declaration file")
    texts: dict[str, Any] = {key: value for key, value in given.items() if key != "labels" and value not in (None, "")}
    texts |= {key: _moment(texts[key], key, where) for key in _TIMES if key in texts}
    if str(texts.get("attached")).strip().lower() in _NO_REASON and "attached" in texts:
        mend = "Say how it is known that the probe stayed on, or leave the key out"
        raise InputError(where, f"attached is {texts['attached']!r}, which is no reason", mend)
    if odd := [key for key, value in texts.items() if not isinstance(value, str)]:
        raise InputError(where, f"{odd[0]} is not text", "Put it in quotes")
    found = Declaration(tuple(label for label in _ALLOWED if label in labels), **texts)
    period = found.period_s
    if (found.start is None) != (found.end is None) or (period and period[1] <= period[0]):
        raise InputError(where, "does not give a period", "Give both start and end, with the end after the start")
    return found


def _moment(value: object, key: str, where: str) -> str:
    """A day alone begins at midnight UTC. A time of day needs its zone, as a guess could be hours out."""
    mend = "Write it as 2026-03-01T08:00:00Z"
    try:
        if isinstance(value, str):
            value = date.fromisoformat(value) if len(value) <= 10 else datetime.fromisoformat(value)
        if not isinstance(value, date):
            raise ValueError
        moment = value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)
        if moment.tzinfo is None:
            raise InputError(where, f"{key} has no time zone", mend)
        return moment.astimezone(UTC).isoformat()
    except (OverflowError, ValueError) as error:
        raise InputError(where, f"{key} is not a time: {value!r}", mend) from error
