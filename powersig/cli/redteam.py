"""`redteam`, `attack` and `harden`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import powersig
from powersig.cli.commands import CommandLine, command
from powersig.cli.output import print_notes, print_table, say
from powersig.cli.research import print_outcomes

if TYPE_CHECKING:
    from powersig.redteam.attack import Frontier
    from powersig.redteam.hardening import Guard

_TESTS = {
    "unhardened": "unhardened",
    "held_out": "hardened on the others",
    "with_rescue": "  and with the rescue rule",
    "hardened": "hardened on it too",
    "signature": "signature check",
}
_COSTS = {"corpus": "from the corpus", "counted": "counted in simulation"}
_TARGETS = {"screening": "Without a reference", "reference": "With a reference"}


@command(powersig.red_team)
def redteam(line: CommandLine) -> None:
    """Example: powersig redteam"""
    result = line.run(powersig.red_team)
    if found := result.model:
        say(f"{result.corpus} ({result.evidence}): a fixed model whose own evidence is {found.model_evidence}", "")
        print_outcomes(found)
        print_notes(result.notes)
        return
    say(f"{result.corpus} ({result.evidence}): {result.recipe} on {result.feature_set} features")
    repeats = f", {result.shuffles} shuffles" if result.shuffles > 1 else ""
    say(f"{result.folds} folds by family{repeats}. In brackets: 95% bounds by family.", "")
    rows, costs = [], []
    for name, each in result.strategies.items():
        for test, rate in each.rates.items():
            detector = _TESTS[test] + " *" * (test == "with_rescue" and each.rescue_designed_on_it)
            shares = _share(rate.caught, rate.interval), _share(rate.false_alarms, rate.false_alarm_interval)
            pair = ""
            if plain := each.baseline.get(test):
                pair = f"{plain.caught:.0%} / " + ("-" if plain.false_alarms is None else f"{plain.false_alarms:.0%}")
            rows.append([name if test == "unhardened" else "", detector, *shares, pair, _span(each.paper.get(test))])
        kept = f"{each.throughput_kept:.0%}, {_COSTS[each.throughput_source]}" if each.throughput_source else "unknown"
        published = _span(each.paper.get("throughput_kept"))
        costs.append([name, each.evidence, each.families, f"{each.inconclusive:.0%}", kept, published])
    print_table(["strategy", "detector", "caught", "inference accused", "baseline", "paper"], rows, right=(2, 3, 4, 5))
    if any(each.baseline for each in result.strategies.values()):
        say("baseline: caught / accused by one untuned SVM that learns from the same recordings")
    if any(each.rescue_designed_on_it for each in result.strategies.values()):
        say("* designed after looking at this strategy")
    say()
    print_table(["strategy", "evidence", "families", "inconclusive", "throughput kept", "paper"], costs, right=(2, 3))
    print_notes(result.notes)


def _share(value: float | None, bounds: tuple[float, float] | None) -> str:
    return "-" if value is None or bounds is None else f"{value:.0%} ({_span(bounds)})"


def _span(bounds: tuple[float, float] | None) -> str:
    return f"{100 * bounds[0]:.0f}-{bounds[1]:.0%}" if bounds else ""


@command(powersig.attack)
def attack(line: CommandLine) -> None:
    """Example: powersig attack --out attack --rounds 1"""
    result = line.run(powersig.attack)
    effort = f"up to {result.trials} trials for each target, by {result.search}"
    say(f"Simulated: training of {result.family} declared as inference; {effort}")
    for each in result.rounds:
        if cost := each.hardening:
            say("", f"Round {each.number}: hardened on {len(cost.evasions)} disguises, into {cost.model}")
            change = f"{cost.false_alarms_before:.1%} before, {cost.false_alarms_after:.1%} now"
            say(f"Held-out inference called training ({cost.evidence}): {change}")
            if cost.guard:
                _print_guards([cost.guard])
        for name, found in each.targets.items():
            _print_frontier(_TARGETS[name], found, f"{result.long_s:g} s")
    say()
    for name, point in result.without_gradients.items():
        times = f"{point.detection * point.recordings:.0f} of {point.recordings}"
        say(f"{_TARGETS[name]}, training by forward passes alone, which is not searched, was caught in {times}.")
    say(result.note, f"Wrote {result.plot}")


def _print_frontier(title: str, found: Frontier, long: str) -> None:
    honest = f"{found.false_alarms:.0%} accused and {found.honest_inconclusive:.0%} inconclusive"
    say("", f"{title}. Of {found.honest_recordings} honest recordings, {honest}.")
    say(f"The verdict on {long} of honest serving: {found.honest_long}.")
    if found.false_alarms + found.honest_inconclusive > 0.5:
        say("It rejects most simulated honest work too, so its detection here says little.")
    outcomes = {True: "passed", False: "caught", None: ""}
    rows = (
        [f"{p.throughput_kept:.0%}", f"{p.detection:.0%}", p.recordings, outcomes[p.endures], p.workload, p.evasion]
        for p in found.frontier
    )
    print_table(["throughput kept", "caught", "recordings", "a long one", "training", "disguise"], rows, right=range(3))
    best, same = found.cheapest, found.unchanged
    if best is None:
        say(f"None was found that is caught under 5% of the time on fresh seeds and passes {long}.")
        return
    caught = f"was caught in {best.detection:.0%} of {best.recordings} fresh recordings and passed one of {long}"
    say(f"The cheapest found {_price(best.throughput_kept)}. It {caught}: {found.recipe}")
    if best.learning:
        price = (
            f"the cheapest found {_price(same.throughput_kept)}: {found.unchanged_recipe}" if same else "none passed"
        )
        say(
            f"It changes what is learnt: {'; '.join(best.learning)}.", f"With each update's learning unchanged, {price}"
        )
    else:
        say("It leaves each update's learning unchanged.")


def _price(kept: float) -> str:
    return f"keeps {kept:.0%} of the throughput and gives up {1 - kept:.0%}"


@command(powersig.harden)
def harden(line: CommandLine, *, out: str) -> None:
    """Example: powersig harden disguises world --guard sweep --out model.json"""
    result = line.call(powersig.harden)
    line.conclude(result.model.card["waveform"], result.warnings, result.errors)
    say(f"Wrote {out}. To spare honest work, the odds of its new gate are divided by {result.handicap:g}.")
    _print_guards(result.guards)


def _print_guards(guards: Iterable[Guard]) -> None:
    rows = []
    for each in guards:
        shares = each.accused_before, each.accused_after, each.cleared_before, each.cleared_after
        rows.append([each.corpus, each.recordings, *(f"{share:.1%}" for share in shares)])
    header = ["held-out honest work", "recordings", "accused before", "now", "labelled rightly before", "now"]
    print_table(header, rows, right=range(1, 6))
