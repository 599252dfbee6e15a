"""Choose traces from the listing of the paper's dataset."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from powersig.corpus.hub import RemoteFile
from powersig.corpus.records import parse_label
from powersig.corpus.stores import tags_from_name
from powersig.errors import InputError
from powersig.formats.faults import listing

_TRACE = re.compile(r"(\w+/power/(\w[\w.-]*))/channels/power/(shard_\d+/capture_(\d+))\.npy")


@dataclass(frozen=True)
class RemoteTrace:
    """One trace of the dataset, and the file that describes it."""

    label: str
    capture: int
    samples: RemoteFile
    record: RemoteFile | None


def select_traces(
    files: Sequence[RemoteFile], families: Sequence[str] | None, kinds: Sequence[str] | None, captures: int | None
) -> tuple[list[RemoteTrace], tuple[str, ...]]:
    """The traces, the first captures of all workloads first, and a warning of any whose labels are not understood."""
    by_path = {each.path: each for each in files}
    found = [
        RemoteTrace(match[2], int(match[4]), file, by_path.get(f"{match[1]}/records/{match[3]}.json"))
        for file in files
        if (match := _TRACE.fullmatch(file.path))
    ]
    tags = {each.label: tags_from_name(each.label) for each in found}
    odd = [label for label, each in tags.items() if not each.label]
    names = {
        label: ({each.family}, {each.label, each.kind, each.strategy} - {""})
        for label, each in tags.items()
        if each.label
    }
    for place, (option, asked) in enumerate((("--family", families), ("--kind", kinds))):
        known = {name for each in names.values() for name in each[place]}
        chosen = {parse_label(name.lower()) for name in asked} if asked else known
        if unknown := chosen - known:
            raise InputError(
                option, f"no selected trace has {min(unknown)!r}", f"Choose from {listing(sorted(known), 50)}"
            )
        names = {label: each for label, each in names.items() if each[place] & chosen}
    wanted, taken = [], Counter[str]()
    for each in sorted(found, key=lambda each: (each.capture, each.label)):
        taken[each.label] += 1
        if each.label in names and taken[each.label] <= (captures or taken[each.label]):
            wanted.append(each)
    if not wanted:
        raise InputError("the dataset", "holds no trace in the layout that is expected", "Check --endpoint")
    return wanted, (f"these labels are not understood, and are left out: {listing(odd)}",) if odd else ()
