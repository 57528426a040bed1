"""flax: FrozenDict, nnx.State and variables, and names for the rest."""

from dataclasses import replace
from typing import Any

import flax.training.dynamic_scale
import flax.training.train_state  # noqa: F401
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.ids import FlaxId
from flax.typing import HashableMapping

from treevault.adapters.jax import pytree
from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter, NodeCodec, Parts
from treevault_schemas.descriptions import Description


def _nnx_codec(cls: type, name: str) -> NodeCodec | None:
    """As JAX sees a variable or a module, but `into=` updates it where it is."""
    codec = pytree.codec_for(cls, name) if issubclass(cls, (nnx.Variable, nnx.Pytree)) else None
    if codec is None:
        return None
    if issubclass(cls, nnx.Variable):
        return replace(codec, assign=lambda held, parts: held.set_raw_value(parts.children[0]))
    return replace(codec, assign=lambda held, parts: vars(held).update(vars(codec.build(parts))))


def _assign_state(state: Any, parts: Parts) -> None:
    state.raw_mapping.update(parts.items())


name_of, class_named = stable_names(["flax.nnx", "flax"])
ADAPTER = Adapter(
    # JAX's own flattening of the first two would sort their keys.
    codecs=[
        NodeCodec(
            FrozenDict,
            "flax.FrozenDict",
            Description("mapping"),
            lambda frozen: Parts.of(frozen._dict),
            lambda parts: freeze(parts.items()),
        ),
        NodeCodec(
            nnx.State,
            "flax.nnx.State",
            Description("mapping"),
            lambda state: Parts.of(state.raw_mapping),
            lambda parts: nnx.State(parts.items()),
            _assign_state,
        ),
        NodeCodec(
            HashableMapping,
            "flax.HashableMapping",
            Description("mapping"),
            Parts.of,
            lambda parts: HashableMapping(parts.items()),
        ),
    ],
    name_of=name_of,
    class_named=class_named,
    codec_for=_nnx_codec,
    function_classes=(FlaxId,),
)
