"""A corpus at several sample rates, from one reading of each file. Each rate is a decimated copy.

`evaluate --rates` names its rates. `reproduce` takes the paper's, from recordings or from the folder that `fetch` fills
while it has each original.
"""

import heapq
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from powersig.corpus.cache import decode_recording, encode_recording, open_cache
from powersig.corpus.dataset import (
    Dataset,
    LabelledCorpus,
    base_names,
    build_dataset,
    columns_with_rescue,
    load_corpus,
    refuse_copies,
)
from powersig.corpus.extraction import CHOOSE_ONE, compute_entries, warnings_of, write_feature_table
from powersig.corpus.records import TAG_COLUMNS, Entry, Recording, open_devices, open_each, open_entry, tags_from_name
from powersig.corpus.sources import EMBEDDED_HARDWARE, SIMULATED_TABLES, InputSource, open_sources
from powersig.dsp.copies import decimated, is_own_rate
from powersig.dsp.front_end import FrontEnd, SlidingWindows, Window, check_hop
from powersig.errors import InputError
from powersig.features.extract import Extractor, WindowFeatures, Windowing
from powersig.features.feature_set import FeatureChoice, FeatureSet
from powersig.features.joined import with_all_columns
from powersig.features.paper import PAPER, slow_features
from powersig.features.registry import DEFAULT_SETS, get_feature_set
from powersig.features.rescue_rules import with_dips
from powersig.features.survey import SUB20K, SURVEY, SURVEY_1, ZERO_BIN_FEATURES
from powersig.formats import write_table, write_trace
from powersig.formats.files import atomic_write, reading
from powersig.formats.opening import only_device
from powersig.parallel import Progress
from powersig.trace import PROBE_MIN_RATE_HZ, ReadOptions, Trace, format_rate

SetsAtRates = Sequence[tuple[float, FeatureSet]]

NEEDS_RECORDINGS = "Name a manifest or a folder of recordings; `powersig simulate corpus` writes one"
_LEFT_OVER = ("too-short", "gaps")
_FETCHED_VERSION = 1
H200_RATE_HZ = 9_765_625.0
# The paper gives only the ends of its decimation study. Steps of four lead from one to the other.
_RATES_HZ = tuple(H200_RATE_HZ / 4**step for step in range(5))


@dataclass(frozen=True)
class CommonTraits:
    """What some recordings have in common. All come from the same kind of sensor as the `first`."""

    first: Trace
    level: bool
    at_own_rate: frozenset[float]


@dataclass(frozen=True)
class RateCorpus:
    """The same recordings at each rate, fastest first."""

    by_rate: Mapping[float, LabelledCorpus]
    common: CommonTraits


def suits_probe_sets(trace: Trace, rate_hz: float) -> bool:
    """Whether the probe's feature sets accept a trace at this rate."""
    return trace.sensor == "probe" and rate_hz >= PROBE_MIN_RATE_HZ


def in_common(sources: Sequence[InputSource], rates: Sequence[float]) -> CommonTraits:
    """Open every recording before the long work starts, to refuse at once what cannot be done."""
    entries = [entry for source in sources for entry in source.entries]
    if not entries:
        raise InputError("corpora", "has no recording", NEEDS_RECORDINGS)
    traces = open_each(entries)
    first = next(traces, None) or open_entry(entries[-1], Path.cwd())  # which says why none can be opened
    level, at_own_rate = True, frozenset(rates)
    for trace in chain([first], traces):
        if rates[0] > trace.rate_hz and not is_own_rate(trace, rates[0]):
            cause = f"was recorded at {format_rate(trace.rate_hz)}, and --rates asks for {format_rate(rates[0])}"
            raise InputError(trace.source, cause, f"Give rates up to {trace.rate_hz:.10g}")
        if trace.sensor != first.sensor:
            cause = f"comes from a {trace.sensor}, and {first.source} from a {first.sensor}"
            raise InputError(trace.source, cause, "Study one kind of sensor at a time")
        level = level and (trace.sensor == "meter" or trace.coupling == "dc")
        at_own_rate = frozenset(rate_hz for rate_hz in at_own_rate if is_own_rate(trace, rate_hz))
    return CommonTraits(first, level, at_own_rate)


