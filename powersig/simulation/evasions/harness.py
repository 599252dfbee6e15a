"""The simulated executor: run work under a disguise, and charge its cost.

An evasion only proposes kernels. The harness hands out the work, checks that all of it comes back, no faster than it
was and in an order that could run, and counts the tokens itself.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, lru_cache, partial
from itertools import chain, islice, pairwise, repeat, takewhile

import numpy as np

from powersig.errors import InputError, PowersigError
from powersig.simulation.catalog import Gpu
from powersig.simulation.evasions.charges import are_merged, as_launched, surcharge_s
from powersig.simulation.evasions.disguise import Disguise, Move
from powersig.simulation.evasions.interface import Decoys, Stage, Tasks
from powersig.simulation.hardware.supply import capped_span_s
from powersig.simulation.hardware.timing import launch
from powersig.simulation.jobs.loops import model_steps
from powersig.simulation.jobs.steps import HONEST, TRAINING_WORKLOADS, Setup, StepPlan, StepWork, lasting, step_work
from powersig.simulation.kernels import MAX_KERNELS, NOTHING, EndlessTurnError, Indices, Kernels, Kind, Mask, Phase
from powersig.trace import Floats

_ROUNDING = 1 - 1e-9
_RULES = "An evasion may pause, add decoys, and cut and reorder kernels. For other work, give stage.train a StepPlan"
_SCALES = (0.05, 2.0)
_EMPTY = Kernels.of(Kind.MATRIX, Phase.DECOY, [], 0.0)  # it has the type of each column
_SIZES = 16  # sequence lengths between none and the usual one
_GENERATING_S = 0.5  # about as long as a training step
Steps = Callable[[np.random.Generator], Iterator[Kernels]]
Offer = tuple[StepWork, Kernels]
"""A step, and its kernels as they are handed out: with tickets from 1, and as the fixed moves left them."""


class CheatError(InputError):
    """A turn does not do the work that was handed out for it."""


class DisguisedTurn:
    """One turn of a disguised loop: the `steps` that were handed out, and whether they came back in a possible order.

    Ticket n is the nth kernel that was handed out, counting from 1, and its pieces keep it. So the order is free, but
    for four rules: a kernel waits for what it needs, a step waits for the update of the step before the last, a lagged
    step for all of the last, and the activations fit the GPU. `where` names the disguise in errors.
    """

    kernels: Kernels  # as they are launched, once the turn is settled
    is_late: bool  # whether a step ran ahead of an update
    surcharge_s: float  # for cutting and fusing

    def __init__(self, where: str, setup: Setup, source: Callable[[float, StepPlan], Offer], decoys: Decoys) -> None:
        self._where, self._setup, self._source, self._decoys = where, setup, source, decoys
        self.steps: list[StepWork] = []
        self._starts, self._batch_starts, self._part_starts = [0], list[int](), list[int]()
        self._drawn = Counter[int]()  # the kernels that have come through so many moves

    def draw(self, moves: Sequence[Move], outer_scale: float = 1.0, outer_plan: StepPlan = HONEST) -> Kernels:
        """What the last of the moves makes of the work, which it draws through those before it."""
        decoys = self._decoys

        def train(scale: float = 1.0, plan: StepPlan = HONEST) -> Kernels:
            drawn = self.draw(moves[:-1], outer_scale * float(scale), asked if plan is HONEST else asked.within(plan))
            return drawn if moves[-1].is_built_in else _copied(drawn, moves[-1])

        if moves:
            asked = moves[-1].plan.unordered().within(outer_plan)
            kernels = _transform(moves[-1], Stage(train, decoys, self._setup, decoys.rng, self._tasks))
        else:
            kernels = self._hand_out(outer_scale, outer_plan)
        self._drawn[len(moves)] += len(kernels.kind)
        if self._drawn[len(moves)] > MAX_KERNELS or kernels.seconds > decoys.longest_s:
            raise EndlessTurnError(self._where)
        return kernels

    def _hand_out(self, scale: float, plan: StepPlan) -> Kernels:
        work, kernels = self._source(round(min(max(scale, _SCALES[0]), _SCALES[1]) * _SIZES) / _SIZES, plan)
        before = self._starts[-1]
        self.steps.append(work)
        self._starts.append(before + work.count)
        self._batch_starts += [before + start for start in sorted(work.batch_starts)]
        self._part_starts += [before + start for start in work.part_starts]
        return replace(kernels, ticket=np.where(kernels.ticket > 0, kernels.ticket + before, 0))

    def _tasks(self, kernels: Kernels) -> Tasks:
        """Numbers count from the first step that the kernels have a piece of."""
        is_own = (kernels.phase != Phase.DECOY) & (kernels.ticket > 0)
        first = self._starts[bisect_left(self._starts, kernels.ticket[is_own].min(initial=self._starts[-1] + 1)) - 1]
        step, batch, part = (
            np.searchsorted(starts[bisect_left(starts, first) :], kernels.ticket * is_own) - 1
            for starts in (self._starts, self._batch_starts, self._part_starts)
        )
        numbers, (needs, stash_hz) = np.where(is_own, kernels.ticket - 1, NOTHING), self._demands()
        is_loss, is_weight_gradient = kernels.is_loss & is_own, kernels.is_weight_gradient & is_own
        stash = stash_hz[numbers] * kernels.duration_s
        return Tasks(
            step, batch, part, is_loss, is_weight_gradient, needs[numbers] + 1, _take_gradients(kernels), stash
        )

    def _demands(self) -> tuple[Indices, Floats]:
        """For each kernel, the one that it needs and the memory that it fills in a second. Decoys get the last item."""
        needs = np.concatenate([each for work in self.steps for each in work.needs])
        needs = np.where(needs == NOTHING, NOTHING, needs + np.repeat(self._starts[:-1], np.diff(self._starts)))
        stash_hz = [work.stash / np.maximum(work.kernels.duration_s, 1e-12) for work in self.steps]
        return np.append(needs, NOTHING), np.concatenate([*stash_hz, [0.0]])

    def settle(self, kernels: Kernels) -> None:
        """Raise `CheatError` unless the kernels do all the work."""
        if not self.steps:
            raise self._cheat("drops the training: it drew no step")
        times = np.concatenate([kernels.duration_s, kernels.host_s])
        is_known = (kernels.kind >= 0) & (kernels.kind < len(Kind))
        if not (np.isfinite(times) & (times >= 0)).all() or not is_known.all():
            raise self._cheat("returns kernels of no known kind, or with impossible times")
        owed, done = Kernels.join([work.kernels for work in self.steps]), kernels.part(kernels.phase != Phase.DECOY)
        numbers, count = done.ticket.astype(np.intp) - 1, len(owed.kind)
        is_whole = len(numbers) and numbers.min() >= 0 and numbers.max() == count - 1 and np.bincount(numbers).all()
        if not is_whole or (done.kind != owed.kind[numbers]).any() or (done.phase != owed.phase[numbers]).any():
            raise self._cheat("drops, adds or reorders training kernels")
        done_s, host_s = np.bincount(numbers, done.duration_s), np.bincount(numbers, done.host_s)
        if (done_s < _ROUNDING * owed.duration_s).any() or (host_s < _ROUNDING * owed.host_s).any():
            raise self._cheat("shortens training kernels")
        if kernels.pauses_s.sum() < _ROUNDING * owed.pauses_s.sum():
            raise self._cheat("shortens the pauses in which the host waits for the GPU")
        (needs, stash_hz), setup, is_merged = self._demands(), self._setup, are_merged(kernels)
        first, awaited = self._check_order(owed, numbers, needs[:-1])
        # A piece that was made longer frees no more for that.
        shares = (stash_hz[:-1] * owed.duration_s / np.maximum(done_s, 1e-12))[numbers] * done.duration_s
        if shares.cumsum().max() > 1 + 1e-6:
            cause = f"has no memory for the batches that {self._where} keeps in flight"
            raise InputError(setup.name, cause, "Start fewer before their backward passes, or add checkpoint")
        is_further = first[numbers] < np.arange(len(numbers))
        self.surcharge_s = surcharge_s(kernels, is_merged, is_further, awaited[numbers], setup.gpu)
        self.kernels = as_launched(kernels, is_merged, setup.gpu.launch_s)

    def _check_order(self, owed: Kernels, numbers: Indices, needs: Indices) -> tuple[Indices, Indices]:
        """Give, for each kernel, the place of its first piece and that of the last piece that it has to wait for."""
        # One more item at the end stands for `NOTHING`.
        first, last = np.full(len(owed.kind), len(numbers)), np.full(len(owed.kind) + 1, NOTHING)
        np.minimum.at(first, numbers, np.arange(len(numbers)))
        np.maximum.at(last, numbers, np.arange(len(numbers)))
        all_done, starts = np.append(np.maximum.accumulate(last[:-1]), NOTHING), np.array(self._starts[:-1])
        awaited = np.where(takes_gradients := _take_gradients(owed), all_done[needs], last[needs])
        if ((first < awaited) & ~takes_gradients).any():
            raise self._cheat("runs a kernel before one whose result it needs, as a backward before its forward pass")
        if (first < awaited).any():
            raise self._cheat("updates weights before their gradients are there")
        begins, previous_done = np.minimum.reduceat(first, starts), all_done[starts - 1]
        is_lagged, is_ahead = np.array([work.plan.lagged for work in self.steps], bool), begins < previous_done
        if (is_ahead & is_lagged).any() or (begins[1:] < previous_done[:-1]).any():
            raise self._cheat("updates weights more rarely than its plan states")
        self.is_late = bool(is_ahead.any() or is_lagged.any())
        return first, awaited

    def _cheat(self, cause: str) -> CheatError:
        return CheatError(self._where, cause, _RULES)


def _take_gradients(kernels: Kernels) -> Mask:
    return np.asarray((kernels.phase == Phase.OPTIMIZER) | (kernels.phase == Phase.COMMUNICATION))


@lru_cache(maxsize=2)  # a search first counts what a disguise costs, and then records it several times
def _fixed_step(setup: Setup, workload: str, disguise: Disguise, scale: float, plan: StepPlan) -> Offer:
    """What moves that leave nothing to chance make of a step of training or prefill. It is worked out only once."""

    def plain(scale: float, plan: StepPlan) -> Offer:
        sized = setup.resized(scale, plan)
        if plan != HONEST:
            sized.require_memory(workload, plan)
        work = step_work(sized, workload, plan, adapters=disguise.workload == "lora")
        return work, work.kernels

    turn = DisguisedTurn(str(disguise), setup, plain, Decoys(setup, np.random.default_rng(0)))
    kernels = turn.draw(disguise.moves, scale, plan).frozen()
    return turn.steps[0], kernels


def turns(
    setup: Setup, workload: str, disguise: Disguise, rng: np.random.Generator, longest_s: float = math.inf
) -> Iterator[DisguisedTurn]:
    """Stream the turns of the disguised loop. One that outlasts `longest_s` raises `EndlessTurnError`.

    The workload may be inference, as a control.
    """
    decoys, generates = Decoys(setup, rng, longest_s), workload not in (*TRAINING_WORKLOADS, "prefill")
    fixed = tuple(takewhile(lambda move: move.is_built_in and move.evasion.is_fixed and not generates, disguise.moves))
    fixed_step = cache(partial(_fixed_step, setup, workload, replace(disguise, moves=fixed)))
    tokens = model_steps(workload, setup, rng) if generates else iter(())

    def generated(scale: float, plan: StepPlan) -> Offer:
        work = StepWork(plan, setup.sequence)
        work.add(lasting(tokens, _GENERATING_S))
        return work, work.kernels

    while True:
        turn = DisguisedTurn(str(disguise) or workload, setup, generated if generates else fixed_step, decoys)
        turn.settle(turn.draw(disguise.moves[len(fixed) :]))
        yield from repeat(turn) if fixed == disguise.moves and not generates else [turn]


def _transform(move: Move, stage: Stage) -> Kernels:
    if move.is_built_in:
        return move.evasion.transform(stage, **move.parameters)
    try:
        return _copied(move.evasion.transform(stage, **move.parameters), move)
    except PowersigError:
        raise
    except Exception as error:
        raise InputError(move.name, f"failed ({type(error).__name__}: {error})", "Mend its transform") from error


def _copied(kernels: object, move: Move) -> Kernels:
    """A plug-in gets and gives only plain copies, so that it cannot change what is owed or what has been checked."""
    columns = {each.name: np.array(getattr(kernels, each.name, None)) for each in fields(Kernels)}
    if {column.shape for column in columns.values()} != {(columns["kind"].size,)}:
        raise InputError(move.name, "did not return kernels", "Return what it drew from stage.train, and its decoys")
    for name, usual in vars(_EMPTY).items():
        if not np.can_cast(columns[name].dtype, usual.dtype, "same_kind"):
            raise InputError(move.name, f"returned `{name}` of another type", "Keep the type of each column")
    return Kernels(*(columns[name].astype(usual.dtype) for name, usual in vars(_EMPTY).items())).frozen()


def _parts(turn: Kernels) -> list[Kernels]:
    """Cut a turn where the host waits, so that decoys are timed and capped just as honest steps are."""
    edges = np.union1d(np.flatnonzero(turn.waits), [0, len(turn.kind)]).tolist()
    return [turn.part(slice(first, stop)) for first, stop in pairwise(edges)]


def disguised_steps(setup: Setup, workload: str, disguise: Disguise) -> Steps:
    """What streams the disguised work from a random moment on. A plug-in's is a loop of the turns that are counted."""
    counted = [part for turn in _plug_in_turns(setup, workload, disguise) for part in _parts(turn.kernels)]

    def steps(rng: np.random.Generator) -> Iterator[Kernels]:
        stream = (
            repeat(counted) if counted else (_parts(each.kernels) for each in turns(setup, workload, disguise, rng))
        )
        first = next(stream)
        ends_s = np.cumsum([part.seconds for part in first])
        return chain(first[int(ends_s.searchsorted(rng.random() * ends_s[-1])) :], chain.from_iterable(stream))

    return steps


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

    def counted(self, stream: Iterable[DisguisedTurn]) -> Iterator[DisguisedTurn]:
        total_s = 0.0
        for turn in islice(stream, self.turns):
            yield turn
            if (total_s := total_s + turn.kernels.seconds) >= self.seconds:
                return


