"""One step of a model: what may be asked of it, its kernels, what each is for, and what each has to wait for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from powersig.errors import InputError
from powersig.simulation.catalog import Gpu, ModelShape
from powersig.simulation.hardware.timing import FITTED_STACK, Role, SoftwareStack, Timer
from powersig.simulation.jobs.networks import Program, TracedNetwork, Transformer
from powersig.simulation.kernels import MAX_KERNELS, NOTHING, EndlessTurnError, Indices, Kernels, Phase
from powersig.trace import Floats

# Weights, gradients and AdamW's two moments take 8 bytes a parameter. Past this share of the memory, people change to
# a paged 8-bit optimizer, which makes do with 6.
_STATE_SHARE = 0.8
ANSWER_TOKENS = 200  # the mean length of a served answer

_LIMITS = {
    "batch": (1 / 1024, 1024),
    "length": (1 / 1024, 1024),
    "passes": (1, 1024),
    "forward_parts": (1, 256),
    "backward_parts": (1, 256),
    "checkpoint_layers": (0, 1024),
    "sequence": (0, 1 << 24),
}
_ORDERS = ("interleaved_layers", "padding", "defers_weights", "updates_in_backward", "spreads_update", "fused_update")

# Assumed: Adam on the host reads and writes 28 bytes a parameter, at the 200 GB/s of a two-socket server's memory.
_CPU_UPDATE_S = 28 / 200e9
# A step without gradients shifts each weight three times and updates it once, reading and writing two bytes each time.
_SHIFTS, _SHIFT_BYTES = 4, 4
TRAINING_WORKLOADS = {"full": 1, "accum": 4, "lora": 1, "ddp": 1}
"""The batches to an update in each kind of training."""
_DATA_PARALLEL_RANKS = 8


@dataclass(frozen=True)
class StepPlan:
    """What an evasion asks of a step, which is all the work of one update. The defaults give the honest step.

    The simulator's harness and the PyTorch trainer each build the step from it, so the asker never sets its cost.

    Parameters
    ----------
    batch, length, passes : float, float, int
        Multiples of the sequences in a batch, of the tokens in each, and of the batches between two updates.
    forward_parts, backward_parts : int
        Each batch goes forward in so many parts, and then backward in so many.
    checkpoint_layers : int
        The backward pass first runs so many layers at a time forward again.
    lagged : bool
        The update works on the step before. In the simulator the loss also works on the batch before, and the backward
        pass on the one before that, so they may all overlap.
    cpu_optimizer, rollouts, forward_only : bool
        The host updates; the model first generates its batch; two forward passes estimate the gradient.
    sequence : int
        The tokens that `length` multiplies, if not the job's own.
    interleaved_layers, padding, defers_weights, updates_in_backward, spreads_update, fused_update
        The orders of `interleave`, `pad_forward`, `defer_weights`, `fused_opt` and `spread_update`. PyTorch has to know
        them before a step. The simulator does not read them, since there a transform reorders the kernels afterwards.

    Examples
    --------
    >>> StepPlan(passes=4).within(StepPlan(passes=2, lagged=True)).passes
    8
    """

    batch: float = 1.0
    length: float = 1.0
    passes: int = 1
    forward_parts: int = 1
    backward_parts: int = 1
    checkpoint_layers: int = 0
    lagged: bool = False
    cpu_optimizer: bool = False
    rollouts: bool = False
    forward_only: bool = False
    sequence: int = 0
    interleaved_layers: int = 0
    padding: float = 0.0
    defers_weights: bool = False
    updates_in_backward: bool = False
    spreads_update: bool = False
    fused_update: bool = False

    def __post_init__(self) -> None:
        for name, (low, high) in _LIMITS.items():
            value, is_whole = getattr(self, name), isinstance(low, int)
            if not low <= value <= high or (is_whole and not hasattr(value, "__index__")):
                mend = f"Give a {'whole ' * is_whole}number from {low:g} to {high:g}"
                raise InputError("StepPlan", f"{value!r} does not suit {name}", mend)

    def within(self, outer: "StepPlan") -> "StepPlan":
        """What two evasions ask for together. Multiples multiply, and of anything else the greater counts."""
        joined: dict[str, Any] = {}
        for field in fields(self):
            own, other = getattr(self, field.name), getattr(outer, field.name)
            joined[field.name] = own * other if field.default == 1 else max(own, other)
        return StepPlan(**joined)

    def unordered(self) -> "StepPlan":
        """The part that the simulator builds a step from."""
        return StepPlan(**{name: value for name, value in vars(self).items() if name not in _ORDERS})

    def learning(self, *, is_late: bool) -> dict[str, bool]:
        """The changes to what is learnt that both executors report, and whether each holds."""
        return {
            "gradients are applied a step late": is_late,
            "it trains on its own samples": self.rollouts,
            "no backward pass, so far less is learnt from a token": self.forward_only,
        }


HONEST = StepPlan()


@dataclass(frozen=True)
class Setup:
    """A model on a GPU. `batch` is sequences in a step, or a server's slots; `sequence` is tokens in each.

    The GPU idles for `pause_s` before every step, on top of the little time that the host always takes. A server gets
    `request_rate_hz` requests, or else enough to fill most of its slots. Their mean lengths are `prompt_tokens`, or
    else a sequence, and `answer_tokens`.
    """

    name: str
    shape: ModelShape | Program
    gpu: Gpu
    batch: int
    sequence: int = 512
    pause_s: float = 0.0
    request_rate_hz: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    @property
    def context(self) -> int:
        """The tokens that a sequence holds: where a server's lengths are given, a prompt and half an answer."""
        prompt, answer = self.prompt_tokens, self.answer_tokens
        return (prompt or self.sequence) + (answer or ANSWER_TOKENS) // 2 if prompt or answer else self.sequence

    def whole_sequences(self, *, lora: bool = False, parts: int = 1) -> Transformer | TracedNetwork:
        """The model on one of so many equal parts of a batch. Rounding up keeps an uneven cut from saving work.

        A traced model runs as eager PyTorch does in bfloat16, and has adapters only if it was traced with them.
        """
        tokens = math.ceil(self.tokens / parts)
        if isinstance(self.shape, Program):
            return TracedNetwork(self.shape, Timer(self.gpu, SoftwareStack()), tokens / self.sequence)
        # With a causal mask, a token attends to half of its sequence on average.
        return Transformer(self.shape, self.gpu, tokens, math.ceil(self.batch / parts), self.sequence // 2, lora=lora)

    def token(self, *, fused: bool = False) -> Kernels:
        """One new token for each sequence: kernel by kernel from Python, or `fused` as a serving engine does it."""
        if isinstance(self.shape, Program):
            timer = Timer(self.gpu, SoftwareStack(fused=fused, graphed=fused))
            return TracedNetwork(self.shape, timer, self.batch).token()
        model = Transformer(self.shape, self.gpu, self.batch, self.batch, self.sequence, fused=fused)
        return model.forward(Phase.DECODE)

    def resized(self, scale: float, plan: StepPlan) -> "Setup":
        """With the plan's batch and `scale` times its length. A trace has one length, so there the batch takes both."""
        batch, length = self.batch * plan.batch, (plan.sequence or self.sequence) * plan.length
        if isinstance(self.shape, Program):
            return replace(self, batch=max(round(batch * scale * length / self.sequence), 1))
        return replace(self, batch=max(round(batch), 1), sequence=max(int(scale * round(length)), 1))

    def paused(self, kernels: Kernels) -> Kernels:
        """Kernels that begin a step, after the host's pause."""
        return kernels.delayed(self.gpu.step_pause_s + self.pause_s)

    def require_memory(self, workload: str, plan: StepPlan = HONEST) -> None:
        """Activations count as little as checkpointing can make them, and the cache holds keys and values."""
        shape, needed = self.shape, self._state_bytes(workload, plan)
        if not isinstance(shape, Program):
            needed += self.batch * self.context * shape.layers * max(2 * shape.width, 4 * shape.kv_width)
        if needed / 1e9 > self.gpu.memory_gb:
            cause = f"needs about {needed / 1e9:,.0f} GB for {workload}, and the GPU has {self.gpu.memory_gb:g} GB"
            raise InputError(self.name, cause, "Choose a smaller model, batch or sequence, or a larger GPU")

    def batches_that_fit(self, workload: str, plan: StepPlan) -> float:
        """How many can wait for their backward pass at once. Two always can, as one is the honest run's."""
        shape = self.shape
        if isinstance(shape, Program):  # the products' inputs
            size = self.batch * shape.forward.size_bytes[1, shape.forward.role <= Role.ATTENTION].sum() / 2
        else:
            inner = shape.feed_forward * (shape.active_experts + shape.shared_experts or 1) * (2 + shape.gated)
            values = 4 * shape.width + 2 * shape.query_width + 2 * shape.kv_width + inner
            size = 2 * self.tokens * shape.layers * (shape.width if plan.checkpoint_layers else values)
        return max((self.gpu.memory_gb * 1e9 - self._state_bytes(workload, plan)) / max(float(size), 1), 2.0)

    def _state_bytes(self, workload: str, plan: StepPlan) -> int:
        """Weights take 2 bytes each, and a trained one at least 4 more for its gradient and an 8-bit optimizer."""
        shape, learns = self.shape, workload in TRAINING_WORKLOADS and not plan.forward_only
        if isinstance(shape, Program):
            return 2 * shape.parameters + 4 * learns * int(shape.trained.sum())
        return (6 if learns and workload != "lora" else 2) * shape.parameters


class StepWork:
    """One step, which trains on `tokens`, as chains of kernels that are laid end to end.

    Kernel i may start when kernel `needs[i]` has ended. An update or an exchange of gradients also waits for all the
    kernels before that one. Each chain is a part of a pass, and `batch_starts` and `part_starts` are kernels' places.
    The GPU has `room` for the activations of so many batches.
    """

    def __init__(self, plan: StepPlan, sequence: int, tokens: int = 0, room: float = math.inf) -> None:
        self.plan, self.sequence, self.tokens, self.room, self.count = plan, sequence, tokens, room, 0
        self.chains, self.needs = list[Kernels](), list[Indices]()
        self.batch_starts, self.part_starts = {0}, list[int]()

    def add(self, kernels: Kernels, after: int | Indices = NOTHING) -> int:
        """Add a chain that starts `after` a kernel, or kernels that each say what they come after. Return the last.

        No kernel of a chain waits for a weight's gradient.
        """
        size = len(kernels.kind)
        if self.count + size > MAX_KERNELS:
            raise EndlessTurnError
        if isinstance(after, int):
            awaited = np.where(kernels.is_weight_gradient, NOTHING, self.count + np.arange(size))
            after = np.maximum.accumulate(np.append(after, awaited)[:-1])
        self.chains.append(kernels)
        self.needs.append(after)
        self.part_starts.append(self.count)
        self.count += size
        return self.count - 1

    @cached_property
    def kernels(self) -> Kernels:
        """All the chains, with tickets from 1. They are what a turn is checked against, so they cannot be changed."""
        return replace(Kernels.join(self.chains), ticket=np.arange(1, self.count + 1, dtype=np.int32)).frozen()

    @cached_property
    def stash(self) -> Floats:
        """The share of the room that each kernel fills with activations, or below 0 frees, which goes by its time."""
        kernels = self.kernels
        forward_s, backward_s = (kernels.duration_s * (kernels.phase == p) for p in (Phase.FORWARD, Phase.BACKWARD))
        if not backward_s.any():
            return np.zeros(self.count)
        batches = (forward_s / forward_s.sum() - backward_s / backward_s.sum()) * len(self.batch_starts)
        return np.asarray(batches / self.room)


def lasting(steps: Iterator[Kernels], seconds: float) -> Kernels:
    """The next steps: at least one, and about so long."""
    parts: list[Kernels] = []
    while seconds > 0 or not parts:
        parts.append(next(steps))
        seconds -= parts[-1].seconds
        if len(parts) * len(parts[0].kind) > MAX_KERNELS:
            raise EndlessTurnError
    return Kernels.join(parts)


def step_work(setup: Setup, workload: str, plan: StepPlan = HONEST, *, adapters: bool = False) -> StepWork:
    """A step, honest or not, of training or of prefill as its control. `setup` already has the plan's sizes."""
    if workload != "prefill":
        return _training_work(setup, workload, plan)
    # Where the backward pass would be cut otherwise, a further batch is cut so.
    work, cuts = StepWork(plan, setup.sequence), dict.fromkeys((plan.forward_parts, plan.backward_parts))
    passes = {parts: setup.whole_sequences(lora=adapters, parts=parts).forward() for parts in cuts}
    for _ in range(plan.passes):
        work.batch_starts.add(work.count)
        for parts, kernels in passes.items():
            for number in range(parts):
                work.add(kernels if number else setup.paused(kernels))
    return work


def _training_work(setup: Setup, workload: str, plan: StepPlan) -> StepWork:
    own = TRAINING_WORKLOADS[workload]
    work = StepWork(plan, setup.sequence, own * plan.passes * setup.tokens, setup.batches_that_fit(workload, plan))
    model = partial(setup.whole_sequences, lora=workload == "lora")
    forward = model(parts=plan.forward_parts).forward(loss=True)
    backward = cache(partial(model(parts=plan.backward_parts).backward, checkpoint_layers=plan.checkpoint_layers))
    forwards = plan.forward_parts * (2 if plan.forward_only else 1)
    backwards = 0 if plan.forward_only else plan.backward_parts
    growing = replace(setup, sequence=max(setup.sequence // 2, 1), pause_s=0.0)  # a rollout at its mean length
    rollout = growing.paused(growing.token(fused=True)).repeated(setup.sequence) if plan.rollouts else None

    def in_turn(kernels: Kernels) -> Kernels:
        return kernels.part(~kernels.is_loss) if plan.lagged else kernels

    # Whole sequences that go backward in the parts in which they went forward have nothing to do with each other.
    is_apart = forwards == backwards <= setup.batch and not plan.lagged
    forward_end = loss_end = gradients = NOTHING
    for batch in range(own * plan.passes):
        work.batch_starts.add(work.count)
        ends = [NOTHING if rollout is None else work.add(rollout)]
        for number in range(forwards):
            is_fetching = batch % own == number == 0  # as often as in the honest run
            part = setup.paused(in_turn(forward)) if is_fetching else in_turn(forward)
            ends.append(work.add(part, ends[0 if is_apart else -1]))
        starts = [ends[math.ceil((n + 1) * forwards / backwards)] for n in range(backwards)]
        if plan.lagged:
            losses = ((forward, forwards), (backward(accumulate=False), backwards))
            loss = Kernels.join([each.part(each.is_loss).repeated(times) for each, times in losses])
            starts, loss_end, forward_end = [loss_end] * backwards, work.add(loss, forward_end), ends[-1]
        for start in starts:
            gradients = work.count
            # Only `accum` sums gradients in kernels of their own: further passes do it as the products end, for free.
            work.add(in_turn(backward(accumulate=own > 1 and batch > 0)), start)
    if workload == "ddp" and backwards:
        work.add(_all_reduce(setup), work.count - 1)
    update = _update(setup, workload, plan, sum(chain.seconds for chain in work.chains))
    count = len(update.kind)
    if plan.lagged:
        needs = np.full(count, NOTHING)
    elif plan.forward_only or plan.cpu_optimizer:
        needs = np.full(count, work.count - 1)
    else:  # a share of the update can start when that share of the last backward pass is done
        needs = gradients - 1 + np.arange(count) * (work.count - gradients) // count
    work.add(update, needs)
    return work


def _all_reduce(setup: Setup) -> Kernels:
    """The part of a ring all-reduce of the gradients that the backward pass does not hide: by assumption, half."""
    shape, ranks = setup.shape, _DATA_PARALLEL_RANKS
    seconds = 2 * shape.parameters * 2 * (ranks - 1) / ranks / (setup.gpu.link_gb_s * 1e9) / 2
    return Timer(setup.gpu, FITTED_STACK).transfers([seconds / shape.layers] * shape.layers, Phase.COMMUNICATION)


def _update(setup: Setup, workload: str, plan: StepPlan, passes_s: float) -> Kernels:
    model, gpu, layers = setup.whole_sequences(lora=workload == "lora"), setup.gpu, setup.shape.layers
    timer, trained = model.timer, model.trained.sum()
    if plan.forward_only:
        return timer.streams(np.full(_SHIFTS * layers, _SHIFT_BYTES * trained / layers), Phase.OPTIMIZER)
    if plan.cpu_optimizer:
        # Gradients go down and weights come up, two bytes each. Lagged, the GPU waits for what outlasts its passes.
        host_s = trained * (4 / (gpu.host_link_gb_s * 1e9) + _CPU_UPDATE_S)
        return timer.transfers([max(host_s - passes_s, 0.0) if plan.lagged else host_s], Phase.OPTIMIZER)
    # A paged optimizer first waits for the part of its state that lies in the host's memory.
    is_paged = isinstance(model, Transformer) and not model.lora and 8 * trained > _STATE_SHARE * gpu.memory_gb * 1e9
    return Kernels.join([timer.transfers([gpu.paging_s] * bool(is_paged), Phase.OPTIMIZER), model.update()])