def sets_for_rates(
    rates: Sequence[float],
    common: CommonTraits,
    choice: FeatureChoice | None,
    window_s: float | None,
    hop_s: float | None,
) -> dict[float, FeatureSet]:
    """The chosen set, by default the sensor's, at the rates that suit it, and `slow` features at the others."""
    chosen = DEFAULT_SETS[common.first.sensor] if choice is None else with_all_columns(get_feature_set(choice))
    if choice is not None and not (chosen.front_end.sensor == "probe" and suits_probe_sets(common.first, rates[0])):
        cause = f"{chosen.name} would be used at none of these rates"
        raise InputError("--set", cause, "Leave it out: it names the probe features for 38 kS/s and more")
    if window_s is not None and not 0 < window_s < math.inf:
        raise InputError("--window", f"{window_s:g} is not a length", "Give seconds, above 0")
    length_s = window_s or chosen.window_s
    sets = {
        rate_hz: chosen.with_window(length_s)
        if suits_probe_sets(common.first, rate_hz)
        else slow_features(rate_hz, length_s, level=common.level)
        for rate_hz in rates
    }
    check_hop(sets[rates[0]].front_end, length_s, hop_s)
    return sets


def load_at_rates(
    sources: Sequence[InputSource],
    sets: Mapping[float, FeatureSet],
    common: CommonTraits,
    *,
    hop_s: float | None,
    jobs: int | None,
    progress: Progress | None,
) -> RateCorpus:
    """Compute each of some `sets_for_rates` at its rate, and keep the recordings that are usable at all of them."""
    entries = [entry for source in sources for entry in source.entries]
    read, errors = _read_at_rates(entries, list(sets.items()), hop_s, jobs, progress)
    name, names = ", ".join(source.name for source in sources), base_names(source.name for source in sources)
    # Where one rate has no healthy window, that copy stands in for all, and is left out with its reason.
    unusable = [next((c for c in copies if all(window.problem for window in c.windows)), None) for copies in read]
    datasets, set_aside = dict[float, Dataset](), list[str]()
    for place, (rate_hz, chosen) in enumerate(sets.items()):
        recordings = [lost or copies[place] for lost, copies in zip(unusable, read, strict=True)]
        datasets[rate_hz], notes = build_dataset(name, recordings, chosen.columns)
        set_aside += notes
        if not np.array_equal(datasets[rate_hz].sources, datasets[max(sets)].sources):
            cause = f"has other usable recordings at {format_rate(rate_hz)} than at the fastest rate"
            raise InputError(name, cause, "Check that the columns of --set are defined for every recording")
    warnings = (*warnings_of(sources, (copies[0] for copies in read)), *dict.fromkeys(set_aside))
    by_rate = {each: LabelledCorpus(datasets[each], sets[each], names, warnings, errors) for each in sets}
    return RateCorpus(by_rate, common)


def _read_at_rates(
    entries: Sequence[Entry], sets: SetsAtRates, hop_s: float | None, jobs: int | None, progress: Progress | None
) -> tuple[list[list[Recording]], tuple[InputError, ...]]:
    """For each entry that can be read a recording for each set, and the errors of the others. One at least has to."""
    cache = open_cache([each for _, each in sets], "at rates", [rate_hz for rate_hz, _ in sets], hop_s)
    compute = partial(extract_at_rates, sets=sets, hop_s=hop_s)
    outcomes = compute_entries(compute, entries, cache, task="Decimating", jobs=jobs, progress=progress)
    errors = tuple(each for each in outcomes if isinstance(each, InputError))
    if len(errors) == len(outcomes):
        raise errors[0]
    for entry, copies in zip(entries, outcomes, strict=True):
        if isinstance(copies, list) and any(note.devices for note in copies[0].notes):
            only_device(open_devices(replace(entry, device=""), Path.cwd()), CHOOSE_ONE)
    read = [each for each in outcomes if not isinstance(each, InputError)]
    refuse_copies(copies[0] for copies in read)
    return read, errors


