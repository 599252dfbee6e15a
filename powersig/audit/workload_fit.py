"""Sort recordings into workloads, and fit each one's pattern."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig.audit.alarm_rule import AlarmRule, hop_of, rule_of
from powersig.audit.alarms import Alarm
from powersig.audit.contribution import OTHERS, Contribution, sample_of
from powersig.audit.mixing import Mixer
from powersig.audit.reference import Enrolled
from powersig.audit.sequential import FALSE_ALARMS_PER_DAY, Cusum, SequentialTest
from powersig.audit.verdict import Reading, Signs
from powersig.audit.warm_up import around, split_warm_up
from powersig.corpus.dataset import Indices
from powersig.detection.signature import Pattern, WarmUp
from powersig.detection.signature_fit import Prior, find_strays, fit_pattern, group_recordings
from powersig.features.feature_set import FeatureSet
from powersig.trace import Floats

# Trials of each length: for one workload, and for all together, by whether the samples are so fast that they are dear.
_TRIALS = {True: (24, 72), False: (40, 400)}
_FEWEST_TRIALS = 8
_LEAST_HOSTS = 4  # windows without overlap, below which trials would repeat each other


@dataclass(frozen=True)
class Workload:
    """All that a reference holds of one workload. The rows of its `parts` are the pattern's examples."""

    summary: Enrolled
    pattern: Pattern
    parts: tuple[Contribution, ...]
    warm_ups: tuple[WarmUp, ...] = ()


@dataclass(frozen=True)
class WorkloadFitter:
    feature_set: FeatureSet
    prior: Prior
    false_alarm_rate: float
    mixer: Mixer | None

    def grow(self, known: Sequence[Workload], new: Sequence[Contribution]) -> list[Workload]:
        """A workload that gets more recordings is fitted again. The others stay exactly as they are."""
        joined = [number for number, each in enumerate(known) for _ in each.parts]
        parts = [*(part for each in known for part in each.parts), *new]
        sample = sample_of(parts, self.feature_set.window_s)
        keys = [f"{each.origin.workload} {each.label}" for each in parts]
        bridged = [each.can_bridge(self.feature_set.front_end.sensor) for each in parts]
        firsts = np.unique(sample.recordings, return_index=True)[1]
        groups = group_recordings(sample, keys, self.prior, joined, bridged)[firsts]
        if not known:
            groups = self._without_outsiders(groups, parts)
        each_most, all_most = _TRIALS[self.feature_set.front_end.rate_hz >= 1000]
        trials, found = max(min(each_most, all_most // (groups.max() + 1)), _FEWEST_TRIALS), list[Workload]()
        for members in (np.flatnonzero(groups == group) for group in np.unique(groups)):
            earlier = [known[n] for n in dict.fromkeys(joined[n] for n in members if n < len(joined))]
            own = [parts[n] for n in members]
            if members[-1] < len(joined):
                found += earlier
            else:
                name = earlier[0].summary.name if earlier else _name(own, [*known, *found])
                found.append(self._fit(name, own, earlier, trials))
        return found

    def _without_outsiders(self, groups: Indices, parts: Sequence[Contribution]) -> Indices:
        """Several recordings that would mostly be strays are another workload, which a chain of likeness tied on."""
        groups = groups.copy()
        for members in [np.flatnonzero(groups == group) for group in np.unique(groups)]:
            if len(members) > 3:
                sample = sample_of([parts[n] for n in members.tolist()], self.feature_set.window_s)
                shares = np.bincount(sample.recordings, find_strays(sample, self.prior)) / np.bincount(
                    sample.recordings
                )
                if (shares > 0.5).sum() > 1:
                    groups[members[shares > 0.5]] = groups.max() + 1
        return groups

    def _fit(self, name: str, parts: list[Contribution], earlier: list[Workload], trials: int) -> Workload:
        rule, window_s = rule_of(self.feature_set), self.feature_set.window_s
        windows = sum(len(each.windows) for each in parts) + sum(each.summary.windows for each in earlier)
        parts, warm_up, mild = split_warm_up(name, parts, self.feature_set, self.prior)
        sample = sample_of(parts, window_s)
        fit = fit_pattern(name, sample, self.prior, self.false_alarm_rate, rule.sign_rate)
        owned = [sample.recordings == number for number in range(len(parts))]
        held_out = [fit.held_out[each] for each in owned]
        usual = max(float(np.quantile(fit.held_out, 0.25)) / fit.pattern.rare, 0.01)
        weights = [weight for each in held_out for weight in self._weights(each / fit.pattern.rare, usual)]
        summary = Enrolled(
            name=name,
            recordings=len(parts),
            days=len({each.origin.day for each in parts} - {""}),
            windows=windows,
            strays=int(fit.strays.sum()) + sum(each.summary.strays for each in earlier),
            borrowed=round(fit.borrowed, 3),
            held_out_mismatches=float((fit.held_out > 1).mean()),
            held_out_violations=sum(_alarms(each, rule) for each in held_out),
            label=parts[0].label,
            held_out_s=windows * hop_of(self.feature_set),
            held_out_weight=round(sum(sorted(weights)[:-1]), 3),
            usual=usual,
        )
        is_kept = np.isin(np.arange(len(fit.strays)), fit.kept)
        kept = [part.part(is_kept[own]) for part, own in zip(parts, owned, strict=True) if is_kept[own].any()]
        if self.mixer and sample.independent >= _LEAST_HOSTS:
            kept = self.mixer.trials(kept, trials)
        step_s, excerpt = next((each.excerpt for each in parts if each.excerpt[1]), (0.0, ()))
        summary = replace(summary, excerpt_step_s=step_s, excerpt=excerpt, origins=tuple(e.origin for e in kept))
        warm_ups = [start for each in earlier for start in each.warm_ups]
        if warm_up:
            warm_ups += [warm_up, around(warm_up, mild, fit.pattern)] if len(mild) else [warm_up]
        renamed = tuple(replace(each, pattern=replace(each.pattern, name=name)) for each in warm_ups)
        return Workload(summary, fit.pattern, tuple(kept), renamed)

    def _weights(self, rarities: Floats, usual: float) -> list[float]:
        hop_s, window_s = hop_of(self.feature_set), self.feature_set.window_s
        test = SequentialTest(FALSE_ALARMS_PER_DAY, 1.0, rule_of(self.feature_set).spacing * window_s, usual)
        cusum = Cusum(test, hop_s, lambda _: False)
        for n, rarity in enumerate(rarities.tolist()):
            cusum.push(Reading(n * hop_s, n * hop_s + window_s, "agrees", signs=Signs(rarity)))
        list(cusum.finish())
        return [weight for _, weight in cusum.weights]


def _name(parts: Sequence[Contribution], others: Sequence[Workload]) -> str:
    first = parts[0]
    name = first.origin.workload or first.origin.source + OTHERS * (len(parts) > 1)
    if any(each.summary.name == name and each.summary.label != first.label != "" for each in others):
        name += f" ({first.label})"  # time is booked by name, so a name has one label
    return name


def _alarms(distances: Floats, rule: AlarmRule) -> bool:
    alarm, marks = Alarm(rule), (distances > 1).tolist()
    raised = [run for n, mark in enumerate(marks) for run in alarm.push(Reading(n, n + 1, "agrees"), mark)]
    return bool(raised or list(alarm.finish()))
