"""The names of an optimizer's parameters, and which saved parameter belongs to which live one.

The names are those of `torch.distributed.checkpoint`: `named_parameters()` without the wrappers.
A parameter's id is its entry under "params" in a `state_dict()`, which is a number or a name.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import product, takewhile
from typing import Any, TypeAlias

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from treevault.objects.adapters import framework_named
from treevault.objects.companions import Companion, companions, ever_tracked, reordered_models
from treevault.objects.state_dicts import saved_items, without_wrappers
from treevault_schemas.tree.nodes import Node, Tree, descendants, form_of

Parameters: TypeAlias = Mapping[Any, torch.Tensor]
"""An optimizer's parameters by id, in the optimizer's order."""
Naming: TypeAlias = dict[str, Any]
"""Maps names to ids. A tied parameter has several names, and its first is the one to save."""


def live_namings(parameters: Parameters, groups: Iterable[Mapping[str, Any]]) -> list[Naming]:
    """List the names that a live optimizer's parameters go by, the preferred naming first."""
    return list(
        filter(None, [_by_owners(parameters, companions(dicts=True)), _by_param_names(groups)])
    )


def saved_namings(groups: Sequence[Mapping[str, Any]]) -> list[Naming]:
    by_ids = {key: key for group in groups for key in group["params"] if type(key) is str}
    return list(filter(None, [by_ids, _by_param_names(groups)]))


def first_names(naming: Naming) -> dict[Any, str]:
    return {key: name for name, key in reversed(naming.items())}


def pair(
    parameters: Parameters, live: list[Naming], saved_ids: Sequence[Any], saved: list[Naming]
) -> dict[Any, Any]:
    """Map each live id to its saved id: by name, and by position where a side has no name."""
    if saved and not live:
        # A program may load its model with one call, and make and load its optimizer afterwards.
        earlier = (_by_owners(parameters, [Companion(obj)]) for obj in ever_tracked())
        live = [
            naming
            for naming in earlier
            if any(len(_same_names(naming, other)) == len(parameters) for other in saved)
        ]
    ours, theirs = max(
        product(live or [{}], saved or [{}]), key=lambda both: len(_same_names(*both))
    )
    pairs = _same_names(ours, theirs)
    taken, named, named_saved = set(pairs.values()), set(ours.values()), set(theirs.values())
    rest = [key for key in parameters if key not in pairs]
    saved_rest = [key for key in saved_ids if key not in taken]
    if len(rest) != len(saved_rest) or (named & set(rest) and named_saved & set(saved_rest)):
        # Two different names are two different parameters, whatever their positions.
        rest = [key for key in rest if key not in named]
        saved_rest = [key for key in saved_rest if key not in named_saved]
    if len(rest) == len(saved_rest):
        pairs |= zip(rest, saved_rest, strict=True)
    return pairs


def reordered_parameter(groups: Sequence[Mapping[str, Any]]) -> str | None:
    """Name a parameter that the optimizer has in its module's order, if the checkpoint shows that
    the module had another order. Matching by position would then swap state."""
    for weights, saved_order in reordered_models():
        names = {_memory(weight): name for name, weight in weights.items()}
        for group in groups:
            held = [names[key] for key in map(_memory, group["params"]) if key in names]
            if held == _among(weights, held):
                for name, earlier in zip(held, _among(saved_order, held), strict=True):
                    if name != earlier:
                        return name
    return None


def unloaded_parameter(parameters: Sequence[torch.Tensor]) -> str | None:
    """Name one of these parameters whose tracked module gets no saved value for it."""
    wanted, loaded = set(map(id, parameters)), set()
    unloaded: dict[int, str] = {}
    for module, _, saved in companions():
        keys = _comparable({key: key for key in saved_items(saved) if type(key) is str})
        named = _comparable(dict(_named(module))) if isinstance(module, Module) and keys else {}
        loaded |= {address for name, address in named.items() if name in keys}
        unloaded |= {address: name for name, address in named.items() if address in wanted}
    return next((name for address, name in unloaded.items() if address not in loaded), None)


