"""The list that `--rates` takes, and a study over sample rates as text for a person."""

from __future__ import annotations

from typing import TYPE_CHECKING

from powersig.cli.output import print_table, say
from powersig.cli.score_text import print_notes, with_interval
from powersig.errors import InputError
from powersig.trace import format_rate

if TYPE_CHECKING:
    from powersig.evaluation.reproduction import RateScore, RateStudy

_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6}


def parse_rates(text: str, *, refused: dict[str, object]) -> list[float]:
    """Read `200k,38000,1`. `refused` holds the options that cannot go with it, None where they were not given."""
    for option, value in refused.items():
        if value is not None:
            raise InputError(option, "cannot go with --rates, which fits one recipe at each rate", "Leave out one")
    rates_hz = []
    for item in filter(None, (part.strip() for part in text.split(","))):
        try:
            rates_hz.append(float(item[:-1]) * _PREFIXES[item[-1]] if item[-1] in _PREFIXES else float(item))
        except ValueError:
            raise InputError("--rates", f"{item!r} is not a rate", "Give a list such as 200k,38k,1000,10") from None
    return rates_hz


def print_rate_study(study: RateStudy, *, saved_in: str | None) -> None:
    say(f"{study.corpus} ({study.evidence}): {study.recordings} recordings, {study.families} families")
    shuffles = f", {study.shuffles} shuffles" if study.shuffles > 1 else ""
    say(
        f"{study.recipe} on {study.window_s:g} s windows, the same {study.folds} folds by family at each rate{shuffles}"
    )
    say()
    label = next(iter(study.rates[0].recall))
    header = ["rate", "accuracy", "macro-F1", "change in macro-F1", f"{label} caught", "false alarms", "features"]
    print_table(header, (_row(each, label, each is study.rates[0]) for each in study.rates), right=(0, 4, 5))
    say()
    say("Intervals are 95%, by family. The change is from the fastest rate, on the same folds.")
    chance = f"; shuffled labels score {study.control.accuracy:.3f}" if study.control else ""
    say(f"Always giving the commonest label has accuracy {study.majority_accuracy:.3f}{chance}.")
    say(f"The paper, on its 930 measured traces: accuracy {study.paper['least_accuracy']} or more down to 38 kS/s.")
    print_notes(study.notes)
    if saved_in is not None:
        say()
        say(f"Saved rates.png, rates.csv and rates.json in {saved_in}")


def _row(score: RateScore, label: str, is_fastest: bool) -> list[str]:
    low, high = score.change_interval
    groups = f": {', '.join(score.groups)}" if score.groups else ""
    return [
        format_rate(score.rate_hz),
        with_interval(score.accuracy, score.intervals["accuracy"]),
        with_interval(score.macro_f1, score.intervals["macro_f1"]),
        "" if is_fastest else f"{score.macro_f1_change:+.3f} ({low:+.2f} to {high:+.2f})",
        f"{score.recall[label]:.1%}",
        f"{score.false_alarms[label]:.1%}",
        f"{len(score.features)} {score.feature_set}{groups}"
        + (" (averaged)" if score.decimation == "averaged" else ""),
    ]
