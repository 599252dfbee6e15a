"""What a researcher writes today: `resample_poly` in float64, `welch` and a scikit-learn forest.

Run: python benchmarks/baseline.py TRACE.npy FOREST.joblib
"""

import csv
import sys
from pathlib import Path

import joblib
import numpy as np
from scipy import signal, stats

TABLE = Path(__file__).parent.parent / "traces" / "llm-corpus.csv"
ENVELOPE_BANDS = {"0p5_2": (0.5, 2), "2_10": (2, 10), "10_50": (10, 50), "50_150": (50, 150), "150_250": (150, 250)}
WAVE_EDGES = (34, 100, 1e3, 10e3, 20e3, 50e3, 100e3)
WAVE_BANDS = ("34_100hz", "100hz_1khz", "1_10khz", "10_20khz", "20_50khz", "50_100khz")


def survey(x: np.ndarray, version: int = 2) -> dict[str, float]:
    """The 25 survey features of samples at 200 kS/s, written straight from their definition. The tests use it too."""
    x = x - x.mean()
    e = x[: len(x) // 400 * 400].reshape(-1, 400).std(axis=1)
    e = e / e.mean()
    p10, p25, p50, p75, p90, p99 = np.percentile(e, [10, 25, 50, 75, 90, 99])
    ac = np.correlate(e - e.mean(), e - e.mean(), "full")[len(e) - 1 :]
    ac = ac / ac[0]
    start = int(np.argmax(ac <= 0))
    lag = start + int(np.argmax(ac[start : len(e) // 2]))
    first = 1 if version == 1 else 0  # version 1 has no 0 Hz bin
    fe, pe = (a[first:] for a in signal.welch(e, 500, window=np.hanning(1024)))
    fw, pw = (a[first:] for a in signal.welch(x, 200_000, window=np.hanning(65_536)))
    return {
        "env_cv": e.std(),
        "env_skew": stats.skew(e),
        "env_kurtosis": stats.kurtosis(e),
        "env_p10_over_p50": p10 / p50,
        "env_p90_over_p50": p90 / p50,
        "env_p99_over_p50": p99 / p50,
        "env_iqr_over_median": (p75 - p25) / p50,
        "env_ac_lag1": ac[1],
        "env_ac_peak": ac[lag],
        "env_ac_peak_lag_s": lag * 0.002,
        "env_spec_flatness": stats.gmean(pe) / pe.mean(),
        **{
            f"env_frac_{n}hz": pe[(fe > lo) & (fe <= hi)].sum() / pe[fe > 0].sum()
            for n, (lo, hi) in ENVELOPE_BANDS.items()
        },
        "wav_spec_flatness": stats.gmean(pw) / pw.mean(),
        "wav_spec_centroid_hz": (fw * pw).sum() / pw.sum(),
        "wav_spec_rolloff95_hz": fw[np.argmax(np.cumsum(pw) >= 0.95 * pw.sum())],
        **{
            f"wav_frac_{name}": pw[(fw > WAVE_EDGES[n]) & (fw <= WAVE_EDGES[n + 1])].sum() / pw[fw > 0].sum()
            for n, name in enumerate(WAVE_BANDS)
        },
    }


def features(path: Path) -> dict[str, float]:
    """From a trace at 9,765,625 S/s."""
    return survey(signal.resample_poly(np.load(path).astype(np.float64), 64, 3125))


def save_forest(path: Path) -> None:
    from sklearn.ensemble import RandomForestClassifier

    with TABLE.open() as stream:
        rows = list(csv.reader(stream))[1:]
    values = np.array([row[6:] for row in rows], float)
    joblib.dump(RandomForestClassifier(random_state=0).fit(values, [row[2] for row in rows]), path)


if __name__ == "__main__":
    print(joblib.load(sys.argv[2]).predict([list(features(Path(sys.argv[1])).values())]))
