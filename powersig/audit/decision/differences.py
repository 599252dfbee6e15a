"""Say how a window differs from the nearest enrolled work, in watts or in plain words."""

import re

import numpy as np

from powersig.audit.reference import Reference
from powersig.audit.verdict import Reading

# The first pattern that fits a column's name gives the words for less of it and for more.
_TRAITS = (
    (r"meter_(step_w|frac_fast)", "changes less from one reading to the next", "changes more between readings"),
    (r"meter_(dip|skew|kurtosis)", "has another pattern of peaks and dips", "has another pattern of peaks and dips"),
    (r"meter_", "rises and falls at another pace", "rises and falls at another pace"),
    (r".*env_(frac|depth)_(0p5_2|2_10)hz", "has weaker slow swings", "has stronger swings, a few each second"),
    (r".*env_(frac|depth)_", "has a weaker fast rhythm", "has a stronger fast rhythm"),
    (r".*env_p10", "has deeper lulls", "has shallower lulls"),
    (r".*env_(ac|spec)_", "repeats in another way", "repeats in another way"),
    (r".*env_(cv|iqr)", "is steadier", "is less steady"),
    (r".*env_", "has another pattern of peaks and lulls", "has another pattern of peaks and lulls"),
    (r"(wav|sub)_", "shows another mix of operations", "shows another mix of operations"),
)
_WATTS = {
    "meter_mean_w": "draws {} on average",
    "meter_std_w": "swings by {}",
    "meter_p90_w": "peaks at {}",
    "meter_p10_w": "falls to {}",
}
_MOST = 2
_LEAST_SPREAD, _LEAST_EXAMPLES = 0.02, 30
_UNUSUAL = 3.0  # deviations of the enrolled windows from their mean


def describe_difference(reference: Reference, reading: Reading, unit: str = "W") -> str:
    """A clause about the window, such as `it draws 301 W on average, against 72 to 78 W`. Empty without features."""
    columns, examples, row = reference.signature.columns, reference.signature.examples, reading.row
    numbers = [n for n, each in enumerate(reference.workloads) if each.name == reading.nearest]
    if row is None or not len(known := examples.rows[np.isin(examples.workload, numbers)]):
        return ""
    # A workload can hold several loads, and the window is held against the most like of them.
    spread = np.hypot(known.std(axis=0), _LEAST_SPREAD)
    known = known[np.linalg.norm((known - row) / spread, axis=1).argsort()[: max(len(known) // 4, _LEAST_EXAMPLES)]]
    scores = (row - known.mean(axis=0)) / np.hypot(known.std(axis=0), _LEAST_SPREAD)
    places = {column.name: place for place, column in enumerate(columns)}
    clauses = []
    for name, words in _WATTS.items():
        if name in places and abs(scores[places[name]]) > _UNUSUAL:
            low, high = np.sinh(np.quantile(known[:, places[name]], [0.05, 0.95]))
            seen = words.format(f"{_number(float(np.sinh(row[places[name]])))} {unit}")
            clauses.append(f"{seen}, against {_range(low, high)} {unit}")
    for place in np.argsort(-np.abs(scores)):
        name, is_more = columns[place].name, bool(scores[place] > 0)
        if not re.fullmatch(r"meter_(mean|std|p\d+)_w", name) and (not clauses or abs(scores[place]) > _UNUSUAL):
            plain = (each[1 + is_more] for each in _TRAITS if re.match(each[0], name))
            clauses.append(next(plain, f"has a {'higher' if is_more else 'lower'} {name}"))
    return "it " + ", and ".join(list(dict.fromkeys(clauses))[:_MOST])


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 20 else f"{value:.2g}"


def _range(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(map(_number, (low, high))))
