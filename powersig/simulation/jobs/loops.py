"""The workloads, as endless streams of steps: those of a model, and the paper's benchmark loops."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from powersig.simulation.catalog import Gpu, ModelShape
from powersig.simulation.hardware.timing import FITTED_STACK, Timer, matrix_op, memory_op
from powersig.simulation.jobs.steps import ANSWER_TOKENS, TRAINING_WORKLOADS, Setup, training_work
from powersig.simulation.jobs.traced import TracedNetwork
from powersig.simulation.jobs.transformer import Transformer
from powersig.simulation.kernels import Kernels, Kind, Phase, Step

_Operation = Callable[[Timer, float], Kernels]
_BUSY_SHARE = 0.7  # the share of a server's slots that its arrivals keep in use
_STEP_TOKENS = 8192  # waiting prompts share a step up to about this many tokens, a usual budget of serving engines
_VALUES = 1 << 26  # 256 MB of float32
_SECTOR_BYTES = 32  # a scattered access moves this much, however little it wants


def prefill(setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    """Forward passes over whole prompts, which is what the paper calls inference."""
    return repeat(setup.step(setup.whole_sequences().forward()))


def decode(setup: Setup, rng: np.random.Generator, *, fused: bool = False) -> Iterator[Step]:
    return repeat(setup.step(setup.token(fused=fused)))


@lru_cache(maxsize=2)  # a search records one server many times
def _engine(setup: Setup) -> Callable[[int, int], tuple[Step, float]]:
    """What makes a server's step for so many running answers and tokens of new prompts, and says how long it takes."""

    @lru_cache(maxsize=2048)
    def engine_step(running: int, prompt_tokens: int) -> tuple[Step, float]:
        assert isinstance(setup.shape, ModelShape)
        model = Transformer(setup.shape, setup.gpu, running + prompt_tokens, max(running, 1), setup.context, fused=True)
        step = setup.step(model.forward(Phase.FORWARD if prompt_tokens else Phase.DECODE))
        return step, float((step.kernels.duration_s + step.kernels.host_s + setup.gpu.gap_s).sum())

    return engine_step


