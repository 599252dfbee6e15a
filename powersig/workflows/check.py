"""`check`: is a report or a log what the holder of a key signed, and does its verdict follow from the recording?"""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from powersig import __version__
from powersig.audit.declaration import Declaration, Declared, parse_declaration
from powersig.audit.log import LogState, read_log
from powersig.audit.signing import BrokenEvidenceError, load_public_key, sha256, unseal
from powersig.audit.verdict import Verdict, worst
from powersig.corpus.embedded import EARLIER_MODELS, SHIPPED_MODEL
from powersig.corpus.sources import Input, open_sources
from powersig.detection.choice import ModelChoice
from powersig.errors import InputError
from powersig.features.feature_set import FeatureSet
from powersig.formats.faults import reading
from powersig.report.plain import plain
from powersig.trace import ReadOptions
from powersig.workflows import evidence
from powersig.workflows.criteria import ReferenceChoice, hash_declaration, hash_of

Status = Literal["valid", "cut-short", "invalid"]


@dataclass(frozen=True)
class Check:
    """`status` is about the evidence. `verdict` is what the evidence says, and is None if it is invalid.

    `passed` lists what was confirmed, `problem` the first thing that was not, and `unchecked` what was not given.
    A report of another release is valid even if its recording gets other findings today, which `problem` then says.
    """

    status: Status
    kind: Literal["report", "log"]
    verdict: Verdict | None
    passed: tuple[str, ...]
    problem: str | None
    unchecked: tuple[str, ...]


@dataclass(frozen=True)
class _Given:
    key: Ed25519PublicKey
    recording: Input | None
    model: ModelChoice
    reference: ReferenceChoice
    declared: Declared | None
    feature_set: str | FeatureSet | None


def check(
    path: str | os.PathLike[str],
    *,
    public_key: str | os.PathLike[str],
    recording: Input | None = None,
    model: ModelChoice = None,
    reference: ReferenceChoice = None,
    declared: Declared | None = None,
    feature_set: str | FeatureSet | None = None,
) -> Check:
    """Check a report's folder, or a monitor's log, against a public key that came by another way.

    Whatever else is given is held against the hashes that were signed. With the `recording` of a report, and its
    model and reference if it had its own, the verdict is computed again.
    """
    given, target = _Given(load_public_key(public_key), recording, model, reference, declared, feature_set), Path(path)
    if target.name in (evidence.PAGE, evidence.DOCUMENT, evidence.ENVELOPE):
        target = target.parent
    kind: Literal["report", "log"] = "report" if target.is_dir() else "log"
    passed: list[str] = []
    try:
        verdict, bound, problem = (_check_report if kind == "report" else _check_log)(target, given, passed)
    except BrokenEvidenceError as error:
        return Check("invalid", kind, None, tuple(passed), str(error), ())
    absent = {"recording": recording, "model": model or (recording and SHIPPED_MODEL), "reference": reference}
    unchecked = tuple(name for name, value in absent.items() if value is None and bound.get(name))
    return Check(
        "cut-short" if problem and kind == "log" else "valid", kind, verdict, tuple(passed), problem, unchecked
    )


def _check_report(folder: Path, given: _Given, passed: list[str]) -> tuple[Verdict, dict[str, Any], str | None]:
    def content(name: str) -> bytes:
        if not (folder / name).is_file():
            raise BrokenEvidenceError(
                f"{name} is missing" + ", so the report is not signed" * (name == evidence.ENVELOPE)
            )
        with reading(folder / name):
            return (folder / name).read_bytes()

    if not any((folder / name).exists() for name in (evidence.PAGE, evidence.DOCUMENT, evidence.ENVELOPE)):
        raise InputError(folder, "holds no report", "Name the folder that `powersig verify --report` wrote")
    statement = unseal(content(evidence.ENVELOPE), given.key)
    if statement.get("predicateType") != evidence.PREDICATE_TYPE:
        raise InputError(folder, f"is signed as {statement.get('predicateType')!r}", "Upgrade powersig")
    passed.append("the signature is this key's")
    signed = {each["name"]: each["digest"]["sha256"] for each in statement["subject"]}
    files = {name: content(name) for name in (evidence.PAGE, evidence.DOCUMENT)}
    for name, data in files.items():
        _same(name, sha256(data), signed.get(name), passed)
    document = json.loads(files[evidence.DOCUMENT])
    _check_bindings(document["inputs"], given, passed)
    changed = None if given.recording is None else _recompute(document, given, given.recording, passed)
    return document["verdict"], document["inputs"], changed


