"""JAX's arrays, on one device or sharded over many."""

from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import NamedSharding

from treevault.adapters.array_layout import layout_of
from treevault.adapters.jax.memory import source
from treevault.adapters.jax.special_types import (
    KEY,
    is_abstract,
    is_key,
    refuse_abstract,
    sharding_of,
)
from treevault.objects.codecs import Destination, NodeCodec, Shards
from treevault.objects.partition import PartitionSpec
from treevault.transfer.boxes import Selection, shape_of
from treevault.transfer.sources import Source
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.arrays import Form, Shape, Sharded
from treevault_schemas.tree.dtypes import NUMERIC, DType, NDArray, dtype_name

_ALIGNMENT = 64
"""JAX on the CPU takes over a buffer with this alignment instead of copying it."""
_CLASSES = ("ArrayImpl", "PRNGKeyArray", "ShapeDtypeStruct")


class JaxArrays:
    def owns(self, cls: type) -> bool:
        return cls.__name__ in _CLASSES and cls.__module__.startswith("jax")

    def special(self, value: Any) -> NodeCodec | None:
        return KEY if is_key(value) else None

    def form(self, value: Any, attributes: bool = True) -> Form:
        if is_key(value):
            raise Unsupported("a PRNG key is not a plain array")
        return Form(dtype_name(value.dtype), value.shape, "jax", weak_type=value.weak_type)

    def is_abstract(self, value: Any) -> bool:
        return isinstance(value, jax.ShapeDtypeStruct) or value.is_deleted()

    def identity(self, value: Any) -> Hashable | None:
        return id(value)

    def capture(self, value: Any, replicas: bool = False) -> Source | Shards:
        sharding = value.sharding
        if _is_unreduced(sharding):
            sharding = sharding.update(spec=sharding.spec.update(unreduced=frozenset()))
            with jax.set_mesh(sharding.mesh):
                value = jax.jit(jax.sharding.reshard, static_argnums=1)(value, sharding)
        if value.is_fully_replicated and value.is_fully_addressable:
            return source(value.addressable_data(0))
        layout = Sharded(())
        if isinstance(sharding, NamedSharding) and all(type(n) is str for n in sharding.mesh.shape):
            layout = layout_of(PartitionSpec.from_jax(sharding.spec), sharding.mesh.shape)
        shards = [shard for shard in value.addressable_shards if replicas or not shard.replica_id]
        if replicas:  # Several of this process's devices may hold one box.
            shards = list({str(shard.index): shard for shard in shards}.values())
        held = [
            (
                tuple(axis.start for axis in _selection(shard.index, value.shape)),
                shard.data.shape,
                source(shard.data),
            )
            for shard in shards
        ]
        return Shards(layout, held)

    def spans_processes(self, value: Any) -> bool:
        sharding = sharding_of(value) if isinstance(value, jax.ShapeDtypeStruct) else value
        return not (sharding is None or is_abstract(sharding) or sharding.is_fully_addressable)

    def placement(self, like: Any) -> Hashable:
        sharding = sharding_of(like)
        return None if sharding is None else (sharding, _memory_layout(like))

    def check(self, form: Form, like: Any, device: Any) -> None:
        dtype = NUMERIC.get(form.dtype)
        if (
            dtype is None
            or form.dtype in ("float128", "complex256")
            or form.dtype.startswith("float6_")
        ):
            raise Unsupported(f"JAX has no dtype {form.dtype}")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise Unsupported(
                f"JAX would narrow {form.dtype}; turn on jax_enable_x64, load with "
                "framework='numpy', or pass like= with cast=True"
            )
        sharding = _sharding_for(like, device)
        refuse_abstract(sharding)
        if _is_unreduced(sharding):
            raise Unsupported("an unreduced array cannot be loaded into; reshard it first")
        if isinstance(sharding, NamedSharding):
            try:
                sharding.check_compatible_aval(form.shape)
                sharding.shard_shape(form.shape)
            except ValueError:
                raise Unsupported(f"{form} cannot be sharded as {sharding.spec}") from None

    def allocate(self, form: Form, like: Any, device: Any) -> Destination:
        dtype, sharding = NUMERIC[form.dtype], _sharding_for(like, device)
        if sharding is None:
            host = _aligned(form.shape, dtype)
            staged = 0 if jax.default_backend() == "cpu" else host.nbytes
            return Destination(((host, None),), lambda: _placed(form, jax.device_put, host), staged)
        indexes = sharding.addressable_devices_indices_map(form.shape).values()
        selections = dict.fromkeys(_selection(index, form.shape) for index in indexes)
        hosts = {selection: _aligned(shape_of(selection), dtype) for selection in selections}

        def shard(index: Any) -> NDArray:
            return hosts[_selection(index, form.shape)]

        def finish() -> Any:
            array = _placed(form, jax.make_array_from_callback, form.shape, sharding, shard, dtype)
            layout = _memory_layout(like) if device is None else None
            if layout is None or layout == array.format.layout:
                return array
            return _placed(form, jax.device_put, array, Format(layout, array.sharding))

        return Destination(
            [(host, part) for part, host in hosts.items()],
            finish,
            sum(host.nbytes for host in hosts.values()),
        )

    def is_writable(self, value: Any) -> bool:
        return False

    def overwrite(self, value: Any) -> Destination:
        raise Unsupported("a JAX array cannot be written into")

    def alias(self, value: Any, form: Form) -> Any:
        return value


def _memory_layout(like: Any) -> Any:
    """Return the order of the template's axes in device memory, which a compiled step may need."""
    return like.format.layout if sharding_of(like) is not None and hasattr(like, "format") else None


def _is_unreduced(sharding: Any) -> bool:
    return isinstance(sharding, NamedSharding) and bool(sharding.spec.unreduced)


def _selection(index: Any, shape: Shape) -> Selection:
    return tuple(range(size)[cut] for cut, size in zip(index, shape, strict=True))


def _sharding_for(like: Any, device: Any) -> Any:
    if device is None:
        return sharding_of(like)
    if isinstance(device, jax.sharding.Sharding):
        return device
    if not isinstance(device, jax.Device):
        platform, _, number = str(device).partition(":")
        try:
            device = jax.local_devices(backend=platform)[int(number or 0)]
        except (RuntimeError, IndexError, ValueError):
            raise Unsupported(f"JAX has no device {device} here") from None
    return jax.sharding.SingleDeviceSharding(device)


def _aligned(shape: Shape, dtype: DType) -> NDArray:
    size = int(np.prod(shape)) * dtype.itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _placed(form: Form, transfer: Callable[..., Any], *arguments: Any) -> Any:
    """Move host memory to the devices with `transfer`, and give the array the form's weak type."""
    with jax.transfer_guard("allow"):  # A load is an explicit transfer.
        array = transfer(*arguments)
        if form.weak_type:
            sharding = array.sharding
            with jax.set_mesh(None):  # The array need not be on the program's mesh.
                array = convert_element_type_p.bind(
                    array, new_dtype=array.dtype, weak_type=True, sharding=None
                )
            if array.sharding.memory_kind != sharding.memory_kind:
                array = jax.device_put(array, sharding)
    return array.block_until_ready()
