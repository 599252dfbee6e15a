"""Arguments in, text out. `commands` derives the options from the API, and each subject's module prints results."""

import atexit
import gc
import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from powersig import __version__
from powersig.cli.output import EXIT_BAD_INPUT, EXIT_INTERNAL_ERROR, escaped_stderr, print_error, printable
from powersig.errors import InputError, PowersigError

# Each module's panel in the help, and its commands.
_MODULES = {
    "recordings": ("Recordings", "classify inspect phases convert"),
    "research": ("Research", "evaluate benchmark train features fetch reproduce"),
    "audit": ("Audit", "enroll verify fleet monitor report keygen check"),
    "redteam": ("Red team", "redteam attack harden"),
    "capture": ("Making recordings", "record workload campaign profile"),
    "simulation": ("Making recordings", "simulate simulator"),
}


class _PlainCommand(TyperCommand):
    """Keeps from the terminal what typer would show: Python's types, and stray arguments as they were typed."""

    def get_params(self, ctx: Any) -> Any:
        for each in (found := super().get_params(ctx)):
            each.metavar = "" if getattr(each, "is_flag", False) else each.metavar
            if each.param_type_name == "argument":
                vars(each)["display_type"] = lambda ctx: None
        return found

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            vars(error)["message"] = printable(getattr(error, "message", ""))
            raise


class _OnceOnly(_PlainCommand):
    """An option that takes one value would keep the last of several, in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        typed: list[Any] = []
        with suppress(Exception):  # it is raised again below, and escaped there
            typed = [] if ctx.resilient_parsing else self.make_parser(ctx).parse_args(list(args))[2]
        for each in typed:
            if typed.count(each) > 1 and not (each.multiple or each.is_flag):
                raise InputError(each.opts[0], f"is given {typed.count(each)} times, and takes one value", "Give one")
        return super().parse_args(ctx, args)


class _PlainGroup(TyperGroup, _PlainCommand):
    pass


def _root(version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False) -> None:
    """Tell from a GPU's power draw whether it is training, serving or doing other work."""
    if version:
        typer.echo(f"powersig {__version__}")
        raise typer.Exit


def make_app(first_argument: str = "") -> typer.Typer:
    """If the first argument is a command, the others are left out: setting them up is a tenth of a `classify`."""
    shared: dict[str, Any] = {"cls": _PlainGroup, "no_args_is_help": True, "pretty_exceptions_enable": False}
    app = typer.Typer(context_settings={"help_option_names": ["-h", "--help"]}, **shared)
    app.callback(invoke_without_command=True)(_root)
    homes = {name: module for module, (_, names) in _MODULES.items() for name in names.split()}
    for name in [first_argument] if first_argument in homes else homes:
        found, panel = getattr(import_module(f"powersig.cli.{homes[name]}"), name), _MODULES[homes[name]][0]
        if callable(found):
            app.command(name, cls=_OnceOnly, rich_help_panel=panel)(found)
        else:  # a group: its help, and its own commands
            app.add_typer(group := typer.Typer(help=found[0], **shared), name=name, rich_help_panel=panel)
            for word, each in found[1].items():
                group.command(word, cls=_OnceOnly)(each)
    return app


def main() -> None:
    """Run the command line. Bad input exits 2, and a bug exits 4 so that a crash is never read as a verdict."""
    # The work is spread over processes. Threads within one only spin on matrices this small.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and a model's arrays make many objects and no garbage. Searching them, also at exit, would be wasted time.
    gc.set_threshold(250_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        make_app(*sys.argv[1:2])(prog_name="powersig")
    except PowersigError as error:
        print_error(error)
        sys.exit(EXIT_BAD_INPUT)
    except Exception as error:
        if os.environ.get("POWERSIG_DEBUG"):
            with escaped_stderr():
                traceback.print_exc()
        print_error(f"internal error ({type(error).__name__}: {error}). Set POWERSIG_DEBUG=1 to see where.")
        sys.exit(EXIT_INTERNAL_ERROR)
