"""torch's dense tensors, Parameters and DTensors."""

import json
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch

from treevault.adapters.array_layout import dense_order
from treevault.adapters.torch import dtensor, memory, sharded_tensor, special
from treevault.objects.codecs import Destination, NodeCodec, Region, Shards
from treevault.objects.dense import Dense
from treevault.objects.freezing import freeze, thaw
from treevault.transfer.boxes import Selection
from treevault.transfer.sources import Source
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.json.strict import parse_json
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.scalars import decode_scalar, encode_scalar

_FORMS_KEPT = 4096
_CPU = torch.device("cpu")


class TorchArrays:
    dense_classes = (torch.Tensor, torch.nn.Parameter)

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Dense | None, int]] = {}

    def dense(self, value: Any) -> Dense | None:
        try:
            flags = value.requires_grad, value.is_conj(), value.is_neg()
            key: Any = type(value), value.shape, value.stride(), value.dtype, value.device, flags
            dense, itemsize = self._known.get(key) or self._learn(key, value)
            if dense is None or not value.data_ptr():
                return None
            # FSDP frees a tensor's memory by resizing its storage.
            if value.untyped_storage().nbytes() < value.storage_offset() * itemsize + dense.nbytes:
                return None
            return dense._replace(form=self.form(value)) if value.__dict__ else dense
        except (RuntimeError, InvalidInput):  # The general way names the cause.
            return None

    def _learn(self, key: Hashable, value: Any) -> tuple[Dense | None, int]:
        if len(self._known) >= _FORMS_KEPT:
            self._known.clear()
        dense = None
        is_plain = not (self.special(value) or value.is_conj() or value.is_neg())
        if is_plain and (value.is_cpu or value.is_cuda) and value.is_contiguous() and value.numel():
            form = self.form(value, attributes=False)
            dense = Dense(form, form.nbytes, torch.Tensor.data_ptr, value.is_cpu)
        return self._known.setdefault(key, (dense, value.element_size()))

    def owns(self, cls: type) -> bool:
        return cls is torch.Tensor or cls is torch.nn.Parameter or _is_sharded_class(cls)

    def special(self, value: Any) -> NodeCodec | None:
        return None if sharded_tensor.is_its_class(type(value)) else special.codec_of(value)

    def form(self, value: Any, attributes: bool = True) -> Form:
        dtype = memory.NAMES.get(value.dtype)
        if dtype and sharded_tensor.is_its_class(type(value)):
            return Form(dtype, tuple(value.shape), "torch")
        if dtype is None or value.layout is not torch.strided or value.is_nested:
            layout = "nested" if value.is_nested else value.layout
            raise Unsupported(f"a {layout} tensor of {value.dtype} cannot be saved")
        shape = tuple(value.shape)
        parameter = isinstance(value, torch.nn.Parameter)
        if dtensor.is_dtensor_class(type(value)):
            return Form(
                dtype, shape, "torch", requires_grad=value.requires_grad, parameter=parameter
            )
        if not value.is_meta:
            memory.check_memory(value)
        # A convolution's 1x1 weights are both contiguous and channels_last.
        plain = len(shape) < 4 and value.is_contiguous()
        return Form(
            dtype,
            shape,
            "torch",
            None if plain else dense_order(shape, value.stride()),
            requires_grad=value.requires_grad,
            parameter=parameter,
            device=None if value.is_cpu or value.is_meta else str(value.device),
            attributes=_dump_attributes(value.__dict__) if value.__dict__ and attributes else None,
        )

    def is_abstract(self, value: Any) -> bool:
        is_local = type(value) in self.dense_classes or not sharded_tensor.is_its_class(type(value))
        return is_local and value.is_meta

    def identity(self, value: Any) -> Hashable | None:
        if dtensor.is_dtensor_class(type(value)):
            return dtensor.identity(value)
        if sharded_tensor.is_its_class(type(value)):
            return id(value)
        if not value.numel() or value.is_meta:
            return None
        view = (
            value.shape,
            value.stride(),
            value.dtype,
            value.get_device(),
            value.is_conj(),
            value.is_neg(),
        )
        # On XLA and other lazy devices, every address is 0.
        return value.data_ptr() or id(value), _interned(view)

    def capture(self, value: Any, replicas: bool = False) -> Source | Shards:
        if sharded_tensor.is_its_class(type(value)):
            return sharded_tensor.capture(value)
        return (
            dtensor.capture(value, replicas)
            if dtensor.is_dtensor_class(type(value))
            else memory.source(value)
        )

    def spans_processes(self, value: Any) -> bool:
        if sharded_tensor.is_its_class(type(value)):
            return True
        return dtensor.is_dtensor_class(type(value)) and value.device_mesh.size() > 1

    def placement(self, like: Any) -> Hashable:
        if sharded_tensor.is_its_class(type(like)):
            return id(like)
        return (like.device_mesh, like.placements) if dtensor.is_dtensor_class(type(like)) else None

    def check(self, form: Form, like: Any, device: Any) -> None:
        dtype = memory.DTYPES.get(form.dtype)
        if dtype is None:
            raise Unsupported(f"torch has no dtype {form.dtype}")
        if form.requires_grad and not (dtype.is_floating_point or dtype.is_complex):
            raise InvalidInput(f"a tensor of {form.dtype} cannot require a gradient")
        if form.attributes:
            _load_attributes(form.attributes)
        if dtensor.is_dtensor_class(type(like)):
            dtensor.check_target(like)
        elif (wanted := form.device if device is None else device) is not None:
            try:
                torch.empty(0, device=wanted)
            except (RuntimeError, AssertionError, ImportError, TypeError):
                raise Unsupported(
                    f"there is no device {wanted} here; pass another, such as device='cpu'"
                ) from None

    def allocate(self, form: Form, like: Any, device: Any) -> Destination:
        dtype = memory.DTYPES[form.dtype]
        if like is not None and _is_sharded_class(type(like)):
            return self._allocate_shards(form, like)
        device = (form.device or _CPU) if device is None else device
        if form.order is None:
            tensor = torch.empty(form.shape, dtype=dtype, device=device)
        else:
            tensor = torch.empty_permuted(form.shape, form.order, dtype=dtype, device=device)
        memory.prefer_huge_pages(tensor)
        return _destination(tensor, None, lambda: _flagged(tensor, form))

    def _allocate_shards(self, form: Form, like: Any) -> Destination:
        dtype = memory.DTYPES[form.dtype]
        if sharded_tensor.is_its_class(type(like)):
            return self.overwrite(sharded_tensor.empty_like(like, dtype))
        if like.is_meta:
            local, selection = dtensor.empty_local(like, dtype)
            return _destination(local, selection, lambda: _flagged(dtensor.wrap(local, like), form))
        # `DTensor.from_local` would move a shard that is offloaded to the mesh's GPU.
        new = torch.empty_like(like.detach(), dtype=dtype)
        return _destination(*dtensor.local_part(new), lambda: _flagged(new, form))

    def is_writable(self, value: Any) -> bool:
        if sharded_tensor.is_its_class(type(value)):
            return True
        spread = any(n > 1 and s == 0 for n, s in zip(value.shape, value.stride(), strict=True))
        return not value.is_meta and not spread

    def overwrite(self, value: Any) -> Destination:
        def finish() -> Any:
            if not value.is_inference():  # Autograd has to notice, as it would a `copy_`.
                torch.autograd.graph.increment_version(value)
            return value

        if type(value) in self.dense_classes:
            return _destination(value, None, finish)
        if dtensor.is_dtensor_class(type(value)):
            return _destination(*dtensor.local_part(value), finish)
        shards = (_destination(*part, None) for part in sharded_tensor.local_parts(value))
        return Destination([part for shard in shards for part in shard.parts], lambda: value)

    def alias(self, value: Any, form: Form) -> Any:
        return _flagged(value.detach(), form)


