"""Low-rank adapters (LoRA) on a frozen model, computed as peft computes them when they are not merged."""

from typing import Any

from torch import nn


def add_adapters(model: Any, *, rank: int, attention_only: bool, dropout: float = 0.0) -> None:
    """Freeze `model`, and adapt the linear layers of its blocks: all of them, or those of attention."""
    model.requires_grad_(False)
    # Blocks are numbered, which tells them from the embeddings and the head. Conv1D is GPT-2's linear layer.
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if (isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D")
        and any(part.isdigit() for part in name.split("."))
    }
    attending = {name: layer for name, layer in layers.items() if "att" in name.lower()}
    for layer in (attending if attention_only and attending else layers).values():
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.shape[::-1]
        options = {"bias": False, "dtype": layer.weight.dtype, "device": layer.weight.device}
        layer.adapter = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(inputs, rank, **options), nn.Linear(rank, outputs, **options)
        )
        layer.register_forward_hook(lambda layer, args, result: result + layer.adapter(args[0]) * 2.0)
