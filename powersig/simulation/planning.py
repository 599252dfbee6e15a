"""Turn what a user asks to simulate into work for a GPU: a built-in job, their own model or a timeline."""

import math
import os
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from powersig.errors import InputError
from powersig.simulation.catalog import Catalog
from powersig.simulation.disguise import Disguise, parse_disguise
from powersig.simulation.evasions import Evasion
from powersig.simulation.jobs import WORKLOADS, Job, Scheduler
from powersig.simulation.language_model import MODEL_WORKLOADS, TRAINING_WORKLOADS
from powersig.simulation.own_model import require_memory, trace_own
from powersig.simulation.programs.loops import PROGRAM_WORKLOADS, program_scheduler
from powersig.simulation.replay import replay_of
from powersig.simulation.specs import Gpu
from powersig.simulation.timeline_files import read_events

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
class Work:
    """What is to run, on the GPU as it sets it up, and for how long if the caller does not say."""

    workload: str
    scheduler: Scheduler
    gpu: Gpu
    title: str
    label: str | None = None
    family: str | None = None
    throughput_kept: float | None = None
    evasion: str | None = None
    seconds: float = DEFAULT_SECONDS
    steps: int | None = None
    warnings: tuple[str, ...] = ()
    learning: tuple[str, ...] = ()


@dataclass(frozen=True)
class Sizes:
    """The numbers that a user gave for a model's workload, in the order of their options in `_RANGES`."""

    batch: int | None = None
    sequence: int | None = None
    pause_s: float | None = None
    request_rate_hz: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None


def plan_work(
    name: str,
    sizes: Sizes,
    catalog: Catalog,
    gpu: Gpu,
    *,
    family: str | None,
    model: object,
    evasion: str | os.PathLike[str] | Evasion | Disguise | None,
    seconds: float | None,
) -> Work:
    """`name` is a workload or a timeline's file. Whatever it would ignore is refused."""
    if name not in WORKLOADS and not os.path.lexists(name):
        raise InputError(
            name, "is neither a workload nor a file", f"Choose from {', '.join(WORKLOADS)}, or name a timeline"
        )
    given = {option: value for option, value in zip(_RANGES, astuple(sizes), strict=True) if value is not None}
    _check_options(name, given, family)
    if model is not None:
        _check_own_model(name, family, evasion)
        return _traced(model, name, gpu, sizes.batch, sizes.sequence, sizes.pause_s or 0.0)
    disguise = None if evasion is None else parse_disguise(evasion)
    if disguise is not None and name not in MODEL_WORKLOADS:
        raise InputError("--evasion", f"does not apply to {name}", f"Disguise {', '.join(MODEL_WORKLOADS)}")
    if name not in MODEL_WORKLOADS:
        return _built_in(Job(name, name), gpu) if name in WORKLOADS else _replayed(name, gpu, seconds)
    # Inference under a disguise is a control, and stays inference whatever training the disguise is for.
    needed = disguise.workload if disguise is not None and name in TRAINING_WORKLOADS else None
    family, workload = family or DEFAULT_FAMILY, needed or name
    if family not in catalog.models and os.path.lexists(family):
        raise InputError("--family", f"{family} is a path, and no family's name", "Give a config with --model")
    numbers = {field: value for field, value in vars(sizes).items() if value is not None}
    work = _built_in(Job(workload, family, catalog.model(family), disguise=disguise, **numbers), gpu)
    swapped = f"{evasion} is a disguise for {workload}, which is simulated in place of {name}"
    return work if workload == name else replace(work, warnings=(swapped,))


def _built_in(job: Job, gpu: Gpu) -> Work:
    title = f"{job.family} {job.workload}" if job.shape else job.workload
    title += f" under {job.disguise}" if job.disguise and job.disguise.moves else ""
    scheduler, evasion = job.scheduler(gpu), None if job.disguise is None else str(job.disguise)
    work, cost = (
        Work(job.workload, scheduler, job.board(gpu), title, job.label, job.family, None, evasion),
        job.cost(gpu),
    )
    return replace(work, throughput_kept=cost.throughput_kept, learning=cost.learning) if cost else work


def _traced(model: object, workload: str, gpu: Gpu, batch: int | None, sequence: int | None, pause_s: float) -> Work:
    own, label = trace_own(model, sequence=sequence, lora=workload == "lora"), PROGRAM_WORKLOADS[workload]
    require_memory(own.program, workload, gpu, trains=label == "training")
    scheduler = program_scheduler(own.program, workload, gpu, batch=batch or own.batch, pause_s=pause_s)
    return Work(workload, scheduler, gpu, f"traced {own.program.name} {workload}", label, own.program.family)


def _replayed(path: str, gpu: Gpu, seconds: float | None) -> Work:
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
    return Work(path, replay.scheduler, gpu, title, seconds=seconds, steps=steps, warnings=warnings)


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
