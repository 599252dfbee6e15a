"""Work on a labelled corpus: compute its features, and fit and score detectors."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from powersig.api import PathName, check_output, check_range, documented
from powersig.errors import InputError
from powersig.interop import is_reference, load_reference
from powersig.parallel import Progress
from powersig.trace import ReadOptions

if TYPE_CHECKING:
    from powersig.corpus.extraction import FeatureRows
    from powersig.corpus.sources import Inputs
    from powersig.detection.model_file import ModelChoice
    from powersig.evaluation.benchmark import Benchmark, Contestant, Function
    from powersig.evaluation.reproduction import RateStudy
    from powersig.evaluation.scoring import Evaluation
    from powersig.evaluation.training import Training
    from powersig.features.feature_set import FeatureChoice


@documented()
def extract_features(
    inputs: Inputs,
    *,
    feature_set: FeatureChoice | None = None,
    out: PathName | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> FeatureRows:
    """Compute the features of each window.

    By default a probe gets `sub20k`, which `train` fits, and all that the shipped model reads. A meter gets the set
    that `enroll` would choose, or `meter` in a labelled corpus. Every GPU of a log with no label is read.

    Parameters
    ----------
    inputs : path, Trace, DataFrame or list
        Recordings, manifests, feature tables or folders.
    out : file
        Write a feature table, as CSV. That of a labelled corpus keeps its columns, and is itself a corpus.

    Examples
    --------
    >>> len(powersig.extract_features(powersig.simulate("full").trace, feature_set="survey").rows[0].features)
    25
    """
    from powersig.corpus.extraction import (
        choose_feature_set,
        extract_sources,
        feature_rows,
        meter_set_of,
        write_feature_table,
    )
    from powersig.corpus.sources import open_sources, protect_inputs
    from powersig.features.feature_set import features_of
    from powersig.features.registry import DEFAULT_SETS, PROBE_TABLE_SET, get_feature_set

    chosen = None if feature_set is None else get_feature_set(feature_set)
    sources = open_sources(inputs, options or ReadOptions(), feature_set=chosen)
    if out is not None:
        protect_inputs(out, sources)
    check_output(out)
    chosen = choose_feature_set(sources, chosen, window_s)
    needed, cover_end = features_of(chosen.columns), False
    if feature_set is None and chosen in DEFAULT_SETS.values() and not any(source.table for source in sources):
        # A corpus is cut as `train` cuts it, and any other recording as `classify` or `enroll` does.
        is_corpus = any(each.tags.label for own in sources for each in own.entries)
        if chosen.front_end.sensor == "probe":
            chosen, cover_end = PROBE_TABLE_SET, not is_corpus
        elif not is_corpus:
            chosen = meter_set_of(sources) or chosen
    found = extract_sources(
        sources, chosen, needed=needed, hop_s=hop_s, cover_end=cover_end, all_devices=True, jobs=jobs, progress=progress
    )
    result = feature_rows(found, chosen)
    if out is not None and result.rows:
        write_feature_table(out, found.recordings, chosen)
    return result


@documented()
def train(
    corpora: Inputs | None = None,
    *,
    out: PathName | None = None,
    recipe: object = None,
    feature_set: FeatureChoice | None = None,
    harden: bool = False,
    rescue: bool | None = None,
    waveforms: Inputs | None = None,
    device: str | None = None,
    probe: str | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Training:
    """Fit a model to a labelled corpus. Its card holds its error rates on genuine work of held-out families.

    The features are by default a table's, with your own columns; `sub20k` for probes; and `meter` for meters.

    Parameters
    ----------
    out : file
        Where to write the model.
    harden : bool
        Also learn from the corpus's evasions.
    rescue : bool
        The rule for diluted LoRA. Default: with the default recipe, where the features allow it.
    waveforms : path or list
        Fit a second part to this large corpus alone, which then judges recordings.
        It holds recordings or `survey+structure` rows. The part's own card is the card's `waveform`.
    device, probe : str
        The corpus's hardware, so that `verify` can tell when a declaration names another.

    Examples
    --------
    >>> powersig.train(recipe="baseline", shuffles=1, jobs=1).model.evidence
    'measured'
    """
    from powersig.corpus.dataset import load_corpus
    from powersig.corpus.sources import EMBEDDED_HARDWARE
    from powersig.detection.model_file import save_model
    from powersig.evaluation.protocol import Protocol
    from powersig.evaluation.training import WAVEFORM_SET, fit_model, with_waveform_part
    from powersig.features.registry import base_name
    from powersig.features.survey import SURVEY

    load = partial(
        load_corpus, evasions=harden, outputs=[out], hop_s=hop_s, options=options, jobs=jobs, progress=progress
    )
    corpus = load(corpora, feature_set, rescue=bool(rescue), structure=waveforms is None, window_s=window_s)
    dataset, chosen = corpus.dataset, corpus.feature_set
    if waveforms is not None and base_name(chosen.name) != SURVEY.name:
        raise InputError("--waveforms", f"goes with the survey features, not with {chosen.name}", "Add --set survey")
    if harden and dataset.genuine.all():
        raise InputError(dataset.name, "holds no evasion to harden on", "Add some, or leave out --harden")
    check_output(out, kind="model")
    known = EMBEDDED_HARDWARE if corpora is None else {}
    hardware = {"device": device or known.get("device"), "probe": probe or known.get("probe")}
    protocol = Protocol(folds, shuffles, seed, jobs, progress)
    result = fit_model(corpus, recipe, protocol, hardware=hardware, rescue=rescue, to_save=out is not None)
    if waveforms is not None:
        result = with_waveform_part(result, load(waveforms, WAVEFORM_SET, window_s=chosen.window_s), protocol)
    if out is not None:
        save_model(result.model, out)
    return result


@documented()
def evaluate(
    corpora: Inputs | None = None,
    *,
    model: ModelChoice = None,
    recipe: object = None,
    compare: object = None,
    feature_set: FeatureChoice | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    control: bool = True,
    out: PathName | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Score a recipe on families that it has not seen, beside a plain baseline and the paper's figures.

    Parameters
    ----------
    model : file or Model
        Score this model as it is, and fit nothing.
    compare : str or classifier
        Run a second recipe on the same folds.
    out : folder
        Save plots, folds and predictions here.

    Examples
    --------
    >>> powersig.evaluate(recipe="baseline", shuffles=1, jobs=1).accuracy > 0.8
    True
    """
    from powersig.corpus.dataset import load_corpus
    from powersig.detection.model import inputs_of
    from powersig.detection.model_file import open_model
    from powersig.detection.recipes import get_recipe
    from powersig.evaluation.protocol import Protocol
    from powersig.evaluation.scoring import cross_validate, score_model

    loaded = None
    if model is not None:
        refuse_with_model(recipe=recipe, compare=compare, folds=folds, shuffles=shuffles, window=window_s)
        loaded, feature_set = open_model(model, feature_set)
        window_s = feature_set.window_s
    corpus = load_corpus(
        corpora,
        feature_set,
        purpose=None if loaded is None else partial(inputs_of, loaded),
        structure=loaded is None,
        outputs=() if out is None else [Path(out, name) for name in ("predictions.csv", "folds.csv")],
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    if loaded is not None:
        result = score_model(corpus, loaded)
    else:
        chosen = corpus.feature_set
        validation = Protocol(folds, shuffles, seed, jobs, progress).over(corpus.dataset, chosen.columns)
        own, rival = get_recipe(recipe, chosen, seed), None if compare is None else get_recipe(compare, chosen, seed)
        result = cross_validate(corpus, validation, own, rival=rival, control_seed=seed if control else None)
    if out is not None:
        from powersig.report.studies import save_evaluation

        save_evaluation(result, out)
    return result


def refuse_with_model(**fitting: object) -> None:
    """Refuse any of these options that is set."""
    for option in (
        name.replace("_", "-") for name, value in fitting.items() if value is not None and value is not False
    ):
        raise InputError(
            f"--{option}", "has no meaning with --model, which is scored as it is", "Leave out one of them"
        )


@documented()
def evaluate_rates(
    corpora: Inputs | None,
    rates_hz: Iterable[float],
    *,
    recipe: object = None,
    feature_set: FeatureChoice | None = None,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    control: bool = True,
    out: PathName | None = None,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RateStudy:
    """Decimate a corpus of recordings to each rate, and cross-validate on the same folds at all of them.

    `feature_set` is used from 38 kS/s up, and features made for the rate below that.

    Parameters
    ----------
    rates_hz : list of float
        Samples per second, from 0.5 up.
    out : folder
        Save the table and the plot here.

    Examples
    --------
    >>> made = powersig.simulate_corpus("two", workloads=["prefill", "full"], families=["phi4", "yi9b"], captures=1)
    >>> len(powersig.evaluate_rates(made.path, [38_000, 1000], folds=2, shuffles=1).rates)
    2
    """
    from powersig.corpus.rates import NEEDS_RECORDINGS, in_common, load_at_rates, sets_for_rates
    from powersig.corpus.sources import open_sources
    from powersig.detection.recipes import get_recipe
    from powersig.dsp.health import METER_MIN_RATE_HZ
    from powersig.evaluation.protocol import Protocol
    from powersig.evaluation.reproduction import study_rates

    rates = sorted({float(rate_hz) for rate_hz in rates_hz}, reverse=True)
    if not rates:
        raise InputError("--rates", "names no rate", "Give samples per second, as in 200000,38000,1000,10")
    for rate_hz in rates:
        check_range("--rates", rate_hz, METER_MIN_RATE_HZ)
    sources = [] if corpora is None else open_sources(corpora, options or ReadOptions(), labelled=True)
    if not sources:
        raise InputError("--rates", "needs recordings, and the embedded measurements are features", NEEDS_RECORDINGS)
    if tables := [source.name for source in sources if source.table is not None]:
        raise InputError(tables[0], "is a feature table, which has no samples to decimate", NEEDS_RECORDINGS)
    common = in_common(sources, rates)
    sets = sets_for_rates(rates, common, feature_set, window_s, hop_s)
    get_recipe(recipe, sets[rates[0]], seed)  # an unknown one is refused before the long part
    corpus = load_at_rates(sources, sets, common, hop_s=hop_s, jobs=jobs, progress=progress)
    study = study_rates(corpus, recipe, Protocol(folds, shuffles, seed, jobs, progress), control=control)
    if out is not None:
        from powersig.report.studies import save_rate_study

        save_rate_study(study, out)
    return study


@documented()
def benchmark(
    detectors: Sequence[ModelChoice | Function] | Mapping[str, ModelChoice | Function] | ModelChoice | Function = (),
    *,
    timelines: PathName | None = None,
    recordings: int = 1000,
    feature_set: FeatureChoice | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Benchmark:
    """Score your detectors beside the shipped one, on measured rows, the sweep, known attacks and timelines.

    Parameters
    ----------
    detectors : path, Model, callable, list or dict
        Model files, `shipped`, or file.py:name of functions that take a trace.
        A function gives the probability of training, or None to abstain. A dict gives the detectors names.
    timelines : folder
        Real kernel timelines, with index.csv.
    recordings : int
        The size of the sweep. Fewer are quicker.

    Examples
    --------
    >>> powersig.benchmark({"undecided": lambda trace: 0.5}).to_frame()  # doctest: +SKIP
    """
    from powersig.corpus.sources import list_timelines
    from powersig.evaluation.benchmark import benchmark_parts, run_benchmark

    check_range("--recordings", recordings, 10, 100_000)
    if not isinstance(detectors, Mapping):
        listed: Sequence[Any] = detectors if isinstance(detectors, list | tuple) else [detectors]
        detectors = {_detector_name(each, number): each for number, each in enumerate(listed, 1) if each is not None}
    contestants = {"shipped": _contestant(None, None)}
    contestants |= {name: _contestant(each, feature_set) for name, each in detectors.items()}
    listing = [] if timelines is None else list_timelines(Path(timelines), None, None)
    return run_benchmark(list(benchmark_parts(recordings, listing)), contestants, jobs, progress)


def _detector_name(detector: object, number: int) -> str:
    return os.fspath(detector) if isinstance(detector, str | os.PathLike) else f"detector {number}"


def _contestant(detector: ModelChoice | Function, feature_set: FeatureChoice | None) -> Contestant:
    from powersig.detection.model import Model
    from powersig.detection.model_file import open_model
    from powersig.features.joined import OWN_COLUMNS, members

    given = detector
    if isinstance(detector, str) and is_reference(detector) and not Path(detector).exists():
        given = load_reference(detector)  # type: ignore[assignment]
    if callable(given):
        return given
    if not isinstance(given, Model | str | os.PathLike | None):
        raise InputError(str(detector)[:60], "is no detector", "Give a model, or a function that takes a Trace")
    model, chosen = open_model(given, feature_set)
    if model.needs.sensor != "probe":
        mend = "The benchmark is of probes: name a probe's"
        raise InputError(_detector_name(detector, 1), "is a model for meters", mend)
    if OWN_COLUMNS in chosen.name.split("+"):
        cause = f"learnt from a table's own columns ({', '.join(members(chosen)[-1].names[:5])})"
        raise InputError(_detector_name(detector, 1), cause, "Compute them in a FeatureSet, and fit on that")
    return model, chosen
