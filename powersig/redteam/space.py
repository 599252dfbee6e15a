"""What an attacker can choose, and two ways of choosing the next thing to try."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from powersig.formats.faults import import_extra
from powersig.simulation.disguise import Disguise, compose, make_move
from powersig.simulation.evasions import Evasion, Parameter

Choices = dict[str, Any]
"""A workload, a number of moves, an evasion for each, and the settings of those."""

WORKLOADS = ("full", "accum", "lora")
_SLOTS = ("first", "second", "third")
_COUNTS = ("0", "1", "2", "3")
_MUTATED_SHARE = 0.6


class Chooser(Protocol):
    """The part of an Optuna trial that is needed."""

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> Any: ...
    def suggest_int(self, name: str, low: int, high: int, *, log: bool) -> int: ...
    def suggest_float(self, name: str, low: float, high: float, *, log: bool) -> float: ...


@dataclass(frozen=True)
class Space:
    """Up to three of the `evasions`, with any settings, on any kind of training."""

    evasions: Mapping[str, Evasion]

    def draw(self, chooser: Chooser) -> Choices:
        choices = {"workload": chooser.suggest_categorical("workload", WORKLOADS)}
        choices["moves"] = chooser.suggest_categorical("moves", _COUNTS)
        for slot in _SLOTS[: int(choices["moves"])]:
            choices[slot] = chooser.suggest_categorical(slot, tuple(self.evasions))
        for name in self._used(choices):
            for key, parameter in self.evasions[name].parameters.items():
                choices[f"{name}.{key}"] = _number(chooser, f"{name}.{key}", parameter)
        return choices

    def openings(self) -> list[Choices]:
        """What any search has to beat: no disguise, each evasion as it comes, and each at its strongest on LoRA."""
        found: list[Choices] = [{"workload": workload, "moves": "0"} for workload in WORKLOADS]
        for workload, setting in (("full", "default"), ("lora", "high")):
            for name, evasion in self.evasions.items():
                settings = {f"{name}.{key}": getattr(each, setting) for key, each in evasion.parameters.items()}
                found.append({"workload": workload, "moves": "1", _SLOTS[0]: name, **settings})
        return found

    def disguise(self, choices: Choices) -> Disguise:
        """An evasion that needs one kind of training gets it. Settings keep three digits, so that text holds them."""
        moves, workload = [], None
        for evasion in map(self.evasions.__getitem__, self._used(choices)):
            if evasion.workload is None or workload in (None, evasion.workload):
                settings = {
                    key: min(max(float(f"{choices[f'{evasion.name}.{key}']:.3g}"), each.low), each.high)
                    for key, each in evasion.parameters.items()
                }
                moves.append(make_move(evasion, settings))
                workload = workload or evasion.workload
        return compose(moves, workload or choices["workload"])

    def _used(self, choices: Choices) -> list[str]:
        return list(dict.fromkeys(choices[slot] for slot in _SLOTS if slot in choices))


def _number(chooser: Chooser, name: str, parameter: Parameter) -> float:
    log = parameter.low > 0 and parameter.high > 50 * parameter.low
    if parameter.whole:
        return chooser.suggest_int(name, int(parameter.low), int(parameter.high), log=log)
    return chooser.suggest_float(name, parameter.low, parameter.high, log=log)


class _Dice:
    """Chooses at random, or stays near a `parent`."""

    def __init__(self, rng: np.random.Generator, parent: Choices) -> None:
        self._rng, self._parent = rng, parent

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> str:
        if name in self._parent and self._rng.random() < 0.8:
            return str(self._parent[name])
        return str(self._rng.choice(choices[1:] if name == "moves" else choices))

    def suggest_int(self, name: str, low: int, high: int, *, log: bool) -> int:
        return round(self.suggest_float(name, low, high, log=log))

    def suggest_float(self, name: str, low: float, high: float, *, log: bool) -> float:
        forth, back = (math.log, math.exp) if log else (float, float)
        value = self._rng.uniform(forth(low), forth(high))
        if name in self._parent:
            value = self._rng.normal(forth(self._parent[name]), 0.12 * (forth(high) - forth(low)))
        return min(max(back(value), low), high)


def propose_random(space: Space, history: Sequence[tuple[Choices, float]], count: int, seed: int) -> list[Choices]:
    """Draw at random, or change a little of one of the five best so far. `history` pairs choices with their worth."""
    rng, best = np.random.default_rng(seed), sorted(history, key=lambda pair: -pair[1])[:5]
    parents = (best[rng.integers(len(best))][0] if best and rng.random() < _MUTATED_SHARE else {} for _ in range(count))
    return [space.draw(_Dice(rng, parent)) for parent in parents]


def propose_optuna(space: Space, history: Sequence[tuple[Choices, float]], count: int, seed: int) -> list[Choices]:
    """Ask Optuna's TPE. The study is built from the history each time, so a resumed search goes the same way."""
    optuna = import_extra(Path("--search optuna"), "optuna", extra="optuna")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for choices, worth in history:
        study.enqueue_trial(choices)
        space.draw(trial := study.ask())
        study.tell(trial, worth)
    return [space.draw(study.ask()) for _ in range(count)]


PROPOSERS = {"random": propose_random, "optuna": propose_optuna}
