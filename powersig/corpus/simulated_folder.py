"""Write simulated recordings, or their features alone, as a corpus."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.outputs import free_bytes, protect_manifest
from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN, Recording, Tags
from powersig.corpus.simulated import compact
from powersig.errors import InputError
from powersig.features.extract import extract
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.formats import write_table, write_trace
from powersig.parallel import Progress, run_all
from powersig.trace import Evidence, Trace

# Makes some recordings. It is sent to a worker, and so has to be small and picklable.
Maker = Callable[[], Iterable[tuple[Tags, Trace]]]
_SAMPLE_BYTES = 2  # a coil's, and the least that any sensor's take


@dataclass(frozen=True)
class SimulatedCorpus:
    """What was written. The folder, or its manifest, is a corpus."""

    path: str
    manifest: str
    recordings: int
    labels: Mapping[str, int]
    strategies: Mapping[str, int]
    families: tuple[str, ...]
    rate_hz: float
    seconds: float
    feature_set: str | None
    evidence: Evidence
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Design:
    """The recordings of a corpus that is still to be made. `file_name` is filled in with each one's tags."""

    makers: Sequence[Maker]
    recordings: int
    rate_hz: float
    seconds: float
    file_name: str = "{0.workload}/{0.capture}.npy"
    warnings: tuple[str, ...] = ()


def write_corpus(
    out: str | os.PathLike[str],
    design: Design,
    feature_set: str | FeatureSet | None,
    jobs: int | None,
    progress: Progress | None,
) -> SimulatedCorpus:
    """With a `feature_set`, no samples are written, and the folder's manifest.csv is a feature table."""
    chosen, manifest = None if feature_set is None else get_feature_set(feature_set), Path(out, "manifest.csv")
    protect_manifest(manifest)
    room, warnings = free_bytes(Path(out)), design.warnings
    if chosen is None:
        needed = _SAMPLE_BYTES * design.recordings * design.seconds * design.rate_hz
        # An earlier corpus in the folder may be written over, which needs no more room.
        if needed > room and not manifest.exists():
            raise InputError(out, f"has no room for {needed / 1e9:.0f} GB", "Write features alone, with --set")
        tags = _write_samples(manifest, design, jobs, progress)
    else:
        tags = _write_features(manifest, design, chosen, jobs, progress)
        if lost := design.recordings - len(tags):
            warnings += (f"{lost} recordings gave no {chosen.name} features and were left out",)
    return SimulatedCorpus(
        path=os.fspath(out),
        manifest=os.fspath(manifest),
        recordings=len(tags),
        labels=dict(Counter(each.label for each in tags)),
        strategies=dict(Counter(each.strategy for each in tags if each.is_evasion)),
        families=tuple(dict.fromkeys(each.family for each in tags)),
        rate_hz=design.rate_hz,
        seconds=design.seconds,
        feature_set=chosen.name if chosen else None,
        evidence="simulated",
        warnings=warnings,
    )


def _write_samples(manifest: Path, design: Design, jobs: int | None, progress: Progress | None) -> list[Tags]:
    manifest.unlink(missing_ok=True)  # it comes last, so that an interrupted run leaves no corpus that looks whole
    calls = [(maker, manifest.parent.absolute(), design.file_name) for maker in design.makers]
    tags = [each for some in run_all(_save, calls, task="Simulating", jobs=jobs, progress=progress) for each in some]
    rows = ({"path": design.file_name.format(each), "evidence": "simulated", **each.columns()} for each in tags)
    write_table(manifest, ["path", *TAG_COLUMNS, THROUGHPUT_COLUMN, "evidence"], rows)
    return tags


def _save(maker: Maker, folder: Path, file_name: str) -> list[Tags]:
    written = []
    for tags, trace in maker():
        write_trace(compact(trace), folder / file_name.format(tags))
        written.append(tags)
    return written


def _write_features(
    manifest: Path, design: Design, chosen: FeatureSet, jobs: int | None, progress: Progress | None
) -> list[Tags]:
    calls = [(maker, chosen) for maker in design.makers]
    found = run_all(simulated_features, calls, task="Simulating", jobs=jobs, progress=progress)
    if not (kept := [each for some in found for each in some if each.windows[0].features]):
        cause = f"gives no {chosen.name} features ({found[0][0].windows[0].problem})"
        raise InputError(found[0][0].source, cause, "Choose --seconds, --rate and --sensor to suit the set")
    write_feature_table(manifest, kept, chosen)
    return [each.tags for each in kept]


def simulated_features(maker: Maker, feature_set: FeatureSet) -> list[Recording]:
    """The features of some recordings, without writing their samples anywhere."""
    return [Recording(trace.source, tags, extract(trace, feature_set).windows, "simulated") for tags, trace in maker()]
