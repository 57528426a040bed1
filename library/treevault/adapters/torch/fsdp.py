"""FSDP1's modules and their optimizers, which keep flat shards of many parameters together.

Both are saved as FSDP's sharded state dicts: by parameter name, and so for any number of ranks.
Making such a state dict is collective.
"""

import sys
from contextlib import AbstractContextManager
from typing import Any

import torch

from treevault.adapters.torch.modules import module_template
from treevault.adapters.torch.optimizers import comparable_settings
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.companions import companions
from treevault.objects.markers import AsSaved
from treevault.objects.state_dicts import saved_items
from treevault_schemas.tree.nodes import Tree, form_of, leaves


def model_of(obj: Any) -> Any:
    """Return `obj` if it is a module under FSDP1, or that tracked module if `obj` optimizes one."""
    if "torch.distributed.fsdp" not in sys.modules:
        return None
    if isinstance(obj, torch.nn.Module):
        wrappers = [child for child in obj.modules() if isinstance(child, _fsdp())]
        return None if all(map(_only_replicates, wrappers)) else obj
    if not isinstance(obj, torch.optim.Optimizer):
        return None
    held = {id(parameter) for group in obj.param_groups for parameter in group["params"]}
    modules = (other.obj for other in companions() if isinstance(other.obj, torch.nn.Module))
    owners = (m for m in modules if model_of(m) is m and held <= set(map(id, m.parameters())))
    return next(owners, None)


def state_of(obj: Any, model: Any) -> Any:
    with _sharded(model):
        return model.state_dict() if obj is model else _fsdp().optim_state_dict(model, obj)


def state_template(obj: Any, model: Any, saved: Tree, rules: LoadRules) -> StateTemplate | None:
    """Return None for an optimizer's state that was saved flat, without names."""
    if obj is model:
        with _sharded(model):
            state = module_template(model, saved, rules)
    elif not (state := _optimizer_template(obj, model, saved)):  # type: ignore[assignment]
        return None

    def load(filled: Any) -> object:
        with _sharded(model):
            return state.load(filled)

    return state._replace(load=load)


def _optimizer_template(optimizer: Any, model: Any, saved: Tree) -> StateTemplate | None:
    stored = saved_items(saved)
    groups = getattr(stored.get("param_groups"), "children", [])
    settings = list(map(comparable_settings, groups))
    group_of = {
        name: settings.index(settings[number])
        for number, group in enumerate(groups)
        for name in leaves(saved_items(group).get("params"))
        if type(name) is str
    }
    if not group_of:
        return None
    weights, live = state_of(model, model), state_of(optimizer, model)["param_groups"]
    sources = [{group_of.get(name) for name in group["params"]} for group in live]
    cause = "the parameters of the optimizer's group {} were not all saved, or with other settings"
    faults = [
        ("['param_groups']", cause.format(number))
        for number, found in enumerate(sources)
        if len(found) > 1 or None in found
    ]

    def entry(name: str, leaf: Tree) -> AsSaved:
        is_elementwise = (form := form_of(leaf)) and form.shape == tuple(weights[name].shape)
        return AsSaved(beside=weights[name] if is_elementwise else None)

    names = {name for group in live for name in group["params"]}
    state = {
        name: {key: entry(name, leaf) for key, leaf in saved_items(entries).items()}
        for name, entries in saved_items(stored.get("state")).items()
        if name in names
    }

    def arrange(filled: Any) -> Any:
        own = [
            (filled["param_groups"][found.pop()] if found else group) | {"params": group["params"]}
            for group, found in zip(live, sources, strict=True)
        ]
        return filled | {"param_groups": own}

    def load(filled: Any) -> None:
        optimizer.load_state_dict(_fsdp().optim_state_dict_to_load(model, optimizer, filled))

    return StateTemplate({"state": state, "param_groups": AsSaved()}, load, faults, arrange)


def _only_replicates(wrapper: Any) -> bool:
    """Tell whether FSDP works as DDP does here, so that one rank may save without the others."""
    return bool(wrapper.sharding_strategy.name == "NO_SHARD" and wrapper.world_size > 1)


def _fsdp() -> Any:
    return sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel


def _sharded(model: Any) -> AbstractContextManager[None]:
    kind = sys.modules["torch.distributed.fsdp"].StateDictType.SHARDED_STATE_DICT
    return _fsdp().state_dict_type(model, kind)  # type: ignore[no-any-return]
