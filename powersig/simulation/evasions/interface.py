"""What an evasion is, and what the simulator gives it to work with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from powersig.simulation.jobs.loops import SLOTS, model_steps
from powersig.simulation.jobs.steps import Setup, lasting
from powersig.simulation.kernels import EndlessTurnError, Indices, Kernels, Mask, Phase
from powersig.trace import Floats


@dataclass(frozen=True)
class Parameter:
    """A setting of an evasion.

    Parameters
    ----------
    default : float
        The setting is a whole number if this is an `int`.
    low, high : float
        The range that a user may give, and that `attack` searches.

    Examples
    --------
    >>> Parameter(default=8, low=1, high=64).whole
    True
    """

    default: float
    low: float
    high: float

    @property
    def whole(self) -> bool:
        return isinstance(self.default, int)

    def at(self, share: float) -> float:
        """The setting that lies a share of the way through the range, to three digits so that text holds it."""
        low, high = self._ends
        value = low + min(max(share, 0), 1) * (high - low)
        if self.low > 0:  # undo `_scaled`
            value = 1 / (1 + math.exp(-value)) if self.high < 1 else math.exp(value)
        return min(max(round(value) if self.whole else float(f"{value:.3g}"), self.low), self.high)

    def share_of(self, value: float) -> float:
        """The inverse of `at`."""
        low, high = self._ends
        return (self._scaled(value) - low) / (high - low) if high > low else 0.0

    @property
    def _ends(self) -> tuple[float, float]:
        """Whole numbers at the ends get as wide a stretch as the others."""
        return self._scaled(self.low - 0.49 * self.whole), self._scaled(self.high + 0.49 * self.whole)

    def _scaled(self, value: float) -> float:
        """A share goes by its log-odds, as 98% is far from 96%, and any other positive setting by its logarithm."""
        if self.low <= 0:
            return value
        return math.log(value / (1 - value) if self.high < 1 else value)


class Decoys:
    """Inference by the model that is being trained, at its usual batch and length."""

    def __init__(self, setup: Setup, rng: np.random.Generator, longest_s: float = math.inf) -> None:
        self.setup, self.rng, self.longest_s = setup, rng, longest_s
        self._pass = cache(lambda lora: Decoys.like(setup.paused(setup.whole_sequences(lora=lora).forward())))
        self._token = cache(lambda: Decoys.like(setup.paused(setup.token())))
        self._server = cache(lambda **load: model_steps("serving", replace(setup, batch=SLOTS["serving"], **load), rng))

    def forward(self, *, adapters: bool = False) -> Kernels:
        """One forward pass, as in honest prefill. With `adapters`, it runs through LoRA's adapters too."""
        return self._pass(adapters)

    def decode(self) -> Kernels:
        """One more token for each sequence, as in honest decode."""
        return self._token()

    def serving(self, seconds: float, **load: float) -> Kernels:
        """The next steps of a server with continuous batching: at least one, and about so long.

        Its `load` may name `request_rate_hz`, `prompt_tokens` and `answer_tokens`.
        """
        if seconds > self.longest_s:
            raise EndlessTurnError
        return self.like(lasting(self._server(**load), seconds))

    @staticmethod
    def like(kernels: Kernels) -> Kernels:
        """Kernels that draw the same current as these, and do no useful work."""
        phase = np.full(len(kernels.kind), Phase.DECOY, np.int8)
        return replace(kernels, phase=phase, ticket=np.zeros_like(kernels.ticket))


@dataclass(frozen=True)
class Tasks:
    """What each of some kernels is for, as `stage.tasks(kernels)` gives it.

    Parameters
    ----------
    step, batch, part : ndarray of int
        The numbers of its step, of its batch, and of its part of a pass. They rise, and are -1 for a decoy.
    is_loss : ndarray of bool
        Whether it computes the loss or the loss's gradient.
    is_weight_gradient : ndarray of bool
        Whether it holds up only the update.
    needs : ndarray of int
        The ticket of the kernel that has to end before it starts, or 0.
    needs_all : ndarray of bool
        Whether all kernels of lower tickets than that have to end too, as before an update.
    stash : ndarray of float
        The share of the GPU's memory for activations that it fills, or below 0 frees. The sum may never pass 1.

    Examples
    --------
    >>> def without_loss(stage, kernels):
    ...     return kernels.part(~stage.tasks(kernels).is_loss)
    """

    step: Indices
    batch: Indices
    part: Indices
    is_loss: Mask
    is_weight_gradient: Mask
    needs: Indices
    needs_all: Mask
    stash: Floats


@dataclass(frozen=True)
class Stage:
    """What a transform works with: the training that it has to run, and the other work that it may add.

    Parameters
    ----------
    train : callable
        `train(scale, plan)` hands over the `Kernels` of the next step, on `scale` times the usual tokens. They come as
        the evasions before this one left them, and may hold several steps. In a control they are inference.
    decoys : Decoys
        `forward()`, `decode()`, `serving(seconds)` and `like(kernels)` give kernels to add.
    setup : Setup
        The model's shape, its batch and its GPU.
    rng : numpy.random.Generator
        The only source of chance to use.
    tasks : callable
        `tasks(kernels)` gives their `Tasks`.

    Examples
    --------
    >>> def one_decoy(stage):
    ...     return Kernels.join([stage.train(), stage.decoys.forward()])
    """

    train: Callable[..., Kernels]
    decoys: Decoys
    setup: Setup
    rng: np.random.Generator
    tasks: Callable[[Kernels], Tasks]


def as_planned(stage: Stage, **settings: float) -> Kernels:
    """The transform of an evasion that leaves the kernels of its step as they are."""
    return stage.train()


@dataclass(frozen=True)
class Evasion:
    """A way to disguise training. It reshapes the computation, and never a waveform or a feature.

    Parameters
    ----------
    name : str
    transform : callable, optional
        `transform(stage, **settings)` returns the next `Kernels` to simulate, with all that it drew from `stage.train`.
    parameters : mapping of str to Parameter, optional
    workload : str, optional
        The one kind of training that it is defined for.
    cap_parameter : str, optional
        A parameter that lowers the GPU's power cap to that many watts.
    plan : mapping, optional
        The fields of the `StepPlan` that it asks of every step, simulated or real. Text names one of its parameters.
    in_torch : callable, optional
        `in_torch(trainer, train, **settings)` wraps real training in pauses and decoys. A built-in evasion runs in
        PyTorch if it has this or a plan.
    kind : str, optional
        What it changes. `redteam` can hold each kind of the built-in ones out whole.
    is_fixed : bool, optional
        Whether a built-in one draws one step a turn and leaves nothing to chance, so that one turn stands for all.

    Examples
    --------
    >>> import powersig
    >>> nap = Evasion("nap", lambda stage: stage.train().delayed(1.0))
    >>> powersig.simulate("full", evasion=nap).throughput_kept < 0.5
    True
    """

    name: str
    transform: Callable[..., Kernels] = as_planned
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    workload: str | None = None
    cap_parameter: str | None = None
    plan: Mapping[str, Any] = field(default_factory=dict)
    in_torch: Callable[..., Callable[[float], None]] | None = None
    kind: str | None = None
    is_fixed: bool = False
