"""`enroll`: build a reference from recordings of the declared work."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.audit.criteria import hop_of
from powersig.audit.declaration import Declared, parse_declaration
from powersig.audit.enrolment import Enroller
from powersig.audit.reference import Reference
from powersig.audit.reference_file import REFERENCE_FILE, save_reference
from powersig.audit.replay import Fingerprints, ReplayWatch
from powersig.corpus.dataset import join_rows
from powersig.corpus.extraction import choose_feature_set, open_entry, suitable_jobs
from powersig.corpus.feature_table import table_recordings
from powersig.corpus.loading import load_corpus
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.records import Entry, Recording
from powersig.corpus.sources import Inputs, open_sources
from powersig.detection.choice import ModelChoice, open_model
from powersig.detection.signature_fit import Spread, borrowed_spread
from powersig.errors import InputError
from powersig.features.extract import trace_warnings
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.registry import base_name, get_feature_set
from powersig.features.rolling import stream_features
from powersig.features.survey import SURVEY
from powersig.parallel import Progress, run_all
from powersig.trace import ReadOptions
from powersig.workflows.criteria import suitable_model

_MAX_FINGERPRINTS = 60_000


@dataclass(frozen=True)
class Enrolment:
    """A reference, and what the readers had to say. Its own weaknesses are in `reference.notes`."""

    reference: Reference
    warnings: tuple[str, ...]


def enroll(
    inputs: Inputs,
    *,
    declared: Declared,
    out: str | os.PathLike[str] | None = None,
    accept_training_like: bool = False,
    false_alarm_rate: float | None = None,
    model: ModelChoice = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Enrolment:
    """Learn what the declared work looks like on one sensor, from recordings, manifests or feature tables.

    `false_alarm_rate` is the share of honest windows that may mismatch: by default 0.0001 for probes, and 0.1 for
    meters, which are judged over many. Windows that `model` takes for training raise `InputError` unless they are
    accepted. So does an input that cannot be read, because a reference that lacks a workload would accuse it.
    """
    declaration = parse_declaration(declared)
    if false_alarm_rate is not None and not 1e-9 <= false_alarm_rate <= 0.25:
        raise InputError(
            "--false-alarm-rate", f"{false_alarm_rate:g} is out of range", "Give a share from 1e-9 to 0.25"
        )
    given = None if feature_set is None else get_feature_set(feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=given)
    if not sources:
        raise InputError("inputs", "is empty", "Name a recording of the declared work")
    for error in (error for source in sources for error in source.errors):
        raise error
    if out is not None:
        protect_inputs(out, sources)
        REFERENCE_FILE.check_target(out)
    chosen = choose_feature_set(sources, given, None)
    is_free = given is None and not any(source.table for source in sources)
    if is_free and (model is not None or chosen.front_end.sensor == "probe"):
        model, chosen = open_model(model, None)
    screen, chosen = suitable_model(model, chosen)
    needed = (*features_of(chosen.columns), *(screen.detector.features if screen else ()))

    entries = [entry for source in sources for entry in source.entries]
    calls = [(entry, Path.cwd(), chosen, needed, _MAX_FINGERPRINTS // len(entries)) for entry in entries]
    observed = run_all(_observe, calls, task="Enrolling", jobs=suitable_jobs(entries, jobs), progress=progress)
    rows = [row for source in sources if source.table for row in table_recordings(source.table, chosen, needed)]
    for error in (row for row in rows if isinstance(row, InputError)):
        raise error
    recordings = [recording for recording, _ in observed] + join_rows([r for r in rows if isinstance(r, Recording)])
    enroller = Enroller(
        declaration, chosen, screen, _spread(chosen, recordings), false_alarm_rate, accept_training_like
    )
    reference = enroller.enrol(recordings, ", ".join(source.name for source in sources[:3]))
    reference = replace(reference, fingerprints=tuple(prints for _, prints in observed))
    if out is not None:
        save_reference(reference, out)
    warnings = [warning for source in sources for warning in source.warnings]
    return Enrolment(reference, (*warnings, *(f"{each.source}: {w}" for each in recordings for w in each.warnings)))


def _observe(
    entry: Entry, folder: Path, feature_set: FeatureSet, needed: Sequence[str], most: int
) -> tuple[Recording, Fingerprints]:
    trace, notes = open_entry(entry, folder), Counter[str]()
    watch, hop_s = ReplayWatch(trace), hop_of(feature_set)
    windows = tuple(stream_features(watch.trace, feature_set, hop_s=hop_s, needed=needed, notes=notes))
    if repeats := watch.finish():
        cause = f"loops from {repeats[0].finding.start_s:g} s on, which would make the work look steadier than it is"
        raise InputError(entry.source, cause, "Enrol the part before that with --end, or record it again")
    warnings = trace_warnings(trace, feature_set, notes, len(windows))
    recording = Recording(entry.source, entry.tags, windows, entry.evidence or trace.evidence, warnings, trace.sensor)
    return recording, replace(watch.fingerprints(most), source=Path(entry.source).name)


def _spread(feature_set: FeatureSet, recordings: Sequence[Recording]) -> Spread | None:
    """The embedded measurements have one set of features. A family that is being enrolled lends nothing to itself."""
    if (base_name(feature_set.name), feature_set.window_s) != (SURVEY.name, SURVEY.window_s):
        return None
    measured = load_corpus(None, None).dataset
    families = [each.tags.family for each in recordings]
    return borrowed_spread(measured, SURVEY, families) or borrowed_spread(measured, SURVEY)
