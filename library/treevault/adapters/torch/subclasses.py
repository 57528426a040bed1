"""Tensor subclasses that take themselves apart with `__tensor_flatten__`, as torchao's do."""

from typing import Any

import torch

from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.registry import default_name
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.types import Description


def flattens_itself(cls: Any) -> bool:
    is_tensor = isinstance(cls, type) and issubclass(cls, torch.Tensor)
    return is_tensor and hasattr(cls, "__tensor_flatten__") and hasattr(cls, "__tensor_unflatten__")


def allowed_class(name: str) -> type | None:
    """Find a class among those that the program allows `torch.load(weights_only=True)` to build."""
    allowed = (
        item[0] if isinstance(item, tuple) else item
        for item in torch.serialization.get_safe_globals()
    )
    return next(
        (cls for cls in allowed if isinstance(cls, type) and default_name(cls) == name), None
    )


def _split(tensor: Any) -> Parts:
    if tensor.is_nested:
        raise Unsupported("a nested tensor cannot be saved")
    try:
        names, attributes = tensor.__tensor_flatten__()
    except NotImplementedError as error:
        raise Unsupported(f"a {type(tensor).__name__} cannot be saved: {error}") from None
    children = {name: getattr(tensor, name) for name in names}
    children["requires_grad"] = tensor.requires_grad
    children["is_parameter"] = isinstance(tensor, torch.nn.Parameter)
    return Parts.of(
        children, True, (type(tensor), tuple(tensor.shape), tensor.stride(), attributes)
    )


def _build(parts: Parts) -> Any:
    cls, shape, stride, attributes = parts.context
    if not flattens_itself(cls):
        raise TypeError(f"{cls!r} is no tensor subclass that flattens itself")
    inner = parts.items()
    requires_grad, is_parameter = inner.pop("requires_grad"), inner.pop("is_parameter")
    tensor: Any = cls.__tensor_unflatten__(inner, attributes, torch.Size(shape), stride)
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


SUBCLASS = NodeCodec(
    torch.Tensor, "torch.subclass", Description("custom"), _split, _build, context_from="both"
)
