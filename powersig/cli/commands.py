"""Make a command of the API's functions, so that each argument is spelled and explained once.

A parameter's name gives the flag, its annotation the type, and the first line of its description the help.
"""

from __future__ import annotations

import inspect
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import typer

from powersig.api import parameter_docs
from powersig.cli.output import escaped_stderr, finish, print_json, progress_display, stop_on_signals
from powersig.errors import InputError
from powersig.parallel import cluster
from powersig.trace import ReadOptions

T = TypeVar("T")
AnyFunction = Callable[..., Any]

_NO_OPTION = {"options", "progress", "stop", "tags", "on_event", "on_plan", "on_warm"}
_FLAGS = {"feature_set": "set", "families": "family", "kinds": "kind", "corpora": "corpus"}
_FLAGS |= {"evasions": "evasion", "guards": "guard"}
_READING = inspect.signature(ReadOptions).parameters
_PANELS = {"Fitting": ("recipe", "folds", "shuffles"), "Output": ("json", "quiet")}


def _common(*, scheduler: str | None = None, json: bool = False, quiet: bool = False) -> None:
    """The options that no function has.

    Parameters
    ----------
    scheduler : address
        Run on this Dask cluster, as tcp://head:8786.
    json : bool
        Print one JSON document.
    quiet : bool
        Show no progress or warnings.
    """


class CommandLine:
    """What the user typed: the value of each option, by the name of its parameter."""

    def __init__(self, parameters: Mapping[str, inspect.Parameter], typed: Mapping[str, Any]) -> None:
        self.values = {name: _converted(parameters[name], value) for name, value in typed.items()}
        self.changed = [name for name, value in self.values.items() if value not in (None, parameters[name].default)]
        self.stop = threading.Event()
        self._ending: tuple[Sequence[str], Sequence[Exception], int] = (), (), 0

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def call(self, function: Callable[..., T], **more: object) -> T:
        """Call a function with the options that it takes, and with progress, Ctrl-C and the cluster attended to."""
        taken = inspect.signature(function).parameters
        arguments = {name: value for name, value in self.values.items() if name in taken and value is not None}
        if "options" in taken:
            arguments["options"] = ReadOptions(**{name: self[name] for name in _READING if name in self.values})
        with ExitStack() as stack:
            stack.enter_context(cluster(self.values.get("scheduler")))
            if "stop" in taken:
                arguments["stop"] = stack.enter_context(stop_on_signals(self.stop))
            if "progress" in taken and not self["quiet"]:
                arguments["progress"] = stack.enter_context(progress_display())
            stack.enter_context(escaped_stderr())
            return function(**arguments | more)

    def conclude(
        self, document: object, warnings: Sequence[str] = (), errors: Sequence[Exception] = (), exit_code: int = 0
    ) -> None:
        """Say how the command ends. With --json it prints the document and ends here; else it goes on to its text."""
        self._ending = warnings, errors, exit_code
        if self["json"]:
            print_json(document)
            self.end()

    def run(self, function: Callable[..., T], **more: object) -> T:
        """Call a function, and conclude with its whole result."""
        result = self.call(function, **more)
        self.conclude(result, getattr(result, "warnings", ()), getattr(result, "errors", ()))
        return result

    def end(self) -> None:
        finish(*self._ending, quiet=self["quiet"])

    def refuse_others(self, function: AnyFunction, what: str, *also: str) -> None:
        """In a command of several functions, refuse an option that the chosen one would ignore."""
        for name in self.changed:
            if name not in (*_parameters_of(function), *also):
                raise InputError(_flag(name), f"does not apply to {what}", "Leave it out")


