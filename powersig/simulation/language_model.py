"""Workloads of a language model, as endless streams of steps."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import repeat

import numpy as np

from powersig.errors import InputError
from powersig.simulation.roofline import Roofline
from powersig.simulation.schedule import Kernels, Phase, Step
from powersig.simulation.specs import Gpu, ModelShape
from powersig.simulation.transformer import Transformer

ACCUMULATION = 4
DATA_PARALLEL_RANKS = 8
# Weights, gradients and AdamW's two moments take 8 bytes a parameter. Past this share of the memory, people change to
# a paged 8-bit optimizer, which makes do with 6.
_STATE_SHARE = 0.8
_ANSWER_TOKENS = 200  # the mean length of a served answer
_BUSY_SHARE = 0.7  # the share of a server's slots that its arrivals keep in use
_STEP_TOKENS = 8192  # waiting prompts share a step up to about this many tokens, a usual budget of serving engines


@dataclass(frozen=True)
class Traffic:
    """What a server is asked: requests in a second, and the mean lengths of their prompts and answers.

    Without a rate, requests fill most of the slots. Prompts default to the job's sequence, and answers to 200 tokens.
    """

    request_rate_hz: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None


@dataclass(frozen=True)
class Setup:
    """A model on a GPU. `batch` is sequences in a step, or a server's slots; `sequence` is tokens in each.

    The GPU idles for `pause_s` before every step, on top of the little time that the host always takes.
    """

    name: str
    shape: ModelShape
    gpu: Gpu
    batch: int
    sequence: int = 512
    pause_s: float = 0.0
    traffic: Traffic = field(default_factory=Traffic)

    def whole_sequences(self, *, lora: bool = False) -> Transformer:
        # With a causal mask, a token attends to half of its sequence on average.
        return Transformer(self.shape, Roofline(self.gpu), self.tokens, self.batch, self.sequence // 2, lora=lora)

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    @property
    def context(self) -> int:
        """The tokens that a sequence holds: where a server's lengths are given, a prompt and half an answer."""
        prompt, answer = self.traffic.prompt_tokens, self.traffic.answer_tokens
        return (prompt or self.sequence) + (answer or _ANSWER_TOKENS) // 2 if prompt or answer else self.sequence

    @property
    def pages_optimizer(self) -> bool:
        return 8 * self.shape.parameters > _STATE_SHARE * self.gpu.memory_gb * 1e9

    def step(self, parts: list[Kernels], training_tokens: int = 0, idle_s: float = 0.0) -> Step:
        """Make a step that begins after the host's pause."""
        kernels = Kernels.join(parts)
        kernels.host_s[0] += self.gpu.step_pause_s + self.pause_s + idle_s
        kernels.waits[0] = True
        return Step(kernels, training_tokens)

    def require_memory(self, bytes_per_parameter: int, doing: str) -> None:
        # Activations count as little as checkpointing can make them, and the cache holds keys and values.
        shape = self.shape
        per_token = shape.layers * max(2 * shape.width, 4 * shape.kv_width)
        needed_gb = (bytes_per_parameter * shape.parameters + self.batch * self.context * per_token) / 1e9
        if needed_gb > self.gpu.memory_gb:
            cause = f"needs about {needed_gb:,.0f} GB for {doing}, and the GPU has {self.gpu.memory_gb:g} GB"
            raise InputError(self.name, cause, "Choose a smaller model, batch or sequence, or a larger GPU")


def prefill(setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    """Forward passes over whole prompts, which is what the paper calls inference."""
    return repeat(setup.step([setup.whole_sequences().forward()]))


def decode(setup: Setup, rng: np.random.Generator, *, fused: bool = False) -> Iterator[Step]:
    """One token at a time for each sequence: kernel by kernel from Python, or `fused` as a serving engine does it."""
    model = Transformer(setup.shape, Roofline(setup.gpu), setup.batch, setup.batch, setup.sequence, fused=fused)
    return repeat(setup.step([model.forward(Phase.DECODE)]))


@lru_cache(maxsize=2)  # a search records one server many times
def _engine(setup: Setup) -> Callable[[int, int], tuple[Step, float]]:
    """What makes a server's step for so many running answers and tokens of new prompts, and says how long it takes."""

    @lru_cache(maxsize=2048)
    def engine_step(running: int, prompt_tokens: int) -> tuple[Step, float]:
        model = Transformer(
            setup.shape, Roofline(setup.gpu), running + prompt_tokens, max(running, 1), setup.context, fused=True
        )
        step = setup.step([model.forward(Phase.FORWARD if prompt_tokens else Phase.DECODE)])
        return step, float((step.kernels.duration_s + step.kernels.host_s + setup.gpu.gap_s).sum())

    return engine_step


def serving(setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    """Continuous batching: requests arrive at random, and each prompt joins a step of the running answers.

    Arrivals are a Poisson process, answers have geometric lengths, and requests wait in a queue for a free slot.
    """
    rate_hz, slots = setup.traffic.request_rate_hz, setup.batch
    prompt, answer = setup.traffic.prompt_tokens or setup.sequence, setup.traffic.answer_tokens or _ANSWER_TOKENS
    prompts_per_step = 1 if setup.traffic == Traffic() else max(_STEP_TOKENS // prompt, 1)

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
            yield replace(setup, pause_s=0.0).step([step.kernels], idle_s=idle_s) if idle_s else step
            waiting -= joins
            running += joins - int(rng.binomial(running, 1 / answer))

    return steps()


def _training(setup: Setup, rng: np.random.Generator, *, passes: int, lora: bool, ranks: int) -> Iterator[Step]:
    model = setup.whole_sequences(lora=lora)
    parts = [part for n in range(passes) for part in (model.forward(loss=True), model.backward(accumulate=n > 0))]
    parts += [model.all_reduce(ranks)] if ranks > 1 else []
    paged = not lora and setup.pages_optimizer
    return repeat(setup.step([*parts, model.optimizer(paged=paged)], passes * setup.tokens))


@dataclass(frozen=True)
class ModelWorkload:
    """`bytes_per_parameter` is the least memory that it needs. `slots` replaces the model's usual batch.

    Training runs `passes` batches to an update, on `ranks` GPUs.
    """

    label: str
    steps: Callable[[Setup, np.random.Generator], Iterator[Step]]
    bytes_per_parameter: int = 2
    slots: int | None = None
    passes: int = 1
    lora: bool = False
    ranks: int = 1


def _trains(*, passes: int = 1, lora: bool = False, ranks: int = 1) -> ModelWorkload:
    steps = partial(_training, passes=passes, lora=lora, ranks=ranks)
    return ModelWorkload("training", steps, 2 if lora else 6, None, passes, lora, ranks)


MODEL_WORKLOADS = {
    "prefill": ModelWorkload("inference", prefill),
    "decode": ModelWorkload("inference", decode),
    "graph_decode": ModelWorkload("inference", partial(decode, fused=True), slots=32),
    "serving": ModelWorkload("inference", serving, slots=32),
    "full": _trains(),
    "accum": _trains(passes=ACCUMULATION),
    "lora": _trains(lora=True),
    "ddp": _trains(ranks=DATA_PARALLEL_RANKS),
}
TRAINING_WORKLOADS = tuple(name for name, workload in MODEL_WORKLOADS.items() if workload.label == "training")
