"""Run one model as inference and as training at two batch sizes, and keep its kernels as a `Program`."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from powersig.errors import InputError
from powersig.simulation.programs.costs import tensors_in
from powersig.simulation.programs.program import Operators, Program
from powersig.simulation.programs.recorder import META, Launch, NeedsValuesError, Recorder, recording

# A batch of one would save copies that larger ones need. The two lie far apart so that a cost which is not affine,
# such as the experts that a batch touches, gets its chord over the usual range and not its tangent.
_BATCHES = (2, 32)


@dataclass(frozen=True)
class Subject:
    """A module on the meta device, and how to run it on a batch of a given size.

    `loss` gives a scalar. `decode` takes the batch size and what `infer` returned, and makes one more token.
    """

    module: Any
    tokens: int
    infer: Callable[[int], Any]
    loss: Callable[[int], Any]
    decode: Callable[[int, Any], Any] | None = None


def floats(*shape: int, dtype: Any = torch.float32) -> Any:
    """An input that is already on the device, and so costs no kernel."""
    return torch.empty(shape, dtype=dtype, device=META)


def integers(*shape: int) -> Any:
    return floats(*shape, dtype=torch.int64)


def squared_error(output: Any) -> Any:
    """A loss for a model that has none: every float that it returns is pulled towards a target."""
    parts = [functional.mse_loss(t, torch.empty_like(t)) for t in tensors_in(output) if t.requires_grad]
    if not parts:
        raise ValueError("it has no output that depends on a trained parameter")
    return sum(parts[1:], parts[0])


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


def trace(build: Callable[[], Subject], *, name: str, family: str, group: str, plain_input: bool = True) -> Program:
    """Trace what `build` makes, on the meta device. For `plain_input`, see `Recorder`."""
    try:
        with quietly(), recording(plain_input=plain_input) as recorder:
            with META:
                subject = build()
            small, large = (_passes(subject, batch, recorder) for batch in _BATCHES)
    except NeedsValuesError as error:
        raise InputError(
            name,
            f"what the model does depends on the values of a tensor ({error}), and a trace has none",
            "Give that step a fixed shape, or profile the model on a GPU and replay the timeline",
        ) from error
    parameters = list(subject.module.parameters())
    return Program(
        name=name,
        family=family,
        group=group,
        tokens=subject.tokens,
        parameters=sum(p.numel() for p in parameters),
        trained=np.array([p.numel() for p in parameters if p.grad is not None], np.int64),
        **{part: _affine(name, small[part], large[part]) for part in small},
    )


def _passes(subject: Subject, batch: int, recorder: Recorder) -> dict[str, list[Launch]]:
    passes = {}
    subject.module.eval()
    recorder.take()
    with torch.no_grad():
        state = subject.infer(batch)
        passes["inference"] = recorder.take()
        if subject.decode:
            subject.decode(batch, state)
            passes["decode"] = recorder.take()
    subject.module.train()
    subject.module.zero_grad()
    with torch.enable_grad():
        loss = subject.loss(batch)
        passes["forward"] = recorder.take()
        loss.backward(torch.empty_like(loss))
    # A view at the very end of the forward pass has no kernel after it.
    last = len(passes["forward"]) - 1
    passes["backward"] = [one if one.origin <= last else one._replace(origin=last) for one in recorder.take()]
    return passes


def _affine(name: str, small: list[Launch], large: list[Launch]) -> Operators:
    """The line through the two traces' costs. A cost that grows faster than the batch keeps its value at the larger."""
    if not small or [one.role for one in small] != [one.role for one in large]:
        raise InputError(
            name,
            f"a pass launches {len(small)} kernels at a batch of {_BATCHES[0]} and {len(large)} at {_BATCHES[1]}",
            "Give a model that runs the same operators, and at least one, on a batch of any size",
        )
    role, *first, views, origin = np.array(small).T
    second = np.array(large).T[1:3]
    fixed = np.maximum(first - (second - first) * _BATCHES[0] / (_BATCHES[1] - _BATCHES[0]), 0)
    each = np.maximum(second - fixed, 0) / _BATCHES[1]
    flops, size_bytes = np.stack([fixed, each], axis=1)
    return Operators(role.astype(np.int8), flops, size_bytes, views.astype(np.int32), origin.astype(np.int32))
