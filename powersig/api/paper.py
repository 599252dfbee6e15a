"""Fetch the paper's dataset, and repeat its studies."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powersig.api import Names, PathName, check_output, check_range, documented
from powersig.errors import InputError
from powersig.parallel import Progress, check_jobs
from powersig.trace import PROBE_MIN_RATE_HZ, Evidence, ReadOptions

if TYPE_CHECKING:
    from powersig.corpus.fetch import Fetch
    from powersig.detection.model import Model
    from powersig.evaluation.outcomes import ModelOutcomes
    from powersig.evaluation.reproduction import Parity, RecipeResult
    from powersig.redteam.scoring import Strategy

# Each one's repository on the Hugging Face Hub, and its revision.
DATASETS = {"h200": ("simgar/h200-power-workload-traces-10MHz_5s", "bcd3f8dd7873e481d0467cccfb09fb8e6ce89568")}


@documented()
def fetch(
    dataset: str,
    *,
    out: PathName,
    families: Names = None,
    kinds: Names = None,
    captures: int | None = None,
    rate_hz: float = 200_000.0,
    keep_originals: bool = False,
    dry_run: bool = False,
    endpoint: str | None = None,
    on_plan: Callable[[Fetch], None] | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Fetch:
    """Download the paper's dataset trace by trace, and keep a small corpus of it. Run it again to resume or to add.

    Each original is checked by its hash, turned into features and a copy, and deleted.

    Parameters
    ----------
    dataset : str
        h200, the paper's public dataset.
    out : folder
        Where the corpus goes.
    families : list of str
        Only these model families and non-AI kernels.
    kinds : list of str
        Only these labels, full, lora, accum, evasion, or strategies.
    captures : int
        Of each workload. Default: all ten.
    rate_hz : float
        The rate of the copies that are kept.
    keep_originals : bool
        157 GB for all of them.
    dry_run : bool
        Only say what it would take.
    endpoint : URL
        A mirror of the Hugging Face Hub.
    on_plan : callable
        Hears the sizes before any download.

    Examples
    --------
    >>> powersig.fetch("h200", out="h200", captures=3, dry_run=True).download_bytes  # doctest: +SKIP
    """
    from powersig.corpus.fetch import Download, Hub, select_traces
    from powersig.corpus.rates import H200_RATE_HZ, FetchedFolder

    if dataset not in DATASETS:
        raise InputError(dataset, "is not a known dataset", f"Choose {', '.join(DATASETS)}")
    check_range("--rate", rate_hz, PROBE_MIN_RATE_HZ, H200_RATE_HZ)
    check_range("--captures", captures, 1)
    check_jobs(jobs)
    hub = Hub(*DATASETS[dataset], endpoint=endpoint)
    download = Download(hub, FetchedFolder(Path(out).absolute()), rate_hz, keep_originals)
    download.check_folder()
    wanted, warnings = select_traces(hub.files(), families, kinds, captures)
    plan = replace(download.plan(wanted, jobs), folder=os.fspath(out), warnings=warnings)
    if on_plan:
        on_plan(plan)
    return plan if dry_run else download.carry_out(plan, wanted, jobs, progress)


@dataclass(frozen=True)
class Reproduction:
    """Each study is keyed by `paper` and `powersig`. A part is empty where `unanswered` says why.

    `shipped` counts what the shipped model calls each recording. `model` is powersig's recipe, fitted on the whole
    corpus and hardened on its evasions, and `model_card` holds its error rates.
    """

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
    shipped: ModelOutcomes | None = None
    model_card: Mapping[str, Any] | None = None
    model: Model | None = field(default=None, repr=False, compare=False)


@documented()
def reproduce(
    corpus: PathName | None = None,
    *,
    out: PathName | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Reproduction:
    """Repeat the paper's classification, decimation study and evasion table, with its recipe and with powersig's.

    On a probe's recordings it also scores the shipped model, and fits a new one.

    Parameters
    ----------
    corpus : path
        As `fetch` leaves it, or any other. Default: the embedded H200 measurements.
    out : folder
        For the page, its JSON and model.json.

    Examples
    --------
    >>> powersig.reproduce("h200", out="reproduction").classification["paper"].macro_f1  # doctest: +SKIP
    """
    from powersig.corpus.rates import corpus_for_model, open_study
    from powersig.detection.model_file import open_model, save_model
    from powersig.evaluation.outcomes import count_outcomes
    from powersig.evaluation.protocol import Protocol
    from powersig.evaluation.reproduction import (
        PUBLISHED,
        compared_recipes,
        parity_with_embedded,
        score_study,
        unanswered,
    )
    from powersig.evaluation.training import fit_model
    from powersig.redteam.scoring import DEFAULT_SHUFFLES, score_evasions

    if out is not None and Path(out).is_file():
        raise InputError(out, "is a file", "Name a folder for the report")
    model_path = None if out is None else Path(out, "model.json")
    check_output(model_path, kind="model")
    study = open_study(corpus, options or ReadOptions(), jobs, progress)
    shuffles = DEFAULT_SHUFFLES if shuffles is None else shuffles
    recipes, protocol = compared_recipes(seed), Protocol(folds, shuffles, seed, jobs, progress)
    fastest = dict(zip(recipes, next(iter(study.by_rate.values())), strict=True))
    results, shuffled, notes = score_study(study, protocol)
    dataset, evasions = fastest["powersig"].dataset, {}
    for name, own in () if dataset.genuine.all() else fastest.items():
        scored = score_evasions(own, recipes[name], protocol, baseline=False)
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
    if study.sources:
        shipped = count_outcomes(*open_model(None, None), study.sources, jobs=jobs, progress=progress)
        model = fit_model(corpus_for_model(study), None, protocol, hardware=study.hardware).model
        errors = tuple({str(each): each for each in (*result.errors, *shipped.errors)}.values())
        result = replace(result, shipped=shipped, model=model, model_card=model.card, errors=errors)
        if model_path is not None:
            save_model(model, model_path)
    if out is not None:
        from powersig.report.studies import save_reproduction

        save_reproduction(result, Path(out))
    return result
