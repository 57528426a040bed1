"""ShardedTensors, which FSDP1's sharded state dicts hold: each process has some boxes of one."""

from copy import deepcopy
from typing import Any

import torch

from treevault.adapters.torch import memory
from treevault.objects.codecs import Shards
from treevault.transfer.boxes import Selection, box
from treevault_schemas.tree.arrays import Sharded


def is_its_class(cls: type) -> bool:
    return cls.__name__ == "ShardedTensor" and cls.__module__.startswith("torch.distributed.")


def local_parts(tensor: Any) -> list[tuple[torch.Tensor, Selection]]:
    """Return this process's shards, each with its place in the whole."""
    shards = [shard for shard in tensor.local_shards() if shard.tensor.numel()]
    for shard in shards:
        memory.check_memory(shard.tensor)
    return [
        (shard.tensor.detach(), box(tuple(shard.metadata.shard_offsets), tuple(shard.tensor.shape)))
        for shard in shards
    ]


def capture(tensor: Any) -> Shards:
    held = [
        (tuple(axis.start for axis in selection), tuple(local.shape), memory.source(local))
        for local, selection in local_parts(tensor)
    ]
    return Shards(Sharded(()), held)


def empty_like(like: Any, dtype: torch.dtype) -> Any:
    metadata = deepcopy(like.metadata())
    metadata.tensor_properties.dtype = dtype
    shards = [
        type(shard)(torch.empty_like(shard.tensor, dtype=dtype), shard.metadata)
        for shard in like.local_shards()
    ]
    return like._init_from_local_shards_and_global_metadata(shards, metadata, like._process_group)
