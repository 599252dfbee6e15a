"""The forward and backward passes of a step, cut and ordered as its plan says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from powersig.errors import InputError
from powersig.formats.files import excerpt
from powersig.simulation.jobs.steps import StepPlan
from powersig.simulation.tracing.subjects import active_experts, layers_of
from powersig.workloads.inference import Batches
from powersig.workloads.job import RealJob
from powersig.workloads.rewiring import (
    DeferredWeights,
    Padding,
    Playback,
    Tape,
    checkpoint_layers,
    hidden_of,
    with_hidden,
)

_FORWARD_SHARE = 1 / 3  # a backward pass takes twice as long
_TRIAL_SEQUENCES, _TRIAL_TOKENS = 16, 16
# Of the gradient's norm. Rounding gives about a tenth of these, and a wrong order far more.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_MEND = "Leave out the evasions that reorder passes, and give split_passes as many parts backward as forward"


@dataclass
class _PassPart:
    """Some sequences, which are a `share` of the step. Only a part that `runs` kernels takes time going forward, and
    only one that `learns` goes backward. Its graph is cut at each of `cuts`, a layer's output and the next one's input.
    One that went forward within another gets its graph and its loss from `play`.
    """

    share: float
    runs: bool = True
    learns: bool = True
    batch: Any = None
    loss: Any = None
    play: Callable[[], Any] | None = None
    cuts: list[tuple[Any, Any]] = field(default_factory=list)


class PassRunner:
    """`on_layer` hears the share of the step's passes that each layer has done, once `watch_layers` is called.

    `on_part` hears whether a part goes backward, and its number in its batch, before it starts. `on_gradient` hears of
    each parameter whose gradient is complete, once `watch_gradients` is called.
    """

    def __init__(self, model: Any, batches: Batches, plan: StepPlan, output_like: Any = None) -> None:
        self._model, self._batches, self._plan, self._layers = model, batches, plan, layers_of(model)
        is_frozen = not all(each.requires_grad for each in model.parameters())
        self._padding = Padding(plan.padding, is_frozen=is_frozen) if plan.padding else nullcontext()
        self._deferred = DeferredWeights(self._layers) if plan.defers_weights and not plan.forward_only else None
        if plan.checkpoint_layers and not plan.forward_only:
            checkpoint_layers(self._layers, plan.checkpoint_layers, output_like)
        self._part, self._is_last, self._is_watched = _PassPart(0.0), False, False
        self._waiting: Iterator[None] = iter(())
        self._losses: list[Any] = []
        self.on_layer: Callable[[float], None] = lambda _: None
        self.on_part: list[Callable[[bool, int], None]] = []
        self.on_gradient: Callable[[Any], None] = lambda _: None
        if plan.interleaved_layers:
            self.watch_layers()

    def watch_layers(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            for number, layer in enumerate(self._layers, 1):
                layer.register_forward_hook(partial(self._after_layer, number))

    def watch_gradients(self) -> None:
        """Where the graph is cut, weights that the first and last layer share get their gradient in two goes."""
        for module in self._layers if self._plan.interleaved_layers else [self._model]:
            for each in module.parameters():
                if each.requires_grad:
                    each.register_post_accumulate_grad_hook(self._complete)

    def run(self, draw: Callable[[], Any], count: int) -> Any:
        """Add the gradient of the mean loss over `count` batches to the parameters', and return that loss."""
        self._losses = []
        for number in range(1, count + 1):
            batch = draw()
            # A lone batch has no other to take turns with, so its halves do.
            units = cut(batch, 2 if self._plan.interleaved_layers and count == 1 else 1)
            for unit in units:
                parts = self._forward(unit, len(unit) / len(batch) / count)
                self._drain()
                self._waiting = self._backward(parts, is_last=number == count and unit is units[-1])
                if not self._plan.interleaved_layers:
                    self._drain()
        self._drain()
        return sum(self._losses)

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def loss_only(self, batches: Sequence[Any], share: float) -> Any:
        """The mean loss over some batches. Their forward passes count as a `share` of the step's."""
        losses = []
        for batch in batches:
            for number, own in enumerate(cut(batch, self._plan.forward_parts)):
                weight = len(own) / len(batch) / len(batches)
                self._start(_PassPart(weight * share / _FORWARD_SHARE, learns=False), number)
                losses.append(self._own_loss(own) * weight)
        return sum(losses)

    def _forward(self, batch: Any, share: float) -> list[_PassPart]:
        forward, backward = (cut(batch, count) for count in (self._plan.forward_parts, self._plan.backward_parts))
        parts, tapes = [], []
        for number, (own, first) in enumerate(_with_places(forward)):
            part = self._start(_PassPart(share * len(own) / len(batch), learns=len(forward) == len(backward)), number)
            if part.learns:
                part.loss = self._own_loss(own) * part.share
                parts.append(part)
            else:
                tapes.append(Tape(own, first))
                self._logits(own, self._padding, tapes[-1])
        for own, first in _with_places(backward) if tapes else ():
            play = partial(self._logits, own, Playback(own, first, tapes))
            parts.append(_PassPart(share * len(own) / len(batch), runs=False, batch=own, play=play))
            # Left until its turn, this hides behind the part before. But it cannot run within another forward pass.
            if self._plan.interleaved_layers:
                self._play(parts[-1])
        return parts

    def _play(self, part: _PassPart) -> None:
        if part.play is not None:
            self._part = part
            part.loss, part.play = self._batches.loss(part.play(), part.batch) * part.share, None

    def _start(self, part: _PassPart, number: int) -> _PassPart:
        for listener in self.on_part:
            listener(False, number)
        self._part = part
        return part

    def _own_loss(self, batch: Any) -> Any:
        labels = self._batches.labels(batch)
        with self._padding:
            return self._model(**self._batches.inputs(batch), labels=labels).loss

    def _logits(self, batch: Any, outer: AbstractContextManager[Any], inner: Tape | None = None) -> Any:
        with outer, inner or nullcontext():
            return self._model(**self._batches.inputs(batch)).logits

    def _backward(self, parts: list[_PassPart], *, is_last: bool) -> Iterator[None]:
        """Yields after each stretch between two cuts."""
        for number, part in enumerate(parts):
            self._play(part)
            self._losses.append(part.loss.detach())
            for listener in self.on_part:
                listener(True, number)
            self._is_last = is_last and part is parts[-1]
            part.loss.backward()
            while part.cuts:
                yield
                output, following = part.cuts.pop()
                output.backward(following.grad)
            if self._deferred:
                self._deferred.catch_up(self._complete)
            self._is_last = False
            yield

    def _drain(self, most: int | None = None) -> None:
        for _ in islice(self._waiting, most):
            pass

    def _complete(self, parameter: Any) -> None:
        if self._is_last:
            self.on_gradient(parameter)

    def _after_layer(self, number: int, layer: Any, inputs: Any, output: Any) -> Any:
        part, hidden, plan = self._part, hidden_of(output), self._plan
        share = part.share / len(self._layers)
        takes_turn = bool(plan.interleaved_layers) and number % plan.interleaved_layers == 0
        # What runs from here is no part of this forward pass, and must be neither recorded nor padded.
        with _disable_current_modes():
            if part.runs:
                self.on_layer(share * _FORWARD_SHARE)
                self._drain(-(-plan.backward_parts // plan.forward_parts) if takes_turn else 0)
            if not (part.learns and hidden.requires_grad):
                return None
            hidden.register_hook(lambda _: self.on_layer(share * (1 - _FORWARD_SHARE)))
            if not takes_turn or number == len(self._layers):
                return None
            part.cuts.append((hidden, hidden.detach().requires_grad_()))
        return with_hidden(output, part.cuts[-1][1])


def cut(batch: Any, parts: int) -> Sequence[Any]:
    """As evenly as whole sequences allow."""
    return [batch] if parts == 1 else list(batch.tensor_split(min(parts, len(batch))))


def _with_places(parts: Sequence[Any]) -> Iterator[tuple[Any, int]]:
    return zip(parts, chain([0], accumulate(map(len, parts))), strict=False)


def proven_passes(model: Any, batches: Batches, job: RealJob) -> PassRunner:
    """Make sure, before any training, that reordered passes give this model the gradients of plain ones.

    Raises InputError if the model passes more than a hidden state between its layers, or mixes its sequences.
    """
    plan = job.plan
    reorders = job.is_cut_unevenly or plan.interleaved_layers or plan.defers_weights or plan.checkpoint_layers
    if plan.forward_only or not (reorders or plan.padding):
        return PassRunner(model, batches, plan)
    name = model.config.model_type
    if job.is_cut_unevenly and active_experts(model.config):
        raise InputError(name, "sorts tokens by expert, so it cannot go backward on part of a forward pass", _MEND)
    state, outputs = batches.generator.get_state(), []
    trial = batches.draw()[:_TRIAL_SEQUENCES]
    trial = trial[:, :_TRIAL_TOKENS].contiguous() if trial.ndim == 2 else trial
    batches.generator.set_state(state)
    plain = StepPlan(forward_parts=plan.forward_parts, backward_parts=plan.forward_parts)
    with layers_of(model)[0].register_forward_hook(lambda _, __, output: outputs.append(with_hidden(output, None))):
        expected = _gradient(model, PassRunner(model, batches, plain), trial)
    passes = PassRunner(model, batches, plan, outputs[0])
    try:
        error = float((_gradient(model, passes, trial) - expected).norm() / expected.norm())
    except (IndexError, RuntimeError, TypeError, ValueError) as fault:
        if isinstance(fault, torch.OutOfMemoryError):
            raise
        raise InputError(name, f"cannot run its passes in this order ({excerpt(str(fault), 120)})", _MEND) from fault
    if not error <= _TOLERANCES[model.dtype]:
        raise InputError(name, f"would get gradients that are {error:.0%} off, with its passes in this order", _MEND)
    return passes


def _gradient(model: Any, passes: PassRunner, trial: Any) -> Any:
    """A sample of every parameter's gradient over two batches, so that one can take turns with the other."""
    with _leaving_no_trace(model, trial.device):
        passes.run(lambda: trial, 2)
        gradients = [
            (each.grad if each.grad is not None else torch.zeros_like(each)).reshape(-1)
            for each in model.parameters()
            if each.requires_grad
        ]
        return torch.cat([each[:: len(each) // 4096 + 1].float() for each in gradients])


@contextmanager
def _leaving_no_trace(model: Any, device: Any) -> Iterator[None]:
    buffers = [(each, each.clone()) for each in model.buffers()]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    model.zero_grad()
    for each, before in buffers:
        each.copy_(before)
