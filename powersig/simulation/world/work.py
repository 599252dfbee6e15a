"""Draw one job: a traced program, a language model of the built-in kind, one in disguise, or work that is not AI."""

from collections.abc import Sequence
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
from powersig.simulation.jobs.networks import Program, TracedNetwork, spread_over
from powersig.simulation.kernels import Kernels, Kind, Phase, Scheduler
from powersig.simulation.planning import Job
from powersig.simulation.world.bench import Rng, between, draw_gpu, draw_host, one_of, size_in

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
_GENERAL = (Kind.ARITHMETIC, Kind.ARITHMETIC, Kind.MEMORY)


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


def traced_work(programs: Sequence[Program], label: str, h200: Gpu, rng: Rng) -> DrawnWork:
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
    slots, answer_tokens = min(batch, 64), size_in(rng, 8, 400)
    if kind == "serving":
        steps = partial(TracedNetwork(program, timer, slots).served, rng.uniform(0.1, 0.9), answer_tokens)
        return DrawnWork(label, kind, gpu, scheduler_of(steps, gpu))
    other = programs[-1]
    before = [TracedNetwork(other, timer, _draw_batch(other, timer, rng, 1)).forward()] if rng.random() < 0.08 else []
    repeats = size_in(rng, 1, 20) if before or rng.random() < 0.08 else 1

    def step(size: float) -> Kernels:
        network = TracedNetwork(program, timer, max(batch * size, 0.25))
        if label == "training":
            own = regimen.step(network)
        else:
            own = network.token() if kind == "decode" else network.forward()
        if kind == "generate":
            token = TracedNetwork(program, timer, slots).token()
            return Kernels.join([*before, own, token.repeated(min(answer_tokens, _MOST_KERNELS // len(token.kind)))])
        return Kernels.join([*before, own.repeated(max(min(repeats, int(2 / own.seconds)), 1))])

    return DrawnWork(label, kind, gpu, scheduler_of(partial(draw_host(step(1).seconds, rng).steps, step), gpu))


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
    # Memory sets no limit here, but it does decide whether the optimizer is paged.
    gpu = replace(
        gpu, memory_gb=max(h200.memory_gb, 7e-9 * shape.parameters + 1e-9 * batch * sequence * 4 * shape.width * 80)
    )
    job = Job("prefill", style, shape, batch, sequence, pause_s=pause_s)
    if label == "inference":
        job = replace(job, workload=one_of(rng, {"prefill": 6, "decode": 1, "graph_decode": 1, "serving": 2.5}))
        if job.workload == "serving" and rng.random() < 0.6:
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
    host = replace(draw_host(step.seconds, rng), chores=0)
    return DrawnWork("non-ai", "hpc", gpu, scheduler_of(partial(host.steps, partial(scaled, step)), gpu))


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
    evasions = {**EVASIONS, **{name: move.evasion for name, move in known.items()}}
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


def _some(rng: Rng, count: int, usual_s: float, kinds: tuple[Kind, ...] = _GENERAL, waits: float = 0.0) -> Kernels:
    """So many different kernels, whose times scatter round the usual one. The host waits before a share of them."""
    duration_s = usual_s * np.exp(rng.uniform(0.2, 1.8) * rng.standard_normal(count)) + 1.5e-6
    kind, waiting = rng.choice(kinds, count), rng.random(count) < waits
    return Kernels.of(kind, Phase.OTHER, duration_s, 4e-6 + waiting * between(rng, 3e-6, 3e-4), waiting)


def scaled(kernels: Kernels, factor: float) -> Kernels:
    """The same kernels on a problem that is so many times as large."""
    return Kernels(kernels.kind, kernels.phase, kernels.duration_s * factor + 1e-6, kernels.host_s, kernels.waits)


def _times(rng: Rng, most: float) -> int:
    return size_in(rng, 1, most)


def _stencils(rng: Rng) -> Kernels:
    """Explicit hydrodynamics: sweeps over a grid, with the small kernels and copies of a halo exchange between."""
    sweep_s, halo = between(rng, 5e-5, 1e-2), _some(rng, _times(rng, 30), 4e-6, (*_GENERAL, Kind.TRANSFER), 0.5)
    sweeps = (_some(rng, _times(rng, 6), sweep_s, waits=0.3) for _ in range(_times(rng, 20)))
    return Kernels.join([part for sweep in sweeps for part in (sweep, halo)[: rng.integers(1, 3)]])


def _krylov(rng: Rng) -> Kernels:
    """Conjugate gradients: a sparse product, vector updates, and dot products that the host waits for."""
    vector_s = between(rng, 5e-6, 3e-2)
    product = _some(rng, 1, 4 * vector_s, (Kind.LATENCY, Kind.ARITHMETIC, Kind.MEMORY))
    iteration = Kernels.join([product, _some(rng, size_in(rng, 3, 12), vector_s, (Kind.MEMORY,), 0.3)])
    return Kernels.join([_some(rng, _times(rng, 10), 5 * vector_s), iteration.repeated(_times(rng, 200))])


def _multigrid(rng: Rng) -> Kernels:
    smoother = _some(rng, _times(rng, 5), between(rng, 1e-4, 2e-2), waits=0.1).repeated(_times(rng, 4))
    down = [scaled(smoother, factor) for factor in float(rng.choice([4, 8])) ** -np.arange(rng.integers(3, 9))]
    return Kernels.join([*down, down[-1].repeated(_times(rng, 50)), *reversed(down)])


def _particles(rng: Rng) -> Kernels:
    """Molecular dynamics: forces and integration, and every so many steps a sort and a new neighbour list."""
    force_s = between(rng, 3e-5, 0.2)
    step = Kernels.join([_some(rng, _times(rng, 3), force_s), _some(rng, _times(rng, 15), force_s / 30, waits=0.2)])
    rebuild = _some(rng, _times(rng, 8), force_s / 10, (Kind.MEMORY, Kind.LATENCY)).repeated(_times(rng, 6))
    return Kernels.join([rebuild, step.repeated(_times(rng, 100))])


def _factorisation(rng: Rng) -> Kernels:
    """Blocked LU or an eigensolver: a panel of small kernels, then a matrix product on the ever smaller rest."""
    panel = _some(rng, _times(rng, 5), between(rng, 2e-6, 1e-4), waits=0.1).repeated(_times(rng, 40))
    product = _some(rng, _times(rng, 3), between(rng, 5e-5, 5e-2), (Kind.MATRIX,))
    left = np.linspace(1, 0.05, size_in(rng, 4, 100))
    return Kernels.join([part for share in left for part in (panel, scaled(product, share**2))])


def _spectral(rng: Rng) -> Kernels:
    """Three-dimensional transforms with their transposes, a product in Fourier space, and the way back."""
    pass_s = between(rng, 2e-5, 2e-2)
    transform = _some(rng, int(rng.integers(2, 7)), pass_s, (*_GENERAL, Kind.TRANSFER, Kind.LATENCY))
    fields = _times(rng, 9)
    back = transform.part(slice(None, None, -1))
    return Kernels.join([transform.repeated(fields), _some(rng, _times(rng, 6), pass_s), back.repeated(fields)])


def _graph(rng: Rng) -> Kernels:
    """A search whose frontier swells and dwindles, with the host deciding after each round."""
    visit = _some(rng, _times(rng, 20), between(rng, 1e-6, 3e-3), (*_GENERAL, Kind.LATENCY, Kind.TRANSFER), 0.5)
    rounds = np.linspace(-3, 3, size_in(rng, 5, 100))
    return Kernels.join([scaled(visit, share) for share in np.exp(rng.normal(-(rounds**2), 0.3))])


def _chemistry(rng: Rng) -> Kernels:
    """A self-consistent field: batches of integrals of uneven size, contracted by matrix products."""
    batch = _some(rng, _times(rng, 12), between(rng, 1e-5, 5e-2), (*_GENERAL, Kind.MATRIX), 0.3)
    sizes = np.exp(rng.uniform(0, 1) * rng.standard_normal(_times(rng, 60)))
    solver = _some(rng, _times(rng, 6), 5e-6, waits=0.1).repeated(_times(rng, 500))
    return Kernels.join([*(scaled(batch, size) for size in sizes), solver])


def _frames(rng: Rng) -> Kernels:
    """Rendering, transcoding or signal processing: a chain of filters between copies."""
    return _some(rng, size_in(rng, 2, 60), between(rng, 1e-5, 1e-2), (*_GENERAL, *_GENERAL, Kind.TRANSFER), 0.15)


def _sampling(rng: Rng) -> Kernels:
    """Monte Carlo, hashing or a benchmark: a few kernels, each over and over."""
    kernel_s, kinds = between(rng, 1e-5, 0.3), (*_GENERAL, *_GENERAL, Kind.MATRIX, Kind.TRANSFER)
    return Kernels.join([_some(rng, 1, kernel_s, kinds, 0.4).repeated(_times(rng, 100)) for _ in range(_times(rng, 5))])


# Loops like those of real scientific and media codes. Each function draws one time step or frame. They are as periodic
# as training, and some are as symmetric in time: multigrid goes down its levels and up again.
HPC_CODES = {
    "stencils": _stencils,
    "krylov": _krylov,
    "multigrid": _multigrid,
    "particles": _particles,
    "factorisation": _factorisation,
    "spectral": _spectral,
    "graph": _graph,
    "chemistry": _chemistry,
    "frames": _frames,
    "sampling": _sampling,
}
