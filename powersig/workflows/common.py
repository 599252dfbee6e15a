"""Steps that several workflows share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from powersig.corpus.dataset import Dataset, build_dataset
from powersig.corpus.embedded import EMBEDDED_TABLES, SHIPPED_MODEL
from powersig.corpus.extraction import choose_feature_set, extract_sources
from powersig.corpus.sources import Inputs, Source, open_sources
from powersig.detection.model import Model
from powersig.detection.model_file import load_model
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet, features_of
from powersig.features.registry import FEATURE_SETS, get_feature_set
from powersig.features.rescue_rules import rescue_rule, with_dips
from powersig.features.structure import without_structure
from powersig.features.versions import in_version
from powersig.parallel import Progress
from powersig.trace import ReadOptions

ModelChoice = Model | str | os.PathLike[str] | None


def open_model(model: ModelChoice, feature_set: str | FeatureSet | None) -> tuple[Model, FeatureSet]:
    """Load a model, by default the shipped one, and find the features that it needs."""
    given = None if feature_set is None else get_feature_set(feature_set)
    if isinstance(model, Model):
        return model, model.feature_set(given)
    loaded = load_model(SHIPPED_MODEL if model is None else model)
    try:
        return loaded, loaded.feature_set(given)
    except InputError as error:
        raise InputError(model or "the shipped model", error.cause, error.mend) from error


def part_for_sources(model: Model, sources: Sequence[Source]) -> Model:
    """The one part of a model that can judge all of some inputs."""
    return model.part_for(min((each.table.columns for each in sources if each.table), key=len, default=None))


def protect_inputs(out: str | os.PathLike[str], sources: list[Source]) -> None:
    """Refuse to write over a file that is being read."""
    read = [source.table.source if source.table else source.name for source in sources]
    read += [os.path.join(source.name, "manifest.csv") for source in sources]  # noqa: PTH118
    read += [entry.source for source in sources for entry in source.entries]
    if os.path.realpath(out) in map(os.path.realpath, read):
        raise InputError(out, "is one of the inputs", "Write to another file")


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
    model: Model | None = None,
    evasions: bool = False,
    outputs: Sequence[str | os.PathLike[str] | None] = (),
    rescue: bool = False,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> LabelledCorpus:
    """Read labelled corpora, by default the embedded measurements, for fitting or for scoring a `model`.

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
    if model:
        chosen, whole, model = in_version(chosen, model.needs.version), model, part_for_sources(model, sources)
        chosen = without_structure(chosen) if model.detector is whole.detector else chosen
    if rescue and not any(source.table for source in sources) and chosen.name in FEATURE_SETS:
        chosen = with_dips(without_structure(chosen))
    rule = model.detector.rescue.rule if model and model.detector.rescue else rescue_rule(chosen) if rescue else None
    columns = (*(model.detector.columns if model else chosen.columns), *(rule.columns if rule else ()))
    found = extract_sources(
        sources, chosen, needed=features_of(columns), hop_s=hop_s, strict_tables=True, jobs=jobs, progress=progress
    )
    if not found.recordings:
        raise found.errors[0]
    names = tuple(Path(source.name).resolve().name for source in sources)
    name = ", ".join(names if corpora is None else (source.name for source in sources))
    dataset, set_aside = build_dataset(name, found.recordings, columns, evasions=evasions)
    return LabelledCorpus(dataset, chosen, names, (*found.warnings, *set_aside), found.errors)
