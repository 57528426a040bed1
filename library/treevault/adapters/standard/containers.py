"""The standard library's containers, and Zero."""

import argparse
import io
import random
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from treevault.objects.codecs import NodeCodec, Parts, Thaw
from treevault.objects.freezing import CLASS, Freezer, freeze
from treevault.objects.user_classes import refuse_attributes
from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.arrays import Form, decode_form, encode_form
from treevault_schemas.tree.nodes import ZERO
from treevault_schemas.tree.scalars import FUNCTION, Json, Value, decode_scalar, encode_scalar
from treevault_schemas.tree.types import BUILT_IN, Description


def _codec(
    cls: type,
    split: Callable[[Any], Parts],
    build: Callable[[Parts], Any],
    assign: Callable[[Any, Parts], object] | None,
) -> NodeCodec:
    name = f"{cls.__module__}.{cls.__name__}"
    return NodeCodec(cls, name, BUILT_IN[name], split, build, assign)


def _set_items(container: Any, parts: Parts) -> Any:
    for key, child in zip(parts.keys or (), parts.children, strict=True):
        container[key] = child
    if len(container) < len(parts.children):
        raise InvalidInput("two of its keys are equal")
    return container


def _replace_items(sequence: Any, parts: Parts) -> None:
    sequence.clear()
    sequence.extend(parts.children)


def _split_counter(counter: Counter[Any]) -> Parts:
    refuse_attributes(counter)
    return Parts.of(counter)


def _build_ordered(parts: Parts) -> OrderedDict[Any, Any]:
    built: OrderedDict[Any, Any] = _set_items(OrderedDict(), parts)
    vars(built).update(parts.context or {})
    return built


def _dump_factory(factory: Any) -> Json:
    """Encode a defaultdict's factory: a known class by name, and anything else as a stand-in."""
    if factory is None:
        return None
    frozen = Freezer().freeze(factory, functions=True) if isinstance(factory, type) else None
    if isinstance(frozen, Value) and frozen.type == CLASS:
        return frozen.data
    return encode_scalar(Value(FUNCTION, "default_factory"))


def _load_factory(data: Json, thaw: Thaw) -> Any:
    return thaw(Value(CLASS, data) if isinstance(data, str) else decode_scalar(data))


def _namespace(cls: type) -> NodeCodec:
    def assign(namespace: Any, parts: Parts) -> Any:
        vars(namespace).update(parts.items())
        return namespace

    return _codec(
        cls, lambda obj: Parts.of(vars(obj), named=True), lambda parts: assign(cls(), parts), assign
    )


def zero_codec(cls: type, as_zero: Callable[[Any], Zero]) -> NodeCodec:
    """Make the codec for a class of symbolic zeros. All such classes load as Zero."""
    return NodeCodec(
        cls,
        ZERO,
        BUILT_IN[ZERO],
        split=lambda obj: Parts([], context=as_zero(obj)),
        build=lambda parts: parts.context,
        dump_context=lambda zero: encode_form(Form(zero.dtype, zero.shape)),
        load_context=lambda data, _: Zero(decode_form(data).shape, data["dtype"]),
    )


def stateful_codec(
    cls: type,
    name: str,
    state: Callable[[Any], dict[str, Any]],
    build: Callable[..., Any],
    copy_state: Callable[[Any, Any], object],
) -> NodeCodec:
    """Make the codec for an object that is loaded whole, such as a random generator.

    `build(**state(obj))` makes a copy, and `copy_state(target, loaded)` updates an existing object.
    """

    def split(obj: Any) -> Parts:
        return Parts.of(state(obj), named=True)

    def adopt(template: Any, loaded: Any, in_place: bool) -> Any:
        if in_place:
            copy_state(template, loaded)
        return template if in_place else loaded

    return NodeCodec(
        cls, name, Description("custom"), split, lambda parts: build(**parts.items()), adopt=adopt
    )


def _build_random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _buffer_state(buffer: io.BytesIO) -> dict[str, Any]:
    if buffer.closed:
        raise Unsupported("this BytesIO is closed")
    refuse_attributes(buffer)
    return {"data": buffer.getvalue(), "position": buffer.tell()}


def _set_buffer(buffer: io.BytesIO, data: bytes, position: int) -> io.BytesIO:
    buffer.seek(0)
    buffer.truncate()
    buffer.write(data)
    buffer.seek(position)
    return buffer


CODECS = [
    _codec(dict, Parts.of, lambda parts: _set_items({}, parts), _set_items),
    _codec(list, lambda items: Parts(list(items)), lambda parts: parts.children, _replace_items),
    _codec(tuple, lambda items: Parts(list(items)), lambda parts: tuple(parts.children), None),
    _codec(Counter, _split_counter, lambda parts: _set_items(Counter(), parts), _set_items),
    _codec(
        deque,
        lambda items: Parts(list(items), context=items.maxlen),
        lambda parts: deque(parts.children, parts.context),
        _replace_items,
    ),
    replace(
        _codec(
            OrderedDict, lambda d: Parts.of(d, context=vars(d) or None), _build_ordered, _set_items
        ),
        dump_context=lambda attributes: encode_scalar(freeze(attributes)),
        load_context=lambda data, thaw: thaw(decode_scalar(data)),
    ),
    replace(
        _codec(
            defaultdict,
            lambda d: Parts.of(d, context=d.default_factory),
            lambda parts: _set_items(defaultdict(parts.context), parts),
            _set_items,
        ),
        dump_context=_dump_factory,
        load_context=_load_factory,
    ),
    _namespace(argparse.Namespace),
    _namespace(types.SimpleNamespace),
    zero_codec(Zero, lambda zero: zero),
    stateful_codec(
        io.BytesIO,
        "io.BytesIO",
        _buffer_state,
        lambda **state: _set_buffer(io.BytesIO(), **state),
        lambda buffer, loaded: _set_buffer(buffer, **_buffer_state(loaded)),
    ),
    stateful_codec(
        random.Random,
        "random.Random",
        lambda generator: {"state": generator.getstate()},
        _build_random,
        lambda generator, loaded: generator.setstate(loaded.getstate()),
    ),
]
