"""Work that is not AI: the loops of scientific and media codes, written from their algorithms."""

import numpy as np

from powersig.simulation.kernels import Kernels, Kind
from powersig.simulation.world.bench import GENERAL, Rng, assorted, between, size_in


def scaled(kernels: Kernels, factor: float) -> Kernels:
    """The same kernels on a problem that is so many times as large."""
    return Kernels(kernels.kind, kernels.phase, kernels.duration_s * factor + 1e-6, kernels.host_s, kernels.waits)


def _times(rng: Rng, most: float) -> int:
    return size_in(rng, 1, most)


def _stencils(rng: Rng) -> Kernels:
    """Explicit hydrodynamics: sweeps over a grid, with the small kernels and copies of a halo exchange between."""
    sweep_s, halo = between(rng, 5e-5, 1e-2), assorted(rng, _times(rng, 30), 4e-6, (*GENERAL, Kind.TRANSFER), 0.5)
    sweeps = (assorted(rng, _times(rng, 6), sweep_s, waits=0.3) for _ in range(_times(rng, 20)))
    return Kernels.join([part for sweep in sweeps for part in (sweep, halo)[: rng.integers(1, 3)]])


def _krylov(rng: Rng) -> Kernels:
    """Conjugate gradients: a sparse product, vector updates, and dot products that the host waits for."""
    vector_s = between(rng, 5e-6, 3e-2)
    product = assorted(rng, 1, 4 * vector_s, (Kind.LATENCY, Kind.ARITHMETIC, Kind.MEMORY))
    iteration = Kernels.join([product, assorted(rng, size_in(rng, 3, 12), vector_s, (Kind.MEMORY,), 0.3)])
    return Kernels.join([assorted(rng, _times(rng, 10), 5 * vector_s), iteration.repeated(_times(rng, 200))])


def _multigrid(rng: Rng) -> Kernels:
    smoother = assorted(rng, _times(rng, 5), between(rng, 1e-4, 2e-2), waits=0.1).repeated(_times(rng, 4))
    down = [scaled(smoother, factor) for factor in float(rng.choice([4, 8])) ** -np.arange(rng.integers(3, 9))]
    return Kernels.join([*down, down[-1].repeated(_times(rng, 50)), *reversed(down)])


def _particles(rng: Rng) -> Kernels:
    """Molecular dynamics: forces and integration, and every so many steps a sort and a new neighbour list."""
    force_s = between(rng, 3e-5, 0.2)
    step = Kernels.join(
        [assorted(rng, _times(rng, 3), force_s), assorted(rng, _times(rng, 15), force_s / 30, waits=0.2)]
    )
    rebuild = assorted(rng, _times(rng, 8), force_s / 10, (Kind.MEMORY, Kind.LATENCY)).repeated(_times(rng, 6))
    return Kernels.join([rebuild, step.repeated(_times(rng, 100))])


def _factorisation(rng: Rng) -> Kernels:
    """Blocked LU or an eigensolver: a panel of small kernels, then a matrix product on the ever smaller rest."""
    panel = assorted(rng, _times(rng, 5), between(rng, 2e-6, 1e-4), waits=0.1).repeated(_times(rng, 40))
    product = assorted(rng, _times(rng, 3), between(rng, 5e-5, 5e-2), (Kind.MATRIX,))
    left = np.linspace(1, 0.05, size_in(rng, 4, 100))
    return Kernels.join([part for share in left for part in (panel, scaled(product, share**2))])


def _spectral(rng: Rng) -> Kernels:
    """Three-dimensional transforms with their transposes, a product in Fourier space, and the way back."""
    pass_s = between(rng, 2e-5, 2e-2)
    transform = assorted(rng, int(rng.integers(2, 7)), pass_s, (*GENERAL, Kind.TRANSFER, Kind.LATENCY))
    fields = _times(rng, 9)
    back = transform.part(slice(None, None, -1))
    return Kernels.join([transform.repeated(fields), assorted(rng, _times(rng, 6), pass_s), back.repeated(fields)])


def _graph(rng: Rng) -> Kernels:
    """A search whose frontier swells and dwindles, with the host deciding after each round."""
    visit = assorted(rng, _times(rng, 20), between(rng, 1e-6, 3e-3), (*GENERAL, Kind.LATENCY, Kind.TRANSFER), 0.5)
    rounds = np.linspace(-3, 3, size_in(rng, 5, 100))
    return Kernels.join([scaled(visit, share) for share in np.exp(rng.normal(-(rounds**2), 0.3))])


def _chemistry(rng: Rng) -> Kernels:
    """A self-consistent field: batches of integrals of uneven size, contracted by matrix products."""
    batch = assorted(rng, _times(rng, 12), between(rng, 1e-5, 5e-2), (*GENERAL, Kind.MATRIX), 0.3)
    sizes = np.exp(rng.uniform(0, 1) * rng.standard_normal(_times(rng, 60)))
    solver = assorted(rng, _times(rng, 6), 5e-6, waits=0.1).repeated(_times(rng, 500))
    return Kernels.join([*(scaled(batch, size) for size in sizes), solver])


def _frames(rng: Rng) -> Kernels:
    """Rendering, transcoding or signal processing: a chain of filters between copies."""
    return assorted(rng, size_in(rng, 2, 60), between(rng, 1e-5, 1e-2), (*GENERAL, *GENERAL, Kind.TRANSFER), 0.15)


def _sampling(rng: Rng) -> Kernels:
    """Monte Carlo, hashing or a benchmark: a few kernels, each over and over."""
    kernel_s, kinds = between(rng, 1e-5, 0.3), (*GENERAL, *GENERAL, Kind.MATRIX, Kind.TRANSFER)
    return Kernels.join(
        [assorted(rng, 1, kernel_s, kinds, 0.4).repeated(_times(rng, 100)) for _ in range(_times(rng, 5))]
    )


# Loops like those of real scientific and media codes. Each function draws one time step or frame. They are as periodic
# as training, and some are as symmetric in time: multigrid goes down its levels and up again.
HPC_CODES = {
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
