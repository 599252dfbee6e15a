"""Load a causal language model, and make up tokens for it."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from powersig.errors import InputError
from powersig.formats.faults import excerpt

TINY = "tiny"
_LORA_RANK = 16


def choose_device(name: str | None) -> Any:
    """By default the GPU. Work on the CPU is of no use to a probe, so that has to be asked for."""
    try:
        device = torch.device(name or "cuda")
        torch.zeros(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        cause = f"{name or 'cuda'} cannot be used ({excerpt(str(error), 120)})"
        mend = "Install NVIDIA's driver and a CUDA build of PyTorch, or pass --device cpu to rehearse"
        raise InputError("--device", cause, mend) from error
    return device


def wait_for(device: Any) -> None:
    """Let the device finish what it was given, so that the clock shows its time and not the host's."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def load_language_model(name: str, *, from_config: bool, lora: bool, device: Any) -> Any:
    """`name` is on the Hugging Face Hub, a folder, a config.json, or `tiny`. No code from any of them is run."""
    transformers.logging.set_verbosity_error()
    auto, dtype = transformers.AutoModelForCausalLM, torch.float32 if device.type == "cpu" else torch.bfloat16
    try:
        if name == TINY:
            config = transformers.AutoConfig.for_model(
                "llama",
                vocab_size=256,
                hidden_size=32,
                intermediate_size=64,
                num_hidden_layers=2,
                num_attention_heads=2,
            )
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if from_config or name == TINY or name.endswith(".json"):
            with device:
                model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
        else:
            model = auto.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
    except (KeyError, OSError, ValueError) as error:
        mend = "Name a causal language model that transformers knows; --from-config needs no weights"
        raise InputError(name, f"cannot be loaded ({excerpt(str(error), 200)})", mend) from error
    if not lora:
        return model
    import peft

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # that it adapts to GPT-2's transposed weights
        return peft.get_peft_model(
            model, peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        )


def layers_of(model: Any) -> list[Any]:
    """The model's repeated blocks: its list of modules with the most parameters."""
    lists = (each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    return list(max(lists, key=lambda each: sum(p.numel() for p in each.parameters()), default=[]))


@dataclass
class Tokens:
    """Batches whose tokens follow Zipf's law, as text does. That is enough for the loss to fall and experts to vary."""

    model: Any
    device: Any
    batch: int
    sequence: int
    seed: int

    def __post_init__(self) -> None:
        self._generator = torch.Generator(self.device).manual_seed(self.seed)
        self._weights = 1 / torch.arange(1, self.model.get_input_embeddings().num_embeddings + 1, device=self.device)
        self.longest = getattr(self.model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        if self.sequence > self.longest:
            raise InputError(
                "--sequence", f"{self.sequence} is more than the model takes", f"Give up to {self.longest}"
            )

    def draw(self, scale: float = 1.0) -> Any:
        length = min(max(round(self.sequence * scale), 2), self.longest)
        return torch.multinomial(self._weights, self.batch * length, True, generator=self._generator).view(
            self.batch, -1
        )
