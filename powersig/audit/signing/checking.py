"""Is a report, a fleet or a log what the holder of a key signed, and does it follow from the recording?"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from powersig import __version__
from powersig.audit.declaration import Declaration, Declared, parse_declaration
from powersig.audit.monitor.history import History, Run, matching
from powersig.audit.monitor.log import conclude_log, read_history
from powersig.audit.node.ceiling import in_figures
from powersig.audit.node.inputs import audit
from powersig.audit.opening import ReferenceChoice, open_criteria
from powersig.audit.signing.bindings import hash_declaration, hash_inputs, hash_model, hash_of
from powersig.audit.signing.keys import BrokenEvidenceError, unseal
from powersig.audit.verdict import Verdict, Verification
from powersig.corpus.records import Entry, open_devices
from powersig.corpus.sources import EARLIER_MODELS, SHIPPED_MODEL, Input, InputSource, open_sources
from powersig.detection.model_file import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats.document import sha256
from powersig.formats.doubts import GuessedRateError
from powersig.formats.files import ENVELOPE_SUFFIX, first_bytes, listing, reading
from powersig.formats.migrations import EARLIER_RELEASES, end_as_read_before
from powersig.formats.rotation import open_rotated
from powersig.interop import plain
from powersig.trace import ReadOptions, Trace

PREDICATE_TYPE = "urn:powersig:verification:v1"
PAGE, DOCUMENT, ENVELOPE = "report.html", "report.json", "report.dsse.json"
FLEET_TYPE = "urn:powersig:fleet:v1"
FLEET_FILES = ("fleet.html", "fleet.json", "fleet.dsse.json")
REPORT_FILES = (PAGE, DOCUMENT, ENVELOPE)
_FETCH_IT = "Copy it from where the evidence was made. Nothing suggests that anything was changed"


@dataclass(frozen=True)
class Check:
    """`status` is about the evidence. `verdict` is what the evidence says, and is None if it is invalid.

    `passed` lists what was confirmed, `problem` the first thing that was not, and `unchecked` what was not given.
    A report of another release is valid even if its recording gets other findings today, which `problem` then says.
    """

    status: Literal["valid", "cut-short", "invalid"]
    kind: Literal["report", "fleet", "log"]
    verdict: Verdict | None
    passed: tuple[str, ...]
    problem: str | None
    unchecked: tuple[str, ...]


@dataclass
class Checker:
    """What the person who checks was given, and what has `passed` so far."""

    key: Ed25519PublicKey
    recordings: Sequence[Input]
    model: ModelChoice
    reference: ReferenceChoice
    declared: Declared | None
    feature_set: str | FeatureSet | None
    passed: list[str] = field(default_factory=list)

    def check(self, path: Path) -> Check:
        is_fleet = path.name in FLEET_FILES or any(os.path.lexists(path / name) for name in FLEET_FILES)
        is_fleet &= os.path.lexists(path / FLEET_FILES[-1]) or not os.path.lexists(path / REPORT_FILES[-1])
        path = path.parent if path.name in (*REPORT_FILES, *FLEET_FILES) else path
        for each in self.recordings:
            if isinstance(each, str | os.PathLike) and not Path(each).exists():
                raise InputError(each, "is missing: it does not exist", "Check the name and the folder")
        kind: Literal["report", "fleet", "log"] = "fleet" if is_fleet else "report" if path.is_dir() else "log"
        try:
            return {"fleet": self._fleet, "report": self._report, "log": self._log}[kind](path)
        except BrokenEvidenceError as error:
            return Check("invalid", kind, None, tuple(self.passed), str(error), ())

    def _signed(self, folder: Path, names: tuple[str, str, str], predicate_type: str) -> Any:
        """Hold a page and its JSON against the envelope beside them, and give the JSON."""
        *subjects, envelope = names
        statement = unseal(_content(folder, envelope), self.key)
        if statement.get("predicateType") != predicate_type:
            if statement.get("predicateType") in (PREDICATE_TYPE, FLEET_TYPE):
                raise BrokenEvidenceError(f"{envelope} is the signature of something else")
            raise InputError(folder, f"is signed as {statement.get('predicateType')!r}", "Upgrade powersig")
        self.passed.append("the signature is this key's")
        signed = {each["name"]: each["digest"]["sha256"] for each in statement["subject"]}
        files = [_content(folder, name) for name in subjects]
        for name, data in zip(subjects, files, strict=True):
            self._same(name, sha256(data), signed.get(name))
        return json.loads(files[1])

    def _fleet(self, folder: Path) -> Check:
        if self.recordings:
            raise InputError("--recording", "is of one node", f"Check that node's folder in {folder / 'nodes'}")
        document, unchecked = self._signed(folder, FLEET_FILES, FLEET_TYPE), list[str]()
        for place, hashes in document["reports"].items():
            node = replace(self, passed=[])
            try:
                for name, digest in hashes.items():
                    node._same(name, sha256(_content(folder / place, name)), digest)
                unchecked += node._report(folder / place).unchecked
            except BrokenEvidenceError as error:
                raise BrokenEvidenceError(f"in {place}, {error}") from error
        self.passed.append(f"each node's report, {len(document['reports'])} in all, is the one that was signed")
        return Check("valid", "fleet", document["verdict"], tuple(self.passed), None, tuple(dict.fromkeys(unchecked)))

    def _report(self, folder: Path) -> Check:
        if not any((folder / name).exists() for name in REPORT_FILES):
            raise InputError(folder, "holds no report", "Name the folder that `powersig verify --report` wrote")
        document = self._signed(folder, REPORT_FILES, PREDICATE_TYPE)
        self._bindings(document["inputs"], document["powersig_version"])
        changed = self._recompute(document) if self.recordings else None
        given = {"recording": self.recordings, "model": self.model or self.recordings, "reference": self.reference}
        unchecked = tuple(name for name, value in given.items() if not value and document["inputs"].get(name))
        return Check("valid", "report", document["verdict"], tuple(self.passed), changed, unchecked)

    def _same(self, what: str, found: object, signed: object) -> None:
        if found != signed:
            raise BrokenEvidenceError(f"{what} is not the one that was signed")
        if (line := f"{what} is the one that was signed") not in self.passed:
            self.passed.append(line)

    def _bindings(self, bound: dict[str, Any], version: str) -> None:
        if self.model is not None:
            self._same("the model", hash_model(self.model), bound["model"])
        if self.reference is not None:
            self._same("the reference", hash_of(self.reference), bound["reference"])
        if self.declared is not None:
            declaration = parse_declaration(self.declared)
            if version in EARLIER_RELEASES and hash_declaration(declaration) != bound["declaration"]:
                declaration = replace(declaration, end=end_as_read_before(declaration.end))
            self._same("the declaration", hash_declaration(declaration), bound["declaration"])

    def _recompute(self, document: dict[str, Any]) -> str | None:
        try:
            again = self._again_from_log(document) if document.get("from_log") else self._again(document)
        except GuessedRateError as error:
            if (version := document["powersig_version"]) == __version__:
                raise
            return f"powersig {version} made this report. {__version__} gives no verdict, as the log {error.cause}"
        signed = document.get("ceiling", {}).get("operations")
        has_ceiling = signed is None or math.isclose(signed, again.ceiling.operations or 0, rel_tol=1e-3)
        if has_ceiling and _outline(plain(again)) == _outline(document):
            self.passed.append("the recording gives the same verdict and findings again")
            self.passed += [f"it gives the same ceiling again, {in_figures(signed)} operations"] if signed else []
            return None
        if document["powersig_version"] == __version__:
            raise BrokenEvidenceError(
                f"computed again, the findings differ, or the ceiling; the verdict is now {again.verdict}"
            )
        # Rules get mended, so another release's findings can differ with no one at fault.
        return (
            f"powersig {document['powersig_version']} made this report. By the rules of {__version__} the recording's "
            f"findings differ, and its verdict is {again.verdict}"
        )

    def _again_from_log(self, document: dict[str, Any]) -> Verification:
        (log,), first = document["inputs"]["recording"], self.recordings[0]
        if not isinstance(first, str | os.PathLike) or len(self.recordings) > 1 or first_bytes(first, 1) != b"{":
            raise InputError("--recording", f"has to be the log {log['name']}", "Check the samples against that log")
        self._same(f"the log {log['name']}", hash_of(first), log["sha256"])
        return conclude_log(first, None)[0]

    def _again(self, document: dict[str, Any]) -> Verification:
        bound, options = document["inputs"], ReadOptions(**document["options"])
        sources = open_sources(self.recordings, options)
        signed = [each["sha256"] for each in bound["recording"]]
        # Several inputs may be given in any order.
        firsts = [next((each["sha256"] for each in hash_inputs([source])), "") for source in sources[1:] and sources]
        places = [signed.index(first) if first in signed else 0 for first in firsts] or [0]
        given = [each for _, each in sorted(zip(places, self.recordings, strict=True), key=lambda pair: pair[0])]
        self._same_files(hash_inputs([_relocated(each) for each in open_sources(given, options)]), bound["recording"])
        if bound["reference"] and self.reference is None:
            raise InputError(
                "--reference", "is needed to compute this verdict again", "Name the reference that was used"
            )
        shipped = (each for each in (SHIPPED_MODEL, *EARLIER_MODELS) if hash_of(each) == bound["model"])
        model = self.model or next(shipped, None)
        if bound["model"] and model is None:
            mend = f"Name its own model, or the one that came with powersig {document['powersig_version']}"
            raise InputError("--model", "is needed, as the report was not made with the model shipped here", mend)
        declared = Declaration(**document["declaration"])
        criteria = open_criteria(declared, model=model, reference=self.reference, feature_set=self.feature_set)
        sources = open_sources(given, options, feature_set=criteria.feature_set)
        return audit([_relocated(each) for each in sources], criteria)

    def _same_files(self, found: list[dict[str, str]], signed: list[dict[str, str]]) -> None:
        ours, theirs = ([each["sha256"] for each in files] for files in (found, signed))
        if len(ours) < len(theirs) and not Counter(ours) - Counter(theirs):
            lost, names = Counter(theirs) - Counter(ours), {each["name"] for each in found}
            absent = [each["name"] for each in signed if each["sha256"] in lost]
            absent = [name for name in absent if name not in names] or absent
            raise InputError(listing(absent, 5), "is missing from the recording that was signed", _FETCH_IT)
        self._same("the recording", ours, theirs)

    def _log(self, path: Path) -> Check:
        history, state = read_history(path, self.key)
        runs = history.runs
        for run in runs:
            self._bindings(run.started["inputs"], run.started["powersig_version"])
        self.passed.append(
            f"all {state.records} records are chained and signed by this key; the last hash is {state.head}"
        )
        if len(runs) > 1:
            cut_runs = sum(run.ended is None for run in runs[:-1])
            self.passed.append(
                f"the monitor ran {len(runs)} times, and resumed after {cut_runs} runs that were cut short"
            )
        lacking = self._samples(history) if self.recordings else []
        given = {"model": self.model, "reference": self.reference}
        unchecked = (
            *lacking,
            *(name for name, value in given.items() if not value and runs[-1].started["inputs"][name]),
        )
        is_cut = runs[-1].ended is None or state.torn
        cut = f"the log is cut short: no closing record follows that of {state.last['time']}" if is_cut else None
        return Check("cut-short" if cut else "valid", "log", history.verdict, tuple(self.passed), cut, unchecked)

    def _samples(self, history: History) -> list[str]:
        """Hold each recording against the running hashes, and name the sources for which none was given."""
        by_content = defaultdict[str, list[Run]](list)
        for run in (run for run in history.runs if run.marks):
            by_content[run.marks[0].content].append(run)
        if not by_content:
            raise InputError(
                "--recording", "cannot be held against a log with no hash of samples", "Run `powersig verify`"
            )
        unmatched = dict(by_content)
        names = [each.source if isinstance(each, Trace) else os.fspath(each) for each in self.recordings]
        held = [
            {content for content, runs in by_content.items() if _is_watched_by(name, each, runs)}
            for name, each in zip(names, self.recordings, strict=True)
        ]
        spare = [Path(name) for name, contents in zip(names, held, strict=True) if not contents]
        rotated = {content: _rotated_among(spare, by_content[content]) for content in set(by_content).difference(*held)}
        for name, contents in zip(names, held, strict=True):
            contents |= {content for content, paths in rotated.items() if Path(name) in paths}
            own = {content: by_content[content] for content in contents}
            if not own:
                raise BrokenEvidenceError(f"{name} does not hold the samples that were watched")
            reached_s = max(mark.end_s for runs in own.values() for mark in runs[-1].marks)
            self.passed.append(f"{name} holds the samples that were watched, up to {reached_s:,.0f} s")
            unmatched = {content: runs for content, runs in unmatched.items() if content not in own}
        return [f"recording {runs[0].started['source']} of {runs[0].started['time']}" for runs in unmatched.values()]


def _content(folder: Path, name: str) -> bytes:
    if not (folder / name).is_file():
        is_envelope = name.endswith(ENVELOPE_SUFFIX)
        raise BrokenEvidenceError(f"{name} is missing" + ", so the report is not signed" * is_envelope)
    with reading(folder / name):
        return (folder / name).read_bytes()


def _rotated_among(paths: Sequence[Path], runs: Sequence[Run]) -> Sequence[Path]:
    """The files that hold a rotated log's samples only together: in the order given, or that of their last writes."""
    marks, options = [mark for run in runs for mark in run.marks], runs[0].options or ReadOptions()
    for order in (paths, sorted(paths, key=lambda each: each.exists() and each.stat().st_mtime_ns)):
        for count in range(2, len(paths) + 1):
            with suppress(InputError):
                if len(matching(marks, open_rotated(order[:count], options))) == len(marks):
                    return order[:count]
    return ()