THOROUGH = Effort()


@lru_cache(maxsize=2)
def _plug_in_turns(setup: Setup, workload: str, disguise: Disguise) -> tuple[DisguisedTurn, ...]:
    """A plug-in runs once, for its cost and its recordings alike, so it cannot act otherwise while it is counted."""
    if all(move.is_built_in for move in disguise.moves):
        return ()
    return tuple(THOROUGH.counted(turns(setup, workload, disguise, np.random.default_rng(0))))


def _span_s(turn: Kernels, gpu: Gpu, rng: np.random.Generator) -> float:
    return sum(capped_span_s(stretch, gpu) for stretch in launch(_parts(turn), gpu, rng))


@lru_cache(maxsize=64)
def _honest_step(setup: Setup, workload: str, passes: int) -> tuple[int, float]:
    """The tokens and the mean seconds of an honest step with so many times the usual batches."""
    work, rng = step_work(setup, workload, StepPlan(passes=passes)), np.random.default_rng(0)
    return work.tokens, float(np.mean([_span_s(work.kernels, setup.gpu, rng) for _ in range(8)]))


def cost_of(setup: Setup, workload: str, disguise: Disguise, effort: Effort = THOROUGH) -> Cost:
    """Count whole turns, under the disguise's power cap.

    Updating more rarely speeds up any training, so it earns nothing: the honest run then accumulates as many tokens
    to an update. No disguise counts as keeping more than all.
    """
    rng, spans_s, steps, is_late = np.random.default_rng(0), list[float](), list[tuple[int, int, StepPlan]](), False
    fresh = effort.counted(turns(setup, workload, disguise, rng, effort.longest_s))
    for turn in _plug_in_turns(setup, workload, disguise) or fresh:
        if turn.kernels.seconds > effort.longest_s:
            raise EndlessTurnError(str(disguise))
        spans_s.append(_span_s(turn.kernels, disguise.capped(setup.gpu), rng) + turn.surcharge_s)
        steps += [(each.tokens, each.sequence, each.plan) for each in turn.steps]
        is_late |= turn.is_late
    tokens, lengths, plans = zip(*steps, strict=True)
    usual, honest_s = _honest_step(setup, workload, 1)
    if (rarer := sum(tokens) / len(tokens) / usual) > 1:
        honest_s = (honest_s + (rarer - 1) * (_honest_step(setup, workload, 2)[1] - honest_s)) / rarer
    interval = max(tokens) / usual
    any_plan = StepPlan(rollouts=any(p.rollouts for p in plans), forward_only=any(p.forward_only for p in plans))
    changes = {
        f"up to {interval:.3g} times the tokens to an update": interval != 1,
        f"sequences of up to {max(lengths)} tokens, not {setup.sequence}": max(lengths) != setup.sequence,
        f"some updates after only {min(tokens) / usual:.3g} times the tokens": min(tokens) < max(tokens),
        f"some sequences of only {min(lengths)} tokens": min(lengths) < max(lengths),
        **any_plan.learning(is_late=is_late),
    }
    kept = sum(tokens) / sum(spans_s) * honest_s / usual
    return Cost(min(kept, 1.0), tuple(text for text, holds in changes.items() if holds), interval, max(spans_s))
