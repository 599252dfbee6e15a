"""Try each strategy on detectors that have seen neither it nor the family that wears it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from powersig.corpus.dataset import Dataset, Indices
from powersig.detection.model import Detector
from powersig.detection.recipes import Recipe, fit_detector
from powersig.evaluation.protocol import predict_dataset
from powersig.features.feature_set import Column
from powersig.features.rescue_rules import RescueRule
from powersig.parallel import Progress, run_all
from powersig.simulation.evasions.builtin import KINDS, parts_of
from powersig.trace import LABELS

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Calls:
    """By shuffle and recording: whether it was called training without and with the rescue rule, and if `classify`
    would have abstained."""

    plain: Mask
    rescued: Mask
    abstained: Mask


@dataclass(frozen=True)
class HeldOut:
    """What detectors made of held-out families: with no evasion to learn from, with all, and with all but each."""

    unhardened: Calls
    hardened: Calls
    without: dict[str, Calls]


@dataclass(frozen=True)
class Group:
    """The recordings that are scored together, and those that a detector must not see if they are held out."""

    members: Mask
    hidden: Mask


def groups_of(dataset: Dataset, *, by_kind: bool = False) -> dict[str, Group]:
    """Holding out a strategy holds out every variant and composition that shares an evasion with it.

    A kind holds every strategy with an evasion of that kind. An evasion of no known kind is a kind of its own.
    """
    names, which = np.unique(dataset.strategies, return_inverse=True)
    parts = [parts_of(name) for name in names]

    def using(evasions: Collection[str]) -> Mask:
        return np.array([not each.isdisjoint(evasions) for each in parts])[which]

    if by_kind:
        others = sorted(set().union(*parts).difference(*KINDS.values()))
        kinds = {name: using(each) for name, each in (KINDS | {name: (name,) for name in others}).items()}
        return {name: Group(chosen, chosen) for name, chosen in kinds.items() if chosen.any()}
    return {str(name): Group(which == n, using(parts[n])) for n, name in enumerate(names) if name}


def hold_out(
    dataset: Dataset,
    columns: tuple[Column, ...],
    plan: Indices,
    recipe: Recipe,
    rule: RescueRule | None,
    groups: Mapping[str, Group],
    *,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> HeldOut:
    """Fit a detector for each fold and each set of evasions that it may learn from."""
    known = [dataset.genuine, np.ones(len(dataset.labels), bool), *(~each.hidden for each in groups.values())]
    # With one strategy, hardening on the others is no hardening, and need not be done twice.
    distinct, which = np.unique(known, axis=0, return_inverse=True)
    splits = [(n, folds == fold) for n, folds in enumerate(plan) for fold in np.unique(folds)]
    calls = [(dataset, allowed & ~held, held, columns, recipe, rule) for allowed in distinct for _, held in splits]
    results = iter(run_all(_run, calls, task="Holding out strategies", jobs=jobs, progress=progress))
    found = np.zeros((len(distinct), 3, *plan.shape), bool)
    for own in found:
        for shuffle, held in splits:
            own[:, shuffle, held] = next(results)
    unhardened, hardened, *without = (Calls(*found[number]) for number in which.ravel())
    return HeldOut(unhardened, hardened, dict(zip(groups, without, strict=True)))


def _run(
    dataset: Dataset, used: Mask, held: Mask, columns: tuple[Column, ...], recipe: Recipe, rule: RescueRule | None
) -> Mask:
    def called(detector: Detector) -> tuple[Mask, Mask]:
        probabilities, conclusive = predict_dataset(detector, tested)
        return probabilities.argmax(axis=1) == LABELS.index("training"), ~conclusive

    detector, tested = fit_detector(dataset.select(used), columns, recipe, rule), dataset.select(held)
    return np.array([called(detector.without_rescue())[0], *called(detector)])
