"""The `powersig` command and its list of subcommands."""

from typing import Annotated

import typer

from powersig import __version__
from powersig.cli import classify, convert, evaluate, features, inspect, phases, simulate, simulator, train

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"powersig {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Tell from a GPU's power draw whether it is training, serving or doing other work."""


app.command()(classify.classify)
app.command()(evaluate.evaluate)
app.command()(train.train)
app.command()(features.features)
app.command()(inspect.inspect)
app.command()(phases.phases)
app.command()(convert.convert)
app.command()(simulate.simulate)
app.add_typer(simulator.app, name="simulator")
