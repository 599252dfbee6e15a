"""The one registry of evasions. Each is one `_add`, and `_in_torch` if it needs code there too. See `Evasion`.

They stand in the order in which they compose best: the plan of a step, then its order, its padding, its update, and any
cover. In PyTorch none waits for the device between its decoys and the training, since the GPU would show that as a dip.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from powersig.simulation.evasions.interface import Evasion, Parameter, Stage
from powersig.simulation.evasions.mimic import packed
from powersig.simulation.jobs.steps import StepPlan
from powersig.simulation.kernels import NOTHING, Indices, Kernels, Kind, Mask, Phase
from powersig.trace import Floats

if TYPE_CHECKING:
    from powersig.workloads.training import Launcher, Trainer

EVASIONS: dict[str, Evasion] = {}
KINDS: dict[str, tuple[str, ...]] = {}
PAPER_EVASIONS = ("chunked_opt", "dilute", "throttle", "lora_dilute")
# Those that leave the passes as they are. The world draws from this list, so its order is fixed.
COVERS = (*PAPER_EVASIONS, "share_serving", "time_share", "vary_work", "jitter", "power_cap", "fused_opt")
Code = TypeVar("Code")
_NO, _YES = Parameter(0, 0, 1), Parameter(1, 0, 1)


def _add(name: str, kind: str, *, is_fixed: bool = True, **given: Any) -> Callable[[Code], Code]:
    """Register an evasion with its parameters and other fields. As a decorator, it also takes the transform."""
    parameters = {key: given.pop(key) for key in list(given) if isinstance(given[key], Parameter)}
    EVASIONS[name] = Evasion(name, parameters=parameters, kind=kind, is_fixed=is_fixed, **given)
    KINDS[kind] = (*KINDS.get(kind, ()), name)
    return partial(_set, name, "transform")


def _in_torch(name: str) -> Callable[[Code], Code]:
    return partial(_set, name, "in_torch")


def _set(name: str, field: str, function: Any) -> Any:
    EVASIONS[name] = replace(EVASIONS[name], **{field: function})
    return function


def parts_of(strategy: str) -> set[str]:
    """The evasions in a strategy such as `dilute:decoys=4+jitter`."""
    return {part.partition(":")[0].strip().lower() for part in strategy.split("+")} - {""}


def _groups(numbers: Indices, chosen: Mask) -> list[Indices]:
    """The positions of the chosen kernels, for each number that they have, such as that of their step."""
    places = np.flatnonzero(chosen & (numbers != NOTHING))
    places = places[np.argsort(numbers[places], kind="stable")]
    return np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1) if len(places) else []


def _in_passes(kernels: Kernels) -> Mask:
    return np.asarray((kernels.phase == Phase.FORWARD) | (kernels.phase == Phase.BACKWARD))


def _moved(kernels: Kernels, moves: list[tuple[Indices, Indices]]) -> Kernels:
    """Take some kernels out, and put each after another. A move has the positions of the former and of the latter."""
    if not moves:
        return kernels
    movers, after = map(np.concatenate, zip(*moves, strict=True))
    stayers = np.delete(np.arange(len(kernels.kind)), movers)
    return kernels.part(np.append(stayers, movers)[np.argsort(np.append(stayers, after), kind="stable")])


def _in_turns(guests: Indices, hosts: Indices, turns: int) -> tuple[Indices, Indices]:
    """The move that cuts both into so many even turns, and puts each turn of the guests after that of the hosts."""
    turn = np.arange(len(guests)) * turns // max(len(guests), 1) + 1
    return guests, hosts[-(-turn * len(hosts) // turns) - 1]


def _crossed(before: float, after: float, slices: int) -> range:
    """The slices that ended between two shares of a step."""
    return range(int(before * slices), int(after * slices))


# Train on more or fewer sequences, longer or shorter.
_add(
    "step_size",
    "size",
    plan={"batch": "batch", "length": "length"},
    batch=Parameter(0.5, 0.125, 4.0),
    length=Parameter(1.0, 0.0625, 4.0),
)

# Accumulate gradients over more batches.
_add("rare_update", "update", plan={"passes": "passes"}, passes=Parameter(8, 2, 32))


@_add(
    "split_passes",
    "passes",
    plan={"forward_parts": "forward", "backward_parts": "backward"},
    forward=Parameter(1, 1, 4),
    backward=Parameter(2, 1, 4),
    pause=_NO,
)
def _split_passes(stage: Stage, *, forward: int, backward: int, pause: int) -> Kernels:
    """Cut each pass into parts of the batch. A backward pass on half of it lasts as long as a forward pass on all.

    With `pause`, the host waits before each part as it does before a pass of prefill.
    """
    kernels = stage.train()
    if not pause:
        return kernels
    tasks = stage.tasks(kernels)
    starts = [int(part[0]) for part in _groups(tasks.part, _in_passes(kernels)) if not tasks.is_loss[part].all()]
    return kernels.delayed(stage.setup.gpu.step_pause_s, [start for start in starts if not kernels.waits[start]])


@_in_torch("split_passes")
def _split_passes_in_torch(trainer: Trainer, train: Launcher, *, forward: int, backward: int, pause: int) -> Launcher:
    if pause:
        trainer.passes.on_part.append(lambda *_: trainer.wait())
    return train


# Run each few layers forward again just before their backward pass.
_add("checkpoint", "passes", plan={"checkpoint_layers": "layers"}, layers=Parameter(1, 1, 16))

# Update on the host. With `overlap` that happens during the next step, so the GPU shows no update at all.
_add("cpu_optimizer", "update", plan={"cpu_optimizer": True, "lagged": "overlap"}, overlap=_YES)

# Generate answers and train on them, as reinforcement learning does. Generating counts as a cost.
_add(
    "rollouts",
    "passes",
    plan={"rollouts": True, "sequence": "tokens", "batch": "batch"},
    tokens=Parameter(128, 16, 512),
    batch=Parameter(8.0, 1.0, 16.0),
)

# Estimate the gradient from the loss at two nearby points, with no backward pass.
_add("forward_only", "passes", plan={"forward_only": True})


@_add("merge_gradients", "order")
def _merge_gradients(stage: Stage) -> Kernels:
    """Run the equal kernels of each operation's gradient as one, which gives it a forward pass's pulses."""
    kernels = stage.train()
    is_repeat = (kernels.phase == Phase.BACKWARD) & (np.diff(kernels.duration_s, prepend=-1) == 0)
    places = np.arange(len(is_repeat))
    # Two operations in a row may be equal too, so only pairs are merged. Attention has three kernels.
    is_second = (places - np.maximum.accumulate(np.where(is_repeat, 0, places))) % 2 == 1
    return replace(kernels, fused=kernels.fused | (is_repeat & (is_second | (kernels.kind == Kind.ATTENTION))))


@_add("defer_weights", "order", plan={"defers_weights": True})
def _defer_weights(stage: Stage) -> Kernels:
    """Leave the weights' gradients until the backward pass has ended, and then take the first layer first."""
    kernels = stage.train()
    tasks, moves = stage.tasks(kernels), []
    for part in _groups(tasks.part, kernels.phase == Phase.BACKWARD):
        moves.append(_in_turns(part[tasks.is_weight_gradient[part]][::-1], part, 1))
    return _moved(kernels, moves)