def _is_watched_by(name: str, recording: Input, runs: Sequence[Run]) -> bool:
    marks = [mark for run in runs for mark in run.marks]
    entry = Entry(name, recording if isinstance(recording, Trace) else name, runs[0].options or ReadOptions())
    is_file = runs[0].started["head"] is not None  # a live source has its own clock
    return len(matching(marks, open_devices(entry, Path.cwd()), dated=is_file)) == len(marks)


def _relocated(source: InputSource) -> InputSource:
    """A manifest that was signed cannot be edited, so where it names a full path, look for the file beside it."""
    if any(isinstance(entry.recording, Trace) for entry in source.entries):
        return source
    folder = Path(source.name) if Path(source.name).is_dir() else Path(source.name).parent

    def moved(entry: Entry) -> Entry:
        path = Path(entry.source)
        if not path.is_absolute() or path.is_relative_to(folder):
            return entry
        tails = (folder.joinpath(*path.parts[first:]) for first in range(1, len(path.parts)))
        return replace(
            entry, recording=str(next((each for each in tails if each.exists() and not path.exists()), path))
        )

    return replace(source, entries=tuple(map(moved, source.entries)))


def _outline(result: dict[str, Any]) -> tuple[Any, ...]:
    """What has to come out the same on another machine or release. Notes and the last digits of a distance need not."""
    kinds = {(each["kind"], each["verdict"]) for each in result["findings"] if each["verdict"] != "consistent"}
    return result["verdict"], [row["verdict"] for row in result["rows"]], kinds
