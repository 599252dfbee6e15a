"""What each simulated corpus holds: the paper's design or a choice like it, and the world."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from powersig.corpus.records import Tags
from powersig.corpus.simulated import PAPER_WORKLOADS, Bench, Take, plan_jobs
from powersig.corpus.simulated_folder import Design
from powersig.corpus.world import SECONDS, plan_world
from powersig.errors import InputError
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, Catalog
from powersig.simulation.disguise import Disguise, known_evasions, parse_disguise
from powersig.simulation.evasions import PAPER_EVASIONS, Evasion
from powersig.simulation.jobs import Job
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.simulation.specs import Gpu
from powersig.simulation.supply import RATE_HZ
from powersig.trace import Trace

# Every third of the paper's families, and every fourth of its kernels.
_SMALL_FAMILIES, _SMALL_KERNELS = PAPER_FAMILIES[::3], tuple(NON_AI_WORKLOADS)[::4]


def choose_jobs(
    catalog: Catalog,
    gpu: Gpu,
    workloads: Sequence[str] | None,
    families: Sequence[str] | None,
    evasions: Sequence[str | os.PathLike[str] | Evasion] | None,
    *,
    small: bool,
) -> tuple[list[Job], list[str]]:
    """Fill in the defaults and the names of groups that `simulate_corpus` describes. Also say what is left out."""
    if families is not None and list(families) == ["all"]:
        families = list(catalog.models)
    evasions = (() if workloads else PAPER_EVASIONS) if evasions is None else evasions
    groups = {
        "none": (),
        "non-ai": NON_AI_WORKLOADS,
        "paper": (*PAPER_WORKLOADS, *(_SMALL_KERNELS if small else NON_AI_WORKLOADS)),
    }
    planned, warnings = plan_jobs(
        catalog,
        list(dict.fromkeys(each for name in workloads or ["paper"] for each in groups.get(name, [name]))),
        list(dict.fromkeys(families or (_SMALL_FAMILIES if small else PAPER_FAMILIES))),
        gpu,
        _disguises(evasions),
    )
    if not planned and not warnings:
        raise InputError("--workloads", "leaves nothing to simulate", "Name a workload or an --evasion")
    if not planned:
        raise InputError("--family", f"nothing fits the GPU ({warnings[0]})", "Choose smaller models or a larger GPU")
    return planned, warnings


def _disguises(evasions: Sequence[str | os.PathLike[str] | Evasion]) -> list[Disguise]:
    named = [each for name in evasions if name != "none" for each in (known_evasions() if name == "all" else [name])]
    return list({str(each): each for each in map(parse_disguise, named) if each.moves}.values())


def with_costs(takes: list[Take], bench: Bench, jobs: int | None, progress: Progress | None) -> list[Take]:
    """Give each disguised take the share of throughput that it keeps."""
    disguised = {take.tags.workload: take.job for take in takes if take.job.disguise}
    calls = [(job, bench.gpu) for job in disguised.values()]
    kept = run_all(Job.throughput_kept, calls, task="Counting throughput", jobs=jobs, progress=progress)
    costs = dict(zip(disguised, kept, strict=True))
    return [replace(take, throughput_kept=costs.get(take.tags.workload)) for take in takes]


def bench_design(bench: Bench, takes: Sequence[Take]) -> Design:
    """A design of takes that share one bench."""
    return Design(
        [partial(_make, bench, take) for take in takes], len(takes), bench.trace(takes[0]).rate_hz, bench.seconds
    )


def _make(bench: Bench, take: Take) -> list[tuple[Tags, Trace]]:
    return [(take.tags, bench.trace(take))]


def world_design(recordings: int, seed: int) -> Design:
    """A design in which all but the label is drawn at random. Making it needs PyTorch."""
    makers = [lot.takes for lot in plan_world(recordings, seed)]
    return Design(makers, recordings, RATE_HZ, SECONDS, "{0.family}/{0.workload}.npy")