def extract_at_rates(entry: Entry, trace: Trace, *, sets: SetsAtRates, hop_s: float | None = None) -> list[Recording]:
    """Compute each set at its rate. A stretch that is unhealthy as it was recorded is marked so at every rate."""
    window_s = sets[0][1].window_s
    *copies, original = decimated(trace, [*(rate_hz for rate_hz, _ in sets), None])
    streams: list[Iterable[WindowFeatures | Window]] = [
        Extractor(copy, Windowing(each, hop_s))
        if suits_probe_sets(trace, rate_hz)
        else Extractor(replace(copy, sensor="meter"), _slowly(each, copy.rate_hz, hop_s))
        for copy, (rate_hz, each) in zip(copies, sets, strict=True)
    ]
    if suits_probe_sets(trace, trace.rate_hz):
        # A long window is checked in equal parts, which keeps memory small.
        part_s = window_s / math.ceil(window_s / SUB20K.window_s)
        streams.append(SlidingWindows(original, SUB20K.front_end, window_s=part_s, cover_end=hop_s is not None))
    else:
        slow = FrontEnd("meter", original.rate_hz)
        streams.append(SlidingWindows(replace(original, sensor="meter"), slow, window_s=window_s))
    found: list[list[WindowFeatures]] = [[] for _ in sets]
    faults, notes = [], Counter[str]()
    # Taking windows in the order of time keeps the copies abreast, and so what waits between them small.
    numbered = (zip(repeat(n), stream) for n, stream in enumerate(streams))
    for n, window in heapq.merge(*numbered, key=lambda item: item[1].end_s):
        if isinstance(window, WindowFeatures):
            found[n].append(window)
            continue
        notes.update(window.notes)
        if window.problem and window.problem.kind not in _LEFT_OVER:
            faults.append(Window(window.start_s, window.end_s, problem=window.problem))
    warnings = (*trace.warnings, *(f"{count} windows: {note}" for note, count in notes.items()))
    known = entry.evidence or trace.evidence, warnings, trace.sensor, trace.notes
    return [Recording(entry.source, entry.tags, tuple(_marked(w, faults) for w in each), *known) for each in found]


def _slowly(feature_set: FeatureSet, rate_hz: float, hop_s: float | None) -> Windowing:
    """Cut windows as for a meter, which keeps the level and accepts a slow rate."""
    hop_s = None if hop_s is None else min(max(hop_s, 1 / rate_hz), feature_set.window_s)
    return Windowing(feature_set, hop_s, front_end=FrontEnd("meter", rate_hz))


def _marked(window: WindowFeatures, faults: list[Window]) -> WindowFeatures:
    # Windows at different rates agree only to within a sample, so touching a fault is not overlapping it.
    margin_s = 0.02 * (window.end_s - window.start_s)
    overlapping = (f for f in faults if f.start_s < window.end_s - margin_s and f.end_s > window.start_s + margin_s)
    return replace(window, problem=next((fault.problem for fault in overlapping), window.problem))


def study_sets(rate_hz: float, survey: FeatureSet = SURVEY) -> list[tuple[float, FeatureSet]]:
    """`survey` at a recording's own rate, and the paper's set and powersig's at that and at each lower rate."""
    lower = [(each, chosen) for each in _RATES_HZ if each < 0.99 * rate_hz for chosen in (PAPER, SUB20K)]
    return [(rate_hz, survey), (rate_hz, with_dips(PAPER)), (rate_hz, with_dips(SUB20K)), *lower]


