"""`redteam`: how much of each evasion is caught by detectors that have not seen it."""

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import Inputs
from powersig.detection.recipes import WAVEFORM_RECIPE
from powersig.errors import InputError
from powersig.evaluation.training import WAVEFORM_SET
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.redteam.scoring import RedTeaming, score_evasions
from powersig.trace import ReadOptions


def red_team(
    corpora: Inputs | None = None,
    *,
    recipe: object = None,
    feature_set: str | FeatureSet | None = None,
    by_kind: bool = False,
    waveforms: bool = False,
    folds: int | None = None,
    shuffles: int | None = None,
    seed: int = 0,
    window_s: float | None = None,
    hop_s: float | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> RedTeaming:
    """Score the evasions in labelled corpora, by default the embedded measurements, holding out strategy and family.

    A recording is an evasion if its `kind` is `evasion`, and `strategy` names it. `by_kind` holds out whole kinds of
    strategy. `waveforms` scores what `train` would fit as a waveform part: `boosted`, on the `structure` features.
    """
    if waveforms:
        if feature_set is not None:
            raise InputError("--set", "does not go with --waveforms, which has its own features", "Leave it out")
        recipe, feature_set = WAVEFORM_RECIPE if recipe is None else recipe, WAVEFORM_SET
    corpus = load_corpus(
        corpora,
        feature_set,
        evasions=True,
        rescue=not waveforms,
        window_s=window_s,
        hop_s=hop_s,
        options=options,
        jobs=jobs,
        progress=progress,
    )
    overlap = corpus.feature_set.window_s / hop_s if hop_s else 1.0
    return score_evasions(
        corpus,
        recipe,
        folds=folds,
        shuffles=shuffles,
        seed=seed,
        overlap=overlap,
        by_kind=by_kind,
        jobs=jobs,
        progress=progress,
    )
