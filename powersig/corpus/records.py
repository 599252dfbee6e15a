"""What a corpus is made of, and the one route from an entry to the windows of its devices."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast, get_args

from powersig.errors import InputError
from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.formats import open_trace, open_traces
from powersig.formats.facts import simplify, with_options
from powersig.formats.files import listing
from powersig.trace import LABELS, PROBE_MIN_RATE_HZ, Evidence, Note, ReadOptions, Sensor, Trace

TAG_COLUMNS = ("workload", "capture", "label", "family", "kind", "strategy")
THROUGHPUT_COLUMN = "throughput_kept"
_AI_NAME = re.compile(
    r"(?P<family>.+?)_(?:(?P<inference>inference)|training_(?P<kind>full|lora|accum)\d*|adv(?P<strategy>.+?))"
    r"_bs\d+_seq\d+"
)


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

    @property
    def evasion(self) -> str:
        """The name of an evasion's strategy. It is empty for genuine work."""
        return (self.strategy or "unnamed") if self.is_evasion else ""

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
    device: str = ""
    started: str | None = None


def parse_label(text: str) -> str:
    """Spell a label as powersig does, however it was typed. Any other text stays as it is."""
    return {simplify(label): label for label in LABELS}.get(simplify(unicodedata.normalize("NFKC", text)), text)


def parse_tags(row: Mapping[str, str], *, without: Collection[str] = ()) -> Tags:
    """Read the tags in a table's row. Its other columns are kept as they are, but for those that it is `without`."""
    cells = {name: row.get(name, "") for name in TAG_COLUMNS}
    cells["label"] = parse_label(cells["label"])
    # One family under two spellings would end up on both sides of a split.
    cells["family"] = cells["family"].lower()
    return Tags(**cells, other={name: cell for name, cell in row.items() if name not in cells and name not in without})


def parse_evidence(row: Mapping[str, str], where: str) -> Evidence | None:
    """Read a row's `evidence` cell, if it has one."""
    text = row.get("evidence", "").lower()
    if text and text not in get_args(Evidence):
        raise InputError(where, f"{text!r} is not a kind of evidence", "Write measured or simulated")
    return cast("Evidence", text) or None


def tags_from_name(name: str) -> Tags:
    """Read a name such as `llama8b_training_lora_bs8_seq512` or `other_sort`. Any other gives no label."""
    if name.startswith("other_"):
        return Tags(name, label="non-ai", family=name.removeprefix("other_").lower(), kind="kernel")
    match = _AI_NAME.fullmatch(name)
    if match is None:
        return Tags(name)
    label = "inference" if match["inference"] else "training"
    kind = match["inference"] or match["kind"] or "evasion"
    return Tags(name, label=label, family=match["family"].lower(), kind=kind, strategy=match["strategy"] or "")


def open_entry(entry: Entry, folder: Path) -> Trace:
    """Open an entry's chosen device, or else its first. A relative path counts from `folder`."""
    if isinstance(entry.recording, Trace):
        return entry.recording
    return _as_listed(open_trace(_path(entry.recording, folder), entry.options), entry)


def open_each(entries: Iterable[Entry]) -> Iterator[Trace]:
    """Open the entries that can be opened, for a first look. Any other is reported when its turn comes."""
    for entry in entries:
        with suppress(InputError):
            yield open_entry(entry, Path.cwd())


def open_devices(entry: Entry, folder: Path) -> list[Trace]:
    """Open every device of an entry, unless its options choose one."""
    if isinstance(entry.recording, Trace):
        return [entry.recording]
    traces = open_traces(_path(entry.recording, folder), entry.options)
    if entry.device and len(traces) > 1:
        # The manifest names one of the file's devices, or else the machine that they are in.
        if own := [trace for trace in traces if trace.device == entry.device]:
            others = tuple(trace.device for trace in traces if trace not in own)
            note = Note("left-out", f"holds {len(traces)} devices; reading only {entry.device}", devices=others)
            return [_as_listed(own[0].noting(note), entry)]
        return [_as_listed(trace, replace(entry, device=f"{entry.device} {trace.device}")) for trace in traces]
    return [_as_listed(trace, entry) for trace in traces]


def as_meter(trace: Trace) -> Trace:
    """A Hall sensor or a shunt reads in amperes or volts, like a probe, and is too slow to be one."""
    return replace(trace, sensor="meter") if trace.rate_hz < PROBE_MIN_RATE_HZ else trace


def with_stretch(trace: Trace, start_s: float | None, end_s: float | None) -> Trace:
    """Note that the user chose a stretch, if they did."""
    if not start_s and end_s is None:
        return trace
    stretch = f"from {start_s or 0:g} s to " + ("the end" if end_s is None else f"{end_s:g} s")
    detail = f"only the stretch {stretch} was examined, and the verdict says nothing of the rest"
    return replace(trace, notes=(*trace.notes, Note("trimmed", detail)))


def as_asked(trace: Trace, options: ReadOptions) -> Trace:
    """Apply the options to a trace that is open already. They can only narrow its stretch."""
    if options == ReadOptions():
        return trace
    start_s = max(trace.start_s, options.start_s or 0)
    end_s = min(trace.end_s, math.inf if options.end_s is None else options.end_s)
    return replace(with_options(trace, options), start_s=start_s, end_s=end_s)


def record(entry: Entry, trace: Trace, windowing: Windowing) -> Recording:
    """All the windows of one of an entry's devices."""
    extractor = Extractor(trace, windowing)
    windows = tuple(extractor)
    notes = trace.notes_within(windows[-1].end_s + (windowing.hop_s or windowing.feature_set.window_s))
    evidence = entry.evidence or trace.evidence
    known = extractor.warnings, trace.sensor, notes, trace.device, trace.started
    return Recording(entry.source, entry.tags, windows, evidence, *known)


def merge_warnings(by_device: Mapping[str, Iterable[str]]) -> Iterator[str]:
    """Say once what several devices of a file say, also in other figures. They are named unless all say it."""
    alike = defaultdict[tuple[str, int], dict[str, str]](dict)
    for device, warnings in by_device.items():
        seen = Counter[str]()
        for warning in dict.fromkeys(warnings):
            seen[wording := re.sub(r"\d[\d.,]*", "", warning)] += 1
            alike[wording, seen[wording]][device] = warning
    for own in alike.values():
        first = next(iter(own))
        whose = f"{listing(own, 8)}: " * (len(own) < len(by_device))
        yield whose + own[first] + f" (the figures are those of {first})" * (len(set(own.values())) > 1)


def warnings_by_file(said: Iterable[tuple[str, str, Iterable[str]]]) -> tuple[str, ...]:
    """The merged warnings of each file, given each device's file, name and warnings."""
    files = defaultdict[str, dict[str, list[str]]](dict)
    for source, device, warnings in said:
        files[source].setdefault(device, []).extend(warnings)
    return tuple(f"{source}: {warning}" for source, own in files.items() for warning in merge_warnings(own))


def warnings_by_recording(said: Iterable[tuple[Recording, Iterable[str]]]) -> tuple[str, ...]:
    """The same for recordings, whose source ends in their device if their file has several."""
    named = ((each, each.source.removesuffix(f" ({each.device})"), warnings) for each, warnings in said)
    return warnings_by_file((file, each.device * (file != each.source), own) for each, file, own in named)


def _path(name: str, folder: Path) -> str | Path:
    return name if folder == Path.cwd() else folder / name


def _as_listed(trace: Trace, entry: Entry) -> Trace:
    listed = replace(trace, source=entry.source, device=entry.device or trace.device)
    return with_stretch(listed, entry.options.start_s, entry.options.end_s)
