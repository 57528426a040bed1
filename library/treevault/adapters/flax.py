"""flax: FrozenDict, nnx's states, modules and variables, and stable names for its classes."""

from dataclasses import replace
from typing import Any

import flax.training.dynamic_scale
import flax.training.train_state  # noqa: F401
from flax import nnx
from flax.core import FrozenDict, freeze
from flax.ids import FlaxId
from flax.nnx import filterlib
from flax.typing import HashableMapping

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter, NodeCodec, Parts
from treevault_schemas.tree.types import Description


def _refine(codec: NodeCodec) -> NodeCodec:
    """Make nnx's classes load as `nnx.update` does: in place, and shared as in the template."""
    if not issubclass(codec.cls, (nnx.Variable, nnx.Pytree)):
        return codec

    def assign(held: Any, parts: Parts) -> None:
        if isinstance(held, nnx.Variable):
            held.set_raw_value(parts.children[0])
        else:
            vars(held).update(vars(codec.build(parts)))

    return replace(codec, assign=assign, keeps_identity=True)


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
    refine=_refine,
    # nnx's filters, such as an optimizer's `wrt`, are predicates.
    function_classes=(
        FlaxId,
        nnx.All,
        nnx.Any,
        nnx.Not,
        nnx.Everything,
        nnx.Nothing,
        filterlib.PathIn,
    ),
)
