"""Modules that accelerate has offloaded: their tensors are meta, and a hook holds the weights."""

from typing import Any

import torch


def offloaded_weights(module: torch.nn.Module, state: dict[str, Any]) -> dict[str, tuple[Any, str]]:
    """Map each offloaded key of the module's state to the mapping and the name that hold it."""
    stores = {}
    for name, child in module.named_modules(remove_duplicate=False):
        outer = vars(child).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if getattr(hook, "offload", False):
                stores[name] = hook.weights_map
    found = {}
    for key, value in state.items() if stores else ():
        parts = key.split(".")
        for depth in range(len(parts)) if getattr(value, "is_meta", False) else ():
            if (owner := ".".join(parts[:depth])) in stores:
                found[key] = stores[owner], ".".join(parts[depth:])
    return found


def module_state(module: torch.nn.Module) -> Any:
    """Return a module's state dict with the real weights in place of those that are offloaded."""
    state = module.state_dict()
    for key, (store, name) in offloaded_weights(module, state).items():
        state[key] = store[name].detach().to(state[key].dtype)
    return state
