"""`reproduce`: the paper's three results with its recipe and with powersig's, beside the published figures."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from powersig.corpus.rates import open_study
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.reproduction import (
    COMPARED_RECIPES,
    PUBLISHED,
    Parity,
    RecipeResult,
    parity_with_embedded,
    score_study,
    unanswered,
)
from powersig.parallel import Progress
from powersig.redteam.scoring import DEFAULT_SHUFFLES, Strategy, score_evasions
from powersig.trace import Evidence, ReadOptions


@dataclass(frozen=True)
class Reproduction:
    """Each part is keyed by `paper` and `powersig`, and is empty where `unanswered` says why."""

    corpus: str
    evidence: Evidence
    recordings: int
    families: int
    shuffles: int
    classification: Mapping[str, RecipeResult]
    decimation: Mapping[str, tuple[RecipeResult, ...]]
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
    fastest = dict(zip(COMPARED_RECIPES, next(iter(study.by_rate.values())), strict=True))
    results, shuffled, notes = score_study(study, Protocol(folds, shuffles, seed, jobs, progress))
    dataset, evasions = fastest["powersig"].dataset, {}
    for name, own in () if dataset.genuine.all() else fastest.items():
        scored = score_evasions(
            own,
            COMPARED_RECIPES[name],
            folds=folds,
            shuffles=shuffles,
            seed=seed,
            baseline=False,
            jobs=jobs,
            progress=progress,
        )
        evasions[name], notes = scored.strategies, [*notes, *scored.notes]
    parity = parity_with_embedded(study)
    result = Reproduction(
        corpus=", ".join(fastest["paper"].names),
        evidence=dataset.evidence,
        recordings=len(dataset.labels),
        families=len(set(dataset.families)),
        shuffles=shuffled,
        classification={name: each[0] for name, each in results.items()},
        decimation={name: each for name, each in results.items() if len(each) > 1},
        evasions=evasions,
        parity=parity,
        published=dict(PUBLISHED),
        unanswered=tuple(unanswered(study, parity)),
        notes=tuple(dict.fromkeys(notes)),
        warnings=tuple(dict.fromkeys(warning for each in fastest.values() for warning in each.warnings)),
        errors=fastest["paper"].errors,
    )
    if out is not None:
        from powersig.report.studies import save_reproduction

        save_reproduction(result, Path(out))
    return result
