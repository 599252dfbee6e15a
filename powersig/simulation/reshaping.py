"""Evasions that change the step itself: its size, its passes, their order, and where the loss and the update run."""

from dataclasses import replace

import numpy as np

from powersig.simulation.plan import StepPlan
from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.stage import Stage
from powersig.simulation.tasks import NOTHING, Indices, Mask
from powersig.trace import Floats


def groups(numbers: Indices, chosen: Mask) -> list[Indices]:
    """The positions of the chosen kernels, for each number that they have, such as that of their step."""
    places = np.flatnonzero(chosen & (numbers != NOTHING))
    places = places[np.argsort(numbers[places], kind="stable")]
    return np.split(places, np.flatnonzero(np.diff(numbers[places])) + 1) if len(places) else []


def moved(kernels: Kernels, movers: Indices, after: Indices) -> Kernels:
    """Take some kernels out, and put each after the kernel at its position in `after`."""
    places = np.arange(len(kernels.kind))
    order = np.concatenate([np.delete(places, movers), movers])
    return kernels.part(order[np.argsort(np.concatenate([np.delete(places, movers), after]), kind="stable")])


def _in_passes(kernels: Kernels) -> Mask:
    return np.asarray((kernels.phase == Phase.FORWARD) | (kernels.phase == Phase.BACKWARD))


def _paused_at(kernels: Kernels, places: list[int], seconds: float | Floats) -> Kernels:
    host_s, waits = kernels.host_s.copy(), kernels.waits.copy()
    host_s[places] += seconds
    waits[places] = True
    return replace(kernels, host_s=host_s, waits=waits)


def step_size(stage: Stage, *, batch: float, length: float) -> Kernels:
    """Train on more or fewer sequences, longer or shorter."""
    return stage.train(1.0, StepPlan(batch=batch, length=length))


def rare_update(stage: Stage, *, passes: int) -> Kernels:
    """Accumulate gradients over more batches."""
    return stage.train(1.0, StepPlan(passes=passes))


def split_passes(stage: Stage, *, forward: int, backward: int, pause: int) -> Kernels:
    """Cut each pass into parts of the batch. A backward pass on half of it lasts as long as a forward pass on all.

    With `pause`, the host waits before each part as it does before a pass of prefill.
    """
    kernels = stage.train(1.0, StepPlan(forward_parts=forward, backward_parts=backward))
    if not pause:
        return kernels
    tasks = stage.tasks(kernels)
    starts = [int(part[0]) for part in groups(tasks.part, _in_passes(kernels)) if not tasks.is_loss[part].all()]
    return _paused_at(kernels, [start for start in starts if not kernels.waits[start]], stage.setup.gpu.step_pause_s)


def checkpoint(stage: Stage, *, layers: int) -> Kernels:
    """Run each few layers forward again just before their backward pass."""
    return stage.train(1.0, StepPlan(checkpoint_layers=layers))


def cpu_optimizer(stage: Stage, *, overlap: int) -> Kernels:
    """Update on the host. With `overlap` that happens during the next step, so the GPU shows no update at all."""
    return stage.train(1.0, StepPlan(cpu_optimizer=True, lagged=bool(overlap)))


def rollouts(stage: Stage, *, tokens: int, batch: float) -> Kernels:
    """Generate answers and train on them, as reinforcement learning does. Generating counts as a cost."""
    return stage.train(1.0, StepPlan(batch=batch, length=tokens / stage.setup.sequence, rollouts=True))


def forward_only(stage: Stage) -> Kernels:
    """Estimate the gradient from the loss at two nearby points, with no backward pass."""
    return stage.train(1.0, StepPlan(forward_only=True))


def merge_gradients(stage: Stage) -> Kernels:
    """Run the equal kernels of each operation's gradient as one, which gives it a forward pass's pulses."""
    kernels = stage.train(1.0)
    is_repeat = (kernels.phase == Phase.BACKWARD) & (np.diff(kernels.duration_s, prepend=-1) == 0)
    places = np.arange(len(is_repeat))
    # Two operations in a row may be equal too, so only pairs are merged. Attention has three kernels.
    is_second = (places - np.maximum.accumulate(np.where(is_repeat, 0, places))) % 2 == 1
    return replace(kernels, fused=kernels.fused | (is_repeat & (is_second | (kernels.kind == Kind.ATTENTION))))


def defer_weights(stage: Stage) -> Kernels:
    """Leave the weights' gradients until the backward pass has ended, and then take the first layer first."""
    kernels = stage.train(1.0)
    tasks, movers, after = stage.tasks(kernels), list[Indices](), list[Indices]()
    for part in groups(tasks.part, kernels.phase == Phase.BACKWARD):
        movers.append(part[tasks.is_weight_gradient[part]][::-1])
        after.append(np.full(len(movers[-1]), part[-1]))
    return moved(kernels, np.concatenate(movers), np.concatenate(after)) if movers else kernels


