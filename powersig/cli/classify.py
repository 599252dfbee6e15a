"""`powersig classify`."""

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display
from powersig.trace import LABELS


def classify(
    inputs: opt.Inputs,
    model: opt.ModelFile = None,
    feature_set: opt.FeatureSetName = None,
    hop: opt.Hop = None,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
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
    """Label recordings as training, inference or non-ai, or say why that cannot be told.

    Example: powersig classify capture.npy --rate 200000
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        found = powersig.classify(
            inputs, model=model, feature_set=feature_set, hop_s=hop, options=options, jobs=jobs, progress=progress
        )
    if as_json:
        print_json(found.results)
    elif read := [result for result in found.results if result.error is None]:
        rows = (
            [
                each.source,
                each.label,
                *("-" if p is None else f"{p:.2f}" for p in each.probabilities.values()),
                each.reason,
            ]
            for each in read
        )
        evidence = ", ".join(dict.fromkeys(each.model_evidence for each in read))
        print_table(["source", "label", *LABELS, f"reason (model evidence: {evidence})"], rows, right=(2, 3, 4))
    finish(found.warnings, found.errors, quiet=quiet)
