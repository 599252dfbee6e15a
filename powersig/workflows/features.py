"""`features`: compute a feature set for each window of some recordings."""

import os

from powersig.corpus.extraction import (
    FeatureRows,
    choose_feature_set,
    extract_sources,
    feature_rows,
    write_feature_table,
)
from powersig.corpus.sources import Inputs, open_sources, protect_inputs
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.registry import get_feature_set
from powersig.parallel import Progress
from powersig.trace import ReadOptions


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
    result = feature_rows(found, chosen)
    if out is not None and result.rows:
        write_feature_table(out, found.recordings, chosen)
    return result
