"""Run a job turn after turn, and measure it."""

import math
import os
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import astuple, fields
from typing import Any

import torch

from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.faults import excerpt
from powersig.workloads import devices, models
from powersig.workloads.evasions import TIMED_TURNS
from powersig.workloads.job import Job, learning_of
from powersig.workloads.result import Turn, WorkloadRun
from powersig.workloads.timeline import save_timeline
from powersig.workloads.work import Work, checked_memory, set_up


def plan_job(job: Job) -> WorkloadRun:
    """Check a job against the memory that it states, or else the GPU's if there is one, and run nothing."""
    has_gpu = torch.cuda.is_available() and job.memory_gb is None
    device, need = devices.choose_device(job.device) if has_gpu else torch.device("meta"), None
    if job.hf_model is not None:
        with models.no_hub_kernels():
            need = checked_memory(job, models.load_config(job.hf_model), devices.free_gb(device))
    return WorkloadRun(
        job.workload, None, job.hf_model, devices.name_of(device), learning=learning_of(job), memory=need
    )


def run_job(
    job: Job,
    *,
    seconds: float,
    turns: float,
    is_stopped: Callable[[], bool],
    on_warm: Callable[[Any], None],
    least_turns: int = 0,
    log: str | os.PathLike[str] | None = None,
    timeline: str | os.PathLike[str] | None = None,
) -> WorkloadRun:
    """Warm up, tell `on_warm` the device, and go on until `seconds`, `turns` or a stop, but for `least_turns`."""
    device = devices.choose_device(job.device)
    try:
        with models.no_hub_kernels(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            work = set_up(job, device)
            _turns(work, job.warmup_s, math.inf, TIMED_TURNS if job.warmup_s and job.moves else 0, is_stopped)
            on_warm(device)
            done = _turns(work, seconds, turns, least_turns, is_stopped)
            if log is not None:
                write_table(log, [each.name for each in fields(Turn)], map(astuple, done))
            if timeline is not None:
                save_timeline(work, timeline)
            if work.trainer:
                work.trainer.finish()
    except torch.OutOfMemoryError as error:
        cause = f"does not fit the GPU's memory ({excerpt(str(error), 100)})"
        mend = "Try --optimizer fused or paged and --checkpoint, lower --batch or --sequence, or take a smaller model"
        raise InputError(job.hf_model or job.workload, cause, mend) from error
    total_s = done[-1].start_s + done[-1].seconds if done else 0.0
    return WorkloadRun(
        workload=job.workload,
        evasion=None,
        model=job.hf_model,
        device=devices.name_of(device),
        turns=len(done),
        seconds=total_s,
        median_turn_s=sorted(each.seconds for each in done)[len(done) // 2] if done else None,
        tokens_per_s=sum(each.tokens for each in done) / total_s if done and job.hf_model else None,
        first_loss=done[0].loss if done else None,
        last_loss=done[-1].loss if done else None,
        log=tuple(done),
        network=work.model,
        learning=learning_of(job),
        memory=work.memory,
    )


def _turns(work: Work, seconds: float, most: float, least: int, is_stopped: Callable[[], bool]) -> list[Turn]:
    done: list[Turn] = []
    began = time.perf_counter()
    while True:
        start_s = time.perf_counter() - began if done else 0.0
        if len(done) >= least and (start_s >= seconds or len(done) >= most or is_stopped()):
            return done
        tokens = work.turn()
        loss = work.trainer.loss if work.trainer else None
        done.append(Turn(start_s, time.perf_counter() - began - start_s, tokens, loss))
