"""The red team's table: each detection rate with its interval, its false alarms and the strategy's cost."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from powersig.corpus.dataset import Dataset
from powersig.errors import InputError
from powersig.evaluation.metrics import RESAMPLES, Interval, share_interval
from powersig.evaluation.protocol import PAPER_EVASIONS
from powersig.features.rescue_rules import RescueRule
from powersig.redteam.held_out import HeldOut, Mask
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.builtin import parts_of
from powersig.simulation.evasions.disguise import known_evasions, parse_disguise
from powersig.simulation.planning import Job
from powersig.trace import Evidence, Floats

# Text from a corpus may name installed evasions and their settings, and never a file or code.
_PLAIN_STRATEGY = re.compile(r"\w+(:\w+=[\d.e-]+(,\w+=[\d.e-]+)*)?(\+\w+(:\w+=[\d.e-]+(,\w+=[\d.e-]+)*)?)*")


@dataclass(frozen=True)
class Rate:
    """The share of a strategy that a test caught, and of honest inference that it accused, with 95% bounds."""

    caught: float
    interval: Interval
    false_alarms: float | None
    false_alarm_interval: Interval | None


@dataclass(frozen=True)
class Strategy:
    """Shares of a forced choice, from 0 to 1, on families that were held out.

    `unhardened` knows no evasion, `held_out` the other strategies, and `hardened` this one too. `with_rescue` is
    `held_out` with the rescue rule, and `inference_false_alarms` and `inconclusive` belong to it. `rates` holds all
    of these and `signature`, with their bounds. `baseline` holds the same for the plain baseline, which has no rescue
    rule. `throughput_source` is `corpus`, or `counted` by the simulator.
    """

    unhardened: float
    held_out: float
    with_rescue: float
    inference_false_alarms: float | None
    inconclusive: float
    throughput_kept: float | None
    throughput_source: str | None
    hardened: float
    signature: float | None
    rates: Mapping[str, Rate]
    rescue_designed_on_it: bool
    evidence: Evidence
    recordings: int
    families: int
    paper: Mapping[str, tuple[float, float]]
    baseline: Mapping[str, Rate] = field(default_factory=dict)


def score_strategy(
    name: str,
    own: Mask,
    dataset: Dataset,
    trial: HeldOut,
    signature: Floats,
    rule: RescueRule | None,
    baseline: HeldOut | None = None,
) -> Strategy:
    """Where a strategy has measured recordings, only those count, and only measured inference beside them."""
    honest = dataset.labels == "inference"
    if (measured := own & (dataset.evidences == "measured")).any():
        own = measured
    alike = honest & np.isin(dataset.evidences, dataset.evidences[own])
    honest, without = alike if alike.any() else honest, trial.without[name]
    tests: dict[str, ArrayLike] = {
        "unhardened": trial.unhardened.plain,
        "held_out": without.plain,
        "with_rescue": without.rescued,
        "hardened": trial.hardened.plain,
        "signature": signature,
    }
    plain = baseline and {
        "unhardened": baseline.unhardened.plain,
        "held_out": baseline.without[name].plain,
        "hardened": baseline.hardened.plain,
    }
    rates = _rates(dataset, tests, own, honest)
    kept, source = _throughput(name, dataset, own)
    evasions = parts_of("+".join(set(dataset.strategies[own])))
    return Strategy(
        unhardened=rates["unhardened"].caught,
        held_out=rates["held_out"].caught,
        with_rescue=rates["with_rescue"].caught,
        inference_false_alarms=rates["with_rescue"].false_alarms,
        inconclusive=float(without.abstained[:, own].mean()),
        throughput_kept=kept,
        throughput_source=source,
        hardened=rates["hardened"].caught,
        signature=rates["signature"].caught if "signature" in rates else None,
        rates=rates,
        rescue_designed_on_it=rule is not None and bool(evasions & set(rule.designed_on)),
        evidence=dataset.select(own).evidence,
        recordings=int(own.sum()),
        families=len(set(dataset.families[own])),
        paper=PAPER_EVASIONS.get(name, {}),
        baseline=_rates(dataset, plain or {}, own, honest),
    )


def _rates(dataset: Dataset, tests: Mapping[str, ArrayLike], own: Mask, honest: Mask) -> dict[str, Rate]:
    rates = {}
    for test, calls in tests.items():
        if caught := _share(dataset, np.asarray(calls, float), own):
            rates[test] = Rate(*caught, *(_share(dataset, np.asarray(calls, float), honest) or (None, None)))
    return rates


def _share(dataset: Dataset, calls: Floats, chosen: Mask) -> tuple[float, Interval] | None:
    """The mean of the calls that were made on some recordings, and its bounds from resampling whole families."""
    tried = chosen & ~np.isnan(calls).all(axis=0)
    if not tried.any():
        return None
    family = np.unique(dataset.families[tried], return_inverse=True)[1]
    hits, counts = np.bincount(family, np.nanmean(calls[:, tried], axis=0)), np.bincount(family)
    weights = np.random.default_rng(0).multinomial(len(counts), np.full(len(counts), 1 / len(counts)), RESAMPLES)
    return float(hits.sum() / counts.sum()), share_interval((weights @ hits / (weights @ counts))[:, None], len(counts))


def _throughput(name: str, dataset: Dataset, own: Mask) -> tuple[float | None, str | None]:
    """Timing noise can put a free strategy a little above the honest run, which counts as 1."""
    given = dataset.throughputs[own]
    if not np.isnan(given).all():
        return min(float(np.nanmean(given)), 1.0), "corpus"
    counted = []
    if _PLAIN_STRATEGY.fullmatch(name) and parts_of(name) <= set(known_evasions()):
        for family in sorted(set(dataset.families[own].tolist()) & set(load_catalog().models)):
            with suppress(InputError):
                counted.append(_count_throughput(name, family))
    return (min(float(np.mean(counted)), 1.0), "counted") if counted else (None, None)


@cache  # `reproduce` asks once for each recipe
def _count_throughput(name: str, family: str) -> float:
    catalog, disguise = load_catalog(), parse_disguise(name)
    job = Job(disguise.workload or "full", family, catalog.model(family), disguise=disguise)
    return job.throughput_kept(catalog.gpu("h200")) or 0.0
