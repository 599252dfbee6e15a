"""Draw one job: a traced program, a language model of the built-in kind, or work that is not AI."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from powersig.simulation.disguise import parse_disguise
from powersig.simulation.evasions import COVERS
from powersig.simulation.jobs import Job, Scheduler
from powersig.simulation.launch import from_random_start, launch
from powersig.simulation.non_ai import NON_AI_WORKLOADS, Loop
from powersig.simulation.programs.loops import Regimen, forward_pass, served_steps, token_step, training_step
from powersig.simulation.programs.program import Program
from powersig.simulation.programs.timing import Optimizer, Stack, Timer
from powersig.simulation.schedule import Kernels, Step
from powersig.simulation.specs import Gpu, ModelShape
from powersig.simulation.world.bench import draw_gpu
from powersig.simulation.world.draws import between, one_of
from powersig.simulation.world.host import draw_host
from powersig.simulation.world.hpc import HPC_CODES, scaled

Rng = np.random.Generator
# Families of the built-in language model, by the settings that change its kernels.
SHAPE_STYLES: dict[str, dict[str, bool | int]] = {
    "shape-plain": {},
    "shape-qk-norm": {"qk_norm": True},
    "shape-ungated": {"gated": False, "qk_norm": True},
    "shape-layer-norm": {"gated": False, "layer_norm": True},
    "shape-parallel": {"norms": 1, "layer_norm": True},
    "shape-four-norms": {"norms": 4, "soft_cap": True},
    "shape-experts": {"experts": 32, "active_experts": 4},
    "shape-shared-experts": {"experts": 64, "active_experts": 6, "shared_experts": 2},
}
_PASS_S = (0.001, 0.3)
_GENERATORS = {"inference": 5, "decode": 1, "generate": 2, "serving": 2}
_LONGEST_HPC_STEP_S = 3.0
_MOST_KERNELS = 300_000


@dataclass(frozen=True)
class Work:
    """A job on its GPU. `kind` and `strategy` are a corpus's columns of those names."""

    label: str
    kind: str
    gpu: Gpu
    scheduler: Scheduler
    strategy: str = ""


def _looping(steps: Callable[[Rng], Iterator[Step]], gpu: Gpu) -> Scheduler:
    return lambda rng: from_random_start(launch(steps(rng), gpu, rng), rng)


