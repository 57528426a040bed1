"""Prometheus metrics, added up over all workers."""

import os
from collections.abc import Sequence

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
    """Return each project's stored bytes and quota, in Prometheus's text format."""
    registry = CollectorRegistry()
    registry.register(_Usage(projects))
    return generate_latest(registry)


class _Usage(Collector):
    def __init__(self, projects: Sequence[Project]) -> None:
        self._projects = projects

    def collect(self) -> list[Metric]:
        stored = GaugeMetricFamily("treevault_stored_bytes", "Stored bytes.", labels=["project"])
        quota = GaugeMetricFamily("treevault_quota_bytes", "The quota.", labels=["project"])
        for project in self._projects:
            for gauge, value in (stored, project.stored_bytes), (quota, project.quota):
                if value is not None:
                    gauge.add_metric([project.name], value)
        return [stored, quota]
