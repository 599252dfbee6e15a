"""Make simulated recordings and corpora."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from powersig.api import Names, PathName, check_output, check_range, documented
from powersig.errors import InputError
from powersig.parallel import Progress
from powersig.trace import Evidence, Sensor, Trace

if TYPE_CHECKING:
    from powersig.corpus.simulated import SimulatedCorpus
    from powersig.features.feature_set import FeatureSet
    from powersig.simulation.evasions.disguise import Disguise
    from powersig.simulation.evasions.interface import Evasion

_CAPTURES, _SMALL_CAPTURES = 10, 2
_SIMULATED = """
sensor : {coil, clamp, meter}
    What records the current.
seconds : float
    Default: 5, or all of a longer timeline.
rate_hz : float
    Default: 200000, or 10 for a meter. One seed gives the same current at every rate.
"""
_CORPUS = """
out : folder
    Gets the recordings, of 2 MB for each 5 s, and their manifest.csv.
recordings : int
    How many to draw.
feature_set : str or FeatureSet
    For any corpus: write no samples, and make its manifest.csv a table of these features.
"""


@dataclass(frozen=True)
class Simulation:
    """What was simulated. `trace` streams its samples, whether or not they were written to `path`.

    A timeline has no `label` or `family`. It is `looped` if it was too short, and `steps` of it are repeated.
    `learning` says how a disguise changes what is learnt.
    """

    path: str | None
    workload: str
    label: str | None
    family: str | None
    evasion: str | None
    throughput_kept: float | None
    gpu: str
    sensor: Sensor
    unit: str
    rate_hz: float
    seconds: float
    samples: int
    seed: int
    looped: bool
    steps: int | None
    evidence: Evidence
    warnings: tuple[str, ...]
    trace: Trace = field(repr=False, compare=False)
    learning: tuple[str, ...] = ()


@documented(_SIMULATED)
def simulate(
    workload: PathName,
    *,
    out: PathName | None = None,
    family: str | None = None,
    model: object = None,
    evasion: PathName | Evasion | Disguise | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    pause_s: float | None = None,
    request_rate_hz: float | None = None,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    gpu: str = "h200",
    catalog: PathName | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate a recording of a workload, of your own model or of a profiler's timeline.

    Parameters
    ----------
    workload : str or path
        prefill, decode, graph_decode, serving, full, accum, lora, ddp, a non-AI name, or a timeline file.
    out : file
        A .npy, .npz, .wav or .csv file.
    model : path, config, tuple or traced model
        Your own, in place of a `family`: a Hugging Face config, its file or its folder; a pair of a `torch.nn.Module`
        and example inputs; `file.py:name` for either; or what `trace_config` or `trace_model` returned. It needs the
        torch extra, and runs as prefill, decode, full, accum or lora.
    pause_s : float
        The host's pause before every step of a model.
    request_rate_hz : float
        A server's requests in a second. Default: enough for 70% of the slots.
    prompt_tokens, answer_tokens : int
        The mean length in a server. Default: 512 for a prompt, and 200 for an answer.

    Examples
    --------
    >>> powersig.simulate("lora", family="qwen8b", evasion="dilute", seconds=1).label
    'training'
    """
    from powersig.corpus.simulated import compact
    from powersig.formats import write_trace
    from powersig.simulation.catalog import load_catalog
    from powersig.simulation.hardware.supply import render
    from powersig.simulation.planning import WORKLOADS, plan_work

    known, name = load_catalog(catalog), os.fspath(workload)
    board = known.gpu(gpu)
    check_output(out, catalog, None if name in WORKLOADS else name)
    options = {"family": family, "model": model, "evasion": evasion, "batch": batch, "sequence": sequence}
    traffic = {"request_rate_hz": request_rate_hz, "prompt_tokens": prompt_tokens, "answer_tokens": answer_tokens}
    work = plan_work(name, {**options, **traffic, "pause_s": pause_s}, known, board, seconds)
    seconds = work.seconds if seconds is None else seconds
    trace = render(
        work.scheduler,
        work.gpu,
        seconds=seconds,
        instrument=sensor,
        rate_hz=rate_hz,
        seed=seed,
        source=work.workload,
        recorded=name not in WORKLOADS,
    )
    trace = replace(trace, origin=f"simulated: {work.title}, {gpu}, seed {seed}")
    if out is not None:
        write_trace(compact(trace), out)
    return Simulation(
        path=None if out is None else os.fspath(out),
        workload=work.workload,
        label=work.label,
        family=work.family,
        evasion=work.evasion,
        throughput_kept=work.throughput_kept,
        gpu=gpu,
        sensor=trace.sensor,
        unit=trace.unit,
        rate_hz=trace.rate_hz,
        seconds=seconds,
        samples=round(seconds * trace.rate_hz),
        seed=seed,
        looped=work.steps is not None,
        steps=work.steps,
        evidence="simulated",
        warnings=work.warnings,
        trace=trace,
        learning=work.learning,
    )


