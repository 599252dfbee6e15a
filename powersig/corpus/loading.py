"""Read labelled corpora into a dataset."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from powersig.corpus.dataset import Dataset, build_dataset
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.extraction import choose_feature_set, extract_sources
from powersig.corpus.outputs import protect_inputs
from powersig.corpus.sources import Inputs, Source, open_sources
from powersig.errors import InputError
from powersig.features.feature_set import Column, FeatureSet, features_of
from powersig.features.registry import FEATURE_SETS, get_feature_set
from powersig.features.rescue_rules import rescue_rule, with_dips
from powersig.features.structure import without_structure
from powersig.parallel import Progress
from powersig.trace import ReadOptions

# Given the sources and the set that was chosen for them: the set to compute, and the columns to keep of it.
Purpose: TypeAlias = Callable[[Sequence[Source], FeatureSet], tuple[FeatureSet, tuple[Column, ...]]]


@dataclass(frozen=True)
class LabelledCorpus:
    """A corpus that is ready to fit or score, with the base names of its parts."""

    dataset: Dataset
    feature_set: FeatureSet
    names: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def load_corpus(
    corpora: Inputs | None,
    feature_set: str | FeatureSet | None,
    *,
    purpose: Purpose | None = None,
    evasions: bool = False,
    outputs: Sequence[str | os.PathLike[str] | None] = (),
    rescue: bool = False,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> LabelledCorpus:
    """Read labelled corpora, by default the embedded measurements, for fitting or for another `purpose`.

    With `rescue`, the dataset also gets the features of the best rescue rule that the corpus allows.
    """
    chosen = None if feature_set is None else get_feature_set(feature_set)
    given = EMBEDDED_TABLES if corpora is None else corpora
    sources = open_sources(given, options or ReadOptions(), feature_set=chosen, labelled=True)
    if not sources:
        raise InputError("corpora", "is empty", "Name a corpus, or pass None for the embedded measurements")
    for out in filter(None, outputs):
        protect_inputs(out, sources)
    chosen = choose_feature_set(sources, chosen, window_s)
    if rescue and not any(source.table for source in sources) and chosen.name in FEATURE_SETS:
        chosen = with_dips(without_structure(chosen))
    columns = columns_with_rescue(chosen) if rescue else chosen.columns
    if purpose:
        chosen, columns = purpose(sources, chosen)
    found = extract_sources(
        sources, chosen, needed=features_of(columns), hop_s=hop_s, strict_tables=True, jobs=jobs, progress=progress
    )
    if not found.recordings:
        raise found.errors[0]
    names = base_names(source.name for source in sources)
    name = ", ".join(names if corpora is None else (source.name for source in sources))
    dataset, set_aside = build_dataset(name, found.recordings, columns, evasions=evasions)
    return LabelledCorpus(dataset, chosen, names, (*found.warnings, *set_aside), found.errors)


def columns_with_rescue(feature_set: FeatureSet) -> tuple[Column, ...]:
    """A set's own columns, and those of its rescue rule if it has one."""
    rule = rescue_rule(feature_set)
    return (*feature_set.columns, *(rule.columns if rule else ()))


def base_names(paths: Iterable[str]) -> tuple[str, ...]:
    """What results call some corpora. It does not depend on where they lie."""
    return tuple(Path(path).resolve().name for path in paths)
