"""Take up an earlier reference: its workloads, less those that are retired, and the step to add to its history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from powersig import __version__
from powersig.audit.contribution import contributions_of
from powersig.audit.declaration import IDLE
from powersig.audit.reference import Reference, Revision
from powersig.audit.workload_fit import Workload
from powersig.errors import InputError
from powersig.formats.faults import listing


@dataclass(frozen=True)
class Parent:
    """The reference that a new one begins from, the SHA-256 of its file, and the workloads to leave out."""

    reference: Reference
    sha256: str
    retired: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        names = list(dict.fromkeys(each.name for each in self.reference.workloads))
        if unknown := [name for name in self.retired if name not in names]:
            cause = f"the reference has no workload called {unknown[0]!r}"
            raise InputError("--retire", cause, f"Choose from {listing(names, 20)}")

    def workloads(self, hop_s: float) -> Iterator[Workload]:
        reference, signature = self.reference, self.reference.signature
        names = [each.name for each in reference.workloads]
        for number, (summary, pattern) in enumerate(zip(reference.workloads, signature.patterns, strict=True)):
            if summary.name not in self.retired:
                summary = replace(summary, label=summary.label or only_label(reference.labels))
                parts = tuple(contributions_of(summary, pattern, reference.sources, hop_s))
                is_first = names.index(summary.name) == number
                warm_ups = tuple(each for each in signature.warm_ups if is_first and each.pattern.name == summary.name)
                yield Workload(summary, pattern, parts, warm_ups)

    @property
    def labels(self) -> tuple[str, ...]:
        """A label goes with the last of its workloads, so that it need no longer be declared."""
        workloads = self.reference.workloads
        kept = {each.label for each in workloads if each.name not in self.retired}
        gone = set() if "" in kept else {each.label for each in workloads} - kept - {IDLE}
        return tuple(label for label in self.reference.labels if label not in gone)

    @property
    def sources(self) -> tuple[str, ...]:
        own = [(each.name, origin.source) for each in self.reference.workloads for origin in each.origins]
        gone = {source for _, source in own} - {source for name, source in own if name not in self.retired}
        return tuple(each for each in self.reference.sources if each not in gone)

    def history(self, added: Sequence[str]) -> tuple[Revision, ...]:
        return (*self.reference.history, Revision(self.sha256, tuple(added), self.retired, __version__))


def only_label(labels: Sequence[str]) -> str:
    """The label of work that a manifest did not label, if the declaration leaves no choice."""
    working = [label for label in labels if label != IDLE]
    return working[0] if len(working) == 1 else ""
