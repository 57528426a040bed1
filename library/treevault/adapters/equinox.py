"""equinox: its modules are dataclasses, whose modes are no state."""

import dataclasses
from typing import Any

import equinox.nn
from equinox.nn._shared import SharedNode

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter, NodeCodec


def _settings(module: Any) -> list[str]:
    return ["inference", "p"] if isinstance(module, equinox.nn.Dropout) else ["inference"]


def _refine(codec: NodeCodec) -> NodeCodec:
    if not issubclass(codec.cls, equinox.Module):
        return codec
    return dataclasses.replace(codec, settings=_settings, stores_only_arrays=True)


name_of, class_named = stable_names(["equinox.nn", "equinox"])
ADAPTER = Adapter(
    name_of=name_of,
    class_named=class_named,
    refine=_refine,
    # `equinox.nn.Shared` leaves this placeholder where it has tied a weight.
    function_classes=(SharedNode,),
)
