"""Harden a model on the disguises that `attack` found, and measure what that costs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from powersig.corpus.dataset import build_dataset
from powersig.corpus.embedded import SHIPPED_CORPUS
from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.records import Recording
from powersig.corpus.simulated import Bench, plan_jobs, takes_of
from powersig.corpus.sources import Inputs
from powersig.detection.boosted import with_gate
from powersig.detection.model import Model
from powersig.detection.model_file import save_model
from powersig.detection.recipes import RECIPES
from powersig.errors import InputError
from powersig.features.columns import column_values
from powersig.parallel import Progress, run_all
from powersig.redteam.result import Hardening
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog
from powersig.simulation.disguise import Disguise
from powersig.simulation.jobs import Job
from powersig.trace import Trace
from powersig.workflows.attack_bench import HONEST_WORKLOADS, Site
from powersig.workflows.criteria import hash_of
from powersig.workflows.train import train

_SHUFFLES = 2
_OTHER_FAMILIES = PAPER_FAMILIES[::3]
_SECONDS = 10.0


class Hardener:
    """Trains the model's own recipe again, on its corpus and on simulated recordings of the disguises."""

    def __init__(
        self,
        model: Model,
        is_shipped: bool,
        corpora: Inputs | None,
        site: Site,
        catalog: Catalog,
        seed: int,
        jobs: int | None,
        progress: Progress | None,
    ) -> None:
        if corpora is None and not is_shipped:
            raise InputError("--rounds", "needs the corpus that the model was trained on", "Name it with --corpus")
        given = SHIPPED_CORPUS if corpora is None else corpora
        self._corpora = [given] if isinstance(given, str | os.PathLike | Trace) else list(given)
        self._model, self._site, self._catalog = model, site, catalog
        self._seed, self._jobs, self._progress = seed, jobs, progress

    def harden(self, disguises: Sequence[Disguise], folder: Path) -> tuple[Model, Hardening]:
        """Several families wear each disguise, so that the model learns more than one family's look."""
        site, feature_set = self._site, self._model.feature_set()
        families = list(dict.fromkeys((site.job.family, *_OTHER_FAMILIES)))
        recordings = self._record(plan_jobs(self._catalog, (), families, site.gpu, disguises)[0])
        write_feature_table(folder / "evasions.csv", recordings, feature_set)
        hardened = self._with_waveform_part(self._train([folder / "evasions.csv"]), recordings, families)
        save_model(hardened, folder / "model.json")
        names = tuple(f"{each.workload} {each}".strip() for each in disguises)
        cost = (self._baseline, _false_alarms(hardened), hardened.card["cross_validation"]["scored_on"])
        return hardened, Hardening(os.fspath(folder / "model.json"), hash_of(hardened), names, *cost)

    @cached_property
    def _baseline(self) -> float:
        """On the same folds as the hardened models, which the model's own card need not be."""
        return _false_alarms(self._train([]))

    def _with_waveform_part(self, hardened: Model, disguised: Sequence[Recording], families: Sequence[str]) -> Model:
        """That part's corpus is too large to ship, so it gets a gate: the disguises against honest inference."""
        if (part := self._model.waveform) is None:
            return hardened
        honest = self._record(plan_jobs(self._catalog, HONEST_WORKLOADS, families, self._site.gpu)[0])
        columns = part.detector.columns
        datasets = (build_dataset("the attack", each, columns, evasions=True)[0] for each in (disguised, honest))
        found, against = (column_values(columns, each.features, each.values) for each in datasets)
        notes = {"notes": ["Its scores are from before `attack` gave it a gate for the disguises that passed."]}
        return replace(
            hardened,
            waveform=replace(part, detector=with_gate(part.detector, found, against, self._seed)),
            card={**hardened.card, "waveform": {**self._model.card["waveform"], **notes}},
        )

    def _record(self, jobs: Sequence[Job]) -> list[Recording]:
        calls = [(take, self._model.feature_set()) for take in takes_of(jobs, 1, self._seed)]
        record = Bench(self._site.gpu, _SECONDS).recording
        return run_all(record, calls, task="Simulating for hardening", jobs=self._jobs, progress=self._progress)

    def _train(self, more: list[Path]) -> Model:
        card, recipe = self._model.card, self._model.card.get("recipe")
        return train(
            [*self._corpora, *more],
            # A card may be a stranger's, and must not name code.
            recipe=recipe if isinstance(recipe, str) and recipe in RECIPES else None,
            feature_set=self._model.feature_set(),
            harden=bool(more or card.get("hardened_on")),
            rescue=self._model.detector.rescue is not None,
            device=card.get("device"),
            probe=card.get("probe"),
            shuffles=_SHUFFLES,
            jobs=self._jobs,
            progress=self._progress,
        ).model


def _false_alarms(model: Model) -> float:
    said = model.card["cross_validation"]["confusion"]["inference"]
    return float(said["training"] / max(sum(said.values()), 1))
