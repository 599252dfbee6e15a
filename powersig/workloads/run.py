"""Set a job up, run it turn after turn, and measure it: in this process, or as a worker for another."""

import faulthandler
import gc
import itertools
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import astuple, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from filelock import lock_descriptor
from torch import profiler
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import conv2d, layer_norm

from powersig.errors import InputError
from powersig.formats import write_table
from powersig.formats.files import atomic_write, excerpt
from powersig.workloads import models
from powersig.workloads.job import TINY, MemoryNeed, RealJob, Turn, WorkloadRun, learning_of
from powersig.workloads.training import TIMED_TURNS, Trainer
from powersig.workloads.worker import POLL_S, received, send

_CPU_VALUES, _GPU_VALUES = 1 << 14, 1 << 26
_LAUNCHES = 10
_PROFILED_TURNS = 3
_MARK = "ProfilerStep#"
_LEFT_OVER_BYTES = 1 << 30  # more than the libraries' own workspaces
# On Hopper PyTorch would take cuDNN's, which plans for some 30 ms at each new length of keys: so at every token.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class ReadyWork:
    """A job on its device. One of the non-AI workloads has no `model`, and only training has a `trainer`."""

    model: Any = None
    memory: MemoryNeed | None = None
    trainer: Trainer | None = None

    def __init__(self, job: RealJob, device: Any) -> None:
        self.device, name = device, job.hf_model
        if name is None:
            torch.manual_seed(job.seed)
            self._launch: Callable[[], int] = _non_ai_launcher(job.workload, device)
            return
        config = models.load_config(name)
        self.memory = models.checked_memory(job, config, device)
        torch.manual_seed(job.seed)
        is_random = job.from_config or name == TINY or name.endswith(".json")
        self.model = models.load_network(name, config, device, is_random=is_random).eval()
        if job.trains:
            self.trainer = Trainer(self.model, job)
            self.model, self._launch = self.trainer.model, self.trainer.turn
        else:
            inference = models.Inference(self.model, self.model, job)
            self._launch = inference.forward if job.workload == "prefill" else inference.decode

    def turn(self) -> int:
        """Run a step, or all that an evasion wraps round one. Return the useful tokens: never a decoy's."""
        tokens = self._launch()
        models.wait_for(self.device)
        return tokens


