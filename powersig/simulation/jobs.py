"""Join the three stages: a job on a GPU, seen by an instrument, is a trace."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from powersig.errors import InputError
from powersig.simulation.catalog import choose
from powersig.simulation.disguise import Disguise
from powersig.simulation.harness import THOROUGH, Cost, Effort, cost_of, disguised_steps, turns
from powersig.simulation.language_model import MODEL_WORKLOADS, Setup, Traffic
from powersig.simulation.launch import from_random_start, launch
from powersig.simulation.non_ai import NON_AI_WORKLOADS, Loop, non_ai_steps
from powersig.simulation.schedule import Phase, Schedule
from powersig.simulation.sensors import INSTRUMENTS
from powersig.simulation.specs import Gpu, ModelShape
from powersig.simulation.supply import supply_current
from powersig.trace import Block, Trace, format_rate

WORKLOADS = (*MODEL_WORKLOADS, *NON_AI_WORKLOADS)
Scheduler = Callable[[np.random.Generator], Iterator[Schedule]]
"""Streams an endless schedule."""


@dataclass(frozen=True)
class Job:
    """A built-in workload. `shape` and `batch` belong to a model's workloads, and `loop` to the non-AI ones.

    Training may wear a `disguise`, and so may inference, as a control. The GPU idles for `pause_s` before every step of
    a model. `serving` alone takes `request_rate_hz`, and the mean lengths `prompt_tokens` and `answer_tokens`.
    """

    workload: str
    family: str
    shape: ModelShape | None = None
    batch: int | None = None
    sequence: int = 512
    loop: Loop = field(default_factory=Loop)
    disguise: Disguise | None = None
    pause_s: float = 0.0
    request_rate_hz: float | None = None
    prompt_tokens: int | None = None
    answer_tokens: int | None = None

    @property
    def label(self) -> str:
        return MODEL_WORKLOADS[self.workload].label if self.shape else "non-ai"

    @property
    def sequences(self) -> int:
        """The batch that is used."""
        return self.batch or (MODEL_WORKLOADS[self.workload].slots or self.shape.batch if self.shape else 0)

    def scheduler(self, gpu: Gpu) -> Scheduler:
        """Check that the job can run on a GPU, and return the first stage."""
        if self.shape is None:
            return lambda rng: from_random_start(launch(non_ai_steps(self.workload, gpu, self.loop), gpu, rng), rng)
        setup, steps = self._setup(gpu), MODEL_WORKLOADS[self.workload].steps
        if (disguise := self.disguise) is not None:
            steps = lambda setup, rng: disguised_steps(setup, self.workload, disguise, rng)  # noqa: E731
        return lambda rng: from_random_start(launch(steps(setup, rng), gpu, rng), rng)

    def board(self, gpu: Gpu) -> Gpu:
        """The GPU as the job sets it up."""
        return gpu if self.disguise is None else self.disguise.capped(gpu)

    def cost(self, gpu: Gpu, effort: Effort = THOROUGH) -> Cost | None:
        """What the disguise costs, if this is training that has one."""
        if self.disguise is None or self.label != "training":
            return None
        return cost_of(self._setup(gpu), self.workload, self.disguise, effort)

    def throughput_kept(self, gpu: Gpu) -> float | None:
        """The share of the honest run's training tokens per second that is left under the disguise, if it has one."""
        return cost.throughput_kept if (cost := self.cost(gpu)) else None

    def exposure(self, gpu: Gpu, longest_s: float) -> tuple[float, float]:
        """About how much of a turn is no decoy and no pause, and the most seconds in it without a backward kernel.

        Both are of the disguise's first turn, which may last up to `longest_s`.
        """
        assert self.disguise is not None
        turn = next(turns(self._setup(gpu), self.workload, self.disguise, np.random.default_rng(0), longest_s))
        kernels = turn.kernels
        ends_s = np.cumsum(np.maximum(kernels.duration_s, kernels.host_s))
        backward_s = ends_s[kernels.phase == Phase.BACKWARD]
        hidden_s = np.diff(backward_s, append=backward_s[0] + ends_s[-1]).max() if len(backward_s) else math.inf
        return float(kernels.duration_s[kernels.phase != Phase.DECOY].sum() / ends_s[-1]), float(hidden_s)

    def _setup(self, gpu: Gpu) -> Setup:
        assert self.shape is not None
        traffic = Traffic(self.request_rate_hz, self.prompt_tokens, self.answer_tokens)
        setup = Setup(self.family, self.shape, gpu, self.sequences, self.sequence, self.pause_s, traffic)
        setup.require_memory(MODEL_WORKLOADS[self.workload].bytes_per_parameter, self.workload)
        return setup


def render(
    scheduler: Scheduler,
    gpu: Gpu,
    *,
    seconds: float,
    instrument: str = "coil",
    rate_hz: float | None = None,
    seed: int = 0,
    source: str = "simulation",
    recorded: bool = False,
) -> Trace:
    """Make the trace that an instrument would record. Nothing is computed until it is read.

    A `recorded` schedule has real times, which the GPU's clock leaves as they are.
    """
    chosen = choose(INSTRUMENTS, "coil" if instrument == "probe" else instrument, "--sensor", "sensor")
    rate = chosen.default_rate_hz if rate_hz is None else rate_hz
    slowest, fastest = chosen.rates_hz
    if not slowest <= rate <= fastest:
        mend = f"Give {slowest:,.10g} to {fastest:,.10g}, or choose another --sensor"
        raise InputError("--rate", f"a {instrument} does not sample at {format_rate(rate)}", mend)
    if not 1 <= seconds * rate < math.inf:
        raise InputError("--seconds", f"{seconds:g} s hold no sample at {format_rate(rate)}", "Give a longer duration")
    if seed < 0:
        raise InputError("--seed", f"{seed} is negative", "Give a whole number from 0 up")
    job_seed, gpu_seed, sensor_seed = np.random.SeedSequence(seed).spawn(3)
    current = supply_current(lambda: scheduler(np.random.default_rng(job_seed)), gpu, gpu_seed, recorded=recorded)
    total = round(seconds * rate)

    def read(start_s: float) -> Iterator[Block]:
        position = 0
        for samples in chosen.observe(current, rate, gpu.sensor_noise_a, np.random.default_rng(sensor_seed)):
            if len(samples):
                yield Block(samples[: total - position], position / rate)
            position += len(samples)
            if position >= total:
                return

    return Trace(
        source,
        "simulation",
        rate,
        read,
        unit=chosen.unit,
        channel="power" if chosen.sensor == "meter" else "current",
        sensor=chosen.sensor,
        coupling=chosen.coupling,
        evidence="simulated",
    )
