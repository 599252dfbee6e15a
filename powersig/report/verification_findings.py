"""Put an audit's findings on its axis of time, and merge those that are alike."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from powersig.audit.spans import Interval, holes, union
from powersig.audit.verdict import Finding, RowVerdict, Verdict, Verification, severity
from powersig.report import phrases
from powersig.report.verification_kinds import Wording, place_of, wording_of


@dataclass(frozen=True)
class Occurrence:
    """A finding, the row that it belongs to, and its `interval` in the audit's time, if it has one."""

    finding: Finding
    row: RowVerdict | None
    interval: Interval | None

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
            return f"all of {name}" if name else "throughout"
        return f"from {phrases.elapsed(each.start_s, each.end_s)} into {name or 'the audit'}"


@dataclass(frozen=True)
class Episode:
    """What several GPUs have in common: one finding at one time."""

    when: str
    devices: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Group:
    """Like findings, the longest first. `training` are the classifier's, where they fall within these."""

    wording: Wording
    verdict: Verdict
    occurrences: tuple[Occurrence, ...]
    is_outside: bool
    training: tuple[Occurrence, ...] = ()

    @property
    def kind(self) -> str:
        return self.occurrences[0].finding.kind

    @property
    def devices(self) -> set[str]:
        return devices_of(self.occurrences)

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

    @property
    def caveat(self) -> str:
        """What has to be said where the slow sum found some of these."""
        if not (summed := sum(each.finding.is_summed for each in self.occurrences)):
            return ""
        which = "Each stretch is" if summed == len(self.occurrences) else "Some stretches are"
        return f"{which} too brief to count alone and may be innocent, but honest work does not give so many."

    @property
    def has_one_detail(self) -> bool:
        return len({each.finding.detail for each in self.occurrences}) == 1

    def episodes(self, most: int) -> tuple[list[Episode], int]:
        """The longest in order of time, and how many more there are."""
        alike = defaultdict[str, list[Occurrence]](list)
        for each in self.occurrences:
            if each.finding.start_s is not None or each.finding.source:
                alike[each.when].append(each)
        longest = sorted(list(alike.items())[:most], key=lambda item: item[1][0].interval or (0, 0))
        shown = [Episode(when, tuple(devices_of(own)), own[0].seconds) for when, own in longest]
        return shown, len(alike) - len(shown)

    def listed(self, most: int) -> Iterator[list[Occurrence]]:
        """The longest, and then the classifier's. Those that differ only in their GPU come together."""
        for occurrences in (self.occurrences, self.training):
            alike = defaultdict[tuple[str, str, str, Interval | None], list[Occurrence]](list)
            for each in occurrences:
                alike[each.finding.kind, each.finding.detail, each.finding.source, each.interval].append(each)
            yield from sorted(list(alike.values())[:most], key=lambda own: own[0].interval or (0, 0))

    def examples(self, most: int) -> list[Finding]:
        """One finding for each of the first few details. Those of one device differ only in their numbers."""
        found: dict[object, Finding] = {}
        for each in (occurrence.finding for occurrence in self.occurrences):
            found.setdefault(each.kind if each.device is not None else each.detail, each)
        return list(found.values())[:most]


def devices_of(occurrences: Sequence[Occurrence]) -> set[str]:
    return {each.finding.device for each in occurrences if each.finding.device}


def _occurrences(result: Verification) -> list[Occurrence]:
    rows = {finding: row for row in result.rows for finding in row.findings}
    return [Occurrence(each, rows.get(each), _interval(each, rows.get(each))) for each in result.findings]


def _interval(finding: Finding, row: RowVerdict | None) -> Interval | None:
    if finding.start_s is None or finding.end_s is None or (row is None and finding.source):
        return None
    offset_s = row.offset_s if row else 0.0
    return offset_s + finding.start_s, offset_s + finding.end_s


def group_findings(result: Verification) -> list[Group]:
    """The worst first. Lockstep is left out, as it has a place of its own."""
    occurrences = sorted(_occurrences(result), key=lambda each: -each.seconds)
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
    mismatch = wording_of("reference-mismatch", "violation"), "violation"
    groups = (
        Group(wording, verdict, tuple(own), is_outside, tuple(training) if (wording, verdict) == mismatch else ())
        for (wording, verdict, is_outside), own in alike.items()
    )
    return sorted(groups, key=lambda group: (-severity(group.verdict), place_of(group.kind)))
