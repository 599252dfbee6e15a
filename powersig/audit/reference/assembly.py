"""From the windows of each recording to a whole reference, with its weaknesses and what to record next."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from scipy.sparse.csgraph import minimum_spanning_tree

from powersig.audit.decision.neighbours import NEAREST, neighbours
from powersig.audit.decision.rules import Rules, rules_of
from powersig.audit.decision.scale import Mask, scale_of
from powersig.audit.decision.signature import Examples, Pattern, Signature
from powersig.audit.declaration import IDLE
from powersig.audit.reference.contents import Enrolled, KnownTraining, Origin, Reference
from powersig.audit.reference.controls import tried
from powersig.audit.reference.fitting import Sample, fit_patterns, measured_units, outliers, with_directions
from powersig.audit.reference.observation import FineSeries
from powersig.corpus.records import Recording
from powersig.detection.scorers import squared_distances
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import Column, FeatureSet, column_values, features_of
from powersig.formats.files import listing
from powersig.trace import Floats

if TYPE_CHECKING:
    from powersig.audit.reference.mixing import Mixer


# These bound the file and the time for each window. However many recordings there are, each keeps some.
_MOST_EXAMPLES, _FEWEST_OF_A_RECORDING = 1500, 50
_ARRAYS = ("rows", "lockstep", "starts_s")
_LEAST_WINDOWS = 6  # of a meter, or where the scale has to be measured
_TRAINING_LIKE = 0.1  # a classifier errs on less of honest serving
_MOST_GAPS = 6
_COUNTS = ("batch", "sequence", "prompt_tokens", "answer_tokens")
_ENOUGH_DAYS = 3


@dataclass(frozen=True)
class Contribution:
    """One recording's part in a reference. Its `name` is its workload's, or empty while it has none.

    Only a recording that was just read has `windows`, and perhaps a `series`.
    """

    origin: Origin
    label: str
    name: str
    rows: Floats
    lockstep: Floats
    starts_s: Floats
    windows: tuple[WindowFeatures, ...] = ()
    series: FineSeries | None = None
    excerpt: tuple[float, tuple[float, ...]] = (0.0, ())

    def part(self, chosen: Mask) -> "Contribution":
        windows = tuple(each for each, is_chosen in zip(self.windows, chosen, strict=False) if is_chosen)
        arrays = {name: getattr(self, name)[chosen] for name in _ARRAYS}
        return replace(self, windows=windows, **arrays)


def rows_of(windows: Sequence[WindowFeatures], columns: tuple[Column, ...]) -> Floats:
    features = features_of(columns)
    values = np.array([[window.features[name] for name in features] for window in windows])
    return column_values(columns, features, values.reshape(-1, len(features))).round(5)


def only_label(labels: Sequence[str]) -> str:
    """The label of work that a manifest did not label, if the declaration leaves no choice."""
    working = [label for label in labels if label != IDLE] or [IDLE]
    return working[0] if len(working) == 1 else ""


def contributions_of(reference: Reference) -> Iterator[Contribution]:
    """What a reference has kept of its recordings."""
    origins = ((workload, origin) for workload in reference.workloads for origin in workload.origins)
    for number, (workload, origin) in enumerate(origins):
        own = reference.signature.examples.part(reference.signature.examples.recording == number)
        label, excerpt = workload.label or only_label(reference.labels), (workload.excerpt_step_s, workload.excerpt)
        yield Contribution(origin, label, workload.name, own.rows, own.lockstep, own.starts_s, excerpt=excerpt)


def assemble(
    draft: Reference,
    parts: Sequence[Contribution],
    feature_set: FeatureSet,
    other_training: Sequence[KnownTraining] = (),
    mixer: "Mixer | None" = None,
    *,
    has_units: bool = True,
) -> Reference:
    """Fill in a `draft` that has only its settings. Unless a meter `has_units` of watts, no fixed scale suits it."""
    rules = rules_of(feature_set).tuned(draft.false_alarm_rate, draft.false_alarms_per_day)
    signature = _with_units(draft.signature, parts, feature_set, has_units=has_units)
    kept = _without_outliers(_thinned(parts), signature, rules, feature_set.window_s)
    sample = _sample(kept, signature, feature_set.window_s)
    names = _names(kept, sample, fit_patterns(sample, rules)[0])
    order = sorted(range(len(kept)), key=lambda number: names.index(names[number]))
    kept = [replace(kept[n], name=names[n]) for n in order]
    if mixer and "training" not in draft.labels:
        kept = mixer.with_trials(kept, [parts[n] for n in order])
    sample = _sample(kept, signature, feature_set.window_s)
    patterns, loads = fit_patterns(sample, rules)
    patterns = tuple(_sharpened(each, sample, kept, draft.site_training, rules) for each in patterns)
    workloads = tuple(_summary([each for each in kept if each.name == name], draft) for name in dict.fromkeys(names))
    made = replace(
        draft,
        workloads=workloads,
        signature=replace(signature, examples=sample.examples, patterns=patterns, loads=loads),
    )
    made = tried(
        made, feature_set, [(parts[n].rows, parts[n].starts_s, parts[n].lockstep) for n in order], other_training
    )
    return replace(made, notes=(*draft.notes, *weaknesses(made)), advice=tuple(advice(made, sample, rules)))


def _with_units(
    signature: Signature, parts: Sequence[Contribution], feature_set: FeatureSet, *, has_units: bool
) -> Signature:
    rows = np.vstack([each.rows for each in parts])
    is_fixed = has_units and scale_of(signature.columns, rows, signature.units) is not None
    if len(rows) < _LEAST_WINDOWS and not (is_fixed and feature_set.front_end.sensor == "probe"):
        mend = f"Enrol {_LEAST_WINDOWS * feature_set.window_s:g} s or more, best from several recordings"
        raise InputError(parts[0].origin.source, f"is too little to enrol by the {feature_set.name} features", mend)
    recordings = np.repeat(np.arange(len(parts)), [len(each.rows) for each in parts])
    return signature if is_fixed else replace(signature, units=measured_units(rows, recordings))


def _thinned(parts: Sequence[Contribution]) -> list[Contribution]:
    most = max(_MOST_EXAMPLES // len(parts), _FEWEST_OF_A_RECORDING)
    numbers = (np.arange(len(each.rows)) for each in parts)
    return [each.part(own * most % len(own) < most) for each, own in zip(parts, numbers, strict=True)]


def _sample(parts: Sequence[Contribution], signature: Signature, window_s: float) -> Sample:
    names, counts = list(dict.fromkeys(each.name for each in parts)), [len(each.rows) for each in parts]
    rows, lockstep, starts_s = (np.concatenate([getattr(each, name) for each in parts]) for name in _ARRAYS)
    workloads = np.repeat([names.index(each.name) for each in parts], counts)
    examples = Examples(rows, lockstep, starts_s, np.repeat(np.arange(len(parts)), counts), workloads)
    scale = scale_of(signature.columns, examples.rows, signature.units)
    assert scale is not None
    return Sample(examples, scale, np.array([each.origin.run for each in parts]), [e.label for e in parts], window_s)


def _without_outliers(
    parts: list[Contribution], signature: Signature, rules: Rules, window_s: float
) -> list[Contribution]:
    sample = _sample(parts, signature, window_s)
    odd, kept = outliers(sample, fit_patterns(sample, rules)[0], rules), []
    for number, part in enumerate(parts):
        own = odd[sample.examples.recording == number]
        origin = replace(part.origin, outliers=part.origin.outliers + int(own.sum()))
        kept.append(replace(part.part(~own), origin=origin))
    return kept


def _names(parts: Sequence[Contribution], sample: Sample, patterns: Sequence[Pattern]) -> list[str]:
    """A recording that no manifest names joins the unnamed ones that it is like. Time is booked by name, so a name has
    one label."""
    names = [each.name for each in parts]
    groups = [np.unique(sample.examples.recording[each.members]).tolist() for each in patterns]
    for group in (*groups, *([number] for number in range(len(parts)))):  # the last are those of an idle GPU alone
        own = [number for number in group if not parts[number].origin.workload]
        if bare := [number for number in own if not names[number]]:
            name = stem = parts[bare[0]].origin.source + " and others" * (len(bare) > 1)
            name = f"{stem} ({len(set(names))})" if name in names else name
            name = next(filter(None, (names[number] for number in own)), name)
            names = [name if number in bare else each for number, each in enumerate(names)]
    labels = [parts[names.index(name)].label for name in names]
    return [
        name if part.label == label else f"{name} ({part.label})"
        for name, label, part in zip(names, labels, parts, strict=True)
    ]


def _sharpened(
    pattern: Pattern, sample: Sample, parts: Sequence[Contribution], training: Sequence[KnownTraining], rules: Rules
) -> Pattern:
    """Give a pattern the directions toward brief training, and toward any of the site's own that is not far anyway."""
    own = [parts[number] for number in np.unique(sample.examples.recording[pattern.members])]
    if own[0].label == "training":
        return pattern
    known, coordinates = sample.scale.coordinates(sample.examples.rows[pattern.members]), sample.scale.coordinates
    near = [
        each.rows
        for each in training
        if np.median(neighbours(coordinates(each.rows), known, NEAREST).distance()) < rules.fixed.far
    ]
    mixtures = [each for part in own for each in part.origin.mixtures if each.seconds]
    shortest_s = min((each.seconds for each in mixtures), default=0)
    brief = [each.rows[1:-1] for each in mixtures if each.seconds == shortest_s]
    return with_directions(pattern, sample, [*near, *([np.vstack(brief)] if brief else [])], rules)


