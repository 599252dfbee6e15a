"""`train`: fit a model, and put its cross-validated error rates on its card."""

import os
from functools import partial

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EMBEDDED_HARDWARE, Inputs
from powersig.detection.model_file import MODEL_FILE, save_model
from powersig.errors import InputError
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.training import WAVEFORM_SET, Training, fit_model, with_waveform_part
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import base_name
from powersig.features.survey import SURVEY
from powersig.parallel import Progress
from powersig.trace import ReadOptions


def train(
    corpora: Inputs | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    harden: bool = False,
    rescue: bool = False,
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
    """Fit a model to labelled corpora, by default the embedded measurements, and save it to `out`.

    `feature_set` defaults to that of a feature table, to `sub20k` for probes and to `meter` for meters. Evasions
    are left out unless `harden` is set, and the card scores genuine work either way. `rescue` adds the rescue rule.
    `device` and `probe` name the hardware of the corpus, so that `verify` can tell when a declaration names another.

    With `waveforms`, a large corpus of recordings or of `survey+structure` rows, the model gets a second part that is
    fitted on those alone and judges recordings. Its own card is the card's `waveform`.
    """
    load = partial(
        load_corpus, evasions=harden, outputs=[out], hop_s=hop_s, options=options, jobs=jobs, progress=progress
    )
    corpus = load(corpora, feature_set, rescue=rescue, window_s=window_s)
    dataset, chosen = corpus.dataset, corpus.feature_set
    if waveforms is not None and base_name(chosen.name) != SURVEY.name:
        raise InputError("--waveforms", f"goes with the survey features, not with {chosen.name}", "Add --set survey")
    if harden and dataset.genuine.all():
        raise InputError(dataset.name, "holds no evasion to harden on", "Add some, or leave out --harden")
    if out is not None:
        MODEL_FILE.check_target(out)
    known = EMBEDDED_HARDWARE if corpora is None else {}
    hardware = {"device": device or known.get("device"), "probe": probe or known.get("probe")}
    protocol = Protocol(folds, shuffles, seed, jobs, progress)
    result = fit_model(corpus, recipe, protocol, hardware=hardware, rescue=rescue, to_save=out is not None)
    if waveforms is not None:
        result = with_waveform_part(result, load(waveforms, WAVEFORM_SET, window_s=chosen.window_s), protocol)
    if out is not None:
        save_model(result.model, out)
    return result
