"""How saved state goes back into a module, which ends as its `load_state_dict` would leave it.

Most tensors are checked first and filled where they are, and `load_state_dict` then has nothing to
copy. A submodule with loading code of its own, such as a migration, instead gets everything that
was saved under its name, since only that code can say whether the state fits.
"""

from collections import OrderedDict
from collections.abc import Container, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from treevault.adapters.torch.memory import DTYPES
from treevault.adapters.torch.offload import offloaded_weights
from treevault.adapters.torch.private import loading_code
from treevault.adapters.torch.unread import UnreadTensors
from treevault.objects.codecs import LoadRules, StateTemplate, UnpairedKeys
from treevault.objects.markers import AsSaved, Deferred
from treevault.objects.state_dicts import saved_attributes, saved_items
from treevault_schemas.limits import MiB
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree, zero_form

_DEFERRED_BYTES = 1 * MiB
"""A module's own loading code gets smaller tensors already read, and larger ones on demand."""
_UNNAMED = ("_checkpoint_wrapped_module", "_fsdp_wrapped_module")
"""These names of submodules are left out of a state dict's keys."""
_LEAVE_STATE_ALONE = ("torch.distributed.", "torch.nn.modules.lazy")
_ONLY_MIGRATE = ("torch.nn.modules.", "torch.nn.utils.")
"""The loading code of these packages does nothing to state with the current keys and version."""


def module_template(module: Module, saved: Tree, rules: LoadRules) -> StateTemplate:
    state, stored, attributes = module.state_dict(), saved_items(saved), saved_attributes(saved)
    offloaded = offloaded_weights(module, state)
    on_meta = any(_is_meta(value) and key not in offloaded for key, value in state.items())
    own_code = (
        _with_own_code(module, state, stored, attributes.get("_metadata"))
        if rules.in_place
        else set()
    )
    weights = {key for key, _, _ in _tensors(module)}
    tied = _tied_to(module, stored) if on_meta and rules.missing != "error" else set()
    unread, faults = UnreadTensors(), []
    template: dict[Any, Any] = OrderedDict()
    for key in state | stored:
        value, leaf = state.get(key), stored.get(key)
        handed_over = not own_code.isdisjoint(_prefixes(key))
        can_take = _is_shaped(value) and key not in offloaded
        if can_take and rules.transforms and rules.transforms(f"[{key!r}]", value):
            template[key] = value
        elif key in stored and (
            cause := _misfit(key, value, leaf, handed_over, key in offloaded, rules)
        ):
            faults.append((f"[{key!r}]", cause))
            template[key] = AsSaved()
        elif key not in stored and (handed_over or key in offloaded or key in tied):
            continue  # `load_state_dict` reports it, unless a migration supplies it.
        elif handed_over or (key in stored and _takes_its_shape(value, leaf)):
            if key in weights and not rules.cast and (cause := _other_dtype(value, leaf)):
                faults.append((f"[{key!r}]", cause))
            template[key] = _as_saved(value, leaf, None if on_meta or not handed_over else unread)
        elif key in state:
            template[key] = AsSaved(otherwise=value) if key.endswith("_extra_state") else value
    return StateTemplate(
        template, partial(_load, module, attributes, on_meta, unread, rules), faults
    )


def _with_own_code(module: Module, state: Any, stored: Any, versions: Any) -> set[str]:
    """Find the prefixes of the submodules whose loading code may do something to this state."""
    if type(module).load_state_dict is not Module.load_state_dict:
        return {""}
    changed = {prefix for key in state.keys() ^ stored.keys() for prefix in _prefixes(key)}
    saved_prefixes = {prefix for key in stored for prefix in _prefixes(key)}
    current, found = getattr(state, "_metadata", {}), set()
    for name, child in module.named_modules(remove_duplicate=False):
        prefix = _prefix(name)
        is_current = prefix not in changed and (
            not versions or versions.get(name) == current.get(name)
        )
        for package in (str(getattr(code, "__module__", "")) for code in loading_code(child)):
            idle = package.startswith(_ONLY_MIGRATE) and (
                is_current or prefix not in saved_prefixes
            )
            if not idle and not package.startswith(_LEAVE_STATE_ALONE):
                found.add(prefix)
    return found


def _prefix(name: str) -> str:
    return "".join(f"{part}." for part in name.split(".") if part and part not in _UNNAMED)


def _prefixes(key: Any) -> Iterable[str]:
    """List the prefixes of the modules that a key lies in.

    >>> _prefixes("layers.0.weight")
    ['', 'layers.', 'layers.0.']
    """
    return ["", *(key[: at + 1] for at, letter in enumerate(str(key)) if letter == ".")]


def _tensors(module: Module) -> Iterator[tuple[str, Module, str]]:
    """Yield the key, the owner and the attribute name of each parameter and buffer."""
    for path, owner in module.named_modules(remove_duplicate=False):
        for named in (owner.named_parameters, owner.named_buffers):
            for name, _ in named(recurse=False, remove_duplicate=False):
                yield _prefix(path) + name, owner, name


def _tied_to(module: Module, keys: Container[Any]) -> set[str]:
    """Find these keys, and the keys of the weights that are tied to them."""
    ids = {key: id(getattr(owner, name)) for key, owner, name in _tensors(module)}
    wanted = {held for key, held in ids.items() if key in keys}
    return {key for key, held in ids.items() if held in wanted}


