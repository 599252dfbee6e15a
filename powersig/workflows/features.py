"""`features`: compute a feature set for each window of some recordings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from powersig.corpus.extraction import choose_feature_set, extract_sources
from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.records import Recording
from powersig.corpus.sources import Inputs, open_sources
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.registry import get_feature_set
from powersig.parallel import Progress
from powersig.trace import Evidence, ReadOptions


@dataclass(frozen=True)
class FeatureRow:
    """One window. With a `problem` (clipped, or full of hum) it is never fitted, scored or labelled."""

    source: str
    start_s: float
    end_s: float
    features: Mapping[str, float]
    problem: Problem | None
    evidence: Evidence
    tags: Mapping[str, str]


@dataclass(frozen=True)
class FeatureRows:
    """Every window that has features. `warnings` name the stretches that have none, and `errors` the inputs."""

    rows: tuple[FeatureRow, ...]
    feature_set: str
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def extract_features(
    inputs: Inputs,
    *,
    feature_set: str | FeatureSet | None = None,
    out: str | os.PathLike[str] | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> FeatureRows:
    """Compute features, and with `out` write them as a feature table that keeps the corpus's columns.

    `feature_set` defaults to `sub20k` for probes and `meter` for meters.
    """
    chosen = None if feature_set is None else get_feature_set(feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=chosen)
    if out is not None:
        protect_inputs(out, sources)
    chosen = choose_feature_set(sources, chosen, window_s)
    needed = features_of(chosen.columns)
    found = extract_sources(sources, chosen, needed=needed, hop_s=hop_s, jobs=jobs, progress=progress)
    warnings, errors = list(found.warnings), list(found.errors)
    for recording in found.recordings:
        if any(window.features for window in recording.windows):
            warnings += _problems(recording)
        else:
            cause = f"gives no {chosen.name} features ({recording.windows[0].problem})"
            errors.append(InputError(recording.source, cause, "Record again, or choose another --set or --window"))
    rows = tuple(
        FeatureRow(each.source, w.start_s, w.end_s, w.features, w.problem, each.evidence, each.tags.columns())
        for each in found.recordings
        for w in each.windows
        if w.features
    )
    if out is not None and rows:
        write_feature_table(out, found.recordings, chosen)
    return FeatureRows(rows, chosen.name, tuple(warnings), tuple(errors))


def _problems(recording: Recording) -> list[str]:
    """One line for each kind of problem in a recording."""
    lines = []
    for kind in dict.fromkeys(window.problem.kind for window in recording.windows if window.problem):
        first, *more = (window for window in recording.windows if window.problem and window.problem.kind == kind)
        where = f"{first.start_s:.6g}-{first.end_s:.6g} s" + (f" and {len(more)} more stretches" if more else "")
        lines.append(f"{recording.source}: {where} {'marked' if first.features else 'left out'} ({first.problem})")
    return lines
