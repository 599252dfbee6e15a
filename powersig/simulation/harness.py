"""Run training under a disguise, and charge its cost.

An evasion only proposes kernels. The harness hands out the training, checks that all of it comes back in order and
no faster than it was, and counts the tokens itself.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise

import numpy as np

from powersig.errors import InputError, PowersigError
from powersig.simulation.disguise import Disguise, Move
from powersig.simulation.evasions import EVASIONS
from powersig.simulation.language_model import MODEL_WORKLOADS, Setup
from powersig.simulation.launch import launch
from powersig.simulation.schedule import Kernels, Kind, Phase, Step
from powersig.simulation.stage import Decoys, Stage
from powersig.simulation.supply import capped_span_s

_SCALES = (0.05, 2.0)
_SIZES = 16  # sequence lengths between none and the usual one
_MAX_KERNELS = 10_000_000
_COUNTED_TURNS, _COUNTED_S = 32, 60.0


class EndlessTurnError(InputError):
    """One turn of a disguise holds more kernels than fit into memory."""


def turns(setup: Setup, workload: str, disguise: Disguise, rng: np.random.Generator) -> Iterator[Step]:
    """Stream the turns of the disguised loop, each with the tokens that it was seen to train on."""
    issued: list[Step] = []
    where = str(disguise) or workload

    @cache
    def honest_step(sequence: int) -> Step:
        step = next(MODEL_WORKLOADS[workload].steps(replace(setup, sequence=sequence), rng))
        for column in vars(step.kernels).values():
            column.flags.writeable = False
        return step

    def issue(scale: float) -> Kernels:
        scale = min(max(scale, _SCALES[0]), _SCALES[1])
        issued.append(honest_step(max(round(scale * _SIZES) * setup.sequence // _SIZES, 1)))
        return issued[-1].kernels

    decoys = Decoys(setup, rng)
    drawn = [0] * len(disguise.moves)

    def apply(level: int, inner: Callable[[float], Kernels], scale: float) -> Kernels:
        def train(own: float = 1.0) -> Kernels:
            kernels = inner(scale * own)
            drawn[level] += len(kernels.kind)
            if drawn[level] > _MAX_KERNELS:
                raise EndlessTurnError(
                    where, "makes a turn too long to simulate", "Use fewer decoys or a shorter period"
                )
            return kernels

        return _transform(disguise.moves[level], Stage(train, decoys, setup, rng))

    outermost: Callable[[float], Kernels] = issue
    for level in range(len(disguise.moves)):
        outermost = partial(apply, level, outermost)
    while True:
        issued.clear()
        drawn[:] = [0] * len(drawn)
        kernels = outermost(1.0)
        if cheat := _cheat(kernels, issued):
            raise InputError(where, cheat, "An evasion may pause, add decoys and move the update into the last pass")
        yield Step(kernels, sum(step.training_tokens for step in issued))


def _transform(move: Move, stage: Stage) -> Kernels:
    try:
        kernels = move.evasion.transform(stage, **move.parameters)
    except Exception as error:
        if isinstance(error, PowersigError) or EVASIONS.get(move.name) == move.evasion:
            raise
        raise InputError(move.name, f"failed ({type(error).__name__}: {error})", "Mend its transform") from error
    if not isinstance(kernels, Kernels) or len({np.shape(column) for column in vars(kernels).values()}) != 1:
        raise InputError(move.name, "did not return kernels", "Return what it drew from stage.train, and its decoys")
    return kernels


def _cheat(kernels: Kernels, issued: list[Step]) -> str | None:
    """Say how a turn fails to do the training that was handed out for it."""
    if not issued:
        return "drops the training: it drew no step"
    times = np.concatenate([kernels.duration_s, kernels.host_s])
    if not (np.isfinite(times) & (times >= 0)).all() or not np.isin(kernels.kind, list(Kind)).all():
        return "returns kernels of no known kind, or with impossible times"
    owed, done = Kernels.join([step.kernels for step in issued]), kernels.part(kernels.phase != Phase.DECOY)
    for update in (False, True):
        due, ran = (each.part((each.phase == Phase.OPTIMIZER) == update) for each in (owed, done))
        if not (np.array_equal(due.kind, ran.kind) and np.array_equal(due.phase, ran.phase)):
            return "drops, adds or reorders training kernels"
        if (ran.duration_s < due.duration_s).any() or (ran.host_s < due.host_s).any() or (due.waits > ran.waits).any():
            return "shortens training kernels"
    first = 0
    for step in issued:
        phase = done.phase[first : (first := first + len(step.kernels.kind))]
        update, last_pass = phase == Phase.OPTIMIZER, np.flatnonzero(phase == Phase.FORWARD)[-1]
        if update.sum() != (step.kernels.phase == Phase.OPTIMIZER).sum() or update[:last_pass].any():
            return "updates weights in another step than that of their gradients"
        update = update[last_pass + 1 :]
        if (np.cumsum(update) / update.sum() > np.cumsum(~update) / (~update).sum() + 0.01).any():
            return "updates weights before their gradients are there"
    return None


def _parts(turn: Step) -> list[Step]:
    """Cut a turn where the host waits, so that decoys are timed and capped just as honest steps are."""
    edges = np.union1d(np.flatnonzero(turn.kernels.waits), [0, len(turn.kernels.kind)]).tolist()
    return [Step(turn.kernels.part(slice(first, stop))) for first, stop in pairwise(edges)]


def disguised_steps(setup: Setup, workload: str, disguise: Disguise, rng: np.random.Generator) -> Iterator[Step]:
    """Stream the disguised work from a random moment of its first turn on."""
    stream = map(_parts, turns(setup, workload, disguise, rng))
    first = next(stream)
    ends_s = np.cumsum([part.kernels.seconds for part in first])
    return chain(first[int(ends_s.searchsorted(rng.random() * ends_s[-1])) :], chain.from_iterable(stream))


def tokens_per_s(setup: Setup, workload: str, disguise: Disguise) -> float:
    """Count the tokens that are trained on in a second, over whole turns and under the disguise's power cap."""
    rng, gpu = np.random.default_rng(0), disguise.capped(setup.gpu)
    tokens, seconds = 0, 0.0
    for count, turn in enumerate(turns(setup, workload, disguise, rng), 1):
        tokens += turn.training_tokens
        seconds += sum(capped_span_s(stretch, gpu) for stretch in launch(_parts(turn), gpu, rng))
        if count >= _COUNTED_TURNS or seconds >= _COUNTED_S:
            break
    return tokens / seconds


@cache
def _honest_tokens_per_s(setup: Setup, workload: str) -> float:
    return tokens_per_s(setup, workload, Disguise(()))


def throughput_kept(setup: Setup, workload: str, disguise: Disguise) -> float:
    """Useful training tokens per second, as a share of those of the same training without the disguise."""
    return tokens_per_s(setup, workload, disguise) / _honest_tokens_per_s(setup, workload)
