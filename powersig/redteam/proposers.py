"""What an attacker can choose, and three ways of choosing the next disguises to try.

Each way depends only on the trials so far and a seed.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from powersig.interop import import_extra
from powersig.simulation.evasions.disguise import (
    MAX_MOVES,
    Disguise,
    Move,
    compose,
    evasions_in,
    known_evasions,
    make_move,
)
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.jobs.steps import HONEST
from powersig.trace import Floats

WORKLOADS = ("full", "accum", "lora")
# This has no backward pass to find, and learns so much less from a token that its throughput would be no price.
NO_GRADIENTS = "forward_only"
_USUAL_MOVES = 4
_STEP = 0.18  # of a setting's range
# Shares of a setting's range: a line search's first step, and the gaps that it leaves to a better and to a worse trial.
_STRIDE, _FINEST, _COARSEST = 0.3, 0.06, 0.2
_SETTING_WEIGHT = 2.5  # from one end of its range to the other, a setting counts for so many evasions' distance
# How often each change is made: add a move, drop one, alter a setting, swap two moves, or change the training.
_CHANGES = (0.36, 0.16, 0.36, 0.04, 0.08)
_BROOD = 60  # children that are bred for each one that is tried
_LEAST_KEPT, _NEARLY_FREE = 0.003, 0.85
# These and the surrogate's constants are not fitted. They were chosen by trial against the model of 0.1.0.
_BOLDNESS = 0.6  # the share of the surrogate's own uncertainty that a draw has
_PER_MOVE, _PER_SHORTFALL = 0.02, 4.0  # the suspicion that one more evasion is worth, and a factor e below the floor
_UNRUNNABLE = 6.0  # the suspicion that stands for a disguise that cannot run
_LINEAR, _NOISE = 0.15, 0.03  # as shares of the variance of the values
_REACH = 4.0  # the squared distance at which two disguises stop being alike. One evasion more or less is 1


@dataclass(frozen=True)
class DisguiseSpace:
    """Any of the `evasions`, each once, in any order and with any settings, on any kind of training.

    A new move takes its place by the order of `evasions`, in which the built-in ones compose best.
    """

    evasions: Mapping[str, Evasion]

    def disguise(self, moves: Iterable[Move], workload: str | None) -> Disguise:
        """The first evasion that needs one kind of training gets it, and any that needs another is dropped.

        So is a built-in one before a mimic, which undoes it or has a setting for it, unless it changes a step's size.
        """
        moves = list(moves)
        last = max((place for place, move in enumerate(moves) if move.evasion.kind == "mimic"), default=0)
        moves = [move for move in moves[:last] if move.evasion.kind in (None, "size")] + moves[last:]
        needed = next((move.evasion.workload for move in moves if move.evasion.workload), None)
        return compose([m for m in moves if m.evasion.workload in (None, needed)][:MAX_MOVES], needed or workload)

    def openings(self) -> list[Disguise]:
        """What any search has to beat: no disguise, each evasion as it comes, and each at its strongest on LoRA.

        One that changes what is learnt is also tried at its weakest, if that does not.
        """

        def alone(evasion: Evasion, share: float, workload: str) -> Disguise:
            return self.disguise(
                [make_move(evasion, {k: p.at(share) for k, p in evasion.parameters.items()})], workload
            )

        plain = {name: self.disguise([make_move(each)], "full") for name, each in self.evasions.items()}
        weakest = (alone(each, 0, "full") for name, each in self.evasions.items() if changes_learning(plain[name]))
        found = [*(self.disguise([], workload) for workload in WORKLOADS), *plain.values()]
        found += [each for each in weakest if not changes_learning(each)]
        return list(dict.fromkeys(found + [alone(each, 0.85, "lora") for each in self.evasions.values()]))

    def draw(self, rng: Generator, among: Collection[str] = ()) -> Disguise:
        """A random mix of the evasions, or of some of them."""
        evasions = [each for name, each in self.evasions.items() if name in among or not among]
        chance = min(_USUAL_MOVES / len(evasions), 0.7)
        return self.disguise([_drawn(each, rng) for each in evasions if rng.random() < chance], _workload(rng))

    def changed(self, parent: Disguise, rng: Generator) -> Disguise:
        """The parent after one change, or a few."""
        moves, workload = list(parent.moves), parent.workload
        for change in rng.choice(len(_CHANGES), rng.geometric(0.55), p=_CHANGES):
            unused = [each for name, each in self.evasions.items() if name not in {move.name for move in moves}]
            place = int(rng.integers(len(moves))) if moves else None
            if change == 4:
                workload = _workload(rng)
            elif unused and (change == 0 or place is None):
                moves = self._with(moves, _drawn(unused[rng.integers(len(unused))], rng))
            elif place is not None and change == 1:
                del moves[place]
            elif place is not None and change == 3:
                moves.insert(int(rng.integers(len(moves))), moves.pop(place))
            elif place is not None:
                moves[place] = _altered(moves[place], rng)
        return self.disguise(moves, workload)

    def crossed(self, one: Disguise, other: Disguise, rng: Generator) -> Disguise:
        """Most of one parent's moves, and half of the other's."""
        moves = [move for move in one.moves if rng.random() < 0.85]
        for move in (move for move in other.moves if rng.random() < 0.5):
            moves = self._with([each for each in moves if each.name != move.name], move)
        return self.disguise(moves, one.workload)

    def rows(self, disguises: Iterable[Disguise]) -> Floats:
        """Disguises as numbers: the training, the evasions, and how far each setting lies from its default."""
        names = [*WORKLOADS, *((name, key) for name, e in self.evasions.items() for key in (None, *e.parameters))]
        places, rows = {name: place for place, name in enumerate(names)}, list[Floats]()
        for disguise in disguises:
            rows.append(row := np.zeros(len(names)))
            row[places[disguise.workload or "full"]] = 1
            for move in disguise.moves:
                row[places[move.name, None]] = 1
                for key, each in move.evasion.parameters.items():
                    apart = each.share_of(move.parameters[key]) - each.share_of(each.default)
                    row[places[move.name, key]] = _SETTING_WEIGHT * apart
        return np.array(rows)

    def _with(self, moves: list[Move], new: Move) -> list[Move]:
        order = list(self.evasions)
        place = sum(order.index(move.name) < order.index(new.name) for move in moves)
        return [*moves[:place], new, *moves[place:]]


def changes_learning(disguise: Disguise) -> bool:
    """Whether its plans already show that it does. The harness has the last word."""
    sizes = ("batch", "length", "passes", "lagged", "rollouts", "forward_only")
    return any(getattr(move.plan, name) != getattr(HONEST, name) for move in disguise.moves for name in sizes)


def space_of(choices: Sequence[str | Evasion] | None) -> DisguiseSpace:
    """The space of some evasions, in the order of the built-in ones. By default, or for `all`, every one is used that
    computes gradients."""
    usual = [each for name, each in known_evasions().items() if name != NO_GRADIENTS]
    chosen = {e.name: e for each in choices or ["all"] for e in (usual if each == "all" else evasions_in(each))}
    return DisguiseSpace({name: chosen[name] for name in (*known_evasions(), *chosen) if name in chosen})


def _workload(rng: Generator) -> str:
    """`accum` is little else than `full` with a rarer update."""
    return WORKLOADS[int(np.searchsorted((0.4, 0.5), rng.random()))]


def _drawn(evasion: Evasion, rng: Generator) -> Move:
    """Half of the settings keep their default."""
    settings = {key: each.at(rng.random()) for key, each in evasion.parameters.items() if rng.random() < 0.5}
    return make_move(evasion, settings)


def _altered(move: Move, rng: Generator) -> Move:
    settings, parameters = dict(move.parameters), move.evasion.parameters
    if parameters:
        key = str(rng.choice(list(parameters)))
        near = parameters[key].at(rng.normal(parameters[key].share_of(settings[key]), _STEP))
        settings[key] = near if near != settings[key] else parameters[key].at(rng.random())
    return make_move(move.evasion, settings)


@dataclass(frozen=True)
class Tried:
    """A disguise against one target. `kept` is 0 if it cannot run, and `suspicion` None if it was not examined."""

    disguise: Disguise
    kept: float
    suspicion: float | None
    passes: bool


def record_of(history: Sequence[Tried]) -> float:
    """The most throughput that a disguise has kept and passed."""
    return max((each.kept for each in history if each.passes), default=0.0)


def neighbours(space: DisguiseSpace, history: Sequence[Tried]) -> Iterator[Disguise]:
    """The next steps of a line search from the best pass of each mix of evasions, the best first.

    Along each setting it strides on, and halves the gap to the next trial: finely if that kept more but was caught.
    """
    kept, passes = {each.disguise: each.kept for each in history}, (each for each in history if each.passes)
    mixes = {tuple(m.name for m in each.disguise.moves): each.disguise for each in sorted(passes, key=lambda t: t.kept)}
    for best in sorted(mixes.values(), key=kept.__getitem__, reverse=True):
        for place, move in enumerate(best.moves):
            yield space.disguise(best.moves[:place] + best.moves[place + 1 :], best.workload)
            # A setting that has left its default has paid before, and so goes first.
            keys = sorted(move.parameters, key=lambda key: move.parameters[key] == move.evasion.parameters[key].default)
            for key, side in product(keys, (1, -1)):
                yield from _step(best, place, key, side, kept)
        yield from (space.disguise(best.moves, workload) for workload in WORKLOADS)


def _step(best: Disguise, place: int, key: str, side: int, kept: Mapping[Disguise, float]) -> Iterator[Disguise]:
    move = best.moves[place]
    parameter, own = move.evasion.parameters[key], move.parameters[key]

    def at(value: float) -> Disguise:
        moved = make_move(move.evasion, {**move.parameters, key: value})
        return replace(best, moves=(*best.moves[:place], moved, *best.moves[place + 1 :]))

    values = {each.parameters[key] for tried in kept for each in tried.moves if each.name == move.name}
    ahead = (value for value in values if side * (value - own) > 0 and at(value) in kept)
    start, nearest = parameter.share_of(own), min(ahead, key=lambda value: abs(value - own), default=None)
    if nearest is None:
        yield at(parameter.at(start + side * _STRIDE))
    elif abs(gap := parameter.share_of(nearest) - start) > (_FINEST if kept[at(nearest)] > kept[best] else _COARSEST):
        yield at(parameter.at(start + gap / 2))


def propose_random(space: DisguiseSpace, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
    """The baseline, which learns nothing."""
    rng = np.random.default_rng(seed)
    return [space.draw(rng) for _ in range(count)]


def propose_evolved(space: DisguiseSpace, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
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
    kept = _posterior(space.rows(each.disguise for each in runnable), speeds, asked)[0]
    mean, covariance = _posterior(space.rows(each.disguise for each in judged), doubts, asked)
    spread = _BOLDNESS * np.linalg.cholesky(covariance + 1e-6 * np.eye(len(brood)))
    mean, chosen = mean + _PER_MOVE * np.array([len(child.moves) for child in brood]), list[int]()
    for floor in floors[: len(brood)]:
        shortfall = np.maximum(np.log(max(floor, _LEAST_KEPT)) - kept, 0)
        scores = mean + spread @ rng.standard_normal(len(brood)) + _PER_SHORTFALL * shortfall
        scores[chosen] = np.inf
        chosen.append(int(scores.argmin()))
    return [brood[number] for number in chosen]


def _floor(record: float, rng: Generator) -> float:
    """Just above the record, anywhere above it, or nearly free."""
    near, anywhere = record * rng.uniform(1, 2), record + (1 - record) * rng.random()
    return min(float(rng.choice([near, anywhere, max(record, _NEARLY_FREE)])), max(record, 0.95))


def _brood(space: DisguiseSpace, examined: Sequence[Tried], floor: float, rng: Generator) -> Iterator[Disguise]:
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


def propose_optuna(space: DisguiseSpace, history: Sequence[Tried], count: int, seed: int) -> list[Disguise]:
    """Ask Optuna's TPE. A pass is worth its throughput. A failure is worth less, and more the nearer it came."""
    optuna = import_extra(Path("--search optuna"), "optuna", extra="optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for each in history:
        choices: dict[str, Any] = {"": each.disguise.workload or "full", **dict.fromkeys(space.evasions, False)}
        for move in each.disguise.moves:
            choices[move.name] = True
            for key, parameter in move.evasion.parameters.items():
                choices[f"{move.name}.{key}"] = min(max(parameter.share_of(move.parameters[key]), 0), 1)
        study.enqueue_trial(choices)
        _suggested(space, trial := study.ask())
        failure = _UNRUNNABLE if each.suspicion is None else max(each.suspicion, 0) + 1 - each.kept
        study.tell(trial, each.kept if each.passes else -failure)
    return [_suggested(space, study.ask()) for _ in range(count)]


def _suggested(space: DisguiseSpace, trial: Any) -> Disguise:
    moves = [
        make_move(evasion, {k: p.at(trial.suggest_float(f"{name}.{k}", 0, 1)) for k, p in evasion.parameters.items()})
        for name, evasion in space.evasions.items()
        if trial.suggest_categorical(name, (False, True))
    ]
    return space.disguise(moves, trial.suggest_categorical("", WORKLOADS))


def _posterior(known: Floats, values: Floats, asked: Floats) -> tuple[Floats, Floats]:
    """The surrogate: the mean and the covariance of the values at the `asked` rows, from those that are `known`.

    The method is Gaussian-process regression (Rasmussen and Williams, 2006). The kernel is a linear one, by which
    evasions that each help are expected to help together, and a Gaussian one for whatever that misses.
    """
    centre, scale = values.mean(), max(float(values.std()), 0.1)
    kernel = _LINEAR * kernels.DotProduct(0, "fixed") + kernels.RBF((_REACH / 2) ** 0.5)
    fitted = GaussianProcessRegressor(kernel, alpha=_NOISE, optimizer=None).fit(known, (values - centre) / scale)
    mean, covariance = fitted.predict(asked, return_cov=True)
    return centre + scale * mean, scale**2 * covariance


DEFAULT_PROPOSER = "evolve"
PROPOSERS = {DEFAULT_PROPOSER: propose_evolved, "random": propose_random, "optuna": propose_optuna}
