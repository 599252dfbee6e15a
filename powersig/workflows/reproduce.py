"""`reproduce`: the paper's three results with its recipe and with powersig's, beside the published figures."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.extraction import extract_sources
from powersig.corpus.loading import LabelledCorpus
from powersig.corpus.sources import open_sources
from powersig.detection.recipes import DEFAULT_RECIPE, get_recipe
from powersig.errors import InputError
from powersig.evaluation.intervals import Interval
from powersig.evaluation.parity import Parity, compare_features
from powersig.evaluation.protocol import CrossValidation, plan_folds
from powersig.evaluation.published import PAPER, PAPER_EVASIONS
from powersig.evaluation.rates import PAPER_ACCURACY, PAPER_FASTEST_HZ, PAPER_SLOWEST_HZ
from powersig.features.survey import SURVEY
from powersig.formats.atomic import atomic_write
from powersig.parallel import Progress
from powersig.redteam.table import Strategy
from powersig.report.plain import plain
from powersig.trace import Evidence, ReadOptions, format_rate
from powersig.workflows.evaluate import cross_validate
from powersig.workflows.redteam import DEFAULT_SHUFFLES, score_evasions
from powersig.workflows.reproduce_corpus import StudyCorpus, open_study

FORMAT = "powersig-reproduction"
VERSION = 1
_RECIPES = {"paper": "forest", "powersig": DEFAULT_RECIPE}
_PAPER_TRACES = 930
_OWN_CHOICES = (
    "The paper does not give its band edges, thresholds, forest settings, eighth temporal feature or rescue statistic. "
    "Those are powersig's choices, so its recipe is followed here only as far as it was described."
)


@dataclass(frozen=True)
class Result:
    """One recipe at one rate, on held-out families. `false_alarms` is the share of other work that got each label."""

    recipe: str
    feature_set: str
    rate_hz: float | None
    accuracy: float
    macro_f1: float
    recall: Mapping[str, float]
    false_alarms: Mapping[str, float]
    intervals: Mapping[str, Interval]


@dataclass(frozen=True)
class Reproduction:
    """Each part is keyed by `paper` and `powersig`, and is empty where `unanswered` says why."""

    corpus: str
    evidence: Evidence
    recordings: int
    families: int
    shuffles: int
    classification: Mapping[str, Result]
    decimation: Mapping[str, tuple[Result, ...]]
    evasions: Mapping[str, Mapping[str, Strategy]]
    parity: Parity | None
    published: Mapping[str, object]
    unanswered: tuple[str, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def reproduce(
    corpus: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Reproduction:
    """Score a corpus, by default the embedded measurements, as the paper does. `out` gets the page and its JSON."""
    if out is not None and Path(out).is_file():
        raise InputError(out, "is a file", "Name a folder for the report")
    study = open_study(corpus, options or ReadOptions(), jobs, progress)
    shuffles = DEFAULT_SHUFFLES if shuffles is None else shuffles
    fastest = dict(zip(_RECIPES, next(iter(study.by_rate.values())), strict=True))
    results: dict[str, list[Result]] = {name: [] for name in _RECIPES}
    notes = [_OWN_CHOICES, *study.notes]
    for rate_hz, corpora in study.by_rate.items():
        for (name, recipe), own in zip(_RECIPES.items(), corpora, strict=True):
            genuine = replace(own, dataset=own.dataset.select(own.dataset.genuine))
            plan = plan_folds(genuine.dataset, folds=folds, shuffles=shuffles, seed=seed)
            validation = CrossValidation(genuine.dataset, own.feature_set.columns, plan, jobs, progress)
            e = cross_validate(genuine, validation, get_recipe(recipe, own.feature_set, seed), baseline=False)
            results[name].append(
                Result(recipe, e.feature_set, rate_hz, e.accuracy, e.macro_f1, e.recall, e.false_alarms, e.intervals)
            )
            notes += e.notes
    dataset, evasions = fastest["powersig"].dataset, {}
    for name, own in () if dataset.genuine.all() else fastest.items():
        scored = score_evasions(
            own, _RECIPES[name], folds=folds, shuffles=shuffles, seed=seed, baseline=False, jobs=jobs, progress=progress
        )
        evasions[name], notes = scored.strategies, [*notes, *scored.notes]
    embedded = extract_sources(open_sources(EMBEDDED_TABLES[0], ReadOptions()), SURVEY, needed=SURVEY.names)
    parity = compare_features(study.survey, embedded.recordings)
    result = Reproduction(
        corpus=", ".join(fastest["paper"].names),
        evidence=dataset.evidence,
        recordings=len(dataset.labels),
        families=len(np.unique(dataset.families)),
        shuffles=len(plan),
        classification={name: each[0] for name, each in results.items()},
        decimation={name: tuple(each) for name, each in results.items() if len(each) > 1},
        evasions=evasions,
        parity=parity,
        published={
            **PAPER,
            "least_accuracy": PAPER_ACCURACY,
            "down_to_hz": PAPER_SLOWEST_HZ,
            "evasions": PAPER_EVASIONS,
        },
        unanswered=tuple(_unanswered(study, fastest["paper"], parity)),
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warning for each in fastest.values() for warning in each.warnings)),
        errors=fastest["paper"].errors,
    )
    if out is not None:
        _save(result, Path(out))
    return result


def _unanswered(study: StudyCorpus, corpus: LabelledCorpus, parity: Parity | None) -> Iterator[str]:
    dataset, rate_hz = corpus.dataset, next(iter(study.by_rate))
    if dataset.evidence != "measured":
        yield "The corpus is simulated, wholly or in part, so no figure here confirms or refutes the paper."
    if (count := int(dataset.genuine.sum())) < _PAPER_TRACES:
        yield f"The paper scores {_PAPER_TRACES} genuine traces, and this corpus has {count}."
    if not corpus.feature_set.name.startswith("paper"):
        yield f"The paper's features need a probe's samples. Its forests run on the {corpus.feature_set.name} features."
    if len(study.by_rate) == 1:
        yield "The decimation study needs a probe's samples at more than 38 kS/s."
    elif rate_hz and rate_hz < 0.99 * PAPER_FASTEST_HZ:
        yield f"The recordings have {format_rate(rate_hz)}, so the paper's higher rates and bands cannot be tried."
    if absent := [name for name in PAPER_EVASIONS if name not in dataset.strategies]:
        yield f"The corpus has no {', '.join(absent)}."
    if parity is None:
        yield "The extractor can be checked only on the public dataset's own waveforms; see `powersig fetch`."


def _save(result: Reproduction, folder: Path) -> None:
    from powersig.report.reproduction_page import render_reproduction  # matplotlib is slow to import

    document = {"format": FORMAT, "format_version": VERSION, **plain(result)}
    files = {
        "reproduction.json": json.dumps(document, indent=1).encode(),
        "reproduction.html": render_reproduction(document),
    }
    for name, content in files.items():
        with atomic_write(folder / name) as stream:
            stream.write(content)
