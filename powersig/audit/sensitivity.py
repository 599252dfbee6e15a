"""How little training could have hidden in an audit, from the trials that its reference was put through.

A piece of training is caught by the quick sum as often as in the trials. Slices are caught if any one raises that, or
if they outrun the slow sum's leak, by the normal approximation to their total. That ignores that the sum cannot fall
below zero, and so understates. The quick sum's rate is taken at its lower Clopper-Pearson bound.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from statistics import NormalDist

from msgspec.toml import decode

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.rules import SumRule
from powersig.audit.reference.contents import Outcome
from powersig.audit.verdict import DisguisePrice, Sensitivity
from powersig.evaluation.metrics import upper_bound
from powersig.trace import Evidence, Sensor, combine_evidence

_CAUGHT = 0.95
_SHARES = (0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5)
# If honest work alone alarms in more of its trials than this, they say nothing about training.
_CONTROL = 0.1
_LEAST_TRIALS = 8
_LEAST_DEVIATION = 0.5  # of what a slice adds, as trials that all came out alike do not show that every one will
# The trials are few, and training at the site will differ from that which was assumed.
_SAFETY = 2.0
_MUCH_BETTER = 4
_LONGER_S = (3600, 14_400, 86_400, 604_800)
_UNCOVERED = "An operator who adapts the training to this test is not covered."


@dataclass(frozen=True)
class Detectability:
    """The `outcomes` of each enrolled workload, or the `reason` why there are none. A monitor's log carries this."""

    reason: str = "the monitor's log does not hold the trials that it needs"
    outcomes: Mapping[str, tuple[Outcome, ...]] = field(default_factory=dict)
    slow: SumRule | None = None
    training: str = ""
    evidence: Evidence = "simulated"
    window_s: float = 0.0
    hop_s: float = 0.0
    only_reviews: bool = False


def detectability_of(criteria: Criteria) -> Detectability:
    reference = criteria.reference
    if "training" in criteria.declaration.labels:
        return Detectability("training is declared, so it is counted and not looked for")
    if reference is None:
        return Detectability("without a reference there is no honest work of this site to mix training into")
    origins = [origin for each in reference.workloads for origin in each.origins if origin.mixtures]
    if not origins:
        lacking = "longer recordings, and no tables" if criteria.sensor == "probe" else "the logs with `--training`"
        return Detectability(f"the reference holds no trials with training. To get them, enrol {lacking}")
    training = "; and ".join(dict.fromkeys(each.training for each in origins))
    evidence = combine_evidence([reference.evidence, *(each.evidence for each in origins)])
    outcomes, times_s = (
        {e.name: e.outcomes for e in reference.workloads},
        (criteria.feature_set.window_s, criteria.hop_s),
    )
    return Detectability("", outcomes, criteria.rules.slow, training, evidence, *times_s, criteria.allows_unenrolled)


@cache
def _prices() -> list[DisguisePrice]:
    return decode(Path(__file__).with_name("prices.toml").read_bytes(), type=dict[str, list[DisguisePrice]])["price"]


def with_price(sensitivity: Sensitivity, test: str, sensor: Sensor) -> Sensitivity:
    """Add what it costs to pass a test all the same."""
    price = next((each for each in _prices() if (each.test, each.sensor) == (test, sensor)), None)
    words = f"No disguise has been priced for a {sensor}: training may pass and keep all of its throughput."
    if price:
        words = (
            f"The cheapest known disguise passes {'a' if test == 'reference' else 'the'} {test} and keeps "
            f"{price.throughput_kept:.0%} of its training throughput ({price.evidence}, by a {sensor})."
        )
    return replace(sensitivity, statement=f"{sensitivity.statement} {words}", disguise=price)


