"""Prometheus metrics, added up over all workers."""

import os

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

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


def exposition() -> bytes:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
