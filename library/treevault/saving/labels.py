"""Checking the step, metrics, meta and tags of a save, which may be arrays or nested dicts."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, as_ref
from treevault_schemas.runs.refs import SAVE_DIGITS
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta


def commit_for(
    run: str,
    step: Any = None,
    metrics: Mapping[str, Any] | None = None,
    meta: Mapping[str, Any] | None = None,
    tags: Iterable[str] = (),
    overwrite: bool | Checkpoint = False,
    force: bool = False,
    parent: str | Checkpoint | None = None,
) -> Commit:
    """Check the labels, and copy them so that later changes to the arguments do not count."""
    try:
        step = step if step is None or type(step) is bool else operator.index(step)
    except TypeError:
        raise InvalidInput(f"a step is a whole number, not {step!r:.80}") from None
    for name, given in (("metrics", metrics), ("meta", meta)):
        if not isinstance(given, Mapping | None):
            raise InvalidInput(f"{name} is a dict, not a {type(given).__name__}")
    return Commit(
        run,
        step=step,
        metrics=_flat_metrics(metrics or {}),
        meta=decode_meta(encode_meta(dict(meta or {}))),
        tags=(tags,) if isinstance(tags, str) else tuple(dict.fromkeys(tags or ())),
        overwrite=bool(overwrite),
        replaces=overwrite.id[:SAVE_DIGITS] if isinstance(overwrite, Checkpoint) else None,
        force=force,
        parents=() if parent is None else (str(as_ref(parent)),),
    )


def commit_or_refusal(run: str, step: Any, *labels: Any) -> tuple[Commit, InvalidInput | None]:
    """Check the arguments of `commit_for`, and return an error for `prepare` to raise.

    In a collective save, a rank with bad labels still has to meet the others at its run and step.
    """
    commit = Commit(run)
    try:
        commit = commit_for(run, step)
        return commit_for(run, step, *labels), None
    except InvalidInput as refusal:
        return commit, refusal


def labels_of(commit: Commit) -> Json:
    return [encode_meta(commit.metrics), encode_meta(commit.meta), commit.tags, commit.parents]


def with_labels(commit: Commit, ranks: Sequence[Json]) -> Commit:
    """Give the commit every rank's `labels_of`, since only a pipeline's last stage has the loss.

    A name that several ranks give has the lowest rank's value, as for the losses of replicas.
    """
    metrics: dict[str, float] = {}
    meta: dict[str, Any] = {}
    for own in ranks:
        for joined, given in zip((metrics, meta), own, strict=False):
            for name, value in decode_meta(given).items():
                joined.setdefault(name, value)
    tags, parents = (tuple(dict.fromkeys(x for own in ranks for x in own[at])) for at in (2, 3))
    return replace(commit, metrics=metrics, meta=meta, tags=tags, parents=parents)


def label_changes(
    metrics: Mapping[str, Any] | None, meta: Mapping[str, Any] | None
) -> tuple[dict[str, float | None], dict[str, Any]]:
    """Check the arguments of `label`, where None removes a metric."""
    removed = [n for n, v in metrics.items() if v is None] if isinstance(metrics, Mapping) else []
    given = {**metrics, **dict.fromkeys(removed, 0)} if metrics and removed else metrics
    checked = commit_for("run", None, given, meta)
    return {**checked.metrics, **dict.fromkeys(removed)}, dict(checked.meta)


def _flat_metrics(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Turn the metrics into floats, and join the names of nested ones.

    >>> _flat_metrics({"train": {"loss": 2}, "lr": 0.1})
    {'train/loss': 2.0, 'lr': 0.1}
    """
    flat: dict[str, float] = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}" if prefix else key
        is_nested = isinstance(value, Mapping) and prefix.count("/") < 8
        found = _flat_metrics(value, f"{name}/") if is_nested else {name: _number(name, value)}
        for twice in found.keys() & flat.keys():
            raise InvalidInput(f"the metric {twice!r} is given twice")
        flat |= found
    return flat


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidInput(f"the metric {name!r} is one number, not {value!r:.80}")