def traced_work(programs: Sequence[Program], label: str, h200: Gpu, rng: Rng) -> Work:
    """Run the first program. All is drawn alike for both labels, up to the loop itself.

    Another of the programs may run forward before each step, as a text encoder, a teacher or a reward model does.
    """
    gpu, program = draw_gpu(h200, rng), programs[0]
    timer, regimen = Timer(gpu, _draw_stack(rng)), _draw_regimen(rng)
    if label == "training":
        kind = "lora" if program.trained.sum() < program.parameters / 2 else "accum" if regimen.passes > 1 else "full"
    else:
        kind = one_of(rng, _GENERATORS) if program.decode else "inference"
    # At equal batches, training would give itself away by longer steps, and at equal steps by shorter kernels.
    batch = _draw_batch(program, timer, rng, 1 if label == "training" else rng.uniform(1, 4))
    slots, answer_tokens = min(batch, 64), round(between(rng, 8, 400))
    if kind == "serving":
        steps = partial(served_steps, program, timer, slots, rng.uniform(0.1, 0.9), answer_tokens)
        return Work(label, kind, gpu, _looping(steps, gpu))
    other = programs[-1]
    before = [forward_pass(other, timer, _draw_batch(other, timer, rng, 1))] if rng.random() < 0.08 else []
    repeats = round(between(rng, 1, 20)) if before or rng.random() < 0.08 else 1

    def step(size: float) -> Kernels:
        sized = max(batch * size, 0.25)
        if label == "training":
            own = training_step(program, timer, sized, regimen)
        else:
            own = (token_step if kind == "decode" else forward_pass)(program, timer, sized)
        if kind == "generate":
            token = token_step(program, timer, slots)
            return Kernels.join([*before, own, token.repeated(min(answer_tokens, _MOST_KERNELS // len(token.kind)))])
        return Kernels.join([*before, own.repeated(max(min(repeats, int(2 / own.seconds)), 1))])

    return Work(label, kind, gpu, _looping(partial(draw_host(step(1).seconds, rng).steps, step), gpu))


def _draw_batch(program: Program, timer: Timer, rng: Rng, factor: float) -> int:
    """People choose a batch that gives the GPU enough to do, so what is drawn is its time for a forward pass."""
    wanted_s, most = factor * between(rng, *_PASS_S), 65_536 if program.group == "recommender" else 1024
    one_s, most_s = (float(forward_pass(program, timer, batch).duration_s.sum()) for batch in (1, most))
    return round(float(np.interp(wanted_s, (one_s, most_s), (1, most))))


def _draw_stack(rng: Rng) -> Stack:
    # Half precision, autocast, TensorFloat-32 and plain float32.
    width, speed, casts = one_of(rng, {(1, 1, False): 4, (1.5, 1, True): 2, (2, 0.5, False): 1.5, (2, 0.12, False): 2})
    fused = rng.random() < 0.25
    return Stack(
        width=width,
        matrix_speed=speed,
        casts=casts or rng.random() < 0.15,
        fused=fused,
        graphed=rng.random() < (0.5 if fused else 0.05),
        shortest_s=between(rng, 1.3e-6, 6e-6),
        backward_host=between(rng, 0.35, 1.3),
        scatter=rng.uniform(0.05, 0.6),
        library=int(rng.integers(1 << 32)),
        loud_products=rng.random() < 0.6,
    )


def _draw_regimen(rng: Rng) -> Regimen:
    # SGD, SGD with momentum, a fused Adam, PyTorch's AdamW, and one that is written out by hand.
    passes, size_bytes = one_of(rng, {(1, 12): 2, (3, 12): 2, (1, 28): 2, (8, 10): 3, (14, 10): 1})
    return Regimen(
        Optimizer(passes, size_bytes * between(rng, 0.5, 1.3), grouped=rng.random() < 0.6),
        passes=one_of(rng, {1: 8, 2: 1, 4: 1, 8: 0.5}),
        checkpoints=one_of(rng, {0: 6, round(between(rng, 2, 32)): 1}),
        clips=rng.random() < 0.3,
        waits=rng.random() < 0.35,
        exchange=one_of(rng, {0.0: 3, between(rng, 0.03, 2.5): 1}),
    )


def draw_shape(style: str, rng: Rng) -> ModelShape:
    settings = SHAPE_STYLES[style]
    width = 128 * round(between(rng, 5, 56) if rng.random() < 0.4 else rng.uniform(16, 48))
    return ModelShape(
        layers=round(np.clip(width**0.5 * between(rng, 0.35, 0.8), 6, 80)),
        width=width,
        heads=width // 128,
        kv_heads=max(width // 128 // int(rng.choice([1, 2, 4, 8])), 1),
        feed_forward=round(width * (rng.uniform(0.5, 1.1) if "experts" in settings else between(rng, 2.5, 7))),
        vocabulary=round(between(rng, 30_000, 260_000)),
        **settings,  # type: ignore[arg-type]
    )


def shape_work(style: str, label: str, h200: Gpu, rng: Rng) -> Work:
    """A language model of the built-in kind and of random shape. A quarter of its training wears a disguise."""
    gpu, shape = draw_gpu(h200, rng, any_speed=False), draw_shape(style, rng)
    batch, sequence = round(between(rng, 1, 64)), round(between(rng, 100, 9000))
    pause_s = one_of(rng, {0.0: 3, between(rng, 1e-3, 0.05): 3, rng.uniform(0.05, 0.4): 4})
    # Memory sets no limit here, but it does decide whether the optimizer is paged.
    gpu = replace(
        gpu, memory_gb=max(h200.memory_gb, 7e-9 * shape.parameters + 1e-9 * batch * sequence * 4 * shape.width * 80)
    )
    job = Job("prefill", style, shape, batch, sequence, pause_s=pause_s)
    if label == "inference":
        job = replace(job, workload=one_of(rng, {"prefill": 6, "decode": 1, "graph_decode": 1, "serving": 2.5}))
        if job.workload == "serving" and rng.random() < 0.6:
            job = replace(job, request_rate_hz=between(rng, 0.3, 50), answer_tokens=round(between(rng, 2, 400)))
    elif rng.random() < 0.25:
        disguise = parse_disguise(str(rng.choice(COVERS)))
        # A window has to hold a whole turn of the disguise, or it may show nothing but the cover.
        small = replace(job, batch=min(batch, 8), sequence=min(sequence, 700))
        job = replace(small, workload=disguise.workload or one_of(rng, {"full": 2, "lora": 1}), disguise=disguise)
        return Work(label, "evasion", job.board(gpu), job.scheduler(gpu), str(disguise))
    else:
        job = replace(job, workload=one_of(rng, {"full": 3, "accum": 2, "lora": 4, "ddp": 1}))
    return Work(label, "inference" if job.workload == "prefill" else job.workload, gpu, job.scheduler(gpu))


def other_work(family: str, h200: Gpu, rng: Rng) -> Work:
    """One of the paper's benchmark loops, or a scientific code."""
    gpu = draw_gpu(h200, rng)
    if family in NON_AI_WORKLOADS:
        loop = Loop(between(rng, 1 / 30, 16), between(rng, 0.05, 3), between(rng, 1, 500))
        return Work("non-ai", "kernel", gpu, Job(family, family, loop=loop).scheduler(gpu))
    step = HPC_CODES[family](rng)
    step = scaled(step, min(_LONGEST_HPC_STEP_S / step.seconds, 1))
    host = replace(draw_host(step.seconds, rng), chores=0)
    return Work("non-ai", "hpc", gpu, _looping(partial(host.steps, partial(scaled, step)), gpu))