def _is_meta(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "meta"


def _is_shaped(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_lazy(value)


def _misfit(
    key: Any, value: Any, leaf: Tree, handed_over: bool, offloaded: bool, rules: LoadRules
) -> str | None:
    if type(leaf) is Node and leaf.type == "torch.meta":
        return "it was saved from the meta device, so the checkpoint lacks its values"
    if offloaded and rules.in_place:
        return "accelerate has offloaded it; load into the model first, and then dispatch it"
    if handed_over or type(leaf) is not Array or not _is_shaped(value):
        return None
    if (
        value.shape == leaf.form.shape
        or _takes_its_shape(value, leaf)
        or key.endswith("_extra_state")
    ):
        return None
    return (
        f"saved {leaf.form}, template {_dtype_name(value)}{list(value.shape)}; if it was resized "
        f'on purpose, pass rename={ {key: None}!r} and missing="keep", or convert it with '
        "transform="
    )


def _takes_its_shape(value: Any, leaf: Tree) -> bool:
    """Whether the shapes may differ: for a lazy layer, or for one item into a 0-d tensor."""
    if is_lazy(value):
        return True
    return _is_shaped(value) and not value.ndim and type(leaf) is Array and leaf.form.shape == (1,)


def _other_dtype(value: Any, leaf: Tree) -> str | None:
    if not isinstance(value, torch.Tensor) or type(leaf) is not Array:
        return None
    if DTYPES.get(leaf.form.dtype) == value.dtype:
        return None
    return f"saved {leaf.form}, template {_dtype_name(value)}; pass cast=True to convert it"


def _dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _as_saved(value: Any, leaf: Tree, unread: UnreadTensors | None) -> Any:
    """Make the template for a value that the module gets in its saved shape and dtype."""
    if (zero := zero_form(leaf)) and _is_shaped(value) and value.shape == zero.shape:
        return AsSaved(beside=value)
    if type(leaf) is not Array or leaf.form.framework == "bytes":
        return AsSaved(otherwise=value)
    if not _is_shaped(value) and value is not None and not is_lazy(value):
        return AsSaved()
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided
    if not _is_shaped(value) or value.shape != leaf.form.shape or (is_dense and value.is_quantized):
        device = value.device if is_dense and not value.is_meta else "cpu"
        return AsSaved(beside=torch.empty(0, device=device))
    if (
        unread
        and is_dense
        and leaf.form.nbytes >= _DEFERRED_BYTES
        and not _other_dtype(value, leaf)
    ):
        return Deferred(partial(unread.add, value))
    return AsSaved(beside=value)


def _load(
    module: Module,
    attributes: dict[str, Any],
    on_meta: bool,
    unread: UnreadTensors,
    rules: LoadRules,
    state: Any,
) -> UnpairedKeys | None:
    before = (
        [(owner, name, getattr(owner, name)) for _, owner, name in _tensors(module)]
        if on_meta
        else []
    )
    options = {"assign": True} if on_meta else {}
    # An override of `load_state_dict` may lack `strict`, so that is passed only where needed.
    is_strict = rules.missing == rules.extra == "error"
    if not is_strict or type(module).load_state_dict is Module.load_state_dict:
        options["strict"] = False
    with unread if unread.tensors else nullcontext():
        result = module.load_state_dict(_with_attributes(state, attributes), **options)
    if unread.tensors:
        state.clear()
        unread.read_those_kept(module)
    _restore_sharing(before)
    missing, extra = getattr(result, "missing_keys", []), getattr(result, "unexpected_keys", [])
    if "strict" not in options or not (missing or extra):
        return None
    current = module.state_dict()
    if rules.missing == "zeros":
        for key in set(missing) - _tied_to(module, current.keys() - set(missing)):
            if _is_shaped(current.get(key)):
                current[key].zero_()
    # A batch norm supplies its own count, also when it loads nothing.
    loaded = {
        key for key in current.keys() - set(missing) if not key.endswith("num_batches_tracked")
    }
    return UnpairedKeys(missing, extra, none_loaded=bool(missing) and not loaded)


def _with_attributes(state: Any, attributes: dict[str, Any]) -> Any:
    copy = OrderedDict(state)
    vars(copy).update(attributes)
    return copy


def _restore_sharing(before: list[tuple[Module, str, torch.Tensor]]) -> None:
    """Undo the side effects of `assign=True`, which is needed only to fill meta tensors.

    It breaks the module's weight tying, ties weights that were saved tied, and replaces real
    parameters that an optimizer may hold.
    """
    replaced: dict[int, Any] = {}
    addresses = set()
    # Loaded tensors go first, since the checkpoint may have a tied weight under one name only.
    for owner, name, old in sorted(before, key=lambda item: getattr(*item[:2]) is item[2]):
        new = getattr(owner, name)
        if not old.is_meta and new is not old and new.shape == old.shape:
            with torch.no_grad():
                new = old.copy_(new)
        elif id(old) not in replaced and type(new) in (torch.Tensor, torch.nn.Parameter):
            if new.layout is torch.strided and new.data_ptr() in addresses:
                new.data = new.detach().clone()
            addresses.add(new.data_ptr() if new.layout is torch.strided else None)
        setattr(owner, name, replaced.setdefault(id(old), new))
