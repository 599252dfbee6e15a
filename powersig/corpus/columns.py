"""Which of a table's further columns are a researcher's own features. Each of the others is named, with the reason."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise

from powersig.corpus.extraction import ORIGIN_COLUMNS, WINDOW_COLUMNS, held_sets, tables_feature_set
from powersig.corpus.records import TAG_COLUMNS, THROUGHPUT_COLUMN, parse_tags
from powersig.corpus.sources import READING_COLUMNS, InputSource, column_name
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.features.joined import with_own_columns
from powersig.features.rescue_rules import DIP_NAMES
from powersig.formats import Table
from powersig.formats.files import listing
from powersig.formats.text.cells import parse_number

# Those that mean something to powersig, and those that `campaign` writes.
_RESERVED = {*TAG_COLUMNS, *WINDOW_COLUMNS, *READING_COLUMNS, *DIP_NAMES, THROUGHPUT_COLUMN, "day", "device", "gpu"}
_RESERVED |= {*ORIGIN_COLUMNS, "tokens_per_s", "turn_s"}
_BOOKKEEPING = re.compile(r"(\w+_)?(id|idx)|unnamed.*|level_\d+|index|row|run|seed|fold|split|date|time|timestamp")
_LEAVE_OUT = "or choose the features with --set"


def with_table_columns(sources: Sequence[InputSource], given: FeatureSet | None) -> tuple[FeatureSet | None, list[str]]:
    """The features of some labelled corpora, and a warning for each kind of column that is not among them.

    Those are the `given` ones, or else the built-in sets that all tables hold, and their own columns. An own column
    that some corpus lacks, that has gaps or that gives the answer away is refused.
    """
    tables = [source.table for source in sources if source.table]
    chosen = given or tables_feature_set(tables)
    taken = {*_RESERVED, *map(column_name, chosen.names if chosen else ())}
    unused: defaultdict[str, dict[str, None]] = defaultdict(dict)
    own: dict[str, str] = {}
    for table in tables:
        for name, reason in _reasons(table, taken):
            if reason or given:
                unused[reason or f"they are no part of {chosen and chosen.name}"][name] = None
            else:
                own.setdefault(name, table.source)
    for tags in (entry.tags.other for source in sources for entry in source.entries):
        numeric = (name for name, cell in tags.items() if name not in _RESERVED and _is_number(cell, "."))
        unused["a manifest's columns only describe its recordings"].update(dict.fromkeys(numeric))
    for name, holder in list(own.items()):
        if lacking := [each.name for each in sources if not (each.table and name in each.table.columns)]:
            raise InputError(lacking[0], f"lacks the column {name}, which {holder} has", f"Add it, {_LEAVE_OUT}")
        if reason := _check_values(name, tables):
            unused[reason][name] = None
            del own[name]
    warnings = [f"not used as features, as {why}: {listing(names, 12)}" for why, names in unused.items() if names]
    return with_own_columns(chosen, list(own)) if own else chosen, warnings


def _reasons(table: Table, taken: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each column that is not `taken`, and why it is no feature. One that may be has no reason."""
    built_in, columns = {name for each in held_sets(table) for name in each.names}, table.columns
    # `features` puts a manifest's columns between the tags and its own columns.
    start = columns.index("source") if "source" in columns else 0
    is_written = columns[start : start + len(WINDOW_COLUMNS)] == WINDOW_COLUMNS
    first_tag = min(columns.index(name) for name in TAG_COLUMNS if name in columns)
    for name in (name for name in columns if name not in taken):
        if name in built_in:
            yield name, "they belong to another set, which --set can name"
        elif _BOOKKEEPING.fullmatch(name):
            yield name, "their names are those of bookkeeping"
        elif not (cells := [row[name] for row in table.rows if row[name]]):
            yield name, "they are empty"
        elif {cell.lower() for cell in cells} <= {"true", "false"}:
            yield name, "they hold true and false, where 1 and 0 are needed"
        elif 2 * sum(_is_number(cell, table.decimal_marks) for cell in cells) < len(cells):
            yield name, "they hold text"
        elif is_written and name in columns[first_tag:start]:
            yield name, "they stand before `source`, where `features` puts those of a manifest"
        else:
            yield name, ""


def _is_number(cell: str, marks: str) -> bool:
    with suppress(ValueError):
        return parse_number(cell, marks) is not None
    return True  # it is ambiguous, which `Table.number` reports


def _check_values(name: str, tables: Sequence[Table]) -> str:
    """Why a column of numbers tells nothing, if so. One that would spoil the fit or the scores is refused."""
    values, tags = [], []
    for table in tables:
        for index, row in enumerate(table.rows):
            if row.get("problem"):
                continue
            if (value := table.number(index, name)) is None or not math.isfinite(value):
                cause = f"has no finite number in the column {name}, at line {table.lines[index]}"
                raise InputError(table.source, cause, f"Fill it in, remove the column, {_LEAVE_OUT}")
            values.append(value)
            tags.append(parse_tags({column: row.get(column, "") for column in TAG_COLUMNS}))
    if len(set(values)) < 2:
        return "they never vary"
    if all(value.is_integer() for value in values) and all(one < other for one, other in pairwise(values)):
        return "they count the rows"
    groups: dict[str, list[object]] = {
        "label or kind": [(each.label, each.kind, each.strategy) for each in tags],
        "family": [each.family for each in tags],
    }
    for what, keys in groups.items():
        if len(set(zip(keys, values, strict=True))) == len(set(keys)) <= len(keys) / 2:
            cause = f"the column {name} only repeats each row's {what}, so it would leak the answer"
            raise InputError(tables[0].source, cause, f"Remove it, {_LEAVE_OUT}")
    return ""
