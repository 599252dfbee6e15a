"""Examine every device of every input of one audit, and conclude."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from powersig.audit.decision.criteria import Criteria
from powersig.audit.declaration import Declaration, seconds_of
from powersig.audit.node.calendar import Clock
from powersig.audit.node.conclusion import conclude
from powersig.audit.node.examine import examine_recording, examine_trace, left_out, table_findings
from powersig.audit.node.joining import examine_joined
from powersig.audit.node.replay import sharing
from powersig.audit.terms import terms_of
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount, Verification, worst
from powersig.corpus.dataset import join_rows
from powersig.corpus.extraction import suitable_jobs, table_recordings
from powersig.corpus.records import Entry, Recording, open_devices
from powersig.corpus.sources import InputSource
from powersig.detection.model import part_for_sources
from powersig.errors import InputError
from powersig.formats import Table
from powersig.formats.daylight import Placing, is_twofold, place_files
from powersig.formats.doubts import GuessedRateError, settled
from powersig.formats.files import listing
from powersig.parallel import Progress, on_cluster, run_all
from powersig.trace import Identity, Trace, name_devices

Outcome = RowVerdict | InputError
_MOST_HELD = 96  # traces, each of which has two temporary files open. macOS allows 256
_MOST_PERIODS = 1.8  # that one GPU's log of the declared period may last


@dataclass(frozen=True)
class _Dated:
    """An entry that has to wait for the other files of its node. One that has no date begins with them.

    One that holds a single poll has no `rate_hz`, and takes theirs. Any `traces` spare a second parse.
    """

    start_s: float | None
    devices: frozenset[str]
    is_twofold: bool = False
    identities: tuple[Identity, ...] = ()
    rate_hz: float | None = None
    traces: tuple[Trace, ...] = ()


_File = tuple[Entry, _Dated, Placing]


def for_sources(criteria: Criteria, sources: Sequence[InputSource]) -> Criteria:
    """Leave out the model's waveform part if a table lacks its features."""
    if criteria.model and part_for_sources(criteria.model, sources).detector is criteria.model.detector:
        return replace(criteria, model=replace(criteria.model, waveform=None))
    return criteria


def audit(
    sources: Sequence[InputSource], criteria: Criteria, jobs: int | None = None, progress: Progress | None = None
) -> Verification:
    """What cannot be read is inconclusive and is listed in `errors`. If nothing can, the first error is raised."""
    criteria = for_sources(criteria, sources)
    outcomes, findings = _examine_entries(sources, criteria, jobs, progress), list[Finding]()
    for source in sources:
        outcomes += source.errors
        findings += _unlisted(source)
        if source.table is not None:
            listed, about_table = _examine_table(source.table, criteria)
            outcomes, findings = outcomes + listed, findings + about_table
    errors = tuple(each for each in outcomes if isinstance(each, InputError))
    if len(errors) == len(outcomes):
        raise errors[0] if errors else InputError("inputs", "is empty", "Name a recording")
    rows = [_unread(each) if isinstance(each, InputError) else each for each in outcomes]
    result = conclude(_without_false_notes(_with_replays(_with_copies_known(rows))), findings, terms_of(criteria))
    said = (warning for source in sources for warning in source.warnings)
    return replace(result, warnings=(*said, *result.warnings), errors=errors)


def _examine_entries(
    sources: Sequence[InputSource], criteria: Criteria, jobs: int | None, progress: Progress | None
) -> list[Outcome]:
    """Inputs are one node's, and so are the rows of a manifest that name a device. Its other rows stand alone."""
    listed = [
        (entry, bool(entry.device) or entry.source == source.name) for source in sources for entry in source.entries
    ]
    entries, folder = [entry for entry, _ in listed], Path.cwd()
    may_join = sum(is_of_node for _, is_of_node in listed) > 1
    scopes = ["" if is_of_node else str(number) for number, (_, is_of_node) in enumerate(listed)]
    # A meter's files end up in one process, as its GPUs are held against each other.
    is_one_chain = may_join and criteria.sensor == "meter" and not any(scopes)
    jobs = suitable_jobs(entries, 1 if is_one_chain and jobs is None and not on_cluster() else jobs)
    held = count(1) if jobs == 1 else None
    calls = [
        (entry, folder, criteria, scope, may_join and not scope, held)
        for entry, scope in zip(entries, scopes, strict=True)
    ]
    first = run_all(_examine_entry, calls, task="Verifying", jobs=jobs, progress=progress)
    groups: list[tuple[frozenset[str], list[int]]] = []
    for number, found in enumerate(first):
        if isinstance(found, _Dated):
            # A meter's GPUs are held against each other. A probe's can each have a process.
            own_devices = found.devices if criteria.sensor == "probe" else frozenset([str(found.start_s is None)])
            met = [group for group in groups if group[0] & own_devices]
            joined = own_devices.union(*(names for names, _ in met)), [*(n for _, own in met for n in own), number]
            groups = [*(group for group in groups if group not in met), joined]
    dated = {n: (entries[n], found) for n, found in enumerate(first) if isinstance(found, _Dated)}
    paced = [found for _, found in dated.values() if found.rate_hz]
    for number, (entry, found) in dated.items():
        if paced and found.start_s is not None and not found.rate_hz:
            distances = [
                (each.devices.isdisjoint(found.devices), abs((each.start_s or 0) - found.start_s)) for each in paced
            ]
            dated[number] = _at_rate(entry, paced[distances.index(min(distances))].rate_hz), found
    in_order = sorted(dated.values(), key=lambda pair: (pair[1].start_s or 0, pair[0].source))
    names = name_devices([each for _, found in in_order for each in found.identities])
    chains = [
        (_in_order([dated[n] for n in sorted(own)], folder, criteria), folder, criteria, names) for _, own in groups
    ]
    later = run_all(_examine_chain, chains, task="Verifying in order of time", jobs=jobs, progress=progress)
    alone = (
        _numbered(o, n, k) for n, found in enumerate(first) if isinstance(found, list) for k, o in enumerate(found)
    )
    return [*(outcome for found in later for outcome in found), *alone]


