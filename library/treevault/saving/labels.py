"""The step, metrics, meta and tags of a save, as training loops have them at hand."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.scalars import decode_meta, encode_meta


class Labels(TypedDict, total=False):
    step: Any
    """A whole number, or a 0-d array of one. Left out, it is the run's highest plus one."""
    metrics: Mapping[str, Any] | None
    """Each metric is a number, or a 0-d array."""
    meta: Mapping[str, Any] | None
    tags: Iterable[str]
    overwrite: bool
    """Replace a step that exists with other content."""
    force: bool
    """Let `overwrite` replace a step that is tagged."""
    parent: str | None
    """The ref of the checkpoint that this one was made from."""


def commit_for(
    run: str,
    step: Any = None,
    metrics: Mapping[str, Any] | None = None,
    meta: Mapping[str, Any] | None = None,
    tags: Iterable[str] = (),
    overwrite: bool = False,
    force: bool = False,
    parent: str | None = None,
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
        metrics={name: _number(name, value) for name, value in (metrics or {}).items()},
        meta=decode_meta(encode_meta(dict(meta or {}))),
        tags=(tags,) if isinstance(tags, str) else tuple(dict.fromkeys(tags or ())),
        overwrite=overwrite,
        force=force,
        parents=() if parent is None else (parent,),
    )


def commit_or_refusal(run: str, labels: Labels) -> tuple[Commit, InvalidInput | None]:
    """Check the labels, but leave the raising to `prepare`, which knows whether ranks must hear."""
    try:
        return commit_for(run, **labels), None
    except InvalidInput as refusal:
        return Commit(run), refusal


def label_changes(
    metrics: Mapping[str, Any] | None, meta: Mapping[str, Any] | None
) -> tuple[dict[str, float | None], dict[str, Any]]:
    """Check the arguments of `label`, where None removes a metric."""
    removed = [n for n, v in metrics.items() if v is None] if isinstance(metrics, Mapping) else []
    given = {**metrics, **dict.fromkeys(removed, 0)} if metrics and removed else metrics
    checked = commit_for("run", None, given, meta)
    return {**checked.metrics, **dict.fromkeys(removed)}, dict(checked.meta)


def _number(name: str, value: Any) -> float:
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidInput(f"the metric {name!r} is one number, not {value!r:.80}")
