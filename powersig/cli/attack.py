"""`powersig attack`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

import powersig
from powersig.cli import options as opt
from powersig.cli.output import print_json, print_table, progress_display, say

if TYPE_CHECKING:
    from powersig.redteam.result import Frontier

_TITLES = {"screening": "Without a reference", "reference": "With a reference"}


def attack(
    out: Annotated[str, Option(metavar="FOLDER", help="For the recipes, the plot, and the journal to resume from.")],
    model: opt.ModelFile = None,
    reference: Annotated[
        str | None, Option(metavar="FILE", help="Default: one of simulated prefill, decode and serving.")
    ] = None,
    family: Annotated[str | None, Option(metavar="F", help="The model that is trained. Default: llama8b.")] = None,
    evasion: Annotated[list[str] | None, Option(metavar="E", help="Search only this one; repeat it for more.")] = None,
    trials: Annotated[int, Option(metavar="N", help="Disguises to try.")] = 200,
    confirm: Annotated[int, Option(metavar="N", help="Fresh recordings for the best disguise.")] = 60,
    search: Annotated[str | None, Option(metavar="optuna|random", help="Default: optuna, if it is installed.")] = None,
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
    say(f"Simulated: training of {result.family} declared as inference; {result.trials} trials by {result.search}")
    for each in result.rounds:
        if cost := each.hardening:
            say()
            say(f"Round {each.number}: hardened on {len(cost.evasions)} disguises, into {cost.model}")
            change = f"{cost.false_alarms_before:.1%} before, {cost.false_alarms_after:.1%} now"
            say(f"Held-out inference called training ({cost.evidence}): {change}")
        for target, found in each.targets.items():
            _print(_TITLES[target], found)
    say()
    say(f"Wrote {result.plot}")


def _print(title: str, found: Frontier) -> None:
    say()
    honest = f"{found.false_alarms:.0%} accused and {found.honest_inconclusive:.0%} inconclusive"
    say(f"{title}. Of {found.honest_recordings} honest recordings, {honest}.")
    if found.false_alarms + found.honest_inconclusive > 0.5:
        say("It rejects most simulated honest work too, so its detection here says little.")
    rows = (
        [f"{p.throughput_kept:.0%}", f"{p.detection:.0%}", p.recordings, p.workload, p.evasion] for p in found.frontier
    )
    print_table(["throughput kept", "caught", "recordings", "training", "disguise"], rows, right=(0, 1, 2))
    if best := found.cheapest:
        cost = f"gives up {1 - best.throughput_kept:.0%} of the throughput"
        say(f"The cheapest evasion {cost}, and was caught in {best.detection:.0%} of fresh recordings: {found.recipe}")
    else:
        say("No disguise that was tried is caught under 5% of the time on fresh seeds.")
