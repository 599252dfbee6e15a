"""From the verdicts on single recordings to the answer to a declaration, for the node and for each of its devices."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from powersig.audit.declaration import IDLE
from powersig.audit.node.accounting import budget_findings, cleared_share, usage_by_label, usage_by_workload
from powersig.audit.node.ceiling import ceiling_of, limit_findings
from powersig.audit.node.coverage import WHOLE_FEED, booked_spans, by_host, cover, judged_s
from powersig.audit.node.lockstep import MAX_DEVICES, Track, find_lockstep
from powersig.audit.node.timeline import Device, Node, extent_of, in_order, lay_out
from powersig.audit.sensitivity import sensitivity_of, with_price
from powersig.audit.spans import UNOBSERVED, Interval, holes, union
from powersig.audit.terms import Terms, without_test
from powersig.audit.verdict import (
    DOUBTS,
    Activity,
    DeviceVerdict,
    Finding,
    Lockstep,
    Period,
    RowVerdict,
    TimeAccount,
    Verdict,
    Verification,
    worst,
)
from powersig.corpus.records import warnings_by_file
from powersig.dsp.health import METER_MIN_RATE_HZ
from powersig.trace import combine_evidence

_MOST_GROUPS = 20


def conclude(rows: Sequence[RowVerdict], further: Sequence[Finding], terms: Terms) -> Verification:
    """Add what is known about the input as a whole. The worst finding decides."""
    polls_s = [row.course.metered.poll_s for row in rows if row.course.is_bare]
    if is_bare := bool(polls_s) and all(row.course.is_bare or row.error for row in rows):
        terms = without_test(terms, max(1.0, *polls_s))
    declaration, node = terms.declaration, lay_out(rows, terms)
    devices, about_coverage = cover(node, terms)
    spans = [span for device in devices for span in booked_spans(device)]
    gpus = len(declaration.gpus or "1") if declaration.whole_server and len(devices) == 1 else 1
    usage, lockstep = usage_by_label(spans, gpus), _lockstep(node)
    workloads = usage_by_workload(spans, gpus)
    over_budget = list(budget_findings(usage, declaration.budget or {}))
    if usage["training"].high > (declaration.budget or {}).get("training", math.inf):
        node = replace(node, rows=tuple(map(_in_doubt, node.rows)))
    findings = (
        *(each for row in node.rows for each in row.findings),
        *further,
        *about_coverage,
        *over_budget,
        *map(_as_finding, lockstep),
        *terms.standing,
    )
    ceiling = ceiling_of(node, devices, findings, declaration)
    unlimited = replace(declaration, max_operations=None)
    host_ceilings = {
        host: ceiling_of(node, [each for each in devices if each.name in names], findings, unlimited)
        for host, names in by_host(each.name for each in devices).items()
    }
    findings += tuple(limit_findings(ceiling))
    verdict = worst(each.verdict for each in findings)
    sensitivity = sensitivity_of(terms.trials, _judged_s(rows), workloads)
    if not is_bare and "training" not in declaration.labels:
        is_enrolled = terms.reference and not declaration.allow_unenrolled
        sensitivity = with_price(sensitivity, "reference" if is_enrolled else "classifier", terms.sensor)
    evidence = combine_evidence(row.evidence for row in rows if row.error is None)
    limits = list(terms.limits)
    if any(each.kind == "whole-feed" for each in findings):
        limits.insert(0, f"{WHOLE_FEED[0].upper()}{WHOLE_FEED[1:]}.")
    if evidence != "measured" and any(row.error is None for row in rows):
        limits.insert(0, "The input is simulated, wholly or in part, so this says nothing about any real GPU.")
    summaries = tuple(_summary(device, node, findings, terms, gpus) for device in devices)
    shares = [each.period_covered for each in summaries if each.period_covered is not None]
    return Verification(
        verdict=verdict,
        mode="reference" if terms.reference else "screening",
        claim=terms.claim,
        meaning=_meaning(verdict, findings, terms),
        declaration=declaration.as_dict(),
        findings=findings,
        time=TimeAccount.total(device.time for device in devices),
        error_rates=terms.error_rates,
        limits=tuple(limits),
        evidence=evidence,
        model_evidence=terms.model_evidence,
        reference=terms.reference,
        rows=tuple(replace(row, course=replace(row.course, series=None)) for row in node.rows),
        period_covered=sum(shares) / len(shares) if shares else None,
        warnings=warnings_by_file((row.source, row.device, row.warnings) for row in rows),
        devices=summaries,
        period=_period(node, 0.0, node.length_s),
        usage=usage,
        workloads=workloads,
        lockstep=lockstep,
        sensitivity=sensitivity,
        cleared=cleared_share(spans),
        blind_spot=terms.blind_spot,
        ceiling=ceiling,
        host_ceilings=host_ceilings,
        sensor=terms.sensor,
        advice=tuple(_advice(max(polls_s, default=0.0)))
        if any(each.kind == "no-reference" for each in findings)
        else (),
    )


def _advice(poll_s: float) -> Iterator[str]:
    if poll_s * METER_MIN_RATE_HZ > 1:
        yield f"Log once a second or faster. A reading every {poll_s:.3g} s is too slow to hold against a reference."
    yield "Record each allowed workload under supervision, from its lightest load to its heaviest, on three days."
    yield "Record some training too, enrol all of that (powersig enroll), and audit again against the reference."


def _in_doubt(row: RowVerdict) -> RowVerdict:
    """Time in doubt leaves a verdict alone only while the budget for training covers it."""
    findings = tuple(
        replace(each, verdict="inconclusive") if each.kind in DOUBTS and not each.is_outside else each
        for each in row.findings
    )
    return replace(row, findings=findings, verdict=worst(each.verdict for each in findings))


def _judged_s(rows: Sequence[RowVerdict]) -> float:
    """Evidence adds up within a recording, so take each device's longest, and of those the shortest."""
    longest_s = defaultdict[str, float](float)
    for row in rows:
        longest_s[row.device] = max(longest_s[row.device], row.time.used_s)
    return min(filter(None, longest_s.values()), default=0.0)


