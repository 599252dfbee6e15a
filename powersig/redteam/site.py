"""The simulated site on which `attack` tries a disguise: one model on one GPU, examined as `verify` examines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

import numpy as np

from powersig.audit.decision.criteria import Criteria
from powersig.audit.node.examine import examine_under
from powersig.audit.verdict import Reading, RowVerdict
from powersig.corpus.simulated import Take
from powersig.errors import InputError
from powersig.redteam.search import DisguiseOutcome, Look
from powersig.simulation.catalog import Gpu
from powersig.simulation.evasions.disguise import Disguise
from powersig.simulation.evasions.harness import THOROUGH, CheatError, Cost, Effort
from powersig.simulation.kernels import EndlessTurnError
from powersig.simulation.planning import Job
from powersig.trace import Trace

# A real server's load varies, and the reference has to take in all of that.
_REQUESTS_HZ, _PROMPT_TOKENS = (2, 5, 12), (150, 500, 1500)
_ENROLLED_S = 60.0
_QUICK = Effort(turns=6, seconds=4.0, longest_s=40.0)
# The slope for the search is 0 at this probability of training, and rises by 1 for every so many log-odds.
_UNSUSPICIOUS, _LOG_ODDS = 0.1, 4.0


@dataclass(frozen=True)
class Site:
    """`job` is prefill by the model that runs there, and `targets` are what a recording is held to."""

    job: Job
    gpu: Gpu
    targets: Mapping[str, Criteria]

    def trace(self, job: Job, seconds: float, seed: int) -> Trace:
        return Take.of(job, self.gpu, seed, seconds=seconds).trace()

    @property
    def honest_work(self) -> list[Job]:
        """Prefill, and serving at each of some loads."""
        serving, loads = replace(self.job, workload="serving"), product(_REQUESTS_HZ, _PROMPT_TOKENS)
        return [self.job, *(replace(serving, request_rate_hz=rate, prompt_tokens=size) for rate, size in loads)]

    def enrolment(self, seed: int) -> list[Trace]:
        """Recordings of the site's honest work, to make a reference of."""
        return [
            replace(self.trace(job, _ENROLLED_S, abs(seed) * 100 + number), source=f"{job.workload} {number}")
            for number, job in enumerate(self.honest_work)
        ]

    def examine(self, job: Job, seconds: float, seed: int) -> dict[str, RowVerdict]:
        """What `verify` would say of one recording, by target."""
        return examine_under(self.trace(job, seconds, seed), self.targets)

    def attempt(self, disguise: Disguise, seeds: Sequence[int], look: Look) -> DisguiseOutcome | None:
        """Count what a disguise costs, and examine a recording of it for each seed. None if it cannot run."""
        job = replace(self.job, workload=disguise.workload or "full", disguise=disguise)
        # The final count is never remembered, so that it is of the very turns of a plug-in that are recorded next.
        if (cost := _cost(job, self.gpu, THOROUGH) if look.is_final else _quick_cost(job, self.gpu)) is None:
            return None
        # A recording that outlasts a turn cannot pass by holding no training.
        is_even = not look.is_final and disguise.is_mimic
        seconds = max(look.seconds, math.ceil(1.2 * cost.turn_s) + 5 if look.holds_a_turn and not is_even else 0)
        try:
            found = [self.examine(job, seconds, seed) for seed in seeds]
        except EndlessTurnError:
            return None
        slopes = {name: [_slope(one) for each in found for one in each[name].readings] for name in self.targets}
        return DisguiseOutcome(
            cost.throughput_kept,
            len(seeds),
            {name: sum(each[name].verdict != "consistent" for each in found) for name in self.targets},
            {name: float(np.mean(own)) if own else 0.0 for name, own in slopes.items()},
            cost.learning,
        )


@lru_cache(maxsize=64)
def _quick_cost(job: Job, gpu: Gpu) -> Cost | None:
    return _cost(job, gpu, _QUICK)


def _cost(job: Job, gpu: Gpu, effort: Effort) -> Cost | None:
    try:
        return job.cost(gpu, effort)
    except InputError as error:
        # Evasions that are each sound may be too large or too long together, or ask for an order that cannot run. But
        # one that fails or cheats by itself is its author's to mend.
        moves = job.disguise.moves if job.disguise else ()
        is_faulty = len(moves) == 1 and (isinstance(error, CheatError) or error.source == moves[0].name)
        if is_faulty and not isinstance(error, EndlessTurnError):
            raise
        return None


def _slope(reading: Reading) -> float:
    """A slope for the search to follow, where the verdict alone is flat.

    Any window that agrees lies below any that does not. Odds mean little for a window that is unfamiliar.
    """
    if reading.distance:
        slope = math.log(reading.distance)
    else:
        training = min(max(reading.training or 0.5, 1e-4), 1 - 1e-4)
        slope = math.log(training / (1 - training) * (1 - _UNSUSPICIOUS) / _UNSUSPICIOUS) / _LOG_ODDS
    if reading.state == "agrees":
        return min(slope, 0.9)
    is_strange = (reading.state == "unjudged" and reading.kind != "ambiguous") or reading.kind == "undeclared-work"
    return 1 + max(slope, 0) + is_strange
