"""A disguise is some evasions with their settings, applied in turn. It is written as text or kept in a recipe file."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from powersig.errors import InputError
from powersig.interop import is_reference, load_names, load_reference
from powersig.simulation.catalog import Gpu
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.jobs.steps import TRAINING_WORKLOADS, StepPlan

FORMAT = "powersig-recipe"
FORMAT_VERSION = 1
ENTRY_POINTS = "powersig.evasions"
_MAX_BYTES = 1 << 20
MAX_MOVES = 12


@dataclass(frozen=True)
class Move:
    """An evasion with a value for each of its parameters."""

    name: str
    parameters: Mapping[str, float]
    evasion: Evasion = field(repr=False)

    def __hash__(self) -> int:
        return hash((self.name, *self.parameters.items()))

    @property
    def plan(self) -> StepPlan:
        asked: dict[str, Any] = {key: self.parameters.get(value, value) for key, value in self.evasion.plan.items()}
        return StepPlan(**asked)

    @property
    def is_built_in(self) -> bool:
        known = EVASIONS.get(self.name)
        return known is not None and known.transform is self.evasion.transform and known == self.evasion

    @property
    def runs_in_torch(self) -> bool:
        """A worker is told only names, so a user's own evasion does not. A mimic would need kernels of its own."""
        return self.is_built_in and self.evasion.kind != "mimic" and bool(self.evasion.plan or self.evasion.in_torch)

    def __str__(self) -> str:
        changed = {k: v for k, v in self.parameters.items() if v != self.evasion.parameters[k].default}
        return self.name + (":" + ",".join(f"{key}={value:g}" for key, value in changed.items()) if changed else "")


@dataclass(frozen=True)
class Disguise:
    """`workload` is the training that it needs or was found for, or None if it suits any."""

    moves: tuple[Move, ...]
    workload: str | None = None

    def __str__(self) -> str:
        return "+".join(map(str, self.moves))

    @property
    def is_mimic(self) -> bool:
        """If so, it trains all the time, and any stretch of a turn draws the same current."""
        return any(move.evasion.kind == "mimic" for move in self.moves[-1:])

    def capped(self, gpu: Gpu) -> Gpu:
        """The GPU under the disguise's power cap. A cap can only be lowered."""
        caps = [move.parameters[move.evasion.cap_parameter] for move in self.moves if move.evasion.cap_parameter]
        if caps and min(caps) <= gpu.idle_load * gpu.peak_w:
            raise InputError("--evasion", f"a cap of {min(caps):g} W is below the GPU's idle power", "Raise it")
        return replace(gpu, power_cap_w=min([gpu.power_cap_w, *caps]))


@cache
def known_evasions() -> Mapping[str, Evasion]:
    """The built-in evasions, and those that installed packages list under the entry point `powersig.evasions`."""
    found = dict(EVASIONS)
    for point in entry_points(group=ENTRY_POINTS):
        evasion = _load(point.value)
        if found.setdefault(evasion.name, evasion) is not evasion:
            raise InputError(point.value, f"is a second evasion called {evasion.name}", "Give it another name")
    return found


def _load(reference: str) -> Evasion:
    if not isinstance(found := load_reference(reference), Evasion):
        raise InputError(reference, f"is a {type(found).__name__}", "Name a powersig.Evasion")
    return found


def _evasion_called(choice: str) -> Evasion:
    """Find an evasion by its name, or by a user's `module:attribute` or `file.py:attribute`, which runs that code."""
    if is_reference(choice):
        return _load(choice)
    if choice not in (known := EVASIONS if choice in EVASIONS else known_evasions()):  # entry points are slow to list
        mend = f"Choose from {', '.join(known)}, or name a recipe file, or your own as file.py:attribute"
        raise InputError("--evasion", f"there is no evasion called {choice!r}", mend)
    return known[choice]


def evasions_in(choice: str | Evasion) -> list[Evasion]:
    """One evasion, as for `_evasion_called`, or all that a `file.py` defines."""
    if isinstance(choice, Evasion) or not choice.endswith(".py"):
        return [choice if isinstance(choice, Evasion) else _evasion_called(choice)]
    if not (found := [each for each in load_names(choice).values() if isinstance(each, Evasion)]):
        raise InputError(choice, "defines no evasion", "Give a powersig.Evasion a name in it")
    return found


