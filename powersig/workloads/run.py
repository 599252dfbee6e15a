"""Set a job up, run it turn after turn, and measure it: in this process, or as a worker for another."""

import gc
import math
import os
import shutil
import signal
import sys
import tempfile
import time
from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import astuple, dataclass, fields
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import lock_descriptor
from torch import profiler

from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.files import atomic_write, excerpt
from powersig.simulation.evasions.builtin import EVASIONS
from powersig.workloads import models
from powersig.workloads.inference import Inference, batches_for
from powersig.workloads.job import TINY, MemoryNeed, RealJob, Turn, WorkloadRun, learning_of
from powersig.workloads.non_ai import KERNELS, Operands
from powersig.workloads.training import TIMED_TURNS, Launcher, Rig, Trainer
from powersig.workloads.worker import POLL_S, received, send

_LAUNCHES = 10
_PROFILED_TURNS = 3
_MARK = "ProfilerStep#"
_LEFT_OVER_BYTES = 1 << 30  # more than the libraries' own workspaces


@dataclass(frozen=True)
class ReadyWork:
    """`launch` starts a step, or all that an evasion wraps round one. It returns the useful tokens: never a decoy's."""

    launch: Callable[[], int]
    device: Any
    model: Any = None
    trainer: Trainer | None = None
    memory: MemoryNeed | None = None

    def turn(self) -> int:
        tokens = self.launch()
        models.wait_for(self.device)
        return tokens


def set_up(job: RealJob, device: Any) -> ReadyWork:
    return _kernel_work(job, device) if job.hf_model is None else _model_work(job, job.hf_model, device)


def _kernel_work(job: RealJob, device: Any) -> ReadyWork:
    torch.manual_seed(job.seed)
    data = Operands(device)

    def launch() -> int:
        for _ in range(_LAUNCHES):
            KERNELS[job.workload](data)
        return 0

    return ReadyWork(launch, device)


def _model_work(job: RealJob, name: str, device: Any) -> ReadyWork:
    config, plan, is_lora = models.load_config(name), job.plan, job.workload == "lora"
    need = models.checked_memory(job, config, models.free_gb(device))
    torch.manual_seed(job.seed)
    is_random = job.from_config or name == TINY or name.endswith(".json")
    model = (models.random_model if is_random else models.trained_model)(name, config, device).eval()
    prompts = batches_for(model, device, job.batch, job.sequence, job.seed + 1)
    if not job.trains:
        inference = Inference(model, model, prompts)
        return ReadyWork(
            inference.forward if job.workload == "prefill" else inference.decode, device, model, None, need
        )
    batches, bare = batches_for(model, device, job.sequences, job.length, job.seed), models.twin_of(model)
    model = models.with_adapters(name, model) if is_lora else model
    decoys = Inference(bare, models.twin_of(model) if is_lora else bare, prompts)
    trainer = Trainer(model, batches, job, 1e-3 if is_lora else 1e-4, decoys.sample if plan.rollouts else None)
    rig = Rig(trainer, decoys, np.random.default_rng(job.seed), partial(models.wait_for, device), plan.passes)
    train: Launcher = trainer.step
    for evasion, settings in job.moves:
        if wrap := EVASIONS[evasion].in_torch:
            train = wrap(rig, train, **settings)

    def launch() -> int:
        before = trainer.trained_tokens
        train(1.0)
        return trainer.trained_tokens - before

    return ReadyWork(launch, device, model, trainer, need)


def plan_job(job: RealJob) -> WorkloadRun:
    """Check a job against the memory that it states, or else the GPU's if there is one, and run nothing."""
    has_gpu = torch.cuda.is_available() and job.memory_gb is None
    device, need = models.choose_device(job.device) if has_gpu else torch.device("meta"), None
    if job.hf_model is not None:
        with models.no_hub_kernels():
            need = models.checked_memory(job, models.load_config(job.hf_model), models.free_gb(device))
    return WorkloadRun(job.workload, None, job.hf_model, models.name_of(device), learning=learning_of(job), memory=need)


