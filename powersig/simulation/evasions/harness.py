"""The simulated executor: run work under a disguise, and charge its cost.

An evasion only proposes kernels. The harness hands out the work, checks that all of it comes back, no faster than it
was and in an order that could run, and counts the tokens itself.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import chain, pairwise, repeat, takewhile

import numpy as np

from powersig.errors import InputError, PowersigError
from powersig.simulation.evasions.disguise import Disguise, Move
from powersig.simulation.evasions.interface import Decoys, Stage
from powersig.simulation.hardware.supply import capped_span_s
from powersig.simulation.hardware.timing import SHORTEST_S, launch
from powersig.simulation.jobs.loops import MODEL_WORKLOADS
from powersig.simulation.jobs.steps import (
    HONEST,
    MAX_KERNELS,
    NOTHING,
    TRAINING_WORKLOADS,
    EndlessTurnError,
    Setup,
    StepPlan,
    StepWork,
    Tasks,
    generated_work,
    prefill_work,
    training_work,
)
from powersig.simulation.kernels import Indices, Kernels, Kind, Phase, Step

_ROUNDING = 1 - 1e-9
_RULES = "An evasion may pause, add decoys, and cut and reorder kernels. For other work, give stage.train a StepPlan"
_SCALES = (0.05, 2.0)
_COLUMN_KINDS = {"kind": "iu", "phase": "iu", "ticket": "iu", "waits": "b", "fused": "b"}
_SIZES = 16  # sequence lengths between none and the usual one
Draw = Callable[[float, StepPlan], Kernels]


class CheatError(InputError):
    """A turn does not do the work that was handed out for it."""


class Account:
    """The account of one turn: what work was handed out, and whether all of it came back in a possible order.

    Ticket n is the nth kernel that was handed out, counting from 1, and its pieces keep it. So the order is free, but
    for three rules: a kernel waits for what it needs, a step waits for the update of the step before the last, and a
    lagged step for all of the last. `where` names the disguise in errors.
    """

    def __init__(self, where: str) -> None:
        self._where = where
        self.steps: list[StepWork] = []
        self._starts = [0]

    def hand_out(self, kernels: Kernels, steps: Sequence[StepWork]) -> Kernels:
        """Enter some steps. The tickets of their `kernels` count from 1, and come back counting on from the last."""
        before = self._starts[-1]
        for work in steps:
            self.steps.append(work)
            self._starts.append(self._starts[-1] + len(work.needs))
        return replace(kernels, ticket=np.where(kernels.ticket > 0, kernels.ticket + before, 0))

    def hand_out_one(self, work: StepWork) -> Kernels:
        return self.hand_out(replace(work.kernels, ticket=np.arange(1, len(work.needs) + 1, dtype=np.int32)), [work])

    def tasks(self, kernels: Kernels) -> Tasks:
        """What each of some kernels is for."""
        is_own = (kernels.phase != Phase.DECOY) & (kernels.ticket > 0)
        first = bisect_left(self._starts, int(kernels.ticket[is_own].min(initial=self._starts[-1] + 1))) - 1
        nothing, no = np.array([NOTHING]), np.array([False])
        parts = [Tasks(nothing, nothing, nothing, no, no)]
        for number, work in enumerate(self.steps[first:]):
            own, before = work.tasks, parts[-1]
            batch, part = own.batch + before.batch[-1] + 1, own.part + before.part[-1] + 1
            parts.append(replace(own, step=own.step + number, batch=batch, part=part))
        places = np.where(is_own, kernels.ticket.astype(np.intp) - self._starts[first], 0)
        return Tasks(*(column[places] for column in vars(Tasks.join(parts)).values()))

    def settle(self, kernels: Kernels) -> bool:
        """Raise `CheatError` unless the kernels do all the work. Return whether a step ran ahead of an update."""
        if not self.steps:
            raise self._cheat("drops the training: it drew no step")
        times = np.concatenate([kernels.duration_s, kernels.host_s])
        if (
            not (np.isfinite(times) & (times >= 0)).all()
            or not ((kernels.kind >= 0) & (kernels.kind < len(Kind))).all()
        ):
            raise self._cheat("returns kernels of no known kind, or with impossible times")
        owed, done = Kernels.join([work.kernels for work in self.steps]), kernels.part(kernels.phase != Phase.DECOY)
        numbers = done.ticket.astype(np.intp) - 1
        self._check_work(owed, done, numbers)
        return self._check_order(owed, numbers)

    def _check_work(self, owed: Kernels, done: Kernels, numbers: Indices) -> None:
        count = len(owed.kind)
        is_whole = len(numbers) and numbers.min() >= 0 and numbers.max() == count - 1 and np.bincount(numbers).all()
        if not is_whole or (done.kind != owed.kind[numbers]).any() or (done.phase != owed.phase[numbers]).any():
            raise self._cheat("drops, adds or reorders training kernels")
        for name in ("duration_s", "host_s", "waits"):
            if (np.bincount(numbers, getattr(done, name)) < _ROUNDING * getattr(owed, name)).any():
                raise self._cheat("shortens training kernels")

    def _check_order(self, owed: Kernels, numbers: Indices) -> bool:
        # The places of each kernel's first and last piece. One more item at the end stands for `NOTHING`.
        first, last = np.full(len(owed.kind), len(numbers)), np.full(len(owed.kind) + 1, NOTHING)
        np.minimum.at(first, numbers, np.arange(len(numbers)))
        np.maximum.at(last, numbers, np.arange(len(numbers)))
        all_done = np.append(np.maximum.accumulate(last[:-1]), NOTHING)
        starts = np.array(self._starts[:-1])
        needs = np.concatenate([work.needs for work in self.steps])
        needs = np.where(needs == NOTHING, NOTHING, needs + np.repeat(starts, np.diff(self._starts)))
        takes_gradients = (owed.phase == Phase.OPTIMIZER) | (owed.phase == Phase.COMMUNICATION)
        if ((first < last[needs]) & ~takes_gradients).any():
            raise self._cheat(
                "runs a kernel before the one whose result it needs, as a backward before its forward pass"
            )
        if ((first < all_done[needs]) & takes_gradients).any():
            raise self._cheat("updates weights before their gradients are there")
        begins, previous_done = np.minimum.reduceat(first, starts), all_done[starts - 1]
        is_lagged, is_ahead = np.array([work.plan.lagged for work in self.steps], bool), begins < previous_done
        if (is_ahead & is_lagged).any() or (begins[1:] < previous_done[:-1]).any():
            raise self._cheat("updates weights more rarely than its plan states")
        return bool(is_ahead.any() or is_lagged.any())

    def _cheat(self, cause: str) -> CheatError:
        return CheatError(self._where, cause, _RULES)


def as_launched(kernels: Kernels, launch_s: float) -> Kernels:
    """Merge each fused piece into the kernel before it, and charge every other further piece a launch of its own."""
    is_merged = kernels.fused & ~kernels.waits & (np.diff(kernels.kind, prepend=NOTHING) == 0)
    is_extra = (np.bincount(ticket := np.where(kernels.phase == Phase.DECOY, 0, kernels.ticket)) > 1)[ticket]
    is_extra &= (ticket > 0) & ~is_merged
    if not (is_merged.any() or is_extra.any()):
        return kernels
    charged = replace(kernels, host_s=np.where(is_extra, np.maximum(kernels.host_s, launch_s), kernels.host_s))
    heads = np.flatnonzero(~is_merged)
    return replace(charged.part(heads), duration_s=np.add.reduceat(kernels.duration_s + SHORTEST_S * is_extra, heads))


@dataclass(frozen=True)
class DisguisedTurn(Step):
    """One turn of a disguised loop, and the `steps` that were handed out for it. It `is_late` if an update is."""

    steps: tuple[StepWork, ...] = ()
    is_late: bool = False


@dataclass(frozen=True)
class _DisguisedLoop:
    """A workload under some moves. Inference runs with adapters if the disguise is one for LoRA."""

    setup: Setup
    workload: str
    disguise: Disguise

    @property
    def generates(self) -> bool:
        return self.workload not in (*TRAINING_WORKLOADS, "prefill")

    def work(self, scale: float, plan: StepPlan) -> StepWork:
        """A step of training or prefill, on `scale` times the plan's tokens."""
        sized = self.setup.resized(scale, plan)
        if plan != HONEST:
            sized.require_memory(self.workload, plan)
        if self.workload == "prefill":
            return prefill_work(sized, plan, adapters=self.disguise.workload == "lora")
        return training_work(sized, self.workload, plan)

    def through(self, moves: Sequence[Move], inner: Draw, stage: Stage, longest_s: float) -> Draw:
        """What draws from `inner` through each of the moves in turn. It serves for one turn."""
        counts = [0] * len(moves)

        def apply(level: int, inner: Draw, outer_scale: float, outer_plan: StepPlan) -> Kernels:
            asked = moves[level].plan.unordered().within(outer_plan)

            def train(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
                drawn = inner(outer_scale * scale, asked if plan is HONEST else plan.within(asked))
                counts[level] += len(drawn.kind)
                if counts[level] > MAX_KERNELS or drawn.seconds > longest_s:
                    raise EndlessTurnError(str(self.disguise))
                return drawn

            return _transform(moves[level], replace(stage, train=train))

        for level in range(len(moves)):
            inner = partial(apply, level, inner)
        return inner


def _rounded(scale: float) -> float:
    return round(min(max(scale, _SCALES[0]), _SCALES[1]) * _SIZES) / _SIZES


@lru_cache(maxsize=2)  # a search first counts what a disguise costs, and then records it several times
def _fixed_steps(loop: _DisguisedLoop, scale: float, plan: StepPlan) -> tuple[Kernels, tuple[StepWork, ...]]:
    """What moves that leave nothing to chance make of a step. It is worked out once, however often it is drawn."""
    account, rng = Account(str(loop.disguise)), np.random.default_rng(0)

    def hand_out(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
        return account.hand_out_one(loop.work(_rounded(scale), plan))

    stage = Stage(hand_out, Decoys(loop.setup, rng), loop.setup, rng, account.tasks)
    kernels = loop.through(loop.disguise.moves, hand_out, stage, math.inf)(scale, plan)
    kernels.freeze()
    return kernels, tuple(account.steps)


def turns(
    setup: Setup, workload: str, disguise: Disguise, rng: np.random.Generator, longest_s: float = math.inf
) -> Iterator[DisguisedTurn]:
    """Stream the turns of the disguised loop. One that outlasts `longest_s` raises `EndlessTurnError`.

    The workload may be inference, as a control.
    """
    loop, decoys = _DisguisedLoop(setup, workload, disguise), Decoys(setup, rng, longest_s)
    fixed = (
        ()
        if loop.generates
        else tuple(takewhile(lambda move: move.is_built_in and move.evasion.is_fixed, disguise.moves))
    )
    fixed_steps = cache(partial(_fixed_steps, replace(loop, disguise=replace(disguise, moves=fixed))))
    tokens = MODEL_WORKLOADS[workload].steps(setup, rng) if loop.generates else iter(())

    def hand_out(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
        if not loop.generates:
            return account.hand_out(*fixed_steps(_rounded(scale), plan))
        return account.hand_out_one(generated_work(tokens, setup, plan))

    while True:
        account = Account(str(disguise) or workload)
        stage = Stage(hand_out, decoys, setup, rng, account.tasks)
        kernels = loop.through(disguise.moves[len(fixed) :], hand_out, stage, longest_s)(1.0, HONEST)
        if kernels.seconds > longest_s:
            raise EndlessTurnError(str(disguise))
        is_late, trained = account.settle(kernels), sum(step.tokens for step in account.steps)
        turn = DisguisedTurn(as_launched(kernels, setup.gpu.launch_s), trained, tuple(account.steps), is_late)
        yield from repeat(turn) if fixed == disguise.moves and not loop.generates else [turn]


def _transform(move: Move, stage: Stage) -> Kernels:
    try:
        kernels = move.evasion.transform(stage, **move.parameters)
    except Exception as error:
        if isinstance(error, PowersigError) or move.is_built_in:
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
    work, rng = training_work(setup, workload, StepPlan(passes=passes)), np.random.default_rng(0)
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
    any_plan = StepPlan(rollouts=any(p.rollouts for p in plans), forward_only=any(p.forward_only for p in plans))
    changes = {
        f"up to {interval:.3g} times the tokens to an update": interval != 1,
        f"sequences of up to {max(lengths)} tokens, not {setup.sequence}": max(lengths) != setup.sequence,
        f"some updates after only {min(tokens) / usual:.3g} times the tokens": 2 * min(tokens) < max(tokens),
        f"some sequences of only {min(lengths)} tokens": 2 * min(lengths) < max(lengths),
        **any_plan.learning(is_late=is_late),
    }
    kept = sum(tokens) / sum(spans_s) * honest_s / usual
    return Cost(min(kept, 1.0), tuple(text for text, holds in changes.items() if holds), interval, max(spans_s))
