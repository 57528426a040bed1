"""DTensors: each process saves and loads its own shard. torch's module for them is slow to import,
so it is imported only once a program has made one."""

from collections.abc import Hashable
from typing import Any

import torch
from cachetools import cached

from treevault.adapters.array_layout import layout_of
from treevault.adapters.torch import memory, private
from treevault.objects.codecs import Shards
from treevault.objects.partition import PartitionSpec
from treevault.transfer.boxes import Selection, box, shape_of
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.arrays import Sharded


def _arrangement(tensor: Any) -> Hashable:
    """Say how a tensor is spread, without keeping its mesh and so its process groups alive."""
    mesh = tensor.device_mesh
    return repr((tensor.placements, mesh.mesh_dim_names, mesh.shape, mesh.get_coordinate()))


@cached({}, key=lambda tensor: (tensor.shape, _arrangement(tensor)))
def _local_box(tensor: Any) -> tuple[torch.Size, torch.Size]:
    return private.local_box(tensor)  # This is slow, and a model has few distinct shapes.


def is_dtensor_class(cls: type) -> bool:
    return cls.__name__ == "DTensor" and cls.__module__.startswith("torch.distributed.")


def identity(tensor: Any) -> Hashable:
    """Return a key that is equal for tied DTensors, on every rank alike."""
    place = private.local_place(tensor)
    return place, tensor.shape, tensor.dtype, tensor.device_mesh, tensor.placements


def capture(tensor: Any, replicas: bool = False) -> Shards:
    """Take this rank's shard. Partial placements are reduced first, which is collective."""
    from torch.distributed.tensor import Replicate

    mesh = tensor.device_mesh
    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    if any(p.is_partial() for p in tensor.placements):
        tensor = tensor.detach().redistribute(placements=placements)
    record = layout(tensor)
    coordinate = mesh.get_coordinate()
    if coordinate is None or any(
        at and p.is_replicate() and not replicas
        for at, p in zip(coordinate, placements, strict=True)
    ):
        return Shards(record, [])  # The first replica saves it.
    local, selection = local_part(tensor)
    if not local.numel():
        return Shards(record, [])
    start = tuple(axis.start for axis in selection)
    return Shards(record, [(start, shape_of(selection), memory.source(local))])


def check_target(tensor: Any) -> None:
    if any(placement.is_partial() for placement in tensor.placements):
        raise Unsupported("a Partial DTensor cannot be loaded into; redistribute it first")
    layout(tensor)


def local_part(tensor: Any) -> tuple[torch.Tensor, Selection]:
    """Return this process's shard, and where it lies in the whole."""
    local = private.local_tensor(tensor)
    local = local.wait() if hasattr(local, "wait") else local
    if not local.numel():
        return local, ()
    offsets, sizes = _local_box(tensor)
    if sizes != local.shape or type(local) not in (torch.Tensor, torch.nn.Parameter):
        raise Unsupported(f"this rank's shard is no plain tensor of shape {list(sizes)}")
    if not local.is_meta:
        memory.check_memory(local)
    return local, box(tuple(offsets), tuple(sizes))


def empty_local(like: Any, dtype: torch.dtype) -> tuple[torch.Tensor, Selection]:
    local, selection = local_part(like)
    device = like.device_mesh.device_type if local.is_meta else local.device
    return torch.empty(local.shape, dtype=dtype, device=device), selection


def wrap(local: torch.Tensor, like: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    stride = torch.empty(like.shape, device="meta").stride()
    return DTensor.from_local(
        local, like.device_mesh, like.placements, shape=like.shape, stride=stride
    )


@cached({}, key=_arrangement)
def layout(tensor: Any) -> Sharded:
    """Describe the mesh and the spec. Refuses placements that do not give each rank one box."""
    mesh = tensor.device_mesh
    names = mesh.mesh_dim_names or [f"axis{number}" for number in range(mesh.ndim)]
    spec = PartitionSpec.from_placements(tensor.placements, names, mesh.shape)
    return layout_of(spec, dict(zip(names, mesh.shape, strict=True)))
