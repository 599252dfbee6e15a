"""`simulate`: make a recording of a workload, of your own model or of a real kernel timeline."""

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
from powersig.simulation.jobs import WORKLOADS, Job, Scheduler, render
from powersig.simulation.language_model import MODEL_WORKLOADS, TRAINING_WORKLOADS
from powersig.simulation.own_model import require_memory, trace_own
from powersig.simulation.programs.loops import PROGRAM_WORKLOADS, program_scheduler
from powersig.simulation.replay import replay_of
from powersig.simulation.specs import Gpu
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


@dataclass(frozen=True)
class _Work:
    """What is to run, on the GPU as it sets it up, and for how long if the caller does not say."""

    scheduler: Scheduler
    gpu: Gpu
    title: str
    label: str | None = None
    family: str | None = None
    throughput_kept: float | None = None
    seconds: float = DEFAULT_SECONDS
    steps: int | None = None
    warnings: tuple[str, ...] = ()


def simulate(
    workload: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    family: str | None = None,
    model: object = None,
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

    `model` is your own, in place of a `family`, and needs the torch extra: a Hugging Face config, its file or its
    folder; a pair of a `torch.nn.Module` and example inputs; `file.py:name` for either; or what `trace_config` or
    `trace_model` returned. It runs as prefill, decode, full, accum or lora.
    """
    known, name = load_catalog(catalog), os.fspath(workload)
    board = known.gpu(gpu)
    warnings = tuple[str, ...]()
    if name not in WORKLOADS and not os.path.lexists(name):
        raise InputError(
            name, "is neither a workload nor a file", f"Choose from {', '.join(WORKLOADS)}, or name a timeline"
        )
    numbers = (batch, sequence, pause_s, request_rate_hz, prompt_tokens, answer_tokens)
    given = {option: value for option, value in zip(_RANGES, numbers, strict=True) if value is not None}
    _check_options(name, given, family)
    if model is not None:
        _check_own_model(name, family, evasion)
    disguise = None if evasion is None else parse_disguise(evasion)
    if disguise is not None:
        if name not in TRAINING_WORKLOADS:
            raise InputError("--evasion", f"does not apply to {name}", f"Disguise {', '.join(TRAINING_WORKLOADS)}")
        if disguise.workload not in (None, name):
            warnings += (f"{evasion} is a disguise for {disguise.workload}, which is simulated in place of {name}",)
            name = disguise.workload or name
    if model is not None:
        work = _traced(model, name, board, batch, sequence, pause_s or 0.0)
    elif name in MODEL_WORKLOADS:
        family = family or DEFAULT_FAMILY
        if family not in known.models and os.path.lexists(family):
            raise InputError("--family", f"{family} is a path, and no family's name", "Give a config with --model")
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
        work = _built_in(job, board)
    elif name in WORKLOADS:
        work = _built_in(Job(name, name), board)
    elif out is not None and os.path.realpath(out) == os.path.realpath(name):
        raise InputError(out, "is the timeline itself", "Write to another file")
    else:
        work = _replayed(name, board, seconds)
    seconds = work.seconds if seconds is None else seconds
    trace = render(
        work.scheduler,
        work.gpu,
        seconds=seconds,
        instrument=sensor,
        rate_hz=rate_hz,
        seed=seed,
        source=name,
        recorded=name not in WORKLOADS,
    )
    trace = replace(trace, origin=f"simulated: {work.title}, {gpu}, seed {seed}")
    if out is not None:
        write_trace(compact(trace), out)
    return Simulation(
        path=None if out is None else os.fspath(out),
        workload=name,
        label=work.label,
        family=work.family,
        evasion=None if disguise is None else str(disguise),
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
        warnings=warnings + work.warnings,
        trace=trace,
    )


def _built_in(job: Job, gpu: Gpu) -> _Work:
    title = f"{job.family} {job.workload}" if job.shape else job.workload
    title += f" under {job.disguise}" if job.disguise and job.disguise.moves else ""
    return _Work(job.scheduler(gpu), job.board(gpu), title, job.label, job.family, job.throughput_kept(gpu))


def _traced(model: object, workload: str, gpu: Gpu, batch: int | None, sequence: int | None, pause_s: float) -> _Work:
    own, label = trace_own(model, sequence=sequence, lora=workload == "lora"), PROGRAM_WORKLOADS[workload]
    require_memory(own.program, workload, gpu, trains=label == "training")
    scheduler = program_scheduler(own.program, workload, gpu, batch=batch or own.batch, pause_s=pause_s)
    return _Work(scheduler, gpu, f"traced {own.program.name} {workload}", label, own.program.family)


def _replayed(path: str, gpu: Gpu, seconds: float | None) -> _Work:
    events = read_events(path)
    span_s = float(events.end_s.max())
    if seconds is None:
        if span_s > _LONGEST_WHOLE_S:
            raise InputError(path, f"spans {span_s:,.0f} s", "Check that its times are microseconds, or give --seconds")
        seconds = max(math.floor(span_s * 1000) / 1000, DEFAULT_SECONDS)
    replay = replay_of(events, seconds)
    steps, warnings = replay.steps, tuple(f"{path}: {warning}" for warning in events.warnings)
    if steps is not None:
        what = f"its {steps} whole steps are" if steps > 1 else "it is taken for one step and"
        rest = f", leaving out {replay.left_out:,} of its events" if replay.left_out else ""
        warnings += (f"{path}: spans {span_s:.3g} s, so {what} looped{rest}; real work is less regular",)
    title = Path(path).name + (", looped" if steps else "")
    return _Work(replay.scheduler, gpu, title, seconds=seconds, steps=steps, warnings=warnings)


def _check_own_model(workload: str, family: str | None, evasion: object) -> None:
    if workload not in PROGRAM_WORKLOADS:
        raise InputError("--model", f"does not apply to {workload}", f"Simulate {', '.join(PROGRAM_WORKLOADS)}")
    if family is not None:
        raise InputError("--family", "and --model both name the model", "Leave out one of them")
    if evasion is not None:
        raise InputError("--evasion", "does not apply to --model", "Describe the model's shape in a --catalog")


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