def _summary(parts: Sequence[Contribution], draft: Reference) -> Enrolled:
    origins, label = tuple(each.origin for each in parts), parts[0].label
    windows, odd, suspect = np.sum([(each.windows, each.outliers, each.training_like) for each in origins], 0).tolist()
    step_s, excerpt = next((each.excerpt for each in parts if each.excerpt[1]), (0.0, ()))
    return Enrolled(
        name=parts[0].name,
        label=label,
        recordings=len(parts),
        days=len({day for each in origins for day in ([each.day] if each.day else each.dates)}),
        windows=windows,
        outliers=odd,
        may_look_like_training="training" in ([label] if label else draft.labels)
        or suspect >= _TRAINING_LIKE * windows,
        excerpt_step_s=step_s,
        excerpt=excerpt,
        origins=origins,
    )


def set_aside(recordings: Sequence[Recording], usable: Sequence[Sequence[WindowFeatures]], idle: int) -> list[str]:
    total, notes = sum(len(each.windows) for each in recordings), []
    if idle:
        notes.append(f"{idle} windows of noise alone were set aside: idle time is judged apart, and sets no limit")
    if others := total - idle - sum(map(len, usable)):
        notes.append(f"{others} of {total} windows were set aside as unhealthy, too short or partly idle")
    if lost := [Path(each.source).name for each, kept in zip(recordings, usable, strict=True) if not kept]:
        notes.append(f"nothing was enrolled from {listing(lost, 5)}")
    return notes


