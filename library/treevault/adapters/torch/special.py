"""Sparse, quantized and meta tensors, which are saved as nodes and not as one dense array."""

from collections.abc import Callable
from typing import Any

import torch

from treevault.adapters.array_layout import dense_order
from treevault.adapters.torch.dtensor import is_dtensor_class
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.user_classes import refuse_attributes
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.types import Description

_INDEXES = {
    torch.sparse_coo: ("_indices",),
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}


def codec_of(tensor: torch.Tensor) -> NodeCodec | None:
    if tensor.is_meta:
        plain = tensor.layout is torch.strided and not is_dtensor_class(type(tensor))
        return _META if plain else None
    if tensor.is_quantized:
        return _QUANTIZED
    return _SPARSE if tensor.layout in _INDEXES else None


def _codec(
    name: str, split: Callable[[Any], dict[str, Any]], build: Callable[..., torch.Tensor]
) -> NodeCodec:
    def split_flags(tensor: torch.Tensor) -> Parts:
        refuse_attributes(tensor)
        flags = {
            "requires_grad": tensor.requires_grad,
            "parameter": type(tensor) is torch.nn.Parameter,
        }
        context = (tensor.dtype, tuple(tensor.shape), tensor.layout)
        return Parts.of(split(tensor.detach()) | flags, True, context)

    def build_flags(parts: Parts) -> torch.Tensor:
        items = parts.items()
        requires_grad, parameter = items.pop("requires_grad"), items.pop("parameter")
        tensor = build(*parts.context, **items)
        return (
            torch.nn.Parameter(tensor, requires_grad)
            if parameter
            else tensor.requires_grad_(requires_grad)
        )

    return NodeCodec(
        torch.Tensor, name, Description("custom"), split_flags, build_flags, adopt=_adopt
    )


def _adopt(template: torch.Tensor, loaded: torch.Tensor, in_place: bool) -> torch.Tensor:
    # A compressed sparse tensor cannot change its number of entries, so it is replaced.
    if not in_place or template.layout not in (torch.strided, torch.sparse_coo):
        return loaded.to(template.device)
    with torch.no_grad():
        return template.copy_(loaded)


def _split_sparse(tensor: Any) -> dict[str, Any]:
    indexes = [getattr(tensor, name)() for name in _INDEXES[tensor.layout]]
    if tensor.layout is torch.sparse_coo:
        parts = {"indexes": indexes, "values": tensor._values(), "coalesced": tensor.is_coalesced()}
    else:
        parts = {"indexes": indexes, "values": tensor.values()}
    # A load checks the indexes, so a save has to. On a GPU, a failed check would end the process.
    blank = torch.empty(parts["values"].shape, dtype=tensor.dtype, device="cpu")
    on_host: dict[str, Any] = {"indexes": [i.cpu() for i in indexes], "values": blank}
    try:
        _build_sparse(tensor.dtype, tensor.shape, tensor.layout, **parts | on_host)
    except RuntimeError as error:
        raise Unsupported(
            f"torch finds the indexes of this sparse tensor invalid: {error}"
        ) from None
    return parts


def _build_sparse(
    dtype: Any, shape: Any, layout: Any, indexes: Any, values: Any, coalesced: bool | None = None
) -> torch.Tensor:
    # Unchecked indexes would let stored data read and write outside the tensor.
    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(
            indexes[0], values, shape, is_coalesced=coalesced, check_invariants=True
        )
    return torch.sparse_compressed_tensor(
        indexes[0], indexes[1], values, shape, layout=layout, check_invariants=True
    )


def _split_quantized(tensor: Any) -> dict[str, Any]:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise Unsupported(f"torch cannot rebuild a tensor of {tensor.dtype} from its integers")
    if tensor.qscheme() is torch.per_tensor_affine:
        scale, zero_point, axis = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scale, zero_point = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        axis = tensor.q_per_channel_axis()
    return {"integers": tensor.int_repr(), "scale": scale, "zero_point": zero_point, "axis": axis}


def _build_quantized(
    dtype: Any,
    shape: Any,
    layout: Any,
    integers: Any,
    scale: Any,
    zero_point: Any,
    axis: int | None,
) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(integers, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(integers, scale, zero_point, axis)


def _build_meta(dtype: Any, shape: Any, layout: Any, order: Any) -> torch.Tensor:
    return torch.empty_permuted(shape, order or list(range(len(shape))), dtype=dtype, device="meta")


_SPARSE = _codec("torch.sparse", _split_sparse, _build_sparse)
_QUANTIZED = _codec("torch.quantized", _split_quantized, _build_quantized)
_META = _codec("torch.meta", lambda t: {"order": dense_order(t.shape, t.stride())}, _build_meta)
CODECS = [_SPARSE, _QUANTIZED, _META]