def command(
    *functions: AnyFunction, without: Collection[str] = (), panels: Mapping[str, Collection[str]] = {}
) -> Callable[[AnyFunction], AnyFunction]:
    """Make a command with the options of some functions, but those `without`. `panels` groups options in the help.

    The decorated function takes a `CommandLine`, calls, and prints the text. Its further parameters are options too,
    and replace those of the same name, as does its docstring's `Parameters`. The rest of that ends the help.
    """

    def build(body: AnyFunction) -> AnyFunction:
        described: list[object] = [body, *functions, ReadOptions, _common]
        own, *docs = (inspect.getdoc(each) or "" for each in described)
        extras = {name: each for name, each in inspect.signature(body).parameters.items() if name != "line"}
        found = {name: each for function in functions for name, each in _parameters_of(function).items()}
        parameters = {name: each for name, each in found.items() if name not in without} | extras
        known = parameter_docs("\n".join([*reversed(docs), own]))
        groups = {**_PANELS, **panels, "Reading recordings": _READING if "coupling" in parameters else ()}
        panel_of = {name: title for title, names in groups.items() for name in names}

        def run(**typed: Any) -> None:
            line = CommandLine(parameters, typed)
            body(line, **{name: line[name] for name in extras})
            line.end()

        declared = [
            _for_typer(each, *known.get(name, ("", "")), panel_of.get(name)) for name, each in parameters.items()
        ]
        run.__signature__, run.__annotations__ = inspect.Signature(declared), {}  # type: ignore[attr-defined]
        paragraphs = [docs[0].partition("\n")[0], *own.partition("Parameters\n---")[0].split("\n\n")]
        run.__doc__ = "\n\n".join(each if "Example" in each else " ".join(each.split()) for each in paragraphs)
        return run

    return build


def _parameters_of(function: AnyFunction) -> dict[str, inspect.Parameter]:
    own = inspect.signature(function).parameters
    found = {**own, **(_READING if "options" in own else {}), **inspect.signature(_common).parameters}
    hidden = _NO_OPTION if "jobs" in own else {*_NO_OPTION, "scheduler"}
    return {name: each for name, each in found.items() if name not in hidden}


def _flag(name: str) -> str:
    """Units are in a parameter's name, and not in its flag."""
    return "--" + _FLAGS.get(name, re.sub("_(s|hz)$", "", name)).replace("_", "-")


def _for_typer(parameter: inspect.Parameter, kind: str, about: str, panel: str | None) -> inspect.Parameter:
    name, hint, about = parameter.name, parameter.annotation, about.strip().partition("\n")[0]
    is_required, is_list = parameter.default is parameter.empty, bool(re.search("Inputs|Sequence|Iterable|Names", hint))
    is_list |= name == "feature_set"
    default = ... if is_required else None if is_list else parameter.default
    if parameter.kind is not parameter.KEYWORD_ONLY and name not in ("out", *_READING):
        declared = typer.Argument(default, metavar=name.upper(), help=about)
    else:
        is_pair = default is True or hint == "bool | None"
        flags = [f"{_flag(name)}/--no-{name}" if is_pair else _flag(name), *["-q"] * (name == "quiet")]
        about += " Repeat it for more." * is_list
        declared = typer.Option(default, *flags, metavar=_metavar(name, kind), help=about, rich_help_panel=panel)
    scalar = {"bool": bool, "int": int, "float": float}.get(hint.removesuffix(" | None"), str)
    annotation = list[str] if is_list or hint == "ReferenceChoice" else scalar
    return inspect.Parameter(name, parameter.KEYWORD_ONLY, default=declared, annotation=annotation)


def _metavar(name: str, kind: str) -> str:
    """An option's choices, or else its unit, or else the first word of its documented type."""
    if kind.startswith("{"):
        return kind.strip("{}").replace(", ", "|")
    word = re.sub(r"\W.*", "", name.rpartition("_")[2] if re.search("_(s|hz|gb)$|seconds", name) else kind)
    return {"int": "N", "float": "N", "seconds": "S", "str": "NAME"}.get(word, word.upper())


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    if value is None or value == []:
        return None
    if parameter.annotation == "Names":
        return split_list(",".join(value))
    if parameter.name == "feature_set":
        return "+".join(value)
    if parameter.annotation == "ReferenceChoice":
        if len(value) > 1:  # the second would otherwise replace the first in silence
            mend = "Give one. To add a workload to it, run `powersig enroll RECORDING --extend REFERENCE --out NEW`"
            raise InputError(_flag(parameter.name), f"is given {len(value)} times, and takes one reference", mend)
        return value[0]
    return value


def split_list(names: str) -> list[str]:
    return [name.strip() for name in names.split(",")]
