"""Saved tensors that are read only when a module's own loading code uses them.

Such code may change, move or skip any tensor, so none can be written into the module ahead of it.
Reading everything into new memory would hold the model twice, so the code gets stand-ins. Copying a
stand-in into a parameter reads straight into the parameter. Any other use makes it a real tensor.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from treevault_schemas.errors import TreevaultError

_PROPERTIES = ("shape", "dtype", "device", "ndim", "is_meta", "requires_grad")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
}


class _Unread(torch.Tensor):
    """A stand-in without memory, so that a use that goes unseen fails and never reads garbage."""

    fill: Callable[[torch.Tensor], object]

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=self.device)
        self.fill(tensor)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.read, (args, kwargs or {}))
        return func(*args, **kwargs)


class UnreadTensors(TorchFunctionMode):
    """The stand-ins of one module. Run the module's `load_state_dict` in `with` this object."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[_Unread] = []
        self._failure: TreevaultError | None = None

    def add(self, like: torch.Tensor, fill: Callable[[torch.Tensor], object]) -> torch.Tensor:
        def fill_or_remember(tensor: torch.Tensor) -> None:
            try:
                fill(tensor)
            except TreevaultError as error:  # torch would turn it into a line of text.
                self._failure = error
                raise

        unread = torch.Tensor._make_wrapper_subclass(
            _Unread, like.shape, dtype=like.dtype, device=like.device
        )
        unread.fill = fill_or_remember
        self.tensors.append(unread)
        return unread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and len(args) > 1 and _can_fill(args[0], args[1]):
            args[1].fill(args[0].detach())
            return args[0]
        if func not in _NEED_NO_VALUES:
            for tensor in tree_leaves((args, kwargs)):
                _make_real(tensor)
        return func(*args, **kwargs or {})

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        if self._failure:
            raise self._failure

    def read_those_kept(self, module: torch.nn.Module) -> None:
        """Read the stand-ins that the module has kept, once the caller has dropped its own."""
        references = [weakref.ref(tensor) for tensor in self.tensors]
        self.tensors.clear()
        kept = [reference() for reference in references]
        references.clear()  # torch swaps no tensor that has a weak reference.
        for tensor in kept:
            _make_real(tensor)
        for parameter in module.parameters():
            # `Parameter(stand_in)` only flags its result, as it does for any subclass.
            if type(parameter) is torch.Tensor and vars(parameter).pop("_is_param", False):
                parameter.__class__ = torch.nn.Parameter


def _can_fill(goal: Any, source: Any) -> bool:
    return (
        type(source) is _Unread
        and type(goal) in (torch.Tensor, torch.nn.Parameter)
        and (goal.shape, goal.dtype, goal.layout) == (source.shape, source.dtype, torch.strided)
        and 0 not in goal.stride()
        and not goal.is_meta
    )


def _make_real(tensor: Any) -> None:
    if type(tensor) is _Unread:
        torch.utils.swap_tensors(tensor, tensor.read())  # type: ignore[no-untyped-call]