def _in_order(files: list[tuple[Entry, _Dated]], folder: Path, criteria: Criteria) -> list[_File]:
    """Order a node's files by time. Those that lie within autumn's repeated hour take their place from the others."""
    placings = [Placing()] * len(files)
    may_be_meter = criteria.sensor == "meter" or criteria.reference is None
    if may_be_meter and (doubts_s := [dated.start_s or 0 for _, dated in files if dated.is_twofold]):
        opened = ((list(d.traces or open_devices(entry, folder)), entry.options.timezone) for entry, d in files)
        word = criteria.declaration.recording_start
        placings = place_files(
            opened, doubts_s, [seconds_of(word)] if word else [], criteria.declaration.period_s or ()
        )
    starts_s = [(dated.start_s or 0) + placing.later_s for (_, dated), placing in zip(files, placings, strict=True)]
    return [(*files[n], placings[n]) for n in sorted(range(len(files)), key=starts_s.__getitem__)]


def _numbered(outcome: Outcome, entry: int, trace: int) -> Outcome:
    if isinstance(outcome, InputError):
        return outcome
    return replace(outcome, course=replace(outcome.course, entry=(entry, trace)))


def _at_rate(entry: Entry, rate_hz: float | None) -> Entry:
    return replace(entry, options=replace(entry.options, rate_hz=rate_hz))


def _opened(entry: Entry, folder: Path, *, waits: bool) -> tuple[list[Trace], float | None]:
    """An entry's devices and their rate. A single dated poll has none, and can be read only among other files."""
    try:
        traces = open_devices(entry, folder)
    except InputError:
        with suppress(InputError):
            polls = open_devices(_at_rate(entry, 1.0), folder) if waits else []
            if polls and all(each.started and len(replace(each, end_s=2.0).samples()) == 1 for each in polls):
                return polls, None
        raise
    return traces, traces[0].rate_hz


def _check_pace(entry: Entry, traces: Sequence[Trace], declaration: Declaration) -> None:
    """A declared period shows a log that is far too long, and its unobserved time makes up for one that seems short."""
    period, word = declaration.period_s, declaration.recording_start
    for trace in (each for each in traces if each.sensor == "meter"):
        is_told = trace.device or trace.started or trace.stamped or entry.options.gpus
        may_be_mixed = trace.format == "text" and entry.options.rate_hz and not is_told
        settled(trace, counts_time=declaration.counts_logged_time)
        if not (period and word and may_be_mixed):
            continue
        due_s = period[1] - min(seconds_of(word), period[0])
        periods = max(map(trace.end_of, trace.blocks()), default=0.0) / due_s
        if periods >= _MOST_PERIODS:
            cause = f"has no dates, and {periods:.2g} times the readings that reach the end of the declared period"
            raise GuessedRateError(trace.source, cause, "If GPUs take turns in it, give --gpus N; for one, --gpus 1")


def _examine_entry(
    entry: Entry, folder: Path, criteria: Criteria, scope: str, waits: bool, held: Iterator[int] | None
) -> list[Outcome] | _Dated:
    """`held` counts the traces that stay open for later, which they can only within one process."""
    try:
        traces, rate_hz = _opened(entry, folder, waits=waits)
        _check_pace(entry, traces, criteria.declaration)
        clocks = [clock for trace in traces if (clock := Clock.of(trace.started))]
        identities = tuple(trace.identity for trace in traces if trace.identity and not entry.device)
        if waits and len(clocks) == len(traces):
            start_s = min(each.origin_s for each in clocks) + traces[0].start_s
            devices = frozenset(trace.device for trace in traces)
            stays = held and rate_hz and traces[0].sensor == "meter" and max(next(held) for _ in traces) <= _MOST_HELD
            return _Dated(start_s, devices, is_twofold(traces[0]), identities, rate_hz, tuple(traces if stays else ()))
        if criteria.sensor == traces[0].sensor == "probe":
            return [_as_listed(examine_trace(trace, criteria), entry, folder, scope) for trace in traces]
        if waits and ((entry.device and len(traces) == 1) or any(each.host or each.uuid for each in identities)):
            return _Dated(None, frozenset(), identities=identities)
        return [_as_listed(row, entry, folder, scope) for row in examine_joined(traces, criteria)]
    except InputError as error:
        return [error]


