"""How saved state goes back into an optimizer or a scheduler.

A fresh optimizer has no state to match, so the template follows what was saved.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from treevault.adapters.torch.dtensor import is_dtensor_class
from treevault.adapters.torch.private import has_load_hooks
from treevault.adapters.torch.subclasses import flattens_itself
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.markers import AsSaved
from treevault.objects.state_dicts import saved_items
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import Node, Tree, form_of, leaves
from treevault_schemas.tree.scalars import show

Faults = list[tuple[str, str]]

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
_SWITCHES = {
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}
"""Settings that came with later versions of torch, which fills them in where a save has none."""


def scheduler_template(scheduler: Any, saved: Tree, rules: LoadRules) -> StateTemplate:
    # `load_state_dict` would take any dict, and another scheduler's would change nothing.
    current = scheduler.state_dict()
    needed = [key for key in current if not key.startswith("_")]
    faults: Faults = []
    template = _settings(needed, current, saved, rules, "", faults)
    return StateTemplate(template, scheduler.load_state_dict, faults)


def optimizer_template(optimizer: Optimizer, saved: Tree, rules: LoadRules) -> StateTemplate | None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(parameter.is_meta for parameter in parameters):
        raise TreeMismatch(
            "this optimizer's parameters are on the meta device, and a load replaces those; "
            "load the model first, and then make the optimizer"
        )
    # Wrappers, such as accelerate's, hand their state on to the optimizer that they hold.
    inner = vars(optimizer).get("optimizer", optimizer)
    try:
        current, stored = optimizer.state_dict(), saved_items(saved)
    except RuntimeError:  # ZeroRedundancyOptimizer gives its state only once that is gathered.
        return None
    if has_load_hooks(inner) or not {"state", "param_groups"} <= current.keys():
        return None  # Only its own code knows what it takes.
    if faults := list(_group_faults(optimizer, stored.get("param_groups"))):
        return StateTemplate(AsSaved(), optimizer.load_state_dict, faults)
    groups = stored["param_groups"].children
    template: dict[str, Any] = {key: AsSaved(otherwise=current.get(key)) for key in stored}
    # Another kind of optimizer has other settings, and would ignore the state or fail on it later.
    needed = [key for key in optimizer.defaults if key not in _SWITCHES]
    template["param_groups"] = [
        _settings(
            [k for k in needed if k in now], now, old, rules, f"['param_groups'][{n}]", faults
        )
        for n, (now, old) in enumerate(zip(current["param_groups"], groups, strict=True))
    ]
    ids = [name for group in groups for name in leaves(saved_items(group)["params"])]
    numbers = {name: number for number, name in enumerate(ids)}
    template["state"] = {}
    for name, entries in saved_items(stored.get("state")).items():
        if name not in numbers or not saved_items(entries):
            template["state"][name] = AsSaved()
            continue
        parameter, held = parameters[numbers[name]], current["state"].get(numbers[name], {})
        slots = template["state"][name] = {}
        for key, leaf in saved_items(entries).items():
            form = form_of(leaf)
            slots[key] = _slot(form, held.get(key), parameter)
            if form and not _fits(key, form, type(leaf) is not Array, parameter, inner):
                shape = (
                    "no shape yet" if is_lazy(parameter) else f"the shape {list(parameter.shape)}"
                )
                cause = f"saved {form}, but parameter {name} has {shape}"
                faults.append((f"['state'][{show(name)}][{key!r}]", cause))

    def load(state: Any) -> None:
        optimizer.load_state_dict(state)
        for name in () if rules.cast else state["state"].keys() & numbers.keys():
            parameter = parameters[numbers[name]]
            _undo_casts(optimizer.state.get(parameter), state["state"][name], parameter.dtype)

    return StateTemplate(template, load, faults)


def _settings(
    needed: list[str], current: Any, saved: Tree, rules: LoadRules, path: str, faults: Faults
) -> dict[str, Any]:
    """Make the template for all that a dict was saved with, which should include `needed`."""
    stored, template = saved_items(saved), {}
    absent = [key for key in needed if key not in stored]
    if absent and (rules.missing == "error" or absent == needed):
        cause = "not saved, so the state may be another kind of optimizer's or scheduler's"
        faults += [(f"{path}[{key!r}]", cause) for key in absent]
        absent = []
    for key in (*stored, *absent):
        held, leaf = current.get(key), stored.get(key)
        # A learning rate that is a tensor goes to this rank's device, not to the one that saved it.
        placed = isinstance(held, torch.Tensor) and type(leaf) is Array
        template[key] = AsSaved(held if placed else None, held)
    return template


def _undo_casts(state: Any, loaded: Any, dtype: torch.dtype) -> None:
    """Put back the saved dtypes. `load_state_dict` casts all state to its parameter's, and so
    would round the float32 moments of a bfloat16 model."""
    if type(state) is not type(loaded) or type(state) not in (dict, list):
        return
    keys = (
        state.keys() & loaded.keys() if type(state) is dict else range(min(len(state), len(loaded)))
    )
    for key in keys:
        now, saved = state[key], loaded[key]
        if not (isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor)):
            _undo_casts(now, saved, dtype)
        elif now.dtype == dtype != saved.dtype and now.shape == saved.shape and key != "step":
            state[key] = saved.to(now.device)


def _slot(form: Form | None, held: Any, parameter: torch.Tensor) -> Any:
    if form is None or form.framework == "bytes":
        return AsSaved(otherwise=held)
    if isinstance(held, torch.Tensor) and (held.shape, str(held.dtype)) == (
        form.shape,
        f"torch.{form.dtype}",
    ):
        return held
    if is_lazy(parameter) or not form.shape or form.shape != parameter.shape:
        return AsSaved(beside=torch.empty(0, device="cpu"))
    if flattens_itself(type(parameter)) and not is_dtensor_class(type(parameter)):
        return AsSaved(beside=torch.empty(0, device=parameter.device))
    return AsSaved(beside=parameter.detach())


def _fits(key: Any, form: Form, is_zero: bool, parameter: torch.Tensor, optimizer: Any) -> bool:
    if is_lazy(parameter):
        return not is_zero
    if is_zero and prod(form.shape) > parameter.numel():  # Nothing stored bounds its size.
        return False
    # Another library's optimizer may keep any shape under any name, such as a low-rank `exp_avg`.
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return True
    if key in _ELEMENTWISE:
        return form.shape == parameter.shape
    # L-BFGS keeps one flat vector for all parameters; factored state keeps some of the axes.
    if isinstance(optimizer, torch.optim.LBFGS) or len(form.shape) != parameter.ndim:
        return True
    return set(form.shape) <= {1, *parameter.shape}


def _group_faults(optimizer: Optimizer, saved: Tree) -> Iterator[tuple[str, str]]:
    groups = [saved_items(group) for group in saved.children] if type(saved) is Node else []
    if not groups or not all("params" in group for group in groups):
        yield "['param_groups']", "what was saved here is not an optimizer's state"
        return
    if len(groups) != len(optimizer.param_groups):
        cause = f"saved {len(groups)} groups, the optimizer has {len(optimizer.param_groups)}"
        yield "['param_groups']", cause
    for number, (old, new) in enumerate(zip(groups, optimizer.param_groups, strict=False)):
        count, path = len(leaves(old["params"])), f"['param_groups'][{number}]"
        # State goes by position. Names may change, but one that has moved would get another's.
        places = {name: place for place, name in enumerate(new.get("param_names", ()))}
        names = enumerate(leaves(old.get("param_names")))
        if count != len(new["params"]):
            cause = f"saved {count} parameters, the optimizer has {len(new['params'])}"
            yield f"{path}['params']", cause
        elif any(places.get(name, place) != place for place, name in names):
            yield f"{path}['param_names']", "the optimizer has its parameters in another order"
