"""How often the shipped model gives one simulated AI recording the same label at four sample rates.

Run: python benchmarks/rate_agreement.py
"""

from collections import Counter

from joblib import Parallel, delayed

import powersig
from powersig.simulation.catalog import PAPER_FAMILIES

RATES_HZ = (9_765_625, 200_000, 48_000, 38_000)
WORKLOADS = ("prefill", "decode", "serving", "full", "accum", "lora")


def labels(workload: str, family: str, seed: int) -> list[str]:
    traces = [powersig.simulate(workload, family=family, rate_hz=rate_hz, seed=seed).trace for rate_hz in RATES_HZ]
    return [result.label for result in powersig.classify(traces).results]


def main() -> None:
    cases = [(workload, family) for workload in WORKLOADS for family in PAPER_FAMILIES]
    found = Parallel(n_jobs=-1)(delayed(labels)(*case, seed) for seed, case in enumerate(cases))
    for case, said in zip(cases, found, strict=True):
        if len(set(said)) > 1:
            print("differs:", *case, dict(zip(RATES_HZ, said, strict=True)))
    for workload in WORKLOADS:
        at_200k = Counter(said[1] for (name, _), said in zip(cases, found, strict=True) if name == workload)
        print(f"{workload} at 200 kS/s: {dict(at_200k)}")
    same = sum(len(set(said)) == 1 for said in found)
    print(f"The same label at every rate: {same} of {len(cases)} ({same / len(cases):.1%})")


if __name__ == "__main__":
    main()
