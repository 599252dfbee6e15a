"""The monitor's state for Prometheus, on the loopback interface only."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from powersig.audit.verdict import KINDS, Finding, Reading, Verdict
from powersig.errors import InputError
from powersig.interop import import_extra

_STATES = ("agrees", "disagrees", "unjudged")
_ALARMING: tuple[Verdict, ...] = ("violation", "inconclusive")


class Metrics:
    """Serves /metrics at `port`. With 0 as the port, the system chooses one.

    Every counter is there from the start, at 0: an alert on an increase misses a series that appears with its first.
    """

    def __init__(self, port: int) -> None:
        client = import_extra(Path("--metrics-port"), "prometheus_client", extra="metrics")
        own: dict[str, Any] = {"namespace": "powersig", "registry": client.CollectorRegistry()}

        def pair(kind: Any, name: str, meaning: str, *labels: str) -> tuple[Any, Any]:
            """For the whole source, and by device."""
            return kind(name, meaning, labels, **own), kind(f"device_{name}", meaning, ["device", *labels], **own)

        self._windows = pair(client.Counter, "windows", "Windows that were read", "state")
        self._findings = pair(client.Counter, "findings", "Findings that were opened", "kind", "verdict")
        self._open = pair(client.Gauge, "open_findings", "Findings that still go on", "verdict")
        self._distance = pair(client.Gauge, "distance", "Of the latest window from the reference; 1 is the limit")
        self._training = pair(client.Gauge, "training_probability", "Of the latest window")
        self.silent_s = client.Gauge("silent_seconds", "Since the latest samples", **own)
        self._devices: list[str] = []
        self._begin(0)
        try:
            # Unless it is told, the library listens on every interface.
            self._server, _ = client.start_http_server(port, addr="127.0.0.1", registry=own["registry"])
        except (OSError, OverflowError) as error:
            raise InputError("--metrics-port", f"{port} cannot be used ({error})", "Choose a free port") from error
        self.port: int = self._server.server_port

    def add_device(self, device: str) -> None:
        self._devices.append(device)
        self._begin(1, device)

    def _begin(self, side: int, *device: str) -> None:
        for state in _STATES:
            self._windows[side].labels(*device, state)
        for kind, verdict in ((kind, verdict) for kind, verdicts in KINDS.items() for verdict in verdicts):
            self._findings[side].labels(*device, kind, verdict)
        for verdict in _ALARMING:
            self._open[side].labels(*device, verdict)
        for gauge in (self._distance[side], self._training[side]):
            (gauge.labels(*device) if device else gauge).set(math.nan)

    def note_reading(self, device: str, reading: Reading) -> None:
        self._windows[0].labels(reading.state).inc()
        self._windows[1].labels(device, reading.state).inc()
        for (whole, by_device), value in ((self._distance, reading.distance), (self._training, reading.training)):
            if value is None and reading.state == "agrees":
                continue  # the classifier does not see every window that matches
            for gauge in (whole, by_device.labels(device)):
                gauge.set(math.nan if value is None else value)

    def note_opened(self, finding: Finding) -> None:
        self._findings[0].labels(finding.kind, finding.verdict).inc()
        if finding.device is not None:
            self._findings[1].labels(finding.device, finding.kind, finding.verdict).inc()

    def note_open(self, findings: Iterable[Finding]) -> None:
        counts = Counter((each.device, each.verdict) for each in findings)
        for verdict in _ALARMING:
            self._open[0].labels(verdict).set(sum(n for (_, own), n in counts.items() if own == verdict))
            for device in self._devices:
                self._open[1].labels(device, verdict).set(counts[device, verdict])

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
