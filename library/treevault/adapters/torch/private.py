"""All that is used of torch without being public. A test fails when one of these moves."""

from collections.abc import Hashable
from typing import Any

import torch


def default_store() -> Any:
    """The key-value store through which `init_process_group` found the other ranks."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def local_place(dtensor: Any) -> Hashable:
    """Where in memory this rank's shard is, also if it is empty and so has no address."""
    local = dtensor._local_tensor
    return local.untyped_storage()._cdata, local.storage_offset(), local.stride()


def local_box(dtensor: Any) -> tuple[torch.Size, torch.Size]:
    """The offsets and the sizes of this rank's shard."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk.offsets, chunk.sizes


def set_in_state_dict(state_dict: Any, path: tuple[str | int, ...], value: Any) -> None:
    """Put a value at one of DCP's paths, as its default planner does."""
    from torch.distributed.checkpoint._traverse import set_element

    set_element(state_dict, path, value)
