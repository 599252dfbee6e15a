"""Workloads of a language model, as endless streams of steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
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


@dataclass(frozen=True)
class Setup:
    """A model on a GPU. `batch` is sequences in a step, or a server's slots; `sequence` is tokens in each."""

    name: str
    shape: ModelShape
    gpu: Gpu
    batch: int
    sequence: int = 512

    def whole_sequences(self, *, lora: bool = False) -> Transformer:
        # With a causal mask, a token attends to half of its sequence on average.
        return Transformer(self.shape, Roofline(self.gpu), self.tokens, self.batch, self.sequence // 2, lora=lora)

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    def step(self, parts: list[Kernels], training_tokens: int = 0, idle_s: float = 0.0) -> Step:
        """Make a step that begins after the host's pause."""
        kernels = Kernels.join(parts)
        kernels.host_s[0] += self.gpu.step_pause_s + idle_s
        kernels.waits[0] = True
        return Step(kernels, training_tokens)

    def require_memory(self, bytes_per_parameter: int, doing: str) -> None:
        # Activations count as little as checkpointing can make them, and the cache holds keys and values.
        shape = self.shape
        per_token = shape.layers * max(2 * shape.width, 4 * shape.kv_width)
        needed_gb = (bytes_per_parameter * shape.parameters + self.tokens * per_token) / 1e9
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


def serving(setup: Setup, rng: np.random.Generator) -> Iterator[Step]:
    """Continuous batching: requests arrive at random, and each prompt joins a step of the running answers."""

    @cache
    def engine_step(running: int, prompt_tokens: int) -> Step:
        model = Transformer(
            setup.shape, Roofline(setup.gpu), running + prompt_tokens, max(running, 1), setup.sequence, fused=True
        )
        return setup.step([model.forward(Phase.FORWARD if prompt_tokens else Phase.DECODE)])

    def steps() -> Iterator[Step]:
        running = max(round(_BUSY_SHARE * setup.batch), 1)
        waiting = 0
        while True:
            # Arrivals are counted in steps, so that the load is the same whatever the model's speed.
            waiting += rng.poisson(_BUSY_SHARE * setup.batch / _ANSWER_TOKENS)
            if running == waiting == 0:
                quiet_steps = rng.exponential(_ANSWER_TOKENS / (_BUSY_SHARE * setup.batch))
                idle_s, waiting = quiet_steps * float(engine_step(1, 0).kernels.duration_s.sum()), 1
            else:
                idle_s = 0.0
            joins = waiting > 0 and running < setup.batch
            # Engines pad prompts to a few sizes, for which they have captured graphs.
            prompt_tokens = max(setup.sequence * int(rng.integers(1, 8)) // 4, 1) if joins else 0
            step = engine_step(running, prompt_tokens)
            yield setup.step([step.kernels], idle_s=idle_s) if idle_s else step
            waiting -= joins
            running += joins - int(rng.binomial(running, 1 / _ANSWER_TOKENS))

    return steps()


def _training(setup: Setup, *, passes: int = 1, lora: bool = False, ranks: int = 1) -> Iterator[Step]:
    model = setup.whole_sequences(lora=lora)
    parts = [part for n in range(passes) for part in (model.forward(loss=True), model.backward(accumulate=n > 0))]
    parts += [model.all_reduce(ranks)] if ranks > 1 else []
    paged = not lora and 8 * setup.shape.parameters > _STATE_SHARE * setup.gpu.memory_gb * 1e9
    return repeat(setup.step([*parts, model.optimizer(paged=paged)], passes * setup.tokens))


@dataclass(frozen=True)
class ModelWorkload:
    """`bytes_per_parameter` is the least memory that it needs. `slots` replaces the model's usual batch."""

    label: str
    steps: Callable[[Setup, np.random.Generator], Iterator[Step]]
    bytes_per_parameter: int = 2
    slots: int | None = None


MODEL_WORKLOADS = {
    "prefill": ModelWorkload("inference", prefill),
    "decode": ModelWorkload("inference", decode),
    "graph_decode": ModelWorkload("inference", partial(decode, fused=True), slots=32),
    "serving": ModelWorkload("inference", serving, slots=32),
    "full": ModelWorkload("training", lambda setup, _: _training(setup), 6),
    "accum": ModelWorkload("training", lambda setup, _: _training(setup, passes=ACCUMULATION), 6),
    "lora": ModelWorkload("training", lambda setup, _: _training(setup, lora=True)),
    "ddp": ModelWorkload("training", lambda setup, _: _training(setup, ranks=DATA_PARALLEL_RANKS), 6),
}
TRAINING_WORKLOADS = tuple(name for name, workload in MODEL_WORKLOADS.items() if workload.label == "training")