@dataclass(frozen=True)
class FetchedTrace:
    """What is left of one original: the rate of its copy, and its `study_sets` at its own rate."""

    copy_rate_hz: float
    rate_hz: float
    recordings: list[Recording]
    survey_version: int


@dataclass(frozen=True)
class FetchedFolder:
    """A slower copy of each trace, the features of its original, and a manifest.

    A trace is done once its file in `features/` is there, which is written last.
    """

    path: Path

    def done(self) -> list[tuple[str, int]]:
        """The label and the capture of each trace that is done."""
        marks = (each for each in self.path.glob("features/*/*.json") if each.stem.isdecimal())
        found = sorted((each.parent.name, int(each.stem)) for each in marks)
        return [each for each in found if Path(self.entry(*each).source).is_file()]

    def entry(self, label: str, capture: int) -> Entry:
        """The copy of a trace."""
        path = str(self.path / "traces" / label / f"{capture}.npy")
        return Entry(path, path, tags=replace(tags_from_name(label), capture=str(capture)))

    def keep(self, label: str, capture: int, original: Trace, rate_hz: float, sha256: str | None) -> None:
        entry = self.entry(label, capture)
        recordings = extract_at_rates(entry, original, sets=study_sets(original.rate_hz))
        (copy,) = decimated(original, [min(rate_hz, original.rate_hz)])
        # The originals are float16 too, and it halves the disk that is needed.
        blocks = [replace(block, samples=block.samples.astype(np.float16)) for block in copy.blocks()]
        write_trace(replace(copy, read=lambda _: blocks, origin=f"{label}, capture {capture}"), entry.source)
        body = {"format": "powersig-fetched", "format_version": _FETCHED_VERSION, "sha256": sha256}
        body |= {"rate_hz": original.rate_hz, "copy_rate_hz": rate_hz, "sets": _describe(original.rate_hz)}
        with atomic_write(self.path / "features" / label / f"{capture}.json") as stream:
            stream.write(json.dumps({**body, "features": list(map(encode_recording, recordings))}).encode())

    def read(self, label: str, capture: int) -> FetchedTrace:
        path = self.path / "features" / label / f"{capture}.json"
        try:
            with reading(path):
                body = json.loads(path.read_bytes())
            copy_rate_hz, rate_hz = msgspec.convert([body["copy_rate_hz"], body["rate_hz"]], list[float])
            versions = [each.version for each in (SURVEY, SURVEY_1) if body["sets"] == _describe(rate_hz, each)]
            if body["format_version"] > _FETCHED_VERSION or not versions:
                raise InputError(path, "was written by a powersig with other features", "Use that one, or fetch anew")
            features = msgspec.convert(body["features"], list[dict[str, Any]])
            recordings = [decode_recording(each, self.entry(label, capture)) for each in features]
            return FetchedTrace(copy_rate_hz, rate_hz, recordings, versions[0])
        except (LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise InputError(path, "is damaged", "Delete it, and run `powersig fetch` again") from error

    def write_index(self) -> None:
        """manifest.csv makes the folder a corpus, and paper.csv holds the paper's features at the full rate."""
        if not (done := self.done()):
            return
        entries = [self.entry(*each) for each in done]
        rows = ({"path": Path(e.source).relative_to(self.path).as_posix(), **e.tags.columns()} for e in entries)
        write_table(self.path / "manifest.csv", ["path", *TAG_COLUMNS], rows)
        write_feature_table(self.path / "paper.csv", [self.read(*each).recordings[1] for each in done], PAPER)


def _describe(rate_hz: float, survey: FeatureSet = SURVEY) -> list[str]:
    return [f"{each.name} v{each.version} at {own_hz:.10g}" for own_hz, each in study_sets(rate_hz, survey)]


@dataclass(frozen=True)
class StudyCorpus:
    """`by_rate` holds the corpus for the paper's recipe and for powersig's, fastest first. A table has no rate.

    `survey` holds the features that can be compared with the embedded rows, and `notes` the limits of that.
    `sources` are the probe's recordings, if it has any, and `hardware` what is known to have made them.
    """

    by_rate: dict[float | None, tuple[LabelledCorpus, LabelledCorpus]]
    survey: Sequence[Recording]
    notes: tuple[str, ...] = ()
    sources: Sequence[InputSource] = ()
    hardware: Mapping[str, str | None] = field(default_factory=lambda: dict.fromkeys(EMBEDDED_HARDWARE))


def open_study(
    corpus: str | os.PathLike[str] | None, options: ReadOptions, jobs: int | None, progress: Progress | None
) -> StudyCorpus:
    """A folder that `fetch` filled has the features of its originals. Other recordings are decimated here."""
    if corpus is not None and (done := (folder := FetchedFolder(Path(corpus))).done()):
        kept = [folder.read(*each) for each in done]
        if len(rates := {each.rate_hz for each in kept}) > 1:
            raise InputError(corpus, "holds originals of several rates", "Fetch it anew")
        study = _assemble(os.fspath(corpus), study_sets(rates.pop()), [each.recordings for each in kept], ())
        copies = InputSource(os.fspath(corpus), tuple(folder.entry(*each) for each in done))
        study = replace(study, sources=[copies], hardware=EMBEDDED_HARDWARE)
        if earlier := sum(each.survey_version != SURVEY.version for each in kept):
            note = (
                f"{earlier} of {len(kept)} traces were fetched with survey version 1, which leaves 0 Hz out of "
                f"{', '.join(ZERO_BIN_FEATURES)}. Those differ from the embedded rows; no score depends on them."
            )
            return replace(study, notes=(note,))
        return study
    sources = [] if corpus is None else open_sources(corpus, options, labelled=True)
    entries = [entry for source in sources for entry in source.entries]
    # The rate of the slowest recording, or 0 unless all are a probe's.
    rate_hz = min((t.rate_hz if suits_probe_sets(t, t.rate_hz) else 0 for t in open_each(entries)), default=0)
    if corpus is None or not rate_hz:
        found = load_corpus(
            corpus, None, evasions=True, rescue=True, structure=True, options=options, jobs=jobs, progress=progress
        )
        return StudyCorpus({None: (found, found)}, ())
    sets = study_sets(rate_hz)
    study = _assemble(os.fspath(corpus), sets, *_read_at_rates(entries, sets, None, jobs, progress))
    return replace(study, sources=sources)


def corpus_for_model(study: StudyCorpus) -> LabelledCorpus:
    """What a study's model is fitted on. Measured work joins the simulated tables, as in the shipped model: the paper's
    inference never pauses or serves, and a model that knows no other accuses both."""
    _, own = next(iter(study.by_rate.values()))
    if own.dataset.evidence != "measured":
        return own
    simulated = load_corpus(SIMULATED_TABLES, SURVEY, evasions=True)
    measured, _ = build_dataset(own.dataset.name, study.survey, SURVEY.columns, evasions=True)
    names = (*own.names, *simulated.names)
    return replace(own, dataset=measured.join(simulated.dataset), feature_set=SURVEY, names=names)


def _assemble(name: str, sets: SetsAtRates, read: list[list[Recording]], errors: tuple[InputError, ...]) -> StudyCorpus:
    def labelled(place: int) -> LabelledCorpus:
        chosen, recordings = sets[place][1], [each[place] for each in read]
        dataset, notes = build_dataset(name, recordings, columns_with_rescue(chosen), evasions=True)
        return LabelledCorpus(dataset, chosen, base_names([name]), (*warnings_of((), recordings), *notes), errors)

    survey, firsts = [each[0] for each in read], range(1, len(sets), 2)
    return StudyCorpus({sets[place][0]: (labelled(place), labelled(place + 1)) for place in firsts}, survey)
