"""`simulate corpus` and `simulate sweep`: write a labelled corpus of simulated recordings."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN
from powersig.corpus.simulated import PAPER_WORKLOADS, Bench, Take, plan_jobs, takes_of
from powersig.corpus.sweep import sweep_takes
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.formats import read_table, write_table
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import PAPER_FAMILIES, load_catalog
from powersig.simulation.disguise import Disguise, known_evasions, parse_disguise
from powersig.simulation.evasions import PAPER_EVASIONS, Evasion
from powersig.simulation.jobs import Job
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.trace import Evidence
from powersig.workflows.simulate import DEFAULT_SECONDS

SWEEP_RECORDINGS = 1500
_MOST_RECORDINGS = 1_000_000
_CAPTURES, _SMALL_CAPTURES = 10, 2
# Every third of the paper's families, and every fourth of its kernels.
_SMALL_FAMILIES, _SMALL_KERNELS = PAPER_FAMILIES[::3], tuple(NON_AI_WORKLOADS)[::4]


@dataclass(frozen=True)
class SimulatedCorpus:
    """What was written. The folder, or its manifest, is a corpus."""

    path: str
    manifest: str
    recordings: int
    labels: Mapping[str, int]
    strategies: Mapping[str, int]
    families: tuple[str, ...]
    rate_hz: float
    seconds: float
    feature_set: str | None
    evidence: Evidence
    warnings: tuple[str, ...]


def simulate_corpus(
    out: str | os.PathLike[str],
    *,
    small: bool = False,
    varied: bool = False,
    workloads: Sequence[str] | None = None,
    families: Sequence[str] | None = None,
    evasions: Sequence[str | os.PathLike[str] | Evasion] | None = None,
    captures: int | None = None,
    feature_set: str | FeatureSet | None = None,
    gpu: str = "h200",
    catalog: str | os.PathLike[str] | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Write the paper's design, 930 genuine recordings and 680 evasions, or with `small` 62 and 48.

    `families` may be `["all"]`. Among the `workloads`, `non-ai` stands for all 25, `paper` for the paper's and `none`
    for evasions alone.
    `evasions` may hold `all` or `none`; they default to the paper's four, or to none if `workloads` are given.
    `varied` makes non-AI loops differ far more than the paper's do. With `feature_set`, no samples are written, and
    the folder's manifest.csv is a feature table.
    """
    known, folder = load_catalog(catalog), Path(out)
    bench = Bench(known.gpu(gpu), DEFAULT_SECONDS if seconds is None else seconds, sensor, rate_hz)
    captures = (_SMALL_CAPTURES if small else _CAPTURES) if captures is None else captures
    if captures < 1 or seed < 0:
        raise InputError("--captures" if captures < 1 else "--seed", "is too low", "Give a positive whole number")
    if families is not None and list(families) == ["all"]:
        families = list(known.models)
    evasions = (() if workloads else PAPER_EVASIONS) if evasions is None else evasions
    groups = {
        "none": (),
        "non-ai": NON_AI_WORKLOADS,
        "paper": (*PAPER_WORKLOADS, *(_SMALL_KERNELS if small else NON_AI_WORKLOADS)),
    }
    planned, warnings = plan_jobs(
        known,
        list(dict.fromkeys(each for name in workloads or ["paper"] for each in groups.get(name, [name]))),
        list(dict.fromkeys(families or (_SMALL_FAMILIES if small else PAPER_FAMILIES))),
        bench.gpu,
        _disguises(evasions),
    )
    if not planned and not warnings:
        raise InputError("--workloads", "leaves nothing to simulate", "Name a workload or an --evasion")
    if not planned:
        raise InputError("--family", f"nothing fits the GPU ({warnings[0]})", "Choose smaller models or a larger GPU")
    takes = takes_of(planned, captures, seed, varied=varied)
    bench.trace(takes[0])  # this checks the options before anything is written
    protect_manifest(folder / "manifest.csv")
    return _write(out, bench, _with_costs(takes, bench, jobs, progress), feature_set, warnings, jobs, progress)


