"""A window's traits in plain words."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from powersig.features.feature_set import Column

Features = Mapping[str, float]
# A pair of rhythms that is weaker than this is mostly chance, and a match that gains less is a tie.
_PAIRED, _GAIN = 0.15, 0.03
# Correlations of two layers' shapes, and by how much that of neighbours exceeds that of any two. They only pick words.
_ALIKE, _SAME, _RUNS = 0.5, 0.9, 0.02


class Clause(NamedTuple):
    """`is_training` is set where the words themselves argue for training or against it."""

    text: str
    is_training: bool | None = None


def _time(milliseconds: float) -> str:
    return f"{milliseconds / 1e3:.2g} s" if milliseconds >= 1e3 else f"{float(f'{milliseconds:.2g}'):g} ms"


def _passes(f: Features) -> Clause:
    if f["passes1_strength"] < _PAIRED:
        return Clause("no second rhythm answers the first, as a backward pass would", is_training=False)
    fast, ratio, layers = f["passes1_fast_ms"], f["passes1_ratio"], f["passes1_layers_ratio"]
    rhythms = f"two rhythms of {_time(fast)} and {_time(fast * ratio)} take turns"
    if abs(math.log(layers)) < math.log(1.7):
        passes = "as the layers of a forward and a backward pass do"
        return Clause(f"{rhythms} with about as many beats each, {passes}", is_training=True)
    return Clause(f"{rhythms}, as the phases of a training step do", is_training=True)


def _reversal(f: Features) -> Clause:
    if f["passes1_strength"] < _PAIRED:
        return Clause("nothing clearly replays a layer backwards", is_training=False)
    matches = f"a match of {f['reversal1_backwards']:.0%} played backwards and {f['reversal1_forwards']:.0%} forwards"
    if f["reversal1_gain"] > _GAIN:
        return Clause(f"the slower rhythm is the faster one in reverse ({matches})", is_training=True)
    return Clause(f"the slower of two rhythms is no reversal of the faster ({matches})", is_training=False)


def _direction(f: Features) -> Clause:
    if f["direction1_clear"] < 0:
        return Clause("too few layers stand out to compare their shapes")
    backwards, gain = f["direction1_unlike_backwards"], f["direction1_unlike_gain"]
    if gain > _GAIN and backwards > _ALIKE:
        matches = f"a match of {backwards:.0%} played backwards and {backwards - gain:.0%} forwards"
        return Clause(f"some layers are others in reverse ({matches})", is_training=True)
    alike = f["direction1_forwards_p10"]
    if alike > _SAME:
        return Clause(f"the layers have one shape throughout, with a match of {alike:.0%}", is_training=False)
    if f["direction1_runs"] > _RUNS:
        return Clause("layers of different shapes come in runs, as when passes alternate", is_training=True)
    return Clause("the layers vary in shape, but not in runs", is_training=False)


def _rhythm(f: Features) -> Clause:
    if (share := f["layer_strength"]) < 0.2:
        return Clause("no one rhythm holds for long")
    part = "most" if share > 0.6 else "only part"
    return Clause(f"one pattern repeats every {_time(f['layer_ms'])} for {part} of the working time")


def _step(f: Features) -> Clause:
    if f["step_clarity"] < 0.3:
        return Clause("the work does not come in regular steps", is_training=False)
    changes = f["step_tilt_spread"] > 0.2
    course = "changes character from part to part" if changes else "is much the same throughout"
    return Clause(f"each cycle of {_time(f['step_ms'])} of work {course}", is_training=changes)


def _mirror(f: Features) -> Clause:
    match = max(0, *(f[f"mirror_coarse_lopsided{n}"] for n in range(1, 5)))
    if match > 0.6:
        return Clause(f"the later part of a cycle is the earlier part slowed and mirrored, by {match:.0%}", True)
    return Clause("the later part of a cycle does not mirror the earlier part", is_training=False)


def _arrow(f: Features) -> Clause:
    uneven = max(abs(f["arrow_loudness_most"]), abs(f["arrow_loudness_least"]))
    return Clause(f"rises and falls of loudness differ in speed, with a skewness of up to {uneven:.1f}")


def _kernels(f: Features) -> Clause:
    pace = _time(0.08 * 2 ** max(range(8), key=lambda n: f[f"kernels_octave_{n}"]))
    return Clause(f"the load switches most at a pace of about {pace}, which reflects the mix of kernels")


def _pulses(f: Features) -> Clause:
    if not f["pulses_count"]:
        return Clause("the load has hardly any pulses", is_training=False)
    if max(f["pulses_high_drift16"], f["pulses_low_drift16"]) > 0.3:
        return Clause("the load's pulses come in runs of wider and narrower ones, as when passes alternate", True)
    return Clause("the load's pulses keep one mix of widths, as when one kind of pass repeats", is_training=False)


def _depth(f: Features, *bands: str) -> float:
    return f["env_cv"] * math.sqrt(sum(f[f"env_frac_{band}hz"] for band in bands))


def _swings(f: Features) -> Clause:
    depth = _depth(f, "0p5_2", "2_10")
    return Clause(f"loudness swings by {depth:.0%} at the pace of training steps, 0.5 to 10 times a second")


def _flutter(f: Features) -> Clause:
    depth = _depth(f, "10_50", "50_150", "150_250")
    return Clause(f"loudness flutters by {depth:.0%} at the pace of layers, 10 to 250 times a second")


def _spectrum(f: Features) -> Clause:
    bands = {name: share for name, share in f.items() if re.fullmatch(r"(wav|sub)_frac_.*", name)}
    name = max(bands, key=lambda each: bands[each])
    band = name.partition("frac_")[2].replace("khz", " kHz").replace("hz", " Hz").replace("_", " to ")
    return Clause(f"{bands[name]:.0%} of the power lies at {band}, which reflects the mix of kernels")


# The first pattern that fits a column's name claims it. A text is filled in with the features.
_TRAITS: dict[str, Callable[[Features], Clause] | str] = {
    r"passes\d_": _passes,
    r"reversal\d_": _reversal,
    r"direction\d_": _direction,
    r"rhythm_|layer_": _rhythm,
    r"step_": _step,
    r"mirror_": _mirror,
    r"texture_": "while the GPU works, the balance of fast and slow ripple varies by {texture_balance_mean:.0%}",
    r"arrow_": _arrow,
    r"kernels_": _kernels,
    r"pulses_": _pulses,
    r"lulls_": "the current swings strongly for {lulls_loud_share_mean:.0%} of the time",
    r"(sub_)?env_(frac|depth)_(0p5_2|2_10)hz": _swings,
    r"(sub_)?env_(frac|depth)_": _flutter,
    r"(sub_)?env_(ac|spec)_": "the pattern of loudness repeats with a likeness of {env_ac_peak:.0%}",
    r"(sub_)?env_": "the quietest tenth of the time is at most {env_p10_over_p50:.0%} as loud as usual",
    r"(wav|sub)_": _spectrum,
}


def clues_of(columns: Sequence[Column], features: Features) -> dict[Clause, list[int]]:
    """Each trait's clause, and the positions of its columns. A column of another set is a trait, under its own name."""
    # `survey` and `sub20k` have the same envelope features, under two prefixes.
    known = {name.replace("sub_env_", "env_"): value for name, value in features.items()}
    said: dict[str, Clause] = {}
    for pattern, words in _TRAITS.items():
        with suppress(KeyError, ValueError):  # the set lacks the trait, even if it uses the same prefix
            said[pattern] = Clause(words.format_map(known)) if isinstance(words, str) else words(known)
    clues: dict[Clause, list[int]] = {}
    for place, column in enumerate(columns):
        pattern, name = next((each for each in _TRAITS if re.match(each, column.name)), ""), column.times[0]
        clues.setdefault(said.get(pattern) or Clause(f"{name} is {features[name]:.3g}"), []).append(place)
    return clues
