"""Teach a model's waveform part some disguises without its corpus, as far as honest work can bear it.

The part gets a gate: boosted trees that tell disguised training from work that is not training. It can withhold
another label, and where it is very sure, accuse. Its odds are lowered until honest recordings that it has not seen fare
nearly as before. `harden` is given its corpora, and the rounds of `attack` simulate theirs.
"""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from powersig.audit.signing.bindings import hash_of
from powersig.corpus.dataset import Dataset, build_dataset, columns_with_rescue, load_corpus
from powersig.corpus.extraction import write_feature_table
from powersig.corpus.records import Recording
from powersig.corpus.simulated import Sampler, disguise_sampler, plan_jobs, sweep_takes, takes_of
from powersig.corpus.sources import Inputs
from powersig.detection.boosted import with_gate
from powersig.detection.model import Detector, Model
from powersig.detection.model_file import save_model
from powersig.detection.recipes import RECIPES
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol, predict_dataset
from powersig.evaluation.training import fit_model, hardened_on, self_check_rows
from powersig.features.feature_set import Column, column_values
from powersig.features.structure import STRUCTURE_COLUMNS
from powersig.parallel import Progress
from powersig.redteam.site import Site
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog
from powersig.simulation.evasions.disguise import Disguise
from powersig.trace import LABELS, Evidence, Trace, combine_evidence

# What a gate may cost, as shares of each guarding corpus. They are a judgement of what an auditor would bear.
MOST_ACCUSED, MOST_UNCLEARED = 0.005, 0.04
_HANDICAPS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0, *(2.0**power for power in range(3, 11)))
_LEAST_GUARD = 20
_NOTE = (
    "Its scores are from before it got a gate for disguises. What that added to false accusations in `gates` is added "
    "to the counts from which reports take their error rates."
)
_SHUFFLES = 2
_OTHER_FAMILIES = PAPER_FAMILIES[::3]
_SECONDS = 10.0
_NEAR = 300  # recordings of random models under disguises near those that passed, and of their controls
_SWEPT = 600  # of which a little over half are honest inference. A third each teaches, guards and is reported


@dataclass(frozen=True)
class Guard:
    """The shares of some honest `recordings` that are called training, and that get their own label, without and with
    a gate. They took no part in fitting it or in choosing its handicap."""

    corpus: str
    recordings: int
    accused_before: float
    accused_after: float
    cleared_before: float
    cleared_after: float


@dataclass(frozen=True)
class Gating:
    """The model with its gate, whose odds are divided by `handicap`. If that is None, no gate was bearable."""

    model: Model
    handicap: float | None
    guards: tuple[Guard, ...]


def add_gate(
    model: Model, lesson: Dataset, columns: tuple[Column, ...], guards: Sequence[Dataset], seed: int
) -> Gating:
    """Learn the `lesson`'s evasions against all in it that is not training. Of each guard's honest recordings, every
    second one chooses the handicap and the others are reported."""
    assert model.waveform is not None
    before, halves = model.waveform.detector, [guard_halves(each) for each in guards]
    rows = column_values(columns, lesson.features, lesson.values)
    disguised, honest = (rows[chosen[lesson.owners]] for chosen in (~lesson.genuine, lesson.labels != "training"))
    if not len(disguised) or not len(honest):
        cause = "holds no evasion to harden on" if len(honest) else "holds only training"
        raise InputError(lesson.name, cause, "Add a corpus from `powersig simulate disguises`")
    limits = [shares(before, half) + np.array([MOST_ACCUSED, -MOST_UNCLEARED]) for half, _ in halves]
    gated = with_gate(before, columns, disguised, honest, seed, _HANDICAPS)
    for handicap, after in zip(_HANDICAPS, gated, strict=True):
        now = (shares(after, half) for half, _ in halves)
        if all(own[0] <= limit[0] and own[1] >= limit[1] for own, limit in zip(now, limits, strict=True)):
            found = tuple(guard_of(half, before, after) for _, half in halves)
            return Gating(model.with_waveform(_gated_part(model, after, lesson, handicap, found)), handicap, found)
    return Gating(model, None, tuple(guard_of(half, before, before) for _, half in halves))


def shares(detector: Detector, honest: Dataset) -> tuple[float, float]:
    """How much of some honest work `classify` would call training, and how much it would label rightly."""
    probabilities, conclusive = predict_dataset(detector, honest)
    said = np.where(conclusive, np.array(LABELS)[probabilities.argmax(axis=1)], "")
    return float(np.mean(said == "training")), float(np.mean(said == honest.labels))


def guard_of(honest: Dataset, before: Detector, after: Detector) -> Guard:
    accused, cleared = zip(shares(before, honest), shares(after, honest), strict=True)
    return Guard(honest.name, len(honest.labels), accused[0], accused[1], cleared[0], cleared[1])


def guard_halves(guard: Dataset) -> tuple[Dataset, Dataset]:
    """The honest recordings that choose the handicap, and those that are reported."""
    honest = guard.labels != "training"
    if honest.sum() < _LEAST_GUARD:
        raise InputError(guard.name, f"has {honest.sum()} honest recordings", f"Guard with {_LEAST_GUARD} or more")
    is_odd = np.cumsum(honest) % 2 == 1
    return guard.select(honest & is_odd), guard.select(honest & ~is_odd)


def _gated_part(model: Model, after: Detector, lesson: Dataset, handicap: float, guards: Sequence[Guard]) -> Model:
    """A gate clears nothing, so of the card's errors it can only raise the false accusations."""
    part = model.part_for()
    card, evidence = dict(part.card), combine_evidence((part.evidence, lesson.evidence))
    added, scores = max(0.0, *(each.accused_after - each.accused_before for each in guards)), card["cross_validation"]

    def charged(label: str, counts: dict[str, float]) -> dict[str, float]:
        moved = 0.0 if label == "training" else min(added * counts["workloads"], counts[label])
        return {**counts, label: counts[label] - moved} | {"training": counts["training"] + moved}

    by_workload = {
        evidence: {label: charged(label, counts) for label, counts in by_label.items()}
        for evidence, by_label in scores["by_workload"].items()
    }
    gate = {"recordings": len(lesson.labels), "sha256": lesson.digest(), "handicap": handicap}
    card["hardened_on"] = dict(sorted({**card.get("hardened_on", {}), **hardened_on(lesson)}.items()))
    card["cross_validation"] = {**scores, "by_workload": by_workload}
    card["gates"] = [*card.get("gates", ()), {**gate, "guards": [asdict(each) for each in guards]}]
    card["notes"] = list(dict.fromkeys((*card.get("notes", ()), _NOTE)))
    card |= {"evidence": evidence, "features": [*after.features]}
    families = tuple(sorted({*part.families, *lesson.families.tolist()}))
    samples = self_check_rows(lesson)[:, [lesson.features.index(name) for name in after.features]]
    return Model(after, model.needs, evidence, families, samples, card)


@dataclass(frozen=True)
class Hardening:
    """A model that also learnt from these `evasions`, and what that cost.

    The cost is the share of the corpus's honest inference that is called training on held-out families, before any
    round and now. `evidence` says what those rows are. Without a corpus, they are those of the `guard`, which
    is the simulated sweep.
    """

    model: str
    sha256: str
    evasions: tuple[str, ...]
    false_alarms_before: float
    false_alarms_after: float
    evidence: Evidence
    guard: Guard | None = None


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
            lesson = self._dataset([*worn, *near, *self._sweep[::3]])
            sweep = self._dataset([each for number, each in enumerate(self._sweep) if number % 3])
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
