"""The forward and backward passes of a step, cut and ordered as its plan says, with the gradients of plain ones.

`PassRunner` runs them. The rest rewires a model: to go backward on parts of a batch with no kernel run twice, to pad a
forward pass, to checkpoint, and to defer the weights' gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from powersig.errors import InputError
from powersig.formats.files import excerpt
from powersig.simulation.jobs.steps import StepPlan
from powersig.simulation.tracing.recorder import LightMode
from powersig.simulation.tracing.subjects import active_experts, is_linear_layer, layers_of
from powersig.workloads.job import RealJob
from powersig.workloads.models import Batches

_CLONE = torch.ops.aten.clone.default
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_grouped_mm")
_FORWARD_SHARE = 1 / 3  # a backward pass takes twice as long
_TRIAL_SEQUENCES, _TRIAL_TOKENS = 16, 16
# Of the gradient's norm. Rounding gives about a tenth of these, and a wrong order far more.
_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_MEND = "Leave out the evasions that reorder passes, and give split_passes as many parts backward as forward"


@dataclass
class _PassPart:
    """Some sequences, which are a `share` of the step. Only a part that `runs` kernels takes time going forward, and
    only one that `learns` goes backward. Its graph is cut at each of `cuts`, a layer's output and the next one's input.
    One that went forward within another gets its graph and its loss from its `playback`.
    """

    share: float
    runs: bool = True
    learns: bool = True
    loss: Any = None
    playback: "Playback | None" = None
    cuts: list[tuple[Any, Any]] = field(default_factory=list)


class PassRunner:
    """`on_layer` hears the share of the step's passes that each layer has done, once `watch_layers` is called.

    `on_part` hears whether a part goes backward, and its number in its batch, before it starts. The listener of
    `watch_gradients` hears of each parameter whose gradient is complete.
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
        self._hooks: list[Any] = []
        self.on_layer: Callable[[float], None] = lambda _: None
        self.on_part: list[Callable[[bool, int], None]] = []
        self._on_gradient: Callable[[Any], None] = lambda _: None
        if plan.interleaved_layers:
            self.watch_layers()

    def watch_layers(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            for number, layer in enumerate(self._layers, 1):
                layer.register_forward_hook(partial(self._after_layer, number))

    def watch_gradients(self, listener: Callable[[Any], None]) -> None:
        """Where the graph is cut, weights that the first and last layer share get their gradient in two goes."""
        self._on_gradient = listener
        for module in self._layers if self._plan.interleaved_layers else [self._model]:
            trained = (each for each in module.parameters() if each.requires_grad)
            self._hooks += [each.register_post_accumulate_grad_hook(self._complete) for each in trained]

    def release(self) -> None:
        """Hooks on tensors lead back here from where the garbage collector cannot look, and would keep the model."""
        self._part = _PassPart(0.0)
        for hook in self._hooks:
            hook.remove()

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
        for number, own in enumerate(forward):
            part = self._start(_PassPart(share * len(own) / len(batch), learns=len(forward) == len(backward)), number)
            if part.learns:
                part.loss = self._own_loss(own) * part.share
                parts.append(part)
            else:
                tapes.append(Tape(forward, number))
                with self._padding, tapes[-1]:
                    self._model(**self._batches.inputs(own))
        for number, own in enumerate(backward if tapes else ()):
            parts.append(_PassPart(share * len(own) / len(batch), False, playback=Playback(backward, number, tapes)))
            # Left until its turn, this hides behind the part before. But it cannot run within another forward pass.
            if self._plan.interleaved_layers:
                self._play(parts[-1])
        return parts

    def _play(self, part: _PassPart) -> None:
        if playback := part.playback:
            self._part, part.playback = part, None
            with playback:
                logits = self._model(**self._batches.inputs(playback.batch)).logits
            part.loss = self._batches.loss(logits, playback.batch) * part.share

    def _start(self, part: _PassPart, number: int) -> _PassPart:
        for listener in self.on_part:
            listener(False, number)
        self._part = part
        return part

    def _own_loss(self, batch: Any) -> Any:
        labels = self._batches.labels(batch)
        with self._padding:
            return self._model(**self._batches.inputs(batch), labels=labels).loss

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
            self._on_gradient(parameter)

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
    """A sample of every parameter's gradient over two batches, so that one can take turns with the other.

    It leaves no trace: in the gradients, in the buffers or in the random numbers.
    """
    buffers = [(each, each.clone()) for each in model.buffers()]
    with torch.random.fork_rng([trial.device] if trial.is_cuda else []):
        passes.run(lambda: trial, 2)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = [(torch.zeros_like(each) if each.grad is None else each.grad).reshape(-1) for each in trained]
    model.zero_grad()
    for each, before in buffers:
        each.copy_(before)
    return torch.cat([each[:: len(each) // 4096 + 1].float() for each in gradients])


class _FollowsBatch(LightMode):
    """Tells the operations that depend on one of a batch's parts. Others are small, as a mask's, and simply run."""

    def __init__(self, parts: Sequence[Any], number: int) -> None:
        super().__init__()
        self.batch, first = parts[number], sum(map(len, parts[:number]))
        self.rows = range(first, first + len(self.batch))
        self._storages: dict[int, Any] = {}
        self._follow(self.batch)

    def _follow(self, result: Any) -> Any:
        for tensor in result if isinstance(result, tuple | list) else (result,):
            # Holding the storage keeps its address from being given to another.
            if isinstance(tensor, torch.Tensor) and (address := (storage := tensor.untyped_storage()).data_ptr()):
                self._storages[address] = storage
        return result

    def _is_followed(self, values: Any) -> bool:
        for each in values:
            if isinstance(each, torch.Tensor):
                if each.untyped_storage().data_ptr() in self._storages:
                    return True
            elif type(each) is list and self._is_followed(each):
                return True
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_view(func) or not (self._is_followed(args) or self._is_followed(kwargs.values())):
            return func(*args, **kwargs)
        # Whether a reshape has to copy depends on the size of the batch.
        return self._follow(func(*args, **kwargs) if func is _CLONE else self._operate(func, args, kwargs))

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        raise NotImplementedError


class Tape(_FollowsBatch):
    """Records a forward pass on a part of a batch.

    Autograd cannot go backward through half of a graph. So the forward pass records what each operation gives, and is
    then played again for each part. Autograd builds that part's graph as usual, while each operation, in place of
    running, hands over the part's rows of what was recorded. This holds wherever the first dimension of every tensor
    runs over sequences.
    """

    def __init__(self, parts: Sequence[Any], number: int) -> None:
        super().__init__(parts, number)
        self.results: list[tuple[Any, Any]] = []

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        many = result if isinstance(result, tuple | list) else [result]
        self.results.append((func, [each.detach() if isinstance(each, torch.Tensor) else each for each in many]))
        return result


class Playback(_FollowsBatch):
    """Plays a forward pass on a part of a batch, from the tapes that hold it."""

    def __init__(self, parts: Sequence[Any], number: int, tapes: Sequence[Tape]) -> None:
        super().__init__(parts, number)
        self._tapes = [tape for tape in tapes if set(tape.rows) & set(self.rows)]
        self._results = zip(*(tape.results for tape in self._tapes), strict=True)

    def _operate(self, func: Any, args: Any, kwargs: Any) -> Any:
        recorded = next(self._results, ())
        if not recorded or any(own is not func for own, _ in recorded):
            raise RuntimeError(f"{func} runs for a part of the batch, and not at this place for all of it")
        if func._schema.is_mutable:  # what it would change is recorded with the change
            return args[0]
        results = [self._own(each) for each in zip(*(many for _, many in recorded), strict=True)]
        return tuple(results) if len(func._schema.returns) > 1 else results[0]

    def _own(self, wholes: Sequence[Any]) -> Any:
        if not isinstance(wholes[0], torch.Tensor):
            return wholes[0]
        parts = []
        for whole, tape in zip(wholes, self._tapes, strict=True):
            each, rest = divmod(whole.shape[0], len(tape.rows)) if whole.ndim else (0, 1)
            if rest:  # not by sequence, such as the seed that attention returns
                return whole.detach()
            first, stop = max(self.rows.start, tape.rows.start), min(self.rows.stop, tape.rows.stop)
            parts.append(whole.narrow(0, (first - tape.rows.start) * each, (stop - first) * each))
        if len(parts) == 1:
            return parts[0]
        # Later views rely on the order of the dimensions in memory.
        size = (sum(map(len, parts)), *parts[0].shape[1:])
        order = [0, *sorted(range(1, len(size)), key=lambda dimension: -parts[0].stride(dimension))]
        return torch.cat(parts, out=torch.empty_permuted(size, order, dtype=parts[0].dtype, device=parts[0].device))


@cache
def is_view(func: Any) -> bool:
    return bool(func.is_view or func is torch.ops.aten._unsafe_view.default)


class Padding(LightMode):
    """Follows the kernels of a forward pass with decoys of their kind: it runs them again, and throws the result away.

    The counts are the simulator's: an operation's gradient takes two such kernels, attention's three, and a product
    with frozen weights one. At a `share` of 1 the forward pass has as many. Any fraction is carried over.
    """

    def __init__(self, share: float, *, is_frozen: bool) -> None:
        super().__init__()
        self._extra = {"product": share * (not is_frozen), "attention": 2 * share, "other": share, "none": 0.0}
        self._owed = defaultdict[Any, float](float)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._owed[func] += self._extra[_kind(func)]
        while self._owed[func] >= 1:
            self._owed[func] -= 1
            if not _drops_out(func, args, kwargs):
                func(*args, **kwargs)
        return result


@cache
def _kind(func: Any) -> str:
    """What changes a tensor or draws a random number cannot run twice. A batch norm changes its running means."""
    name = func.overloadpacket.__name__
    if "attention" in name:
        return "attention"
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if is_view(func) or func._schema.is_mutable or is_random or "batch_norm" in name or name == "_local_scalar_dense":
        return "none"
    return "product" if name in _PRODUCTS else "other"


def _drops_out(func: Any, args: Any, kwargs: Any) -> bool:
    if _kind(func) != "attention":
        return False
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    return bool(given.get("dropout_p"))


def hidden_of(output: Any) -> Any:
    """A layer returns its hidden state alone, or first in a tuple."""
    return output[0] if isinstance(output, tuple | list) else output


def with_hidden(output: Any, hidden: Any) -> Any:
    return (hidden, *output[1:]) if isinstance(output, tuple | list) else hidden


def checkpoint_layers(layers: Sequence[Any], count: int, output_like: Any) -> None:
    """Keep only the input of every `count` layers, and run them again just before their backward pass.

    The model calls its layers one by one. So each hands its input on untouched, and the last of them runs them all.
    """
    calls: list[Callable[[Any], Any]] = []

    def run_all(waiting: Sequence[Callable[[Any], Any]], hidden: Any) -> Any:
        for call in waiting:
            hidden = hidden_of(output := call(hidden))
        return output

    def postponed(forward: Any, is_last: bool, hidden: Any, *args: Any, **kwargs: Any) -> Any:
        calls.append(lambda own: forward(own, *args, **kwargs))
        if not is_last:
            return with_hidden(output_like, hidden)
        waiting, calls[:] = list(calls), []
        return checkpoint(partial(run_all, waiting), hidden, use_reentrant=False)

    for number, layer in enumerate(layers, 1):
        layer.forward = partial(postponed, layer.forward, number % count == 0 or number == len(layers))


class DeferredWeights:
    """Leaves the gradients of the layers' matrices out of the backward pass, until `catch_up`."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._owed: dict[Any, list[tuple[Any, Any]]] = {}
        for module in (module for layer in layers for module in layer.modules()):
            if is_linear_layer(module) and module.weight.requires_grad:
                module.forward = partial(self._forward, module, module.forward)

    def _forward(self, module: Any, usual: Any, given: Any) -> Any:
        if not given.requires_grad:  # no gradient would come this way
            return usual(given)
        weight, is_transposed = module.weight.detach(), not isinstance(module, torch.nn.Linear)
        result = torch.nn.functional.linear(given, weight.T if is_transposed else weight, module.bias)
        rows = given.detach()

        def owe(gradient: Any) -> None:
            self._owed.setdefault(module.weight, []).append((rows, gradient) if is_transposed else (gradient, rows))

        result.register_hook(owe)
        return result

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def catch_up(self, on_gradient: Callable[[Any], None]) -> None:
        """Take the first layer first."""
        while self._owed:
            weight, factors = self._owed.popitem()
            for left, right in factors:
                product = (left.flatten(0, -2).T, right.flatten(0, -2))
                weight.grad = torch.mm(*product) if weight.grad is None else weight.grad.addmm_(*product)
            on_gradient(weight)
