"""`powersig evaluate`."""

from typing import Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.rate_text import parse_rates, print_rate_study
from powersig.cli.score_text import print_evaluation


def evaluate(
    corpora: opt.Corpora = None,
    model: Annotated[str | None, Option(metavar="FILE", help="Score this model as it is, and fit nothing.")] = None,
    feature_set: opt.FeatureSetName = None,
    recipe: opt.RecipeName = None,
    compare: Annotated[str | None, Option(metavar="NAME", help="Run a second recipe on the same folds.")] = None,
    rates: Annotated[
        str | None, Option(metavar="LIST", help="Decimate recordings to each of these rates, as in 200k,38k,1000,10,1.")
    ] = None,
    control: Annotated[bool, Option(help="Also run with shuffled labels, to show what chance scores.")] = True,
    out: Annotated[str | None, Option(metavar="FOLDER", help="Save plots, folds and predictions here.")] = None,
    folds: opt.Folds = None,
    shuffles: opt.Shuffles = None,
    seed: opt.Seed = 0,
    window: opt.WindowLength = None,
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
    """Score a recipe on families that it has not seen, beside the paper's figures.

    Example: powersig evaluate --compare forest --out results
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    if rates is not None:
        rates_hz = parse_rates(rates, refused={"--model": model, "--compare": compare})
        with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
            study = powersig.evaluate_rates(
                corpora or None,
                rates_hz,
                recipe=recipe,
                feature_set=feature_set,
                folds=folds,
                shuffles=shuffles,
                seed=seed,
                control=control,
                out=out,
                window_s=window,
                hop_s=hop,
                options=options,
                jobs=jobs,
                progress=progress,
            )
        if as_json:
            print_json(study)
        else:
            print_rate_study(study, saved_in=out)
        finish(study.warnings, study.errors, quiet=quiet)
        return
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.evaluate(
            corpora or None,
            model=model,
            recipe=recipe,
            compare=compare,
            feature_set=feature_set,
            folds=folds,
            shuffles=shuffles,
            seed=seed,
            control=control,
            out=out,
            window_s=window,
            hop_s=hop,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_evaluation(result)
        if out is not None:
            say()
            say(f"Saved plots, folds and predictions in {out}")
    finish(result.warnings, result.errors, quiet=quiet)
