"""`benchmark`: score detectors side by side on all that powersig can test them with."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from powersig.corpus.sources import list_timelines
from powersig.detection.model import Model
from powersig.detection.model_file import ModelChoice, open_model
from powersig.errors import InputError
from powersig.evaluation.benchmark import (
    SWEEP_RECORDINGS,
    Benchmark,
    Contestant,
    Function,
    benchmark_parts,
    run_benchmark,
)
from powersig.features.feature_set import FeatureSet
from powersig.interop import is_reference, load_reference
from powersig.parallel import Progress

_FEWEST, _MOST = 10, 100_000


def benchmark(
    detectors: Sequence[ModelChoice | Function] | Mapping[str, ModelChoice | Function] | ModelChoice | Function = (),
    *,
    timelines: str | os.PathLike[str] | None = None,
    recordings: int = SWEEP_RECORDINGS,
    feature_set: str | FeatureSet | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """Score the shipped model and any `detectors` on measured rows, the sweep, the known attacks and `timelines`.

    A detector is a model, its file, or a function from a `Trace` to the probability of training, or to None if it
    abstains; `file.py:name` names one. A mapping gives them names. `feature_set` is for models of a researcher's own.
    """
    if not _FEWEST <= recordings <= _MOST:
        raise InputError("--recordings", f"{recordings} is out of range", f"Give {_FEWEST} to {_MOST:,}")
    if not isinstance(detectors, Mapping):
        listed: Sequence[Any] = detectors if isinstance(detectors, list | tuple) else [detectors]
        detectors = {_name(each, number): each for number, each in enumerate(listed, 1) if each is not None}
    contestants = {"shipped": _opened(None, None)} | {k: _opened(each, feature_set) for k, each in detectors.items()}
    listing = [] if timelines is None else list_timelines(Path(timelines), None, None)
    return run_benchmark(list(benchmark_parts(recordings, listing)), contestants, jobs, progress)


def _name(detector: object, number: int) -> str:
    return os.fspath(detector) if isinstance(detector, str | os.PathLike) else f"detector {number}"


def _opened(detector: ModelChoice | Function, feature_set: str | FeatureSet | None) -> Contestant:
    given = detector
    if isinstance(detector, str) and is_reference(detector) and not Path(detector).exists():
        given = load_reference(detector)  # type: ignore[assignment]
    if callable(given):
        return given
    if not isinstance(given, Model | str | os.PathLike | None):
        raise InputError(str(detector)[:60], "is no detector", "Give a model, or a function that takes a Trace")
    model, chosen = open_model(given, feature_set)
    if model.needs.sensor != "probe":
        raise InputError(_name(detector, 1), "is a model for meters", "The benchmark is of probes: name a probe's")
    return model, chosen
