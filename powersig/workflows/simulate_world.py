"""`simulate world`: write a corpus in which all but the label is drawn at random."""

import os
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from powersig.corpus.feature_table import write_feature_table
from powersig.corpus.records import TAG_COLUMNS
from powersig.corpus.world import SECONDS, Lot, plan_world
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import get_feature_set
from powersig.formats import write_table
from powersig.parallel import Progress, run_all
from powersig.simulation.supply import RATE_HZ
from powersig.workflows.simulate_corpus import SimulatedCorpus, check_draws, protect_manifest

DEFAULT_RECORDINGS = 14_000
_RECORDING_BYTES = 2 * SECONDS * RATE_HZ


def simulate_world(
    out: str | os.PathLike[str],
    *,
    recordings: int = DEFAULT_RECORDINGS,
    feature_set: str | FeatureSet | None = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> SimulatedCorpus:
    """Simulate traced PyTorch programs, language models and scientific codes on random hosts, GPUs and probes.

    Each recording takes 2 MB. With `feature_set`, no samples are written, and the folder's manifest.csv is a feature
    table. It needs the `torch` extra.
    """
    check_draws(recordings, seed)
    chosen = None if feature_set is None else get_feature_set(feature_set)
    if chosen and (chosen.front_end.sensor != "probe" or chosen.window_s > SECONDS):
        raise InputError("--set", f"{chosen.name} does not suit {SECONDS:g} s from a probe", "Choose survey+structure")
    if not (find_spec("torch") and find_spec("transformers")):
        mend = 'In the powersig checkout, run: pip install ".[torch]"'
        raise InputError("simulate world", "needs the torch extra, which is not installed", mend)
    folder, lots = Path(out).absolute(), plan_world(recordings, seed)
    protect_manifest(manifest := Path(out, "manifest.csv"))
    existing = next(each for each in (folder, *folder.parents) if each.exists())
    if not existing.is_dir():
        raise InputError(existing, "is a file", "Name a folder")
    warnings = []
    if chosen is None:
        if (needed := recordings * _RECORDING_BYTES) > shutil.disk_usage(existing).free:
            raise InputError(out, f"has no room for {needed / 1e9:.0f} GB", "Write features alone, with --set")
        manifest.unlink(missing_ok=True)  # it comes last, so that an interrupted run leaves no corpus that looks whole
        calls = [(lot, folder) for lot in lots]
        written = run_all(Lot.write, calls, task="Simulating", jobs=jobs, progress=progress)
        tags = [each for lot in written for each in lot]
        rows = (
            {"path": f"{each.family}/{each.workload}.npy", "evidence": "simulated", **each.columns()} for each in tags
        )
        write_table(manifest, ["path", *TAG_COLUMNS, "evidence"], rows)
    else:
        found = run_all(
            Lot.recordings, [(lot, chosen) for lot in lots], task="Simulating", jobs=jobs, progress=progress
        )
        kept = [each for lot in found for each in lot if each.windows[0].features]
        if len(kept) < recordings:
            warnings.append(f"{recordings - len(kept)} recordings gave no {chosen.name} features and were left out")
        write_feature_table(manifest, kept, chosen)
        tags = [each.tags for each in kept]
    return SimulatedCorpus(
        path=os.fspath(out),
        manifest=os.fspath(manifest),
        recordings=len(tags),
        labels=dict(Counter(each.label for each in tags)),
        strategies=dict(Counter(each.strategy for each in tags if each.strategy)),
        families=tuple(dict.fromkeys(each.family for each in tags)),
        rate_hz=RATE_HZ,
        seconds=SECONDS,
        feature_set=chosen.name if chosen else None,
        evidence="simulated",
        warnings=tuple(warnings),
    )
