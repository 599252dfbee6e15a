"""Which windows a classifier sees where it only advises. docs/verify.md states the rule.

A probe's windows overlap, and the classifier's features cost several times as much as the signature's. So of the
windows that plainly match the reference it sees only enough to cover the time once, until something stands out.
"""

import math

from powersig.audit.alarm_rule import AlarmRule
from powersig.audit.verdict import Reading


def stands_out(reading: Reading) -> bool:
    """Whether a window, by its signature alone, could become part of a finding about work."""
    signs = reading.signs
    return reading.state != "agrees" or signs.rarity > 1 or signs.lean > 1 or signs.warm_up > 0


class Attention:
    """Follows one device's windows in order, so it does not matter how many come at a time."""

    def __init__(self, rule: AlarmRule, hop_s: float, *, minds_training: bool) -> None:
        self._among, self._hop_s, self._minds_training = rule.among, hop_s, minds_training
        self._seen_until_s, self._owed = -math.inf, 0

    def wants(self, reading: Reading) -> bool:
        """Whether the classifier has to see the next window, given what the signature made of it."""
        return self._owed > 0 or stands_out(reading) or reading.start_s > self._seen_until_s - self._hop_s / 2

    def saw(self, reading: Reading) -> None:
        """Take a reading with the classifier's opinion. After a suspect one, enough are seen to fill an alarm."""
        is_like_training = self._minds_training and (reading.label == "training" or (reading.training or 0) > 0.5)
        self._owed = self._among if is_like_training or stands_out(reading) else max(self._owed - 1, 0)
        self._seen_until_s = reading.end_s