def weaknesses(reference: Reference) -> Iterator[str]:
    workloads, passing = reference.workloads, reference.known_training_passing
    for share, chosen in (
        ("it", [each for each in workloads if each.passes_for_training == 1]),
        ("that part of it", [each for each in workloads if 0 < each.passes_for_training < 1]),
    ):
        if chosen:
            what = _named(chosen) if share == "it" else f"part of {_named(chosen)}"
            yield f"known training ({listing(passing, 3)}) cannot be told from {what}, so {share} clears nothing"
    if not reference.known_training and any(each.label != "training" for each in workloads):
        yield "no training was tried on it, so training that draws like power may pass. Record some for --training"
    if reference.training_like_accepted is None:
        yield "no classifier suits these features, so the recordings were not screened for training"
    if reference.signature.units is not None:
        yield "these readings have no fixed scale, so theirs was measured on the first recordings that were enrolled"
    if undated := [each for each in workloads if each.days < _ENOUGH_DAYS]:
        yield (
            f"drift is unmeasured for {_named(undated)}, and honest work on another day may not be cleared. Enrol "
            "three days or more. A manifest's `day` column names those of logs that have no dates"
        )
    rerun = (each for each in workloads if len({origin.run for origin in each.origins}) > 1)
    if loose := [each for each in rerun if each.held_out_mismatches > 0.5]:
        yield f"runs of {_named(loose)} mostly do not match each other, so later ones may not be cleared. Record more"
    if odd := [each for each in workloads if each.outliers]:
        yield (
            f"windows of {_named(odd)} are unlike all other recordings, {sum(e.outliers for e in odd)} in all. "
            "They were left out, so the same behaviour will not be cleared; if it is honest, record more of it"
        )


