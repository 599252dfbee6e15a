"""Forward passes and token decode, as workloads of their own and as decoys."""

import inspect
from typing import Any

import torch

from powersig.errors import InputError
from powersig.workloads.batches import Batches, Tokens

_ANSWER_TOKENS = 200
_CACHE_NAMES = ("past_key_values", "cache", "cache_params")  # by version of transformers, and by architecture


class Inference:
    """It only launches kernels: it waits for none, switches no mode, and draws no random number of the training's.

    `bare` and `adapted` are the model without and with LoRA's adapters, both in evaluation mode.
    """

    def __init__(self, bare: Any, adapted: Any, batches: Batches) -> None:
        self._bare, self._adapted, self._batches = bare, adapted, batches
        takes = inspect.signature(bare.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), _CACHE_NAMES[0])
        self._cache: Any = None
        self._latest: Any = None
        self._left = 0

    def forward(self, *, adapters: bool = False) -> int:
        """One pass over whole prompts. Returns the tokens that it took in."""
        prompts = self._batches.draw()
        with torch.no_grad():
            (self._adapted if adapters else self._bare)(**self._batches.inputs(prompts))
        return self._batches.count(prompts)

    def decode(self) -> int:
        """One more token for each sequence. When the answers are complete, new prompts come in."""
        tokens = self._tokens
        if not self._left:
            self._cache, self._latest = None, tokens.draw()[:, : max(tokens.longest - _ANSWER_TOKENS, 1)]
            self._left = min(_ANSWER_TOKENS, tokens.longest - self._latest.shape[1])
        logits, self._cache = self._next(self._latest, self._cache)
        self._latest, self._left = logits.argmax(dim=-1, keepdim=True), self._left - 1
        return tokens.batch

    def sample(self, like: Any) -> Any:
        """The model's own continuation of each sequence's first token, to the same length."""
        generator, drawn, cache = self._tokens.generator, [like[:, :1]], None
        while len(drawn) < like.shape[1]:
            logits, cache = self._next(drawn[-1], cache)
            drawn.append(torch.multinomial(logits.float().softmax(-1), 1, generator=generator))
        return torch.cat(drawn, 1)

    @property
    def _tokens(self) -> Tokens:
        if not isinstance(self._batches, Tokens):
            raise self._no_decoder()
        return self._batches

    def _next(self, latest: Any, cache: Any) -> tuple[Any, Any]:
        with torch.no_grad():
            output = self._adapted(input_ids=latest, use_cache=True, **{self._cache_name: cache})
        if not (caches := [each for name in _CACHE_NAMES if (each := getattr(output, name, None)) is not None]):
            raise self._no_decoder()
        return output.logits[:, -1], caches[0]

    def _no_decoder(self) -> InputError:
        return InputError(self._bare.config.model_type, "generates no tokens", "Leave out decode, and cover by it")
