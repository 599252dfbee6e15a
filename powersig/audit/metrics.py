"""The monitor's state for Prometheus, on the loopback interface only."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from powersig.audit.verdict import Reading
from powersig.errors import InputError
from powersig.formats.faults import import_extra


class Metrics:
    """Serves /metrics at `port`. With 0 as the port, the system chooses one."""

    def __init__(self, port: int) -> None:
        client = import_extra(Path("--metrics-port"), "prometheus_client", extra="metrics")
        own: dict[str, Any] = {"namespace": "powersig", "registry": client.CollectorRegistry()}
        self._windows = client.Counter("windows", "Windows that were read", ["state"], **own)
        self._findings = client.Counter("findings", "Findings that were opened", ["kind", "verdict"], **own)
        self._open = client.Gauge("open_findings", "Findings that still go on", ["verdict"], **own)
        self._distance = client.Gauge("distance", "Of the latest window from the reference; 1 is the limit", **own)
        self._training = client.Gauge("training_probability", "Of the latest window", **own)
        self.silent_s = client.Gauge("silent_seconds", "Since the latest samples", **own)
        try:
            # Unless it is told, the library listens on every interface.
            self._server, _ = client.start_http_server(port, addr="127.0.0.1", registry=own["registry"])
        except (OSError, OverflowError) as error:
            raise InputError("--metrics-port", f"{port} cannot be used ({error})", "Choose a free port") from error
        self.port: int = self._server.server_port

    def note_reading(self, reading: Reading) -> None:
        self._windows.labels(reading.state).inc()
        for gauge, value in ((self._distance, reading.distance), (self._training, reading.training)):
            gauge.set(float("nan") if value is None else value)

    def note_opened(self, kind: str, verdict: str) -> None:
        self._findings.labels(kind, verdict).inc()

    def note_open(self, counts: Mapping[str, int]) -> None:
        for verdict in ("violation", "inconclusive"):
            self._open.labels(verdict).set(counts.get(verdict, 0))

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
