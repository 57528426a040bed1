"""The other tracked objects in the tree that is being saved or loaded.

An optimizer does not know the names of its parameters. The module that is tracked beside it does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from treevault.objects.codecs import Codec, NodeCodec
from treevault.objects.lookup import codec_for
from treevault.objects.markers import PerRank, Tracked
from treevault.objects.state_dicts import saved_attributes, saved_items, without_wrappers
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.nodes import Tree


class Companion(NamedTuple):
    """A tracked object, and the keys that lead to it from the root of the tree."""

    obj: Any
    keys: tuple[str, ...] = ()
    saved: Tree = None
    """During a load, the stored subtree at those keys."""


_root: ContextVar[tuple[Any, Tree]] = ContextVar("root", default=(None, None))
_ever_tracked: WeakValueDictionary[int, Any] = WeakValueDictionary()


@contextmanager
def together(tree: Any, saved: Tree = None) -> Iterator[None]:
    """Make `companions()` look in `tree` during the block. `saved` is the tree being loaded."""
    token = _root.set((tree, saved))
    try:
        yield
    finally:
        _root.reset(token)


def companions(dicts: bool = False) -> list[Companion]:
    """List the tracked objects of the tree that was given to `together`, and maybe its dicts."""
    found, seen = [], {}
    codec_of: Callable[[type], Codec | None] = cache(codec_for)
    waiting: list[tuple[Any, Tree, tuple[str, ...]]] = [(*_root.get(), ())]
    while waiting:
        value, saved, keys = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # Holding the value keeps its id from being used again.
        if type(value) is PerRank:
            waiting.append((value.tree, None, keys))
        elif type(value) is Tracked and value.obj is not None:
            found.append(Companion(value.obj, keys, saved))
        elif type(value) is Tracked and value.live_arrays:
            waiting.append((value.live_arrays(), saved, keys))
        elif isinstance(codec := codec_of(type(value)), NodeCodec):
            if dicts and isinstance(value, dict):
                found.append(Companion(value, keys, saved))
            with suppress(InvalidInput):  # The save or the load reports it, with its path.
                parts, stored = codec.split(value), saved_items(saved)
                names = parts.keys or range(len(parts.children))
                for key, child in zip(names, parts.children, strict=True):
                    waiting.append((child, stored.get(key), (*keys, str(key))))
    return found


def reordered_models() -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Find the modules and state dicts of a load whose weights were saved in another order.

    Yields the weights that both sides have, by name in their present order, and the saved order.
    """
    for obj, _, saved in companions(dicts=True):
        is_model = isinstance(obj, dict) or hasattr(obj, "named_parameters")
        # Only a real `state_dict()` is in its module's order. A safetensors file is sorted.
        if is_model and "_metadata" in saved_attributes(saved):
            items = obj.items() if isinstance(obj, dict) else obj.named_parameters()
            then = dict.fromkeys(without_wrappers(str(key)) for key in saved_items(saved))
            named = ((without_wrappers(str(key)), value) for key, value in items)
            now = {name: value for name, value in named if name in then}
            if list(now) != (order := [name for name in then if name in now]):
                yield now, order


def remember(obj: Any) -> None:
    with suppress(TypeError):  # Some classes allow no weak references.
        _ever_tracked[id(obj)] = obj


def ever_tracked() -> list[Any]:
    """List the live objects that this process has passed to `track`, in any tree."""
    return list(_ever_tracked.values())