def make_move(evasion: Evasion, given: Mapping[str, Any] | None = None, where: str = "--evasion") -> Move:
    """Check the settings that are given, and fill in the others."""
    values = {key: parameter.default for key, parameter in evasion.parameters.items()}
    for key, value in (given or {}).items():
        if key not in values:
            mend = f"Choose from {', '.join(values)}" if values else "Leave it out"
            raise InputError(where, f"{evasion.name} has no parameter {key!r}", mend)
        parameter = evasion.parameters[key]
        try:
            number = float(value)
        except (OverflowError, TypeError, ValueError):
            number = float("nan")
        if not parameter.low <= number <= parameter.high or (parameter.whole and number % 1):
            mend = f"Give a {'whole ' * parameter.whole}number from {parameter.low:g} to {parameter.high:g}"
            raise InputError(where, f"{value!r} does not suit {key} of {evasion.name}", mend)
        values[key] = int(number) if parameter.whole else number
    return Move(evasion.name, values, evasion)


def compose(moves: list[Move], workload: str | None = None, where: str = "--evasion") -> Disguise:
    """Make a disguise of moves that agree on the workload."""
    needed = {move.evasion.workload for move in moves} | {workload}
    if len(needed := needed - {None}) > 1 or not needed <= set(TRAINING_WORKLOADS):
        cause = f"needs the workload {' and '.join(sorted(map(str, needed)))}"
        raise InputError(where, cause, f"Keep to one of {', '.join(TRAINING_WORKLOADS)}")
    if len(moves) > MAX_MOVES:
        raise InputError(where, f"composes {len(moves)} evasions", f"Use at most {MAX_MOVES}")
    return Disguise(tuple(moves), needed.pop() if needed else None)


def parse_disguise(choice: "str | os.PathLike[str] | Evasion | Disguise") -> Disguise:
    """Read `name:key=value,key=value+name...`, or the recipe file that the text names.

    A recipe that uses plug-ins is followed by the files that hold them, as in `recipe.json+mine.py`.
    """
    if isinstance(choice, Disguise):
        return choice
    if isinstance(choice, Evasion):
        return compose([make_move(choice)])
    text = os.fspath(choice)
    if text not in EVASIONS and os.path.isfile(text) and not text.endswith(".py"):  # noqa: PTH113
        return _read_disguise(text, {})
    parts = text.split("+")
    if files := [part for part in parts if part.lower().endswith(".json")]:
        others = [part for part in parts if part != files[0]]
        if odd := [part for part in others if not part.endswith(".py") and (not is_reference(part) or "=" in part)]:
            raise InputError(files[0], f"cannot be joined with {odd[0]!r}", "Add only the files of its plug-ins")
        return _read_disguise(files[0], {each.name: each for part in others for each in evasions_in(part)})
    moves = []
    for part in parts:
        name, _, settings = part.rpartition(":") if "=" in part.rpartition(":")[2] and ":" in part else (part, "", "")
        pairs = (setting.partition("=") for setting in settings.split(",") if setting)
        moves.append(make_move(_evasion_called(name.strip()), {key.strip(): value for key, _, value in pairs}))
    return compose(moves)


def disguise_text(disguise: Disguise, found: Mapping[str, Any]) -> str:
    """The recipe file for a disguise. `found` says how it did, and is not read back."""
    moves = [{"name": move.name, "parameters": dict(move.parameters)} for move in disguise.moves]
    head = {"format": FORMAT, "format_version": FORMAT_VERSION}
    return json.dumps({**head, "workload": disguise.workload, "evasions": moves, "found": found}, indent=2) + "\n"


def _read_disguise(path: str, plug_ins: Mapping[str, Evasion]) -> Disguise:
    known = {**known_evasions(), **plug_ins}
    try:
        with Path(path).open("rb") as stream:
            body = json.loads(stream.read(_MAX_BYTES))
        if body["format"] != FORMAT:
            raise ValueError
        if body["format_version"] > FORMAT_VERSION:
            raise InputError(path, f"has recipe format {body['format_version']}, newer than this", "Upgrade powersig")
        # A stranger's file may name an evasion that is installed or that the user has named, and never code to run.
        if unknown := [each["name"] for each in body["evasions"] if each["name"] not in known]:
            mend = f"Name the file that defines it too, as {path}+FILE.py, or install the package that does"
            raise InputError(path, f"uses the unknown evasion {unknown[0]!r}", mend)
        moves = [make_move(known[each["name"]], each["parameters"], path) for each in body["evasions"]]
        return compose(moves, body["workload"], path)
    except OSError as error:
        raise InputError(path, f"cannot be read ({error.strerror})", "Name a recipe file") from error
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(path, "is not a whole powersig recipe", "Name a file that `powersig attack` wrote") from error
