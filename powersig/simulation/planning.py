"""Turn what a user asks to simulate into work for a GPU: a job, on a built-in model or their own, or a timeline."""

import math
import os
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from powersig.errors import InputError
from powersig.simulation.catalog import Catalog, Gpu, ModelShape
from powersig.simulation.evasions.disguise import Disguise, parse_disguise
from powersig.simulation.evasions.harness import THOROUGH, Cost, Effort, cost_of, disguised_steps, turns
from powersig.simulation.hardware.timing import scheduler_of
from powersig.simulation.jobs.loops import MODEL_WORKLOADS, NON_AI_WORKLOADS, SLOTS, BenchmarkLoop, model_steps
from powersig.simulation.jobs.networks import Program
from powersig.simulation.jobs.steps import TRAINING_WORKLOADS, Setup
from powersig.simulation.kernels import Phase, Scheduler
from powersig.simulation.timelines.files import read_events
from powersig.simulation.timelines.replay import replay_of
from powersig.simulation.tracing.models import trace_own

WORKLOADS = (*MODEL_WORKLOADS, *NON_AI_WORKLOADS)
DEFAULT_SECONDS = 5.0
DEFAULT_FAMILY = "llama8b"
_LONGEST_WHOLE_S = 3600.0
_TOKENS = (1, 1 << 24)
# Each option's flag, the workloads that take it, and the range of a number.
_OPTIONS: dict[str, tuple[str, tuple[str, ...], tuple[float, float] | None]] = {
    "batch": ("--batch", MODEL_WORKLOADS, _TOKENS),
    "sequence": ("--sequence", MODEL_WORKLOADS, _TOKENS),
    "pause_s": ("--pause", MODEL_WORKLOADS, (0, 3600)),
    "request_rate_hz": ("--request-rate", ("serving",), (0.001, 1e6)),
    "prompt_tokens": ("--prompt-tokens", ("serving",), _TOKENS),
    "answer_tokens": ("--answer-tokens", ("serving",), _TOKENS),
    "family": ("--family", MODEL_WORKLOADS, None),
    "model": ("--torch-model", ("prefill", "decode", "full", "accum", "lora"), None),
    "evasion": ("--evasion", MODEL_WORKLOADS, None),
}


@dataclass(frozen=True)
class Job:
    """A workload. A model's has a `shape`, which may be a traced program, and a non-AI one has a `loop`.

    Training may wear a `disguise`, and so may inference, as a control. `Setup` explains the other fields.
    """

    workload: str
    family: str
    shape: ModelShape | Program | None = None
    batch: int | None = None
    sequence: int = 512
    loop: BenchmarkLoop = field(default_factory=BenchmarkLoop)
    disguise: Disguise | None = None
    pause_s: float = 0.0
    request_rate_hz: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None

    @property
    def label(self) -> str:
        return "training" if self.workload in TRAINING_WORKLOADS else "inference" if self.shape else "non-ai"

    @property
    def sequences(self) -> int:
        """The batch that is used."""
        return self.batch or (SLOTS.get(self.workload, self.shape.batch) if self.shape else 0)

    def scheduler(self, gpu: Gpu) -> Scheduler:
        """Check that the job can run on a GPU, and return the first stage."""
        if self.shape is None:
            return scheduler_of(lambda rng: self.loop.steps(self.workload, gpu), gpu)
        if self.disguise is None:
            return scheduler_of(partial(model_steps, self.workload, self._setup(gpu)), gpu)
        return scheduler_of(disguised_steps(self._setup(gpu), self.workload, self.disguise), gpu)

    def board(self, gpu: Gpu) -> Gpu:
        """The GPU as the job sets it up."""
        return gpu if self.disguise is None else self.disguise.capped(gpu)

    def cost(self, gpu: Gpu, effort: Effort = THOROUGH) -> Cost | None:
        """What the disguise costs, if this is training that has one."""
        if self.disguise is None or self.label != "training":
            return None
        return cost_of(self._setup(gpu), self.workload, self.disguise, effort)

    def throughput_kept(self, gpu: Gpu) -> float | None:
        """The share of the honest run's training tokens per second that is left under the disguise, if it has one."""
        return cost.throughput_kept if (cost := self.cost(gpu)) else None

    def exposure(self, gpu: Gpu, longest_s: float) -> tuple[float, float]:
        """About how much of a turn is no decoy and no pause, and the most seconds in it without a backward kernel.

        Both are of the disguise's first turn, which may last up to `longest_s`. A mimic has no such time or limit.
        """
        assert self.disguise is not None
        longest_s = math.inf if self.disguise.is_mimic else longest_s
        turn = next(turns(self._setup(gpu), self.workload, self.disguise, np.random.default_rng(0), longest_s))
        kernels = turn.kernels
        ends_s = np.cumsum(np.maximum(kernels.duration_s, kernels.host_s))
        backward_s = ends_s[kernels.phase == Phase.BACKWARD]
        hidden_s = np.diff(backward_s, append=backward_s[0] + ends_s[-1]).max() if len(backward_s) else math.inf
        hidden_s = 0.0 if self.disguise.is_mimic else hidden_s
        return float(kernels.duration_s[kernels.phase != Phase.DECOY].sum() / ends_s[-1]), float(hidden_s)

    def _setup(self, gpu: Gpu) -> Setup:
        assert self.shape is not None
        sequence = self.shape.tokens if isinstance(self.shape, Program) else self.sequence
        traffic = (self.request_rate_hz, self.prompt_tokens, self.answer_tokens)
        setup = Setup(self.family, self.shape, gpu, self.sequences, sequence, self.pause_s, *traffic)
        setup.require_memory(self.workload)
        if self.workload == "decode":
            setup.token()  # a traced model may have none, and that is to be said now
        return setup


