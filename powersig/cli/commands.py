"""The `powersig` command and its list of subcommands."""

from importlib import import_module
from typing import Annotated

import typer

from powersig import __version__

# Each command is a module here, which holds a function of the same name or an `app` of further commands.
_PANELS = {
    "Recordings": ("classify", "inspect", "phases", "convert"),
    "Research": ("evaluate", "benchmark", "train", "features", "fetch", "reproduce"),
    "Audit": ("enroll", "verify", "fleet", "monitor", "report", "keygen", "check"),
    "Red team": ("redteam", "attack", "harden"),
    "Making recordings": ("record", "workload", "campaign", "profile", "simulate", "simulator"),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"powersig {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Tell from a GPU's power draw whether it is training, serving or doing other work."""


def make_app(first_argument: str = "") -> typer.Typer:
    """If the first argument is a command, the others are left out: setting them up is a tenth of a `classify`."""
    settings = {"help_option_names": ["-h", "--help"]}
    app = typer.Typer(callback=_root, no_args_is_help=True, pretty_exceptions_enable=False, context_settings=settings)
    panels = {name: panel for panel, names in _PANELS.items() for name in names}
    for name in [first_argument] if first_argument in panels else panels:
        module = import_module(f"powersig.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name, rich_help_panel=panels[name])
        else:
            app.command(rich_help_panel=panels[name])(getattr(module, name))
    return app
