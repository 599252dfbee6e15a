"""The shipped model on real kernel timelines and their twins. The times are measured, and the current is simulated.

A twin is a training timeline's forward passes without the rest, so it is inference from the very same source. Each has
a second form, in which one pass is looped.

Run: python benchmarks/twins.py DATA/timelines
"""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import powersig
from powersig.corpus.sources import list_timelines
from powersig.evaluation.simulator import render_timeline
from powersig.simulation.catalog import load_catalog
from powersig.simulation.timelines.files import Events, read_events
from powersig.simulation.timelines.replay import find_steps, is_linear, is_update
from powersig.trace import LABELS

BACKWARD = re.compile("backward|[wd]grad|bwd|_bw_|bprop", re.IGNORECASE)
# A forward pass has about a third of a step's products. Far from that, the names do not show where it ends.
LEAST_SHARE, MOST_SHARE = 0.2, 0.55
SAID = (*LABELS, "inconclusive")


def forward_pass(names: tuple[str, ...]) -> slice | None:
    """From the end of any update to the last product before the first kernel that computes a gradient."""
    backward = next((n for n, name in enumerate(names) if BACKWARD.search(name)), 0)
    products = np.flatnonzero([is_linear(name) for name in names])
    if not len(products) or not LEAST_SHARE <= np.mean(products < backward) <= MOST_SHARE:
        return None
    first = max((n + 1 for n in range(backward) if is_update(names[n])), default=0)
    return slice(first, products[products < backward][-1] + 1)


def joined(events: Events, parts: list[slice]) -> Events:
    """Some stretches in a row, each after the pause that it had."""
    starts, ends, names, edges, now_s = [], [], [], [0], 0.0
    for part in parts:
        now_s += max(events.start_s[part.start] - events.end_s[: part.start].max(), 0) if names else 0
        shift_s = now_s - events.start_s[part.start]
        starts.append(events.start_s[part] + shift_s)
        ends.append(events.end_s[part] + shift_s)
        names += events.names[part]
        edges.append(len(names))
        now_s = ends[-1].max()
    return Events(np.concatenate(starts), np.concatenate(ends), tuple(names), (), tuple(edges))


def cases(folder: Path) -> Iterator[tuple[str, str, str, Events]]:
    """Each one's group, name, label and events."""
    for listed in list_timelines(folder, None, None):
        events = read_events(listed.path)
        if listed.label in LABELS:
            yield f"real {listed.label}", listed.name, listed.label, events
        if listed.label in ("inference", "non-ai"):
            continue
        cuts = [(a, forward_pass(events.names[a:b])) for a, b in pairwise(events.marked_steps or find_steps(events))]
        if passes := [slice(first + cut.start, first + cut.stop) for first, cut in cuts if cut]:
            yield "twins", listed.name, "inference", joined(events, passes)
            yield "twins, one pass looped", listed.name, "inference", joined(events, [passes[len(passes) // 2]])


def main() -> None:
    gpu, counts, truths, chances = load_catalog().gpu("h200"), defaultdict(Counter), [], []
    for group, _, label, events in cases(Path(sys.argv[1])):
        (said,) = powersig.classify(render_timeline(events, 5.0, gpu)[0]).results
        counts[group][said.label] += 1
        truths.append(label == "training")
        chances.append(said.probabilities["training"] or 0)
    print(f"{'':24}", *(f"{each:>13}" for each in SAID))
    for group, own in sorted(counts.items()):
        print(f"{group:24}", *(f"{own[each]:13}" for each in SAID))
    print(f"AUC of training against the rest: {roc_auc_score(truths, chances):.3f}")


if __name__ == "__main__":
    main()