def sensitivity_of(known: Detectability, judged_s: float, ran: Collection[str]) -> Sensitivity:
    """For so much time in one recording of each device, and the least sensitive of the workloads that `ran`."""
    if known.reason:
        return _nothing(known.reason)
    episodes_s, shares, slices_s = [], [], []
    for name in [name for name in known.outcomes if name in ran] or known.outcomes:
        if not (outcomes := known.outcomes[name]) or outcomes[0].trials < _LEAST_TRIALS:
            return _nothing(f"too few recordings of {name} were there to mix training into")
        control, *tried = outcomes
        if control.alarms > _CONTROL * control.trials:
            return _nothing(f"held-out recordings of {name} raise the alarm without any training")
        if (episode_s := _episode_s(tried)) is None:
            return _nothing(f"even {_time(tried[-1].seconds)} of the assumed training was often not accused in {name}")
        share, slice_s = _share(tried, episode_s, judged_s, known)
        episodes_s.append(episode_s)
        # A short audit may speak only of longer slices. It must not seem to promise more than a long one.
        longer = (_share(tried, episode_s, each, known)[0] for each in _LONGER_S if each > judged_s)
        shares.append(max([share, *filter(math.isfinite, longer)]))
        slices_s.append(slice_s)
    if max(episodes_s) > judged_s:
        return _nothing(f"too little time was judged: training has to last {_time(max(episodes_s))} to be sure of it")
    return _promise(known, max(shares), max(slices_s), max(episodes_s))


def _episode_s(outcomes: Sequence[Outcome]) -> float | None:
    """The shortest length that was caught often enough, as was every longer one."""
    missed_s = max((each.seconds for each in outcomes if each.alarms < _CAUGHT * each.trials), default=0.0)
    return min((_SAFETY * each.seconds for each in outcomes if each.seconds > missed_s), default=None)


def _share(outcomes: Sequence[Outcome], episode_s: float, judged_s: float, known: Detectability) -> tuple[float, float]:
    """The least share that is caught in slices of some length and all longer ones, and that length.

    It is the shortest length, unless the next does several times as well.
    """
    tried, found = [each for each in outcomes if each.seconds < episode_s], []
    for first, shortest in enumerate(tried):
        for share in (each for each in _SHARES if each * judged_s >= episode_s):
            if all(_chance(each, share / _SAFETY, judged_s, known) >= _CAUGHT for each in tried[first:]):
                found.append((share, shortest.seconds))
                break
    return min(found[:2], key=lambda pair: pair[0] * (_MUCH_BETTER if pair != found[0] else 1), default=(math.inf, 0.0))


def _chance(outcome: Outcome, share: float, judged_s: float, known: Detectability) -> float:
    assert known.slow is not None
    slices = max(int(share * judged_s / outcome.seconds), 1)
    if outcome.alarms >= _CAUGHT * outcome.trials:
        return 1.0
    missed = upper_bound(outcome.trials - outcome.alarms, outcome.trials) or 1.0
    # Slices that follow each other too closely are one long episode, which the slow sum leaves out.
    is_spaced = outcome.seconds / (_SAFETY * share) >= 2 * (outcome.seconds + known.window_s)
    surplus = slices * outcome.weight - known.slow.threshold - known.slow.leak * judged_s / known.hop_s
    # The slices scatter, and so does the mean of the trials.
    deviation = max(outcome.deviation, _LEAST_DEVIATION) * math.sqrt(slices + slices**2 / outcome.trials)
    return max(1 - missed**slices, NormalDist().cdf(surplus / deviation) * is_spaced)


def _promise(known: Detectability, share: float, slice_s: float, episode_s: float) -> Sensitivity:
    has_share = math.isfinite(share)
    spread = f"for {share * 100:g}% of the time, in slices of {_time(slice_s)} or more, or " if has_share else ""
    caught = "put up for review" if known.only_reviews else "caught"
    reason = None if has_share else "too little time was judged to promise a share for training that is spread out"
    statement = (
        f"Training {spread}for {_time(episode_s)} in one piece{',' * has_share} would have been {caught} 19 times "
        f"in 20 during the time that was judged. {f'{reason.capitalize()}. ' if reason else ''}"
        f"This assumes {known.training}. {_UNCOVERED}"
    )
    figures = (share if has_share else None, episode_s, known.evidence)
    return Sensitivity(*figures, statement, known.training, reason, slice_s if has_share else None)


def _nothing(reason: str) -> Sensitivity:
    statement = f"This audit cannot say how little training could have hidden: {reason}. {_UNCOVERED}"
    return Sensitivity(statement=statement, reason=reason)


def _time(seconds: float) -> str:
    return f"{seconds:g} s" if seconds < 120 else f"{seconds / 60:.3g} minutes"
