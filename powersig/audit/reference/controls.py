"""Try a new reference: on known training, on each of its own runs held out, and on training mixed into those."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.decision.judge import Judge
from powersig.audit.decision.scale import signature_columns
from powersig.audit.decision.sums import Alarm, Stretch
from powersig.audit.declaration import Declaration
from powersig.audit.reference.contents import Enrolled, KnownTraining, Outcome, Reference
from powersig.detection.model import Model
from powersig.detection.scorers import squared_distances
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet, column_values
from powersig.trace import Floats, combine_evidence

Windows = tuple[Floats, Floats, Floats]
"""A recording's rows, their starts and their lockstep."""

# Real training begins and pauses as other work does, so some of its windows match anything.
_PASSING = 1 / 3
_MOSTLY = 0.5
_MOST_HELD_OUT = 720  # windows of a recording


def known_training(draft: Reference, feature_set: FeatureSet, model: Model | None) -> list[KnownTraining]:
    """The examples of training that a site need not record: the classifier's, or else the simulator's.

    A meter's readings mean nothing without their GPU, so the simulator has to know the declared device.
    """
    columns = signature_columns(feature_set)
    if model and set(columns) <= set(model.detector.columns):
        wanted, found = [model.detector.columns.index(column) for column in columns], list[KnownTraining]()
        for near in (each for each in model.detector.neighbourhoods if each.label == "training"):
            rows, names = (near.examples * near.scale)[:, wanted], np.array(near.workloads)
            parts = ((name, rows[names == name]) for name in dict.fromkeys(near.workloads))
            found += (KnownTraining(name, model.evidence, own, np.zeros(len(own))) for name, own in parts)
        return found
    if feature_set.front_end.sensor == "probe" or not draft.device or not feature_set.names[0].startswith("meter_"):
        return []
    return list(_simulated(draft.device.lower(), feature_set.name, feature_set.window_s))


@cache
def _simulated(device: str, set_name: str, window_s: float) -> tuple[KnownTraining, ...]:
    from powersig.features.registry import get_feature_set
    from powersig.simulation.catalog import load_catalog  # the simulator is slow to import
    from powersig.simulation.hardware.supply import render
    from powersig.simulation.planning import Job

    catalog, chosen, found = load_catalog(None), get_feature_set(set_name).with_window(window_s), []
    for name, workload in ((name, each) for name in catalog.gpus if name in device for each in ("full", "lora")):
        gpu, job = catalog.gpu(name), Job(workload, "qwen4b", catalog.model("qwen4b"))
        rate_hz = max(chosen.front_end.rate_hz, 10)
        trace = render(job.scheduler(gpu), gpu, seconds=2 * window_s, instrument="meter", rate_hz=rate_hz)
        windows = extract(trace, chosen)
        values = np.array([[each.features[feature] for feature in chosen.names] for each in windows if each.features])
        rows = column_values(signature_columns(chosen), chosen.names, values)
        found.append(
            KnownTraining(f"simulated {workload} on an {name.upper()}", "simulated", rows, np.zeros(len(rows)))
        )
    return tuple(found)


def tried(
    reference: Reference, feature_set: FeatureSet, recordings: Sequence[Windows], others: Sequence[KnownTraining]
) -> Reference:
    """The reference with the results of all three trials. The site's own training comes before the `others`."""
    criteria = Criteria(Declaration(reference.labels), feature_set, None, reference)
    known = [*reference.site_training, *others] if any(each.label != "training" for each in reference.workloads) else []
    passing = {each.name: rows for each in known if len(rows := _passing(each, criteria))}
    lookalikes, shares = _lookalikes(np.vstack([reference.signature.examples.rows[:0], *passing.values()]), criteria)
    workloads, first = [], 0
    for workload, share in zip(reference.workloads, shares, strict=True):
        numbers = range(first, first := first + workload.recordings)
        mismatches, violations = _held_out(workload, numbers, recordings, criteria)
        held_out = replace(workload, held_out_mismatches=round(mismatches, 4), held_out_violations=violations)
        outcomes = tuple(_outcomes(workload, numbers, criteria))
        workloads.append(replace(held_out, passes_for_training=round(share, 3), outcomes=outcomes))
    return replace(
        reference,
        workloads=tuple(workloads),
        signature=replace(reference.signature, lookalikes=lookalikes),
        known_training=len(known),
        known_training_passing=tuple(passing),
        known_training_evidence=combine_evidence(each.evidence for each in known) if known else reference.evidence,
    )


