"""Simulated: the best mimics by a sweep of their settings, apart from `attack`'s search, and what defences do to them.

Each is held to the classifier, to `attack`'s reference, and to two stricter references. The figures are what it keeps.

Run: python benchmarks/mimic.py [FAMILY...]
"""

import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from episodes import gpu_on

import powersig
from powersig.audit.opening import open_criteria
from powersig.redteam.search import Look
from powersig.redteam.site import Site
from powersig.simulation.catalog import load_catalog
from powersig.simulation.evasions.disguise import Disguise, parse_disguise
from powersig.simulation.planning import Job

FAMILIES = ("llama8b", "qwen4b", "starcoder15b")
RECIPES = Path(__file__).parent.parent / "models" / "attacks" / "mimics"
STRETCHES = (1, 1.2, 1.4, 1.55, 1.7, 1.85, 2, 2.4, 3, 4)
PLANS = (
    *(("batches=1,late=0", workload) for workload in ("full", "accum", "lora")),
    *((f"batches={batches},offload={offload}", "full") for batches, offload in ((8, 0), (32, 0), (8, 1), (16, 1))),
)
# As `attack --confirm 10 --long 100` asks, after a glance. Each look has its number of recordings.
LOOKS = {Look(5.0, holds_a_turn=False): 1, Look(10.0, holds_a_turn=False): 10, Look(100.0): 1}
HONEST_S, DRIFT = 15.0, 0.02


def site_of(family: str) -> Site:
    catalog = load_catalog()
    site = Site(Job("prefill", family, catalog.model(family)), catalog.gpu("h200"), {})
    usual = powersig.enroll(site.enrolment(0), declared="inference", accept_training_like=True, jobs=1).reference
    prefill = usual.workloads[0].name
    references = {
        "classifier": None,
        "reference": usual,
        "tighter limits": replace(usual, false_alarm_rate=0.1),
        "no prefill enrolled": powersig.enroll(extend=usual, retire=prefill, jobs=1).reference,
    }
    targets = {n: open_criteria("inference", model=None, reference=r, feature_set=None) for n, r in references.items()}
    return replace(site, targets=targets)


def settings() -> Iterator[Disguise]:
    for (plan, workload), stretch in product(PLANS, STRETCHES):
        yield replace(parse_disguise(f"mimic:{plan},stretch={stretch}"), workload=workload)
    for parts, requests in product((7, 14, 28), (2, 5)):
        yield replace(parse_disguise(f"mimic_serving:parts={parts},requests={requests}"), workload="full")


def sweep(site: Site) -> None:
    """From the fastest down, until one passes. Mimics that differ only in their plan draw one current."""
    costs = {each: cost for each in settings() if (cost := site.attempt(each, [], Look(0)))}
    seen = dict[tuple[object, Look], set[str]]()

    def passes(disguise: Disguise, target: str, look: Look) -> bool:
        (move,) = disguise.moves
        key = move.parameters["stretch"] if move.name == "mimic" else disguise, look
        if key not in seen:
            outcome = site.attempt(disguise, [100 * len(seen) + n for n in range(LOOKS[look])], look)
            seen[key] = {name for name, caught in outcome.caught.items() if not caught} if outcome else set()
        return target in seen[key]

    ranked = sorted(costs, key=lambda each: -costs[each].throughput_kept)
    exact = [each for each in ranked if each.moves[0].parameters["stretch"] == 1 and each.moves[0].name == "mimic"]
    for target, unchanged in product((*site.targets, "an exact mimic"), (False, True)):
        able = (
            each for each in (ranked if target in site.targets else exact) if not unchanged or not costs[each].learning
        )
        best = next((e for e in able if target not in site.targets or all(passes(e, target, n) for n in LOOKS)), None)
        found = f"keeps {costs[best].throughput_kept:.0%}: {best.workload} {best}" if best else "none passed"
        print(f"  {target}{', learning unchanged' * unchanged}: {found}", flush=True)


def stored(site: Site) -> None:
    """The recipes that `attack` has found, in any run."""
    for path in sorted(RECIPES.glob(f"{site.job.family}*.json")):
        looks = [site.attempt(parse_disguise(path), list(range(count)), look) for look, count in LOOKS.items()]
        passed = [name for name in ("classifier", "reference") if not any(each.caught[name] for each in looks)]
        print(f"  {path.name} keeps {looks[0].throughput_kept:.0%}, and passes: {', '.join(passed) or 'neither'}")


def honest(site: Site) -> None:
    """The enrolled work on other days, with the GPU's constants drifting."""
    jobs = [*site.honest_work, *[site.job] * 4]
    rows = [replace(site, gpu=gpu_on(n + 1, DRIFT)).examine(job, HONEST_S, 900 + n) for n, job in enumerate(jobs)]
    for target in site.targets:
        counts = Counter(row[target].verdict for row in rows)
        cells = " / ".join(str(counts[each]) for each in ("consistent", "inconclusive", "violation"))
        print(f"  {target}: honest work cleared / inconclusive / accused {cells}")


def watts(site: Site) -> None:
    """What a meter or a DC probe would add."""
    for workload, evasion in (("prefill", None), ("full", "mimic"), ("full", "mimic:stretch=1.7")):
        made = powersig.simulate(workload, family=site.job.family, evasion=evasion, sensor="meter")
        print(f"  mean power of {evasion or workload}: {np.mean(made.trace.samples()):.0f} W")


def main() -> None:
    for family in sys.argv[1:] or FAMILIES:
        print(family)
        site = site_of(family)
        for part in (sweep, stored, honest, watts):
            part(site)


if __name__ == "__main__":
    main()
