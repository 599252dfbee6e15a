"""`evaluate`, `benchmark`, `train`, `features`, `fetch` and `reproduce`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import typer

import powersig
from powersig.cli.commands import CommandLine, command, split_list
from powersig.cli.output import print_notes, print_table, say
from powersig.errors import InputError
from powersig.trace import LABELS, format_rate

if TYPE_CHECKING:
    from powersig.corpus.fetch import Fetch
    from powersig.evaluation.outcomes import ModelOutcomes
    from powersig.evaluation.reproduction import RateStudy
    from powersig.evaluation.scoring import Evaluation, RecipeComparison, Score

_MAX_MISTAKES = 12
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6}


def with_interval(value: float, interval: Sequence[float]) -> str:
    return f"{value:.3f} ({interval[0]:.2f}-{interval[1]:.2f})"


def _headline(score: Any) -> list[str]:
    return [with_interval(getattr(score, key), score.intervals[key]) for key in ("accuracy", "macro_f1")]


def print_labels(score: Mapping[str, Any]) -> None:
    """Print each label's rates beside its row of the confusion matrix, from the fields of a score or a card."""
    rows = []
    for label, recall in score["recall"].items():
        counts = (f"{score['confusion'][label][said]:.1f}" for said in LABELS)
        rows.append(
            [label, with_interval(recall, score["intervals"][label]), f"{score['false_alarms'][label]:.3f}", *counts]
        )
    print_table(["true label", "recall", "false alarms", *(f"as {label}" for label in LABELS)], rows, right=range(2, 6))


def print_outcomes(found: ModelOutcomes) -> None:
    """Print what a model called training and then honest work, and which families were new to it."""
    for is_training, last in ((True, ("caught", "cleared")), (False, ("right", "wrong", "accused"))):
        rows = []
        for each in (each for each in found.outcomes if (each.label == "training") == is_training):
            counts = (each.right, each.inconclusive, each.wrong, each.called_training)[: len(last) + 1]
            seen = [each.family_seen, each.strategy_seen or ""][: 1 + is_training]
            shares = (f"{count} ({count / each.recordings:.0%})" for count in counts)
            rows.append([each.strategy or each.label, each.evidence, *seen, *shares])
        if rows:
            header = ["work", "evidence", "family seen", *["strategy seen"] * is_training, last[0], "inconclusive"]
            print_table([*header, *last[1:]], rows, right=range(3 + is_training, 7))
            say()
    for what, families in (("had seen", found.seen_families), ("had not seen", found.unseen_families)):
        say(*textwrap.wrap(f"Families that it {what}: {', '.join(families) or 'none'}", 100))
    if found.seen_families:
        say("Only a family that it had not seen measured says how it generalises to hardware.")


@command(powersig.evaluate)
def evaluate(line: CommandLine, *, rates: str | None = None) -> None:
    """Example: powersig evaluate --compare forest --out results

    Parameters
    ----------
    rates : list
        Decimate recordings to each of these rates, as in 200k,38k,1000,10,1.
    """
    if rates is None:
        _print_evaluation(line.run(powersig.evaluate))
    else:
        line.refuse_others(powersig.evaluate_rates, "--rates, which fits one recipe at each rate", "rates")
        rates_hz = [_parse_rate(each) for each in split_list(rates) if each]
        _print_rate_study(line.run(powersig.evaluate_rates, corpora=line["corpora"], rates_hz=rates_hz))
    if line["out"] is not None:
        saved = "rates.png, rates.csv and rates.json" if rates else "plots, folds and predictions"
        say("", f"Saved {saved} in {line['out']}")


def _parse_rate(text: str) -> float:
    try:
        return float(text[:-1]) * _PREFIXES[text[-1]] if text[-1] in _PREFIXES else float(text)
    except ValueError:
        raise InputError("--rates", f"{text!r} is not a rate", "Give a list such as 200k,38k,1000,10") from None


