"""The paper's classification and decimation study on a corpus, and what that corpus cannot answer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.extraction import extract_sources
from powersig.corpus.sources import open_sources
from powersig.corpus.study_corpus import StudyCorpus
from powersig.detection.recipes import DEFAULT_RECIPE, get_recipe
from powersig.evaluation.assessment import cross_validate
from powersig.evaluation.intervals import Interval
from powersig.evaluation.parity import Parity, compare_features
from powersig.evaluation.protocol import Protocol
from powersig.evaluation.published import PAPER, PAPER_EVASIONS
from powersig.evaluation.rates import PAPER_ACCURACY, PAPER_FASTEST_HZ, PAPER_SLOWEST_HZ
from powersig.features.survey import SURVEY
from powersig.trace import ReadOptions, format_rate

RECIPES = {"paper": "forest", "powersig": DEFAULT_RECIPE}
PUBLISHED = {**PAPER, "least_accuracy": PAPER_ACCURACY, "down_to_hz": PAPER_SLOWEST_HZ, "evasions": PAPER_EVASIONS}
_PAPER_TRACES = 930
_OWN_CHOICES = (
    "The paper does not give its band edges, thresholds, forest settings, eighth temporal feature or rescue statistic. "
    "Those are powersig's choices, so its recipe is followed here only as far as it was described."
)


@dataclass(frozen=True)
class Result:
    """One recipe at one rate, on held-out families. `false_alarms` is the share of other work that got each label."""

    recipe: str
    feature_set: str
    rate_hz: float | None
    accuracy: float
    macro_f1: float
    recall: Mapping[str, float]
    false_alarms: Mapping[str, float]
    intervals: Mapping[str, Interval]


def score_study(study: StudyCorpus, protocol: Protocol) -> tuple[dict[str, tuple[Result, ...]], int, list[str]]:
    """The unhardened results of each of the `RECIPES`, fastest rate first; the number of shuffles; and the notes."""
    results: dict[str, tuple[Result, ...]] = dict.fromkeys(RECIPES, ())
    notes = [_OWN_CHOICES, *study.notes]
    for rate_hz, corpora in study.by_rate.items():
        for (name, recipe), own in zip(RECIPES.items(), corpora, strict=True):
            validation = protocol.over(own.dataset.select(own.dataset.genuine), own.feature_set.columns)
            e = cross_validate(own, validation, get_recipe(recipe, own.feature_set, protocol.seed), baseline=False)
            results[name] += (
                Result(recipe, e.feature_set, rate_hz, e.accuracy, e.macro_f1, e.recall, e.false_alarms, e.intervals),
            )
            notes += e.notes
    return results, len(validation.plan), notes


def parity_with_embedded(study: StudyCorpus) -> Parity | None:
    """Hold the study's `survey` features against the embedded rows of the same captures, if it has any."""
    embedded = extract_sources(open_sources(EMBEDDED_TABLES[0], ReadOptions()), SURVEY, needed=SURVEY.names)
    return compare_features(study.survey, embedded.recordings)


def unanswered(study: StudyCorpus, parity: Parity | None) -> Iterator[str]:
    """Where the study falls short of the paper's."""
    rate_hz, (corpus, _) = next(iter(study.by_rate.items()))
    dataset = corpus.dataset
    if dataset.evidence != "measured":
        yield "The corpus is simulated, wholly or in part, so no figure here confirms or refutes the paper."
    if (count := int(dataset.genuine.sum())) < _PAPER_TRACES:
        yield f"The paper scores {_PAPER_TRACES} genuine traces, and this corpus has {count}."
    if not corpus.feature_set.name.startswith("paper"):
        yield f"The paper's features need a probe's samples. Its forests run on the {corpus.feature_set.name} features."
    if len(study.by_rate) == 1:
        yield "The decimation study needs a probe's samples at more than 38 kS/s."
    elif rate_hz and rate_hz < 0.99 * PAPER_FASTEST_HZ:
        yield f"The recordings have {format_rate(rate_hz)}, so the paper's higher rates and bands cannot be tried."
    if absent := [name for name in PAPER_EVASIONS if name not in dataset.strategies]:
        yield f"The corpus has no {', '.join(absent)}."
    if parity is None:
        yield "The extractor can be checked only on the public dataset's own waveforms; see `powersig fetch`."
