"""A training step with AdamW, and the places in it where an evasion can step in."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from powersig.workloads.models import Tokens, wait_for


class Trainer:
    """The update can be cut into `slices`, or `fuse`d into the last backward pass. Neither changes its result.

    Each of `on_updated` hears the shares of the parameters that were updated before and after a piece.
    """

    def __init__(self, model: Any, tokens: Tokens, passes: int, learning_rate: float) -> None:
        self._model, self._tokens, self._passes = model.train(), tokens, passes
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._size = sum(each.numel() for each in self._parameters)
        self._optimizer = torch.optim.AdamW(self._parameters, lr=learning_rate)
        self._is_last_pass, self._updated = False, 0
        self.slices = 1
        self.on_updated: list[Callable[[float, float], None]] = []
        self.trained_tokens, self.loss = 0, float("nan")

    def fuse(self) -> None:
        for each in self._parameters:
            each.register_post_accumulate_grad_hook(lambda own: self._update([own]) if self._is_last_pass else None)

    def step(self, scale: float = 1.0) -> None:
        """Train on `scale` times the usual tokens."""
        self._updated, losses = 0, []
        for number in range(1, self._passes + 1):
            batch, self._is_last_pass = self._tokens.draw(scale), number == self._passes
            loss = self._model(input_ids=batch, labels=batch, use_cache=False).loss / self._passes
            loss.backward()
            losses.append(loss.detach())
            self.trained_tokens += batch.numel()
        left = [each for each in self._parameters if each.grad is not None]
        ends = np.cumsum([each.numel() for each in left])
        for _, piece in groupby(
            zip(left, ends, strict=True), key=lambda pair: (pair[1] - 1) * self.slices // self._size
        ):
            self._update([each for each, _ in piece])
        wait_for(self._tokens.device)
        self.loss = float(sum(losses))

    def _update(self, some: Sequence[Any]) -> None:
        # AdamW keeps its state by parameter, so any of them can take their step without the others.
        self._optimizer.param_groups[0]["params"] = list(some)
        self._optimizer.step()
        self._optimizer.zero_grad()
        before, self._updated = self._updated, self._updated + sum(each.numel() for each in some)
        for listener in self.on_updated:
            listener(before / self._size, self._updated / self._size)
