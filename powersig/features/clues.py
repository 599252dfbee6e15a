"""A window's traits in plain words. Each clause says what was found, whichever label it turns out to speak for."""

import math
import re
from collections.abc import Callable, Mapping, Sequence

from powersig.features.feature_set import Column

Features = Mapping[str, float]
# A pair of rhythms that is weaker than this is mostly chance, and a match that gains less is a tie.
_PAIRED, _GAIN = 0.15, 0.03


def _time(milliseconds: float) -> str:
    return f"{milliseconds / 1e3:.2g} s" if milliseconds >= 1e3 else f"{float(f'{milliseconds:.2g}'):g} ms"


def _passes(f: Features) -> str:
    if f["passes1_strength"] < _PAIRED:
        return "no second rhythm answers the first, as a backward pass would"
    fast, ratio, layers = f["passes1_fast_ms"], f["passes1_ratio"], f["passes1_layers_ratio"]
    rhythms = f"two rhythms of {_time(fast)} and {_time(fast * ratio)} take turns"
    if abs(math.log(layers)) < math.log(1.7):
        return f"{rhythms} with about as many beats each, as the layers of a forward and a backward pass do"
    return f"{rhythms}, one with {max(layers, 1 / layers):.2g} times the beats of the other"


def _reversal(f: Features) -> str:
    if f["passes1_strength"] < _PAIRED:
        return "nothing clearly replays a layer backwards"
    matches = f"{f['reversal1_backwards']:.0%} played backwards and {f['reversal1_forwards']:.0%} forwards"
    if f["reversal1_gain"] > _GAIN:
        return f"the slower rhythm is the faster one in reverse (a match of {matches})"
    return f"the slower rhythm is no reversal of the faster one (a match of {matches})"


def _rhythm(f: Features) -> str:
    if (share := f["layer_strength"]) < 0.2:
        return "no steady rhythm of layers shows"
    return (
        f"one pattern repeats every {_time(f['layer_ms'])} for {'most' if share > 0.6 else 'part'} of the working time"
    )


def _step(f: Features) -> str:
    if f["step_clarity"] < 0.3:
        return "the work does not come in regular steps"
    even = "changes character from part to part" if f["step_tilt_spread"] > 0.2 else "is much the same throughout"
    return f"a cycle of {_time(f['step_ms'])} recurs, not counting quiet stretches, and {even}"


def _mirror(f: Features) -> str:
    match = max(f[f"mirror_coarse_lopsided{n}"] for n in range(1, 5))
    return (
        f"the later part of a cycle mirrors the earlier part by {max(match, 0):.0%}, when slowed as a backward pass is"
    )


def _texture(f: Features) -> str:
    return f"while the GPU works, the balance of fast and slow ripple varies by {f['texture_balance_mean']:.0%}"


def _arrow(f: Features) -> str:
    uneven = max(abs(f["arrow_loudness_most"]), abs(f["arrow_loudness_least"])) > 1
    return f"loudness rises and falls at {'different speeds' if uneven else 'much the same speed'}"


def _kernels(f: Features) -> str:
    octave = max(range(8), key=lambda n: f[f"kernels_octave_{n}"])
    return f"the load switches most at a pace of about {_time(0.08 * 2**octave)}, which reflects the mix of kernels"


def _pulses(f: Features) -> str:
    if not f["pulses_count"]:
        return "the load has hardly any pulses"
    in_runs = f["pulses_high_drift16"] > 0.3
    return f"the load's pulses {'come in runs of wider and narrower ones' if in_runs else 'keep one mix of widths'}"


def _lulls(f: Features) -> str:
    return f"the current swings strongly for {f['lulls_loud_share_mean']:.0%} of the time"


def _of(f: Features, name: str) -> float:
    """`survey` and `sub20k` have the same envelope features, under two prefixes."""
    return f[f"env_{name}"] if f"env_{name}" in f else f[f"sub_env_{name}"]


def _swings(f: Features) -> str:
    depth = _of(f, "cv") * math.sqrt(_of(f, "frac_0p5_2hz") + _of(f, "frac_2_10hz"))
    return f"loudness swings by {depth:.0%} at the pace of training steps, 0.5 to 10 times a second"


def _flutter(f: Features) -> str:
    depth = _of(f, "cv") * math.sqrt(sum(_of(f, f"frac_{band}hz") for band in ("10_50", "50_150", "150_250")))
    return f"loudness flutters by {depth:.0%} at the pace of layers, 10 to 250 times a second"


def _dips(f: Features) -> str:
    return f"the quietest tenth of the time is at most {_of(f, 'p10_over_p50'):.0%} as loud as usual"


def _repeats(f: Features) -> str:
    return f"the pattern of loudness repeats with a likeness of {_of(f, 'ac_peak'):.0%}"


def _spectrum(f: Features) -> str:
    bands = {name: share for name, share in f.items() if re.fullmatch(r"(wav|sub)_frac_.*", name)}
    name = max(bands, key=lambda each: bands[each])
    band = name.partition("frac_")[2].replace("khz", " kHz").replace("hz", " Hz").replace("_", " to ")
    return f"{bands[name]:.0%} of the power lies at {band}, which reflects the mix of kernels"


# The first pattern that fits a column's name claims it.
_TRAITS: tuple[tuple[str, Callable[[Features], str]], ...] = (
    (r"passes\d_", _passes),
    (r"reversal\d_", _reversal),
    (r"rhythm_|layer_", _rhythm),
    (r"step_", _step),
    (r"mirror_", _mirror),
    (r"texture_", _texture),
    (r"arrow_", _arrow),
    (r"kernels_", _kernels),
    (r"pulses_", _pulses),
    (r"lulls_", _lulls),
    (r"(sub_)?env_(frac|depth)_(0p5_2|2_10)hz", _swings),
    (r"(sub_)?env_(frac|depth)_", _flutter),
    (r"(sub_)?env_(ac|spec)_", _repeats),
    (r"(sub_)?env_", _dips),
    (r"(wav|sub)_", _spectrum),
)


def clues_of(columns: Sequence[Column], features: Features) -> dict[str, list[int]]:
    """Each trait's clause, and the positions of its columns. A column of another set is a trait, under its own name."""
    clues: dict[str, list[int]] = {}
    groups: dict[Callable[[Features], str] | None, list[int]] = {}
    for place, column in enumerate(columns):
        groups.setdefault(
            next((words for pattern, words in _TRAITS if re.match(pattern, column.name)), None), []
        ).append(place)
    for words, places in groups.items():
        if words and (clause := _said(words, features)):
            clues[clause] = places
            continue
        for place in places:
            name = columns[place].times[0]
            clues.setdefault(f"{name} is {features[name]:.3g}", []).append(place)
    return clues


def _said(words: Callable[[Features], str], features: Features) -> str | None:
    try:
        return words(features)
    except (KeyError, ValueError):  # another set uses the same prefix
        return None
