"""Modules and optimizers that are split up: a rank's several stages, and ZeRO's share of state.

Each is saved as the one ordinary module or optimizer that it is a part of.
"""

from collections import OrderedDict
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from treevault.adapters.torch import private
from treevault.adapters.torch.dtensor import identity, is_dtensor_class
from treevault.adapters.torch.modules import module_template
from treevault.adapters.torch.offload import module_state
from treevault.adapters.torch.optimizers import named_state, optimizer_template
from treevault.objects.codecs import LoadRules, StateTemplate, UnpairedKeys
from treevault.objects.job import given_group
from treevault.objects.markers import Deferred
from treevault.objects.state_dicts import PARAM_LISTS, saved_items
from treevault_schemas.errors import TreeMismatch, Unsupported
from treevault_schemas.tree.nodes import Tree


def is_zero(obj: Any) -> bool:
    return any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(obj).__mro__)


def gives_a_share(obj: Any) -> bool:
    """Tell whether `obj` is a ZeRO optimizer that is to save only this rank's share."""
    return is_zero(obj) and (given_group() is not None or not private.is_consolidated(obj))


def state_of(parts: Sequence[Any]) -> Any:
    """Read several modules or optimizers as one."""
    if _are_modules(parts):
        return _joined([module_state(part) for part in parts])
    for zero in filter(is_zero, parts):
        ranks_of = dist.get_process_group_ranks
        saving = given_group() or dist.group.WORLD
        if saving is None or not set(ranks_of(zero.process_group)) <= set(ranks_of(saving)):
            raise Unsupported(
                "this is only one rank's share of a ZeroRedundancyOptimizer; save from all its "
                "ranks, before the process group is destroyed"
            )
    return named_state(_as_one(parts))


def state_template(parts: Sequence[Any], saved: Tree, rules: LoadRules) -> StateTemplate:
    if _are_modules(parts):
        return _modules_template(parts, saved, rules)
    whole = _as_one(parts)
    if (state := optimizer_template(whole, saved, rules)) is None:
        raise TreeMismatch("only this optimizer's own code can load its state; track it alone")
    own = {id(p) for part in parts for group in _local(part).param_groups for p in group["params"]}
    for group, named in zip(whole.param_groups, named_state(whole)["param_groups"], strict=True):
        for parameter, key in zip(group["params"], named["params"], strict=True):
            if id(parameter) not in own and not state.faults and key in state.template["state"]:
                state.template["state"][key] = Deferred(lambda _: {})  # Another rank reads it.

    def load(filled: Any) -> None:
        state.load(filled)
        loaded = iter(whole.param_groups)
        for part in parts:
            local = _local(part)
            for pair in zip(part.param_groups, local.param_groups, strict=True):
                settings = _settings(next(loaded))
                for group in pair:
                    group.update(settings)
            local.state.clear()
            for parameter in (p for group in local.param_groups for p in group["params"]):
                if parameter in whole.state:
                    local.state[parameter] = whole.state[parameter]

    return state._replace(load=load)


def _are_modules(parts: Sequence[Any]) -> bool:
    if all(isinstance(part, Module) for part in parts):
        return True
    if all(isinstance(p, Optimizer) and type(_local(p)) is type(_local(parts[0])) for p in parts):
        return False
    raise Unsupported("track([...]) takes torch modules, or optimizers of one class")


def _local(optimizer: Any) -> Any:
    if is_zero(optimizer) and not isinstance(getattr(optimizer, "optim", None), Optimizer):
        raise Unsupported("a ZeroRedundancyOptimizer with overlap_with_ddp cannot be tracked")
    return optimizer.optim if is_zero(optimizer) else optimizer


def _as_one(parts: Sequence[Any]) -> Any:
    """Make an ordinary optimizer with all the parts' parameters and this rank's state."""
    whole = copy(_local(parts[0]))
    whole.param_groups = [dict(group) for part in parts for group in part.param_groups]
    whole.state = copy(whole.state)
    for part in parts[1:]:
        whole.state.update(_local(part).state)
    return whole


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in PARAM_LISTS}


def _joined(states: Sequence[Any]) -> Any:
    joined: Any = OrderedDict()
    joined._metadata = OrderedDict()
    for state in states:
        for key in joined.keys() & state.keys():
            if not _is_shared(joined[key], state[key]):
                raise Unsupported(
                    f"two of these modules have a {key!r}; give each layer the name that it has "
                    "in the whole model, or track the modules under different keys"
                )
        joined |= state
        joined._metadata |= getattr(state, "_metadata", {})
    return joined


def _is_shared(first: Any, second: Any) -> bool:
    """Tell whether one value can stand for both, as for a buffer that every stage has a copy of."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    if is_dtensor_class(type(first)) and is_dtensor_class(type(second)):
        return identity(first) == identity(second)
    return first.is_meta or (first.dtype == second.dtype and first.equal(second.to(first.device)))


def _modules_template(modules: Sequence[Module], saved: Tree, rules: LoadRules) -> StateTemplate:
    keys = [module.state_dict() for module in modules]
    everyones, stored, states = _joined(keys), saved_items(saved), []
    for module, own in zip(modules, keys, strict=True):
        seen = {key: item for key, item in stored.items() if key in own or key not in everyones}
        view = replace(saved, keys=list(seen), children=list(seen.values())) if stored else saved
        states.append(module_template(module, view, rules))

    def load(filled: Any) -> UnpairedKeys | None:
        results = [state.load({key: filled[key] for key in state.template}) for state in states]
        late = [result for result in results if isinstance(result, UnpairedKeys)]
        extra = set.intersection(*(set(r.extra) for r in late)) if len(late) == len(states) else ()
        missing = [key for result in late for key in result.missing]
        return UnpairedKeys(missing, sorted(extra), none_loaded=False) if late else None

    template = OrderedDict(item for state in states for item in state.template.items())
    return StateTemplate(template, load, [fault for state in states for fault in state.faults])
