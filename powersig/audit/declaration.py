"""What the operator claims: labels, and perhaps the hardware and the period. docs/verify.md shows the file."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from typing import Any, TypeAlias

from msgspec import ValidationError, convert

from powersig.audit.rating import Rating, rating_of
from powersig.corpus.records import parse_label
from powersig.errors import InputError
from powersig.formats.files import MAX_DEVICES
from powersig.formats.text.table import read_settings
from powersig.trace import LABELS, device_name

IDLE = "idle"
_ALLOWED = (*LABELS, IDLE)
_TIMES = ("start", "end", "recording_start")
_SWITCHES = ("whole_server", "allow_unenrolled")
# These are left out while they are unset, so that earlier declarations keep their hashes.
_ADDED = ("site", "operator", "auditor", "gpus", "budget", *_SWITCHES, "max_operations", "rating")
_NO_REASON = ("", "0", "1", "false", "true", "no", "yes", "n", "y", "none", "unknown", "n/a", "-", "?")
_POWER_OF_TEN = re.compile(r"(?:(\d+\.?\d*)[eE]\+?|(?:(\d+\.?\d*)[x*\u00d7])?10(?:\^|\*\*))(\d\d?)")


@dataclass(frozen=True)
class Declaration:
    """Only work of the `labels` ran, from `start` to `end`. Times are in ISO 8601, in UTC.

    Two fields are the auditor's own word: `recording_start`, for a file that does not say when it began, and
    `attached`, which says how it is known that the probe stayed on its cable. With `whole_server`, one sensor
    feeds all the `gpus`. `budget` gives the most GPU-hours of some labels. With `allow_unenrolled`, work of the labels
    need not be in the reference. `max_operations` limits the whole audit, and `rating` describes a GPU that powersig
    does not know.
    """

    labels: tuple[str, ...]
    device: str | None = None
    probe: str | None = None
    start: str | None = None
    end: str | None = None
    recording_start: str | None = None
    attached: str | None = None
    note: str | None = None
    site: str | None = None
    operator: str | None = None
    auditor: str | None = None
    gpus: tuple[str, ...] | None = None
    budget: dict[str, float] | None = None
    whole_server: bool = False
    allow_unenrolled: bool = False
    max_operations: float | None = None
    rating: Rating | None = None

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value or key not in _ADDED}

    def rating_with(self, logged: Iterable[str]) -> Rating | None:
        """What holds both for the declared GPU and for those that a log names."""
        return rating_of(filter(None, (self.device, *logged)), self.rating)

    @property
    def counts_logged_time(self) -> bool:
        """Whether a limit is held against the length of the logs alone, with no period to show what they lack."""
        return bool(self.budget or self.max_operations) and not self.start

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
        return _from_mapping(asdict(declared), "the declaration")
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
    budget, switches = _budget(given.get("budget"), where), {key: given.get(key, False) for key in _SWITCHES}
    if odd := [key for key, value in switches.items() if not isinstance(value, bool)]:
        raise InputError(where, f"{odd[0]} is {given[odd[0]]!r}", "Write true or false, without quotes")
    listed = given.get("labels") or ()
    listed = listed.split(",") if isinstance(listed, str) else listed if isinstance(listed, list | tuple) else [listed]
    labels = {_label(str(each)) for each in listed if str(each).strip()}
    labels |= {label for label, most in budget.items() if most and labels}  # to allow some hours is to declare it
    if not labels or not labels <= set(_ALLOWED):
        cause = f"{min(labels - set(_ALLOWED))!r} is not a label" if labels else "names no label"
        raise InputError(where, cause, f"List some of {', '.join(_ALLOWED)}, or name a declaration file")
    typed = ("labels", "gpus", "budget", "max_operations", "rating", *_SWITCHES)
    texts: dict[str, Any] = {key: value for key, value in given.items() if key not in typed and value not in (None, "")}
    texts |= {key: _moment(texts[key], key, where) for key in _TIMES if key in texts}
    if str(texts.get("attached")).strip().lower() in _NO_REASON and "attached" in texts:
        mend = "Say how it is known that the probe stayed on, or leave the key out"
        raise InputError(where, f"attached is {texts['attached']!r}, which is no reason", mend)
    if odd := [key for key, value in texts.items() if not isinstance(value, str)]:
        raise InputError(where, f"{odd[0]} is not text", "Put it in quotes")
    ordered, gpus = tuple(label for label in _ALLOWED if label in labels), _gpus(given.get("gpus"), where)
    texts |= {
        "max_operations": _limit(given.get("max_operations"), where),
        "rating": _rating(given.get("rating"), where),
    }
    found = Declaration(ordered, gpus=gpus, budget=budget or None, **texts, **switches)
    period = found.period_s
    if (found.start is None) != (found.end is None) or (period and period[1] <= period[0]):
        raise InputError(where, "does not give a period", "Give both start and end, with the end after the start")
    return found


def _gpus(value: object, where: str) -> tuple[str, ...] | None:
    """A number counts them, and a list names them."""
    if value is None:
        return None
    if type(value) is int and 0 < value <= MAX_DEVICES:
        return tuple(f"GPU {index}" for index in range(value))
    listed = value if isinstance(value, list | tuple) and len(value) <= MAX_DEVICES else ()
    if listed and all(type(each) in (int, str) and str(each).strip() for each in listed):
        return tuple(dict.fromkeys(device_name(str(each)) for each in listed))
    raise InputError(
        where, f"gpus is {value!r:.60}", f"Give how many, up to {MAX_DEVICES:,}, or list them, as [0, 1, 4]"
    )


def _budget(value: object, where: str) -> dict[str, float]:
    mend = "Give GPU-hours by label, as budget = {training = 10}"
    if not isinstance(value, Mapping | None):
        raise InputError(where, f"budget is {value!r:.60}", mend)
    budget = {}
    for label, most in (value or {}).items():
        if _label(str(label)) not in LABELS or type(most) not in (int, float) or not 0 <= most < 1e15:
            raise InputError(where, f"the budget gives {most!r:.60} to {label!r:.60}", mend)
        budget[_label(str(label))] = float(most)
    return budget


def _limit(value: Any, where: str) -> float | None:
    """Text may have it as an agreement or a report does: 10^25, or 2.5 x 10^25."""
    if isinstance(value, str) and (power := _POWER_OF_TEN.fullmatch(value.replace(" ", ""))):
        value = float(f"{power[1] or power[2] or 1}e{power[3]}")
    if value is not None and not (type(value) in (int, float) and 1 <= value < 1e100):
        raise InputError(where, f"max_operations is {value!r:.60}", "Give a number, as max_operations = 1e25")
    return None if value is None else float(value)


def _rating(value: Any, where: str) -> Rating | None:
    known = [each.name for each in fields(Rating)]
    mend = f"Give {known[0]} and a {known[1]} that is no lower, and any of {', '.join(known[2:])}"
    try:
        rating: Rating | None = convert(value, Rating | None)
    except ValidationError as error:
        raise InputError(where, f"the rating is not valid ({error})", mend) from error
    if rating and (set(value) - set(known) or rating.fastest_tflops < rating.peak_tflops):
        raise InputError(where, f"the rating is {value!r:.100}", mend)
    return rating


def _moment(value: object, key: str, where: str) -> str:
    """A day alone counts whole, in UTC. A time of day needs its zone, as a guess could be hours out."""
    mend = "Write it as 2026-03-01T08:00:00Z"
    try:
        if isinstance(value, str):
            value = date.fromisoformat(value) if len(value) <= 10 else datetime.fromisoformat(value)
        if not isinstance(value, date):
            raise ValueError
        moment = (
            value if isinstance(value, datetime) else datetime.combine(value + timedelta(key == "end"), time(), UTC)
        )
        if moment.tzinfo is None:
            raise InputError(where, f"{key} has no time zone", mend)
        return moment.astimezone(UTC).isoformat()
    except (OverflowError, ValueError) as error:
        raise InputError(where, f"{key} is not a time: {value!r}", mend) from error
