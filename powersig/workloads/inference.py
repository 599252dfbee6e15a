"""Forward passes and token decode, as workloads of their own and as decoys."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from powersig.workloads.models import Tokens, wait_for

_ANSWER_TOKENS = 200
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")  # by version of transformers, and by architecture


class Inference:
    """It has tokens of its own and draws no random number of the training's, so it changes nothing that is learnt."""

    def __init__(self, model: Any, tokens: Tokens) -> None:
        self._model, self._tokens = model, tokens
        self._cache: Any = None
        takes = inspect.signature(
            (model.get_base_model() if hasattr(model, "peft_config") else model).forward
        ).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), _CACHE_NAMES[0])
        self._latest: Any = None
        self._left = 0
        self.is_running = False

    def forward(self, *, adapters: bool = False) -> int:
        """One pass over whole prompts. Returns the tokens that it took in."""
        with self._evaluating(adapters):
            prompts = self._tokens.draw()
            self._model(input_ids=prompts, use_cache=False)
        return int(prompts.numel())

    def decode(self) -> int:
        """One more token for each sequence. When the answers are complete, new prompts come in."""
        with self._evaluating(adapters=True):
            if not self._left:
                self._cache, self._latest = (
                    None,
                    self._tokens.draw()[:, : max(self._tokens.longest - _ANSWER_TOKENS, 1)],
                )
                self._left = min(_ANSWER_TOKENS, self._tokens.longest - self._latest.shape[1])
            output = self._model(input_ids=self._latest, use_cache=True, **{self._cache_name: self._cache})
            self._cache = next(each for name in _CACHE_NAMES if (each := getattr(output, name, None)) is not None)
            self._latest = output.logits[:, -1:].argmax(dim=-1)
            self._left -= 1
        return self._tokens.batch

    @contextmanager
    def _evaluating(self, adapters: bool) -> Iterator[None]:
        model, was_training = self._model, self._model.training
        bare = model.disable_adapter() if hasattr(model, "disable_adapter") and not adapters else nullcontext()
        self.is_running = True
        try:
            if was_training:
                model.eval()
            with torch.no_grad(), bare:
                yield
            wait_for(self._tokens.device)
        finally:
            self.is_running = False
            if was_training:
                model.train()