def advice(reference: Reference, sample: Sample, rules: Rules) -> Iterator[str]:
    """What to record next: the widest gaps between loads first."""
    gaps = sorted(_gaps(reference, sample, rules), key=lambda each: -each[0])
    thin = [(one, other, between) for _, one, other in gaps if (between := _halfway(one.load, other.load))]
    for one, other, between in thin[:_MOST_GAPS]:
        pair = f"{_with_load(one)} and {_with_load(other)}"
        yield f"the loads between {pair} are thin, and may not be cleared. Record {between}"
    workloads = reference.workloads
    if not gaps and not any(origin.load for each in workloads for origin in each.origins):
        yield (
            "only the loads that these recordings show are covered. If request rates, batches or lengths will vary, "
            "record the lightest load, the heaviest and some between, under one `workload` in a manifest"
        )
    runs = [len({origin.run for origin in each.origins}) for each in workloads]
    enough = 2 if math.isinf(rules.repeats) else rules.repeats
    if few := [each for each, count in zip(workloads, runs, strict=True) if count < enough]:
        yield f"record {_named(few)} again: it takes {enough:g} runs to show how runs differ"
    if undated := [each for each in workloads if each.days < _ENOUGH_DAYS]:
        yield f"record {_named(undated)} on other days, until there are three"


def _halfway(one: Mapping[str, float], other: Mapping[str, float]) -> str:
    """The load between two. It is empty where a manifest shows that there is none."""
    if not (shared := [name for name in one if name in other]):
        return "a load halfway"
    means = {name: math.sqrt(one[name] * other[name]) for name in shared}
    load = {name: round(mean) if name in _COUNTS else mean for name, mean in means.items()}
    if all(any(math.isclose(load[name], each[name]) for each in (one, other)) for name in shared):
        return ""
    return ", ".join(
        f"{name} {value if value == one[name] else float(f'{value:.2g}'):g}" for name, value in load.items()
    )


def _gaps(reference: Reference, sample: Sample, rules: Rules) -> Iterator[tuple[float, Origin, Origin]]:
    """The neighbouring recordings of a workload that lie more than the near limit apart, with their distance."""
    points, first = sample.scale.coordinates(sample.examples.rows), 0
    for workload in reference.workloads:
        numbers = range(first, first := first + workload.recordings)
        medians = np.array([np.median(points[sample.examples.recording == each], axis=0) for each in numbers])
        tree = minimum_spanning_tree(np.sqrt(squared_distances(medians, medians)) + 1e-6).tocoo()
        for one, other, apart in zip(tree.row, tree.col, tree.data, strict=True):
            if apart > rules.fixed.near:
                yield apart, workload.origins[min(one, other)], workload.origins[max(one, other)]


def _named(workloads: Sequence[Enrolled]) -> str:
    return listing((each.name for each in workloads), 5)


def _with_load(origin: Origin) -> str:
    load = ", ".join(f"{name} {value:g}" for name, value in origin.load.items())
    return f"{origin.source} ({load})" if load else origin.source
