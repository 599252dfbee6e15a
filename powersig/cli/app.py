"""The `powersig` command and its list of subcommands."""

from collections.abc import Callable
from typing import Annotated

import typer

from powersig import __version__
from powersig.cli import (
    attack,
    benchmark,
    campaign,
    check,
    classify,
    convert,
    enroll,
    evaluate,
    features,
    fetch,
    fleet,
    harden,
    inspect,
    keygen,
    monitor,
    phases,
    profile,
    record,
    redteam,
    report,
    reproduce,
    simulate,
    simulator,
    train,
    verify,
    workload,
)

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


_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Recordings": (classify.classify, inspect.inspect, phases.phases, convert.convert),
    "Research": (
        evaluate.evaluate,
        benchmark.benchmark,
        train.train,
        features.features,
        fetch.fetch,
        reproduce.reproduce,
    ),
    "Audit": (enroll.enroll, verify.verify, fleet.fleet, monitor.monitor, report.report, keygen.keygen, check.check),
    "Red team": (redteam.redteam, attack.attack, harden.harden),
    "Making recordings": (record.record, workload.workload, campaign.campaign, profile.profile, simulate.simulate),
}
for _panel, _commands in _COMMANDS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
app.add_typer(simulator.app, name="simulator", rich_help_panel="Making recordings")
