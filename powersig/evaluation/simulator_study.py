"""The two studies of the simulator against measured rows: checking its constants, and fitting them."""

import os
from dataclasses import dataclass, replace

from powersig.corpus.dataset import Dataset
from powersig.corpus.embedded import EMBEDDED_TABLES
from powersig.corpus.loading import LabelledCorpus
from powersig.errors import InputError
from powersig.evaluation.scoring import Score
from powersig.evaluation.simulator_check import (
    SimulatorCheck,
    compare_with_measured,
    measured_rows,
    paper_design,
    score_held_out,
)
from powersig.evaluation.simulator_fit import SimulatorFit, fit_constants, save_constants
from powersig.parallel import Progress
from powersig.simulation.catalog import Catalog, load_catalog, starting_gpu
from powersig.simulation.specs import Gpu

CAPTURES = 3
_IN_SAMPLE = (
    "In-sample: the built-in constants were fitted to llm-corpus.csv. `powersig simulator fit --hold-out` scores "
    "families that the constants have not seen."
)


@dataclass(frozen=True, kw_only=True)
class FittedSimulator(SimulatorFit):
    """A fit to all families. `held_out` scores a simulation-only classifier on families that its constants missed."""

    corpus: str
    held_out: Score | None
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Study:
    """A corpus, and the GPU of a catalog that is to match it."""

    corpus: LabelledCorpus
    catalog: Catalog
    gpu: str
    jobs: int | None
    progress: Progress | None

    def check(self, seed: int) -> SimulatorCheck:
        measured, _, warnings = measured_rows(self.corpus, self.catalog)
        if len(set(measured.labels)) < 2:
            raise InputError(measured.name, "holds only one class", "Add recordings with another label")
        result = compare_with_measured(measured, self._simulated(self.catalog.gpu(self.gpu), seed), self.gpu)
        notes = (_IN_SAMPLE,) if EMBEDDED_TABLES[0].name in measured.name else ()
        return replace(result, notes=notes, warnings=warnings)

    def fit(self, rounds: int, out: str | os.PathLike[str] | None, *, hold_out: bool) -> FittedSimulator:
        """The built-in H200 starts from its first guesses, since its fitted values have seen every family."""
        own = self.catalog.gpu(self.gpu)
        start = starting_gpu() if own == load_catalog().gpu("h200") else own
        _, measured, warnings = measured_rows(self.corpus, self.catalog)
        if hold_out and len(set(measured.families)) < 2:
            raise InputError(measured.name, "has one family, so none can be held out", "Leave out --hold-out")

        def fitted(part: Dataset) -> SimulatorFit:
            return fit_constants(start, self.catalog, part, rounds=rounds, jobs=self.jobs, progress=self.progress)

        def simulate_like(part: Dataset) -> Dataset:
            return self._simulated(replace(start, **fitted(part).constants), 0)

        whole = fitted(measured)
        if out is not None:  # before the held-out fits, which take as long again
            save_constants(whole, self.gpu, out)
        held_out = score_held_out(measured, simulate_like) if hold_out else None
        return FittedSimulator(**vars(whole), corpus=measured.name, held_out=held_out, warnings=warnings)

    def _simulated(self, gpu: Gpu, seed: int) -> Dataset:
        return paper_design(self.catalog, gpu, captures=CAPTURES, seed=seed, jobs=self.jobs, progress=self.progress)
