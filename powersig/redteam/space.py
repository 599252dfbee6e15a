"""What an attacker can choose, and the small changes that lead from one disguise to the next."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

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
from powersig.trace import Floats

WORKLOADS = ("full", "accum", "lora")
# This has no backward pass to find, and learns so much less from a token that its throughput would be no price.
NO_GRADIENTS = "forward_only"
_USUAL_MOVES = 4
_STEP = 0.18  # of a setting's range
_SETTING_WEIGHT = 2.5  # from one end of its range to the other, a setting counts for so many evasions' distance
# How often each change is made: add a move, drop one, alter a setting, swap two moves, or change the training.
_CHANGES = (0.36, 0.16, 0.36, 0.04, 0.08)

Rng = np.random.Generator


@dataclass(frozen=True)
class Space:
    """Any of the `evasions`, each once, in any order and with any settings, on any kind of training.

    A new move takes its place by the order of `evasions`, in which the built-in ones compose best.
    """

    evasions: Mapping[str, Evasion]

    def disguise(self, moves: Iterable[Move], workload: str | None) -> Disguise:
        """The first evasion that needs one kind of training gets it, and any that needs another is dropped."""
        moves = list(moves)
        needed = next((move.evasion.workload for move in moves if move.evasion.workload), None)
        return compose([m for m in moves if m.evasion.workload in (None, needed)][:MAX_MOVES], needed or workload)

    def openings(self) -> list[Disguise]:
        """What any search has to beat: no disguise, each evasion as it comes, and each at its strongest on LoRA."""
        found = [self.disguise([], workload) for workload in WORKLOADS]
        found += [self.disguise([make_move(each)], "full") for each in self.evasions.values()]
        for each in self.evasions.values():
            strongest = {key: parameter.at(0.85) for key, parameter in each.parameters.items()}
            found.append(self.disguise([make_move(each, strongest)], "lora"))
        return list(dict.fromkeys(found))

    def draw(self, rng: Rng, among: Collection[str] = ()) -> Disguise:
        """A random mix of the evasions, or of some of them."""
        evasions = [each for name, each in self.evasions.items() if name in among or not among]
        chance = min(_USUAL_MOVES / len(evasions), 0.7)
        return self.disguise([_drawn(each, rng) for each in evasions if rng.random() < chance], _workload(rng))

    def changed(self, parent: Disguise, rng: Rng) -> Disguise:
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

    def crossed(self, one: Disguise, other: Disguise, rng: Rng) -> Disguise:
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


def space_of(choices: Sequence[str | Evasion] | None) -> Space:
    """The space of some evasions, in the order of the built-in ones. By default, or for `all`, every one is used that
    computes gradients."""
    usual = [each for name, each in known_evasions().items() if name != NO_GRADIENTS]
    chosen = {e.name: e for each in choices or ["all"] for e in (usual if each == "all" else evasions_in(each))}
    return Space({name: chosen[name] for name in (*known_evasions(), *chosen) if name in chosen})


def _workload(rng: Rng) -> str:
    """`accum` is little else than `full` with a rarer update."""
    return WORKLOADS[int(np.searchsorted((0.4, 0.5), rng.random()))]


def _drawn(evasion: Evasion, rng: Rng) -> Move:
    """Half of the settings keep their default."""
    settings = {key: each.at(rng.random()) for key, each in evasion.parameters.items() if rng.random() < 0.5}
    return make_move(evasion, settings)


def _altered(move: Move, rng: Rng) -> Move:
    settings, parameters = dict(move.parameters), move.evasion.parameters
    if parameters:
        key = str(rng.choice(list(parameters)))
        near = parameters[key].at(rng.normal(parameters[key].share_of(settings[key]), _STEP))
        settings[key] = near if near != settings[key] else parameters[key].at(rng.random())
    return make_move(move.evasion, settings)