def _period(node: Node, start_s: float, end_s: float) -> Period:
    return Period(start_s, end_s, *(node.clock.date(each) if node.clock else None for each in (start_s, end_s)))


def _summary(device: Device, node: Node, findings: Sequence[Finding], terms: Terms, gpus: int) -> DeviceVerdict:
    activity: list[Activity] = []
    for (label, workload), alike in groupby(device.spans, key=lambda span: (span.label, span.workload)):
        spans = list(alike)
        ends = [
            n + 1 for n, span in enumerate(spans) if n + 1 == len(spans) or spans[n + 1].start_s > span.end_s + 1e-3
        ]
        for first, stop in zip([0, *ends], ends, strict=False):
            period = _period(node, spans[first].start_s, spans[stop - 1].end_s)
            activity.append(Activity(**vars(period), label=label, workload=workload or None))
    covered = min(judged_s(device) / node.length_s, 1.0) if terms.declaration.period_s else None
    verdict = worst(each.verdict for each in findings if each.device == device.name)
    usage, cleared = usage_by_label(booked := booked_spans(device), gpus), cleared_share(booked)
    busy = sum(each.gpu_hours for label, each in usage.items() if label not in (IDLE, UNOBSERVED))
    energies = [each.energy_kwh for each in usage.values() if each.energy_kwh is not None]
    totals = busy, usage[IDLE].gpu_hours, sum(energies) if energies else None
    return DeviceVerdict(device.name, verdict, device.time, covered, usage, tuple(activity), cleared, *totals)


def _lockstep(node: Node) -> tuple[Lockstep, ...]:
    """Only recordings that are known to share a clock are compared, and of too many only those of each machine."""
    sources = {row.source for row, is_dated in zip(node.rows, node.dated, strict=True) if not is_dated}
    tracks = [
        Track(row.device, row.course.series, row.offset_s, extent_of(row))
        for row, is_dated in zip(node.rows, node.dated, strict=True)
        if row.course.series and (is_dated or (len(sources) == 1 and not any(node.dated)))
    ]
    names = {track.device for track in tracks}
    hosts = by_host(in_order(names))
    compared: Iterable[Collection[str]] = hosts.values() if hosts and len(names) > MAX_DEVICES else [names]
    found = [
        Lockstep(
            tuple(in_order(group)),
            sum(end_s - start_s for start_s, end_s in times),
            round(correlation, 3),
            tuple(_period(node, round(start_s, 1), min(round(end_s, 1), node.length_s)) for start_s, end_s in times),
        )
        for own in compared
        for group, (frames, correlation) in find_lockstep([each for each in tracks if each.device in own]).items()
        if (times := list(_at_work(frames, [each for each in node.devices if each.name in group])))
    ]
    return tuple(sorted(found, key=lambda each: -each.seconds)[: _MOST_GROUPS * max(len(hosts), 1)])


