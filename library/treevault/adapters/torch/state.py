"""How saved state goes back into a module, an optimizer and the global generators."""

from collections.abc import Iterator
from typing import Any

import torch

from treevault.codecs.kinds import StateTemplate
from treevault.codecs.markers import AsSaved
from treevault_schemas.arrays import Array, Form
from treevault_schemas.errors import PathNotFound
from treevault_schemas.nodes import Node, Tree, leaves, zero_form
from treevault_schemas.paths import select

_ELEMENTWISE = {
    "acc_delta",
    "ax",
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "grad_avg",
    "max_exp_avg_sq",
    "momentum_buffer",
    "prev",
    "square_avg",
    "step_size",
    "sum",
}
"""The state of torch's optimizers that has exactly its parameter's shape."""


def state_template(obj: Any, saved: Tree) -> StateTemplate | None:
    if isinstance(obj, torch.nn.Module):
        return _module(obj)
    if isinstance(obj, torch.optim.Optimizer):
        return _optimizer(obj, saved)
    return None


def _module(module: torch.nn.Module) -> StateTemplate:
    """Its tensors are filled where they are. `load_state_dict` then has nothing to copy, and runs
    for its hooks and extra state."""
    state = module.state_dict()
    on_meta = any(isinstance(value, torch.Tensor) and value.is_meta for value in state.values())
    for key, value in state.items():
        if key.endswith("_extra_state"):
            state[key] = AsSaved(otherwise=value)
    return StateTemplate(state, lambda loaded: _load_module(module, loaded, on_meta))


def _load_module(module: torch.nn.Module, state: Any, on_meta: bool) -> None:
    if on_meta:
        # Assigning makes a Parameter of each tensor, which would untie those that share one.
        shared: dict[int, torch.nn.Parameter] = {}
        for name, old in module.named_parameters(remove_duplicate=False):
            if name in state:
                state[name] = shared.setdefault(
                    id(old), torch.nn.Parameter(state[name], old.requires_grad)
                )
    module.load_state_dict(state, assign=on_meta)


def _optimizer(optimizer: torch.optim.Optimizer, saved: Tree) -> StateTemplate:
    """A fresh optimizer has no state to match, so the template follows what was saved."""
    current = optimizer.state_dict()
    template: dict[str, Any] = {key: AsSaved(otherwise=value) for key, value in current.items()}
    faults = list(_group_faults(optimizer, saved))
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    template["state"] = {}
    for index, entries in _items(_items(saved).get("state")).items():
        if faults and faults[0][0].startswith("['param_groups']"):
            template["state"][index] = AsSaved()
        elif type(index) is int and 0 <= index < len(parameters):
            parameter, held = parameters[index], current["state"].get(index, {})
            slots = template["state"][index] = {}
            for key, leaf in _items(entries).items():
                form = leaf.form if type(leaf) is Array else zero_form(leaf)
                slots[key] = _slot(form, held.get(key), parameter.detach())
                if form and not _fits(key, form, parameter, optimizer):
                    cause = (
                        f"saved {form}, but parameter {index} has the shape {list(parameter.shape)}"
                    )
                    faults.append((f"['state'][{index}][{key!r}]", cause))
    return StateTemplate(template, optimizer.load_state_dict, faults)


def _slot(form: Form | None, held: Any, parameter: torch.Tensor) -> Any:
    if form is None:
        return AsSaved()
    if (
        isinstance(held, torch.Tensor)
        and held.shape == form.shape
        and str(held.dtype) == f"torch.{form.dtype}"
    ):
        return held
    return AsSaved(
        beside=parameter
        if form.shape == parameter.shape and form.shape
        else torch.empty(0, device="cpu")
    )


def _fits(key: Any, form: Form, parameter: torch.Tensor, optimizer: torch.optim.Optimizer) -> bool:
    if key in _ELEMENTWISE:
        return form.shape == parameter.shape
    # L-BFGS keeps one flat vector for all parameters; factored state keeps some of the axes.
    if isinstance(optimizer, torch.optim.LBFGS) or len(form.shape) != parameter.ndim:
        return True
    return set(form.shape) <= {1, *parameter.shape}


def _group_faults(optimizer: torch.optim.Optimizer, saved: Tree) -> Iterator[tuple[str, str]]:
    try:
        groups = [_items(group) for group in select(saved, "['param_groups']").children]
    except (PathNotFound, AttributeError):
        yield "['param_groups']", "what was saved here is not an optimizer's state"
        return
    if len(groups) != len(optimizer.param_groups):
        yield (
            "['param_groups']",
            f"saved {len(groups)} groups, the optimizer has {len(optimizer.param_groups)}",
        )
    for number, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        count = len(leaves(old.get("params")))
        if count != len(new["params"]):
            yield (
                f"['param_groups'][{number}]['params']",
                f"saved {count} parameters, the optimizer has {len(new['params'])}",
            )
        elif "param_names" in old and new.get("param_names") not in (
            None,
            leaves(old["param_names"]),
        ):
            yield (
                f"['param_groups'][{number}]['param_names']",
                "the optimizer has other names, or another order",
            )


def _items(tree: Tree) -> dict[Any, Tree]:
    return (
        dict(zip(tree.keys, tree.children, strict=True)) if type(tree) is Node and tree.keys else {}
    )


def _get_rng() -> dict[str, Any]:
    # Only this process's GPU: asking for the others would start a context on each.
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
    return {"cpu": torch.get_rng_state(), "cuda": cuda}


def _set_rng(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].cpu())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())


GLOBAL_RNG = {"torch": (_get_rng, _set_rng)}
