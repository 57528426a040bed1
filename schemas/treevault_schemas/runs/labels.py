"""The checks on a checkpoint's metrics and meta."""

from collections.abc import Mapping
from typing import Any, Literal

from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import MiB
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta, is_text

Mode = Literal["min", "max"]
"""Whether the lowest or the highest value of a metric is the best."""

EXPORT_KEYS = ("weights_path", "weights_file", "__metadata__")
"""The meta keys that decide which weights an export or the Hub gives, and under what name."""
MAX_LABEL_BYTES = MiB
"""Metrics, meta and tags come with every item of a list, so they stay small."""


def check_labels(
    metrics: Mapping[str, float | None], meta: Mapping[str, Any], tags: tuple[str, ...] = ()
) -> None:
    if not isinstance(metrics, dict):
        raise InvalidInput("metrics are a dict from names to numbers")
    for name, value in metrics.items():
        check_metric_name(name)
        if type(value) is not float:
            raise InvalidInput(f"the metric {name!r} is a {type(value).__name__}, not a float")
    if not isinstance(meta, dict):
        raise InvalidInput(f"meta is a dict, not a {type(meta).__name__}")
    if len(repr((metrics, encode_meta(meta), tags))) > MAX_LABEL_BYTES:
        raise TooLarge("metrics, meta and tags pass 1 MiB together; put large data in the tree")


def decode_metrics(data: Json) -> dict[str, Any]:
    """Read metrics from a request's JSON, where a whole number stands for a float."""
    metrics = decode_meta(data)
    if not isinstance(metrics, dict):
        raise InvalidInput("metrics are an object from names to numbers")
    return {
        name: float(value) if type(value) is int and abs(value) < 2**1023 else value
        for name, value in metrics.items()
    }


def check_metric_name(name: str) -> None:
    if not (type(name) is str and 1 <= len(name) <= 200 and is_text(name) and name.isprintable()):
        raise InvalidInput(f"{name!r:.220} cannot name a metric: use 1 to 200 printable characters")


def check_mode(mode: str) -> None:
    if mode not in ("min", "max"):
        raise InvalidInput("mode is 'min' or 'max'")
