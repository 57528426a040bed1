"""What `track` and `track_rng` know of torch: modules, optimizers, schedulers and generators."""

from typing import Any

import torch

from treevault.adapters.torch import fsdp, split
from treevault.adapters.torch.modules import module_template
from treevault.adapters.torch.offload import module_state
from treevault.adapters.torch.optimizers import (
    as_optimizer,
    named_state,
    optimizer_template,
    refuse_positions,
    scheduler_template,
)
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.job import rank_and_size
from treevault.objects.state_dicts import is_saved_optimizer
from treevault_schemas.tree.nodes import Tree


def state_of(obj: Any) -> Any:
    if type(obj) is list or split.gives_a_share(obj):
        return split.state_of(obj if type(obj) is list else [obj])
    if (model := fsdp.model_of(obj)) is not None:
        return fsdp.state_of(obj, model)
    if isinstance(obj, torch.nn.Module):
        return module_state(obj)
    optimizer = as_optimizer(obj)
    return None if optimizer is None else named_state(optimizer)


def state_template(obj: Any, saved: Tree, rules: LoadRules) -> StateTemplate | None:
    if type(obj) is list or split.is_zero(obj):
        return split.state_template(obj if type(obj) is list else [obj], saved, rules)
    model = fsdp.model_of(obj)
    if model is not None and (state := fsdp.state_template(obj, model, saved, rules)):
        return state
    if isinstance(obj, torch.nn.Module):
        return module_template(obj, saved, rules)
    if isinstance(obj, torch.optim.Optimizer):
        return optimizer_template(obj, saved, rules)
    if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
        return scheduler_template(obj, saved, rules)
    wrapped = as_optimizer(obj) if is_saved_optimizer(saved) else None
    if wrapped is not None and (state := optimizer_template(wrapped, saved, rules)):
        return state
    refuse_positions(obj, saved)
    return None


def is_split(obj: Any) -> bool:
    return split.gives_a_share(obj) or (
        isinstance(obj, torch.nn.Module) and fsdp.model_of(obj) is not None
    )


def buffers_of(obj: Any) -> list[torch.Tensor]:
    buffers = obj.buffers() if isinstance(obj, torch.nn.Module) else ()
    return [b for b in buffers if type(b) is torch.Tensor and b.layout is torch.strided]


def live_arrays_of(obj: Any) -> Any:
    if isinstance(obj, torch.nn.Module) and is_split(obj):
        return dict(obj.named_parameters())  # Its `state_dict()` would gather the whole model.
    if isinstance(obj, torch.nn.Module):
        return obj.state_dict()
    if isinstance(obj, torch.optim.Optimizer):
        return [group["params"] for group in obj.param_groups]
    return None


def _get_rng() -> dict[str, Any]:
    state: dict[str, Any] = {"cpu": torch.get_rng_state(), "cuda": None}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The current GPU is kept apart from the others, and a job does not record its index: so
        # ranks that draw alike save equal state, and each resumes on whichever GPU it is given.
        current, states = torch.cuda.current_device(), torch.cuda.get_rng_state_all()
        state["cuda"], state["other_gpus"] = states.pop(current), states
        state["gpu"] = current if rank_and_size()[1] == 1 else None
    return state


def _set_rng(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if state["cuda"] is None or not torch.cuda.is_available():
        return
    has_chosen = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    # Before CUDA starts, torch queues a new state and then runs an earlier `manual_seed` after it.
    torch.cuda.init()  # type: ignore[no-untyped-call]
    gpus, current = range(torch.cuda.device_count()), torch.cuda.current_device()
    if not has_chosen and state.get("gpu") in gpus:
        current = state["gpu"]  # The program is yet to call `set_device`, if it ever does.
    order = [current, *(gpu for gpu in gpus if gpu != current)]
    for gpu, saved in zip(order, [state["cuda"], *state.get("other_gpus", ())], strict=False):
        torch.cuda.set_rng_state(saved.cpu(), gpu)


GLOBAL_RNG = {"torch": (_get_rng, _set_rng)}
