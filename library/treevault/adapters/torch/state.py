"""How saved state goes back into a module, an optimizer, a scheduler and the global generators."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import torch

from treevault.objects.codecs import StateTemplate
from treevault.objects.markers import AsSaved
from treevault_schemas.arrays import Array, Form
from treevault_schemas.errors import PathNotFound, TreeMismatch
from treevault_schemas.nodes import Node, Tree, form_of, leaves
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
_SWITCHES = {
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}
"""Settings that came with later versions of torch, which fills them in where a save has none."""


def state_template(obj: Any, saved: Tree) -> StateTemplate | None:
    if isinstance(obj, torch.nn.Module):
        return _module(obj, saved)
    if isinstance(obj, torch.optim.Optimizer):
        return _optimizer(obj, saved)
    if isinstance(obj, torch.optim.lr_scheduler.LRScheduler):
        # `load_state_dict` would take any dict, and another scheduler's would change nothing.
        current = obj.state_dict()
        needed = [key for key in current if not key.startswith("_")]
        return StateTemplate(_at_least(needed, current, saved), obj.load_state_dict)
    return None


def _at_least(needed: list[str], current: dict[str, Any], saved: Tree) -> dict[str, Any]:
    """The template for all that a dict was saved with, which has to include these keys."""
    stored, template = _items(saved), {}
    for key in (*stored, *needed):
        held, leaf = current.get(key), stored.get(key)
        # A learning rate that is a tensor goes to this rank's device, not to the one that saved it.
        placed = isinstance(held, torch.Tensor) and type(leaf) is Array
        template[key] = AsSaved(held if placed else None, held)
    return template


def _module(module: torch.nn.Module, saved: Tree) -> StateTemplate:
    """Its tensors are filled where they are. `load_state_dict` then has nothing to copy, and runs
    for its hooks and extra state."""
    state, stored = module.state_dict(), _items(saved)
    on_meta = any(isinstance(value, torch.Tensor) and value.is_meta for value in state.values())
    for key, value in state.items():
        leaf = stored.get(key)
        if key.endswith("_extra_state"):
            state[key] = AsSaved(otherwise=value)
        elif type(leaf) is Array and _resizes(module, key, value, leaf.form):
            state[key] = torch.empty(leaf.form.shape, dtype=value.dtype, device="meta")
    return StateTemplate(state, partial(_load_module, module, on_meta))


def _resizes(module: torch.nn.Module, key: str, value: Any, saved: Form) -> bool:
    """Lazy layers and quantization observers take their shapes from the state that they load."""
    if torch.nn.parameter.is_lazy(value):
        return True
    if not isinstance(value, torch.Tensor) or value.shape == saved.shape:
        return False
    owner: Any = module
    for name in key.split(".")[:-1]:
        owner = getattr(owner, name, None)
    return type(owner).__module__.startswith("torch.ao.quantization.")


def _load_module(module: torch.nn.Module, on_meta: bool, state: Any) -> None:
    if on_meta:
        # Assigning makes a Parameter of each tensor, which would untie those that share one, and
        # part those that have memory already from their optimizer.
        shared: dict[int, torch.nn.Parameter] = {}
        for name, old in module.named_parameters(remove_duplicate=False):
            if name in state:
                new = torch.nn.Parameter(state[name], old.requires_grad) if old.is_meta else old
                state[name] = shared.setdefault(id(old), new)
    module.load_state_dict(state, assign=on_meta)


def _optimizer(optimizer: torch.optim.Optimizer, saved: Tree) -> StateTemplate:
    """A fresh optimizer has no state to match, so the template follows what was saved."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    if any(parameter.is_meta for parameter in parameters):
        raise TreeMismatch(
            "this optimizer's parameters are on the meta device, and a load replaces those; "
            "load the model first, and then make the optimizer"
        )
    current = optimizer.state_dict()
    template: dict[str, Any] = {key: AsSaved(otherwise=value) for key, value in current.items()}
    if faults := list(_group_faults(optimizer, saved)):
        return StateTemplate(AsSaved(), optimizer.load_state_dict, faults)
    # Another kind of optimizer has other settings, and would ignore the state or fail on it later.
    needed = [key for key in optimizer.defaults if key not in _SWITCHES]
    groups = zip(current["param_groups"], _items(saved)["param_groups"].children, strict=True)
    template["param_groups"] = [
        _at_least([key for key in needed if key in group], group, old) for group, old in groups
    ]
    template["state"] = {}
    for index, entries in _items(_items(saved).get("state")).items():
        if type(index) is int and 0 <= index < len(parameters):
            parameter, held = parameters[index], current["state"].get(index, {})
            slots = template["state"][index] = {}
            for key, leaf in _items(entries).items():
                form = form_of(leaf)
                slots[key] = _slot(form, held.get(key), parameter.detach())
                if form and not _fits(key, form, type(leaf) is not Array, parameter, optimizer):
                    cause = (
                        f"saved {form}, but parameter {index} has the shape {list(parameter.shape)}"
                    )
                    faults.append((f"['state'][{index}][{key!r}]", cause))

    def load(state: Any) -> None:
        optimizer.load_state_dict(state)
        for index, entries in state["state"].items():
            _undo_casts(optimizer.state.get(parameters[index]), entries, parameters[index].dtype)

    return StateTemplate(template, load, faults, load_cast=optimizer.load_state_dict)


def _undo_casts(state: Any, loaded: Any, dtype: torch.dtype) -> None:
    """`load_state_dict` gives all state its parameter's dtype, and so would round the float32
    moments of a bfloat16 model."""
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


def _fits(
    key: Any, form: Form, is_zero: bool, parameter: torch.Tensor, optimizer: torch.optim.Optimizer
) -> bool:
    if key in _ELEMENTWISE:
        return form.shape == parameter.shape
    if is_zero and prod(form.shape) > parameter.numel():  # Nothing stored bounds its size.
        return False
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
