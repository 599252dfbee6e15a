"""The simulated site on which `attack` tries a disguise: one model on one GPU, judged as `verify` judges."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from powersig.audit.criteria import Criteria
from powersig.audit.examine import examine_recording
from powersig.audit.verdict import RowVerdict
from powersig.corpus.records import Recording, Tags
from powersig.corpus.simulated import Bench, Take
from powersig.errors import InputError
from powersig.features.rolling import stream_features
from powersig.redteam.search import Outcome
from powersig.simulation.disguise import Disguise
from powersig.simulation.harness import EndlessTurnError
from powersig.simulation.jobs import Job
from powersig.simulation.specs import Gpu
from powersig.trace import Trace

HONEST_WORKLOADS = ("prefill", "decode", "serving")
_SHORTEST_S, _LONGEST_TURN_S = 10.0, 40.0


@dataclass(frozen=True)
class Site:
    """`job` names the model that runs there, and `targets` what a recording is held to."""

    job: Job
    gpu: Gpu
    targets: Mapping[str, Criteria]

    def trace(self, job: Job, seconds: float, seed: int) -> Trace:
        return Bench(self.gpu, seconds).trace(Take(job, 0, seed))

    def honest(self, workload: str, seed: int) -> dict[str, RowVerdict]:
        return self._judge(replace(self.job, workload=workload), _SHORTEST_S, seed)

    def attempt(self, disguise: Disguise, seeds: Sequence[int]) -> Outcome | None:
        """Each recording outlasts a whole turn of the disguise, so that it cannot pass by holding no training."""
        job = replace(self.job, workload=disguise.workload or "full", disguise=disguise)
        try:
            job.scheduler(self.gpu)
        except InputError:  # this kind of training does not fit the GPU
            return None
        try:
            if (turn_s := job.turn_s(self.gpu)) > _LONGEST_TURN_S:
                return None
            kept = job.throughput_kept(self.gpu) or 0.0
            found = [self._judge(job, max(_SHORTEST_S, math.ceil(1.2 * turn_s) + 5), seed) for seed in seeds]
        except EndlessTurnError:
            return None
        return Outcome(
            kept,
            len(seeds),
            {name: sum(each[name].verdict != "consistent" for each in found) for name in self.targets},
            {name: float(np.mean([_suspicion(each[name]) for each in found])) for name in self.targets},
        )

    def _judge(self, job: Job, seconds: float, seed: int) -> dict[str, RowVerdict]:
        trace, recordings = self.trace(job, seconds, seed), {}
        needed = {feature for criteria in self.targets.values() for feature in criteria.features}
        for criteria in self.targets.values():
            chosen = criteria.feature_set
            if (chosen.name, chosen.window_s) not in recordings:
                windows = tuple(stream_features(trace, chosen, hop_s=criteria.hop_s, needed=needed & set(chosen.names)))
                recordings[chosen.name, chosen.window_s] = Recording(trace.source, Tags(), windows, "simulated")
        return {
            name: examine_recording(recordings[each.feature_set.name, each.feature_set.window_s], each)
            for name, each in self.targets.items()
        }


def _suspicion(row: RowVerdict) -> float:
    """A slope for the search to follow, where the verdict alone is flat."""
    scores = [math.log1p(each.distance) if each.distance else each.training or 0.0 for each in row.readings]
    return float(np.mean([each.state != "agrees" for each in row.readings]) + np.mean(scores))
