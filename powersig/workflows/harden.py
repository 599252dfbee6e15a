"""`harden`: teach a model's waveform part a corpus of disguises."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import Inputs
from powersig.detection.model import Model
from powersig.detection.model_file import MODEL_FILE, ModelChoice, open_model, save_model
from powersig.errors import InputError
from powersig.evaluation.training import WAVEFORM_SET
from powersig.parallel import Progress
from powersig.redteam.hardening import Guard, add_gate


@dataclass(frozen=True)
class Hardened:
    """The model with its gate, whose odds are divided by `handicap`, and what that costs each guarding corpus."""

    model: Model
    handicap: float
    guards: tuple[Guard, ...]
    warnings: tuple[str, ...]
    errors: tuple[InputError, ...]


def harden(
    corpora: Inputs,
    *,
    guards: Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    model: ModelChoice = None,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Hardened:
    """Give a model, by default the shipped one, a gate for the evasions in some corpora, and save it to `out`.

    The gate learns them against all in those corpora that is not training. It is weakened until it costs the honest
    work in each of the `guards` at most half a point of accusations and four points of right labels. All corpora are
    recordings, or tables of `survey+structure`.
    """
    loaded, chosen = open_model(model, None)
    if loaded.waveform is None:
        raise InputError("--model", "has no part for recordings", "Fit it again, with `powersig train --harden`")
    if not guards:
        raise InputError("--guard", "is missing", "Name a corpus of honest work, as `powersig simulate sweep` makes")
    if not 0 <= seed < 2**32:
        raise InputError("--seed", f"{seed} is out of range", "Give a whole number from 0 up")
    if out is not None:
        MODEL_FILE.check_target(out)
    load = partial(load_corpus, evasions=True, window_s=chosen.window_s, outputs=[out], jobs=jobs, progress=progress)
    lesson, *guarding = found = [load(each, WAVEFORM_SET) for each in (corpora, *guards)]
    datasets = [replace(each.dataset, name=each.names[0]) for each in guarding]
    gating = add_gate(loaded, lesson.dataset, WAVEFORM_SET.columns, datasets, seed)
    if gating.handicap is None:
        cause = "gives no gate that spares the honest work of the guards"
        raise InputError(lesson.dataset.name, cause, "Add honest work like theirs to it")
    if out is not None:
        save_model(gating.model, out)
    warnings, errors = (w for each in found for w in each.warnings), (e for each in found for e in each.errors)
    return Hardened(gating.model, gating.handicap, gating.guards, tuple(warnings), tuple(errors))
