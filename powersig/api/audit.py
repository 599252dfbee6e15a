"""Hold recordings to a declaration: enrol, verify and monitor, and sign and check the evidence."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from powersig.api import PathName, check_output, check_range, documented
from powersig.errors import InputError
from powersig.parallel import Progress
from powersig.trace import DeviceStream, ReadOptions, Trace, interleave

if TYPE_CHECKING:
    from powersig.audit.declaration import Declared
    from powersig.audit.monitor.watch import Event, Monitoring
    from powersig.audit.node.fleet import Fleet
    from powersig.audit.opening import ReferenceChoice
    from powersig.audit.reference.contents import Reference
    from powersig.audit.reference.enrolment import Parent
    from powersig.audit.signing.checking import Check
    from powersig.audit.verdict import Verification
    from powersig.corpus.sources import Inputs
    from powersig.detection.model_file import ModelChoice
    from powersig.features.feature_set import FeatureSet


@dataclass(frozen=True)
class Enrolment:
    """A reference, and what the readers had to say. Its own weaknesses are in `reference.notes`."""

    reference: Reference
    warnings: tuple[str, ...]


@documented()
def enroll(
    inputs: Inputs = (),
    *,
    declared: Declared | None = None,
    out: PathName | None = None,
    extend: ReferenceChoice = None,
    retire: str | Sequence[str] = (),
    training: Inputs = (),
    accept_training_like: bool = False,
    false_alarm_rate: float | None = None,
    false_alarms_per_day: float | None = None,
    model: ModelChoice = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Enrolment:
    """Build a reference from every GPU of some recordings of the declared work, for `verify` and `monitor`.

    An input that cannot be read raises `InputError`: a reference that lacks a workload would accuse it.

    Parameters
    ----------
    inputs : path, Trace, DataFrame or list
        Recordings, manifests or feature tables.
    out : file
        Where to write the reference.
    extend : file or Reference
        Begin from this reference. Its labels and settings hold unless others are given.
    retire : str or list
        A workload to leave out of the reference to extend.
    training : path, Trace or list
        Training at this site. It is not enrolled: it sharpens the reference, and measures the sensitivity.
    accept_training_like : bool
        Enrol windows that look like training, which are otherwise refused. Every report says so.
    false_alarm_rate : float
        Moves the limits. Default: 0.0001 for probes, and 0.02 or 0.1 for fast or slow meters.
        A lower one moves the far limits out, and a higher one draws both limits in.
    false_alarms_per_day : float
        Lower than the default, 0.01, it raises the slow sum's threshold.

    Examples
    --------
    >>> honest = [powersig.simulate("decode", seconds=20, rate_hz=40_000, seed=seed).trace for seed in (1, 2)]
    >>> powersig.enroll(honest, declared="inference").reference.labels
    ('inference',)
    """
    from powersig.audit.decision.rules import hop_of
    from powersig.audit.declaration import parse_declaration
    from powersig.audit.opening import features_to_enrol, suitable_model
    from powersig.audit.reference.contents import save_reference
    from powersig.audit.reference.enrolment import Enroller
    from powersig.audit.reference.observation import Observation, observe
    from powersig.corpus.records import warnings_by_recording
    from powersig.corpus.sources import open_sources, protect_inputs
    from powersig.features.extract import Windowing
    from powersig.features.feature_set import features_of
    from powersig.features.registry import get_feature_set

    check_range("--false-alarm-rate", false_alarm_rate, 1e-9, 0.25)
    check_range("--false-alarms-per-day", false_alarms_per_day, 1e-9, 0.25)
    # Earlier reports need the reference that is extended.
    check_output(out, extend if isinstance(extend, str | os.PathLike) else None, kind="reference")
    parent = _parent(extend, (retire,) if isinstance(retire, str) else tuple(dict.fromkeys(retire)))
    if declared is None:
        if parent is None:
            raise InputError("--declared", "is missing", "Say what the recordings hold, as --declared inference")
        declared = parent.labels or parent.reference.labels
    declaration = parse_declaration(declared)
    given = None if feature_set is None else get_feature_set(feature_set)
    if parent:
        given = parent.reference.needs.resolve(given, parent.reference.signature.features, "--extend")
    sources, examples = (open_sources(each, options or ReadOptions(), feature_set=given) for each in (inputs, training))
    if not sources and not (parent and (parent.retired or examples)):
        raise InputError("inputs", "is empty", "Name a recording of the declared work")
    for error in (error for source in (*sources, *examples) for error in source.errors):
        raise error
    if any(source.table for source in examples):
        raise InputError("--training", "names a feature table, which holds no samples", "Name recordings")
    if out is not None:
        protect_inputs(out, [*sources, *examples])
    screen, chosen = suitable_model(model, given) if parent and given else features_to_enrol(sources, model, given)
    needed = (*features_of(chosen.columns), *(screen.detector.features if screen else ()))
    windowing = Windowing(chosen, hop_of(chosen), needed=needed)
    recordings = observe(sources, windowing, jobs, progress, parent.reference.fingerprints if parent else ())
    known = [each for each in observe(examples, windowing, jobs, progress) if isinstance(each, Observation)]
    settings = (false_alarm_rate, accept_training_like, false_alarms_per_day, known)
    enroller = Enroller(declaration, chosen, screen, *settings)
    reference = enroller.enrol(recordings, ", ".join(source.name for source in sources[:3]) or "--extend", parent)
    if out is not None:
        save_reference(reference, out)
    warnings = [warning for source in (*sources, *examples) for warning in source.warnings]
    return Enrolment(reference, (*warnings, *warnings_by_recording((e, e.warnings) for e in (*recordings, *known))))


def _parent(extend: ReferenceChoice, retired: tuple[str, ...]) -> Parent | None:
    from powersig.audit.reference.contents import Reference, load_reference
    from powersig.audit.reference.enrolment import Parent
    from powersig.audit.signing.bindings import hash_of

    if extend is None:
        if retired:
            raise InputError("--retire", "takes a workload out of a reference, and none is named", "Add --extend FILE")
        return None
    return Parent(extend if isinstance(extend, Reference) else load_reference(extend), hash_of(extend), retired)


@documented()
def verify(
    recording: Inputs,
    *,
    declared: Declared,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    report: PathName | None = None,
    key: PathName | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Check every GPU of some recordings, or each recording or row of a corpus, against a declaration.

    It also gives a ceiling on the operations that the GPUs could have done. A meter's log needs a reference for a
    verdict, and without one still gets that, its busy and idle hours and its energy.

    What cannot be read is inconclusive and is listed in `errors`. If nothing can, that raises `InputError`.

    Parameters
    ----------
    recording : path, Trace, DataFrame or list
        Recordings, manifests, feature tables or folders. They are one audit, in which dated files are joined.
    report : folder
        Write a page and its JSON here.

    Examples
    --------
    >>> powersig.verify(powersig.simulate("full").trace, declared="inference").verdict
    'violation'
    """
    from powersig.audit.node.inputs import audit
    from powersig.audit.opening import open_criteria
    from powersig.audit.signing.bindings import bind
    from powersig.corpus.sources import open_sources
    from powersig.report.folder import ReportWriter

    if key is not None and report is None:
        raise InputError("--key", "signs a report, and none is asked for", "Add --report FOLDER")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    options = options or ReadOptions()
    sources = open_sources(recording, options, feature_set=criteria.feature_set)
    writer = None if report is None else ReportWriter(report, key, sources, options)
    bindings = bind(criteria, model, reference) if writer else None
    result = audit(sources, criteria, jobs, progress)
    if writer and bindings:
        writer.write(result, bindings, criteria.reference)
    return result


