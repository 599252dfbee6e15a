"""Turn whatever a user gives as their own model into a traced program. PyTorch is imported only on use."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from powersig.errors import InputError, PowersigError
from powersig.interop import import_extra, is_reference, load_reference
from powersig.simulation.jobs.networks import LORA_RANK, Program

_FORMS = "Give a config of transformers or its path, or a pair of a torch.nn.Module and example inputs"
# Each is well above any published model. They keep a slip of the finger from tracing for hours.
_MOST_LAYERS = 512
_MOST_EXPERTS = 4096
_MOST_LABELS = 1 << 18
_LONGEST = 1 << 24
_MOST_PARAMETERS = 1e13
_LARGEST_CONFIG_BYTES = 1 << 24


def trace_own(model: object, *, sequence: int | None, lora: bool) -> Program:
    """Trace a config or its path, a tuple of a module, its inputs and perhaps a loss, or `file.py:name` for either."""
    if isinstance(model, str) and is_reference(model) and not os.path.lexists(model):
        require_torch()
        model = load_reference(model)
    if isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".py"):
        raise InputError(model, "is code, and no config", f"Name the model in it, as {os.fspath(model)}:model")
    if isinstance(model, str | os.PathLike) or hasattr(model, "model_type"):
        return trace_config(model, sequence=sequence or 512, lora=lora)
    if not isinstance(model, Program) and not (isinstance(model, tuple) and len(model) in (2, 3)):
        raise InputError("--torch-model", f"a {type(model).__name__} alone cannot be traced", _FORMS)
    if sequence is not None:
        raise InputError("--sequence", "does not apply to a model that has inputs of its own", "Leave it out")
    program = model if isinstance(model, Program) else _trace_module(*model)
    if lora and program.trained.sum() >= program.parameters:
        mend = "Add adapters and freeze the rest, as peft does, or simulate full"
        raise InputError(program.name, "has no frozen parameter, so its training is not LoRA", mend)
    return program


def _trace_module(module: Any, inputs: Any, loss: Callable[[Any], Any] | None = None) -> Program:
    """Trace a module whose `inputs` may be an example, of which other batches are then made."""
    name = type(module).__name__
    if callable(inputs):
        return trace_model(module, inputs, name=name, loss=loss)
    require_torch()
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    batches = {leaf.shape[0] for leaf in tree_leaves(inputs) if isinstance(leaf, torch.Tensor) and leaf.ndim}
    if len(batches) != 1 or 0 in batches:
        mend = "Give tensors whose first dimension is the batch, or a function from a batch size to the inputs"
        raise InputError(name, "the example inputs show no one batch size", mend)

    def resized(batch: int) -> Any:
        return tree_map_only(
            torch.Tensor, lambda t: t.new_empty((batch, *t.shape[1:]), device="meta") if t.ndim else t, inputs
        )

    return replace(trace_model(module, resized, name=name, loss=loss), batch=batches.pop())


def require_torch(*others: str) -> None:
    """Say how to get the torch extra, if PyTorch or one of the extra's `others` is missing."""
    for package in ("torch", *others):
        import_extra(Path("tracing a model"), package, extra="torch")


def trace_model(
    module: Any,
    inputs: Callable[[int], Any],
    *,
    name: str,
    loss: Callable[[Any], Any] | None = None,
    tokens: int = 1,
    group: str = "encoder",
) -> Program:
    """Trace a `torch.nn.Module` on any device. A copy without weights is run, and the module stays as it is.

    Parameters
    ----------
    module : torch.nn.Module
    inputs : callable
        `inputs(batch)` gives the arguments for a batch of that size: a tensor, a tuple or a dictionary. Only their
        shapes and types count.
    name : str
    loss : callable, optional
        Turns the output into a scalar. By default it is the output's own `loss`, or else a squared error.
    tokens, group : int, str
        They only describe the model: see `Program`.

    Returns
    -------
    Program
        The cost of each kernel, for `simulate` to take as its model.

    Examples
    --------
    >>> import torch
    >>> trace_model(torch.nn.Linear(8, 4), lambda batch: torch.zeros(batch, 8), name="mine").parameters
    36
    """
    require_torch()
    import torch

    from powersig.simulation.tracing.subjects import trace, twin_of

    if not isinstance(module, torch.nn.Module):
        raise InputError(name, f"the model is a {type(module).__name__}", "Pass a torch.nn.Module")
    if not callable(inputs):
        raise InputError(name, "the inputs are not a function", "Pass a function from a batch size to the arguments")
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError(name, "the model has no parameter to train", "Let at least one require a gradient")
    with _blaming(name, "Check that the model runs on these inputs, and moves nothing to a device by name"):
        subject = twin_of(module, inputs, loss, tokens)
        library = any(type(part).__module__.startswith("transformers.") for part in module.modules())
        return trace(lambda: subject, name=name, family=type(module).__name__, group=group, plain_input=library)


