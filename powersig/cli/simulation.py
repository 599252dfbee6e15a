"""`simulate`, and `simulator check`, `fit` and `timelines`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import powersig
from powersig.cli.commands import CommandLine, command, split_list
from powersig.cli.output import print_notes, print_table, say
from powersig.cli.research import print_labels, with_interval
from powersig.trace import format_rate

if TYPE_CHECKING:
    from powersig.evaluation.scoring import Score

_PANELS = {
    "For `simulate serving`": ("request_rate_hz", "prompt_tokens", "answer_tokens"),
    "For `simulate corpus`": ("small", "varied", "workloads", "captures"),
}


@command(powersig.simulate, powersig.simulate_corpus, without=["model", "families", "evasions"], panels=_PANELS)
def simulate(
    line: CommandLine,
    *,
    out: str,
    evasion: Sequence[str] = (),
    torch_model: str | None = None,
    recordings: int | None = None,
) -> None:
    """Four workloads write a labelled corpus into the folder --out: `corpus` (the paper's design), `sweep` (language
    models of any batch, length and pause), `world` (many architectures, and all else at random) and `disguises`
    (random ones, or near each --evasion, with controls). For `corpus`, --family is a list or all, and --evasion may be
    all or none.

    Example: powersig simulate lora --family qwen8b --out lora.npy

    Parameters
    ----------
    torch_model : config
        Your own model, traced: a Hugging Face config.json or its folder, or file.py:name.
    recordings : int
        The size of a `world`, `sweep` or `disguises`. Default: 26000, 1500 or 3000.
    """
    workload, family = line["workload"], line["family"]
    if workload == "corpus":
        line.refuse_others(powersig.simulate_corpus, "a corpus", "workload", "family", "evasion")
        made = line.run(
            powersig.simulate_corpus, families=None if family is None else split_list(family), evasions=evasion
        )
    elif workload == "disguises":
        line.refuse_others(powersig.simulate_disguises, workload, "workload", "evasion")
        made = line.run(powersig.simulate_disguises, near=evasion or ())
    elif workload in ("world", "sweep"):
        draw = powersig.simulate_world if workload == "world" else powersig.simulate_sweep
        line.refuse_others(draw, f"a {workload}", "workload")
        made = line.run(draw)
    else:
        line.refuse_others(powersig.simulate, workload, "torch_model", "jobs")
        one = line.run(powersig.simulate, model=torch_model, evasion="+".join(evasion) if evasion else None)
        text = f"Wrote {one.seconds:g} s at {format_rate(one.rate_hz)} to {out} ({one.trace.origin})"
        if one.throughput_kept is not None:
            text += f". It keeps {one.throughput_kept:.0%} of the honest run's training throughput"
        say(text + (f", and changes what is learnt: {'; '.join(one.learning)}" if one.learning else ""))
        return
    labels = ", ".join(f"{count} {label}" for label, count in made.labels.items())
    labels += f"; {sum(made.strategies.values())} of them are evasions" if made.strategies else ""
    what = f"the {made.feature_set} features of " if made.feature_set else ""
    say(f"Wrote {what}{made.recordings} simulated recordings to {made.path}: {labels}")


@command(powersig.check_simulator, without=["scheduler"])
def _check(line: CommandLine) -> None:
    """Example: powersig simulator check --plot simulator.png"""
    result = line.run(powersig.check_simulator)
    cells: dict[str, list[str]] = {}
    for match in result.features:
        cells.setdefault(match.feature, []).append(f"{match.measured_median:.2g} | {match.simulated_median:.2g}")
    kinds = dict.fromkeys(match.kind for match in result.features)
    print_table(["median, measured | simulated", *kinds], ([name, *row] for name, row in cells.items()))
    _print_score(f"Fitted on simulation alone, scored on {result.corpus}", result.simulated_to_measured)
    say("", f"Fitted on {result.corpus} alone, scored on simulation:")
    scores = result.measured_to_simulated.items()
    rows = ([kind, each.recordings, f"{each.right:.0%}", f"{each.inconclusive:.0%}"] for kind, each in scores)
    print_table(["kind", "recordings", "right if forced", "inconclusive"], rows, right=(1, 2, 3))
    print_notes(result.notes)


@command(powersig.fit_simulator, without=["scheduler"])
def _fit(line: CommandLine) -> None:
    """Example: powersig simulator fit --hold-out --out fitted.toml"""
    result = line.run(powersig.fit_simulator)
    print_table(["constant", "value"], result.constants.items())
    before, after = result.distance_before, result.distance_after
    say("", f"Mean distance from {result.corpus}, in standard deviations: {before:.2f} at the start, {after:.2f} now")
    if result.held_out:
        _print_score("Fitted on simulation alone, scored on families that the constants never saw", result.held_out)


def _print_score(title: str, score: Score) -> None:
    macro_f1 = with_interval(score.macro_f1, score.intervals["macro_f1"])
    say("", f"{title}: macro-F1 {macro_f1}, accuracy {score.accuracy:.3f}")
    print_labels(vars(score))


@command(powersig.check_timelines, without=["scheduler"])
def _timelines(line: CommandLine) -> None:
    """Example: powersig simulator timelines profiles/"""
    result, rows = line.call(powersig.check_timelines), []
    line.conclude(result, [f"{each.name}: {warning}" for each in result.timelines for warning in each.warnings])
    for each in result.timelines:
        chance = "" if (training := each.probabilities["training"]) is None else f"{training:.2f}"
        rows.append(
            [each.name, each.label, f"{each.span_s:.3g} s", each.steps or "", chance, each.called, each.outcome]
        )
    print_table(["timeline", "is", "span", "looped steps", "P(training)", "called", "outcome"], rows, right=(2, 3, 4))
    say()
    counts = ([label, *outcomes.values()] for label, outcomes in {**result.outcomes, "all": result.totals}.items())
    print_table(["real timelines, simulated current", "right", "inconclusive", "wrong"], counts, right=(1, 2, 3))
    say()
    if result.auc is not None:
        say(f"AUC of training against the rest: {result.auc:.2f} (real timelines, simulated current)", "")
    spreads = (
        [m.label, m.statistic, *(f"{mid:.3g} ({low:.2g}-{high:.3g})" for low, mid, high in (m.real, m.synthetic))]
        for m in result.schedules
    )
    print_table(["schedules", "median (10th-90th percentile)", "real", "synthetic"], spreads)


simulator = "Hold the simulator to real measurements.", {"check": _check, "fit": _fit, "timelines": _timelines}