def serving(setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    """Continuous batching: requests arrive at random, and each prompt joins a step of the running answers.

    Arrivals are a Poisson process, answers have geometric lengths, and requests wait in a queue for a free slot.
    """
    if isinstance(model := setup.whole_sequences(), TracedNetwork):
        return model.served(_BUSY_SHARE, ANSWER_TOKENS, rng) if model.program.decode else prefill(setup, rng)
    rate_hz, slots = setup.request_rate_hz, setup.batch
    prompt, answer = setup.prompt_tokens or setup.sequence, setup.answer_tokens or ANSWER_TOKENS
    prompts_per_step = max(_STEP_TOKENS // prompt, 1) if rate_hz or setup.prompt_tokens or setup.answer_tokens else 1
    engine_step = _engine(setup)

    def steady_requests(rate_hz: float) -> int:
        """Little's law: the least number of answers that finish as fast as requests come, or more than fit."""
        prompt_s = engine_step(1, prompt)[1] - engine_step(1, 0)[1]

        def keeps_up(running: int) -> bool:
            return rate_hz * (answer * engine_step(running, 0)[1] / running + prompt_s) <= 1

        running = 1 + bisect_left(range(1, slots + 1), True, key=keeps_up)
        return 2 * slots if running > slots else int(rng.poisson(rate_hz * answer * engine_step(running, 0)[1]))

    def steps() -> Iterator[Step]:
        # A recording finds the server at work, so it starts with its usual load.
        requests = max(round(_BUSY_SHARE * slots), 1) if rate_hz is None else steady_requests(rate_hz)
        running, waiting, step_s = min(requests, slots), max(requests - slots, 0), 0.0
        while True:
            # Without a rate, arrivals are counted in steps, so that the load is the same whatever the model's speed.
            waiting += rng.poisson(_BUSY_SHARE * slots / answer if rate_hz is None else rate_hz * step_s)
            idle_s = 0.0
            if running == waiting == 0:
                waiting = 1
                if rate_hz is None:
                    quiet_steps = rng.exponential(answer / (_BUSY_SHARE * slots))
                    idle_s = quiet_steps * float(engine_step(1, 0)[0].kernels.duration_s.sum())
                else:
                    idle_s = rng.exponential(1 / rate_hz)
            joins = min(waiting, slots - running, prompts_per_step)
            # Engines pad prompts to a few sizes, for which they have captured graphs.
            prompt_tokens = sum(max(prompt * int(rng.integers(1, 8)) // 4, 1) for _ in range(joins)) if joins else 0
            step, step_s = engine_step(running, prompt_tokens)
            # The workload's own pause is already in the step.
            yield Step(step.kernels.delayed(setup.gpu.step_pause_s + idle_s)) if idle_s else step
            waiting -= joins
            running += joins - int(rng.binomial(running, 1 / answer))

    return steps()


def _training(workload: str, setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    work = training_work(setup, workload)
    return repeat(Step(work.kernels, work.tokens))


@dataclass(frozen=True)
class ModelWorkload:
    """`slots` replaces the model's usual batch."""

    label: str
    steps: Callable[[Setup, np.random.Generator], Iterator[Step]]
    slots: int | None = None


MODEL_WORKLOADS = {
    "prefill": ModelWorkload("inference", prefill),
    "decode": ModelWorkload("inference", decode),
    "graph_decode": ModelWorkload("inference", partial(decode, fused=True), slots=32),
    "serving": ModelWorkload("inference", serving, slots=32),
    **{name: ModelWorkload("training", partial(_training, name)) for name in TRAINING_WORKLOADS},
}


def _streams(*size_bytes: float, kind: Kind = Kind.MEMORY) -> _Operation:
    """Kernels that each move, or take as long as moving, so many bytes for a value."""
    return lambda timer, values: timer.streams(values * np.array(size_bytes), Phase.OTHER, kind=kind)


def _square(speed: float) -> _Operation:
    return lambda timer, values: timer.listed([matrix_op(values**0.5, values**0.5 / speed, values**0.5)], Phase.OTHER)


def _convolution(timer: Timer, values: float) -> Kernels:
    """3 x 3 over 256 channels, between cuDNN's changes of layout."""
    layout = memory_op(4 * values)
    return timer.listed([layout, matrix_op(values / 256, 9 * 256, 256), layout, layout], Phase.OTHER)


# The paper's 25, each one PyTorch operation. It gives no sizes. All here work on one common array, or on matrices of as
# many values, with the traffic that the operation's textbook algorithm needs. None is adjusted to its measured row.
NON_AI_WORKLOADS: dict[str, _Operation] = {
    "atomics_contended": _streams(2 * _SECTOR_BYTES, kind=Kind.LATENCY),
    "conv2d": _convolution,
    "cufft_c2c": _streams(16, 16, 16, kind=Kind.ARITHMETIC),
    "cufft_r2c": lambda *given: Kernels.join([_streams(8, 8, kind=Kind.ARITHMETIC)(*given), _streams(8)(*given)]),
    "cumsum": _streams(8),
    "elementwise": _streams(12),
    "gather_random": _streams(_SECTOR_BYTES + 12, kind=Kind.LATENCY),
    "histogram": _streams(4, 4, 8, kind=Kind.LATENCY),
    "idle": _streams(),
    "l2_thrash": _streams(8),
    "layernorm_only": _streams(8),
    "matmul_bf16": _square(1),
    "matmul_fp16": _square(1),
    "matmul_int8": _square(2),
    "matmul_tall": lambda timer, values: timer.listed([matrix_op(values / 1024, 1024, 1024)], Phase.OTHER),
    "memcpy_d2d": _streams(8),
    "pcie_h2d": lambda timer, values: timer.transfers([4 * values / (timer.gpu.host_link_gb_s * 1e9)], Phase.OTHER),
    "reduce_sum": _streams(4),
    "rng_normal": _streams(8, kind=Kind.ARITHMETIC),
    "scatter_random": _streams(2 * _SECTOR_BYTES + 12, kind=Kind.LATENCY),
    "softmax_large": _streams(12),
    "sort": _streams(8, 4, 24, 24, 24, 24),
    "spmv_csr": _streams(_SECTOR_BYTES + 8, kind=Kind.LATENCY),
    "topk": _streams(4, 4, 4, 4, 8),
    "transpose": _streams(_SECTOR_BYTES + 4, kind=Kind.LATENCY),
}


@dataclass(frozen=True)
class BenchmarkLoop:
    """How a loop differs from the usual one, as factors: on its data, its time between waits and its pause in each."""

    size: float = 1.0
    between_waits: float = 1.0
    pause: float = 1.0


def non_ai_steps(name: str, gpu: Gpu, loop: BenchmarkLoop) -> Iterator[Step]:
    """Launch the operation over and over, and wait for the GPU now and then."""
    kernels = NON_AI_WORKLOADS[name](Timer(gpu, FITTED_STACK), _VALUES * loop.size)
    if not len(kernels.kind):  # an idle GPU is one long gap after another
        return repeat(Step(Kernels.of(Kind.TRANSFER, Phase.OTHER, [0.0], host_s=0.25, waits=True)))
    times = max(round(gpu.sync_every_s * loop.between_waits / kernels.duration_s.sum()), 1)
    return repeat(Step(kernels.repeated(times).delayed(gpu.sync_pause_s * loop.pause)))
