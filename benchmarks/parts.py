"""Which features and which classifier earn their place: the AUC of training against the rest, on held-out families.

Run: powersig simulate world --recordings 3000 --set benchmarks/parts.py:WITH_LIBROSA --out rows
     python benchmarks/parts.py rows
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

from powersig.detection.boosted import boost
from powersig.detection.estimators import fit_baseline
from powersig.features.feature_set import column_values
from powersig.features.structure import STRUCTURE_NAMES, with_structure
from powersig.features.structure.octaves import RATE_HZ, Octaves
from powersig.features.survey import SURVEY

LIBROSA_NAMES = tuple(f"librosa_{n}" for n in range(68))
GROUPS = {
    "band envelopes": ("kernels", "lulls", "texture", "arrow"),
    "layer rhythms and their reversal": ("rhythm", "layer", "passes", "reversal"),
    "the step and its mirror": ("step", "mirror"),
    "pulses": ("pulses",),
}


def librosa_features(octaves):
    """What music analysis would take: 12 cepstral coefficients with their spread and motion, and a tempogram."""
    import librosa

    mel = librosa.feature.melspectrogram(y=octaves.load[0], sr=RATE_HZ, n_fft=512, hop_length=128, n_mels=24)
    decibels = librosa.power_to_db(mel)
    cepstra = librosa.feature.mfcc(S=decibels, n_mfcc=12)
    tempogram = librosa.feature.tempogram(onset_envelope=librosa.onset.onset_strength(S=decibels), win_length=256)
    beats = np.maximum.reduceat(tempogram.mean(axis=1), np.arange(0, 256, 8) + 1)
    values = np.r_[cepstra.mean(axis=1), cepstra.std(axis=1), np.diff(cepstra).std(axis=1), beats]
    return dict(zip(LIBROSA_NAMES, values.tolist(), strict=True))


PLAIN = with_structure(SURVEY)
WITH_LIBROSA = replace(
    PLAIN,
    name="librosa",
    names=(*PLAIN.names, *LIBROSA_NAMES),
    compute=lambda window: {**PLAIN.compute(window), **librosa_features(Octaves.of(window.samples, window.rate_hz))},
)


def main() -> None:
    table = pd.read_csv(Path(sys.argv[1], "manifest.csv"))
    table = table[table.problem.isna()]
    trains = (table.label == "training").to_numpy()

    def columns(names):
        return np.arcsinh(table[list(names)].to_numpy())

    def show(what, rows, fit=lambda rows, marked: boost(rows, marked, 300, 0)):
        scores = np.empty(len(rows))
        for used, held in GroupKFold(3).split(rows, groups=table.family):
            scores[held] = np.diff(fit(rows[used], trains[used]).scores(rows[held]))[:, 0]
        print(f"{what:55}{rows.shape[1]:4} columns, AUC {roc_auc_score(trains, scores):.3f}")

    def plain(rows, marked):
        return fit_baseline(0, rows, marked, np.arange(len(rows)), np.ones(len(rows)))

    survey = column_values(SURVEY.columns, SURVEY.names, table[list(SURVEY.names)].to_numpy())
    show("survey, one plain SVM", survey, plain)
    show("survey", survey)
    show("librosa", columns(LIBROSA_NAMES))
    show("structure, one plain SVM", columns(STRUCTURE_NAMES), plain)
    show("structure", columns(STRUCTURE_NAMES))
    show("structure and survey", np.hstack([columns(STRUCTURE_NAMES), survey]))
    show("structure and librosa", columns((*STRUCTURE_NAMES, *LIBROSA_NAMES)))
    for group, prefixes in GROUPS.items():
        show(f"structure without {group}", columns(each for each in STRUCTURE_NAMES if not each.startswith(prefixes)))


if __name__ == "__main__":
    main()