def trace_config(config: Any, *, sequence: int = 512, lora: bool = False) -> Program:
    """Trace a model of the transformers library. Nothing is downloaded, and no code of the model's authors is run.

    Parameters
    ----------
    config : transformers.PretrainedConfig or path
        A config, a config.json or the folder that has one.
    sequence : int
        The length of a text in tokens. Images have the config's own size.
    lora : bool
        Give an adapter of rank 16 to every linear layer of the blocks, or where there are experts to those of
        attention, and freeze the rest.

    Returns
    -------
    Program
        The cost of each kernel, for `simulate` to take as its model.

    Examples
    --------
    >>> from transformers import LlamaConfig
    >>> trace_config(LlamaConfig(num_hidden_layers=2), sequence=64).layers
    2
    """
    require_torch("transformers")
    source = os.fspath(config) if isinstance(config, str | os.PathLike) else type(config).__name__
    if not 2 <= sequence <= _LONGEST:
        raise InputError(source, f"a sequence of {sequence} tokens cannot be traced", f"Give 2 to {_LONGEST:,}")
    if isinstance(config, str | os.PathLike):
        config = _read_config(Path(config))

    import transformers

    from powersig.simulation.tracing.subjects import Subject, add_adapters, group_of, subject_of, task_of, trace

    if not isinstance(config, transformers.PretrainedConfig):
        raise InputError(source, "this is not a config", "Pass a config of transformers, or the path of a config.json")
    _check_sizes(source, config.to_dict())

    def build() -> Subject:
        subject = subject_of(config, None if task_of(config) in ("image", "video") else sequence)
        if (count := sum(parameter.numel() for parameter in subject.module.parameters())) > _MOST_PARAMETERS:
            raise InputError(source, f"the model would have {count:.2g} parameters", "Check the config's sizes")
        if lora:
            add_adapters(subject.module, rank=LORA_RANK, attention_only=group_of(config) == "experts")
            if not any(parameter.requires_grad for parameter in subject.module.parameters()):
                raise InputError(source, "the model's blocks have no linear layer to adapt", "Trace it without LoRA")
        return subject

    with _blaming(source, "Check the config's sizes and the sequence's length, or pass the model to trace_model"):
        name = f"{config.model_type}-{sequence}t{'-lora' if lora else ''}"
        return trace(build, name=name, family=config.model_type, group=group_of(config))


@contextmanager
def quietly() -> Iterator[None]:
    """Drop the libraries' advice on accuracy and speed, which a model without weights has no use for."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def _blaming(source: str, mend: str) -> Iterator[None]:
    """A model is somebody else's code, and can raise anything."""
    try:
        yield
    except PowersigError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(source, f"the model cannot be traced ({type(error).__name__}: {reason})", mend) from error


def _read_config(path: Path) -> Any:
    path = path / "config.json" if path.is_dir() else path
    try:
        with path.open("rb") as file:
            settings = json.loads(file.read(_LARGEST_CONFIG_BYTES))
    except OSError as error:
        raise InputError(path, f"it cannot be read ({error.strerror})", "Give a config.json on this machine") from error
    except (ValueError, RecursionError) as error:
        raise InputError(path, "it is not a config in JSON", "Give the model's config.json") from error
    if not isinstance(settings, dict) or not isinstance(kind := settings.get("model_type"), str):
        raise InputError(path, "it names no model_type", "Give the config.json of a transformers model")
    # Some configs make a list for each layer or label, so this cannot wait until one is built.
    _check_sizes(str(path), settings)

    from transformers import CONFIG_MAPPING

    if kind not in CONFIG_MAPPING:
        cause = f"transformers has no model of type {kind!r}, and code that comes with a config is never run"
        raise InputError(path, cause, "Build the model yourself and pass it to trace_model")
    with quietly(), _blaming(str(path), "Check the config's values"):
        return CONFIG_MAPPING[kind].from_dict(settings)


def _check_sizes(source: str, settings: dict[str, Any]) -> None:
    """Refuse counts of things that are built one by one. Widths cost nothing on the meta device."""
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_sizes(source, value)
            continue
        if str(key).endswith(("layers", "layer", "depths", "depth", "repeats", "blocks", "depth_coefficient")):
            limit = _MOST_LAYERS
        elif str(key).endswith(("experts", "heads", "head")):
            limit = _MOST_EXPERTS
        elif key == "num_labels":
            limit = _MOST_LABELS
        else:
            continue
        # Other keys may index a layer from the end.
        least = 0 if key.startswith(("num_", "n_")) else -limit
        for count in value if isinstance(value, list | tuple) else [value]:
            if isinstance(count, int | float) and not least <= count <= limit:
                raise InputError(source, f"{key} is {count}", f"Give a count from 0 to {limit:,}")