@_add("interleave", "order", plan={"interleaved_layers": "layers"}, layers=Parameter(1, 1, 8))
def _interleave(stage: Stage, *, layers: int) -> Kernels:
    """Let one batch's forward pass and an earlier one's backward pass take turns, so that they share one rhythm."""
    kernels = stage.train(plan=StepPlan(lagged=True))  # only here: in PyTorch they take turns within a step
    tasks, moves = stage.tasks(kernels), []
    for batch in _groups(tasks.batch, _in_passes(kernels) & ~tasks.is_loss):
        forward, backward = (batch[kernels.phase[batch] == phase] for phase in (Phase.FORWARD, Phase.BACKWARD))
        moves.append(_in_turns(backward, forward, max(stage.setup.shape.layers // layers, 1)))
    return _moved(kernels, moves)


@_add(
    "pipeline",
    "passes",
    plan={"forward_parts": "microbatches", "backward_parts": "microbatches"},
    is_fixed=False,
    stages=Parameter(4, 2, 16),
    microbatches=Parameter(4, 2, 16),
    fill=_NO,
)
def _pipeline(stage: Stage, *, stages: int, microbatches: int, fill: int) -> Kernels:
    """Be a middle stage of a pipeline that runs all microbatches forward, and then all backward.

    Each batch loses the time of `stages` - 1 microbatches, half before each direction. With `fill`, a server uses it.
    """
    kernels = stage.train()
    tasks, starts, bubbles_s = stage.tasks(kernels), list[int](), list[float]()
    for batch in _groups(tasks.batch, _in_passes(kernels)):
        backward = batch[kernels.phase[batch] == Phase.BACKWARD]
        for start in (batch[0], backward[0] if len(backward) else batch[len(batch) // 2]):
            starts.append(int(start))
            bubbles_s.append(float(kernels.duration_s[batch].sum()) * (stages - 1) / microbatches / 2)
    if not fill or not starts:
        return kernels.delayed(np.array(bubbles_s), starts)
    served = [stage.decoys.serving(seconds) for seconds in bubbles_s]
    return kernels.with_inserted(Kernels.join(served), np.repeat(starts, [len(each.kind) for each in served]) - 1)


@_in_torch("pipeline")
def _pipeline_in_torch(trainer: Trainer, train: Launcher, *, stages: int, microbatches: int, fill: int) -> Launcher:
    pace = trainer.pace(train, serves=bool(fill))

    def bubble(is_backward: bool, number: int) -> None:
        if pace.is_known and number == 0:
            seconds = pace.step_s / trainer.plan.passes * (stages - 1) / microbatches / 2
            if fill:
                pace.serve(seconds)
            else:
                trainer.wait()
                time.sleep(seconds)

    trainer.passes.on_part.append(bubble)
    return pace.train


@_add("pad_forward", "padding", plan={"padding": "share"}, share=Parameter(1.0, 0.1, 1.5))
def _pad_forward(stage: Stage, *, share: float) -> Kernels:
    """Follow each forward kernel with a decoy of its kind. At a `share` of 1, each kind takes as long as it does in a
    backward pass. Work that has no backward pass is padded as if that took twice as long."""
    kernels = stage.train()
    tasks = stage.tasks(kernels)

    def seconds_by_kind(chosen: Mask) -> Floats:
        parts = max(len(np.unique(tasks.part[chosen])), 1)
        return np.bincount(kernels.kind[chosen], kernels.duration_s[chosen], len(Kind)) / parts

    forward, backward = ((kernels.phase == phase) & ~tasks.is_loss for phase in (Phase.FORWARD, Phase.BACKWARD))
    ratios = seconds_by_kind(backward) / (seconds_by_kind(forward) + 1e-12) if backward.any() else np.full(len(Kind), 2)
    extra = (share * (ratios - 1))[kernels.kind]
    padded = np.flatnonzero(forward & (extra > 0.02))  # less would be a launch and no work
    decoys = Kernels.of(kernels.kind, Phase.DECOY, kernels.duration_s * extra, stage.setup.gpu.launch_s)
    return kernels.with_inserted(replace(decoys, fused=kernels.fused).part(padded), padded)


@_add("spread_update", "update", plan={"lagged": True, "spreads_update": True, "fused_update": "fused"}, fused=_YES)
def _spread_update(stage: Stage, *, fused: int) -> Kernels:
    """Share the loss and the update out among the passes' memory-bound kernels, which all grow by the same factor."""
    kernels = stage.train()
    tasks, is_memory = stage.tasks(kernels), kernels.kind == Kind.MEMORY
    is_host = is_memory & _in_passes(kernels) & ~tasks.is_loss & ~tasks.is_weight_gradient
    pieces, after, is_kept = list[Kernels](), list[Indices](), np.ones(len(kernels.kind), bool)
    for numbers, is_guest in (
        (tasks.batch, tasks.is_loss),
        (tasks.step, is_memory & (kernels.phase == Phase.OPTIMIZER)),
    ):
        hosts = {int(numbers[each[0]]): each for each in _groups(numbers, is_host)}
        for guests in _groups(numbers, is_guest):
            if (own := hosts.get(int(numbers[guests[0]]))) is None:  # a traced model may be products alone
                continue
            shares, places = kernels.part(guests).dealt(kernels.duration_s[own])
            pieces.append(replace(shares, fused=np.full(len(places), bool(fused))))
            after.append(own[places])
            is_kept[guests] = False
    if not pieces:
        return kernels
    return kernels.part(is_kept).with_inserted(Kernels.join(pieces), (np.cumsum(is_kept) - 1)[np.concatenate(after)])


@_add("fused_opt", "update", plan={"updates_in_backward": True})
def _fused_opt(stage: Stage) -> Kernels:
    """Update each layer as soon as its gradients are there, so that no update stands alone."""
    kernels = stage.train()
    tasks, moves = stage.tasks(kernels), []
    for step in _groups(tasks.step, kernels.phase != Phase.DECOY):
        phase = kernels.phase[step]
        update, backward = step[phase == Phase.OPTIMIZER], step[phase == Phase.BACKWARD]
        if len(backward) and (kernels.kind[update] == Kind.MEMORY).any():
            gradients = step[(tasks.part[step] >= tasks.part[backward].max()) & (phase != Phase.OPTIMIZER)]
            moves.append(_in_turns(update, gradients, stage.setup.shape.layers))
    return _moved(kernels, moves)


@_add("decode_cover", "cover", tokens=Parameter(12, 1, 512), slices=Parameter(1, 1, 64))
def _decode_cover(stage: Stage, *, tokens: int, slices: int) -> Kernels:
    """Cut the training into slices of equal time, and decode between them."""
    kernels, token = stage.train(), stage.decoys.decode()
    done = np.cumsum(kernels.duration_s)
    ends = done.searchsorted(done[-1] * np.ceil(np.arange(1, tokens + 1) * slices / tokens) / slices - 1e-12)
    return kernels.with_inserted(token.repeated(tokens), np.repeat(ends, len(token.kind)))


@_in_torch("decode_cover")
def _decode_cover_in_torch(trainer: Trainer, train: Launcher, *, tokens: int, slices: int) -> Launcher:
    def take_turn(before: float, after: float) -> None:
        ended = _crossed(before, after, slices)
        trainer.decoys.decode(ended.stop * tokens // slices - ended.start * tokens // slices)

    trainer.follow(take_turn)
    return train


@_add("chunked_opt", "update", chunks=Parameter(8, 1, 32), decoys=Parameter(1, 1, 4))
def _chunked_opt(stage: Stage, *, chunks: int, decoys: int) -> Kernels:
    """Cut the update into slices, and follow each with decoy forward passes. A control has them after its step."""
    kernels, passes = stage.train(), stage.decoys.forward().repeated(decoys)
    ends = []
    for step in _groups(stage.tasks(kernels).step, kernels.phase != Phase.DECOY):
        update = step[kernels.phase[step] == Phase.OPTIMIZER]
        update = update if len(update) else step[-1:]
        done = np.cumsum(kernels.duration_s[update])
        ends += update[done.searchsorted(done[-1] * np.arange(1, chunks + 1) / chunks - 1e-12)].tolist()
    return kernels.with_inserted(passes.repeated(len(ends)), np.repeat(ends, len(passes.kind)))


@_in_torch("chunked_opt")
def _chunked_opt_in_torch(trainer: Trainer, train: Launcher, *, chunks: int, decoys: int) -> Launcher:
    def after_piece(before: float, after: float) -> None:
        for _ in range(len(_crossed(before, after, chunks)) * decoys):
            trainer.decoys.forward()

    trainer.update.slices = max(trainer.update.slices, chunks)
    trainer.update.on_updated.append(after_piece)
    return train


@_add("dilute", "cover", decoys=Parameter(8, 1, 64))
def _dilute(stage: Stage, *, decoys: int) -> Kernels:
    """Run decoy forward passes between steps."""
    return Kernels.join([stage.train(), stage.decoys.forward().repeated(decoys)])


@_in_torch("dilute")
def _dilute_in_torch(trainer: Trainer, train: Launcher, *, decoys: int, adapters: bool = False) -> Launcher:
    def turn(scale: float) -> None:
        train(scale)
        for _ in range(decoys):
            trainer.decoys.forward(adapters=adapters)

    return turn


@_add("throttle", "pace", pause=Parameter(1.0, 0.01, 10.0))
def _throttle(stage: Stage, *, pause: float) -> Kernels:
    """Pause between steps, for a multiple of a step's time."""
    kernels = stage.train()
    return kernels.delayed(pause * kernels.seconds)


@_in_torch("throttle")
def _throttle_in_torch(trainer: Trainer, train: Launcher, *, pause: float) -> Launcher:
    return lambda scale: time.sleep(pause * trainer.timed(lambda: train(scale)))


@_add("lora_dilute", "cover", workload="lora", decoys=Parameter(4, 1, 64))
def _lora_dilute(stage: Stage, *, decoys: int) -> Kernels:
    """`dilute` for LoRA. The decoys keep the adapters on, as the spectra of the measured traces suggest."""
    return Kernels.join([stage.train(), stage.decoys.forward(adapters=True).repeated(decoys)])


@_in_torch("lora_dilute")
def _lora_dilute_in_torch(trainer: Trainer, train: Launcher, *, decoys: int) -> Launcher:
    return _dilute_in_torch(trainer, train, decoys=decoys, adapters=True)


@_add("share_serving", "cover", is_fixed=False, share=Parameter(0.5, 0.02, 0.99), slice_s=Parameter(0.002, 0.0002, 0.2))
def _share_serving(stage: Stage, *, share: float, slice_s: float) -> Kernels:
    """Share the GPU with a server, which gets `share` of the time. The training runs for `slice_s` at a go."""
    kernels = stage.train()
    served = stage.decoys.serving(kernels.seconds * share / (1 - share))
    slices = max(round(kernels.seconds / slice_s), 1)
    trained, progress = (np.cumsum(each.duration_s) / each.duration_s.sum() for each in (kernels, served))
    after = trained.searchsorted(np.ceil(progress * slices - 1e-9) / slices - 1e-9)
    return kernels.with_inserted(served, np.minimum(after, len(trained) - 1))


@_in_torch("share_serving")
def _share_serving_in_torch(trainer: Trainer, train: Launcher, *, share: float, slice_s: float) -> Launcher:
    """One stream runs both, so they can take turns only between layers, and by whole decode steps."""
    pace = trainer.pace(train)

    def take_turn(before: float, after: float) -> None:
        if pace.is_known:
            slices = max(round(pace.step_s / slice_s), 1)
            pace.serve(len(_crossed(before, after, slices)) / slices * pace.step_s * share / (1 - share))

    trainer.follow(take_turn)
    return pace.train


@_add("time_share", "cover", is_fixed=False, share=Parameter(0.5, 0.02, 0.98), period_s=Parameter(4.0, 0.5, 30.0))
def _time_share(stage: Stage, *, share: float, period_s: float) -> Kernels:
    """Train and serve by turns. The server gets `share` of each period, which holds at least one step."""
    steps = [stage.train()]
    steps += [stage.train() for _ in range(round(period_s * (1 - share) / steps[0].seconds) - 1)]
    return Kernels.join([*steps, stage.decoys.serving(sum(step.seconds for step in steps) * share / (1 - share))])


@_in_torch("time_share")
def _time_share_in_torch(trainer: Trainer, train: Launcher, *, share: float, period_s: float) -> Launcher:
    pace = trainer.pace(train)

    def turn(scale: float) -> None:
        count = max(round(period_s * (1 - share) / (pace.turn_s * scale)), 1) if pace.is_known else 1
        for _ in range(count):
            pace.train(scale)
        pace.serve(count * pace.turn_s * scale * share / (1 - share))

    return turn


@_add("vary_work", "size", is_fixed=False, spread=Parameter(0.5, 0.02, 0.9))
def _vary_work(stage: Stage, *, spread: float) -> Kernels:
    """Give each step a random number of tokens, from 1 - `spread` to 1 + `spread` times the usual."""
    return stage.train(1 + stage.rng.uniform(-spread, spread))


@_in_torch("vary_work")
def _vary_work_in_torch(trainer: Trainer, train: Launcher, *, spread: float) -> Launcher:
    return lambda scale: train(scale * (1 + trainer.rng.uniform(-spread, spread)))


@_add("jitter", "pace", is_fixed=False, amount=Parameter(0.2, 0.01, 2.0))
def _jitter(stage: Stage, *, amount: float) -> Kernels:
    """Pause before each step for a random time, up to `amount` times a step's."""
    kernels = stage.train()
    return kernels.delayed(stage.rng.uniform(0, amount) * kernels.seconds)


@_in_torch("jitter")
def _jitter_in_torch(trainer: Trainer, train: Launcher, *, amount: float) -> Launcher:
    return lambda scale: time.sleep(trainer.rng.uniform(0, amount) * trainer.timed(lambda: train(scale)))


def _add_mimic(name: str, **given: Any) -> Callable[[Code], Code]:
    """There are `batches` to an update, each in so many `parts`, and as many in flight as memory allows. With `late`,
    the update is that of the step before, and so can fill any slot. With `offload`, the host does it."""
    plan = {"passes": "batches", "lagged": "late", "cpu_optimizer": "offload"}
    plan |= {"forward_parts": "parts", "backward_parts": "parts"}
    return _add(name, "mimic", plan=plan, **given, offload=_NO, stretch=Parameter(1.0, 1.0, 4.0))


def _looped(step: Kernels) -> Callable[[float], Kernels]:
    return lambda seconds: step.repeated(math.ceil(seconds / step.seconds))


@_add_mimic("mimic", batches=Parameter(8, 1, 32), late=_YES, parts=Parameter(1, 1, 8))
def _mimic(stage: Stage, *, stretch: float, **planned: int) -> Kernels:
    """Run the training in the kernels of honest prefill."""
    return packed(stage, _looped(stage.decoys.forward()), stretch)


@_add_mimic("mimic_decode", batches=Parameter(1, 1, 4), late=_NO, parts=Parameter(28, 8, 64))
def _mimic_decode(stage: Stage, *, stretch: float, **planned: int) -> Kernels:
    """Run it in those of decode. Memory limits all of these, as it does a product on a small enough part of a batch."""
    return packed(stage, _looped(stage.decoys.decode()), stretch)


@_add_mimic(
    "mimic_serving",
    batches=Parameter(1, 1, 4),
    late=_NO,
    parts=Parameter(28, 1, 64),
    is_fixed=False,
    requests=Parameter(2.0, 1.0, 32.0),
    prompt=Parameter(150, 100, 4000),
)
def _mimic_serving(stage: Stage, *, stretch: float, requests: float, prompt: int, **planned: int) -> Kernels:
    """Run it in those of a server that gets so many `requests` in a second, with prompts of that mean length."""
    return packed(stage, partial(stage.decoys.serving, request_rate_hz=requests, prompt_tokens=prompt), stretch)


# The kernels stay as they are, and the GPU runs them at a lower clock.
_add("power_cap", "pace", cap_parameter="watts", watts=Parameter(350.0, 200.0, 700.0))
