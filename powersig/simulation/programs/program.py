"""What a trace of a PyTorch model leaves behind: its kernels' sizes, as plain arrays that need no PyTorch."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from powersig.trace import Floats


class Role(IntEnum):
    """What an operator computes, which decides how it is timed and whether a compiler can fuse it."""

    MATRIX = 0
    CONVOLUTION = 1
    ATTENTION = 2
    ELEMENTWISE = 3  # also copies, casts and fills
    REDUCTION = 4  # norms, softmax, pooling, sums, sorts and losses
    SCATTERED = 5  # embeddings, gathers and scatters


@dataclass(frozen=True)
class Operators:
    """The operators of one pass that launch a kernel, in order.

    `flops` and `size_bytes` have two rows: what is there at any batch, and what each item of the batch adds. Floats
    count as two bytes. `views` counts the operators since the one before that cost only the host's time. In a backward
    pass, `origin` is the position of the forward operator that each one differentiates; in others it is its own.
    """

    role: NDArray[np.int8]
    flops: Floats
    size_bytes: Floats
    views: NDArray[np.int32]
    origin: NDArray[np.int32]


@dataclass(frozen=True)
class Program:
    """One model at one input size, both as inference and as training.

    `name` is unique to the model and its size. `family` is its architecture, which is the unit of splits, and `group`
    one of decoder, encoder, vision, experts, cnn, diffusion and recommender. An item of a batch holds `tokens` tokens
    or patches. `forward` ends with the loss. `trained` has the size of each tensor that an optimizer updates, and
    `parameters` counts the frozen ones too. A model that generates has `decode`: one new token after `tokens` others.
    """

    name: str
    family: str
    group: str
    tokens: int
    parameters: int
    trained: NDArray[np.int64]
    inference: Operators
    forward: Operators
    backward: Operators
    decode: Operators | None = None
