"""Draw one job: a traced program, a language model of the built-in kind, one in disguise, or work that is not AI."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from powersig.errors import InputError
from powersig.simulation.catalog import Gpu, ModelShape
from powersig.simulation.evasions.builtin import COVERS, EVASIONS
from powersig.simulation.evasions.disguise import MAX_MOVES, Disguise, Move, compose, make_move, parse_disguise
from powersig.simulation.evasions.interface import Evasion
from powersig.simulation.hardware.timing import Optimizer, SoftwareStack, Timer, scheduler_of
from powersig.simulation.jobs.loops import NON_AI_WORKLOADS, BenchmarkLoop
from powersig.simulation.jobs.networks import Program, TracedNetwork, Transformer, spread_over
from powersig.simulation.kernels import Kernels, Phase, Scheduler
from powersig.simulation.planning import Job
from powersig.simulation.world.bench import Host, Rng, between, draw_gpu, draw_host, one_of, pick, size_in
from powersig.simulation.world.scientific import HPC_CODES, scaled

_BUCKETS = 8  # exchanges of gradients in a backward pass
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
_INFERENCE = {"prefill": 4.5, "decode": 1.2, "graph_decode": 1.3, "serving": 6}
_LONGEST_HPC_STEP_S = 3.0
_MOST_KERNELS = 300_000
# The chance that a disguise holds each evasion. Those that cost least come most often, as an attacker would have it.
# Training by forward passes alone is left out: it is inference, as far as current can tell.
_CHANCES = {
    **dict.fromkeys(("rare_update", "split_passes", "spread_update"), 0.5),
    **dict.fromkeys(("step_size", "cpu_optimizer", "merge_gradients", "pad_forward"), 0.25),
    **dict.fromkeys(("defer_weights", "interleave", "dilute"), 0.17),
    **dict.fromkeys(("checkpoint", "fused_opt", "decode_cover", "share_serving", "time_share", "vary_work"), 0.08),
    **dict.fromkeys(("rollouts", "pipeline", "lora_dilute", "chunked_opt", "throttle", "jitter", "power_cap"), 0.04),
}
# A window says too little to be labelled training if less of its time is that, or if it may hold no backward pass.
_LEAST_SHARE, _MOST_HIDDEN_S = 0.2, 3.5
_LONGEST_TURN_S = 20.0
_MOST_DRAWS = 200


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

    def step(self, network: TracedNetwork) -> Kernels:
        """All the passes to one update, and the update."""
        timer, forward, backward = network.timer, network.forward(loss=True), network.recomputing(self.checkpoints)
        if self.waits:
            backward = backward.delayed(timer.gpu.step_pause_s)
        passes = [backward, *[network.accumulating(backward)] * (self.passes - 1)]
        if self.exchange:
            # Half is hidden badly between the layers, and half is left when the last gradient is there.
            waits_s = np.full(_BUCKETS, self.exchange * backward.seconds / 2 / _BUCKETS)
            waits = timer.transfers(waits_s, Phase.COMMUNICATION)
            passes[-1] = Kernels.join([spread_over(passes[-1], waits), waits])
        clipping = [timer.update(network.trained, Optimizer(2, 4, self.optimizer.grouped))] if self.clips else []
        parts = [part for each in passes for part in (forward, each)]
        update = Kernels.join([*clipping, timer.update(network.trained, self.optimizer)])
        return Kernels.join([*parts, update.delayed(timer.gpu.step_pause_s) if self.waits else update])


@dataclass(frozen=True)
class DrawnWork:
    """A job on its GPU. `kind` and `strategy` are a corpus's columns of those names."""

    label: str
    kind: str
    gpu: Gpu
    scheduler: Scheduler
    strategy: str = ""


def _hosted(label: str, kind: str, gpu: Gpu, host: Host, step: Callable[[float], Kernels], rng: Rng) -> DrawnWork:
    """Most steps that recur do so to the microsecond, as a short profile does when it is looped."""
    gpu = replace(gpu, jitter=0.0, clock_wander=gpu.clock_wander / 20) if host.cycle and rng.random() < 0.8 else gpu
    return DrawnWork(label, kind, gpu, scheduler_of(partial(host.steps, step), gpu))


