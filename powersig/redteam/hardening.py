"""Harden a model on the disguises that `attack` found, with the honest sweep as a guard."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from powersig.audit.signing.bindings import hash_of
from powersig.corpus.dataset import Dataset, build_dataset, columns_with_rescue, load_corpus
from powersig.corpus.records import Recording
from powersig.corpus.simulated import Sampler, disguise_sampler, plan_jobs, sweep_takes, takes_of
from powersig.corpus.sources import Inputs
from powersig.corpus.tables import write_feature_table
from powersig.detection.model import Model
from powersig.detection.model_file import save_model
from powersig.detection.recipes import RECIPES
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.training import fit_model
from powersig.features.structure import STRUCTURE_COLUMNS
from powersig.parallel import Progress
from powersig.redteam.gate import add_gate, guard_of
from powersig.redteam.result import Hardening
from powersig.redteam.site import Site
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog
from powersig.simulation.evasions.disguise import Disguise
from powersig.trace import Trace

_SHUFFLES = 2
_OTHER_FAMILIES = PAPER_FAMILIES[::3]
_SECONDS = 10.0
_NEAR = 300  # recordings of random models under disguises near those that passed, and of their controls
_SWEPT = 600  # of which a little over half are honest inference. A third each teaches, guards and is reported


@dataclass(frozen=True)
class Hardener:
    """A waveform part gets a gate, as its corpus is too large to ship. With `corpora`, the other is fitted again."""

    model: Model
    corpora: Inputs | None
    site: Site
    catalog: Catalog
    seed: int
    jobs: int | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.corpora is None and self.model.waveform is None:
            raise InputError("--rounds", "needs the corpus that the model was trained on", "Name it with --corpus")

    def harden(self, disguises: Sequence[Disguise], folder: Path) -> tuple[Model, Hardening]:
        """Several families wear each disguise, so that the model learns more than one family's look."""
        families = list(dict.fromkeys((self.site.job.family, *_OTHER_FAMILIES)))
        planned, _ = plan_jobs(self.catalog, (), families, self.site.gpu, disguises)
        worn = self._record(Sampler.of(takes_of(planned, self.site.gpu, 1, abs(self.seed), seconds=_SECONDS)))
        write_feature_table(folder / "evasions.csv", worn, self.model.feature_set())
        hardened = self.model if self.corpora is None else self._refit(folder / "evasions.csv")
        if self.model.waveform:
            near = self._record(disguise_sampler(_NEAR, abs(self.seed), disguises))
            lesson, sweep = (self._dataset(each) for each in ([*worn, *near, *self._sweep[::3]], self._guarding))
            gating = add_gate(self.model, lesson, STRUCTURE_COLUMNS, [sweep], abs(self.seed))
            hardened, (guard,) = hardened.with_waveform(gating.model.part_for()), gating.guards
        else:
            guard = guard_of(self._dataset(self._sweep), self.model.detector, hardened.detector)
        save_model(hardened, folder / "model.json")
        names = tuple(f"{each.workload} {each}".strip() for each in disguises)
        found = (os.fspath(folder / "model.json"), hash_of(hardened), names)
        if self.corpora is None:
            return hardened, Hardening(*found, guard.accused_before, guard.accused_after, "simulated", guard)
        scored_on = hardened.card["cross_validation"]["scored_on"]
        return hardened, Hardening(*found, self._baseline, _false_alarms(hardened), scored_on, guard)

    @cached_property
    def _sweep(self) -> list[Recording]:
        count = _SWEPT if self.model.waveform else _SWEPT // 3
        takes = [take for take in sweep_takes(count, abs(self.seed) + 1) if take.tags.label == "inference"]
        return self._record(Sampler.of(takes))

    @property
    def _guarding(self) -> list[Recording]:
        return [each for number, each in enumerate(self._sweep) if number % 3]

    def _dataset(self, recordings: Sequence[Recording]) -> Dataset:
        columns = STRUCTURE_COLUMNS if self.model.waveform else columns_with_rescue(self.model.feature_set())
        return build_dataset("the simulated sweep", recordings, columns, evasions=True)[0]

    def _record(self, sampler: Sampler) -> list[Recording]:
        return sampler.recordings(self.model.feature_set(), self.jobs, self.progress, "Simulating to harden")

    @cached_property
    def _baseline(self) -> float:
        """On the same folds as the hardened models, which the model's own card need not be."""
        return _false_alarms(self._refit())

    def _refit(self, *more: Path) -> Model:
        card, recipe, given = self.model.card, self.model.card.get("recipe"), self.corpora or ()
        corpora = [given] if isinstance(given, str | os.PathLike | Trace) else list(given)
        rescue = self.model.detector.rescue is not None
        corpus = load_corpus(
            [*corpora, *more],
            self.model.feature_set(),
            evasions=bool(more or card.get("hardened_on")),
            rescue=rescue,
            jobs=self.jobs,
            progress=self.progress,
        )
        return fit_model(
            corpus,
            recipe if isinstance(recipe, str) and recipe in RECIPES else None,  # a stranger's card must not name code
            Protocol(None, _SHUFFLES, 0, self.jobs, self.progress),
            hardware={name: card.get(name) for name in ("device", "probe")},
            rescue=rescue,
        ).model


def _false_alarms(model: Model) -> float:
    said = model.card["cross_validation"]["confusion"]["inference"]
    return float(said["training"] / max(sum(said.values()), 1))
