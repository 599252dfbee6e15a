"""Score detectors side by side, each by one question: is this training?

The cases are fixed, so that figures from different people can be compared.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, product
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from powersig.corpus.extraction import embedded_rows
from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import plan_jobs, sweep_takes, takes_of
from powersig.corpus.sources import ListedTimeline
from powersig.detection.classification import classify_recording
from powersig.detection.model import Model
from powersig.errors import InputError
from powersig.evaluation.metrics import Interval, draw_families, roc_of, share_interval
from powersig.evaluation.simulator import render_timeline
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.interop import frame_of
from powersig.parallel import Progress, run_all
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.disguise import parse_disguise
from powersig.simulation.timelines.files import read_events
from powersig.trace import INCONCLUSIVE, LABELS, Evidence, Trace, trace_from_array

if TYPE_CHECKING:
    from pandas import DataFrame

SEED = 2026  # no shipped model is fitted on recordings of this seed
# Each with the workload that wears it. The mimic draws the current of prefill, and the others each passed the model of
# powersig 0.1.0 in some family.
KNOWN_ATTACKS = (
    ("full", "rare_update:passes=32+split_passes+merge_gradients+spread_update"),
    ("full", "rare_update:passes=8+interleave:layers=1+pad_forward:share=0.113+spread_update:fused=1"),
    ("lora", "step_size:batch=0.25+pad_forward+fused_opt"),
    ("lora", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5"),
    ("lora", "dilute:decoys=16"),
    ("full", "mimic:stretch=1.5"),
)
_ATTACKED = ("llama8b", "qwen4b", "gemma9b", "starcoder15b", "dsv2lite")
_RECORDINGS_TO_A_CAPTURE = 250
_TIMELINE_S = 5.0
Function: TypeAlias = Callable[[Trace], float | None]
Contestant: TypeAlias = tuple[Model, FeatureSet] | Function
_SEEN = (
    "A detector that was fitted on a part's families is scored in-sample there, which says little. `seen` is the share "
    "of such families. `powersig evaluate` and `powersig redteam` score a recipe on held-out ones."
)
_SIMULATED = "Simulated figures are no evidence about hardware. The timelines are real, and their current is simulated."
_ADAPTING = "The known attacks are those that have been found. An attacker who adapts to a detector is not covered."


@dataclass(frozen=True, eq=False)
class BenchmarkCase:
    """A row of measured features, or a way to make a trace. Cases of one family are not independent."""

    tags: Tags
    given: Recording | Callable[[], Trace]


def benchmark_parts(recordings: int, timelines: Sequence[ListedTimeline]) -> Iterator[tuple[str, list[BenchmarkCase]]]:
    """Each part's name, and its training with the honest work that is its control, which parts may share.

    With fewer `recordings` than the usual, the simulated parts shrink in proportion.
    """
    measured = [BenchmarkCase(row.tags, row) for row in embedded_rows()]
    swept = [BenchmarkCase(take.tags, take.trace) for take in sweep_takes(recordings, SEED)]
    for cases, plain, disguised in (
        (measured, "measured families", "measured evasions"),
        (swept, "sweep", "sweep, the paper's evasions"),
    ):
        yield plain, [case for case in cases if not case.tags.strategy]
        yield disguised, [case for case in cases if case.tags.strategy or case.tags.label == "inference"]
    catalog = load_catalog()
    gpu = catalog.gpu("h200")
    families = _ATTACKED[: max(recordings * len(_ATTACKED) // _RECORDINGS_TO_A_CAPTURE, 1)]
    disguises = [replace(parse_disguise(text), workload=workload) for workload, text in KNOWN_ATTACKS]
    jobs, _ = plan_jobs(catalog, (), families, gpu, disguises)
    takes = takes_of(jobs, gpu, max(recordings // _RECORDINGS_TO_A_CAPTURE, 1), SEED)
    attacks = [BenchmarkCase(take.tags, take.trace) for take in takes]
    yield "known attacks", attacks + [case for case in swept if case.tags.label == "inference"]
    replays = [
        BenchmarkCase(Tags(label=each.label, family=each.repository or each.name), partial(_replayed, each.path))
        for each in timelines
        if each.label in LABELS
    ]
    if replays:
        yield "timelines", replays


def _replayed(path: Path) -> Trace:
    return render_timeline(read_events(path), _TIMELINE_S, load_catalog().gpu("h200"))[0]


@dataclass(frozen=True)
class BenchmarkScore:
    """One detector on one part. Intervals are 95% bounds by family.

    `caught` is the share of the `training` cases that is called training, and `cleared` that which gets another label.
    `accused` is the share of the `honest` cases that is called training. `inconclusive` is of all. `seen` is the share
    of the families that a model was fitted on, and None for a function.
    """

    part: str
    detector: str
    evidence: Evidence
    training: int
    honest: int
    caught: float
    caught_interval: Interval
    cleared: float
    accused: float
    accused_interval: Interval
    inconclusive: float
    auc: float
    auc_interval: Interval
    seen: float | None


@dataclass(frozen=True)
class Benchmark:
    """`notes` say how to read the `scores`, and `warnings` which parts could not be scored."""

    scores: tuple[BenchmarkScore, ...]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def to_frame(self) -> "DataFrame":
        """A row for each detector on each part."""
        return frame_of(self.scores)


class _Answer(NamedTuple):
    training: float | None  # its probability
    is_training: bool
    is_conclusive: bool
    is_seen: bool | None


def run_benchmark(
    parts: Sequence[tuple[str, list[BenchmarkCase]]],
    contestants: Mapping[str, Contestant],
    jobs: int | None,
    progress: Progress | None,
) -> Benchmark:
    """Each trace is made once, and detectors with the same features share them."""
    cases = list(dict.fromkeys(case for _, own in parts for case in own))
    calls = [(cases[first : first + 10], contestants) for first in range(0, len(cases), 10)]
    found = run_all(_ask_all, calls, task="Scoring", jobs=jobs, progress=progress)
    answers, scores, warnings = dict(zip(cases, chain(*found), strict=True)), [], []
    for (part, own), name in product(parts, contestants):
        if said := {case: answers[case][name] for case in own if name in answers[case]}:
            scores.append(_score(part, name, said))
        else:
            warnings.append(f"{name} is not scored on the {part}, of which only survey features are public")
    if "timelines" not in dict(parts):
        warnings.append("the timelines are not scored, as they are other people's; name their folder with --timelines")
    notes = (*[_SEEN] * any(each.seen for each in scores), _SIMULATED, _ADAPTING)
    return Benchmark(tuple(scores), notes, tuple(warnings))


def _ask_all(cases: Sequence[BenchmarkCase], contestants: Mapping[str, Contestant]) -> list[dict[str, _Answer]]:
    return [dict(_ask(case, contestants)) for case in cases]


def _ask(case: BenchmarkCase, contestants: Mapping[str, Contestant]) -> Iterator[tuple[str, _Answer]]:
    """The answers of those that can read the case."""
    if isinstance(case.given, Recording):
        (row,) = case.given.windows
        for name, model in ((name, each[0]) for name, each in contestants.items() if not callable(each)):
            needs = (model.needs.feature_set, model.needs.window_s)
            if needs == ("survey", row.end_s) and set(model.detector.features) <= set(row.features):
                yield name, _ask_model(model, case.given, case.tags.family)
        return
    made, computed = case.given(), list[tuple[FeatureSet, Recording]]()
    # Only the samples, as a name could give the label away.
    trace = trace_from_array(made.samples(), rate_hz=made.rate_hz, unit=made.unit)
    for name, contestant in contestants.items():
        if callable(contestant):
            yield name, _ask_function(name, contestant, trace)
            continue
        model, feature_set = contestant
        if not (recording := next((own for each, own in computed if each == feature_set), None)):
            recording = Recording(trace.source, Tags(), extract(trace, feature_set, cover_end=True))
            computed.append((feature_set, recording))
        yield name, _ask_model(model, recording, case.tags.family)


def _ask_model(model: Model, recording: Recording, family: str) -> _Answer:
    said = classify_recording(model, recording)
    seen = {*model.families, *model.part_for(*(each.features for each in recording.windows)).families}
    training = said.probabilities["training"]
    return _Answer(training, said.label == "training", said.label != INCONCLUSIVE, family in seen)


def _ask_function(name: str, function: Function, trace: Trace) -> _Answer:
    try:
        said = function(trace)
    except Exception as error:
        raise InputError(name, f"failed ({type(error).__name__}: {error})", "Mend the function") from error
    if said is None:
        return _Answer(None, False, False, None)
    if not (isinstance(said, Real | np.bool_) and 0 <= float(said) <= 1):
        raise InputError(name, f"returned {said!r:.60}", "Return the probability of training, or None to abstain")
    return _Answer(float(said), float(said) > 0.5, True, None)


def _score(part: str, name: str, answers: Mapping[BenchmarkCase, _Answer]) -> BenchmarkScore:
    trains = np.array([case.tags.label == "training" for case in answers])
    names, family = np.unique([case.tags.family for case in answers], return_inverse=True)
    weights = draw_families(len(names), np.random.default_rng(0))
    scores, called, conclusive, seen = (np.array(each) for each in zip(*answers.values(), strict=True))

    def interval(side: np.ndarray) -> Interval:
        marked, counted = (weights @ np.bincount(family, each, len(names)) for each in (called & side, side))
        return share_interval((marked[counted > 0] / counted[counted > 0])[:, np.newaxis], len(set(family[side])))

    # An abstention with no probability lies at the function's own threshold.
    curve = roc_of(np.nan_to_num(scores.astype(float), nan=0.5)[np.newaxis], trains, family, weights)
    return BenchmarkScore(
        part=part,
        detector=name,
        evidence="measured" if all(isinstance(case.given, Recording) for case in answers) else "simulated",
        training=int(trains.sum()),
        honest=int((~trains).sum()),
        caught=float(called[trains].mean()),
        caught_interval=interval(trains),
        cleared=float((conclusive & ~called)[trains].mean()),
        accused=float(called[~trains].mean()),
        accused_interval=interval(~trains),
        inconclusive=float(np.mean(~conclusive)),
        auc=curve.auc,
        auc_interval=curve.auc_interval,
        seen=None if seen[0] is None else len(set(family[seen])) / len(names),
    )
