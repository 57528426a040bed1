"""tensordict's TensorDict, with its batch size, the names of its axes and its entries of data."""

from typing import Any

from tensordict import NonTensorData, TensorDict

from treevault.objects.codecs import Adapter, NodeCodec, Parts
from treevault_schemas.tree.types import Description


def _split(batch: Any) -> Parts:
    names = batch.names if any(batch.names) else None
    device = None if batch.device is None else str(batch.device)
    context = [list(batch.batch_size), names, device, batch.is_locked]
    return Parts.of(dict(batch.items()), context=context)


def _build(parts: Parts) -> Any:
    batch_size, names, device, locked = parts.context
    if device is not None:  # `device=` may have put the entries elsewhere.
        placed = (getattr(child, "device", None) for child in parts.children)
        device = next(filter(None, placed), device)
    batch = TensorDict(parts.items(), batch_size, device=device, names=names)
    return batch.lock_() if locked else batch


def _assign(batch: Any, parts: Parts) -> None:
    for key, child in parts.items().items():
        if batch.get(key) is not child:
            batch.set(key, child)


def _build_data(parts: Parts) -> Any:
    return NonTensorData(data=parts.children[0], batch_size=parts.context)


def _assign_data(entry: Any, parts: Parts) -> None:
    entry.data = parts.children[0]


_NODE = Description("custom")
ADAPTER = Adapter(
    codecs=[
        NodeCodec(
            TensorDict,
            "tensordict.TensorDict",
            _NODE,
            _split,
            _build,
            _assign,
            context_from="template",
        ),
        NodeCodec(
            NonTensorData,
            "tensordict.NonTensorData",
            _NODE,
            lambda entry: Parts.of({"data": entry.data}, True, list(entry.batch_size)),
            _build_data,
            _assign_data,
        ),
    ]
)
