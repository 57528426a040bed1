"""JAX's PRNG keys, scalar types, symbolic zeros and PartitionSpec."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from treevault.adapters.standard.containers import zero_codec
from treevault.adapters.standard.plain_values import partition_spec_codec
from treevault.objects.codecs import Codec, NodeCodec, Parts
from treevault.objects.partition import PartitionSpec
from treevault.objects.zero import Zero
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.dtypes import NUMERIC
from treevault_schemas.tree.types import Description

SCALAR_TYPES: dict[str, type] = {
    f"jax.numpy.{name}": getattr(jnp, name) for name in NUMERIC if hasattr(jnp, name)
}


def is_key(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def sharding_of(like: Any) -> Any:
    """Return where a template wants its array, or None if anywhere will do.

    `eval_shape` gives shardings over an abstract mesh, which names no devices. Such a sharding
    moves to the current mesh if that has the same axes, and otherwise stays abstract.
    """
    sharding: Any = getattr(like, "sharding", None) if getattr(like, "committed", True) else None
    if not is_abstract(sharding):
        return sharding
    mesh = jax.sharding.get_mesh()
    if not mesh.empty and (sharding.mesh.empty or mesh.shape == sharding.mesh.shape):
        return sharding.update(mesh=mesh)
    return sharding if sharding.mesh.size > 1 else None


def is_abstract(sharding: Any) -> bool:
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def refuse_abstract(sharding: Any) -> None:
    if is_abstract(sharding):
        raise Unsupported(
            f"the template is sharded over an abstract mesh {dict(sharding.mesh.shape)}, which "
            "names no devices; load inside `with jax.set_mesh(mesh):`, for a mesh with those axes"
        )


def zeros_like(like: Any) -> Any:
    if not isinstance(like, jax.ShapeDtypeStruct):
        return jnp.zeros_like(like)
    refuse_abstract(sharding_of(like))
    return jnp.zeros_like(like, device=sharding_of(like))


def _split_key(key: Any) -> Parts:
    names = []

    def data(traced: Any) -> Any:
        names.append(jax.random.key_impl(traced))
        return jax.random.key_data(traced)

    abstract = isinstance(key, jax.ShapeDtypeStruct)
    if abstract:
        refuse_abstract(sharding_of(key))
    children = {"data": jax.eval_shape(data, key) if abstract else data(key)}
    if not isinstance(names[0], str):
        raise Unsupported("a PRNG key of a custom implementation cannot be saved")
    return Parts.of(children, True, {"impl": names[0], "shape": list(key.shape)})


def _place_key(template: Any, loaded: Any, in_place: bool) -> Any:
    sharding = sharding_of(template)
    if sharding is None:
        return loaded
    with jax.transfer_guard("allow"):
        if len(sharding.device_set) == 1:
            return jax.device_put(loaded, sharding)
        # `device_put` could not reach the devices of other processes.
        with jax.set_mesh(None):
            return jax.jit(lambda key: key, out_shardings=sharding)(loaded)


KEY = NodeCodec(
    jax.Array,
    "jax.key",
    Description("custom"),
    _split_key,
    lambda parts: jax.random.wrap_key_data(parts.children[0], impl=parts.context["impl"]),
    adopt=_place_key,
)
CODECS: list[Codec] = [
    *(
        zero_codec(cls, lambda z: Zero(z.aval.shape, z.aval.dtype))
        for cls in (ad.Zero, SymbolicZero)
    ),
    partition_spec_codec(
        jax.sharding.PartitionSpec,
        "jax.PartitionSpec",
        PartitionSpec.from_jax,
        PartitionSpec.to_jax,
    ),
]
