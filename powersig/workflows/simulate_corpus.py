"""`simulate corpus`, `simulate sweep` and `simulate world`: write a labelled corpus of simulated recordings."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from powersig.corpus.simulated import (
    SECONDS,
    Sampler,
    SimulatedCorpus,
    choose_jobs,
    disguise_sampler,
    protect_manifest,
    sweep_takes,
    takes_of,
    with_costs,
    world_sampler,
)
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.parallel import Progress
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.planning import DEFAULT_SECONDS

SWEEP_RECORDINGS = 1500
WORLD_RECORDINGS = 14_000
DISGUISE_RECORDINGS = 3000
_MOST_RECORDINGS = 1_000_000
_CAPTURES, _SMALL_CAPTURES = 10, 2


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
    known = load_catalog(catalog)
    board, seconds = known.gpu(gpu), DEFAULT_SECONDS if seconds is None else seconds
    captures = (_SMALL_CAPTURES if small else _CAPTURES) if captures is None else captures
    if captures < 1 or seed < 0:
        raise InputError("--captures" if captures < 1 else "--seed", "is too low", "Give a positive whole number")
    planned, warnings = choose_jobs(known, board, workloads, families, evasions, small=small)
    takes = takes_of(planned, board, captures, seed, varied=varied, seconds=seconds, instrument=sensor, rate_hz=rate_hz)
    takes[0].trace()  # this checks the options before the long part
    protect_manifest(Path(out, "manifest.csv"))
    return Sampler.of(with_costs(takes, jobs, progress), warnings).write(out, feature_set, jobs, progress)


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
    _check_draws(recordings, seed)
    return Sampler.of(sweep_takes(recordings, seed)).write(out, feature_set, jobs, progress)


def simulate_world(
    out: str | os.PathLike[str],
    *,
    recordings: int = WORLD_RECORDINGS,
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Simulate traced PyTorch programs, language models and scientific codes on random hosts, GPUs and probes.

    Each recording takes 2 MB. With `feature_set`, no samples are written, and the folder's manifest.csv is a feature
    table. It needs the `torch` extra.
    """
    _check_draws(recordings, seed)
    chosen = None if feature_set is None else get_feature_set(feature_set)
    if chosen and (chosen.front_end.sensor != "probe" or chosen.window_s > SECONDS):
        raise InputError("--set", f"{chosen.name} does not suit {SECONDS:g} s from a probe", "Choose survey+structure")
    if not (find_spec("torch") and find_spec("transformers")):
        mend = 'In the powersig checkout, run: pip install ".[torch]"'
        raise InputError("simulate world", "needs the torch extra, which is not installed", mend)
    return world_sampler(recordings, seed).write(out, chosen, jobs, progress)


def simulate_disguises(
    out: str | os.PathLike[str],
    *,
    recordings: int = DISGUISE_RECORDINGS,
    near: Sequence[str | os.PathLike[str] | Evasion] = (),
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Simulate language models of random shape under random disguises, or under ones `near` those that are given.

    Two thirds are training. The others are inference under the same disguises, as a control. `harden` learns from them.
    """
    _check_draws(recordings, seed)
    sampler = disguise_sampler(recordings, seed, [parse_disguise(each) for each in near])
    return sampler.write(out, feature_set, jobs, progress)


def _check_draws(recordings: int, seed: int) -> None:
    if not 1 <= recordings <= _MOST_RECORDINGS:
        raise InputError("--recordings", f"{recordings} is out of range", f"Give 1 to {_MOST_RECORDINGS:,}")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")
