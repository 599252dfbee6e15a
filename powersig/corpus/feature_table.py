"""Feature tables: one row for each window, with the corpus's columns and a column for each feature."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence

from powersig.corpus.records import TAG_COLUMNS, Recording, parse_evidence, parse_tags
from powersig.dsp.health import Problem
from powersig.errors import InputError
from powersig.features.extract import WindowFeatures
from powersig.features.feature_set import FeatureSet
from powersig.features.registry import FEATURE_SETS, base_name
from powersig.features.structure import STRUCTURE_NAMES, without_structure
from powersig.features.versions import differing_features, in_version
from powersig.formats import Table, write_table

_WINDOW_COLUMNS = ("source", "start_s", "end_s", "problem", "noise_only", "evidence", "feature_set", "window_s")


def column_name(feature: str) -> str:
    """The name under which a table that was read holds a feature."""
    return re.sub(r"[\s-]+", "_", feature.strip().lower())


def _tag(feature_set: FeatureSet) -> str:
    return f"{feature_set.name} v{feature_set.version}"


def _version(tag: str, feature_set: FeatureSet) -> int | None:
    """The version of a set that a row's tag names, if it names that set and powersig has that version."""
    name, _, number = tag.rpartition(" v")
    if base_name(feature_set.name) != base_name(name) or not re.fullmatch(r"-?\d{1,18}", number):
        return None
    return None if differing_features(feature_set, int(number)) is None else int(number)


def in_version_of(tables: Sequence[Table], feature_set: FeatureSet) -> FeatureSet:
    """The set in the newest version that the tables name. Those of the original extractor name none."""
    tags = {row.get("feature_set", "") for table in tables for row in table.rows}
    versions = [version for tag in tags if (version := _version(tag, feature_set)) is not None]
    return in_version(feature_set, max(versions, default=feature_set.version))


def table_feature_set(table: Table) -> FeatureSet:
    """Find which of powersig's sets a table holds."""
    best = max(FEATURE_SETS.values(), key=lambda each: len(set(each.names) & set(table.columns)))
    if not set(best.names) & set(table.columns):
        mend = "Add `path` to make it a manifest, or name your own feature set with --set file.py:attribute"
        raise InputError(table.source, "has neither a `path` column nor any feature that powersig knows", mend)
    return best


def table_recordings(table: Table, feature_set: FeatureSet, needed: Collection[str]) -> list[Recording | InputError]:
    """Read each row as a recording of one window, or as its error. Only the `needed` features have to be there.

    Rows of another version of the set are taken as they are. The first warns if a needed feature differs in it.
    """
    if missing := [name for name in needed if column_name(name) not in table.columns]:
        feature_set = feature_set if set(missing) & set(STRUCTURE_NAMES) else without_structure(feature_set)
        listed = ", ".join(missing[:5]) + (f" and {len(missing) - 5} more" if len(missing) > 5 else "")
        mend = f"Make the table with `powersig features --set {feature_set.name}`, or use the set that it was made with"
        return [InputError(table.source, f"lacks {feature_set.name} columns: {listed}", mend)]
    # A table that does not say how long its windows are has the set's usual ones.
    usual_s = FEATURE_SETS.get(base_name(feature_set.name), feature_set).window_s
    wanted = (_tag(feature_set), feature_set.window_s)
    warnings: dict[str, str] = {}
    for tag, window_s in dict.fromkeys(
        (row.get("feature_set") or wanted[0], table.number(index, "window_s") or usual_s)
        for index, row in enumerate(table.rows)
    ):
        version = feature_set.version if tag == wanted[0] else _version(tag, feature_set)
        if version is None or window_s != wanted[1]:
            cause = f"holds {tag} over {window_s:g} s, not {wanted[0]} over {wanted[1]:g} s"
            return [InputError(table.source, cause, "Compute the table again with `powersig features`")]
        if differing := [name for name in differing_features(feature_set, version) or () if name in needed]:
            warnings[tag] = (
                f"the rows of {tag} in {table.source} are used as {wanted[0]}, which computes "
                f"{', '.join(differing)} a little differently; for exact answers, compute them again"
            )
    columns = {name: column_name(name) for name in feature_set.names if column_name(name) in table.columns}
    other = tuple(name for name in table.columns if name not in (*TAG_COLUMNS, *_WINDOW_COLUMNS, *columns.values()))
    outcomes: list[Recording | InputError] = []
    for index, row in enumerate(table.rows):
        where = f"{table.source}, line {table.lines[index]}"
        try:
            cells = {name: table.number(index, column) for name, column in columns.items()}
            start_s, end_s = table.number(index, "start_s") or 0.0, table.number(index, "end_s")
            evidence = parse_evidence(row, where=where) or "measured"
        except InputError as error:
            outcomes.append(error)
            continue
        features = {name: value for name, value in cells.items() if value is not None and math.isfinite(value)}
        problem = Problem.parse(row["problem"]) if row.get("problem") else None
        if blank := [name for name in needed if name not in features]:
            features, problem = {}, Problem("non-finite", f"the row has no finite value for {', '.join(blank)}")
        window = WindowFeatures(
            start_s,
            end_s or start_s + feature_set.window_s,
            features,
            problem,
            row.get("noise_only", "").lower() in ("1", "2", "true"),
            coloured=row.get("noise_only") == "2",
        )
        said = (warnings.pop(tag),) if (tag := row.get("feature_set", "")) in warnings else ()
        outcomes.append(Recording(row.get("source") or where, parse_tags(row, other=other), (window,), evidence, said))
    return outcomes


def write_feature_table(path: str | os.PathLike[str], recordings: Sequence[Recording], feature_set: FeatureSet) -> None:
    write_table(path, *feature_table(recordings, feature_set))


def feature_table(recordings: Sequence[Recording], feature_set: FeatureSet) -> tuple[list[str], Iterator[list[object]]]:
    """The columns, and a row for each window with features. A corpus's column gets `corpus_` before a taken name."""
    tagged = dict.fromkeys(name for recording in recordings for name in recording.tags.columns())
    kept = [*(name for name in TAG_COLUMNS if name in tagged), *(name for name in tagged if name not in TAG_COLUMNS)]
    header = [f"corpus_{name}" if name in (*_WINDOW_COLUMNS, *feature_set.names) else name for name in kept]
    rows: Iterator[list[object]] = (
        [
            *(recording.tags.columns().get(name, "") for name in kept),
            *(recording.source, window.start_s, window.end_s, str(window.problem or "")),
            *(int(window.noise_only) + int(window.coloured), recording.evidence),
            *(_tag(feature_set), feature_set.window_s),
            *(window.features.get(name, "") for name in feature_set.names),
        ]
        for recording in recordings
        for window in recording.windows
        if window.features
    )
    return [*header, *_WINDOW_COLUMNS, *feature_set.names], rows
