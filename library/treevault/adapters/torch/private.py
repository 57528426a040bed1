"""The private parts of torch that treevault uses. A test fails when one of them moves."""

from collections.abc import Hashable
from typing import Any

import torch


def default_store() -> Any:
    """Return the key-value store through which `init_process_group` found the other ranks."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()


def local_place(dtensor: Any) -> Hashable:
    """Locate this rank's shard in memory, also if it is empty and so has no address."""
    local = dtensor._local_tensor
    return local.untyped_storage()._cdata, local.storage_offset(), local.stride()


def local_tensor(dtensor: Any) -> Any:
    """Return this rank's shard, outside autograd. `to_local` takes many times as long."""
    return dtensor._local_tensor.detach()


def local_box(dtensor: Any) -> tuple[torch.Size, torch.Size]:
    """Return the offsets and the sizes of this rank's shard."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk.offsets, chunk.sizes


def set_in_state_dict(state_dict: Any, path: tuple[str | int, ...], value: Any) -> None:
    """Put a value at one of DCP's paths, as its default planner does."""
    from torch.distributed.checkpoint._traverse import set_element

    set_element(state_dict, path, value)


def loading_code(module: torch.nn.Module) -> list[Any]:
    """List the hooks and the override that run when this module, not its children, is loaded."""
    hooks = [
        *module._load_state_dict_pre_hooks.values(),
        *module._load_state_dict_post_hooks.values(),
    ]
    code = [getattr(hook, "hook", hook) for hook in hooks]
    method = module._load_from_state_dict
    if getattr(method, "__func__", None) is not torch.nn.Module._load_from_state_dict:
        code.append(method)
    return [getattr(function, "func", function) for function in code]


def has_load_hooks(optimizer: Any) -> bool:
    return bool(getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", None))


def is_consolidated(zero: Any) -> bool:
    """Tell whether `consolidate_state_dict` has gathered a ZeRO optimizer's state on this rank."""
    return bool(zero._all_state_dicts)