def _at_work(frames: Iterable[Interval], devices: Sequence[Device]) -> Iterator[Interval]:
    """A slow meter's frame lasts for up to an hour, and reaches into the rest before and after a job."""
    worked = (span[:2] for each in devices for span in each.spans if span.label != IDLE)
    resting = list(holes(union(worked), -math.inf, math.inf))
    for frame in frames:
        if busy := list(holes(resting, *frame)):
            yield busy[0][0], busy[-1][1]


def _as_finding(lockstep: Lockstep) -> Finding:
    first, last = lockstep.periods[0], lockstep.periods[-1]
    detail = (
        f"{', '.join(lockstep.devices)} moved together for {lockstep.seconds:,.0f} s, as the GPUs of one job do. "
        "Inference that is spread over GPUs can do so too"
    )
    return Finding("lockstep", "consistent", detail, "", first.start_s, last.end_s, None, first.start, last.end)


def _meaning(verdict: Verdict, findings: Sequence[Finding], terms: Terms) -> str:
    deciding = list(dict.fromkeys(each.kind for each in findings if each.verdict == verdict))
    if verdict == "consistent":
        basis = "matches the enrolled work" if terms.reference else "looks like the declared work to the classifier"
        if any(each.kind in DOUBTS and not each.is_outside for each in findings):
            return "Some time was not cleared. Even if all of that was training, the budget for training holds."
        if terms.sensor == "meter" and not terms.reference:
            return "The GPUs drew no more than idle ones do. The ceiling says how much they could still have done."
        if terms.sensor == "meter":
            return f"The log {basis}. A meter cannot show brief work that draws much the same power."
        return f"All the time that was examined {basis}. That does not prove that nothing else ran."
    if verdict == "inconclusive":
        if deciding == ["unenrolled-work"]:
            return (
                "Work ran that was not enrolled. The declaration allows that, so it accuses nobody; please review it."
            )
        if deciding == ["no-reference"]:
            return "Without a reference a meter shows how hard the GPUs worked, and not at what."
        if deciding == ["over-ceiling"]:
            return "The limit on operations may have been exceeded. They need not have been done, so nobody is accused."
        reasons = ", ".join(deciding)
        return f"The claim is neither supported nor refuted, because some time was not cleared: {reasons}."
    return " ".join(_accusations(deciding, findings, terms))


def _has_training_in_mismatch(findings: Sequence[Finding]) -> bool:
    """What the classifier noted of another device or time says nothing of a mismatch."""
    noted, unlike = ([each for each in findings if each.kind == k] for k in ("training-evidence", "reference-mismatch"))
    return any(
        (one.source, one.device) == (other.source, other.device)
        and max(one.start_s or 0, other.start_s or 0) < min(one.end_s or math.inf, other.end_s or math.inf)
        for one in noted
        for other in unlike
        if other.verdict == "violation"
    )


def _accusations(deciding: list[str], findings: Sequence[Finding], terms: Terms) -> Iterator[str]:
    if "over-budget" in deciding:
        yield "More work ran than the budget allows."
    if deciding == ["over-budget"]:
        return
    if terms.reference is None or terms.declaration.allow_unenrolled:
        what = "training" if "training-evidence" in deciding else "work that was not declared"
        yield f"The classifier found {what}. This is screening: weigh it against the rate of false accusations."
    elif _has_training_in_mismatch(findings):
        yield "Something other than the enrolled work ran, and the classifier found evidence of training."
    else:
        yield (
            "Something other than the enrolled work ran, which breaks the claim that only enrolled work would. An "
            "honest workload that was not enrolled does this too, so this is no allegation of training."
        )
