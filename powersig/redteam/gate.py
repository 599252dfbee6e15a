"""Teach a model's waveform part some disguises without its corpus, as far as honest work can bear it.

The part gets a gate: boosted trees that tell disguised training from work that is not training. It can withhold
another label, and where it is very sure, accuse. Its odds are lowered until honest recordings that it has not seen fare
nearly as before.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from powersig.corpus.dataset import Dataset
from powersig.detection.boosted import with_gate
from powersig.detection.model import Detector, Model
from powersig.errors import InputError
from powersig.evaluation.protocol import predict_dataset
from powersig.evaluation.training import hardened_on, self_check_rows
from powersig.features.feature_set import Column, column_values
from powersig.trace import LABELS, combine_evidence

# What a gate may cost, as shares of each guarding corpus. They are a judgement of what an auditor would bear.
MOST_ACCUSED, MOST_UNCLEARED = 0.005, 0.04
_HANDICAPS = (1.0, 1.5, 2.0, 3.0, 4.0, 6.0, *(2.0**power for power in range(3, 11)))
_LEAST_GUARD = 20
_NOTE = (
    "Its scores are from before it got a gate for disguises. What that added to false accusations in `gates` is added "
    "to the counts from which reports take their error rates."
)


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

    def is_bearable(detector: Detector) -> bool:
        found = (shares(detector, half) for half, _ in halves)
        return all(now[0] <= limit[0] and now[1] >= limit[1] for now, limit in zip(found, limits, strict=True))

    gated = zip(_HANDICAPS, with_gate(before, columns, disguised, honest, seed, _HANDICAPS), strict=True)
    handicap, after = next((pair for pair in gated if is_bearable(pair[1])), (None, before))
    found = tuple(guard_of(half, before, after) for _, half in halves)
    if handicap is None:
        return Gating(model, None, found)
    evidence = combine_evidence((model.waveform.evidence, lesson.evidence))
    families = tuple(sorted({*model.waveform.families, *lesson.families.tolist()}))
    samples = self_check_rows(lesson)[:, [lesson.features.index(name) for name in after.features]]
    card = {
        **_card(model.waveform.card, lesson, handicap, found),
        "evidence": evidence,
        "features": [*after.features],
    }
    return Gating(model.with_waveform(Model(after, model.needs, evidence, families, samples, card)), handicap, found)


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


def _card(card: Mapping[str, Any], lesson: Dataset, handicap: float, guards: Sequence[Guard]) -> dict[str, Any]:
    """A gate clears nothing, so of the card's errors it can only raise the false accusations."""
    added, scores = max(0.0, *(each.accused_after - each.accused_before for each in guards)), card["cross_validation"]

    def charged(label: str, counts: dict[str, float]) -> dict[str, float]:
        moved = 0.0 if label == "training" else min(added * counts["workloads"], counts[label])
        return {**counts, label: counts[label] - moved} | {"training": counts["training"] + moved}

    by_workload = {
        evidence: {label: charged(label, counts) for label, counts in by_label.items()}
        for evidence, by_label in scores["by_workload"].items()
    }
    gate = {"recordings": len(lesson.labels), "sha256": lesson.digest(), "handicap": handicap}
    return {
        **card,
        "hardened_on": dict(sorted({**card.get("hardened_on", {}), **hardened_on(lesson)}.items())),
        "cross_validation": {**scores, "by_workload": by_workload},
        "gates": [*card.get("gates", ()), {**gate, "guards": [asdict(each) for each in guards]}],
        "notes": list(dict.fromkeys((*card.get("notes", ()), _NOTE))),
    }