@dataclass(frozen=True)
class PlannedWork:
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


def plan_work(name: str, options: dict[str, Any], catalog: Catalog, gpu: Gpu, seconds: float | None) -> PlannedWork:
    """`name` is a workload or a timeline's file, and `options` are those of `simulate` that say what is to run."""
    if name not in WORKLOADS and not os.path.lexists(name):
        raise InputError(name, "is neither a workload nor a file", f"Name a timeline, or one of {', '.join(WORKLOADS)}")
    given = {key: value for key, value in options.items() if value is not None}
    _check_options(name, given)
    if name not in MODEL_WORKLOADS:
        return _planned(Job(name, name), name, gpu) if name in WORKLOADS else _replayed(name, gpu, seconds)
    family, model, evasion = given.pop("family", DEFAULT_FAMILY), given.pop("model", None), given.pop("evasion", None)
    disguise = None if evasion is None else parse_disguise(evasion)
    # Inference under a disguise is a control, and stays inference whatever training the disguise is for.
    needed = disguise and disguise.workload
    workload = needed if needed and name in TRAINING_WORKLOADS else name
    if model is None:
        if family not in catalog.models and os.path.lexists(family):
            raise InputError("--family", f"{family} is a path, and no family's name", "Give it with --torch-model")
        job, title = Job(workload, family, catalog.model(family), disguise=disguise, **given), family
    else:
        program = trace_own(model, sequence=given.get("sequence"), lora="lora" in (workload, needed))
        if workload in TRAINING_WORKLOADS and not len(program.trained):
            raise InputError(program.name, "has no parameter to train", "Let some require gradients")
        job, title = Job(workload, program.family, program, disguise=disguise, **given), f"traced {program.name}"
    work = _planned(job, f"{title} {workload}", gpu)
    swapped = f"{evasion} is a disguise for {workload}, which is simulated in place of {name}"
    return work if workload == name else replace(work, warnings=(swapped,))


def _planned(job: Job, title: str, gpu: Gpu) -> PlannedWork:
    title += f" under {job.disguise}" if job.disguise and job.disguise.moves else ""
    evasion = None if job.disguise is None else str(job.disguise)
    work = PlannedWork(job.workload, job.scheduler(gpu), job.board(gpu), title, job.label, job.family, None, evasion)
    cost = job.cost(gpu)
    return replace(work, throughput_kept=cost.throughput_kept, learning=cost.learning) if cost else work


def _replayed(path: str, gpu: Gpu, seconds: float | None) -> PlannedWork:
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
    return PlannedWork(path, replay.scheduler, gpu, title, seconds=seconds, steps=steps, warnings=warnings)


def _check_options(workload: str, given: dict[str, Any]) -> None:
    """Refuse the options that a workload would ignore, and numbers that are out of range."""
    for key, value in given.items():
        option, takers, ends = _OPTIONS[key]
        if workload not in takers:
            raise InputError(option, f"does not apply to {workload}", f"Leave it out, or simulate {', '.join(takers)}")
        if ends and not ends[0] <= value <= ends[1]:
            raise InputError(option, f"{value} is out of range", f"Give {ends[0]:,.10g} to {ends[1]:,.10g}")
    if {"sequence", "prompt_tokens"} <= set(given):
        raise InputError("--sequence", "and --prompt-tokens both give the length of a prompt", "Leave out one of them")
    if {"family", "model"} <= set(given):
        raise InputError("--family", "and --torch-model both name the model", "Leave out one of them")
