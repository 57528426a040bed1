"""What "exactly the same tree" means, written without any of treevault's own code."""

import dataclasses
import enum
import io
import random
import struct
import types
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Mapping

import jax
import numpy as np
import torch
from flax import nnx


def differences(expected, actual):
    """A line for each place where they differ: in type, order, bits, layout, flags or ties."""
    first, second = dict(facts(expected)), dict(facts(actual))
    return [
        f"{place}: {first.get(place, 'absent')!s:.200} became {second.get(place, 'absent')!s:.200}"
        for place in first | second
        if place not in first or place not in second or first[place] != second[place]
    ]


def facts(tree):
    owners = {}
    for place, value in walk(tree, "tree"):
        yield f"{place} type", type(value)
        for name, fact in own_facts(value).items():
            yield f"{place} {name}", fact
        if address := memory_of(value):
            yield f"{place} shares with", owners.setdefault(address, (place, value))[0]


def walk(value, place):
    yield place, value
    for name, child in children(value):
        yield from walk(child, f"{place}/{name}")


def children(value):
    if isinstance(value, nnx.State):
        value = value.raw_mapping
    if isinstance(value, Mapping):
        for index, (key, child) in enumerate(value.items()):
            yield f"key {index}", key
            yield f"value {index}", child
        if isinstance(value, dict):
            yield from getattr(value, "__dict__", {}).items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif isinstance(value, set | frozenset):
        yield from enumerate(sorted(value, key=repr))
    elif isinstance(value, Namespace | types.SimpleNamespace):
        yield from vars(value).items()
    elif dataclasses.is_dataclass(type(value)):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        yield from (fields | getattr(value, "__dict__", {})).items()
    elif isinstance(value, nnx.Variable):
        yield from {
            "value": value.get_raw_value(),
            **dict(sorted(value.get_metadata().items())),
        }.items()
    elif isinstance(value, np.ma.MaskedArray):
        yield from {
            "data": value.data,
            "mask": value.mask,
            "fill": value.fill_value,
            "hard": value.hardmask,
        }.items()
    elif isinstance(value, np.random.Generator):
        yield from {
            "state": value.bit_generator.state,
            "seeds": value.bit_generator.seed_seq.state,
        }.items()
    elif isinstance(value, np.random.RandomState | random.Random | torch.Generator):
        yield "state", value.getstate() if isinstance(value, random.Random) else value.get_state()
    elif isinstance(value, torch.Tensor):
        yield from tensor_parts(value).items()
        yield from vars(value).items()


def tensor_parts(tensor):
    if tensor.is_quantized:
        return {
            "integers": tensor.int_repr(),
            "values": tensor.dequantize(),
            "scheme": tensor.qscheme(),
        }
    if tensor.is_sparse:
        return {
            "indices": tensor._indices(),
            "values": tensor._values(),
            "coalesced": tensor.is_coalesced(),
        }
    return (
        {}
        if tensor.layout is torch.strided
        else {"values": tensor.values(), "dense": tensor.to_dense()}
    )


def own_facts(value):
    if isinstance(value, torch.Tensor):
        return tensor_facts(value)
    if isinstance(value, jax.Array):
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        data = np.asarray(jax.random.key_data(value) if is_key else value)
        return {
            "aval": (str(value.dtype), value.shape, not is_key and value.weak_type),
            "bytes": data.tobytes(),
        }
    if isinstance(value, np.ndarray | np.generic):
        held = np.asarray(value)
        plain = held.dtype.names is None and held.dtype.kind not in "OT"
        return {
            "dtype": repr(held.dtype),
            "shape": held.shape,
            "bytes": held.tobytes() if plain else repr(held.tolist()),
            "fortran": np.isfortran(held),
        }
    if isinstance(value, io.BytesIO):
        return {"bytes": value.getvalue(), "position": value.tell()}
    if isinstance(value, float | complex):
        return {"bits": struct.pack("dd", value.real, value.imag)}
    if isinstance(value, int) and not isinstance(value, enum.Enum):
        return {"value": hex(value)}
    if isinstance(value, defaultdict | deque):
        return {"setting": value.maxlen if isinstance(value, deque) else value.default_factory}
    if any(True for _ in children(value)):
        return {}
    return {"value": value if callable(value) else repr(value)}


def tensor_facts(tensor):
    found = {
        "form": (tensor.dtype, tensor.shape, tensor.layout, tensor.device, tensor.requires_grad)
    }
    if tensor.layout is torch.strided and not tensor.is_quantized:
        # A view with gaps may come back as a copy; a layout without gaps has to stay.
        if tensor.numel() > 1:
            found["strides"] = torch.empty_like(tensor).stride()
        if not tensor.is_meta:
            flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).reshape(-1)
            found["bytes"] = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
    return found


def memory_of(value):
    if isinstance(value, np.ndarray) and value.nbytes:
        return value.ctypes.data, value.shape, value.strides
    if isinstance(value, torch.Tensor) and value.layout is torch.strided and value.data_ptr():
        return value.data_ptr(), value.shape, value.stride(), value.is_conj()
    return None
