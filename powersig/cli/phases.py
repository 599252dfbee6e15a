"""`powersig phases`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, say
from powersig.cli.score_text import print_notes

if TYPE_CHECKING:
    from powersig.features.phases import Phases

_MAX_ROWS = 24
_MARKS = {
    "updates": "from update to update",
    "passes": "from forward pass to forward pass",
    "dips": "from dip to dip",
}
_CAUTION = (
    "Phases are read from the rhythm of the current, by a method checked only on simulated traces. They are no "
    "verdict: `classify` gives the label."
)


def phases(
    file: Annotated[str, Argument(metavar="FILE", help="A probe recording, in any format.")],
    plot: Annotated[
        str | None, Option(metavar="PICTURE", help="Draw the envelope, shaded by phase: .png, .svg or .pdf.")
    ] = None,
    window: Annotated[
        float | None, Option(metavar="S", help="How much to look at at once, up to 20 s. Default: 10 s.")
    ] = None,
    rate: opt.Rate = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    start: opt.Start = None,
    end: opt.End = None,
    coupling: opt.CouplingKind = "auto",
    dtype: opt.Dtype = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Show the step period, and where the forward passes, backward passes and updates lie.

    Example: powersig phases capture.mat --plot phases.png
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    found = powersig.find_phases(file, plot=plot, window_s=window, options=options)
    if as_json:
        print_json(found)
    else:
        print_table(["File", f"{found.source} ({found.evidence})"], _summary(found))
        _print_stretches(found)
        if plot is not None:
            say(f"Wrote {plot}")
    finish([f"{found.source}: {warning}" for warning in found.warnings], quiet=quiet)


def _summary(found: "Phases") -> list[tuple[str, str]]:
    period = layers = "none found"
    if step := found.step:
        wander = f", wander {step.wander:.1%} over {step.count:,} steps" if step.count > 1 else ", one step"
        period = f"{step.period_s:.4g} s{wander}, {_MARKS[step.mark]}"
    if passes := found.passes:
        forward, backward = (f"{1e3 * each:.3g} ms" for each in (passes.forward_layer_s, passes.backward_layer_s))
        layers = f"about {passes.layers} layers of {forward} forward and {backward} backward"
    shares = sorted(found.seconds.items(), key=lambda item: -item[1])
    phases = ", ".join(f"{phase} {seconds / found.examined_s:.0%}" for phase, seconds in shares)
    return [
        ("Examined", f"{found.examined_s:.6g} s"),
        ("Step", period),
        ("Passes", layers),
        ("Phases", phases or "none found: the signal is steady"),
    ]


def _print_stretches(found: "Phases") -> None:
    if not found.stretches:
        return
    say()
    rows = (
        [each.phase, f"{each.start_s:.3f}", f"{each.end_s:.3f}", f"{1e3 * (each.end_s - each.start_s):.0f}"]
        for each in found.stretches[:_MAX_ROWS]
    )
    print_table(["phase", "from (s)", "to (s)", "ms"], rows, right=(1, 2, 3))
    if found.stretch_count > _MAX_ROWS:
        say(f"and {found.stretch_count - _MAX_ROWS:,} more: see --json")
    print_notes([_CAUTION])
