"""State that lives in objects, as a part of a tree."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeGuard

from treevault.objects import adapters
from treevault.objects.codecs import LoadRules, StateTemplate
from treevault.objects.flatten import flatten
from treevault.objects.markers import AsSaved, Tracked
from treevault.objects.stand_ins import needs_functions
from treevault.objects.state_dicts import saved_items
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.nodes import Node, Tree


def track(obj: Any, *names: str) -> Tracked:
    """Make a marker for these attributes of `obj` or, with no names, for its `state_dict()`.

    Each save reads them anew, and `load(into=…)` writes them back.

    >>> from types import SimpleNamespace
    >>> track(SimpleNamespace(epoch=3, log=print), "epoch").read()
    {'epoch': 3}
    """
    if names:
        return Tracked(lambda: _read(obj, names), lambda *_: _attributes(obj, names))
    if not _has_state_dict(obj):
        raise InvalidInput(
            f"a {type(obj).__name__} has no state_dict and load_state_dict; "
            "name the attributes to track, as in track(obj, 'step')"
        )
    return Tracked(
        partial(_state_of, obj), partial(_state_template, obj), partial(_live_arrays, obj)
    )


def track_rng() -> Tracked:
    """Make a marker for the global generators of Python, NumPy and, if it is imported, torch."""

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


def _has_state_dict(obj: Any) -> bool:
    return all(callable(getattr(obj, name, None)) for name in ("state_dict", "load_state_dict"))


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
    return track(value) if _has_state_dict(value) else value


def _read(obj: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if absent := [name for name in names if not hasattr(obj, name)]:
        raise Unsupported(f"the tracked {type(obj).__name__} has no attribute {absent[0]!r}")
    return {name: _attribute(obj, name) for name in names}


def _is_plain(value: Any) -> bool:
    flat = flatten(value)
    return not (flat.arrays or flat.types or flat.tracked or flat.per_rank or flat.faults)


def _attributes(obj: Any, names: tuple[str, ...]) -> StateTemplate:
    """Make the template for these attributes. Arrays and objects in one are filled where they are.
    One with only plain data, such as a list of losses or None, takes whatever was saved."""
    unset = object()
    template: dict[str, Any] = {}
    for name in names:
        value = _attribute(obj, name) if hasattr(obj, name) else unset
        plain = value is unset or _is_plain(value)
        template[name] = AsSaved(otherwise=value) if plain else value

    def load(values: dict[str, Any]) -> None:
        for name, value in values.items():
            if not isinstance(value, Tracked) and getattr(obj, name, unset) is not value:
                setattr(obj, name, value)

    return StateTemplate(template, load)
