"""`evaluate --rates`: the paper's decimation study, continued down to the rates of power meters."""

import math
import os
from collections.abc import Iterable

from powersig.corpus.rates import NEEDS_RECORDINGS, in_common, load_at_rates, sets_for_rates
from powersig.corpus.sources import Inputs, InputSource, open_sources
from powersig.detection.recipes import get_recipe
from powersig.dsp.health import METER_MIN_RATE_HZ
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.reproduction import RateStudy, study_rates
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.trace import ReadOptions


def evaluate_rates(
    corpora: Inputs | None,
    rates_hz: Iterable[float],
    *,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    control: bool = True,
    out: str | os.PathLike[str] | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RateStudy:
    """Decimate a corpus of recordings to each rate, and cross-validate on the same folds of families at all of them.

    `feature_set` is used from 38 kS/s up, and features made for the rate below that. `out` names a folder for the
    table and the plot. The other arguments are those of `evaluate`.
    """
    rates = _checked(rates_hz)
    sources = _recorded(corpora, options or ReadOptions())
    common = in_common(sources, rates)
    sets = sets_for_rates(rates, common, feature_set, window_s, hop_s)
    get_recipe(recipe, sets[rates[0]], seed)  # an unknown one is refused before the long part
    corpus = load_at_rates(sources, sets, common, hop_s=hop_s, jobs=jobs, progress=progress)
    study = study_rates(corpus, recipe, Protocol(folds, shuffles, seed, jobs, progress), control=control)
    if out is not None:
        from powersig.report.studies import save_rate_study

        save_rate_study(study, out)
    return study


def _checked(rates_hz: Iterable[float]) -> list[float]:
    """The rates, each once, fastest first."""
    rates = sorted({float(rate_hz) for rate_hz in rates_hz}, reverse=True)
    if not rates:
        raise InputError("--rates", "names no rate", "Give samples per second, as in 200000,38000,1000,10")
    for rate_hz in rates:
        if not METER_MIN_RATE_HZ <= rate_hz < math.inf:
            raise InputError("--rates", f"{rate_hz:g} is out of range", "Give samples per second, from 0.5 up")
    return rates


def _recorded(corpora: Inputs | None, options: ReadOptions) -> list[InputSource]:
    """Open corpora that hold samples."""
    sources = [] if corpora is None else open_sources(corpora, options, labelled=True)
    if not sources:
        raise InputError("--rates", "needs recordings, and the embedded measurements are features", NEEDS_RECORDINGS)
    for source in sources:
        if source.table is not None:
            raise InputError(source.name, "is a feature table, which has no samples to decimate", NEEDS_RECORDINGS)
    return sources
