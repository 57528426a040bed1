"""What the analyses return, and its strict JSON."""

from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any, Literal, TypeAlias

from treevault_schemas.tree.scalars import (
    Json,
    decode_meta,
    decode_scalar,
    encode_meta,
    encode_scalar,
)


class _AsJson:
    """Tells pydantic, and so OpenAPI, how `to_json` writes a number."""

    def __get_pydantic_json_schema__(self, *_: object) -> Json:
        forms = [
            {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
            for name in ("$float", "$int")
        ]
        return {"anyOf": [{"type": "number"}, *forms]}


Number: TypeAlias = Annotated[float, _AsJson()]
"""A figure of integer values is an int, so that it is exact."""

ChangeKind: TypeAlias = Literal["added", "removed", "reshaped", "retyped", "changed"]


@dataclass(frozen=True, slots=True)
class LeafStats:
    """Counts of NaN and Inf, and figures of the finite values. Complex values count by magnitude.

    A leaf that holds no numbers, or no finite ones, has no figures.
    """

    path: str
    dtype: str
    """For a scalar, the name of its type."""
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    min: Number | None = None
    max: Number | None = None
    mean: Number | None = None
    std: Number | None = None
    histogram: tuple[int, ...] = ()
    """Counts in equal bins from `min` to `max`, or in one bin if `min` equals `max`."""


@dataclass(frozen=True, slots=True)
class Change:
    """One path that differs. The figures are there where both sides are numbers of one shape."""

    path: str
    kind: ChangeKind
    before: str | None
    """The value in words, such as `float32[2, 3]`, `0.001` or `builtins.list`."""
    after: str | None
    elements: int | None = None
    """The number of elements that differ."""
    max_abs: Number | None = None
    """The largest `|after - before|`."""
    relative: Number | None = None
    """`distance` divided by `norm`."""
    distance: Number | None = None
    """The Euclidean norm of `after - before`."""
    norm: Number | None = None
    """The Euclidean norm of `before`."""
    shape: tuple[int, ...] | None = None
    """The shape of the array in the second checkpoint."""


@dataclass(frozen=True, slots=True)
class Layer:
    """The floating-point arrays of one block or module, taken together as one vector."""

    name: str
    """The name is the words of the path, with dots between them: `model.transformer.h.5`."""
    part: str
    """The path of the model or optimizer that the layer is in, such as `['state']['model']`."""
    arrays: int
    changed: int
    """This many of its arrays differ."""
    relative: Number
    """This is `‖after - before‖ / ‖before‖` over all its arrays, changed or not."""
    optimizer: bool = False
    """True for an optimizer's state, and False for weights."""


@dataclass(frozen=True, slots=True)
class Diff:
    """What differs between two checkpoints, in the order of the tree."""

    a: str
    b: str
    changes: tuple[Change, ...]
    unchanged: int
    """The number of leaves that are the same in both."""
    layers: tuple[Layer, ...] = ()
    """Empty unless the call asked for layers."""
    files: tuple[Change, ...] = ()
    """The files that differ, each with its name as `path`. A diff of subtrees lists none."""

    @property
    def same(self) -> bool:
        """True if no leaf and no file differs."""
        return not (self.changes or self.files)


@dataclass(frozen=True, slots=True)
class Onset:
    """The checkpoint in which a NaN or an Inf is first seen."""

    ref: str
    step: int
    previous_step: int | None
    """The step of the checkpoint before it, or None if the run has kept no earlier one."""


@dataclass(frozen=True, slots=True)
class Nonfinite:
    """A run's first leaves and first metrics with a NaN or an Inf, which may be at two steps.

    `ref`, `step` and `previous_step` are those of the earlier onset.
    """

    ref: str
    step: int
    previous_step: int | None
    leaves: tuple[LeafStats, ...]
    """The leaves at fault in the checkpoint `first_leaf`."""
    metrics: dict[str, Number]
    """The metrics at fault in the checkpoint `first_metric`."""
    first_leaf: Onset | None
    first_metric: Onset | None


def to_json(result: Any) -> Json:
    """Turn a result into data for `json.dumps`, with the `$` forms for numbers that JSON lacks.

    Args:
        result: What `diff`, `stats` or `first_nonfinite` returned, or any part of that.

    Returns:
        Dicts, lists and scalars, as the commands and the server give them.

    >>> to_json(Change("['lr']", "changed", "0.0", "0.1", relative=float("inf")))["relative"]
    {'$float': 'inf'}
    """
    if type(result) in (list, tuple):
        counts = result and type(result[0]) is int
        return list(result) if counts else [to_json(item) for item in result]
    if type(result) is dict:
        return encode_meta(result)
    if type(result) in (float, int, str) or not is_dataclass(result):
        return encode_scalar(result)
    return {field.name: to_json(getattr(result, field.name)) for field in fields(result)}


def decode_stats(data: Json) -> list[LeafStats]:
    return [LeafStats(**_decoded(item)) for item in data]


def decode_diff(data: Json) -> Diff:
    changes = tuple(Change(**_decoded(item)) for item in data["changes"])
    layers = tuple(Layer(**_decoded(item)) for item in data["layers"])
    files = tuple(Change(**_decoded(item)) for item in data["files"])
    return Diff(data["a"], data["b"], changes, data["unchanged"], layers, files)


def decode_nonfinite(data: Json) -> Nonfinite | None:
    if data is None:
        return None
    leaves, metrics = tuple(decode_stats(data["leaves"])), decode_meta(data["metrics"])
    onsets = (data[name] and Onset(**data[name]) for name in ("first_leaf", "first_metric"))
    return Nonfinite(data["ref"], data["step"], data["previous_step"], leaves, metrics, *onsets)


def _decoded(data: Json) -> dict[str, Any]:
    return {
        name: tuple(value) if type(value) is list else decode_scalar(value)
        for name, value in data.items()
    }
