"""`track` and `track_rng`: markers that put the state of live objects into a tree."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeGuard

from treevault.objects import adapters
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.companions import remember, together
from treevault.objects.flatten import flatten
from treevault.objects.lookup import codec_for
from treevault.objects.markers import AsSaved, Tracked
from treevault.objects.stand_ins import needs_functions
from treevault.objects.state_dicts import is_saved_optimizer, saved_attributes, saved_items
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.nodes import Node, Tree


def track(obj: Any, *names: str, model: Any = None) -> Tracked:
    """Make a marker that stands for an object's state in a tree.

    Each save reads the state anew, and `load(into=…)` writes it back into the object.

    Args:
        obj: The object. With no `names`, it needs `state_dict` and `load_state_dict`, or
            `get_state` and `set_state`, or is Accelerate's `Accelerator`.
            A list of torch modules, such as a rank's pipeline stages, is saved as one module, and
            a list of optimizers as one optimizer.
        *names: Attributes to track in place of the `state_dict()`.
        model: For an optimizer, the module that names its parameters, or a list or dict of
            modules. By default the modules that are tracked in the same tree name them.

    Returns:
        The marker, to put anywhere in a tree or a template.

    Raises:
        InvalidInput: The object has no `state_dict`, or `model` is no module.

    >>> job = SimpleNamespace(epoch=3, log=print)
    >>> _ = vault.save("job", track(job, "epoch"))
    >>> job.epoch = 0
    >>> _ = vault.load("job", into=track(job, "epoch"))
    >>> job.epoch
    3
    """
    if wrong := [name for name in names if type(name) is not str]:
        raise InvalidInput(
            f"track takes the names of attributes, not a {type(wrong[0]).__name__}; "
            "an optimizer's model goes in model="
        )
    if not names and isinstance(obj, getattr(sys.modules.get("accelerate"), "Accelerator", ())):
        from treevault.attrs.accelerator import track_accelerator

        return track_accelerator(obj)
    read: Callable[[], Any]
    prepare: Callable[[Tree, LoadRules], StateTemplate]
    if names and model is not None:
        raise InvalidInput("model= goes with an optimizer, not with the names of attributes")
    if names:
        read, prepare = partial(_read, obj, names), partial(_attributes, obj, names)
        live_arrays = partial(_present, obj, names)
    elif type(obj) in (list, tuple) and obj and all(map(_has_state_dict, obj)):
        read, prepare = partial(_state_of, list(obj)), partial(_state_template, list(obj))
        live_arrays, obj = partial(_tracked_parts, obj), None
    elif _has_state_dict(obj):
        remember(obj)
        read, prepare = partial(_state_of, obj), partial(_state_template, obj)
        live_arrays = partial(_live_arrays, obj)
    elif _has_methods(obj, "get_state", "set_state"):
        return track(SimpleNamespace(state_dict=obj.get_state, load_state_dict=obj.set_state))
    else:
        raise InvalidInput(
            f"a {type(obj).__name__} has no state_dict and load_state_dict; "
            "name the attributes to track, as in track(obj, 'step')"
        )
    if model is not None:
        named_by_model = together(_tracked_modules(model))
        read, prepare = named_by_model(read), named_by_model(prepare)
    return Tracked(read, prepare, live_arrays, None if names else obj)


def track_rng() -> Tracked:
    """Make a marker for the global random generators, to use as those of `track` are.

    They are Python's, NumPy's and, if torch is imported, torch's for the CPU and each CUDA GPU.

    Returns:
        The marker.

    >>> _ = vault.save("rng", track_rng())
    >>> drawn = np.random.rand()
    >>> _ = vault.load("rng", into=track_rng())
    >>> np.random.rand() == drawn
    True
    """

    def generators() -> dict[str, Any]:
        return {
            name: pair for adapter in adapters.in_use() for name, pair in adapter.global_rng.items()
        }

    def prepare(saved: Tree, rules: LoadRules) -> StateTemplate:
        # A library that was imported after the save has no state to go back to.
        names = (
            [name for name in saved.keys or () if name in adapters.LIBRARIES or name == "python"]
            if type(saved) is Node
            else []
        )

        def load(states: dict[str, Any]) -> None:
            for name, state in states.items():
                generators()[name][1](state)

        return StateTemplate({name: AsSaved() for name in names or generators()}, load)

    return Tracked(lambda: {name: get() for name, (get, _) in generators().items()}, prepare)


def _tracked_parts(parts: Iterable[Any]) -> Any:
    return list(map(track, parts))


def _tracked_modules(model: Any) -> Any:
    if type(model) is dict:
        return {key: _tracked_modules(item) for key, item in model.items()}
    if type(model) in (list, tuple):
        return list(map(_tracked_modules, model))
    if not hasattr(model, "named_parameters"):
        raise InvalidInput(
            f"model= is a module, or a list or dict of modules, not a {type(model).__name__}"
        )
    return track(model)


def _has_methods(obj: Any, *names: str) -> bool:
    return all(callable(getattr(obj, name, None)) for name in names)


def _has_state_dict(obj: Any) -> bool:
    return _has_methods(obj, "state_dict", "load_state_dict")


def _state_of(obj: Any) -> Any:
    known = (adapter.state_of(obj) for adapter in adapters.in_use())
    return next(filter(None, known), None) or obj.state_dict()


def _live_arrays(obj: Any) -> Any:
    known = (adapter.live_arrays_of(obj) for adapter in adapters.in_use())
    return next(filter(None, known), None) or obj.state_dict()


def _state_template(obj: Any, saved: Tree, rules: LoadRules) -> StateTemplate:
    known = (adapter.state_template(obj, saved, rules) for adapter in adapters.in_use())
    if state := next(filter(None, known), None):
        return state
    current = None
    # Asking a data loader would start its workers, and some objects have no state before a load.
    if needs_functions(saved) or not isinstance(obj, Iterable):
        with suppress(Exception):
            current = obj.state_dict()
    faults = []
    if _shares_no_key(current, saved):  # `load_state_dict` may pass over what it does not know.
        cause = (
            f"nothing in this object matches what was saved: its keys are {list(current)!r:.200}"
        )
        faults.append(("", cause))
    return StateTemplate(AsSaved(otherwise=current), obj.load_state_dict, faults)


def _shares_no_key(state: Any, saved: Tree) -> TypeGuard[dict[Any, Any]]:
    if not isinstance(state, dict) or not state.keys().isdisjoint(saved_items(saved)):
        return False
    return all(type(key) is str for key in state) and bool(flatten(state).arrays)


def _attribute(obj: Any, name: str) -> Any:
    value = getattr(obj, name)
    # A random generator has these two methods too, but it is saved as it is.
    is_iterator = _has_methods(value, "get_state", "set_state") and not codec_for(type(value))
    return track(value) if is_iterator or _has_state_dict(value) else value


def _present(obj: Any, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _attribute(obj, name) for name in names if hasattr(obj, name)}


def _read(obj: Any, names: tuple[str, ...]) -> dict[str, Any]:
    values = _present(obj, names)
    if absent := [name for name in names if name not in values]:
        raise Unsupported(f"the tracked {type(obj).__name__} has no attribute {absent[0]!r}")
    # Once stored, an object looks like a dict that only holds its state, such as a copy of the
    # best weights. A load has to tell them apart if the attribute is still None.
    is_object = {
        name: type(value) is Tracked
        for name, value in values.items()
        if type(value) is Tracked
        or (isinstance(value, dict) and (hasattr(value, "_metadata") or "param_groups" in value))
    }
    if is_object:
        values = OrderedDict(values)
        vars(values)["_is_object"] = is_object
    return values


def _was_object(saved: Tree, name: str) -> bool:
    """Whether an object was saved under this name. With no record, a state dict counts as one."""
    stored, record = saved_items(saved).get(name), saved_attributes(saved).get("_is_object")
    if type(record) is dict and name in record:
        return bool(record[name])
    return "_metadata" in saved_attributes(stored) or is_saved_optimizer(stored)


def _is_plain(value: Any) -> bool:
    flat = flatten(value)
    return not (flat.arrays or flat.types or flat.tracked or flat.per_rank or flat.faults)


def _attributes(obj: Any, names: tuple[str, ...], saved: Tree, rules: LoadRules) -> StateTemplate:
    """Make the template for these attributes. Their arrays and objects are filled in place.
    An attribute with only plain data, such as a list of losses, takes whatever was saved."""
    unset, faults = object(), []
    template: dict[str, Any] = {}
    for name in names:
        value = _attribute(obj, name) if hasattr(obj, name) else unset
        plain = value is unset or _is_plain(value)
        template[name] = AsSaved(otherwise=value) if plain else value
        is_empty = value is None or value is unset
        if is_empty and rules.in_place and name in saved_items(saved) and _was_object(saved, name):
            cause = (
                "an object's state was saved, but the attribute is None; build the object before "
                "the load, or set the attribute to {} to get the state as a dict"
            )
            faults.append((f"[{name!r}]", cause))

    def load(values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not isinstance(value, Tracked) and getattr(obj, name, unset) is not value:
                setattr(obj, name, value)

    return StateTemplate(template, load, faults)
