"""What the shipped gate costs honest work, and how a gate fares on a kind of strategy that it has not seen. Simulated.

Half of the disguises teach, less those with any evasion of the kind, and the other half are scored. Most disguises mix
several kinds, so holding out a common kind also takes away most of what there is to learn from.

Run: make harden, then python benchmarks/held_out_kinds.py
"""

from pathlib import Path

import numpy as np

import powersig
from powersig.corpus.dataset import load_corpus
from powersig.corpus.sources import EARLIER_MODELS, SHIPPED_MODEL
from powersig.detection.boosted import with_gate
from powersig.detection.model import Detector
from powersig.evaluation.protocol import predict_dataset
from powersig.evaluation.training import WAVEFORM_SET
from powersig.features.feature_set import column_values
from powersig.redteam.hardening import guard_halves, guard_of, shares
from powersig.redteam.scoring import groups_of
from powersig.trace import LABELS

FOLDER = Path("out/gate")


def print_cost(ungated: Detector, gated: Detector) -> None:
    print("Honest work, without and with the shipped gate")
    for name in ("sweep", "usual", "other-world"):
        _, unseen = guard_halves(load_corpus([FOLDER / name], WAVEFORM_SET, evasions=True).dataset)
        cost = guard_of(unseen, ungated, gated)
        print(
            f"{name:12}{cost.recordings:5}  labelled rightly {cost.cleared_before:.1%}, {cost.cleared_after:.1%}"
            f"  accused {cost.accused_before:.1%}, {cost.accused_after:.1%}"
        )


def main() -> None:
    lesson, sweep = (
        load_corpus([FOLDER / name for name in names], WAVEFORM_SET, evasions=True).dataset
        for names in (("disguises", "near-1", "near-2", "world"), ("sweep",))
    )
    sweep, columns = sweep.select(sweep.labels == "inference"), WAVEFORM_SET.columns
    ungated = powersig.load_model(EARLIER_MODELS[1]).part_for().detector
    shipped = powersig.load_model(SHIPPED_MODEL)
    print_cost(ungated, shipped.part_for().detector)
    handicap = shipped.card["waveform"]["gates"][-1]["handicap"]
    rows = column_values(columns, lesson.features, lesson.values)
    is_scored = np.char.startswith(lesson.workloads, "disguise") & (np.cumsum(~lesson.genuine) % 2 == 0)

    def gated(allowed):
        taught, honest = (
            rows[each[lesson.owners]] for each in (allowed & ~lesson.genuine, lesson.labels != "training")
        )
        return next(with_gate(ungated, columns, taught, honest, 0, [handicap]))

    def cell(detector, scored) -> str:
        probabilities, conclusive = predict_dataset(detector, scored)
        cleared = np.mean(conclusive & (probabilities.argmax(axis=1) == LABELS.index("inference")))
        return f"{cleared:.1%} / {shares(detector, sweep)[1]:.1%}"

    knowing = gated(~is_scored)
    print("\nDisguises cleared / honest sweep cleared")
    print(f"{'kind':10}{'scored':>8}{'no gate':>16}{'held out':>16}{'seen':>16}")
    for kind, group in groups_of(lesson, by_kind=True).items():
        scored = lesson.select(group.members & is_scored)
        cells = (cell(each, scored) for each in (ungated, gated(~is_scored & ~group.hidden), knowing))
        print(f"{kind:10}{len(scored.labels):8}", *(f"{each:>15}" for each in cells), flush=True)


if __name__ == "__main__":
    main()
