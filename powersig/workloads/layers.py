"""Changes to a model's layers that move work within the backward pass, and leave its result as it is."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from powersig.workloads.models import is_linear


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
            if is_linear(module) and module.weight.requires_grad:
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