def _examine_chain(files: list[_File], folder: Path, criteria: Criteria, names: dict[Identity, str]) -> list[Outcome]:
    def named(entry: Entry, dated: _Dated) -> Iterator[Trace]:
        """One file alone cannot tell that another is of a second host, or has the GPUs numbered otherwise."""
        for trace in dated.traces or open_devices(entry, folder):
            name = names.get(trace.identity) if trace.identity and not entry.device else None
            yield replace(trace, device=name or trace.device)

    by_source = {entry.source: entry for entry, *_ in reversed(files)}
    try:
        traces = (placing.of(trace) for entry, dated, placing in files for trace in named(entry, dated))
        rows = examine_joined(traces, criteria)
    except InputError as error:
        return [error]
    return [_as_listed(row, by_source[row.source], folder, "") for row in rows]


def _as_listed(row: RowVerdict, entry: Entry, folder: Path, scope: str) -> RowVerdict:
    series = row.course.series
    digest = series.digest if series else ""
    content = os.path.realpath(folder / entry.recording) if isinstance(entry.recording, str) else digest
    # A long manifest would hold a file open for each series, and only named devices are compared.
    course = replace(row.course, content=content, digest=digest, scope=scope, series=series if row.device else None)
    return replace(row, tags=entry.tags.columns(), evidence=entry.evidence or row.evidence, course=course)


def _with_copies_known(rows: list[RowVerdict]) -> list[RowVerdict]:
    """An undated file and its copy are one recording."""
    first: dict[tuple[str, str, float], str] = {}
    for number, row in enumerate(rows):
        if row.course.digest:
            content = first.setdefault((row.device, row.course.digest, row.start_s), row.course.content)
            rows[number] = replace(row, course=replace(row.course, content=content))
    return rows


def _with_replays(rows: list[RowVerdict]) -> list[RowVerdict]:
    """One recording cannot be of two GPUs. This finds those that were not examined together, as a probe's are not."""
    for one, other in sharing(
        [row.course.sketches[0] if row.device and row.course.sketches else frozenset() for row in rows]
    ):
        row, original = rows[other], rows[one].device
        if row.device != original and all(each.kind != "replay" for each in (*row.findings, *rows[one].findings)):
            detail = f"the samples repeat those of {original}, noise and all, so this time was not observed"
            found = Finding(
                "replay", "inconclusive", detail, row.source, row.start_s, row.start_s + row.time.read_s, row.device
            )
            rows[other] = replace(row, findings=(*row.findings, found), verdict=worst([row.verdict, found.verdict]))
    return rows


def _without_false_notes(rows: list[RowVerdict]) -> list[RowVerdict]:
    """A device that one input leaves out may be in another, as when a manifest lists each channel of a log."""
    found = {row.device for row in rows}

    def standing(row: RowVerdict) -> Iterator[Finding]:
        for each in row.findings:
            if rest := [name for name in each.left_out if name not in found]:
                found.update(rest)  # named once
                yield left_out(each, rest)
            elif not each.left_out:
                yield each

    return [replace(row, findings=tuple(standing(row))) for row in rows]


def _examine_table(table: Table, criteria: Criteria) -> tuple[list[Outcome], list[Finding]]:
    rows = table_recordings(table, criteria.feature_set, criteria.features)
    read = [row for row in rows if isinstance(row, Recording)]
    if criteria.sensor == "meter":  # one window of a meter decides nothing
        rows = [*join_rows(read), *(row for row in rows if isinstance(row, InputError))]
    last = {(row.source, row.notes): row for row in rows if isinstance(row, Recording)}  # which alone keeps its notes
    rows = [replace(r, notes=()) if isinstance(r, Recording) and last[r.source, r.notes] is not r else r for r in rows]
    verdicts = [row if isinstance(row, InputError) else examine_recording(row, criteria) for row in rows]
    return verdicts, list(table_findings(read, criteria))


def _unlisted(source: InputSource) -> Iterator[Finding]:
    """Whoever names a folder means all of it, though its manifest may list less."""
    paths = {Path(entry.source).resolve() for entry in source.entries}
    if paths and os.path.isfile(manifest := Path(source.name, "manifest.csv")):  # noqa: PTH113
        folder, suffixes = manifest.parent.resolve(), {path.suffix for path in paths}
        found = {
            path
            for own in {folder, *(p.parent for p in paths if p.is_relative_to(folder))}
            for path in own.glob("[!.]*")
        }
        rest = sorted(each for each in found - paths if each.suffix in suffixes and each.name != manifest.name)
        if names := [str(each.relative_to(folder)) for each in rest if each.is_file()]:
            detail = f"its manifest does not list {listing(names, 8)}, which this verdict says nothing of"
            yield Finding("left-out", "consistent", detail, source.name)


def _unread(error: InputError) -> RowVerdict:
    finding = Finding("unreadable", "inconclusive", error.cause, error.source)
    return RowVerdict(error.source, "inconclusive", (finding,), TimeAccount(0.0, 0.0, {}), error=str(error))
