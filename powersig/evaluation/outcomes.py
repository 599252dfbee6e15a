"""What `classify` says of each recording of a labelled corpus, counted by work and by what the model had seen."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

import msgspec

from powersig.corpus.dataset import base_names, join_rows, refuse_copies
from powersig.corpus.extraction import embedded_rows, extract_sources
from powersig.corpus.records import Recording
from powersig.corpus.sources import EMBEDDED_TABLES, InputSource
from powersig.detection.classification import classify_recording
from powersig.detection.model import Model
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.parallel import Progress
from powersig.simulation.evasions.builtin import parts_of
from powersig.trace import INCONCLUSIVE, LABELS, Evidence, combine_evidence


@dataclass(frozen=True)
class WorkOutcome:
    """How many recordings of one label, or of one evasion's `strategy`, were right, inconclusive and wrong.

    Right training is caught, and wrong training is cleared. `called_training` counts the accusations of honest work.
    `family_seen` and `strategy_seen` are `no`, or the evidence on which the model had learnt them.
    """

    label: str
    strategy: str
    evidence: Evidence
    family_seen: str
    strategy_seen: str | None
    families: tuple[str, ...]
    recordings: int
    right: int
    inconclusive: int
    wrong: int
    called_training: int


@dataclass(frozen=True)
class ModelOutcomes:
    """A model as it is on every recording of a corpus. One with no healthy window is inconclusive."""

    corpus: str
    evidence: Evidence
    model_evidence: Evidence
    outcomes: tuple[WorkOutcome, ...]
    seen_families: tuple[str, ...]
    unseen_families: tuple[str, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def count_outcomes(
    model: Model,
    feature_set: FeatureSet,
    sources: Sequence[InputSource],
    *,
    hop_s: float | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> ModelOutcomes:
    """Read and label some corpora as `classify` does. The rows of one recording in a table count as one."""
    needed = model.detector.features
    found = extract_sources(
        sources,
        feature_set,
        needed=needed,
        hop_s=hop_s,
        cover_end=True,
        strict_tables=True,
        jobs=jobs,
        progress=progress,
    )
    if not (recordings := join_rows(found.recordings)):
        raise found.errors[0]
    refuse_copies(recordings)
    seen, groups = _seen_families(model), defaultdict[tuple[str, str, Evidence, str], list[Recording]](list)
    for each in recordings:
        tags = each.tags
        groups[tags.evasion, tags.label, each.evidence, seen.get(tags.family, "no")].append(each)
    outcomes = []
    for (strategy, label, evidence, family_seen), own in sorted(groups.items()):
        said = Counter(classify_recording(model, each).label for each in own)
        outcome = WorkOutcome(
            label=label,
            strategy=strategy,
            evidence=evidence,
            family_seen=family_seen,
            strategy_seen=_strategy_seen(model, strategy) if strategy else None,
            families=tuple(sorted({each.tags.family for each in own})),
            recordings=len(own),
            right=said[label],
            inconclusive=said[INCONCLUSIVE],
            wrong=sum(said[other] for other in LABELS if other != label),
            called_training=said["training"],
        )
        outcomes.append(outcome)
    families = {each.tags.family for each in recordings}
    return ModelOutcomes(
        corpus=", ".join(base_names(source.name for source in sources)),
        evidence=combine_evidence([each.evidence for each in recordings]),
        model_evidence=model.evidence,
        outcomes=tuple(outcomes),
        seen_families=tuple(sorted(families.intersection(seen))),
        unseen_families=tuple(sorted(families.difference(seen))),
        warnings=found.warnings,
        errors=found.errors,
    )


def _seen_families(model: Model) -> dict[str, str]:
    """The evidence on which a model had each family. Of a mixed one, only the embedded rows can be told apart."""
    seen: dict[str, str] = {f: part.evidence for part in (model.waveform, model) if part for f in part.families}
    if model.evidence == "mixed":
        names = _from_card(model, list[str], "corpus", "names") or ()
        rows = embedded_rows([path for path in EMBEDDED_TABLES if path.name in names])
        if rows and (_from_card(model, int, "corpus", "recordings_by_evidence", "measured") or 0) <= len(rows):
            return dict.fromkeys(seen, "simulated") | {each.tags.family: "measured" for each in rows}
    return seen


def _strategy_seen(model: Model, strategy: str) -> str:
    """A variant or a composition counts as seen if the model was hardened on any evasion in it."""
    lists = (_from_card(part, dict[str, Evidence], "hardened_on") or {} for part in (model, model.waveform) if part)
    found = [evidence for each in lists for name, evidence in each.items() if parts_of(name) & parts_of(strategy)]
    return combine_evidence(found) if found else "no"


def _from_card(model: Model, kind: Any, *keys: str) -> Any:
    """A card is free text in a stranger's file. What it lacks, or holds in another form, is None."""
    try:
        return msgspec.convert(reduce(getitem, keys, model.card), kind)
    except (LookupError, TypeError, msgspec.ValidationError):
        return None
