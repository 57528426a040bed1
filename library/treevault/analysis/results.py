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
    """This tells pydantic, and so OpenAPI, how `to_json` writes a number."""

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
    """A scalar has the name of its type here."""
    shape: tuple[int, ...]
    nan: int = 0
    inf: int = 0
    min: Number | None = None
    max: Number | None = None
    mean: Number | None = None
    std: Number | None = None
    histogram: tuple[int, ...] = ()
    """The bins have one width and go from `min` to `max`. If those are equal there is one bin."""


@dataclass(frozen=True, slots=True)
class Change:
    """One path that differs. The figures are there where both sides are numbers of one shape."""

    path: str
    kind: ChangeKind
    before: str | None
    """Each side is described for people: `float32[2, 3]`, `0.001` or `builtins.list`."""
    after: str | None
    elements: int | None = None
    """This many elements of an array differ."""
    max_abs: Number | None = None
    """This is the largest `|after - before|`."""
    relative: Number | None = None
    """This is `distance / norm`."""
    distance: Number | None = None
    """This is the Euclidean norm of `after - before`."""
    norm: Number | None = None
    """This is the Euclidean norm of `before`."""
    shape: tuple[int, ...] | None = None
    """The array has this shape afterwards."""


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
    """This many leaves are the same in both."""
    layers: tuple[Layer, ...] = ()
    """The layers are here only if they were asked for."""


@dataclass(frozen=True, slots=True)
class Nonfinite:
    """The first checkpoint of a run with a NaN or an Inf, and the leaves and metrics with them."""

    ref: str
    step: int
    previous_step: int | None
    """The checkpoint before it has this step, and holds none. None means that the run has kept no
    earlier checkpoint, so the fault may have begun before `step`."""
    leaves: tuple[LeafStats, ...]
    metrics: dict[str, Number]


def to_json(result: Any) -> Json:
    """Turn a result into data for `json.dumps`, with the `$` forms for numbers that JSON lacks.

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
    return Diff(data["a"], data["b"], changes, data["unchanged"], layers)


def decode_nonfinite(data: Json) -> Nonfinite | None:
    if data is None:
        return None
    leaves, metrics = tuple(decode_stats(data["leaves"])), decode_meta(data["metrics"])
    return Nonfinite(data["ref"], data["step"], data["previous_step"], leaves, metrics)


def _decoded(data: Json) -> dict[str, Any]:
    return {
        name: tuple(value) if type(value) is list else decode_scalar(value)
        for name, value in data.items()
    }