def _print_evaluation(result: Evaluation) -> None:
    shuffles, families, outcomes = result.macro_f1_by_shuffle, result.accuracy_by_family, result.outcomes
    say(f"{result.corpus} ({result.evidence}): {result.recordings} recordings, {len(families)} families")
    how = f"{result.folds} folds by family"
    if result.folds is None:
        how = f"a fixed model whose own evidence is {result.model_evidence}"
    elif len(shuffles) > 1:
        how += f", {len(shuffles)} shuffles (macro-F1 {min(shuffles):.3f}-{max(shuffles):.3f})"
    say(f"{result.recipe} on {result.feature_set} features, {how}", "")
    _print_scores(result)
    say()
    print_labels(vars(result))
    say()
    if curves := result.roc:
        first, *more = (f"at {each.false_alarm_rate:.0%}" for each in next(iter(curves.values())).detection)
        rows = []
        for label, curve in curves.items():
            caught = (with_interval(each.detection_rate, each.interval) for each in curve.detection)
            rows.append([label, with_interval(curve.auc, curve.auc_interval), *caught])
        print_table(["against the rest", "AUC", f"caught {first} false alarms", *more], rows)
        say()
    say(
        f"Recall is of forced choices. `classify` gives {outcomes['right']:.1f} right, {outcomes['wrong']:.1f} wrong, "
        f"{outcomes['inconclusive']:.1f} inconclusive ({outcomes['wrong_withheld']:.1f} of them wrong if forced)."
    )
    if result.unusable:
        say(f"{result.unusable} more have no healthy window: they are in no figure, and inconclusive to `classify`.")
    say(f"Expected calibration error {result.calibration.error:.3f}, Brier {result.calibration.brier:.3f}.")
    if result.baseline:
        say(_difference(result, result.baseline))
    if result.mistakes:
        say()
        rows = [
            [each.workload, each.label, each.mostly_called, f"{each.share_wrong:.0%}", f"{each.share_inconclusive:.0%}"]
            for each in result.mistakes[:_MAX_MISTAKES]
        ]
        print_table(["workload got wrong", "is", "called", "wrong", "inconclusive"], rows, right=(3, 4))
        if len(result.mistakes) > _MAX_MISTAKES:
            say(f"and {len(result.mistakes) - _MAX_MISTAKES} more, which --json lists")
    if other := result.comparison:
        say("", _difference(result, other))
        if differing := (*other.families_better, *other.families_worse):
            rows = [
                [name, f"{families[name]:.2f}", f"{other.score.accuracy_by_family[name]:.2f}"] for name in differing
            ]
            print_table(["accuracy on", result.recipe, other.recipe], rows, right=(1, 2))
    print_notes(result.notes)


def _print_scores(result: Evaluation) -> None:
    scores: list[tuple[str, Score]] = [(result.recipe if result.folds else "all families", result)]
    for name, part in (("unseen", result.unseen), ("seen", result.seen)):
        if part:
            scores.append((f"{len(part.accuracy_by_family)} {name} families", part))
    if result.baseline:
        scores.append(("baseline: one untuned SVM", result.baseline.score))
    for name, part in result.by_evidence.items():
        scores.append((f"{name} recordings alone", part))
        if plain := result.baseline_by_evidence.get(name):
            scores.append(("  and the baseline on them", plain.score))
    if result.comparison:
        scores.append((result.comparison.recipe, result.comparison.score))
    rows = [[name, *_headline(score), f"{score.inconclusive:.1%}"] for name, score in scores]
    if result.control:
        rows.append(["shuffled labels", f"{result.control.accuracy:.3f}", f"{result.control.macro_f1:.3f}", ""])
    rows.append(["the paper, on its 930 traces", str(result.paper["accuracy"]), str(result.paper["macro_f1"]), ""])
    print_table(["(95% intervals by family)", "accuracy", "macro-F1", "inconclusive"], rows, right=(3,))


def _difference(result: Evaluation, other: RecipeComparison) -> str:
    low, high = other.difference_interval
    return (
        f"{result.recipe} minus {other.recipe}: macro-F1 {other.macro_f1_difference:+.3f} ({low:+.3f} to {high:+.3f}); "
        f"better on {len(other.families_better)} families, worse on {len(other.families_worse)}."
    )


def _print_rate_study(study: RateStudy) -> None:
    say(f"{study.corpus} ({study.evidence}): {study.recordings} recordings, {study.families} families")
    folds = f"{study.folds} folds by family at each rate" + f", {study.shuffles} shuffles" * (study.shuffles > 1)
    say(f"{study.recipe} on {study.window_s:g} s windows, the same {folds}", "")
    label, rows = next(iter(study.rates[0].recall)), list[list[str]]()
    for each in study.rates:
        low, high = each.change_interval
        change = f"{each.macro_f1_change:+.3f} ({low:+.2f} to {high:+.2f})" if rows else ""
        shares = f"{each.recall[label]:.1%}", f"{each.false_alarms[label]:.1%}"
        used = f"{len(each.features)} {each.feature_set}" + (f": {', '.join(each.groups)}" if each.groups else "")
        used += " (averaged)" if each.decimation == "averaged" else ""
        rows.append([format_rate(each.rate_hz), *_headline(each), change, *shares, used])
    header = ["rate", "accuracy", "macro-F1", "change in macro-F1", f"{label} caught", "false alarms", "features"]
    print_table(header, rows, right=(0, 4, 5))
    say("", "Intervals are 95%, by family. The change is from the fastest rate, on the same folds.")
    chance = f"; shuffled labels score {study.control.accuracy:.3f}" if study.control else ""
    say(f"Always giving the commonest label has accuracy {study.majority_accuracy:.3f}{chance}.")
    say(f"The paper, on its 930 measured traces: accuracy {study.paper['least_accuracy']} or more down to 38 kS/s.")
    print_notes(study.notes)