def simulate_sweep(
    out: str | os.PathLike[str],
    *,
    recordings: int = SWEEP_RECORDINGS,
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Simulate the catalog's language models on an H200, at batch 1-64, length 128-8,192 and pauses of 0-300 ms.

    With `feature_set`, no samples are written, and the folder's manifest.csv is a feature table.
    """
    check_draws(recordings, seed)
    protect_manifest(Path(out, "manifest.csv"))
    bench = Bench(load_catalog().gpu("h200"))
    return _write(out, bench, sweep_takes(recordings, seed), feature_set, (), jobs, progress)


def check_draws(recordings: int, seed: int) -> None:
    if not 1 <= recordings <= _MOST_RECORDINGS:
        raise InputError("--recordings", f"{recordings} is out of range", f"Give 1 to {_MOST_RECORDINGS:,}")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")


def _write(
    out: str | os.PathLike[str],
    bench: Bench,
    takes: list[Take],
    feature_set: str | FeatureSet | None,
    warnings: Sequence[str],
    jobs: int | None,
    progress: Progress | None,
) -> SimulatedCorpus:
    manifest = Path(out, "manifest.csv")
    chosen = None if feature_set is None else get_feature_set(feature_set)
    if chosen is None:
        _write_recordings(manifest, bench, takes, jobs, progress)
    else:
        recordings = run_all(
            bench.recording, [(t, chosen) for t in takes], task="Simulating", jobs=jobs, progress=progress
        )
        if bare := [each for each in recordings if not each.windows[0].features]:
            cause = f"gives no {chosen.name} features ({bare[0].windows[0].problem})"
            raise InputError(bare[0].source, cause, "Choose --seconds, --rate and --sensor to suit the set")
        write_feature_table(manifest, recordings, chosen)
    return SimulatedCorpus(
        path=os.fspath(out),
        manifest=os.fspath(manifest),
        recordings=len(takes),
        labels=dict(Counter(take.job.label for take in takes)),
        strategies=dict(Counter(take.tags.strategy for take in takes if take.job.disguise)),
        families=tuple(dict.fromkeys(take.job.family for take in takes)),
        rate_hz=bench.trace(takes[0]).rate_hz,
        seconds=bench.seconds,
        feature_set=chosen.name if chosen else None,
        evidence="simulated",
        warnings=tuple(warnings),
    )


def _disguises(evasions: Sequence[str | os.PathLike[str] | Evasion]) -> list[Disguise]:
    named = [each for name in evasions if name != "none" for each in (known_evasions() if name == "all" else [name])]
    return list({str(each): each for each in map(parse_disguise, named) if each.moves}.values())


def _with_costs(takes: list[Take], bench: Bench, jobs: int | None, progress: Progress | None) -> list[Take]:
    disguised = {take.tags.workload: take.job for take in takes if take.job.disguise}
    calls = [(job, bench.gpu) for job in disguised.values()]
    kept = run_all(Job.throughput_kept, calls, task="Counting throughput", jobs=jobs, progress=progress)
    costs = dict(zip(disguised, kept, strict=True))
    return [replace(take, throughput_kept=costs.get(take.tags.workload)) for take in takes]


def protect_manifest(manifest: Path) -> None:
    """A simulated corpus can be made again, and a measured one cannot."""
    if manifest.is_file():
        table = read_table(manifest, key_columns={"evidence"})
        if table is None or any(row["evidence"] != "simulated" for row in table.rows):
            raise InputError(manifest, "exists and lists more than simulated recordings", "Write to another folder")


def _write_recordings(
    manifest: Path, bench: Bench, takes: list[Take], jobs: int | None, progress: Progress | None
) -> None:
    # The manifest comes last, so that an interrupted run leaves no corpus that looks whole.
    if manifest.is_file():
        manifest.unlink()
    calls = [(take, manifest.parent.absolute() / f"{take.name}.npy") for take in takes]
    run_all(bench.write, calls, task="Simulating", jobs=jobs, progress=progress)
    rows = ({"path": f"{take.name}.npy", "evidence": "simulated", **take.tags.columns()} for take in takes)
    write_table(manifest, ["path", *TAG_COLUMNS, THROUGHPUT_COLUMN, "evidence"], rows)