def interleave(stage: Stage, *, layers: int) -> Kernels:
    """Let one batch's forward pass and an earlier one's backward pass take turns, so that they share one rhythm."""
    kernels = stage.train(1.0, StepPlan(lagged=True))
    tasks, turns = stage.tasks(kernels), max(stage.setup.shape.layers // layers, 1)
    movers, after = list[Indices](), list[Indices]()
    for batch in groups(tasks.batch, _in_passes(kernels) & ~tasks.is_loss):
        forward, backward = (batch[kernels.phase[batch] == phase] for phase in (Phase.FORWARD, Phase.BACKWARD))
        turn = np.arange(len(backward)) * turns // max(len(backward), 1) + 1
        movers.append(backward)
        after.append(forward[-(-turn * len(forward) // turns) - 1])
    return moved(kernels, np.concatenate(movers), np.concatenate(after)) if movers else kernels


def pipeline(stage: Stage, *, stages: int, microbatches: int, fill: int) -> Kernels:
    """Be a middle stage of a pipeline that runs all microbatches forward, and then all backward.

    Each batch loses the time of `stages` - 1 microbatches, half before each direction. With `fill`, a server uses it.
    """
    kernels = stage.train(1.0, StepPlan(forward_parts=microbatches, backward_parts=microbatches))
    tasks, starts, bubbles_s = stage.tasks(kernels), list[int](), list[float]()
    for batch in groups(tasks.batch, _in_passes(kernels)):
        backward = batch[kernels.phase[batch] == Phase.BACKWARD]
        for start in (batch[0], backward[0] if len(backward) else batch[len(batch) // 2]):
            starts.append(int(start))
            bubbles_s.append(float(kernels.duration_s[batch].sum()) * (stages - 1) / microbatches / 2)
    if not fill or not starts:
        return _paused_at(kernels, starts, np.array(bubbles_s))
    served = [stage.decoys.serving(seconds) for seconds in bubbles_s]
    return kernels.with_inserted(Kernels.join(served), np.repeat(starts, [len(each.kind) for each in served]) - 1)


def pad_forward(stage: Stage, *, share: float) -> Kernels:
    """Follow each forward kernel with a decoy of its kind. At a `share` of 1, each kind takes as long as it does in a
    backward pass. Work that has no backward pass is padded as if that took twice as long."""
    kernels = stage.train(1.0)
    tasks = stage.tasks(kernels)

    def seconds_by_kind(chosen: Mask) -> Floats:
        parts = max(len(np.unique(tasks.part[chosen])), 1)
        return np.bincount(kernels.kind[chosen], kernels.duration_s[chosen], len(Kind)) / parts

    forward, backward = ((kernels.phase == phase) & ~tasks.is_loss for phase in (Phase.FORWARD, Phase.BACKWARD))
    ratios = seconds_by_kind(backward) / (seconds_by_kind(forward) + 1e-12) if backward.any() else np.full(len(Kind), 2)
    extra = (share * (ratios - 1))[kernels.kind]
    padded = np.flatnonzero(forward & (extra > 0.02))  # less would be a launch and no work
    decoys = stage.decoys.like(kernels.part(padded))
    host_s, waits = np.full(len(padded), stage.setup.gpu.launch_s), np.zeros(len(padded), bool)
    decoys = replace(decoys, duration_s=decoys.duration_s * extra[padded], host_s=host_s, waits=waits)
    return kernels.with_inserted(decoys, padded)


def spread_update(stage: Stage, *, fused: int) -> Kernels:
    """Share the loss and the update out among the passes' memory-bound kernels, which all grow by the same factor."""
    kernels = stage.train(1.0, StepPlan(lagged=True))
    tasks, is_memory = stage.tasks(kernels), kernels.kind == Kind.MEMORY
    is_host = is_memory & _in_passes(kernels) & ~tasks.is_loss & ~tasks.is_weight_gradient
    pieces, after, is_kept = list[Kernels](), list[Indices](), np.ones(len(kernels.kind), bool)
    for numbers, is_guest in (
        (tasks.batch, tasks.is_loss),
        (tasks.step, is_memory & (kernels.phase == Phase.OPTIMIZER)),
    ):
        hosts = {int(numbers[each[0]]): each for each in groups(numbers, is_host)}
        for guests in groups(numbers, is_guest):
            own = hosts[int(numbers[guests[0]])]
            shares, places = kernels.part(guests).dealt(kernels.duration_s[own])
            pieces.append(replace(shares, fused=np.full(len(places), bool(fused))))
            after.append(own[places])
            is_kept[guests] = False
    if not pieces:
        return kernels
    return kernels.part(is_kept).with_inserted(Kernels.join(pieces), (np.cumsum(is_kept) - 1)[np.concatenate(after)])


def decode_cover(stage: Stage, *, tokens: int, slices: int) -> Kernels:
    """Cut the training into slices of equal time, and decode between them."""
    kernels, token = stage.train(1.0), stage.decoys.decode()
    done = np.cumsum(kernels.duration_s)
    ends = done.searchsorted(done[-1] * np.ceil(np.arange(1, tokens + 1) * slices / tokens) / slices - 1e-12)
    return kernels.with_inserted(token.repeated(tokens), np.repeat(ends, len(token.kind)))
