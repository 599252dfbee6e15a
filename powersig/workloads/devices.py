"""The device that the work runs on."""

from typing import Any

import torch

from powersig.errors import InputError
from powersig.formats.faults import excerpt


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


def dtype_for(device: Any) -> Any:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def name_of(device: Any) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)


def uuid_of(device: Any) -> str | None:
    """A GPU's UUID as NVML spells it. Its index would not do: CUDA sorts GPUs by speed, and hides some on request."""
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def free_gb(device: Any) -> float | None:
    """What PyTorch can still allocate on a GPU. That includes what it has reserved and does not use."""
    if device.type != "cuda":
        return None
    spare_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return float(torch.cuda.mem_get_info(device)[0] + spare_bytes) / 1e9


def wait_for(device: Any) -> None:
    """Let the device finish what it was given, so that the clock shows its time and not the host's."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
