"""The loops in which people run a model: passes, generation, serving and training."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise, repeat

import numpy as np

from powersig.errors import InputError
from powersig.simulation.jobs import Scheduler
from powersig.simulation.language_model import ACCUMULATION
from powersig.simulation.launch import from_random_start, launch
from powersig.simulation.programs.program import Program
from powersig.simulation.programs.timing import Optimizer, Stack, Timer
from powersig.simulation.schedule import Kernels, Phase, Step
from powersig.simulation.specs import Gpu

PROGRAM_WORKLOADS = {
    "prefill": "inference",
    "decode": "inference",
    "full": "training",
    "accum": "training",
    "lora": "training",
}
_BUCKETS = 8  # exchanges of gradients in a backward pass


@dataclass(frozen=True)
class Regimen:
    """How a model is trained.

    There are `passes` to an update. With `checkpoints`, the forward pass is computed again in so many pieces. With
    `clips`, the gradients' norm is taken first, and with `waits` the host waits for the GPU after each pass, as it does
    to read the loss or a timer. `exchange` is the time that other GPUs keep this one waiting, as a share of the
    backward pass.
    """

    optimizer: Optimizer = Optimizer()  # noqa: RUF009 - it is frozen
    passes: int = 1
    checkpoints: int = 0
    clips: bool = False
    waits: bool = False
    exchange: float = 0.0


def forward_pass(program: Program, timer: Timer, batch: float) -> Kernels:
    return timer.kernels(program.inference, batch, Phase.FORWARD)


def token_step(program: Program, timer: Timer, batch: float) -> Kernels:
    """One new token for each sequence, which the host waits for."""
    assert program.decode is not None
    return timer.kernels(program.decode, batch, Phase.DECODE).delayed(timer.gpu.sync_pause_s)


def training_step(program: Program, timer: Timer, batch: float, regimen: Regimen) -> Kernels:
    """All the passes to one update, and the update."""
    forward = timer.kernels(program.forward, batch, Phase.FORWARD)
    backward = timer.kernels(program.backward, batch, Phase.BACKWARD)
    if regimen.checkpoints:
        backward = _recomputing(program, forward, backward, regimen.checkpoints)
    if regimen.waits:
        backward = backward.delayed(timer.gpu.step_pause_s)
    trained = program.trained.astype(float)
    adding = _spread(backward, timer.streams(6 * timer.stack.width * trained[::-1], Phase.BACKWARD))
    passes = [backward, *[adding] * (regimen.passes - 1)]
    if regimen.exchange:
        # Half is hidden badly between the layers, and half is left when the last gradient is there.
        waits_s = np.full(_BUCKETS, regimen.exchange * backward.seconds / 2 / _BUCKETS)
        waits = timer.transfers(waits_s, Phase.COMMUNICATION)
        passes[-1] = Kernels.join([_spread(passes[-1], waits), waits])
    clipping = [timer.update(trained, Optimizer(2, 4, regimen.optimizer.grouped))] if regimen.clips else []
    parts = [part for each in passes for part in (forward, each)]
    update = Kernels.join([*clipping, timer.update(trained, regimen.optimizer)])
    return Kernels.join([*parts, update.delayed(timer.gpu.step_pause_s) if regimen.waits else update])


def _spread(kernels: Kernels, others: Kernels) -> Kernels:
    return kernels.with_inserted(others, np.linspace(0, len(kernels.kind) - 1, len(others.kind)).astype(np.intp))


def _recomputing(program: Program, forward: Kernels, backward: Kernels, pieces: int) -> Kernels:
    """Activation checkpointing: each piece of the forward pass runs again, just before its gradients are computed."""
    reached = np.minimum.accumulate(program.backward.origin) / len(program.forward.role)
    again = replace(forward, phase=np.full(len(forward.kind), Phase.BACKWARD, np.int8))
    parts = []
    for high, low in pairwise(np.linspace(1, 0, pieces + 1)):
        # Fusion and casts change the counts of kernels, so places are taken as shares of a pass.
        first, stop = (round(float(np.mean(reached >= edge)) * len(backward.kind)) for edge in (high, low))
        parts += [again.part(slice(round(low * len(again.kind)), round(high * len(again.kind))))]
        parts += [backward.part(slice(first, stop))]
    return Kernels.join(parts)


def served_steps(
    program: Program, timer: Timer, slots: int, load: float, answer_tokens: int, rng: np.random.Generator
) -> Iterator[Step]:
    """Continuous batching. Requests arrive at random, at a rate that keeps a share `load` of the slots in use."""
    token = cache(lambda running: Step(token_step(program, timer, running)))
    prompt = cache(lambda quarters: Step(forward_pass(program, timer, quarters / 4).delayed(timer.gpu.step_pause_s)))
    arrivals, running = load * slots / answer_tokens, round(load * slots)
    while True:
        for _ in range(min(rng.poisson(arrivals), slots - running) if running else 1):
            step = prompt(int(rng.integers(1, 8)))
            yield step if running else Step(step.kernels.delayed(rng.exponential(token(1).kernels.seconds / arrivals)))
            running += 1
        yield token(running)
        running -= int(rng.binomial(running, 1 / answer_tokens))


def program_scheduler(program: Program, workload: str, gpu: Gpu, *, batch: int, pause_s: float = 0.0) -> Scheduler:
    """Run a program as eager PyTorch does in bfloat16, with a pause before each step."""
    timer = Timer(gpu, Stack())
    if workload not in PROGRAM_WORKLOADS:
        raise InputError(workload, "cannot run a traced model", f"Choose from {', '.join(PROGRAM_WORKLOADS)}")
    if workload == "decode" and program.decode is None:
        raise InputError(program.name, "does not generate tokens", "Simulate prefill, which is its forward pass")
    if PROGRAM_WORKLOADS[workload] == "training":
        if not len(program.trained):
            raise InputError(program.name, "has no parameter to train", "Let some require gradients")
        kernels = training_step(program, timer, batch, Regimen(passes=ACCUMULATION if workload == "accum" else 1))
    else:
        kernels = (token_step if workload == "decode" else forward_pass)(program, timer, batch)
    step = Step(kernels.delayed(gpu.step_pause_s + pause_s))
    return lambda rng: from_random_start(launch(repeat(step), gpu, rng), rng)