def lists_reordered_parameters(saved: Tree) -> bool:
    """Tell whether stored state has a list with an array for each parameter of a module whose
    order has changed since, as the list of an EMA's shadow weights does."""
    for weights, saved_order in reordered_models():
        trained = [name for name, w in weights.items() if getattr(w, "requires_grad", False)]
        for now in (list(weights), trained):
            then = _among(saved_order, now)
            wanted: list[Any] = [tuple(getattr(weights[name], "shape", ())) for name in then]
            lists = (n.children for n in descendants(saved) if type(n) is Node and n.keys is None)
            shapes = ([(form := form_of(item)) and form.shape for item in each] for each in lists)
            if then != now and wanted in shapes:
                return True
    return False


def _among(order: Iterable[str], names: Iterable[str]) -> list[str]:
    return list(filter(set(names).__contains__, order))


def _same_names(live: Naming, saved: Naming) -> dict[Any, Any]:
    theirs, pairs = _comparable(saved), {}
    for name, key in _comparable(live).items():
        if name in theirs and key not in pairs:
            pairs[key] = theirs[name]
    return pairs


def _comparable(naming: Naming) -> Naming:
    """Remove the wrappers from names that a user or another tool has made."""
    plain = {without_wrappers(name): key for name, key in naming.items()}
    while plain and all(name.startswith("module.") for name in plain):
        plain = {name.removeprefix("module."): key for name, key in plain.items()}
    return plain


def _by_param_names(groups: Iterable[Mapping[str, Any]]) -> Naming:
    named = [
        (name, key)
        for group in groups
        for name, key in zip(group.get("param_names") or (), group["params"], strict=False)
        if type(name) is str
    ]
    # The `named_parameters()` of two modules may repeat a name, which then identifies nothing.
    return _comparable(dict(named)) if len(dict(named)) == len(named) else {}


def _by_owners(parameters: Parameters, tracked: Sequence[Companion]) -> Naming:
    """Name the parameters as the tracked modules do, and the rest as the tree's dicts do."""
    ids = {id(parameter): key for key, parameter in parameters.items()}
    owners: list[tuple[tuple[str, ...], Naming]] = []

    def add(candidates: list[tuple[tuple[str, ...], list[tuple[str, int]]]]) -> None:
        # A model goes before its own submodules, and the order of the tree's keys must not matter.
        for keys, named in sorted(candidates, key=lambda each: (-len(each[1]), each[0])):
            if owned := {name: ids[address] for name, address in named if address in ids}:
                owners.append((keys, owned))
                for _, address in named:
                    ids.pop(address, None)

    add([(keys, list(_named(obj))) for obj, keys, _ in tracked if isinstance(obj, Module)])
    # A `state_dict()` holds other tensors than the parameters, on the same memory.
    if unnamed := {_memory(parameters[key]): address for address, key in ids.items()}:
        add([(keys, _held(obj, unnamed)) for obj, keys, _ in tracked if isinstance(obj, dict)])
    joined = {name: key for _, owned in owners for name, key in owned.items()}
    if len(joined) == sum(len(owned) for _, owned in owners):
        return joined
    # Several owners use one name, so each name starts with its owner's place in the tree.
    levels = zip(*(keys for keys, _ in owners), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    return {
        ".".join([*keys[shared:], name]): key
        for keys, owned in owners
        for name, key in owned.items()
    }


def _memory(value: Any) -> Hashable:
    arrays = framework_named("torch")
    is_plain = arrays.owns(type(value)) and not arrays.special(value)
    return (is_plain and arrays.identity(value)) or id(value)


def _held(items: dict[Any, Any], addresses: Mapping[Hashable, int]) -> list[tuple[str, int]]:
    tensors = ((k, v) for k, v in items.items() if type(k) is str and isinstance(v, torch.Tensor))
    found = ((without_wrappers(key), addresses.get(_memory(value))) for key, value in tensors)
    return [(name, address) for name, address in found if address]


def _named(module: Module) -> Iterator[tuple[str, int]]:
    """Yield each name that a parameter has in the module, with the parameter's address."""
    replicated = [
        re.escape(f"{path}." if path else "")
        for path, child in module.named_modules(remove_duplicate=False)
        if isinstance(child, DistributedDataParallel)
    ]
    ddp_level = re.compile(rf"^({'|'.join(replicated)})module\.")
    for name, parameter in module.named_parameters(remove_duplicate=False):
        yield without_wrappers(ddp_level.sub(r"\1", name) if replicated else name), id(parameter)
