"""The objects of torch's that `track` knows, and its global generators."""

from typing import Any

import torch

from treevault.adapters.torch.modules import module_template
from treevault.adapters.torch.optimizers import optimizer_template, scheduler_template
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault_schemas.tree.nodes import Tree


def state_template(obj: Any, saved: Tree, rules: LoadRules) -> StateTemplate | None:
    if isinstance(obj, torch.nn.Module):
        return module_template(obj, saved, rules)
    if isinstance(obj, torch.optim.Optimizer):
        return optimizer_template(obj, saved, rules)
    if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
        return scheduler_template(obj, saved, rules)
    return None


def live_arrays_of(obj: Any) -> Any:
    if isinstance(obj, torch.nn.Module):
        return obj.state_dict()
    if isinstance(obj, torch.optim.Optimizer):
        return [group["params"] for group in obj.param_groups]
    return None


def _get_rng() -> dict[str, Any]:
    # Only this process's GPU: asking for the others would start a context on each.
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
    return {"cpu": torch.get_rng_state(), "cuda": cuda}


def _set_rng(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())


GLOBAL_RNG = {"torch": (_get_rng, _set_rng)}
