"""Put an audit's findings on its axis of time, merge those that are alike, and give them their plain words."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from pathlib import Path, PurePath

from msgspec.toml import decode

from powersig.audit.spans import Interval, holes, union
from powersig.audit.verdict import Finding, RowVerdict, Verdict, Verification, severity
from powersig.report import phrases


@dataclass(frozen=True)
class Wording:
    """An entry of templates/findings.toml, which explains the fields."""

    kinds: tuple[str, ...]
    title: str
    link: str = "on"
    meaning: str = ""
    advice: tuple[str, ...] = ()
    verdict: Verdict | None = None
    is_missing: bool = False
    narrows: bool = False


_TABLE = Path(__file__).parent / "templates" / "findings.toml"
_WORDINGS = decode(_TABLE.read_bytes(), type=dict[str, list[Wording]])["finding"]
_PLACES = {kind: place for place, each in enumerate(_WORDINGS) if not each.verdict for kind in each.kinds}


@cache
def wording_of(kind: str, verdict: Verdict) -> Wording:
    """A kind that has no wording goes by its own name, and its details explain it."""
    known = {each.verdict: each for each in _WORDINGS if kind in each.kinds}
    advice = ("Have an expert read this finding in the detail at the end.",)
    unknown = Wording((kind,), f"there is a finding of “{kind.replace('-', ' ')}”", "for", advice=advice)
    return known.get(verdict) or known.get(None, unknown)


@dataclass(frozen=True)
class Occurrence:
    """A finding, and the row that it belongs to."""

    finding: Finding
    row: RowVerdict | None

    @property
    def interval(self) -> Interval | None:
        """Its place in the audit's time, if it has one."""
        each, offset_s = self.finding, self.row.offset_s if self.row else 0.0
        if each.start_s is None or each.end_s is None or (self.row is None and each.source):
            return None
        return offset_s + each.start_s, offset_s + each.end_s

    @property
    def seconds(self) -> float:
        return 0.0 if self.finding.end_s is None else self.finding.end_s - (self.finding.start_s or 0)

    @property
    def when(self) -> str:
        each = self.finding
        if each.start:
            return phrases.stretch(each.start, each.end) if each.end else f"from {phrases.moment(each.start)}"
        name = phrases.short(PurePath(each.source).name)
        if each.start_s is None:
            whole = "the time not cleared in" if each.kind == "no-reference" else "all of"
            return f"{whole} {name}" if name else "throughout"
        return f"from {phrases.elapsed(each.start_s, each.end_s)} into {name or 'the audit'}"


@dataclass(frozen=True)
class FindingGroup:
    """Like findings, the longest first. `training` are the classifier's, where they fall within these."""

    wording: Wording
    verdict: Verdict
    is_outside: bool
    occurrences: Sequence[Occurrence]
    training: Sequence[Occurrence]

    @property
    def kind(self) -> str:
        return self.occurrences[0].finding.kind

    @property
    def devices(self) -> set[str]:
        return {each.finding.device for each in self.occurrences if each.finding.device}

    @property
    def training_devices(self) -> set[str]:
        return {each.finding.device for each in self.training if each.finding.device}

    @property
    def seconds(self) -> float:
        """The time in which it held for any GPU."""
        placed = union(each.interval for each in self.occurrences if each.interval)
        unplaced_s = sum(each.seconds for each in self.occurrences if not each.interval)
        return sum(end_s - start_s for start_s, end_s in placed) + unplaced_s

    @property
    def title(self) -> str:
        where = phrases.gpus(self.devices) if self.wording.link else ""
        return f"{self.wording.title} {self.wording.link} {where}" if where else self.wording.title

    def episodes(self, most: int) -> tuple[list[list[Occurrence]], int]:
        """The longest, in which GPUs that share a time come together, and how many more there are."""
        timed = (each for each in self.occurrences if each.finding.start_s is not None or each.finding.source)
        return _merged(timed, attrgetter("when"), most)

    def listed(self, most: int) -> list[list[Occurrence]]:
        """The longest, and then the classifier's. Those that differ only in their GPU come together."""
        likeness = attrgetter("finding.kind", "finding.detail", "finding.source", "interval")
        return _merged(self.occurrences, likeness, most)[0] + _merged(self.training, likeness, most)[0]

    def examples(self, most: int) -> list[Finding]:
        """One finding for each of the first few details. Those of one device differ only in their numbers."""
        found: dict[object, Finding] = {}
        for each in (occurrence.finding for occurrence in self.occurrences):
            found.setdefault(each.kind if each.device is not None else each.detail, each)
        return list(found.values())[:most]


def _merged(
    occurrences: Iterable[Occurrence], key: Callable[[Occurrence], Hashable], most: int
) -> tuple[list[list[Occurrence]], int]:
    """The first few sets of occurrences that share a key, in order of time, and how many more sets there are."""
    alike = defaultdict[Hashable, list[Occurrence]](list)
    for each in occurrences:
        alike[key(each)].append(each)
    return sorted(list(alike.values())[:most], key=lambda own: own[0].interval or (0, 0)), max(len(alike) - most, 0)


def group_findings(result: Verification) -> list[FindingGroup]:
    """The worst first. Lockstep is left out, as it has a place of its own."""
    rows = {finding: row for row in result.rows for finding in row.findings}
    occurrences = sorted((Occurrence(each, rows.get(each)) for each in result.findings), key=lambda each: -each.seconds)
    accused = defaultdict[str | None, list[Interval]](list)
    for each in occurrences:
        if each.finding.kind == "reference-mismatch" and each.finding.verdict == "violation" and each.interval:
            accused[each.finding.device].append(each.interval)
    joined = {device: union(intervals) for device, intervals in accused.items()}
    alike, training = defaultdict[tuple[Wording, Verdict, bool], list[Occurrence]](list), []
    for each in occurrences:
        kind, verdict, interval = each.finding.kind, each.finding.verdict, each.interval
        is_advice = (kind, verdict) == ("training-evidence", "consistent")
        if is_advice and interval and list(holes(joined.get(each.finding.device, ()), *interval)) != [interval]:
            training.append(each)
        elif kind != "lockstep":
            is_outside = interval is not None and (interval[1] <= 0 or interval[0] >= result.period.end_s)
            alike[wording_of(kind, verdict), verdict, is_outside and verdict == "consistent"].append(each)
    mismatch = wording_of("reference-mismatch", "violation"), "violation", False
    groups = (FindingGroup(*key, own, training if key == mismatch else ()) for key, own in alike.items())
    return sorted(groups, key=lambda group: (-severity(group.verdict), _PLACES.get(group.kind, len(_PLACES))))


def headline(result: Verification, groups: Sequence[FindingGroup]) -> str:
    """What decided the verdict, as a clause. It heads the page, and sums up a node in a fleet's JSON."""
    if result.verdict == "consistent":
        is_idle = all(row.course.is_bare for row in result.rows)
        return "the GPUs stood idle" if is_idle else "the readings agree with the claim"
    first, title = groups[0], groups[0].title
    if first.training and first.training_devices == first.devices:
        title += ", with signs of training"
    rows = {id(each.row) for each in first.occurrences if each.row}
    is_listed = rows and len(result.rows) > 1 and not any(row.device for row in result.rows)
    return f"{title} ({len(rows):,} of {len(result.rows):,} recordings)" if is_listed else title