def run_job(
    job: RealJob,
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
    device = models.choose_device(job.device)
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
        device=models.name_of(device),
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


def _turns(work: ReadyWork, seconds: float, most: float, least: int, is_stopped: Callable[[], bool]) -> list[Turn]:
    done: list[Turn] = []
    began = time.perf_counter()
    while True:
        start_s = time.perf_counter() - began if done else 0.0
        if len(done) >= least and (start_s >= seconds or len(done) >= most or is_stopped()):
            return done
        tokens = work.turn()
        loss = work.trainer.loss if work.trainer else None
        done.append(Turn(start_s, time.perf_counter() - began - start_s, tokens, loss))


def save_timeline(work: ReadyWork, path: str | os.PathLike[str]) -> None:
    """Profile a few turns, and save them as a timeline that `simulate` reads.

    On a GPU this is the profiler's own trace. A CPU has no kernels, so its operators stand in, as a table.
    Each turn is marked as a step. Found by their names alone, a disguise's decoys would pass for the steps.
    """
    is_gpu = work.device.type == "cuda"
    activities = [profiler.ProfilerActivity.CPU, *[profiler.ProfilerActivity.CUDA] * is_gpu]
    with profiler.profile(activities=activities) as run:
        for number in range(_PROFILED_TURNS):
            with profiler.record_function(f"{_MARK}{number}"):
                work.turn()
    if is_gpu:
        with tempfile.TemporaryDirectory() as folder, atomic_write(path) as stream:
            run.export_chrome_trace(str(Path(folder, "trace.json")))
            with Path(folder, "trace.json").open("rb") as exported:
                shutil.copyfileobj(exported, stream)
        return
    # The profiler's own tree of events takes far longer to build than the turns take.
    events = [(e.start_ns(), e.end_ns(), e.name()) for e in run.profiler.kineto_results.events()]
    marks_ns = sorted(start_ns for start_ns, _, name in events if name.startswith(_MARK))
    rows, free_ns = [], 0
    for start_ns, end_ns, name in sorted(events, key=lambda event: (event[0], -event[1])):
        if name.startswith("aten::") and start_ns >= free_ns:
            step, free_ns = bisect_right(marks_ns, start_ns), end_ns
            rows.append([(start_ns - marks_ns[0]) / 1e3, (end_ns - start_ns) / 1e3, 0, step, name])
    write_table(path, ["start_us", "duration_us", "stream", "step", "name"], rows)


def serve(folder: Path) -> None:
    """Be the process that a `Worker` starts. It has the GPU and an interpreter to itself."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    with (folder / "lock").open("ab") as held:

        def end_if_orphaned() -> None:
            with suppress(OSError):  # some file systems have no locks
                if lock_descriptor(held.fileno(), blocking=False):
                    shutil.rmtree(folder, ignore_errors=True)
                    sys.exit(1)

        for number in count(1):
            while not (order := received(folder, number, "job")):
                end_if_orphaned()
                time.sleep(POLL_S)
            device = None
            try:
                device = models.choose_device(order["job"]["device"])
                measured = _run_order(folder, number, order, end_if_orphaned)
            except InputError as error:
                send(folder, number, "done", error=error.args, has_device=device is not None)
                return
            gc.collect()
            torch.cuda.empty_cache()
            held_bytes = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
            send(folder, number, "done", **measured, holds_memory=held_bytes > _LEFT_OVER_BYTES)


def _run_order(folder: Path, number: int, order: dict[str, Any], end_if_orphaned: Callable[[], None]) -> dict[str, Any]:
    def is_stopped() -> bool:
        end_if_orphaned()
        return received(folder, number, "stop") is not None

    def on_warm(device: Any) -> None:
        send(folder, number, "warm", device=models.name_of(device), uuid=models.uuid_of(device))

    limits: dict[str, Any] = {"seconds": math.inf, "turns": math.inf, "least_turns": 1}
    run = run_job(RealJob(**order["job"]), **limits, is_stopped=is_stopped, on_warm=on_warm, timeline=order["timeline"])
    return {"tokens_per_s": run.tokens_per_s, "turn_s": run.median_turn_s, "device": run.device}


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
