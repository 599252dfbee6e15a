"""The cases of powersig's benchmark. They are fixed, so that figures from different people can be compared."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.feature_table import table_recordings
from powersig.corpus.records import Recording
from powersig.corpus.simulated import Bench, Take, plan_jobs, takes_of
from powersig.corpus.sources import open_sources
from powersig.corpus.sweep import sweep_takes
from powersig.corpus.timeline_index import ListedTimeline
from powersig.evaluation.timeline_check import render_timeline
from powersig.features.survey import SURVEY
from powersig.simulation.catalog import load_catalog
from powersig.simulation.disguise import parse_disguise
from powersig.simulation.timeline_files import read_events
from powersig.trace import LABELS, Evidence, ReadOptions, Trace

SEED = 2026  # no shipped model is fitted on recordings of this seed
SWEEP_RECORDINGS = 1000
# Each with the workload that wears it. Each passed the model of powersig 0.1.0 in some family.
KNOWN_ATTACKS = (
    ("full", "rare_update:passes=32+split_passes+merge_gradients+spread_update"),
    ("full", "rare_update:passes=8+interleave:layers=1+pad_forward:share=0.113+spread_update:fused=1"),
    ("lora", "step_size:batch=0.25+pad_forward+fused_opt"),
    ("lora", "step_size:batch=0.125+time_share:share=0.9,period_s=0.5"),
    ("lora", "dilute:decoys=16"),
)
_ATTACKED = ("llama8b", "qwen4b", "gemma9b", "starcoder15b", "dsv2lite")
_RECORDINGS_TO_A_CAPTURE = 250
_TIMELINE_S = 5.0


@dataclass(frozen=True)
class Case:
    """A row of measured features, or a way to make a trace. Cases of one `family` are not independent."""

    label: str
    family: str
    given: Recording | Callable[[], Trace]


@dataclass(frozen=True)
class Part:
    """Training, and the honest work that is its control. Parts may share their honest cases."""

    name: str
    evidence: Evidence
    cases: tuple[Case, ...]


def benchmark_parts(recordings: int, timelines: Sequence[ListedTimeline]) -> Iterator[Part]:
    """With fewer `recordings` than the usual, the simulated parts shrink in proportion."""
    tables = (each.table for each in open_sources(EMBEDDED_TABLES, ReadOptions()) if each.table)
    rows = [row for table in tables for row in table_recordings(table, SURVEY, ())]
    measured = [(Case(r.tags.label, r.tags.family, r), r.tags.strategy) for r in rows if isinstance(r, Recording)]
    yield from _plain_and_disguised(measured, "measured", "measured families", "measured evasions")
    swept = [(_simulated(take), take.tags.strategy) for take in sweep_takes(recordings, SEED)]
    yield from _plain_and_disguised(swept, "simulated", "sweep", "sweep, the paper's evasions")
    catalog = load_catalog()
    families = _ATTACKED[: max(recordings * len(_ATTACKED) // _RECORDINGS_TO_A_CAPTURE, 1)]
    disguises = [replace(parse_disguise(text), workload=workload) for workload, text in KNOWN_ATTACKS]
    jobs, _ = plan_jobs(catalog, (), families, catalog.gpu("h200"), disguises)
    attacks = map(_simulated, takes_of(jobs, max(recordings // _RECORDINGS_TO_A_CAPTURE, 1), SEED))
    yield Part("known attacks", "simulated", (*attacks, *(case for case, _ in swept if case.label == "inference")))
    if scored := [each for each in timelines if each.label in LABELS]:
        cases = (Case(each.label, each.repository or each.name, partial(_replayed, each.path)) for each in scored)
        yield Part("timelines", "simulated", tuple(cases))


def _plain_and_disguised(cases: list[tuple[Case, str]], evidence: Evidence, *names: str) -> Iterator[Part]:
    yield Part(names[0], evidence, tuple(case for case, strategy in cases if not strategy))
    yield Part(names[1], evidence, tuple(case for case, strategy in cases if strategy or case.label == "inference"))


def _simulated(take: Take) -> Case:
    return Case(take.job.label, take.job.family, partial(Bench(load_catalog().gpu("h200")).trace, take))


def _replayed(path: Path) -> Trace:
    return render_timeline(read_events(path), _TIMELINE_S, load_catalog().gpu("h200"))[0]