@documented(_SIMULATED, _CORPUS)
def simulate_corpus(
    out: PathName,
    *,
    small: bool = False,
    varied: bool = False,
    workloads: Names = None,
    families: Names = None,
    evasions: Sequence[PathName | Evasion] | None = None,
    captures: int | None = None,
    feature_set: str | FeatureSet | None = None,
    gpu: str = "h200",
    catalog: PathName | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Write a labelled corpus after the paper's design: 930 genuine recordings and 680 evasions.

    Parameters
    ----------
    small : bool
        110 recordings instead of 1,610.
    varied : bool
        Non-AI loops of any size and pace, and serving of other lengths.
    workloads : list of str
        Names, non-ai for all 25, paper (the default), or none for evasions alone.
    families : list of str
        Names, or all.
    evasions : str, path or Evasion, in a list
        Disguises, all or none. Default: the paper's four, or none if `workloads` are given.
    captures : int
        Of each workload.

    Examples
    --------
    >>> powersig.simulate_corpus("corpus", workloads=["sort"], captures=2, seconds=1, jobs=1).labels
    {'non-ai': 2}
    """
    from powersig.corpus.simulated import Sampler, choose_jobs, protect_manifest, takes_of, with_costs
    from powersig.simulation.catalog import load_catalog
    from powersig.simulation.planning import DEFAULT_SECONDS

    known = load_catalog(catalog)
    board, seconds = known.gpu(gpu), DEFAULT_SECONDS if seconds is None else seconds
    captures = (_SMALL_CAPTURES if small else _CAPTURES) if captures is None else captures
    check_range("--captures", captures, 1)
    check_range("--seed", seed, 0)
    planned, warnings = choose_jobs(known, board, workloads, families, evasions, small=small)
    takes = takes_of(planned, board, captures, seed, varied=varied, seconds=seconds, instrument=sensor, rate_hz=rate_hz)
    takes[0].trace()  # this checks the options before the long part
    protect_manifest(Path(out, "manifest.csv"))
    return Sampler.of(with_costs(takes, jobs, progress), warnings).write(out, feature_set, jobs, progress)


@documented(_CORPUS)
def simulate_sweep(
    out: PathName,
    *,
    recordings: int = 1500,
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Write a corpus of the catalog's language models on an H200: batch 1-64, length 128-8,192, pauses of 0-300 ms.

    Examples
    --------
    >>> powersig.simulate_sweep("sweep", recordings=2, feature_set="survey", jobs=1).recordings
    2
    """
    from powersig.corpus.simulated import Sampler, sweep_takes

    _check_draws(recordings, seed)
    return Sampler.of(sweep_takes(recordings, seed)).write(out, feature_set, jobs, progress)


@documented(_CORPUS)
def simulate_world(
    out: PathName,
    *,
    recordings: int = 26_000,
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Write a corpus of traced PyTorch programs, language models and scientific codes on random hosts, GPUs and probes.

    It needs the `torch` extra.

    Examples
    --------
    >>> powersig.simulate_world("world", feature_set="survey+structure").labels  # doctest: +SKIP
    """
    from powersig.corpus.simulated import SECONDS, world_sampler
    from powersig.features.registry import get_feature_set

    _check_draws(recordings, seed)
    chosen = None if feature_set is None else get_feature_set(feature_set)
    if chosen and (chosen.front_end.sensor != "probe" or chosen.window_s > SECONDS):
        raise InputError("--set", f"{chosen.name} does not suit {SECONDS:g} s from a probe", "Choose survey+structure")
    if not (find_spec("torch") and find_spec("transformers")):
        mend = 'In the powersig checkout, run: pip install ".[torch]"'
        raise InputError("simulate world", "needs the torch extra, which is not installed", mend)
    return world_sampler(recordings, seed).write(out, chosen, jobs, progress)


@documented(_CORPUS)
def simulate_disguises(
    out: PathName,
    *,
    recordings: int = 3000,
    near: Sequence[PathName | Evasion] = (),
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Write a corpus of language models of random shape under random disguises, for `harden` to learn from.

    Two thirds are training. The others are inference under the same disguises, as a control.

    Parameters
    ----------
    near : str, path or Evasion, in a list
        Draw the disguises near these.

    Examples
    --------
    >>> powersig.simulate_disguises("disguises", recordings=2, near=["dilute"], jobs=1).recordings
    2
    """
    from powersig.corpus.simulated import disguise_sampler
    from powersig.simulation.evasions.disguise import parse_disguise

    _check_draws(recordings, seed)
    sampler = disguise_sampler(recordings, seed, [parse_disguise(each) for each in near])
    return sampler.write(out, feature_set, jobs, progress)


def _check_draws(recordings: int, seed: int) -> None:
    check_range("--recordings", recordings, 1, 1_000_000)
    check_range("--seed", seed, 0)
