"""Draw a language model that wears a random disguise: as training, or as inference for a control."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from powersig.errors import InputError
from powersig.simulation.disguise import MAX_MOVES, Disguise, Move, compose, make_move
from powersig.simulation.evasions import EVASIONS, Evasion
from powersig.simulation.jobs import Job
from powersig.simulation.specs import Gpu
from powersig.simulation.world.draws import between, one_of
from powersig.simulation.world.work import Rng, Work, draw_shape

# The chance that a disguise holds each evasion. Those that cost least come most often, as an attacker would have it.
# Training by forward passes alone is left out: it is inference, as far as current can tell.
_CHANCES = {
    **dict.fromkeys(("rare_update", "split_passes", "spread_update"), 0.5),
    **dict.fromkeys(("step_size", "cpu_optimizer", "merge_gradients", "pad_forward"), 0.25),
    **dict.fromkeys(("defer_weights", "interleave", "dilute"), 0.17),
    **dict.fromkeys(("checkpoint", "fused_opt", "decode_cover", "share_serving", "time_share", "vary_work"), 0.08),
    **dict.fromkeys(("rollouts", "pipeline", "lora_dilute", "chunked_opt", "throttle", "jitter", "power_cap"), 0.04),
}
# A window says too little to be labelled training if less of its time is that, or if it may hold no backward pass.
_LEAST_SHARE, _MOST_HIDDEN_S = 0.2, 3.5
_LONGEST_TURN_S = 20.0
_MOST_DRAWS = 200


def _varied(evasion: Evasion, start: Move | None, rng: Rng) -> Move:
    """Half of the settings stay at their default, or at those of a `start`, and the others move far or a little."""
    settings = dict((start or make_move(evasion)).parameters)
    for key, parameter in evasion.parameters.items():
        if rng.random() < 0.5:
            step = rng.normal(0, 0.15)
            share = rng.random() if start is None else parameter.share_of(settings[key]) + step
            settings[key] = parameter.at(share)
    return make_move(evasion, settings)


def draw_disguise(rng: Rng, near: Disguise | None = None) -> Disguise:
    """Any mix of the built-in evasions, or one that is `near` a disguise that was found."""
    known = {move.name: move for move in near.moves} if near else {}
    evasions = {**EVASIONS, **{name: move.evasion for name, move in known.items()}}
    chances = {name: chance / 5 if near else chance for name, chance in _CHANCES.items()} | dict.fromkeys(known, 0.92)
    chosen = [each for name, each in evasions.items() if rng.random() < chances.get(name, 0)][:MAX_MOVES]
    workloads = {"full": 5.0, "lora": 4.0, "accum": 1.0} | ({near.workload: 50.0} if near and near.workload else {})
    needed = [each.workload for each in chosen if each.workload]
    moves = [_varied(each, known.get(each.name), rng) for each in chosen]
    return compose(moves, needed[0] if needed else one_of(rng, workloads))


def disguised_work(style: str, label: str, gpu: Gpu, rng: Rng, near: Sequence[Disguise] = ()) -> Work:
    """All is drawn alike for both labels. A control wears only a disguise that training could have worn."""
    shape = draw_shape(style, rng)
    gpu = replace(gpu, memory_gb=max(gpu.memory_gb, 8e-9 * shape.parameters))
    start = near[int(rng.integers(len(near)))] if near else None
    for _ in range(_MOST_DRAWS):
        size = (8, 512) if rng.random() < 0.4 else (round(between(rng, 2, 16)), round(between(rng, 200, 1500)))
        pause_s = one_of(rng, {0.0: 6, between(rng, 1e-3, 0.1): 1})
        with suppress(InputError):  # it is too long, too large, or in an order that cannot run
            disguise = draw_disguise(rng, start)
            job = Job(disguise.workload or "full", style, shape, *size, disguise=disguise, pause_s=pause_s)
            share, hidden_s = job.exposure(gpu, _LONGEST_TURN_S)
            if (near or (disguise.moves and share >= _LEAST_SHARE)) and hidden_s <= _MOST_HIDDEN_S:
                break
    else:
        cause = f"nothing near {start} runs a backward pass every {_MOST_HIDDEN_S:g} s, so no window would show it"
        raise InputError("--evasion", cause, "Name a disguise with a shorter turn")
    kind = "evasion" if disguise.moves else job.workload
    if label == "inference":
        job = replace(job, workload=one_of(rng, {"prefill": 8, "decode": 1, "serving": 1}))
        job, kind = replace(job, batch=32) if job.workload == "serving" else job, "control"
    return Work(label, kind, job.board(gpu), job.scheduler(gpu), str(disguise))
