"""Made-up inputs, and the forward passes and token decode on them: as workloads of their own, and as decoys.

A batch is one tensor, whose first dimension counts sequences or pictures.
"""

import inspect
from abc import ABC, abstractmethod
from typing import Any

import torch

from powersig.errors import InputError
from powersig.simulation.jobs.steps import ANSWER_TOKENS
from powersig.simulation.tracing.subjects import CACHE_NAMES, IMAGE_SIDE
from powersig.workloads.models import takes_pictures


class Batches(ABC):
    """They have a generator of their own, so nothing else that is random changes them."""

    def __init__(self, device: Any, batch: int, seed: int) -> None:
        self.device, self.batch = device, batch
        self.generator = torch.Generator(device).manual_seed(seed)

    @abstractmethod
    def draw(self, scale: float = 1.0) -> Any:
        """The next batch, of `scale` times the usual size."""

    @abstractmethod
    def inputs(self, batch: Any) -> dict[str, Any]:
        """The model's arguments, without labels."""

    @abstractmethod
    def labels(self, batch: Any) -> Any: ...

    @abstractmethod
    def loss(self, logits: Any, batch: Any) -> Any:
        """What the model itself makes of its logits when it is given the labels."""

    @abstractmethod
    def count(self, batch: Any) -> int:
        """Its tokens, or its pictures."""


class TokenBatches(Batches):
    """Tokens follow Zipf's law, as text does. That is enough for the loss to fall and experts to vary."""

    def __init__(self, model: Any, device: Any, batch: int, sequence: int, seed: int) -> None:
        super().__init__(device, batch, seed)
        self._weights = 1 / torch.arange(1, model.get_input_embeddings().num_embeddings + 1, device=device)
        self._sequence = sequence
        self.longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        if sequence > self.longest:
            raise InputError("--sequence", f"{sequence} is more than the model takes", f"Give up to {self.longest}")

    def draw(self, scale: float = 1.0) -> Any:
        length = min(max(round(self._sequence * scale), 2), self.longest)
        drawn = torch.multinomial(self._weights, self.batch * length, True, generator=self.generator)
        return drawn.view(self.batch, -1)

    def inputs(self, batch: Any) -> dict[str, Any]:
        return {"input_ids": batch, "use_cache": False}

    def labels(self, batch: Any) -> Any:
        return batch

    def loss(self, logits: Any, batch: Any) -> Any:
        following = torch.nn.functional.pad(batch[:, 1:], (0, 1), value=-100)
        return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), following.flatten())

    def count(self, batch: Any) -> int:
        return int(batch.numel())


class PictureBatches(Batches):
    """Noise, whose class follows from its first pixel."""

    def __init__(self, model: Any, device: Any, batch: int, seed: int) -> None:
        super().__init__(device, batch, seed)
        side = getattr(model.config, "image_size", IMAGE_SIDE)
        self._shape = (model.config.num_channels, *((side, side) if isinstance(side, int) else side))
        self._classes, self._dtype = model.config.num_labels, model.dtype

    def draw(self, scale: float = 1.0) -> Any:
        size = (max(round(self.batch * scale), 1), *self._shape)
        return torch.rand(size, generator=self.generator, device=self.device, dtype=self._dtype)

    def inputs(self, batch: Any) -> dict[str, Any]:
        return {"pixel_values": batch}

    def labels(self, batch: Any) -> Any:
        return (batch[:, 0, 0, 0].float() * self._classes).long().clamp(max=self._classes - 1)

    def loss(self, logits: Any, batch: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits, self.labels(batch))

    def count(self, batch: Any) -> int:
        return len(batch)


def batches_for(model: Any, device: Any, batch: int, sequence: int, seed: int) -> Batches:
    if takes_pictures(model.config):
        return PictureBatches(model, device, batch, seed)
    return TokenBatches(model, device, batch, sequence, seed)


class Inference:
    """It only launches kernels: it waits for none, switches no mode, and draws no random number of the training's.

    `bare` and `adapted` are the model without and with LoRA's adapters, both in evaluation mode.
    """

    def __init__(self, bare: Any, adapted: Any, batches: Batches) -> None:
        self._bare, self._adapted, self._batches = bare, adapted, batches
        takes = inspect.signature(bare.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in takes), CACHE_NAMES[0])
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
            self._cache, self._latest = None, tokens.draw()[:, : max(tokens.longest - ANSWER_TOKENS, 1)]
            self._left = min(ANSWER_TOKENS, tokens.longest - self._latest.shape[1])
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
    def _tokens(self) -> TokenBatches:
        if not isinstance(self._batches, TokenBatches):
            raise self._no_decoder()
        return self._batches

    def _next(self, latest: Any, cache: Any) -> tuple[Any, Any]:
        with torch.no_grad():
            output = self._adapted(input_ids=latest, use_cache=True, **{self._cache_name: cache})
        if not (caches := [each for name in CACHE_NAMES if (each := getattr(output, name, None)) is not None]):
            raise self._no_decoder()
        return output.logits[:, -1], caches[0]

    def _no_decoder(self) -> InputError:
        return InputError(self._bare.config.model_type, "generates no tokens", "Leave out decode, and cover by it")