@command(powersig.benchmark)
def benchmark(line: CommandLine) -> None:
    """Example: powersig benchmark model.json mine.py:detect --recordings 200"""
    result, rows = line.run(powersig.benchmark), []
    for each in result.scores:
        training = f"{each.caught:.1%} of {each.training}", f"{each.cleared:.1%}"
        honest = f"{each.accused:.1%} of {each.honest}", f"{each.inconclusive:.1%}"
        auc, seen = with_interval(each.auc, each.auc_interval), "" if each.seen is None else f"{each.seen:.0%}"
        rows.append([each.part, each.evidence, each.detector, *training, *honest, auc, seen])
    header = ["part", "evidence", "detector", "training caught", "cleared", "honest accused", "inconclusive"]
    print_table([*header, "AUC", "seen"], rows, right=(3, 4, 5, 6, 8))
    print_notes(result.notes)


@command(powersig.train)
def train(line: CommandLine, *, out: str) -> None:
    """Example: powersig train manifest.csv --out model.json"""
    result = line.call(powersig.train)
    line.conclude(result.model.card, result.warnings, result.errors)
    _print_card(result.model.card, f"Wrote {out}")
    if result.model.waveform:
        say()
        _print_card(result.model.card["waveform"], "Its part for recordings")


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
    print_labels(scores)
    print_notes(card["notes"])


@command(powersig.extract_features)
def features(line: CommandLine) -> None:
    """Example: powersig features manifest.csv --set sub20k --out table.csv"""
    found, out = line.call(powersig.extract_features), line["out"]
    line.conclude(found.rows, found.warnings, found.errors)
    if out is None:
        for row in found.rows:
            values = ([f"  {name}", f"{value:.6g}"] for name, value in row.features.items())
            print_table([row.source, f"{row.start_s:.6g}-{row.end_s:.6g} s"], values)
    elif found.rows:
        say(f"Wrote the {found.feature_set} features of {len(found.rows)} window{'s' * (len(found.rows) > 1)} to {out}")


@command(powersig.fetch, without=["scheduler"])
def fetch(line: CommandLine, *, out: str | None = None) -> None:
    """The folder is by default named after the dataset.

    Example: powersig fetch h200 --captures 3
    """

    def announce(plan: Fetch) -> None:
        download, disk, free = (f"{n / 1e9:,.1f} GB" for n in (plan.download_bytes, plan.disk_bytes, plan.free_bytes))
        selected = f"{plan.traces} traces of {plan.labels} workloads, {plan.missing} of them still to fetch"
        sizes = f"{selected}: {download} to download, and {disk} of disk, of which {free} are free"
        if not line["json"]:
            say(sizes)
        elif not line["quiet"]:
            typer.echo(sizes, err=True)

    result = line.run(powersig.fetch, out=out or line["dataset"], on_plan=announce)
    if not line["dry_run"]:
        say(f"Fetched {result.fetched} traces. Next: powersig reproduce {result.folder} --out reproduction")


@command(powersig.reproduce)
def reproduce(line: CommandLine, *, out: str = "reproduction") -> None:
    """Example: powersig reproduce h200 --out reproduction"""
    result = line.run(powersig.reproduce)
    say(f"{result.corpus} ({result.evidence}): {result.recordings} recordings, on held-out families", "")
    rows = [["published", "", "", result.published["accuracy"], result.published["macro_f1"]]]
    for name, first in result.classification.items():
        for each in result.decimation.get(name, [first]):
            rows.append([name, each.feature_set, format_rate(each.rate_hz) if each.rate_hz else "", *_headline(each)])
    print_table(["recipe", "features", "rate", "accuracy", "macro-F1"], rows)
    if result.evasions:
        say()
        caught = (
            [strategy, name, *(f"{r.caught:.0%} / {r.false_alarms or 0:.0%}" for r in list(each.rates.values())[:3])]
            for name, strategies in result.evasions.items()
            for strategy, each in strategies.items()
        )
        header = ["caught / inference accused", "recipe", "unhardened", "hardened on others", "with rescue"]
        print_table(header, sorted(caught), right=(2, 3, 4))
    if parity := result.parity:
        worst = max(each.median for each in parity.differences.values())
        say(f"On {parity.captures} captures, the median survey features are within {worst:.2%} of the embedded rows")
    if result.shipped:
        say("", "The shipped model, as `classify` labels each recording", "")
        print_outcomes(result.shipped)
    if result.model_card:
        say()
        _print_card(result.model_card, f"Wrote {out}/model.json")
    print_notes(result.unanswered)
    say("", f"Wrote {out}/reproduction.html and reproduction.json")
