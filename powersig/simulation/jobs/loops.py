"""The workloads, as endless streams of steps: those of a model, and the paper's benchmark loops."""

import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from pathlib import Path

import numpy as np

from powersig.simulation.catalog import Gpu, ModelShape
from powersig.simulation.hardware.timing import FITTED_STACK, Op, Timer
from powersig.simulation.jobs.networks import Transformer
from powersig.simulation.jobs.steps import ANSWER_TOKENS, TRAINING_WORKLOADS, Setup, step_work
from powersig.simulation.kernels import Kernels, Kind, Phase

MODEL_WORKLOADS = ("prefill", "decode", "graph_decode", "serving", *TRAINING_WORKLOADS)
NON_AI_WORKLOADS = tomllib.loads(Path(__file__).with_name("non_ai.toml").read_text())
SLOTS = {"graph_decode": 32, "serving": 32}  # these replace the model's usual batch
_BUSY_SHARE = 0.7  # the share of a server's slots that its arrivals keep in use
_STEP_TOKENS = 8192  # waiting prompts share a step up to about this many tokens, a usual budget of serving engines
_VALUES = 1 << 26  # 256 MB of float32


def model_steps(workload: str, setup: Setup, rng: np.random.Generator) -> Iterator[Kernels]:
    """`prefill` is forward passes over whole prompts, which is what the paper calls inference."""
    if workload in ("decode", "graph_decode"):
        return repeat(setup.paused(setup.token(fused=workload == "graph_decode")))
    if workload != "serving":
        return repeat(step_work(setup, workload).kernels)
    if isinstance(model := setup.whole_sequences(), Transformer):
        return _serving(setup, rng)
    return model.served(_BUSY_SHARE, ANSWER_TOKENS, rng) if model.program.decode else model_steps("prefill", setup, rng)


@lru_cache(maxsize=2)  # a search records one server many times
def _engine(setup: Setup) -> Callable[[int, int], tuple[Kernels, float]]:
    """What makes a server's step for so many running answers and tokens of new prompts, and says how long it takes."""

    @lru_cache(maxsize=2048)
    def engine_step(running: int, prompt_tokens: int) -> tuple[Kernels, float]:
        assert isinstance(setup.shape, ModelShape)
        model = Transformer(setup.shape, setup.gpu, running + prompt_tokens, max(running, 1), setup.context, fused=True)
        step = setup.paused(model.forward(Phase.FORWARD if prompt_tokens else Phase.DECODE))
        return step, float((step.duration_s + step.host_s + setup.gpu.gap_s).sum())

    return engine_step


def _serving(setup: Setup, rng: np.random.Generator) -> Iterator[Kernels]:
    """Continuous batching: requests arrive at random, and each prompt joins a step of the running answers.

    Arrivals are a Poisson process, answers have geometric lengths, and requests wait in a queue for a free slot.
    """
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
                idle_s = quiet_steps * float(engine_step(1, 0)[0].duration_s.sum())
            else:
                idle_s = rng.exponential(1 / rate_hz)
        joins = min(waiting, slots - running, prompts_per_step)
        # Engines pad prompts to a few sizes, for which they have captured graphs.
        prompt_tokens = sum(max(prompt * int(rng.integers(1, 8)) // 4, 1) for _ in range(joins)) if joins else 0
        step, step_s = engine_step(running, prompt_tokens)
        # The workload's own pause is already in the step.
        yield step.delayed(setup.gpu.step_pause_s + idle_s) if idle_s else step
        waiting -= joins
        running += joins - int(rng.binomial(running, 1 / answer))


@dataclass(frozen=True)
class BenchmarkLoop:
    """How a loop differs from the usual one, as factors: on its data, its time between waits and its pause in each."""

    size: float = 1.0
    between_waits: float = 1.0
    pause: float = 1.0

    def steps(self, name: str, gpu: Gpu) -> Iterator[Kernels]:
        """Launch the operation over and over, and wait for the GPU now and then."""
        if not (rows := NON_AI_WORKLOADS[name]):  # an idle GPU is one long gap after another
            return repeat(Kernels.of(Kind.TRANSFER, Phase.OTHER, [0.0], host_s=0.25, waits=True))
        kernels = Kernels.join([_launches(Timer(gpu, FITTED_STACK), _VALUES * self.size, *row) for row in rows])
        times = max(round(gpu.sync_every_s * self.between_waits / kernels.duration_s.sum()), 1)
        return repeat(kernels.repeated(times).delayed(gpu.sync_pause_s * self.pause))


def _launches(timer: Timer, values: float, kind: str, *sizes: float) -> Kernels:
    """The kernels of one row of non_ai.toml, which says what its sizes mean."""
    if kind == "square":
        return timer.listed([Op.matrix(values**0.5, values**0.5 / sizes[0], values**0.5)], Phase.OTHER)
    if kind == "tall":
        return timer.listed([Op.matrix(values / sizes[1], sizes[0], sizes[1])], Phase.OTHER)
    if kind == "transfer":
        return timer.transfers([sizes[0] * values / (timer.gpu.host_link_gb_s * 1e9)], Phase.OTHER)
    return timer.streams(values * np.array(sizes), Phase.OTHER, kind=Kind[kind.upper()])
