"""What a search has found out, kept in a file so that it can resume."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.formats.files import atomic_write

FORMAT = "powersig-search"
VERSION = 1


@dataclass(frozen=True)
class Outcome:
    """By target: how many recordings of a disguise were not `consistent`, and how far from it they were.

    `learning` says how the disguise changes what is learnt.
    """

    throughput_kept: float
    recordings: int
    caught: Mapping[str, int]
    suspicion: Mapping[str, float]
    learning: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "learning", tuple(self.learning))  # JSON gives a list


class Journal:
    """Every outcome so far, saved after each batch. A search that starts again finds its own steps here."""

    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path, self._head = path, {"format": FORMAT, "format_version": VERSION, "settings": dict(settings)}
        self.outcomes: dict[str, Outcome | None] = {}
        if not path.exists():
            return
        mend = "Name another folder with --out"
        try:
            body = json.loads(path.read_bytes())
            if body["format"] != FORMAT or body["format_version"] > VERSION:
                raise InputError(path, "is not a search that this powersig can resume", mend)
            if changed := [key for key, value in settings.items() if body["settings"].get(key) != value]:
                raise InputError(path, f"holds a search with another {changed[0]}", mend)
            self.outcomes = {key: each and Outcome(**each) for key, each in body["outcomes"].items()}
        except (AttributeError, LookupError, OSError, TypeError, ValueError) as error:
            raise InputError(path, "is damaged", mend) from error

    def save(self) -> None:
        outcomes = {key: each and asdict(each) for key, each in self.outcomes.items()}
        with atomic_write(self._path) as stream:
            stream.write(json.dumps({**self._head, "outcomes": outcomes}).encode() + b"\n")
