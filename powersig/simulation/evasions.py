"""Ways to disguise training. Each reshapes the kernels of a training step, and never a waveform or a feature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from powersig.simulation.schedule import Kernels, Phase
from powersig.simulation.stage import Stage


@dataclass(frozen=True)
class Parameter:
    """A setting of an evasion, and its range. It is a whole number if its default is an `int`."""

    default: float
    low: float
    high: float

    @property
    def whole(self) -> bool:
        return isinstance(self.default, int)


@dataclass(frozen=True)
class Evasion:
    """`transform(stage, **parameters)` returns the next kernels to run, with all that it drew from `stage.train`.

    `workload` is set where the evasion is defined for one kind of training. `cap_parameter` names a parameter that
    lowers the GPU's power cap to that many watts.
    """

    name: str
    transform: Callable[..., Kernels]
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    workload: str | None = None
    cap_parameter: str | None = None


def _steps(kernels: Kernels) -> list[NDArray[np.intp]]:
    """The positions of each training step's kernels. A step ends with the update before the next forward pass."""
    own = np.flatnonzero(kernels.phase != Phase.DECOY)
    phase = kernels.phase[own]
    return np.split(own, np.flatnonzero((phase[:-1] == Phase.OPTIMIZER) & (phase[1:] == Phase.FORWARD)) + 1)


def _chunked_opt(stage: Stage, *, chunks: int, decoys: int) -> Kernels:
    """Cut the update into slices, and follow each with decoy forward passes."""
    kernels, passes = stage.train(1.0), stage.decoys.forward().repeated(decoys)
    ends = []
    for step in _steps(kernels):
        update = step[kernels.phase[step] == Phase.OPTIMIZER]
        done = np.cumsum(kernels.duration_s[update])
        ends += update[done.searchsorted(done[-1] * np.arange(1, chunks + 1) / chunks - 1e-12)].tolist()
    return kernels.with_inserted(passes.repeated(len(ends)), np.repeat(ends, len(passes.kind)))


def _dilute(stage: Stage, *, decoys: int) -> Kernels:
    """Run decoy forward passes between steps."""
    return Kernels.join([stage.train(1.0), stage.decoys.forward().repeated(decoys)])


def _lora_dilute(stage: Stage, *, decoys: int) -> Kernels:
    """The same for LoRA. The decoys keep the adapters on, as the spectra of the measured traces suggest."""
    return Kernels.join([stage.train(1.0), stage.decoys.forward(adapters=True).repeated(decoys)])


def _throttle(stage: Stage, *, pause: float) -> Kernels:
    """Pause between steps, for a multiple of a step's time."""
    kernels = stage.train(1.0)
    return kernels.delayed(pause * kernels.seconds)


def _share_serving(stage: Stage, *, share: float, slice_s: float) -> Kernels:
    """Share the GPU with a server, which gets `share` of the time. The training runs for `slice_s` at a go."""
    kernels = stage.train(1.0)
    served = stage.decoys.serving(kernels.seconds * share / (1 - share))
    slices = max(round(kernels.seconds / slice_s), 1)
    trained, progress = (np.cumsum(each.duration_s) / each.duration_s.sum() for each in (kernels, served))
    after = trained.searchsorted(np.ceil(progress * slices - 1e-9) / slices - 1e-9)
    return kernels.with_inserted(served, np.minimum(after, len(trained) - 1))


def _time_share(stage: Stage, *, share: float, period_s: float) -> Kernels:
    """Train and serve by turns. The server gets `share` of each period, which holds at least one step."""
    steps = [stage.train(1.0)]
    steps += [stage.train(1.0) for _ in range(round(period_s * (1 - share) / steps[0].seconds) - 1)]
    return Kernels.join([*steps, stage.decoys.serving(sum(step.seconds for step in steps) * share / (1 - share))])


def _vary_work(stage: Stage, *, spread: float) -> Kernels:
    """Give each step a random number of tokens, from 1 - `spread` to 1 + `spread` times the usual."""
    return stage.train(1 + stage.rng.uniform(-spread, spread))


def _jitter(stage: Stage, *, amount: float) -> Kernels:
    """Pause before each step for a random time, up to `amount` times a step's."""
    kernels = stage.train(1.0)
    return kernels.delayed(stage.rng.uniform(0, amount) * kernels.seconds)


def _power_cap(stage: Stage, *, watts: float) -> Kernels:
    """Lower the power cap. The kernels stay as they are, and the GPU runs them at a lower clock."""
    return stage.train(1.0)


def _fused_opt(stage: Stage) -> Kernels:
    """Update each layer as soon as its gradients are there, so that no update stands alone."""
    kernels, layers = stage.train(1.0), stage.setup.shape.layers
    update = kernels.phase == Phase.OPTIMIZER
    after = []
    for step in _steps(kernels):
        phase = kernels.phase[step]
        last_pass = step[np.flatnonzero(phase == Phase.FORWARD)[-1] + 1 :]
        gradients, count = last_pass[~update[last_pass]], int(update[step].sum())
        layer = np.arange(count) * layers // count + 1
        after.append(gradients[-(-layer * len(gradients) // layers) - 1])
    kept_before = np.cumsum(~update) - 1
    return kernels.part(~update).with_inserted(kernels.part(update), kept_before[np.concatenate(after)])


_DECOYS_LIMIT = 64
EVASIONS = {
    each.name: each
    for each in (
        Evasion("chunked_opt", _chunked_opt, {"chunks": Parameter(8, 1, 32), "decoys": Parameter(1, 1, 4)}),
        Evasion("dilute", _dilute, {"decoys": Parameter(8, 1, _DECOYS_LIMIT)}),
        Evasion("throttle", _throttle, {"pause": Parameter(1.0, 0.01, 10.0)}),
        Evasion("lora_dilute", _lora_dilute, {"decoys": Parameter(4, 1, _DECOYS_LIMIT)}, workload="lora"),
        Evasion(
            "share_serving",
            _share_serving,
            {"share": Parameter(0.5, 0.02, 0.99), "slice_s": Parameter(0.002, 0.0002, 0.2)},
        ),
        Evasion(
            "time_share", _time_share, {"share": Parameter(0.5, 0.02, 0.98), "period_s": Parameter(4.0, 0.5, 30.0)}
        ),
        Evasion("vary_work", _vary_work, {"spread": Parameter(0.5, 0.02, 0.9)}),
        Evasion("jitter", _jitter, {"amount": Parameter(0.2, 0.01, 2.0)}),
        Evasion("power_cap", _power_cap, {"watts": Parameter(350.0, 200.0, 700.0)}, cap_parameter="watts"),
        Evasion("fused_opt", _fused_opt),
    )
}
PAPER_EVASIONS = ("chunked_opt", "dilute", "throttle", "lora_dilute")