def _passing(training: KnownTraining, criteria: Criteria) -> Floats:
    """The rows of some training that match other work, if a good part of it does."""
    matches, labels = criteria.matcher.match(training.rows, training.lockstep), criteria.matcher.labels
    passes = np.array(
        [each.distance <= 1 and not each.is_idle and labels[each.workload] != "training" for each in matches]
    )
    is_passing = passes.sum() >= _PASSING * sum(not each.is_idle for each in matches)
    return np.asarray(training.rows[passes & is_passing])


def _lookalikes(rows: Floats, criteria: Criteria) -> tuple[Floats | None, list[float]]:
    """What is near training that passed clears nothing, and nor does the rest of a workload that mostly is."""
    matcher, labels = criteria.matcher, np.array(criteria.matcher.labels)
    if not len(rows):
        return None, [0.0] * len(labels)
    examples, squares = matcher.signature.examples, squared_distances(matcher.points, matcher.scale.coordinates(rows))
    is_near = (squares.min(axis=1) <= criteria.rules.fixed.near**2) & (labels[examples.workload] != "training")
    shares = np.bincount(examples.workload, is_near) / np.bincount(examples.workload)
    shares[shares >= _MOSTLY] = 1
    return np.vstack([rows.round(5), examples.rows[shares[examples.workload] == 1]]), shares.tolist()


def _held_out(
    workload: Enrolled, numbers: range, recordings: Sequence[Windows], criteria: Criteria
) -> tuple[float, int]:
    """The share of a workload's windows that are not cleared without their own run, and the runs that are accused."""
    assert criteria.reference is not None
    runs = np.array([origin.run for each in criteria.reference.workloads for origin in each.origins])
    accused, states = set[int](), list[bool]()
    for number in numbers if len({each.run for each in workload.origins}) > 1 else ():
        hidden = runs[criteria.matcher.signature.examples.recording] == runs[number]
        rows, starts_s, lockstep = (each[:_MOST_HELD_OUT] for each in recordings[number])
        readings, judge = criteria.read_rows(rows, starts_s, lockstep, hidden), Judge(criteria, "")
        changes = [*(change for each in readings for change in judge.push(each)), *judge.finish()]
        if any(each.is_closed and each.finding.verdict == "violation" for each in changes):
            accused.add(runs[number])
        states += (each.state != "agrees" for each in readings)
    return float(np.mean(states)) if states else 0.0, len(accused)


def _outcomes(workload: Enrolled, numbers: range, criteria: Criteria) -> Iterator[Outcome]:
    """What the sums make of each length of training, from the shortest, without the honest windows around it."""
    examples, rules, window_s = criteria.matcher.signature.examples, criteria.rules, criteria.feature_set.window_s
    found = defaultdict[float, list[tuple[bool, float]]](list)
    for number, origin in zip(numbers, workload.origins, strict=True):
        for start_s, mixtures in groupby(origin.mixtures, key=lambda each: each.start_s):
            hidden = (examples.recording == number) & (
                np.abs(examples.starts_s - start_s - window_s / 2) < 1.5 * window_s
            )
            for each in mixtures:
                readings = criteria.read_rows(
                    each.rows, np.zeros(len(each.rows)), None, None if hidden.all() else hidden
                )
                alarm = Alarm(rules.quick, rules.least_windows)
                ended = [alarm.push(Stretch.of(reading), reading.weights.mismatch) for reading in readings]
                odd = [reading.weights.is_strong for reading in readings if reading.state != "agrees"]
                strong = rules.recurrence(sum(odd), len(odd))
                found[each.seconds].append((any(ended) or bool(alarm.raised), strong))
    for seconds in sorted(found):
        alarms, weights = np.array(found[seconds], float).T
        yield Outcome(
            seconds, len(alarms), int(alarms.sum()), *(round(float(x), 3) for x in (weights.mean(), weights.std()))
        )