@documented()
def fleet(
    nodes: PathName | Iterable[PathName],
    *,
    declared: Declared | None = None,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    report: PathName | None = None,
    key: PathName | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Fleet:
    """Verify many nodes, and list them with the worst first.

    A node that cannot be audited is inconclusive, is listed in `errors`, and stops no other.

    Parameters
    ----------
    nodes : path or list
        Each one node's log, manifest or folder of logs; or a table with the columns node and path.
        A table may give a node its own `declared`, `reference` and `timezone`.
    report : folder
        Write the summary and each node's report here. Run it again to resume.

    Examples
    --------
    >>> powersig.fleet(powersig.simulate("full", out="node7.npz").path, declared="inference").verdict
    'violation'
    """
    from powersig.audit.declaration import parse_declaration
    from powersig.audit.node.fleet import list_nodes
    from powersig.features.registry import get_feature_set
    from powersig.report.fleet import FleetTerms, audit_fleet

    if key is not None and report is None:
        raise InputError("--key", "signs reports, and none is asked for", "Add --report FOLDER")
    listed, warnings = list_nodes([nodes] if isinstance(nodes, str | os.PathLike) else nodes)
    if declared is None and (bare := [node.name for node in listed if node.declared is None]):
        mend = "Give it, or name a list of nodes with a column `declared`"
        raise InputError("--declared", f"is needed, as {bare[0]} has no declaration of its own", mend)
    terms = FleetTerms(
        None if declared is None else parse_declaration(declared),
        reference,
        model,
        None if feature_set is None else get_feature_set(feature_set),
        options or ReadOptions(),
    )
    return audit_fleet(listed, terms, warnings, folder=report, key=key, jobs=jobs, progress=progress)


@documented()
def monitor(
    source: PathName | Trace,
    *,
    declared: Declared,
    reference: ReferenceChoice = None,
    model: ModelChoice = None,
    log: PathName | None = None,
    key: PathName | None = None,
    on_event: Callable[[Event], None] | None = None,
    follow: bool = True,
    silence_s: float | None = None,
    give_up_s: float | None = None,
    metrics_port: int | None = None,
    stop: threading.Event | None = None,
    feature_set: str | FeatureSet | None = None,
    options: ReadOptions | None = None,
) -> Monitoring:
    """Watch every GPU of a stream as `verify` would, until it ends or is stopped.

    Parameters
    ----------
    source : path, str or Trace
        A growing file, - for standard input, picoscope, nvml or replay:FILE.
    log : file
        Append to this hash-chained log. The very samples that it has judged are skipped.
    on_event : callable
        Gets each event, as a dict.
    follow : bool
        Wait for more at the end of a text, raw or .psrec file.
    silence_s : float
        Alarm after so long without samples. Default: 5, or 60 for meters.
    give_up_s : float
        End after so long without samples.
    metrics_port : int
        Serve Prometheus metrics on this port of 127.0.0.1.
    stop : threading.Event
        Set it to end the watch. It is set by the time that this returns.

    Examples
    --------
    >>> powersig.monitor(powersig.simulate("full", seconds=12).trace, declared="inference").verdict
    'violation'
    """
    from powersig.audit.monitor.log import LogWriter
    from powersig.audit.monitor.metrics import Metrics
    from powersig.audit.monitor.watch import Outlets, Patience, Watch
    from powersig.audit.opening import open_criteria
    from powersig.audit.signing.bindings import bind
    from powersig.audit.signing.keys import load_private_key
    from powersig.capture import is_live
    from powersig.formats.opening import STANDARD_INPUT

    for option, seconds in (("--silence", silence_s), ("--give-up", give_up_s)):
        if seconds is not None and not seconds > 0:
            raise InputError(option, f"{seconds:g} is not a time", "Give seconds, above 0")
    if key is not None and log is None:
        raise InputError("--key", "signs a log, and none is asked for", "Add --log FILE")
    criteria = open_criteria(declared, model=model, reference=reference, feature_set=feature_set)
    name = source.source if isinstance(source, Trace) else os.fspath(source)
    is_path = not isinstance(source, Trace) and name != STANDARD_INPUT and not is_live(name)
    if is_path and not Path(name).exists():
        raise InputError(name, "does not exist", "Start the recorder first, or name a live source such as nvml")
    options, stop, on_event = options or ReadOptions(), stop or threading.Event(), on_event or (lambda _: None)
    with ExitStack() as stack:
        private = None if key is None else load_private_key(key)
        writer = None if log is None else stack.enter_context(closing(LogWriter(log, private)))
        metrics = None if metrics_port is None else stack.enter_context(closing(Metrics(metrics_port)))
        patience = Patience(silence_s, give_up_s or math.inf)
        watch = Watch(criteria, name, options, patience, stop, Outlets(on_event, writer, metrics))
        is_file = is_path and not Path(name).is_fifo()
        return watch.run(
            partial(_open_stream, source, options, follow), asdict(bind(criteria, model, reference)), is_file=is_file
        )


def _open_stream(
    source: PathName | Trace, options: ReadOptions, follow: bool, halt: threading.Event, rotated: Sequence[Path]
) -> DeviceStream:
    from powersig.capture import is_live, open_devices
    from powersig.corpus.records import as_asked
    from powersig.formats import open_traces
    from powersig.formats.opening import STANDARD_INPUT, follow_devices
    from powersig.formats.rotation import open_rotated

    if isinstance(source, Trace):
        return interleave([as_asked(source, options)])
    if is_live(name := os.fspath(source)):
        return open_devices(name, options)
    if follow or name == STANDARD_INPUT:
        return follow_devices(name, options, halt, rotated)
    return interleave(open_rotated([*rotated, Path(name)], options) if rotated else open_traces(name, options))


@documented()
def report_log(
    log: PathName, out: PathName, *, public_key: PathName | None = None, key: PathName | None = None
) -> Verification:
    """Make the report that `verify` would, from a monitor's log alone.

    Parameters
    ----------
    log : file
        From `powersig monitor --log`.
    out : folder
        Write the page and its JSON here.
    public_key : file
        Check the log against this .pub file. Default: the public half of `key`, if that is given.

    Examples
    --------
    >>> _ = powersig.monitor(powersig.simulate("full", seconds=12).trace, declared="inference", log="audit.log")
    >>> powersig.report_log("audit.log", "report").verdict
    'violation'
    """
    from powersig.audit.monitor.log import conclude_log
    from powersig.audit.signing.keys import load_private_key, load_public_key
    from powersig.corpus.sources import InputSource
    from powersig.report.folder import ReportWriter

    signer = load_public_key(public_key) if public_key else load_private_key(key).public_key() if key else None
    writer = ReportWriter(out, key, [InputSource(os.fspath(log))], None)
    result, _, bindings = conclude_log(log, signer)
    writer.write(result, bindings, None)
    return result


@dataclass(frozen=True)
class KeyPair:
    """The two files, and the SHA-256 of the public key by which reports name it."""

    private_key: str
    public_key: str
    key_id: str


@documented()
def keygen(out: PathName) -> KeyPair:
    """Make an Ed25519 key pair for signing reports and logs. An existing file is never overwritten.

    Parameters
    ----------
    out : file
        Where to write the private key, with mode 0600. The public one gets .pub added.

    Examples
    --------
    >>> powersig.keygen("auditor.key").public_key
    'auditor.key.pub'
    """
    from powersig.audit.signing.keys import write_key_pair

    private, public = os.fspath(out), f"{os.fspath(out)}.pub"
    return KeyPair(private, public, write_key_pair(Path(private), Path(public)))


@documented()
def check(
    path: PathName,
    *,
    public_key: PathName,
    recording: Inputs | None = None,
    model: ModelChoice = None,
    reference: ReferenceChoice = None,
    declared: Declared | None = None,
    feature_set: str | FeatureSet | None = None,
) -> Check:
    """Check that a report, a fleet or a log is what the holder of a key signed, and that its verdict follows.

    Whatever else is given is held against the hashes that were signed. With all recordings of a report, and its model
    and reference if it had its own, the verdict is computed again. A recording that is missing raises `InputError`.

    Parameters
    ----------
    path : path
        A report's or a fleet's folder, or a monitor's log.
    public_key : file
        The signer's .pub file, obtained separately.
    recording : path or list
        What was examined, to hold against the evidence.

    Examples
    --------
    >>> pair, recording = powersig.keygen("auditor.key"), powersig.simulate("full", out="today.npz").path
    >>> _ = powersig.verify(recording, declared="inference", report="report", key=pair.private_key)
    >>> powersig.check("report", public_key=pair.public_key).status
    'valid'
    """
    from powersig.audit.signing.checking import Checker
    from powersig.audit.signing.keys import load_public_key
    from powersig.corpus.sources import each_input

    recordings = [] if recording is None else each_input(recording)
    return Checker(load_public_key(public_key), recordings, model, reference, declared, feature_set).check(Path(path))
