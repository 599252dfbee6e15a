"""Check a real workload with its disguise, and record it while another process runs it."""

import math
import threading
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from powersig.capture import connect
from powersig.capture.recorder import Tally, record_source
from powersig.errors import InputError
from powersig.simulation.catalog import choose
from powersig.simulation.disguise import Disguise, Move
from powersig.simulation.evasions import EVASIONS
from powersig.simulation.non_ai import NON_AI_WORKLOADS
from powersig.trace import ReadOptions
from powersig.workloads.evasions import RUNNABLE
from powersig.workloads.job import INFERENCE, OPTIMIZERS, PASSES, Job
from powersig.workloads.worker import Worker

NO_DISGUISE = Disguise(())


def split_runnable(disguise: Disguise) -> tuple[Disguise, tuple[str, ...]]:
    """The moves that exist in PyTorch, and why each other one cannot be run."""

    def why(move: Move) -> str:
        if cap := move.evasion.cap_parameter:
            setting = f"nvidia-smi -pl {move.parameters[cap]:.0f}"
            return f"{move}: powersig changes no setting of a GPU; set it with `{setting}`"
        return f"{move}: it exists only in the simulator"

    real = tuple(move for move in disguise.moves if move.name in RUNNABLE and move.evasion == EVASIONS[move.name])
    return replace(disguise, moves=real), tuple(why(move) for move in disguise.moves if move not in real)


def checked_job(job: Job, disguise: Disguise = NO_DISGUISE) -> Job:
    """The job with those of the disguise's moves that can be run. All that needs no model is refused here."""
    choose(dict.fromkeys((*INFERENCE, *PASSES, *NON_AI_WORKLOADS)), job.workload, "WORKLOAD", "workload")
    choose(dict.fromkeys(OPTIMIZERS), job.optimizer, "--optimizer", "optimizer")
    require_positive({"--batch": job.batch, "--sequence": job.sequence - 1, "--memory-gb": job.memory_gb})
    require_positive({"--warmup": job.warmup_s + math.ulp(0), "--seed": job.seed + 1})
    if job.hf_model is None and job.workload not in NON_AI_WORKLOADS:
        raise InputError(job.workload, "needs a language model", "Name one with --hf-model, or `tiny` to rehearse")
    if job.hf_model is not None and job.workload in NON_AI_WORKLOADS:
        raise InputError("--hf-model", f"does not apply to {job.workload}", "Leave it out")
    suited = [disguise.workload] if disguise.workload else list(PASSES)
    if disguise.moves and job.workload not in suited:
        raise InputError("--evasion", f"does not apply to {job.workload}", f"Run it on {' or '.join(suited)}")
    return replace(job, moves=tuple((move.name, dict(move.parameters)) for move in split_runnable(disguise)[0].moves))


def require_positive(values: Mapping[str, float | None]) -> None:
    for option, value in values.items():
        if value is not None and not value > 0:
            raise InputError(option, "is too low", "Give a larger number")


@dataclass(frozen=True)
class Watched:
    """What went into a recording, and what its source warned of."""

    tally: Tally
    warnings: tuple[str, ...]


def record_work(
    worker: Worker,
    uuid: str | None,
    source: str,
    options: ReadOptions,
    path: Path,
    notes: Mapping[str, Any],
    stop: threading.Event,
) -> Watched:
    """Record while the worker works, on the GPU with that `uuid` if it has one.

    A bare `nvml` means that GPU. One that is named has to be it: NVML's indices are not CUDA's.
    """
    is_nvml = source.partition(":")[0] == "nvml"
    if is_nvml and uuid and not (source.partition(":")[2] or options.channel):
        source = f"nvml:{uuid}"
    with closing(connect(source, options)) as opened:
        if is_nvml and uuid and str(opened.instruments[0]["uuid"]).lower() != uuid.lower():
            cause = f"is {opened.instruments[0]['uuid']}, but the work runs on {uuid}"
            raise InputError(source, cause, 'Give source = "nvml" and no channel, which finds that GPU')
        (tally,) = record_source(opened, [path], notes, lambda _: not stop.is_set() and worker.is_working())
    if tally.error:
        raise tally.error
    return Watched(tally, (*opened.traces[0].warnings, *tally.warnings()))
