"""What a corpus is made of, before and after its features are computed."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.trace import LABELS, Evidence, Note, ReadOptions, Sensor, Trace

TAG_COLUMNS = ("workload", "capture", "label", "family", "kind", "strategy")
THROUGHPUT_COLUMN = "throughput_kept"


@dataclass(frozen=True)
class Tags:
    """What a corpus says about a recording. An empty text means that it says nothing. `other` holds further columns."""

    workload: str = ""
    capture: str = ""
    label: str = ""
    family: str = ""
    kind: str = ""
    strategy: str = ""
    other: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_evasion(self) -> bool:
        """`kind` decides. Only without one does a strategy make an evasion, as `ddp` is a strategy too."""
        if self.kind:
            return self.kind.lower() == "evasion"
        return self.strategy.lower() not in ("", "none", "-", "n/a", "na")

    def columns(self) -> dict[str, str]:
        """The tags that are set, by column name."""
        return {**{name: getattr(self, name) for name in TAG_COLUMNS if getattr(self, name)}, **self.other}


@dataclass(frozen=True)
class Entry:
    """A recording that is still to be read: a path and how to open it, or a trace.

    `evidence` and `device` override the file's.
    """

    source: str
    recording: str | Trace
    options: ReadOptions = field(default_factory=ReadOptions)
    tags: Tags = field(default_factory=Tags)
    evidence: Evidence | None = None
    device: str = ""


@dataclass(frozen=True)
class Recording:
    """The features of a recording, or of one row of a feature table."""

    source: str
    tags: Tags
    windows: tuple[WindowFeatures, ...]
    evidence: Evidence = "measured"
    warnings: tuple[str, ...] = ()
    sensor: Sensor | None = None
    notes: tuple[Note, ...] = ()


def parse_label(text: str) -> str:
    """Spell a label as powersig does, however it was typed. Any other text stays as it is."""
    return {label.replace("-", ""): label for label in LABELS}.get(re.sub(r"[\W_]", "", text.lower()), text)


def parse_tags(row: Mapping[str, str], *, other: tuple[str, ...]) -> Tags:
    """Read the tags in a table's row, and keep the `other` columns as they are."""
    cells = {name: row.get(name, "") for name in TAG_COLUMNS}
    cells["label"] = parse_label(cells["label"])
    # One family under two spellings would end up on both sides of a split.
    cells["family"] = cells["family"].lower()
    return Tags(**cells, other={name: row[name] for name in other})


def parse_evidence(row: Mapping[str, str], *, where: str) -> Evidence | None:
    """Read a row's `evidence` cell, if it has one."""
    text = row.get("evidence", "").lower()
    choices: tuple[Evidence, ...] = ("measured", "simulated", "mixed")
    for choice in choices:
        if text == choice:
            return choice
    if text:
        raise InputError(where, f"{text!r} is not a kind of evidence", "Write measured or simulated")
    return None
