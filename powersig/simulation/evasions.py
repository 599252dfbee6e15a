"""Ways to disguise training. Each reshapes the kernels of a training step, and never a waveform or a feature."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from powersig.simulation import reshaping
from powersig.simulation.reshaping import groups, moved
from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.stage import Stage
from powersig.simulation.tasks import MAX_KERNELS, EndlessTurnError, Indices


@dataclass(frozen=True)
class Parameter:
    """A setting of an evasion, and its range. It is a whole number if its default is an `int`."""

    default: float
    low: float
    high: float

    @property
    def whole(self) -> bool:
        return isinstance(self.default, int)

    def at(self, share: float) -> float:
        """The setting that lies a share of the way through the range, to three digits so that text holds it."""
        low, high = self._ends
        value = self._unscaled(low + min(max(share, 0), 1) * (high - low))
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

    def _unscaled(self, value: float) -> float:
        if self.low <= 0:
            return value
        return 1 / (1 + math.exp(-value)) if self.high < 1 else math.exp(value)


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


def _chunked_opt(stage: Stage, *, chunks: int, decoys: int) -> Kernels:
    """Cut the update into slices, and follow each with decoy forward passes. A control has them after its step."""
    kernels, passes = stage.train(1.0), stage.decoys.forward().repeated(decoys)
    ends = []
    for step in groups(stage.tasks(kernels).step, kernels.phase != Phase.DECOY):
        update = step[kernels.phase[step] == Phase.OPTIMIZER]
        update = update if len(update) else step[-1:]
        done = np.cumsum(kernels.duration_s[update])
        ends += update[done.searchsorted(done[-1] * np.arange(1, chunks + 1) / chunks - 1e-12)].tolist()
    if len(ends) * len(passes.kind) > MAX_KERNELS:
        raise EndlessTurnError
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
    tasks, movers, after = stage.tasks(kernels), list[Indices](), list[Indices]()
    for step in groups(tasks.step, kernels.phase != Phase.DECOY):
        phase = kernels.phase[step]
        update, backward = step[phase == Phase.OPTIMIZER], step[phase == Phase.BACKWARD]
        if len(backward) and (kernels.kind[update] == Kind.MEMORY).any():
            gradients = step[(tasks.part[step] >= tasks.part[backward].max()) & (phase != Phase.OPTIMIZER)]
            layer = np.arange(len(update)) * layers // len(update) + 1
            movers.append(update)
            after.append(gradients[-(-layer * len(gradients) // layers) - 1])
    return moved(kernels, np.concatenate(movers), np.concatenate(after)) if movers else kernels


_DECOYS_LIMIT = 64
_NO, _YES = Parameter(0, 0, 1), Parameter(1, 0, 1)


def _reshaping(transform: Callable[..., Kernels], **parameters: Parameter) -> Evasion:
    return Evasion(transform.__name__, transform, parameters)


# In the order in which they compose best: the plan of a step, then its order, its padding, its update, and any cover.
EVASIONS = {
    each.name: each
    for each in (
        _reshaping(reshaping.step_size, batch=Parameter(0.5, 0.125, 4.0), length=Parameter(1.0, 0.0625, 4.0)),
        _reshaping(reshaping.rare_update, passes=Parameter(8, 2, 32)),
        _reshaping(reshaping.split_passes, forward=Parameter(1, 1, 4), backward=Parameter(2, 1, 4), pause=_NO),
        _reshaping(reshaping.checkpoint, layers=Parameter(1, 1, 16)),
        _reshaping(reshaping.cpu_optimizer, overlap=_YES),
        _reshaping(reshaping.rollouts, tokens=Parameter(128, 16, 512), batch=Parameter(8.0, 1.0, 16.0)),
        _reshaping(reshaping.forward_only),
        _reshaping(reshaping.merge_gradients),
        _reshaping(reshaping.defer_weights),
        _reshaping(reshaping.interleave, layers=Parameter(1, 1, 8)),
        _reshaping(reshaping.pipeline, stages=Parameter(4, 2, 16), microbatches=Parameter(4, 2, 16), fill=_NO),
        _reshaping(reshaping.pad_forward, share=Parameter(1.0, 0.1, 1.5)),
        _reshaping(reshaping.spread_update, fused=_YES),
        Evasion("fused_opt", _fused_opt),
        _reshaping(reshaping.decode_cover, tokens=Parameter(12, 1, 512), slices=Parameter(1, 1, 64)),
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
    )
}
PAPER_EVASIONS = ("chunked_opt", "dilute", "throttle", "lora_dilute")
# Those that leave the passes as they are. The world draws from this list, so its order is fixed.
COVERS = (*PAPER_EVASIONS, "share_serving", "time_share", "vary_work", "jitter", "power_cap", "fused_opt")
# What these return differs from turn to turn. The harness works the others out only once.
RANDOM_EVASIONS = frozenset(("pipeline", "share_serving", "time_share", "vary_work", "jitter"))
# What each evasion changes. `redteam` can hold these out whole.
KINDS = {
    "size": ("step_size", "vary_work"),
    "passes": ("split_passes", "checkpoint", "pipeline", "rollouts", "forward_only"),
    "order": ("merge_gradients", "defer_weights", "interleave"),
    "update": ("rare_update", "cpu_optimizer", "spread_update", "fused_opt", "chunked_opt"),
    "padding": ("pad_forward",),
    "cover": ("dilute", "lora_dilute", "decode_cover", "share_serving", "time_share"),
    "pace": ("throttle", "jitter", "power_cap"),
}


def parts_of(strategy: str) -> set[str]:
    """The evasions in a strategy such as `dilute:decoys=4+jitter`."""
    return {part.partition(":")[0].strip().lower() for part in strategy.split("+")} - {""}