def _same(what: str, found: object, signed: object, passed: list[str]) -> None:
    if found != signed:
        raise BrokenEvidenceError(f"{what} is not the one that was signed")
    if (line := f"{what} is the one that was signed") not in passed:
        passed.append(line)


def _check_bindings(bound: dict[str, Any], given: _Given, passed: list[str]) -> None:
    for name, stored in (("model", given.model), ("reference", given.reference)):
        if stored is not None:
            _same(f"the {name}", hash_of(stored), bound[name], passed)
    if given.declared is not None:
        found = hash_declaration(asdict(parse_declaration(given.declared)))
        _same("the declaration", found, bound["declaration"], passed)


def _recompute(document: dict[str, Any], given: _Given, recording: Input, passed: list[str]) -> str | None:
    from powersig.workflows.verify import verify

    bound, options = document["inputs"], ReadOptions(**document["options"])
    if isinstance(recording, str | os.PathLike) and not Path(recording).exists():
        raise InputError(recording, "does not exist", "Check the name and the folder")
    found = evidence.hash_input(open_sources([recording], options)[0])
    ours, theirs = ([each["sha256"] for each in files] for files in (found, bound["recording"]))
    _same("the recording", ours, theirs, passed)
    if bound["reference"] and given.reference is None:
        raise InputError("--reference", "is needed to compute this verdict again", "Name the reference that was used")
    shipped = (each for each in (SHIPPED_MODEL, *EARLIER_MODELS) if hash_of(each) == bound["model"])
    model = given.model or next(shipped, None)
    if bound["model"] and model is None:
        mend = f"Name its own model, or the one that came with powersig {document['powersig_version']}"
        raise InputError("--model", "is needed, as the report was not made with the model shipped here", mend)
    declared = Declaration(**document["declaration"])
    again = verify(
        recording,
        declared=declared,
        reference=given.reference,
        model=model,
        feature_set=given.feature_set,
        options=options,
    )
    if _outline(plain(again)) == _outline(document):
        passed.append("the recording gives the same verdict and findings again")
        return None
    if document["powersig_version"] == __version__:
        raise BrokenEvidenceError(f"computed again, the findings differ; the verdict is now {again.verdict}")
    # Rules get mended, so another release's findings can differ with no one at fault.
    return (
        f"powersig {document['powersig_version']} made this report. By the rules of {__version__} the recording's "
        f"findings differ, and its verdict is {again.verdict}"
    )


def _outline(result: dict[str, Any]) -> tuple[Any, ...]:
    """What has to come out the same on another machine or release. Notes and the last digits of a distance need not."""
    kinds = {(each["kind"], each["verdict"]) for each in result["findings"] if each["verdict"] != "consistent"}
    return result["verdict"], [row["verdict"] for row in result["rows"]], kinds


def _check_log(path: Path, given: _Given, passed: list[str]) -> tuple[Verdict, dict[str, Any], str | None]:
    if given.recording is not None:
        raise InputError("--recording", "goes with a report, not with a log", "Run `powersig verify` on the recording")
    state, verdict, bound = LogState(), worst([]), dict[str, Any]()
    runs = cut_runs = 0
    running: Verdict | None = None  # what a run would be left with if it were cut here
    with reading(path), path.open("rb") as stream:
        for record in read_log(stream, state, given.key):
            if record["event"] == "started":
                verdict, runs, cut_runs = worst([verdict, running or verdict]), runs + 1, cut_runs + bool(running)
                running, bound = "inconclusive", record["inputs"]
                _check_bindings(bound, given, passed)
            elif record["event"] == "ended":
                verdict, running = worst([verdict, record["verdict"]]), None
            elif running and "verdict" in record:
                running = worst([running, record["verdict"]])
    if not state.records:
        raise BrokenEvidenceError("it holds no whole record")
    passed.append(f"all {state.records} records are chained and signed by this key; the last hash is {state.head}")
    if runs > 1:
        passed.append(f"the monitor ran {runs} times, and resumed after {cut_runs} runs that were cut short")
    cut = f"the log is cut short: no closing record follows that of {state.last['time']}"
    return worst([verdict, running or verdict]), bound, cut if running or state.torn else None
