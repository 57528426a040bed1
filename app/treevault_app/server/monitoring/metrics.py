"""Prometheus metrics, added up over all workers."""

import os
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from treevault_app.server.projects.service import Project
from treevault_schemas.errors import BY_CODE

REQUESTS = Counter("treevault_requests", "Finished requests.", ["method", "route", "status"])
ERRORS = Counter("treevault_errors", "Failed requests, broken transfers included.", ["code"])
RECEIVED = Counter("treevault_received_bytes", "Bytes of request bodies.")
SENT = Counter("treevault_sent_bytes", "Bytes of reply bodies.")
SECONDS = Histogram(
    "treevault_request_seconds",
    "Time from a request's headers to the end of its reply.",
    ["method", "route"],
    buckets=(0.002, 0.01, 0.05, 0.25, 1, 5, 30, 120, 600),
)
_GAUGES: dict[str, tuple[str, Callable[[Project], float | None]]] = {
    "stored_bytes": ("Stored bytes.", lambda project: project.stored_bytes),
    "quota_bytes": ("The quota.", lambda project: project.quota),
    "last_save_timestamp_seconds": (
        "When a checkpoint was last saved, or 0.",
        lambda project: project.last_save.timestamp() if project.last_save else 0,
    ),
    "last_verify_timestamp_seconds": (
        "When a verify last ended, or 0.",
        lambda project: project.last_verify.timestamp() if project.last_verify else 0,
    ),
    "verify_damage": (
        "The faults that the last verify found, or 1 if the project cannot be opened.",
        lambda project: 1 if project.stored_bytes is None else project.faults,
    ),
}

# Prometheus's increase() misses a series whose first sample is 1.
for _code in (*BY_CODE, "internal"):
    ERRORS.labels(_code)


def traffic() -> bytes:
    """Return the counters and histograms of requests, in Prometheus's text format."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)


def usage(projects: Sequence[Project]) -> bytes:
    """Return each project's gauges, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Usage(projects))
    return generate_latest(registry)


class _Usage(Collector):
    def __init__(self, projects: Sequence[Project]) -> None:
        self._projects = projects

    def collect(self) -> Iterator[Metric]:
        for name, (meaning, measure) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"treevault_{name}", meaning, labels=["project"])
            for project in self._projects:
                if (value := measure(project)) is not None:
                    gauge.add_metric([project.name], value)
            yield gauge
