"""`simulate`: make a recording of a workload or of a real kernel timeline."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path

from powersig.corpus.simulated import compact
from powersig.errors import InputError
from powersig.formats import write_trace
from powersig.simulation.catalog import load_catalog
from powersig.simulation.disguise import Disguise, parse_disguise
from powersig.simulation.evasions import Evasion
from powersig.simulation.jobs import WORKLOADS, Job, render
from powersig.simulation.language_model import MODEL_WORKLOADS, TRAINING_WORKLOADS
from powersig.simulation.replay import replay_of
from powersig.simulation.timeline_files import read_events
from powersig.trace import Evidence, Sensor, Trace

DEFAULT_SECONDS = 5.0
DEFAULT_FAMILY = "llama8b"
_LONGEST_WHOLE_S = 3600.0
_TOKENS = (1, 1 << 24)
_RANGES = {
    "--batch": _TOKENS,
    "--sequence": _TOKENS,
    "--pause": (0, 3600),
    "--request-rate": (0.001, 1e6),
    "--prompt-tokens": _TOKENS,
    "--answer-tokens": _TOKENS,
}
_TRAFFIC = ("--request-rate", "--prompt-tokens", "--answer-tokens")


@dataclass(frozen=True)
class Simulation:
    """What was simulated. `trace` streams its samples, whether or not they were written to `path`.

    A timeline has no `label` or `family`. It is `looped` if it was too short, and `steps` of it are repeated.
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


def simulate(
    workload: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    family: str | None = None,
    evasion: str | os.PathLike[str] | Evasion | Disguise | None = None,
    batch: int | None = None,
    sequence: int | None = None,
    pause_s: float | None = None,
    request_rate_hz: float | None = None,
    prompt_tokens: int | None = None,
    answer_tokens: int | None = None,
    gpu: str = "h200",
    catalog: str | os.PathLike[str] | None = None,
    sensor: str = "coil",
    seconds: float | None = None,
    rate_hz: float | None = None,
    seed: int = 0,
) -> Simulation:
    """Simulate what a sensor (coil, clamp or meter) would record of a built-in workload or a timeline file.

    `catalog` names a TOML file with further models and GPUs. `seconds` defaults to 5, or to all of a longer timeline.
    `evasion` disguises training: `dilute`, `dilute:decoys=4+jitter`, a recipe file or an `Evasion` of your own.
    The GPU idles for `pause_s` before every step of a model. `serving` takes `request_rate_hz`, and the mean lengths
    `prompt_tokens` and `answer_tokens`.
    """
    known, name = load_catalog(catalog), os.fspath(workload)
    board = known.gpu(gpu)
    job, steps, warnings = None, None, tuple[str, ...]()
    if name not in WORKLOADS and not os.path.lexists(name):
        raise InputError(
            name, "is neither a workload nor a file", f"Choose from {', '.join(WORKLOADS)}, or name a timeline"
        )
    numbers = (batch, sequence, pause_s, request_rate_hz, prompt_tokens, answer_tokens)
    given = {option: value for option, value in zip(_RANGES, numbers, strict=True) if value is not None}
    _check_options(name, given, family)
    disguise = None if evasion is None else parse_disguise(evasion)
    if disguise is not None:
        if name not in TRAINING_WORKLOADS:
            raise InputError("--evasion", f"does not apply to {name}", f"Disguise {', '.join(TRAINING_WORKLOADS)}")
        if disguise.workload not in (None, name):
            warnings += (f"{evasion} is a disguise for {disguise.workload}, which is simulated in place of {name}",)
            name = disguise.workload or name
    if name in WORKLOADS:
        job = Job(name, name)
        if name in MODEL_WORKLOADS:
            family = family or DEFAULT_FAMILY
            job = Job(
                name,
                family,
                known.model(family),
                batch,
                sequence or Job.sequence,
                disguise=disguise,
                pause_s=pause_s or 0.0,
                request_rate_hz=request_rate_hz,
                prompt_tokens=prompt_tokens,
                answer_tokens=answer_tokens,
            )
        scheduler, seconds = job.scheduler(board), DEFAULT_SECONDS if seconds is None else seconds
    else:
        if out is not None and os.path.realpath(out) == os.path.realpath(name):
            raise InputError(out, "is the timeline itself", "Write to another file")
        events = read_events(name)
        span_s = float(events.end_s.max())
        if seconds is None:
            if span_s > _LONGEST_WHOLE_S:
                raise InputError(
                    name, f"spans {span_s:,.0f} s", "Check that its times are microseconds, or give --seconds"
                )
            seconds = max(math.floor(span_s * 1000) / 1000, DEFAULT_SECONDS)
        replay = replay_of(events, seconds)
        scheduler, steps, warnings = replay.scheduler, replay.steps, tuple(f"{name}: {w}" for w in events.warnings)
        if steps is not None:
            what = f"its {steps} whole steps are" if steps > 1 else "its one step is"
            rest = f", leaving out {replay.left_out:,} of its events" if replay.left_out else ""
            warnings += (f"{name}: spans {span_s:.3g} s, so {what} looped{rest}; real work is less regular",)
    kept, board = (job.throughput_kept(board), job.board(board)) if job else (None, board)
    trace = render(
        scheduler, board, seconds=seconds, instrument=sensor, rate_hz=rate_hz, seed=seed, source=name, recorded=not job
    )
    what = f"{job.family} {name}" if job and job.shape else Path(name).name + (", looped" if steps else "")
    what += f" under {disguise}" if disguise and disguise.moves else ""
    trace = replace(trace, origin=f"simulated: {what}, {gpu}, seed {seed}")
    if out is not None:
        write_trace(compact(trace), out)
    return Simulation(
        path=None if out is None else os.fspath(out),
        workload=name,
        label=job.label if job else None,
        family=job.family if job else None,
        evasion=None if disguise is None else str(disguise),
        throughput_kept=kept,
        gpu=gpu,
        sensor=trace.sensor,
        unit=trace.unit,
        rate_hz=trace.rate_hz,
        seconds=seconds,
        samples=round(seconds * trace.rate_hz),
        seed=seed,
        looped=steps is not None,
        steps=steps,
        evidence="simulated",
        warnings=warnings,
        trace=trace,
    )


def _check_options(workload: str, numbers: dict[str, float], family: str | None) -> None:
    """Refuse the options that a workload would ignore, and numbers that are out of range."""
    for option in [*numbers, *(["--family"] if family is not None else [])]:
        if option in _TRAFFIC and workload != "serving":
            raise InputError(option, f"does not apply to {workload}", "Leave it out, or simulate serving")
        if workload not in MODEL_WORKLOADS:
            raise InputError(option, f"does not apply to {workload}, which runs no model of powersig's", "Leave it out")
    if {"--sequence", "--prompt-tokens"} <= set(numbers):
        raise InputError("--sequence", "and --prompt-tokens both give the length of a prompt", "Leave out one of them")
    for option, value in numbers.items():
        low, high = _RANGES[option]
        if not low <= value <= high:
            raise InputError(option, f"{value} is out of range", f"Give {low:,.10g} to {high:,.10g}")