def _non_ai_launcher(name: str, device: Any) -> Callable[[], int]:
    """What launches a turn of one of the paper's 25, and counts no tokens. The paper gives only their names, so the
    operations and sizes are powersig's. Operands are made when they are first used."""
    count = _CPU_VALUES if device.type == "cpu" else _GPU_VALUES
    side, values = math.isqrt(count), torch.randn(count, device=device)
    square, picture = values.view(side, side), min(side // 16, 64)
    cast = cache(square.to)
    tall = cache(lambda: cast(torch.bfloat16).view(-1, side // 8))
    target = cache(lambda: torch.zeros_like(values))
    places = cache(lambda: torch.randint(count, (count,), device=device))
    few_places = cache(lambda: places() % 256)
    on_host = cache(lambda: torch.randn(count, pin_memory=device.type == "cuda"))
    filters = cache(lambda: torch.randn(256, 256, 3, 3, device=device, dtype=torch.bfloat16))

    @cache
    def sparse() -> Any:
        rows = torch.arange(0, count + 1, 16, device=device)
        columns = (places() % (len(rows) - 1)).view(-1, 16).sort().values.ravel()
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are new
            return torch.sparse_csr_tensor(rows, columns, values, (len(rows) - 1,) * 2)

    operations: dict[str, Callable[[], object]] = {
        "atomics_contended": lambda: target().index_add_(0, few_places(), values),
        "conv2d": lambda: conv2d(cast(torch.bfloat16).view(-1, 256, picture, picture), filters(), padding=1),
        "cufft_c2c": lambda: torch.fft.fft(cast(torch.complex64)),
        "cufft_r2c": lambda: torch.fft.rfft(square),
        "cumsum": lambda: values.cumsum(0),
        "elementwise": lambda: torch.add(values, values, alpha=2, out=target()),
        "gather_random": lambda: values[places()],
        "histogram": lambda: torch.histc(values, 256),
        "idle": lambda: time.sleep(0.01),
        "l2_thrash": lambda: target().add_(1),
        "layernorm_only": lambda: layer_norm(square, (side,)),
        "matmul_bf16": lambda: cast(torch.bfloat16) @ cast(torch.bfloat16),
        "matmul_fp16": lambda: cast(torch.float16) @ cast(torch.float16),
        "matmul_int8": lambda: torch._int_mm(cast(torch.int8), cast(torch.int8).T),
        "matmul_tall": lambda: tall() @ tall()[: side // 8],
        "memcpy_d2d": lambda: target().copy_(values),
        "pcie_h2d": lambda: target().copy_(on_host(), non_blocking=True),
        "reduce_sum": lambda: values.sum(),
        "rng_normal": lambda: target().normal_(),
        "scatter_random": lambda: target().scatter_(0, places(), values),
        "softmax_large": lambda: square.softmax(1),
        "sort": lambda: values.sort(),
        "spmv_csr": lambda: sparse() @ values[: count // 16],
        "topk": lambda: square.topk(64),
        "transpose": lambda: square.T.contiguous(),
    }

    def launch() -> int:
        for _ in range(_LAUNCHES):
            operations[name]()
        return 0

    return launch


def plan_job(job: RealJob) -> WorkloadRun:
    """Check a job against the memory that it states, or else the GPU's if there is one, and run nothing."""
    has_gpu = torch.cuda.is_available() and job.memory_gb is None
    device, need = models.choose_device(job.device) if has_gpu else torch.device("meta"), None
    if job.hf_model is not None:
        with models.no_hub_kernels():
            need = models.checked_memory(job, models.load_config(job.hf_model), device)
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
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    try:
        with models.no_hub_kernels(), sdpa_kernel(_ATTENTION), on_device:
            work = ReadyWork(job, device)
            if job.warmup_s:  # the first turns load libraries and allocate, which can take longer than all of it
                _turns(work, 0.0, 0, TIMED_TURNS, is_stopped)
                _turns(work, job.warmup_s, math.inf, 0, is_stopped)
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
        loss = float(work.trainer.loss) if work.trainer else None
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

    def on_warm(device: Any) -> None:
        send(folder, number, "warm", device=models.name_of(device), uuid=models.uuid_of(device))

    run = partial(run_job, seconds=math.inf, turns=math.inf, least_turns=1, on_warm=on_warm)
    for number in itertools.count(1):
        while not (order := received(folder, number, "job")):
            time.sleep(POLL_S)
        job, device, stop = RealJob(**order["job"]), None, folder / f"{number}.stop"
        try:
            device = models.choose_device(job.device)
            done = run(job, is_stopped=stop.exists, timeline=order["timeline"])
        except InputError as error:
            traceback.print_exc()
            send(folder, number, "done", error=error.args, has_device=device is not None)
            return
        measured = {"tokens_per_s": done.tokens_per_s, "turn_s": done.median_turn_s, "device": done.device}
        del done  # it holds the model
        gc.collect()
        torch.cuda.empty_cache()
        held_bytes = sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))
        send(folder, number, "done", **measured, holds_memory=held_bytes > _LEFT_OVER_BYTES)


def _end_with_parent(folder: Path) -> None:
    """On a thread of its own, since a job that hangs would never look."""
    with suppress(OSError), (folder / "lock").open("ab") as held:  # some file systems have no locks
        lock_descriptor(held.fileno(), blocking=True)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    threading.Thread(target=_end_with_parent, args=[Path(sys.argv[1])], daemon=True).start()
    if os.name == "posix":  # so that the log shows where a job hung
        faulthandler.register(signal.SIGTERM, chain=True)
    try:
        with models.no_hub_kernels():
            _ = transformers.PreTrainedModel  # a slow import, which a spare worker has time for
            serve(Path(sys.argv[1]))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # after a CUDA error, an orderly exit can hang
