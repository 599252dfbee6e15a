"""Loops like those of real scientific and media codes. Each function draws one time step or frame.

They are as periodic as training, and some are as symmetric in time: multigrid goes down its levels and up again.
"""

from collections.abc import Callable

import numpy as np

from powersig.simulation.schedule import Kernels, Kind, Phase
from powersig.simulation.world.draws import between

Rng = np.random.Generator
_GENERAL = (Kind.ARITHMETIC, Kind.ARITHMETIC, Kind.MEMORY)


def _some(rng: Rng, count: float, usual_s: float, kinds: tuple[Kind, ...] = _GENERAL, waits: float = 0.0) -> Kernels:
    """So many different kernels, whose times scatter round the usual one. The host waits before a share of them."""
    count = max(round(count), 1)
    duration_s = usual_s * np.exp(rng.uniform(0.2, 1.8) * rng.standard_normal(count)) + 1.5e-6
    kind, phase = rng.choice(kinds, count).astype(np.int8), np.full(count, Phase.OTHER, np.int8)
    waiting = rng.random(count) < waits
    return Kernels(kind, phase, duration_s, 4e-6 + waiting * between(rng, 3e-6, 3e-4), waiting)


def scaled(kernels: Kernels, factor: float) -> Kernels:
    """The same kernels on a problem that is so many times as large."""
    return Kernels(kernels.kind, kernels.phase, kernels.duration_s * factor + 1e-6, kernels.host_s, kernels.waits)


def _times(rng: Rng, most: float) -> int:
    return round(between(rng, 1, most))


def _stencils(rng: Rng) -> Kernels:
    """Explicit hydrodynamics: sweeps over a grid, with the small kernels and copies of a halo exchange between."""
    sweep_s, halo = between(rng, 5e-5, 1e-2), _some(rng, between(rng, 1, 30), 4e-6, (*_GENERAL, Kind.TRANSFER), 0.5)
    sweeps = (_some(rng, between(rng, 1, 6), sweep_s, waits=0.3) for _ in range(_times(rng, 20)))
    return Kernels.join([part for sweep in sweeps for part in (sweep, halo)[: rng.integers(1, 3)]])


def _krylov(rng: Rng) -> Kernels:
    """Conjugate gradients: a sparse product, vector updates, and dot products that the host waits for."""
    vector_s = between(rng, 5e-6, 3e-2)
    product = _some(rng, 1, 4 * vector_s, (Kind.LATENCY, Kind.ARITHMETIC, Kind.MEMORY))
    iteration = Kernels.join([product, _some(rng, between(rng, 3, 12), vector_s, (Kind.MEMORY,), 0.3)])
    return Kernels.join([_some(rng, between(rng, 1, 10), 5 * vector_s), iteration.repeated(_times(rng, 200))])


def _multigrid(rng: Rng) -> Kernels:
    smoother = _some(rng, between(rng, 1, 5), between(rng, 1e-4, 2e-2), waits=0.1).repeated(_times(rng, 4))
    down = [scaled(smoother, factor) for factor in float(rng.choice([4, 8])) ** -np.arange(rng.integers(3, 9))]
    return Kernels.join([*down, down[-1].repeated(_times(rng, 50)), *reversed(down)])


def _particles(rng: Rng) -> Kernels:
    """Molecular dynamics: forces and integration, and every so many steps a sort and a new neighbour list."""
    force_s = between(rng, 3e-5, 0.2)
    step = Kernels.join([_some(rng, _times(rng, 3), force_s), _some(rng, _times(rng, 15), force_s / 30, waits=0.2)])
    rebuild = _some(rng, _times(rng, 8), force_s / 10, (Kind.MEMORY, Kind.LATENCY)).repeated(_times(rng, 6))
    return Kernels.join([rebuild, step.repeated(_times(rng, 100))])


def _factorisation(rng: Rng) -> Kernels:
    """Blocked LU or an eigensolver: a panel of small kernels, then a matrix product on the ever smaller rest."""
    panel = _some(rng, _times(rng, 5), between(rng, 2e-6, 1e-4), waits=0.1).repeated(_times(rng, 40))
    product = _some(rng, _times(rng, 3), between(rng, 5e-5, 5e-2), (Kind.MATRIX,))
    left = np.linspace(1, 0.05, round(between(rng, 4, 100)))
    return Kernels.join([part for share in left for part in (panel, scaled(product, share**2))])


def _spectral(rng: Rng) -> Kernels:
    """Three-dimensional transforms with their transposes, a product in Fourier space, and the way back."""
    pass_s = between(rng, 2e-5, 2e-2)
    transform = _some(rng, int(rng.integers(2, 7)), pass_s, (*_GENERAL, Kind.TRANSFER, Kind.LATENCY))
    fields = _times(rng, 9)
    back = transform.part(slice(None, None, -1))
    return Kernels.join([transform.repeated(fields), _some(rng, _times(rng, 6), pass_s), back.repeated(fields)])


def _graph(rng: Rng) -> Kernels:
    """A search whose frontier swells and dwindles, with the host deciding after each round."""
    visit = _some(rng, _times(rng, 20), between(rng, 1e-6, 3e-3), (*_GENERAL, Kind.LATENCY, Kind.TRANSFER), 0.5)
    rounds = np.linspace(-3, 3, round(between(rng, 5, 100)))
    return Kernels.join([scaled(visit, share) for share in np.exp(rng.normal(-(rounds**2), 0.3))])


def _chemistry(rng: Rng) -> Kernels:
    """A self-consistent field: batches of integrals of uneven size, contracted by matrix products."""
    batch = _some(rng, _times(rng, 12), between(rng, 1e-5, 5e-2), (*_GENERAL, Kind.MATRIX), 0.3)
    sizes = np.exp(rng.uniform(0, 1) * rng.standard_normal(_times(rng, 60)))
    solver = _some(rng, _times(rng, 6), 5e-6, waits=0.1).repeated(_times(rng, 500))
    return Kernels.join([*(scaled(batch, size) for size in sizes), solver])


def _frames(rng: Rng) -> Kernels:
    """Rendering, transcoding or signal processing: a chain of filters between copies."""
    return _some(rng, between(rng, 2, 60), between(rng, 1e-5, 1e-2), (*_GENERAL, *_GENERAL, Kind.TRANSFER), 0.15)


def _sampling(rng: Rng) -> Kernels:
    """Monte Carlo, hashing or a benchmark: a few kernels, each over and over."""
    kernel_s, kinds = between(rng, 1e-5, 0.3), (*_GENERAL, *_GENERAL, Kind.MATRIX, Kind.TRANSFER)
    return Kernels.join([_some(rng, 1, kernel_s, kinds, 0.4).repeated(_times(rng, 100)) for _ in range(_times(rng, 5))])


HPC_CODES: dict[str, Callable[[Rng], Kernels]] = {
    "stencils": _stencils,
    "krylov": _krylov,
    "multigrid": _multigrid,
    "particles": _particles,
    "factorisation": _factorisation,
    "spectral": _spectral,
    "graph": _graph,
    "chemistry": _chemistry,
    "frames": _frames,
    "sampling": _sampling,
}
