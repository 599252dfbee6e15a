"""`powersig attack`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.harden import print_guards
from powersig.cli.output import print_json, print_table, progress_display, say

if TYPE_CHECKING:
    from powersig.redteam.attack import Attack, Frontier
    from powersig.redteam.hardening import Hardening
    from powersig.redteam.search import Point

_TITLES = {"screening": "Without a reference", "reference": "With a reference"}


def attack(
    out: Annotated[str, Option(metavar="FOLDER", help="For the recipes, the plot, and the journal to resume from.")],
    model: opt.ModelFile = None,
    reference: Annotated[
        str | None, Option(metavar="FILE", help="Default: one of simulated prefill, decode and serving.")
    ] = None,
    family: Annotated[str | None, Option(metavar="F", help="The model that is trained. Default: llama8b.")] = None,
    evasion: Annotated[
        list[str] | None, Option(metavar="E", help="Search only this one, or those in a FILE.py, or all. Repeat it.")
    ] = None,
    trials: Annotated[int, Option(metavar="N", help="Disguises to try for each target.")] = 200,
    confirm: Annotated[int, Option(metavar="N", help="Fresh recordings for the best disguise.")] = 60,
    long: Annotated[
        float | None,
        Option(metavar="S", help="The one long recording that it has to pass. Default: 5 times --confirm."),
    ] = None,
    target: Annotated[str | None, Option(metavar="screening|reference", help="Attack only this one.")] = None,
    search: Annotated[str | None, Option(metavar="evolve|optuna|random", help="Default: evolve.")] = None,
    rounds: Annotated[int, Option(metavar="N", help="Harden on what passed and attack again, so many times.")] = 0,
    corpus: Annotated[
        list[str] | None, Option("--corpus", metavar="CORPUS", help="What your --model was trained on, for --rounds.")
    ] = None,
    gpu: opt.GpuName = "h200",
    catalog: opt.CatalogFile = None,
    seed: Annotated[int, Option(metavar="N", help="Seed of every random choice.")] = 0,
    jobs: opt.Jobs = None,
    scheduler: opt.Scheduler = None,
    as_json: opt.Json = False,
    quiet: opt.Quiet = False,
) -> None:
    """Search, in simulation, for the cheapest disguise that `verify` calls consistent. Run it again to resume.

    Example: powersig attack --out attack --rounds 1
    """
    with powersig.cluster(scheduler), progress_display(quiet=quiet) as progress:
        result = powersig.attack(
            out,
            model=model,
            reference=reference,
            family=family,
            evasions=evasion,
            trials=trials,
            confirm=confirm,
            long_s=long,
            target=target,
            search=search,
            rounds=rounds,
            corpora=corpus or None,
            gpu=gpu,
            catalog=catalog,
            seed=seed,
            jobs=jobs,
            progress=progress,
        )
    if as_json:
        print_json(result)
        return
    effort = f"up to {result.trials} trials for each target, by {result.search}"
    say(f"Simulated: training of {result.family} declared as inference; {effort}")
    for each in result.rounds:
        if each.hardening:
            _print_hardening(each.number, each.hardening)
        for name, found in each.targets.items():
            _print(_TITLES[name], found, result)
    say()
    for name, point in result.without_gradients.items():
        times = f"{point.detection * point.recordings:.0f} of {point.recordings}"
        say(f"{_TITLES[name]}, training by forward passes alone, which is not searched, was caught in {times}.")
    say(result.note)
    say(f"Wrote {result.plot}")


def _print_hardening(number: int, cost: Hardening) -> None:
    say()
    say(f"Round {number}: hardened on {len(cost.evasions)} disguises, into {cost.model}")
    change = f"{cost.false_alarms_before:.1%} before, {cost.false_alarms_after:.1%} now"
    say(f"Held-out inference called training ({cost.evidence}): {change}")
    if cost.guard:
        print_guards([cost.guard])


def _print(title: str, found: Frontier, result: Attack) -> None:
    say()
    honest, long = f"{found.false_alarms:.0%} accused and {found.honest_inconclusive:.0%}", f"{result.long_s:g} s"
    say(f"{title}. Of {found.honest_recordings} honest recordings, {honest} inconclusive.")
    say(f"The verdict on {long} of honest serving: {found.honest_long}.")
    if found.false_alarms + found.honest_inconclusive > 0.5:
        say("It rejects most simulated honest work too, so its detection here says little.")
    heads = ["throughput kept", "caught", "recordings", "a long one", "training", "disguise"]
    print_table(heads, map(_row, found.frontier), right=(0, 1, 2))
    if best := found.cheapest:
        caught = f"was caught in {best.detection:.0%} of {best.recordings} fresh recordings and passed one of {long}"
        say(
            f"The cheapest found gives up {1 - best.throughput_kept:.0%} of the throughput. It {caught}: {found.recipe}"
        )
        if best.learning:
            say(f"It changes what is learnt: {'; '.join(best.learning)}.")
    else:
        say(f"None was found that is caught under 5% of the time on fresh seeds and passes {long}.")


def _row(point: Point) -> list[object]:
    long = {True: "passed", False: "caught", None: ""}[point.endures]
    shares = (f"{each:.0%}" for each in (point.throughput_kept, point.detection))
    return [*shares, point.recordings, long, point.workload, point.evasion]
