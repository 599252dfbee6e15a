"""`verify`: hold a recording or a corpus against a declaration."""

import os
from dataclasses import replace
from pathlib import Path

from powersig.audit.conclusion import conclude
from powersig.audit.criteria import Criteria
from powersig.audit.declaration import Declared
from powersig.audit.examine import examine_recording, examine_trace, table_findings
from powersig.audit.verdict import Finding, RowVerdict, TimeAccount, Verification
from powersig.corpus.dataset import join_rows
from powersig.corpus.extraction import open_entry, suitable_jobs
from powersig.corpus.feature_table import table_recordings
from powersig.corpus.records import Entry, Recording
from powersig.corpus.sources import Input, Source, open_sources
from powersig.detection.choice import ModelChoice, part_for_sources
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress, run_all
from powersig.report.plain import plain
from powersig.trace import ReadOptions
from powersig.workflows.criteria import ReferenceChoice, bind, open_criteria
from powersig.workflows.evidence import ReportWriter


def verify(
    recording: Input,
    *,
    declared: Declared,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    report: str | os.PathLike[str] | None = None,
    key: str | os.PathLike[str] | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Say whether a recording, or each recording or row of a corpus, agrees with what was `declared`.

    `declared` is a list of labels or a declaration file. With a `reference` its signature decides; without one, the
    classifier screens. `report` names a folder for the page and its JSON, which `key` signs. A row that cannot be read
    is inconclusive and is listed in `errors`; an input that cannot be read at all raises `InputError`.
    """
    if key is not None and report is None:
        raise InputError("--key", "signs a report, and none is asked for", "Add --report FOLDER")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    options = options or ReadOptions()
    (source,) = open_sources([recording], options, feature_set=criteria.feature_set)
    writer = None if report is None else ReportWriter(report, key, source, options, bind(criteria, model, reference))
    if criteria.model and part_for_sources(criteria.model, [source]).detector is criteria.model.detector:
        criteria = replace(criteria, model=replace(criteria.model, waveform=None))
    outcomes, findings = _outcomes(source, criteria, jobs, progress)
    errors = tuple(each for each in outcomes if isinstance(each, InputError))
    if len(errors) == len(outcomes):
        raise errors[0]
    rows = [_unread(each) if isinstance(each, InputError) else each for each in outcomes]
    result = conclude(rows, findings, criteria, plain(criteria.reference))
    result = replace(result, warnings=(*source.warnings, *result.warnings), errors=errors)
    if writer:
        writer.write(result, criteria)
    return result


def _outcomes(
    source: Source, criteria: Criteria, jobs: int | None, progress: Progress | None
) -> tuple[list[RowVerdict | InputError], list[Finding]]:
    """Each row's verdict, and the findings that belong to no one row."""
    if source.table is None:
        calls = [(entry, Path.cwd(), criteria) for entry in source.entries]
        jobs = suitable_jobs(source.entries, jobs)
        return [*run_all(_examine, calls, task="Verifying", jobs=jobs, progress=progress), *source.errors], []
    rows = table_recordings(source.table, criteria.feature_set, criteria.features)
    read = [row for row in rows if isinstance(row, Recording)]
    if criteria.sensor == "meter":  # one window of a meter decides nothing
        errors = [row for row in rows if isinstance(row, InputError)]
        rows = [*join_rows(read), *errors]
    verdicts = [row if isinstance(row, InputError) else examine_recording(row, criteria) for row in rows]
    return verdicts, list(table_findings(read, criteria))


def _examine(entry: Entry, folder: Path, criteria: Criteria) -> RowVerdict | InputError:
    try:
        trace = replace(open_entry(entry, folder), source=entry.source)
        row = examine_trace(trace, criteria)
    except InputError as error:
        return error
    start_s, end_s, findings = entry.options.start_s, entry.options.end_s, row.findings
    if start_s or end_s is not None:
        stretch = f"from {start_s or 0:g} s to " + ("the end" if end_s is None else f"{end_s:g} s")
        detail = f"only the stretch {stretch} was examined, and the verdict says nothing of the rest"
        findings += (Finding("trimmed", "consistent", detail, entry.source),)
    return replace(row, findings=findings, tags=entry.tags.columns(), evidence=entry.evidence or row.evidence)


def _unread(error: InputError) -> RowVerdict:
    finding = Finding("unreadable", "inconclusive", error.cause, error.source)
    return RowVerdict(error.source, "inconclusive", (finding,), TimeAccount(0.0, 0.0, {}), error=str(error))