def region_of(tensor: torch.Tensor) -> Region | None:
    if _is_sharded_class(type(tensor)) or not tensor.data_ptr():
        return None
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    return Region(str(tensor.device), tensor.data_ptr(), strides, tensor.is_conj(), tensor.is_neg())


def _is_sharded_class(cls: type) -> bool:
    return dtensor.is_dtensor_class(cls) or sharded_tensor.is_its_class(cls)


@lru_cache(maxsize=256)
def _interned(view: Hashable) -> Hashable:
    """Return one shared copy of equal descriptions, since a tree's many tensors have few."""
    return view


def _destination(tensor: torch.Tensor, selection: Selection | None, finish: Any) -> Destination:
    if memory.is_addressable(tensor):
        out = memory.raw_view(tensor)
        return Destination(((out, selection),) if out.size else (), finish)
    if tensor.is_meta or not tensor.numel():
        return Destination((), finish)
    return Destination(((memory.DeviceSink(tensor), selection),), finish)


def _flagged(tensor: torch.Tensor, form: Form) -> torch.Tensor:
    if form.parameter:
        tensor = torch.nn.Parameter(tensor, form.requires_grad)
    elif form.requires_grad:
        tensor.requires_grad_()
    if form.attributes:
        vars(tensor).update(_load_attributes(form.attributes))
    return tensor


def _dump_attributes(attributes: dict[str, Any]) -> str:
    try:
        return json.dumps(encode_scalar(freeze(attributes)))
    except Unsupported as error:
        raise Unsupported(
            f"among this tensor's attributes, which detach() leaves out, {error}"
        ) from None


def _load_attributes(text: str) -> dict[str, Any]:
    try:
        return {**thaw(decode_scalar(parse_json(text, "a tensor's attributes")))}
    except InvalidInput:
        raise
    except (ValueError, TypeError, RecursionError):
        raise InvalidInput("the stored attributes of this tensor are malformed") from None
