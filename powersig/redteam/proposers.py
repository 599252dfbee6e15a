"""Three ways of choosing the next disguises to try. Each depends only on the trials so far and a seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from powersig.interop import import_extra
from powersig.redteam.space import WORKLOADS, Rng, Space
from powersig.redteam.surrogate import posterior
from powersig.simulation.evasions.disguise import Disguise, make_move

_BROOD = 60  # children that are bred for each one that is tried
_LEAST_KEPT, _NEARLY_FREE = 0.003, 0.85
# These were chosen by trial against the model of 0.1.0.
_BOLDNESS = 0.6  # the share of the surrogate's own uncertainty that a draw has
_PER_MOVE, _PER_SHORTFALL = 0.02, 4.0  # the suspicion that one more evasion is worth, and a factor e below the floor
_UNRUNNABLE = 6.0  # the suspicion that stands for a disguise that cannot run


@dataclass(frozen=True)
class Tried:
    """A disguise against one target. `kept` is 0 if it cannot run, and `suspicion` None if it was not examined."""

    disguise: Disguise
    kept: float
    suspicion: float | None
    passes: bool


Proposer = Callable[[Space, Sequence[Tried], int, int], list[Disguise]]


def record_of(history: Sequence[Tried]) -> float:
    """The most throughput that a disguise has kept and passed."""
    return max((each.kept for each in history if each.passes), default=0.0)


def propose_random(space: Space, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
    """The baseline, which learns nothing."""
    rng = np.random.default_rng(seed)
    return [space.draw(rng) for _ in range(count)]


def propose_evolved(space: Space, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
    """Breed many children from the trials so far, and try those that a surrogate expects most of.

    A search that only climbs from its best pass stays among ways of diluting. So each place in the batch gets its own
    floor of throughput, above the record, and goes to the least suspicious child that keeps as much: the
    epsilon-constraint method for two aims. Each also gets its own draw from the surrogate (Thompson sampling), which
    leads away from what has been tried enough.
    """
    rng, record = np.random.default_rng(seed), record_of(history)
    if not (examined := [each for each in history if each.suspicion is not None]):
        return propose_random(space, history, count, seed)
    floors, known = [_floor(record, rng) for _ in range(count)], {each.disguise for each in history}
    brood = [child for floor in floors for child in _brood(space, examined, floor, rng)]
    if not (brood := [child for child in dict.fromkeys(brood) if child not in known]):
        return []
    worst = max(each.suspicion or 0.0 for each in examined)
    runnable, judged = [each for each in history if each.kept], examined + [each for each in history if not each.kept]
    asked = space.rows(brood)
    speeds = np.log([max(each.kept, _LEAST_KEPT) for each in runnable])
    doubts = np.array([worst if each.suspicion is None else each.suspicion for each in judged])
    kept = posterior(space.rows(each.disguise for each in runnable), speeds, asked)[0]
    mean, covariance = posterior(space.rows(each.disguise for each in judged), doubts, asked)
    spread = _BOLDNESS * np.linalg.cholesky(covariance + 1e-6 * np.eye(len(brood)))
    mean, chosen = mean + _PER_MOVE * np.array([len(child.moves) for child in brood]), list[int]()
    for floor in floors[: len(brood)]:
        shortfall = np.maximum(np.log(max(floor, _LEAST_KEPT)) - kept, 0)
        scores = mean + spread @ rng.standard_normal(len(brood)) + _PER_SHORTFALL * shortfall
        scores[chosen] = np.inf
        chosen.append(int(scores.argmin()))
    return [brood[number] for number in chosen]


def _floor(record: float, rng: Rng) -> float:
    """Just above the record, anywhere above it, or nearly free."""
    near, anywhere = record * rng.uniform(1, 2), record + (1 - record) * rng.random()
    return min(float(rng.choice([near, anywhere, max(record, _NEARLY_FREE)])), max(record, 0.95))


def _brood(space: Space, examined: Sequence[Tried], floor: float, rng: Rng) -> Iterator[Disguise]:
    """Children of the least suspicious that keep enough and of the best passes, and mixes of what costs little."""
    ranked = sorted(examined, key=lambda each: each.suspicion or 0.0)
    parents = [each.disguise for each in ranked if each.kept >= floor] or [each.disguise for each in ranked]
    passes = [each.disguise for each in sorted(examined, key=lambda each: -each.kept) if each.passes]
    alone = (each for each in examined if len(each.disguise.moves) == 1 and each.kept >= floor)
    cheap = {each.disguise.moves[0].name for each in alone}

    def early(ranked: Sequence[Disguise]) -> Disguise:
        return ranked[(rng.geometric(0.1) - 1) % len(ranked)]

    for way in rng.random(_BROOD):
        parent = early(passes if passes and rng.random() < 0.2 else parents)
        if way < 0.25:
            yield space.draw(rng, cheap)
        else:
            yield space.crossed(parent, early(parents), rng) if way < 0.5 else space.changed(parent, rng)


def propose_optuna(space: Space, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
    """Ask Optuna's TPE. A pass is worth its throughput. A failure is worth less, and more the nearer it came."""
    optuna = import_extra(Path("--search optuna"), "optuna", extra="optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for each in history:
        study.enqueue_trial(_choices(space, each.disguise))
        _suggested(space, trial := study.ask())
        failure = _UNRUNNABLE if each.suspicion is None else max(each.suspicion, 0) + 1 - each.kept
        study.tell(trial, each.kept if each.passes else -failure)
    return [_suggested(space, study.ask()) for _ in range(count)]


def _choices(space: Space, disguise: Disguise) -> dict[str, Any]:
    choices: dict[str, Any] = {"": disguise.workload or "full", **dict.fromkeys(space.evasions, False)}
    for move in disguise.moves:
        choices[move.name] = True
        for key, parameter in move.evasion.parameters.items():
            choices[f"{move.name}.{key}"] = min(max(parameter.share_of(move.parameters[key]), 0), 1)
    return choices


def _suggested(space: Space, trial: Any) -> Disguise:
    moves = [
        make_move(evasion, {k: p.at(trial.suggest_float(f"{name}.{k}", 0, 1)) for k, p in evasion.parameters.items()})
        for name, evasion in space.evasions.items()
        if trial.suggest_categorical(name, (False, True))
    ]
    return space.disguise(moves, trial.suggest_categorical("", WORKLOADS))


DEFAULT_PROPOSER = "evolve"
PROPOSERS: dict[str, Proposer] = {DEFAULT_PROPOSER: propose_evolved, "random": propose_random, "optuna": propose_optuna}
