"""Architectures, each drawn at random over the sizes that people run. See docs/simulator.md."""

from dataclasses import replace
from typing import NamedTuple

from powersig.errors import InputError
from powersig.simulation.jobs.networks import Program
from powersig.simulation.tracing.models import require_torch
from powersig.simulation.world.bench import Rng, pick, size_in

# By the function that draws them, and by group.
_SHELVES = {
    ("language", "decoder"): "llama qwen3 gemma2 phi3 olmo2 gpt2 gpt_neox opt bloom",
    ("language", "experts"): "mixtral qwen2_moe gpt_oss",
    ("language", "encoder"): "bert roberta deberta-v2 modernbert t5 whisper",
    ("handwritten", "decoder"): "textbook_lm nanogpt",
    ("handwritten", "experts"): "looped_moe",
    ("perception", "encoder"): "wav2vec2",
    ("perception", "vision"): "vit swin clip timesformer segformer",
    ("perception", "cnn"): "resnet_basic resnet_bottleneck convnext mobilenet regnet efficientnet",
    ("convolutional", "cnn"): "vgg densenet unet super_resolution",
    ("diffusion", "diffusion"): "diffusion_unet dit mmdit",
    ("tabular", "recommender"): "dlrm dcn two_tower mlp",
}
_SHELF_OF = {family: shelf for (shelf, _), families in _SHELVES.items() for family in families.split()}
FAMILIES: dict[str, str] = {family: group for (_, group), families in _SHELVES.items() for family in families.split()}
_LORA_SHARE = 0.25


def draw_program(family: str, rng: Rng) -> Program:
    """One model of `family`, of random size, traced. A quarter of the transformers carry LoRA adapters.

    Inference runs through the adapters too, so that they do not give the label away.
    """
    if family not in FAMILIES:
        raise InputError(family, "there is no such family of architectures", f"Choose one of {', '.join(FAMILIES)}")
    require_torch("transformers")
    from powersig.simulation.tracing.subjects import Subject, add_adapters, trace
    from powersig.simulation.world import zoo_library, zoo_plain

    draw = {
        "language": zoo_library.draw_language,
        "perception": zoo_library.draw_perception,
        "handwritten": zoo_plain.draw_handwritten,
        "convolutional": zoo_plain.draw_convolutional,
        "diffusion": zoo_plain.draw_diffusion,
        "tabular": zoo_plain.draw_tabular,
    }[_SHELF_OF[family]]
    lora = FAMILIES[family] not in ("cnn", "recommender") and rng.random() < _LORA_SHARE

    def build() -> Subject:
        subject = draw(family, rng)
        if lora:
            rank, dropout = int(rng.choice([4, 8, 16, 32, 64])), float(rng.choice([0.0, 0.05]))
            add_adapters(subject.module, rank=rank, attention_only=rng.random() < 0.5, dropout=dropout)
        return subject

    program = trace(build, name=family, family=family, group=FAMILIES[family])
    size = f"{round(program.parameters / 1e6, 1):g}m-{program.tokens}t{'-lora' if lora else ''}"
    return replace(program, name=f"{family}-{size}-{rng.bytes(3).hex()}")


class StackSizes(NamedTuple):
    layers: int
    width: int
    heads: int


def draw_stack(rng: Rng, widths: tuple[int, int], most_layers: int, largest: float = 2e10) -> StackSizes:
    """A transformer of at most `largest` parameters, at about 12 x width^2 to a layer.

    Published models are 40 to 200 times as wide as they are deep: GPT-2 small has 64, and Llama 3 8B has 128.
    """
    width = size_in(rng, *widths, step=128)
    if width > 1024:
        width = 256 * round(width / 256)
    layers = min(width // size_in(rng, 40, 200), most_layers, int(largest / 12 / width**2))
    head = 128 if width > 2048 else pick(rng, 64, 64, 128 if width > 512 else 32)
    return StackSizes(max(layers, 2), width, width // head)
