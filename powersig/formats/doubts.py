"""Tell when a meter's rate is only a guess. Such a log can be looked at, and no verdict may rest on the guess."""

import numpy as np

from powersig.errors import InputError
from powersig.formats.streams import Collector
from powersig.trace import Trace

_POLLS_S = (1, 2, 5, 10, 15, 20, 30, 60, 120, 300, 600)
# From a quarter of a minute, people poll at any interval.
_ANY_POLL = 0.24
# A loop that sleeps takes somewhat longer than it sleeps.
_OVERRUN = (0.97, 1.15)
_RECENT_ROWS = 100


class GuessedRateError(InputError):
    """The file can be read, but at a rate that it does not settle."""


def may_be_longer_unit(step: float) -> bool:
    """Say whether steps of time with no unit are as likely a logger's minutes or hours as its seconds."""
    polls = (step * unit_s / poll_s for unit_s in (60, 3600) for poll_s in _POLLS_S)
    return step >= _ANY_POLL or any(_OVERRUN[0] < each < _OVERRUN[1] for each in polls)


def shares_stamps(rows: Collector) -> bool:
    """Say whether stamps often have several readings anywhere in a log, and not just where a poll came early.

    A poll that wanders across the tick of a coarse clock gives one stamp two readings, and soon another none.
    """
    for times_s, values in zip(rows.times(), rows.samples(), strict=False) if rows.shortest_s == 0 else ():
        steps_s, has_moved = np.diff(times_s), (values[1:] < values[:-1]) | (values[1:] > values[:-1])
        is_skip = np.isclose(steps_s, 2 * steps_s.min(where=steps_s > 0, initial=np.inf))
        ties = np.cumsum((steps_s == 0) & has_moved) - np.cumsum(is_skip)
        recent = ties - np.append(np.zeros(_RECENT_ROWS), ties)[: len(ties)]
        if recent.max(initial=0) > max(min(len(ties), _RECENT_ROWS) / 5, 3):
            return True
    return False


def settled(trace: Trace, *, counts_time: bool = False) -> Trace:
    """Refuse a meter's trace whose rate is a guess. Bare times are seconds, unless a verdict `counts_time`."""
    if trace.sensor != "meter" or not trace.rate_doubt or (trace.rate_doubt == "unit" and not counts_time):
        return trace
    rate = f"--rate {trace.rate_hz:.4g}"
    if trace.rate_doubt == "unit":
        cause = "has times with no unit, and the declared limits depend on whether they count seconds, minutes or hours"
        mend = f"Name the unit, as in time_s, time_ms or time_min, or for seconds give {rate}"
    else:
        cause = "has several readings in each poll, which may be of several GPUs or merged nodes"
        mend = f"Add columns `host` and `index`, or `uuid`; if one GPU is read that often, give {rate}"
    raise GuessedRateError(trace.source, cause, mend)
