"""Made-up inputs. A batch is one tensor, whose first dimension counts sequences or pictures."""

from abc import ABC, abstractmethod
from typing import Any

import torch

from powersig.errors import InputError
from powersig.workloads.models import takes_pictures

_PICTURE_SIDE = 224  # for convolutional networks, whose configs name none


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


class Tokens(Batches):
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


class Pictures(Batches):
    """Noise, whose class follows from its first pixel."""

    def __init__(self, model: Any, device: Any, batch: int, seed: int) -> None:
        super().__init__(device, batch, seed)
        side = getattr(model.config, "image_size", _PICTURE_SIDE)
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
        return Pictures(model, device, batch, seed)
    return Tokens(model, device, batch, sequence, seed)