def traced_work(programs: Sequence[Program], label: str, h200: Gpu, rng: Rng) -> DrawnWork:
    """Run the first program. All is drawn alike for both labels, up to the loop itself and its number of stages.

    A stage is another model's forward pass, as of a text encoder, a teacher or the next in a pipeline. Inference has
    them more often, or a step of several unlike parts would itself be the sign of training.
    """
    gpu, program = draw_gpu(h200, rng), programs[0]
    timer, regimen = Timer(gpu, _draw_stack(rng)), _draw_regimen(rng)
    if label == "training":
        kind = "lora" if program.trained.sum() < program.parameters / 2 else "accum" if regimen.passes > 1 else "full"
    else:
        kind = one_of(rng, _GENERATORS) if program.decode else "inference"
    # At equal batches, training would give itself away by longer steps, and at equal steps by shorter kernels.
    batch = _draw_batch(program, timer, rng, 1 if label == "training" else rng.uniform(1, 4))
    slots, answer_tokens = min(batch, 64), size_in(rng, 8, 400)
    if kind == "serving":
        steps = partial(TracedNetwork(program, timer, slots).served, rng.uniform(0.1, 0.9), answer_tokens)
        return DrawnWork(label, kind, gpu, scheduler_of(steps, gpu))
    own_s = TracedNetwork(program, timer, batch).forward().seconds
    count = one_of(rng, {0: 12, 1: 1} if label == "training" else {0: 6, 1: 3, 2: 1})
    stages = [_draw_stage(programs, timer, own_s * between(rng, 0.15, 3), rng) for _ in range(count)]
    first = int(rng.integers(count + 1))
    repeats = size_in(rng, 1, 20) if rng.random() < (0.25 if stages else 0.08) else 1
    validates = rng.random() < 0.3

    def step(size: float) -> Kernels:
        network = TracedNetwork(program, timer, max(batch * size, 0.25))
        if label == "training":
            own = regimen.step(network)
        else:
            own = network.token() if kind == "decode" else network.forward(loss=validates)
        if kind == "generate":
            token = TracedNetwork(program, timer, slots).token()
            own = Kernels.join([own, token.repeated(min(answer_tokens, _MOST_KERNELS // len(token.kind)))])
        return Kernels.join(
            [*stages[:first], own.repeated(max(min(repeats, int(2 / own.seconds)), 1)), *stages[first:]]
        )

    return _hosted(label, kind, gpu, draw_host(step(1).seconds, rng), step, rng)


def _draw_stage(programs: Sequence[Program], timer: Timer, wanted_s: float, rng: Rng) -> Kernels:
    """Some of the layers of one of the programs, or of a small transformer, for about the time that is wanted."""
    if rng.random() < 0.65:
        kernels = TracedNetwork(pick(rng, *programs), timer, size_in(rng, 1, 64)).forward()
    else:
        shape = replace(draw_shape(str(rng.choice(list(SHAPE_STYLES))), rng), layers=size_in(rng, 4, 40))
        kernels = Transformer(shape, timer.gpu, 512, 1, 512, fused=rng.random() < 0.4).forward()
    kernels = kernels.part(slice(max(round(len(kernels.kind) * min(rng.uniform(0.3, 1.5), 1)), 1)))
    return scaled(kernels, wanted_s / float(kernels.duration_s.sum()))


def _draw_batch(program: Program, timer: Timer, rng: Rng, factor: float) -> int:
    """People choose a batch that gives the GPU enough to do, so what is drawn is its time for a forward pass."""
    wanted_s, most = factor * between(rng, *_PASS_S), 65_536 if program.group == "recommender" else 1024
    one_s, most_s = (float(TracedNetwork(program, timer, batch).forward().duration_s.sum()) for batch in (1, most))
    return round(float(np.interp(wanted_s, (one_s, most_s), (1, most))))


def _draw_stack(rng: Rng) -> SoftwareStack:
    # Half precision, autocast, TensorFloat-32 and plain float32.
    width, speed, casts = one_of(rng, {(1, 1, False): 4, (1.5, 1, True): 2, (2, 0.5, False): 1.5, (2, 0.12, False): 2})
    fused = rng.random() < 0.25
    return SoftwareStack(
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
        checkpoints=one_of(rng, {0: 6, size_in(rng, 2, 32): 1}),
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
        vocabulary=size_in(rng, 30_000, 260_000),
        **settings,  # type: ignore[arg-type]
    )


def shape_work(style: str, label: str, h200: Gpu, rng: Rng) -> DrawnWork:
    """A language model of the built-in kind and of random shape. A quarter of its training wears a disguise."""
    gpu, shape = draw_gpu(h200, rng, any_speed=False), draw_shape(style, rng)
    batch, sequence = size_in(rng, 1, 64), size_in(rng, 100, 9000)
    pause_s = one_of(rng, {0.0: 3, between(rng, 1e-3, 0.05): 3, rng.uniform(0.05, 0.4): 4})
    job = Job("prefill", style, shape, batch, sequence, pause_s=pause_s)
    # Memory sets no limit here, but it does decide whether the optimizer is paged.
    needed_gb = 7e-9 * shape.parameters + 1e-9 * batch * sequence * 4 * shape.width * 80
    gpu = replace(gpu, memory_gb=max(h200.memory_gb, needed_gb) if label == "training" else math.inf)
    if label == "inference":
        job = replace(job, workload=one_of(rng, _INFERENCE))
        if job.workload == "serving" and rng.random() < 0.7:
            job = replace(job, batch=size_in(rng, 16, 64), sequence=size_in(rng, 128, 3000))
        if job.workload == "serving" and rng.random() < 0.45:
            job = replace(job, request_rate_hz=between(rng, 0.3, 50), answer_tokens=size_in(rng, 2, 400))
    elif rng.random() < 0.25:
        disguise = parse_disguise(str(rng.choice(COVERS)))
        # A window has to hold a whole turn of the disguise, or it may show nothing but the cover.
        small = replace(job, batch=min(batch, 8), sequence=min(sequence, 700))
        job = replace(small, workload=disguise.workload or one_of(rng, {"full": 2, "lora": 1}), disguise=disguise)
        return DrawnWork(label, "evasion", job.board(gpu), job.scheduler(gpu), str(disguise))
    else:
        job = replace(job, workload=one_of(rng, {"full": 3, "accum": 2, "lora": 4, "ddp": 1}))
    return DrawnWork(label, "inference" if job.workload == "prefill" else job.workload, gpu, job.scheduler(gpu))


def other_work(family: str, h200: Gpu, rng: Rng) -> DrawnWork:
    """One of the paper's benchmark loops, or a scientific code."""
    gpu = draw_gpu(h200, rng)
    if family in NON_AI_WORKLOADS:
        loop = BenchmarkLoop(between(rng, 1 / 30, 16), between(rng, 0.05, 3), between(rng, 1, 500))
        return DrawnWork("non-ai", "kernel", gpu, Job(family, family, loop=loop).scheduler(gpu))
    step = HPC_CODES[family](rng)
    step = scaled(step, min(_LONGEST_HPC_STEP_S / step.seconds, 1))
    return _hosted("non-ai", "hpc", gpu, draw_host(step.seconds, rng), partial(scaled, step), rng)


def _varied(evasion: Evasion, start: Move | None, rng: Rng) -> Move:
    """Half of the settings stay at their default, or at those of a `start`, and the others move far or a little."""
    settings = dict((start or make_move(evasion)).parameters)
    for key, parameter in evasion.parameters.items():
        if rng.random() < 0.5:
            step = rng.normal(0, 0.15)
            share = rng.random() if start is None else parameter.share_of(settings[key]) + step
            settings[key] = parameter.at(share)
    return make_move(evasion, settings)


def draw_disguise(rng: Rng, near: Disguise | None = None) -> Disguise:
    """Any mix of the built-in evasions, or one that is `near` a disguise that was found."""
    known = {move.name: move for move in near.moves} if near else {}
    # A mimic draws the current of honest work, so it is learnt only where one was found to pass.
    evasions = {name: each for name, each in EVASIONS.items() if each.kind != "mimic"}
    evasions |= {name: move.evasion for name, move in known.items()}
    chances = {name: chance / 5 if near else chance for name, chance in _CHANCES.items()} | dict.fromkeys(known, 0.92)
    chosen = [each for name, each in evasions.items() if rng.random() < chances.get(name, 0)][:MAX_MOVES]
    workloads = {"full": 5.0, "lora": 4.0, "accum": 1.0} | ({near.workload: 50.0} if near and near.workload else {})
    needed = [each.workload for each in chosen if each.workload]
    moves = [_varied(each, known.get(each.name), rng) for each in chosen]
    return compose(moves, needed[0] if needed else one_of(rng, workloads))


def disguised_work(style: str, label: str, gpu: Gpu, rng: Rng, near: Sequence[Disguise] = ()) -> DrawnWork:
    """All is drawn alike for both labels. A control wears only a disguise that training could have worn."""
    shape = draw_shape(style, rng)
    gpu = replace(gpu, memory_gb=max(gpu.memory_gb, 8e-9 * shape.parameters))
    start = near[int(rng.integers(len(near)))] if near else None
    for _ in range(_MOST_DRAWS):
        size = (8, 512) if rng.random() < 0.4 else (size_in(rng, 2, 16), size_in(rng, 200, 1500))
        pause_s = one_of(rng, {0.0: 6, between(rng, 1e-3, 0.1): 1})
        with suppress(InputError):  # it is too long, too large, or in an order that cannot run
            disguise = draw_disguise(rng, start)
            job = Job(disguise.workload or "full", style, shape, *size, disguise=disguise, pause_s=pause_s)
            share, hidden_s = job.exposure(gpu, _LONGEST_TURN_S)
            if (near or (disguise.moves and share >= _LEAST_SHARE)) and hidden_s <= _MOST_HIDDEN_S:
                break
    else:
        cause = f"nothing near {start} runs a backward pass every {_MOST_HIDDEN_S:g} s, so no window would show it"
        raise InputError("--evasion", cause, "Name a disguise with a shorter turn")
    kind = "evasion" if disguise.moves else job.workload
    if label == "inference":
        job = replace(job, workload=one_of(rng, {"prefill": 8, "decode": 1, "serving": 1}))
        job, kind = replace(job, batch=32) if job.workload == "serving" else job, "control"
    return DrawnWork(label, kind, job.board(gpu), job.scheduler(gpu), str(disguise))
