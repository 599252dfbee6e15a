"""A GPU and a probe at random. Neither draw knows what will run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import signal

from powersig.dsp.coupling import COIL_CORNER_HZ
from powersig.simulation.recursive import ROW, RecursiveFilter
from powersig.simulation.specs import Gpu
from powersig.simulation.world.draws import between
from powersig.trace import Block, Floats, Trace

# Each is drawn from this many times less to this many times more than on the fitted H200.
_BLURS = {
    "supply_hz": 1.6,
    "supply_q": 1.4,
    "bulk_hz": 2.0,
    "bulk_gain": 1.2,
    "ramp_s": 2.0,
    "matrix_tail_s": 2.5,
    "memory_tail_s": 2.5,
    "matrix_ripple": 2.0,
    "memory_ripple": 2.0,
    "background_load": 3.0,
    "sensor_noise_a": 3.0,
    "clock_wander": 2.5,
    "attention_load": 1.3,
    "arithmetic_load": 1.2,
    "memory_load": 1.25,
    "latency_load": 1.3,
    "sync_pause_s": 3.0,
    "step_pause_s": 3.0,
}
_HARMONICS = np.arange(1, 10)
_HUM_RATE_HZ = 20_000


def draw_gpu(h200: Gpu, rng: np.random.Generator, *, any_speed: bool = True) -> Gpu:
    """A board like the H200, with other loads and another supply, and from a desktop card's speed to twice its own."""
    blurred = {name: getattr(h200, name) * between(rng, 1 / most, most) for name, most in _BLURS.items()}
    speed = between(rng, 0.06, 2) if any_speed else between(rng, 0.4, 1.5)
    return replace(
        h200,
        **blurred,
        matrix_tflops=h200.matrix_tflops * speed,
        bandwidth_tb_s=h200.bandwidth_tb_s * speed**0.8 * between(rng, 0.6, 1.4),
        launch_s=between(rng, 3e-6, 40e-6 if any_speed else 12e-6),
        gap_s=between(rng, 0.3e-6, 3e-6),
        jitter=between(rng, 0.001, 0.025),
        power_cap_w=h200.power_cap_w * rng.uniform(0.7, 1.2),
    )


@dataclass(frozen=True)
class Probe:
    """A coil that passes `corner_hz` to `bandwidth_hz`, and picks up mains harmonics of these amplitudes.

    The bandwidth must not be exactly a quarter of the rate, where the filter would lose a pole.
    """

    corner_hz: float
    bandwidth_hz: float
    mains_hz: float
    hum_a: tuple[complex, ...]

    def listen(self, current: Trace) -> Trace:
        """Its recording of a current, which a clamp took at the simulator's own rate."""
        rate_hz = current.rate_hz
        high = signal.butter(1, self.corner_hz, "highpass", fs=rate_hz)
        low = signal.butter(1, self.bandwidth_hz, fs=rate_hz)
        above, below = map(np.convolve, high, low)

        def read(start_s: float) -> Iterator[Block]:
            band = None
            for block in current.read(start_s):
                count = len(block.samples)
                band = band or RecursiveFilter(above, below, level=float(block.samples[:1000].mean()))
                samples = band(np.pad(block.samples, (0, -count % ROW), "edge"))[:count]
                yield Block(
                    samples + self._hum(block.start_s, count, rate_hz) if self.hum_a else samples, block.start_s
                )

        return replace(current, read=read, coupling="ac")

    def _hum(self, start_s: float, count: int, rate_hz: float) -> Floats:
        times_s = np.arange(0, count / rate_hz + 1 / _HUM_RATE_HZ, 1 / _HUM_RATE_HZ)
        turn = np.exp(2j * np.pi * self.mains_hz * (start_s + times_s))
        hum = np.polynomial.polynomial.polyval(turn, (0, *self.hum_a)).real
        return np.interp(np.arange(count) / rate_hz, times_s, hum).astype(np.float32)


def draw_probe(rng: np.random.Generator) -> Probe:
    """Half have the published coil's corner, which the front end also gives to a DC probe. A quarter hum."""
    corner_hz = COIL_CORNER_HZ if rng.random() < 0.5 else between(rng, 8, 100)
    lines = rng.standard_normal((len(_HARMONICS), 2)) @ [1, 1j] / _HARMONICS ** rng.uniform(0.5, 2)
    hum_a = tuple((lines * between(rng, 0.01, 1.0)).tolist()) if rng.random() < 0.25 else ()
    return Probe(corner_hz, between(rng, 8e3, 90e3), rng.choice([50, 60]) + rng.uniform(-0.1, 0.1), hum_a)
