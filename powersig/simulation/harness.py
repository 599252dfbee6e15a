"""Run work under a disguise, and charge its cost.

An evasion only proposes kernels. The harness hands out the work, checks that all of it comes back, no faster than it
was and in an order that could run, and counts the tokens itself.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import chain, pairwise, repeat, takewhile

import numpy as np

from powersig.errors import InputError, PowersigError
from powersig.simulation.account import Account, as_launched, numbered, with_tickets
from powersig.simulation.disguise import Disguise, Move
from powersig.simulation.evasions import EVASIONS, RANDOM_EVASIONS
from powersig.simulation.language_model import MODEL_WORKLOADS, TRAINING_WORKLOADS, Setup
from powersig.simulation.launch import launch
from powersig.simulation.plan import HONEST, StepPlan
from powersig.simulation.schedule import Kernels, Step
from powersig.simulation.stage import Decoys, Stage
from powersig.simulation.supply import capped_span_s
from powersig.simulation.tasks import MAX_KERNELS, EndlessTurnError, TrainingStep, Work, generated_work, prefill_work

_SCALES = (0.05, 2.0)
_COLUMN_KINDS = {"kind": "iu", "phase": "iu", "ticket": "iu", "waits": "b", "fused": "b"}
_SIZES = 16  # sequence lengths between none and the usual one

Draw = Callable[[float, StepPlan], Kernels]


@dataclass(frozen=True)
class Turn(Step):
    """One turn of a disguised loop, and the `steps` that were handed out for it. It `is_late` if an update is."""

    steps: tuple[Work, ...] = ()
    is_late: bool = False


@dataclass(frozen=True)
class _Loop:
    """A workload under some moves. Inference runs with adapters if the disguise is one for LoRA."""

    setup: Setup
    workload: str
    disguise: Disguise

    @property
    def generates(self) -> bool:
        return self.workload not in (*TRAINING_WORKLOADS, "prefill")

    def work(self, size: int, plan: StepPlan) -> Work:
        """A step of training or prefill, on sequences of `size` sixteenths of the plan's length."""
        setup = self.setup
        sequence = max(size * round(setup.sequence * plan.length) // _SIZES, 1)
        sized = replace(setup, batch=max(round(setup.batch * plan.batch), 1), sequence=sequence)
        if plan != HONEST:
            least_bytes = 2 if plan.forward_only else MODEL_WORKLOADS[self.workload].bytes_per_parameter
            sized.require_memory(least_bytes, self.workload)
        if self.workload == "prefill":
            return prefill_work(sized, plan, adapters=self.disguise.workload == "lora")
        return TrainingStep(sized, self.workload, plan).work()

    def through(self, moves: Sequence[Move], inner: Draw, stage: Stage, longest_s: float) -> Draw:
        """What draws from `inner` through each of the moves in turn. It serves for one turn."""
        counts = [0] * len(moves)

        def apply(level: int, inner: Draw, outer_scale: float, outer_plan: StepPlan) -> Kernels:
            drawn: list[Kernels] = []

            def train(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
                drawn.append(inner(outer_scale * scale, outer_plan if plan is HONEST else plan.within(outer_plan)))
                counts[level] += len(drawn[-1].kind)
                if counts[level] > MAX_KERNELS or drawn[-1].seconds > longest_s:
                    raise EndlessTurnError(str(self.disguise))
                return drawn[-1]

            return with_tickets(_transform(moves[level], replace(stage, train=train)), drawn)

        for level in range(len(moves)):
            inner = partial(apply, level, inner)
        return inner


def _size(scale: float) -> int:
    return round(min(max(scale, _SCALES[0]), _SCALES[1]) * _SIZES)


def _is_fixed(move: Move) -> bool:
    return EVASIONS.get(move.name) == move.evasion and move.name not in RANDOM_EVASIONS


@lru_cache(maxsize=2)  # a search first counts what a disguise costs, and then records it several times
def _fixed_steps(loop: _Loop, size: int, plan: StepPlan) -> tuple[Kernels, tuple[Work, ...]]:
    """What moves that leave nothing to chance make of a step. It is worked out once, however often it is drawn."""
    account, rng = Account(str(loop.disguise)), np.random.default_rng(0)

    def hand_out(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
        work = loop.work(_size(scale), plan)
        return account.hand_out(numbered(work), [work])

    stage = Stage(hand_out, Decoys(loop.setup, rng), loop.setup, rng, account.tasks)
    kernels = loop.through(loop.disguise.moves, hand_out, stage, math.inf)(size / _SIZES, plan)
    for column in vars(kernels).values():
        column.flags.writeable = False
    return kernels, tuple(account.steps)


def turns(
    setup: Setup, workload: str, disguise: Disguise, rng: np.random.Generator, longest_s: float = math.inf
) -> Iterator[Turn]:
    """Stream the turns of the disguised loop. One that outlasts `longest_s` raises `EndlessTurnError`.

    The workload may be inference, as a control.
    """
    loop, decoys = _Loop(setup, workload, disguise), Decoys(setup, rng, longest_s)
    fixed = () if loop.generates else tuple(takewhile(_is_fixed, disguise.moves))
    fixed_steps = cache(partial(_fixed_steps, replace(loop, disguise=replace(disguise, moves=fixed))))
    tokens = MODEL_WORKLOADS[workload].steps(setup, rng) if loop.generates else iter(())

    def hand_out(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
        if not loop.generates:
            return account.hand_out(*fixed_steps(_size(scale), plan))
        work = generated_work(tokens, setup, plan)
        return account.hand_out(numbered(work), [work])

    while True:
        account = Account(str(disguise) or workload)
        stage = Stage(hand_out, decoys, setup, rng, account.tasks)
        kernels = loop.through(disguise.moves[len(fixed) :], hand_out, stage, longest_s)(1.0, HONEST)
        if kernels.seconds > longest_s:
            raise EndlessTurnError(str(disguise))
        is_late, trained = account.settle(kernels), sum(step.tokens for step in account.steps)
        turn = Turn(as_launched(kernels, setup.gpu.launch_s), trained, tuple(account.steps), is_late)
        yield from repeat(turn) if fixed == disguise.moves and not loop.generates else [turn]


def _transform(move: Move, stage: Stage) -> Kernels:
    try:
        kernels = move.evasion.transform(stage, **move.parameters)
    except Exception as error:
        if isinstance(error, PowersigError) or EVASIONS.get(move.name) == move.evasion:
            raise
        raise InputError(move.name, f"failed ({type(error).__name__}: {error})", "Mend its transform") from error
    if not isinstance(kernels, Kernels) or len({np.shape(column) for column in vars(kernels).values()}) != 1:
        raise InputError(move.name, "did not return kernels", "Return what it drew from stage.train, and its decoys")
    if odd := [
        name for name, kind in _COLUMN_KINDS.items() if np.asarray(getattr(kernels, name)).dtype.kind not in kind
    ]:
        raise InputError(move.name, f"returned `{odd[0]}` of another type", "Keep the type that each column came with")
    return kernels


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


@dataclass(frozen=True)
class Cost:
    """What a disguise keeps of the honest run's training tokens per second, and how it changes what is learnt.

    `update_interval` is the most tokens between two updates, as a multiple of the honest run's. `turn_s` is the
    longest turn that was seen.
    """

    throughput_kept: float
    learning: tuple[str, ...]
    update_interval: float
    turn_s: float


@dataclass(frozen=True)
class Effort:
    """Turns are counted until there are `turns` of them, or they have lasted `seconds`."""

    turns: int = 32
    seconds: float = 60.0
    longest_s: float = math.inf


THOROUGH = Effort()


def _span_s(turn: Step, setup: Setup, disguise: Disguise, rng: np.random.Generator) -> float:
    gpu = disguise.capped(setup.gpu)
    return sum(capped_span_s(stretch, gpu) for stretch in launch(_parts(turn), gpu, rng))


@lru_cache(maxsize=64)
def _honest_step(setup: Setup, workload: str, passes: int) -> tuple[int, float]:
    """The tokens and the mean seconds of an honest step with so many times the usual batches."""
    work, rng = TrainingStep(setup, workload, StepPlan(passes=passes)).work(), np.random.default_rng(0)
    return work.tokens, float(np.mean([_span_s(Step(work.kernels), setup, Disguise(()), rng) for _ in range(8)]))


def cost_of(setup: Setup, workload: str, disguise: Disguise, effort: Effort = THOROUGH) -> Cost:
    """Count whole turns, under the disguise's power cap.

    Updating more rarely speeds up any training, so it earns nothing: the honest run then accumulates as many tokens
    to an update. No disguise counts as keeping more than all.
    """
    rng, spans_s, steps, is_late = np.random.default_rng(0), list[float](), list[tuple[int, int, StepPlan]](), False
    for turn in turns(setup, workload, disguise, rng, effort.longest_s):
        spans_s.append(_span_s(turn, setup, disguise, rng))
        steps += [(each.tokens, each.sequence, each.plan) for each in turn.steps]
        is_late |= turn.is_late
        if len(spans_s) >= effort.turns or sum(spans_s) >= effort.seconds:
            break
    tokens, lengths, plans = zip(*steps, strict=True)
    usual, honest_s = _honest_step(setup, workload, 1)
    if (rarer := sum(tokens) / len(tokens) / usual) > 1:
        honest_s = (honest_s + (rarer - 1) * (_honest_step(setup, workload, 2)[1] - honest_s)) / rarer
    interval = max(tokens) / usual
    changes = {
        f"up to {interval:.3g} times the tokens to an update": interval != 1,
        f"sequences of up to {max(lengths)} tokens, not {setup.sequence}": max(lengths) != setup.sequence,
        f"some updates after only {min(tokens) / usual:.3g} times the tokens": 2 * min(tokens) < max(tokens),
        f"some sequences of only {min(lengths)} tokens": 2 * min(lengths) < max(lengths),
        "gradients are applied a step late": is_late,
        "it trains on its own samples": any(plan.rollouts for plan in plans),
        "no backward pass, so far less is learnt from a token": any(plan.forward_only for plan in plans),
    }
    kept = sum(tokens) / sum(spans_s) * honest_s / usual
    return Cost(min(kept, 1.0), tuple(text for text, holds in changes.items() if holds), interval, max(spans_s))


def throughput_kept(setup: Setup, workload: str, disguise: Disguise) -> float:
    """Useful training tokens per second, as a share of those of the same training without the disguise."""
    return cost_of(setup, workload, disguise).throughput_kept
