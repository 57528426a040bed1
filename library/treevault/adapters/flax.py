"""flax: FrozenDict, nnx.State and variables, and names for the rest."""

from dataclasses import replace
from typing import Any

import flax.training.dynamic_scale
import flax.training.train_state  # noqa: F401
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.typing import HashableMapping

from treevault.adapters.jax import pytree
from treevault.adapters.libraries import stable_names
from treevault.codecs.kinds import Adapter, NodeCodec, Parts
from treevault_schemas.descriptions import Description


def _variable_codec(cls: type, name: str) -> NodeCodec | None:
    """As JAX sees it, but `into=` can set its value, and so update a live model."""
    codec = pytree.codec_for(cls, name) if issubclass(cls, nnx.Variable) else None
    return codec and replace(
        codec, assign=lambda variable, parts: variable.set_raw_value(parts.children[0])
    )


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
    codec_for=_variable_codec,
)
