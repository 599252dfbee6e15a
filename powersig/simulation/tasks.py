"""The work of one step as the harness hands it out: its kernels, what each is for, and what each has to wait for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from powersig.errors import InputError
from powersig.simulation.language_model import MODEL_WORKLOADS, Setup, decode
from powersig.simulation.plan import StepPlan
from powersig.simulation.roofline import Op, Roofline
from powersig.simulation.schedule import Kernels, Kind, Phase, Step
from powersig.simulation.transformer import LOSS_KERNELS, Transformer

MAX_KERNELS = 10_000_000
NOTHING = -1
_GENERATING_S = 0.5
# Assumed: Adam on the host reads and writes 28 bytes a parameter, at the 200 GB/s of a two-socket server's memory.
_CPU_UPDATE_S = 28 / 200e9
# A step without gradients shifts each weight three times and updates it once, reading and writing two bytes each time.
_SHIFTS, _SHIFT_BYTES = 4, 4

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]


class EndlessTurnError(InputError):
    """One turn of a disguise is too long to simulate."""

    def __init__(
        self,
        source: str = "--evasion",
        cause: str = "makes a turn too long to simulate",
        mend: str = "Use fewer decoys, fewer passes or a shorter period",
    ) -> None:
        super().__init__(source, cause, mend)


@dataclass(frozen=True)
class Tasks:
    """For each kernel: the numbers of its `step`, of its `batch`, and of the `part` of a pass that it belongs to.

    The numbers rise from one to the next, and are -1 for a decoy. A kernel that `is_weight_gradient` holds up only
    the update.
    """

    step: Indices
    batch: Indices
    part: Indices
    is_loss: Mask
    is_weight_gradient: Mask

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


@dataclass(frozen=True)
class Work:
    """One step. Kernel i may start when kernel `needs[i]` has ended.

    An update or an exchange of gradients also waits for all the kernels before that one.
    """

    kernels: Kernels
    tasks: Tasks
    needs: Indices
    tokens: int
    sequence: int
    plan: StepPlan


class _Builder:
    """Lays chains of kernels end to end."""

    def __init__(self) -> None:
        self._kernels: list[Kernels] = []
        self._tasks: list[Tasks] = []
        self._needs: list[Indices] = []
        self.count = self.batch = 0

    def add(
        self, kernels: Kernels, after: int | Indices, is_loss: Mask | None = None, is_loose: Mask | None = None
    ) -> int:
        """Add a chain that starts `after` a kernel, or kernels that each say what they come after. Return the last.

        No kernel of a chain waits for a loose one.
        """
        size = len(kernels.kind)
        if self.count + size > MAX_KERNELS:
            raise EndlessTurnError
        numbers, none = self.count + np.arange(size), np.zeros(size, bool)
        is_loose = none if is_loose is None else is_loose
        if isinstance(after, int):
            after = np.maximum.accumulate(np.append(after, np.where(is_loose, NOTHING, numbers)[:-1]))
        step, batch, part = (np.full(size, number) for number in (0, self.batch, len(self._kernels)))
        self._tasks.append(Tasks(step, batch, part, none if is_loss is None else is_loss, is_loose))
        self._kernels.append(kernels)
        self._needs.append(after)
        self.count += size
        return self.count - 1

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self._kernels)

    def work(self, tokens: int, sequence: int, plan: StepPlan) -> Work:
        kernels = Kernels.join(self._kernels)
        for column in vars(kernels).values():
            column.flags.writeable = False  # they are what a turn is checked against
        return Work(kernels, Tasks.join(self._tasks), np.concatenate(self._needs), tokens, sequence, plan)


def _in_parts(setup: Setup, parts: int, lora: bool) -> Transformer:
    """One of so many equal parts of a batch. Rounding up keeps an uneven cut from saving work."""
    whole = setup.whole_sequences(lora=lora)
    return replace(whole, tokens=math.ceil(setup.tokens / parts), sequences=math.ceil(setup.batch / parts))


def _paused(kernels: Kernels, setup: Setup) -> Kernels:
    return kernels.delayed(setup.gpu.step_pause_s + setup.pause_s)


def generated_work(tokens: Iterator[Step], setup: Setup, plan: StepPlan) -> Work:
    """The control for a training step, where a model generates: its next tokens, for about as long as such a step."""
    builder, parts, left_s = _Builder(), list[Kernels](), _GENERATING_S
    while left_s > 0:
        parts.append(next(tokens).kernels)
        left_s -= parts[-1].seconds
    builder.add(Kernels.join(parts), NOTHING)
    return builder.work(0, setup.sequence, plan)


def prefill_work(setup: Setup, plan: StepPlan, *, adapters: bool) -> Work:
    """The control for a training step. Where the backward pass would be cut otherwise, a further batch is cut so."""
    builder, cuts = _Builder(), dict.fromkeys((plan.forward_parts, plan.backward_parts))
    passes = [_in_parts(setup, parts, adapters).forward() for parts in cuts]
    for builder.batch in range(plan.passes):
        for parts, kernels in zip(cuts, passes, strict=True):
            for number in range(parts):
                builder.add(kernels if number else _paused(kernels, setup), NOTHING)
    return builder.work(0, setup.sequence, plan)


@dataclass(frozen=True)
class TrainingStep:
    """Builds a step of a training `workload`. `setup` already has the plan's batch and length."""

    setup: Setup
    workload: str
    plan: StepPlan

    def work(self) -> Work:
        builder, plan, own = _Builder(), self.plan, MODEL_WORKLOADS[self.workload].passes
        forward_end = loss_end = gradients = NOTHING
        for builder.batch in range(own * plan.passes):
            # The host fetches data as often as in the honest run. Only `accum` sums gradients in kernels of their own:
            # further passes do it as the products end, which is free.
            is_first, sums = builder.batch % own == 0, own > 1 and builder.batch > 0
            ends = self._add_forward(builder, is_first)
            starts = [
                ends[math.ceil((n + 1) * len(ends) / plan.backward_parts) - 1] for n in range(plan.backward_parts)
            ]
            if plan.lagged:
                starts = [loss_end] * len(starts)
                loss_end, forward_end = self._add_lagged_loss(builder, forward_end), ends[-1]
            for start in () if plan.forward_only else starts:
                gradients = builder.count
                self._add_backward(builder, start, sums)
        if (ranks := MODEL_WORKLOADS[self.workload].ranks) > 1 and not plan.forward_only:
            builder.add(self._whole.all_reduce(ranks), builder.count - 1)
        self._add_update(builder, gradients)
        return builder.work(own * plan.passes * self.setup.tokens, self.setup.sequence, plan)

    def _model(self, parts: int) -> Transformer:
        return _in_parts(self.setup, parts, MODEL_WORKLOADS[self.workload].lora)

    @cached_property
    def _whole(self) -> Transformer:
        return self._model(1)

    @cached_property
    def _forward(self) -> tuple[Kernels, Mask]:
        kernels = self._model(self.plan.forward_parts).forward(loss=True)
        return kernels, np.arange(len(kernels.kind)) >= len(kernels.kind) - LOSS_KERNELS

    @cached_property
    def _backward(self) -> dict[bool, tuple[Kernels, Mask, Mask]]:
        model, found = self._model(self.plan.backward_parts), {}
        for sums in {False, MODEL_WORKLOADS[self.workload].passes > 1}:
            ops = model.backward_ops(accumulate=sums, checkpoint_layers=self.plan.checkpoint_layers)
            is_loss, is_loose = np.arange(len(ops)) < 2 * LOSS_KERNELS, np.array([op.has_weights for op in ops])
            found[sums] = (model.roofline.kernels(ops, Phase.BACKWARD), is_loss, is_loose)
        return found

    @cached_property
    def _rollout(self) -> Kernels:
        growing = replace(self.setup, sequence=max(self.setup.sequence // 2, 1), pause_s=0.0)
        token = next(decode(growing, np.random.default_rng(0), fused=True)).kernels
        if len(token.kind) * self.setup.sequence > MAX_KERNELS:
            raise EndlessTurnError
        return token.repeated(self.setup.sequence)

    @property
    def _forward_count(self) -> int:
        return self.plan.forward_parts * (2 if self.plan.forward_only else 1)

    def _add_forward(self, builder: _Builder, is_paused: bool) -> list[int]:
        """Return the last kernel of each part."""
        kernels, is_loss = self._forward
        if self.plan.lagged:
            kernels, is_loss = kernels.part(~is_loss), is_loss[~is_loss]
        ends = [builder.add(self._rollout, NOTHING) if self.plan.rollouts else NOTHING]
        for number in range(self._forward_count):
            ends.append(
                builder.add(_paused(kernels, self.setup) if is_paused and not number else kernels, ends[-1], is_loss)
            )
        return ends[1:]

    def _add_lagged_loss(self, builder: _Builder, after: int) -> int:
        (forward, is_loss), (backward, is_gradient, _) = self._forward, self._backward[False]
        gradients = backward.part(is_gradient).repeated(0 if self.plan.forward_only else self.plan.backward_parts)
        loss = Kernels.join([forward.part(is_loss).repeated(self._forward_count), gradients])
        return builder.add(loss, after, np.ones(len(loss.kind), bool))

    def _add_backward(self, builder: _Builder, after: int, sums: bool) -> None:
        kernels, is_loss, is_loose = self._backward[sums]
        own = slice(2 * LOSS_KERNELS if self.plan.lagged else 0, None)
        builder.add(kernels.part(own), after, is_loss[own], is_loose[own])

    def _add_update(self, builder: _Builder, gradients: int) -> None:
        """A share of the update can start when that share of the last backward pass, from `gradients` on, is done."""
        update = self._update(builder.seconds)
        count = len(update.kind)
        if self.plan.lagged:
            needs = np.full(count, NOTHING)
        elif self.plan.forward_only or self.plan.cpu_optimizer:
            needs = np.full(count, builder.count - 1)
        else:
            needs = gradients - 1 + np.arange(count) * (builder.count - gradients) // count
        builder.add(update, needs)

    def _update(self, passes_s: float) -> Kernels:
        setup, model = self.setup, self._whole
        roofline, trained = Roofline(setup.gpu), model.trained_parameters
        if self.plan.forward_only:
            shift = roofline.memory(_SHIFT_BYTES * trained / setup.shape.layers)
            return roofline.kernels([shift] * _SHIFTS * setup.shape.layers, Phase.OPTIMIZER)
        if not self.plan.cpu_optimizer:
            return model.optimizer(paged=not model.lora and setup.pages_optimizer)
        # Gradients go down and weights come up, two bytes each. Lagged, the GPU waits for what outlasts its passes.
        host_s = trained * (4 / (setup.gpu.host_link_gb_s * 1e9) + _CPU_UPDATE_S)
        wait_s = max(host_s - passes_s, 0.0) if self.plan.lagged else host_s
        return roofline.kernels([Op(Kind.TRANSFER, wait_s)], Phase.OPTIMIZER)
