"""`powersig redteam`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import finish, print_json, print_table, progress_display, say
from powersig.cli.score_text import print_notes

if TYPE_CHECKING:
    from powersig.redteam.scoring import Rate, Strategy

_TESTS = {
    "unhardened": "unhardened",
    "held_out": "hardened on the others",
    "with_rescue": "  and with the rescue rule",
    "hardened": "hardened on it too",
    "signature": "signature check",
}


def redteam(
    corpora: opt.Corpora = None,
    feature_set: opt.FeatureSetName = None,
    recipe: opt.RecipeName = None,
    by_kind: Annotated[bool, Option("--by-kind", help="Hold out whole kinds of strategy, such as cover.")] = False,
    waveforms: Annotated[
        bool, Option("--waveforms", help="Score a waveform part: boosted trees on the structure features.")
    ] = False,
    folds: opt.Folds = None,
    shuffles: opt.FewerShuffles = None,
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
    """Score each evasion in a corpus on detectors that have seen neither the strategy nor the family.

    Example: powersig redteam
    """
    options = opt.read_options(rate, channel, sensor, start, end, coupling, dtype)
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.red_team(
            corpora or None,
            recipe=recipe,
            feature_set=feature_set,
            by_kind=by_kind,
            waveforms=waveforms,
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
        print_json(result)
    else:
        say(f"{result.corpus} ({result.evidence}): {result.recipe} on {result.feature_set} features")
        repeats = f", {result.shuffles} shuffles" if result.shuffles > 1 else ""
        say(f"{result.folds} folds by family{repeats}. In brackets: 95% bounds by family.")
        say()
        _print(result.strategies)
        print_notes(result.notes)
    finish(result.warnings, result.errors, quiet=quiet)


def _share(value: float | None, bounds: tuple[float, float] | None) -> str:
    return "-" if value is None or bounds is None else f"{value:.0%} ({_span(bounds)})"


def _pair(rate: Rate | None) -> str:
    if rate is None:
        return ""
    return f"{rate.caught:.0%} / " + ("-" if rate.false_alarms is None else f"{rate.false_alarms:.0%}")


def _span(bounds: tuple[float, float] | None) -> str:
    return f"{100 * bounds[0]:.0f}-{bounds[1]:.0%}" if bounds else ""


def _print(strategies: Mapping[str, Strategy]) -> None:
    rows = (
        [
            name if test == "unhardened" else "",
            _TESTS[test] + " *" * (test == "with_rescue" and each.rescue_designed_on_it),
            _share(rate.caught, rate.interval),
            _share(rate.false_alarms, rate.false_alarm_interval),
            _pair(each.baseline.get(test)),
            _span(each.paper.get(test)),
        ]
        for name, each in strategies.items()
        for test, rate in each.rates.items()
    )
    print_table(["strategy", "detector", "caught", "inference accused", "baseline", "paper"], rows, right=(2, 3, 4, 5))
    if any(each.baseline for each in strategies.values()):
        say("baseline: caught / accused by one untuned SVM that learns from the same recordings")
    if any(each.rescue_designed_on_it for each in strategies.values()):
        say("* designed after looking at this strategy")
    say()
    sources = {"corpus": "from the corpus", "counted": "counted in simulation"}
    costs = (
        [
            name,
            each.evidence,
            each.families,
            f"{each.inconclusive:.0%}",
            f"{each.throughput_kept:.0%}, {sources[each.throughput_source]}" if each.throughput_source else "unknown",
            _span(each.paper.get("throughput_kept")),
        ]
        for name, each in strategies.items()
    )
    print_table(["strategy", "evidence", "families", "inconclusive", "throughput kept", "paper"], costs, right=(2, 3))
