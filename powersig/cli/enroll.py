"""`powersig enroll`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say
from powersig.errors import InputError
from powersig.interop import plain

if TYPE_CHECKING:
    from powersig.audit.reference.contents import Reference


def enroll(
    inputs: Annotated[
        list[str] | None, Argument(metavar="[INPUT]...", help="Recordings, manifests or feature tables.")
    ] = None,
    declared: Annotated[
        str | None, Option(metavar="LABELS", help="Some of training, inference, non-ai, idle; or a declaration file.")
    ] = None,
    out: Annotated[str | None, Option(metavar="REFERENCE", help="Where to write the reference.")] = None,
    extend: Annotated[
        list[str] | None, Option(metavar="REFERENCE", help="Begin from this one. Its recordings are not needed.")
    ] = None,
    retire: Annotated[list[str] | None, Option(metavar="WORKLOAD", help="Leave this out of the one to extend.")] = None,
    show: Annotated[str | None, Option(metavar="REFERENCE", help="Only say what this one holds.")] = None,
    training: Annotated[
        list[str] | None, Option(metavar="FILE", help="Training at this site, to try and sharpen it with.")
    ] = None,
    accept_training_like: Annotated[
        bool, Option("--accept-training-like", help="Enrol windows that look like training. Every report says so.")
    ] = False,
    false_alarm_rate: Annotated[
        float | None, Option(metavar="SHARE", help="Moves the limits. Default: 0.0001; 0.02 or 0.1 for meters.")
    ] = None,
    false_alarms_per_day: Annotated[
        float | None, Option(metavar="N", help="Moves the slow sum's threshold. Default: 0.01.")
    ] = None,
    model: opt.ModelFile = None,
    feature_set: opt.FeatureSetName = None,
    jobs: opt.Jobs = None,
    rate: opt.Rate = None,
    channel: opt.Channel = None,
    sensor: opt.SensorKind = None,
    start: opt.Start = None,
    end: opt.End = None,
    coupling: opt.CouplingKind = "auto",
    dtype: opt.Dtype = None,
    timezone: opt.Timezone = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Build a reference from recordings of the declared work, for `verify` and `monitor` to compare with.

    Example: powersig enroll monday.npy tuesday.npy friday.npy --declared inference --out reference.json
    """
    if show is not None:
        if inputs or out or extend or retire:
            raise InputError("--show", "changes nothing, and takes no other input", "Run it alone")
        show_reference(show, as_json=as_json, quiet=quiet)
        return
    if out is None:
        raise InputError("--out", "is missing", "Say where to write the reference")
    if extend and len(extend) > 1:
        raise InputError("--extend", "is given twice, and a reference has one parent", "Add the other's recordings")
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype, timezone)
    with progress_display(quiet=quiet) as progress:
        result = powersig.enroll(
            inputs or (),
            declared=declared,
            out=out,
            extend=extend[0] if extend else None,
            retire=retire or (),
            training=training or (),
            accept_training_like=accept_training_like,
            false_alarm_rate=false_alarm_rate,
            false_alarms_per_day=false_alarms_per_day,
            model=model,
            feature_set=feature_set,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result.reference)
    else:
        print_reference(result.reference, f"Wrote {out}")
    finish((*result.warnings, *result.reference.notes), quiet=quiet)


def show_reference(path: str, *, as_json: bool, quiet: bool) -> None:
    """Say what a reference's file holds."""
    from powersig.audit.signing.bindings import hash_of

    reference = powersig.load_reference(path)
    if as_json:
        print_json({**plain(reference), "sha256": hash_of(path)})
    else:
        print_reference(reference, f"{path} (SHA-256 {hash_of(path)})")
    finish(reference.notes, quiet=quiet)


def print_reference(reference: "Reference", title: str) -> None:
    needs, tried, passed = reference.needs, reference.known_training, len(reference.known_training_passing)
    say(f"{title}: {', '.join(reference.labels)}, from a {needs.sensor} ({reference.evidence})")
    if tried:
        say(f"Known training that passes for this work: {passed} of {tried} ({reference.known_training_evidence}).")
    if reference.training_like_accepted:
        say(f"{reference.training_like_accepted} windows that look like training were accepted.")
    say()
    rows = (
        [
            *(each.name, each.label, each.recordings, each.days or "?", each.windows),
            f"{1 - each.held_out_mismatches:.0%}" if len({origin.run for origin in each.origins}) > 1 else "?",
            {0.0: "yes", 1.0: "no"}.get(each.passes_for_training, "in part")
            if tried and each.label != "training"
            else "?",
        ]
        for each in reference.workloads
    )
    header = ["workload", "label", "recordings", "days", "windows", "matches when held out", "told from training"]
    print_table(header, rows, right=range(2, 7))
    steps = [
        f"from {step.parent}: "
        + "; ".join(
            f"{verb} {', '.join(own)}" for verb, own in (("added", step.added), ("retired", step.retired)) if own
        )
        for step in reference.history
    ]
    for heading, lines in (("History, oldest first:", steps), ("What to record next:", reference.advice)):
        for line in ("", heading, *(f"- {each}" for each in lines)) if lines else ():
            say(line)
