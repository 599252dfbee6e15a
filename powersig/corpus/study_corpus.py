"""Bring any corpus into the form that `reproduce` scores: features for two recipes, at each rate that it allows."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from powersig.corpus.at_rates import read_at_rates
from powersig.corpus.dataset import build_dataset
from powersig.corpus.fetched import FetchedFolder
from powersig.corpus.loading import LabelledCorpus, base_names, columns_with_rescue, load_corpus
from powersig.corpus.multirate import suits_probe_sets
from powersig.corpus.records import Entry, Recording
from powersig.corpus.route import open_entry
from powersig.corpus.sources import open_sources
from powersig.corpus.study import study_sets
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.survey import SURVEY, ZERO_BIN_FEATURES
from powersig.parallel import Progress
from powersig.trace import ReadOptions


@dataclass(frozen=True)
class StudyCorpus:
    """`by_rate` holds the corpus for the paper's recipe and for powersig's, fastest first. A table has no rate.

    `survey` holds the features that can be compared with the embedded rows, and `notes` the limits of that.
    """

    by_rate: dict[float | None, tuple[LabelledCorpus, LabelledCorpus]]
    survey: Sequence[Recording]
    notes: tuple[str, ...] = ()


def open_study(
    corpus: str | os.PathLike[str] | None, options: ReadOptions, jobs: int | None, progress: Progress | None
) -> StudyCorpus:
    """A folder that `fetch` filled has the features of its originals. Other recordings are decimated here."""
    if corpus is not None and (done := (folder := FetchedFolder(Path(corpus))).done()):
        kept = [folder.read(*each) for each in done]
        if len(rates := {each.rate_hz for each in kept}) > 1:
            raise InputError(corpus, "holds originals of several rates", "Fetch it anew")
        study = _assemble(os.fspath(corpus), study_sets(rates.pop()), [each.recordings for each in kept], ())
        if earlier := sum(each.survey_version != SURVEY.version for each in kept):
            note = (
                f"{earlier} of {len(kept)} traces were fetched with survey version 1, which leaves 0 Hz out of "
                f"{', '.join(ZERO_BIN_FEATURES)}. Those differ from the embedded rows; no score depends on them."
            )
            return replace(study, notes=(note,))
        return study
    entries = () if corpus is None else open_sources(corpus, options, labelled=True)[0].entries
    if corpus is None or (rate_hz := _common_rate(entries)) is None:
        found = load_corpus(corpus, None, evasions=True, rescue=True, options=options, jobs=jobs, progress=progress)
        return StudyCorpus({None: (found, found)}, ())
    sets = study_sets(rate_hz)
    return _assemble(os.fspath(corpus), sets, *read_at_rates(entries, sets, jobs=jobs, progress=progress))


def _common_rate(entries: Sequence[Entry]) -> float | None:
    """The rate of the slowest recording. None unless all are a probe's."""
    rates = []
    for entry in entries:
        with suppress(InputError):  # it is reported when its turn comes
            trace = open_entry(entry, Path.cwd())
            if not suits_probe_sets(trace, trace.rate_hz):
                return None
            rates.append(trace.rate_hz)
    return min(rates, default=None)


def _assemble(
    name: str,
    sets: Sequence[tuple[float, FeatureSet]],
    read: Sequence[Sequence[Recording]],
    errors: tuple[InputError, ...],
) -> StudyCorpus:
    def labelled(place: int) -> LabelledCorpus:
        chosen, recordings = sets[place][1], [each[place] for each in read]
        dataset, notes = build_dataset(name, recordings, columns_with_rescue(chosen), evasions=True)
        warnings = (*(f"{each.source}: {warning}" for each in recordings for warning in each.warnings), *notes)
        return LabelledCorpus(dataset, chosen, base_names([name]), warnings, errors)

    by_rate: dict[float | None, tuple[LabelledCorpus, LabelledCorpus]]
    by_rate = {sets[place][0]: (labelled(place), labelled(place + 1)) for place in range(1, len(sets), 2)}
    return StudyCorpus(by_rate, [each[0] for each in read])
