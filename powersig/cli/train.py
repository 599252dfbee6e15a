"""`powersig train`."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, progress_display, say
from powersig.cli.score_text import print_labels, print_notes, with_interval


def train(
    out: Annotated[str, Option(metavar="MODEL", help="Where to write the model.")],
    corpora: opt.Corpora = None,
    feature_set: opt.FeatureSetName = None,
    recipe: opt.RecipeName = None,
    harden: Annotated[bool, Option("--harden", help="Also learn from the corpus's evasions.")] = False,
    rescue: Annotated[bool, Option("--rescue", help="Add the rescue rule, at a cost in false alarms.")] = False,
    waveforms: Annotated[
        list[str] | None, Option(metavar="CORPUS", help="Fit a second part to this, which then judges recordings.")
    ] = None,
    device: Annotated[str | None, Option(metavar="NAME", help="The corpus's GPU, for the card.")] = None,
    probe: Annotated[str | None, Option(metavar="NAME", help="The corpus's sensor, for the card.")] = None,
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
    """Fit a model to a labelled corpus. Its card holds its error rates on held-out families.

    Example: powersig train manifest.csv --out model.json
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.train(
            corpora or None,
            out=out,
            recipe=recipe,
            feature_set=feature_set,
            harden=harden,
            rescue=rescue,
            waveforms=waveforms or None,
            device=device,
            probe=probe,
            folds=folds,
            shuffles=shuffles,
            seed=seed,
            window_s=window,
            hop_s=hop,
            options=options,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result.model.card)
    else:
        _print_card(result.model.card, f"Wrote {out}")
        if result.model.waveform:
            say()
            _print_card(result.model.card["waveform"], "Its part for recordings")
    finish(result.warnings, result.errors, quiet=quiet)


def _print_card(card: Mapping[str, Any], title: str) -> None:
    corpus, scores = card["corpus"], card["cross_validation"]
    counts = ", ".join(f"{count} {label}" for label, count in corpus["recordings"].items())
    say(f"{title}: {card['recipe']} on {len(card['features'])} {card['feature_set']} features")
    say(f"Corpus: {', '.join(corpus['names'])} ({card['evidence']}): {counts}, in {len(corpus['families'])} families")
    accuracy, f1 = (with_interval(scores[name], scores["intervals"][name]) for name in ("accuracy", "macro_f1"))
    say(f"On held-out families ({scores['scored_on']}): accuracy {accuracy}, macro-F1 {f1}")
    if baseline := scores["baseline"]:
        say(f"The plain baseline: accuracy {baseline['accuracy']:.3f}, macro-F1 {baseline['macro_f1']:.3f}")
    say(f"Inconclusive on {scores['inconclusive']:.1%} of them")
    if card["hardened_on"]:
        say("Hardened on " + ", ".join(f"{name} ({evidence})" for name, evidence in card["hardened_on"].items()))
    if corpus["kinds_simulated_only"]:
        say(f"Resting on simulation alone: {', '.join(corpus['kinds_simulated_only'])}")
    say()
    print_labels(scores["recall"], scores["false_alarms"], scores["intervals"], scores["confusion"])
    print_notes(card["notes"])
