"""`powersig profile`."""

from typing import Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.signals import stop_on_signals


def profile(
    out: Annotated[str, Option(metavar="FOLDER", help="The timelines to make or to go on with.")],
    architectures: Annotated[str | None, Option(metavar="LIST", help="Only these. Default: all 20.")] = None,
    minutes: Annotated[float, Option(metavar="N", help="End by then. Run again to go on.")] = 9,
    seconds: Annotated[float, Option(metavar="S", help="Measure each run's throughput and power so long.")] = 5,
    device: Annotated[str | None, Option(metavar="NAME", help="Default: cuda. cpu rehearses on shrunk models.")] = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Take kernel timelines, throughput and NVML power of inference, training and disguises, with no probe or download.

    Example: powersig profile --out profiles
    """
    with stop_on_signals() as stop, progress_display(quiet=quiet) as progress:
        result = powersig.profile_gpu(
            out=out,
            architectures=opt.split_list(architectures),
            minutes=minutes,
            seconds=seconds,
            device=device,
            stop=stop,
            progress=progress,
        )
    done = result.done_before + result.recorded
    if as_json:
        print_json(result)
    else:
        where = f" on {result.device}" if result.device else ""
        say(f"Recorded {result.recorded} runs{where}. {result.index} has {done} of {result.planned}.")
        if result.failed:
            say(f"{result.failed} failed. failed.csv there says why; delete it to try them again.")
        if result.left:
            say(f"Run this again for the other {result.left}.")
        if done:
            say(f"To score them: powersig simulator timelines {out}")
    rehearsal = ["this is a rehearsal: the CPU's operators stand in for kernels, and there is no power"]
    finish([*result.warnings, *rehearsal * (result.device == "cpu")], result.errors, quiet=quiet)
