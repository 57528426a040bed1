"""Matching one stored node with one container of a template: keys, contexts and lengths."""

from typing import Any

import numpy as np

from treevault.loading.match_leaf import summary
from treevault.loading.rebuild import Rebuilder
from treevault.objects.codecs import NodeCodec, Parts
from treevault.objects.flatten import Splitter
from treevault.objects.freezing import NATIVE, Freezer
from treevault.objects.stand_ins import without_functions, without_numbers
from treevault_schemas.errors import InvalidInput, TreeMismatch, UnknownType
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import DEQUE, Node, Tree, descendants, leaves
from treevault_schemas.tree.scalars import encode_scalar, show
from treevault_schemas.tree.types import BUILT_IN


def spelled_keys(node: Node, rebuilder: Rebuilder, splitter: Splitter) -> list[str]:
    """Spell a node's keys as text, so that the stored keys and the template's can be compared.

    A field is spelled like the dict key of its name. A key whose class was renamed since the save,
    such as an enum member, gets the class's new name.
    """

    def current(key: Any) -> Any:
        try:
            return splitter.freeze(rebuilder.thaw(key))
        except InvalidInput:
            return key

    if node.keys is None:
        return [str(index) for index in range(len(node.children))]
    return [repr(key) if type(key) is str else show(current(key)) for key in node.keys]


def check_one_value(saved: Node, wanted: Node, same_parts: bool) -> None:
    """Refuse a node that is one value, such as a sparse tensor, if its kind or shape differs."""
    if (saved.type, saved.context) != (wanted.type, wanted.context):
        raise _misfit(saved, wanted)
    if same_parts and saved.keys != wanted.keys:
        raise TreeMismatch(f"saved with the parts {saved.keys}, template {wanted.keys}")


def check_optax_class(saved: Node, wanted: Node) -> None:
    """Refuse a field of another optax class: AdaBelief's `nu` is not Adam's, nor a schedule's
    `count`. Wrappers pass, since optax has renamed some, and the states in them are checked."""
    if saved.type != wanted.type and all(n.type.startswith("optax.") for n in (saved, wanted)):
        shared = set(saved.keys or ()) & set(wanted.keys or ())
        if shared and shared.isdisjoint({"inner_state", "inner_states"}):
            raise _misfit(saved, wanted)


def check_bit_generator(saved: Node, target: Any) -> None:
    """Refuse to fill one of NumPy's generators with the state of another algorithm."""
    if isinstance(target, np.random.Generator):
        kind = type(target.bit_generator).__name__
    elif isinstance(target, np.random.RandomState):
        kind = target.get_state(legacy=False)["bit_generator"]
    else:
        return
    if kind not in (names := [leaf for leaf in leaves(saved) if type(leaf) is str]):
        raise TreeMismatch(f"saved a {' '.join(names):.80} generator, template {kind}")


def _misfit(saved: Node, wanted: Node) -> TreeMismatch:
    def shown(node: Node) -> str:
        bare = node.context in (None, "null") or node.type in BUILT_IN
        return summary(node) if bare else f"{node.type} {node.context!s:.200}"

    return TreeMismatch(f"saved {shown(saved)}, template {shown(wanted)}")


def loaded_context(
    saved: Node, wanted: Node, codec: NodeCodec, parts: Parts, rebuilder: Rebuilder
) -> Any:
    """Choose the result's context: usually the stored one, with the template's functions."""
    if saved.type != wanted.type:
        return parts.context
    if without_functions(saved.context) == without_functions(wanted.context):
        return parts.context
    if saved.keys is None and saved.children and saved.type not in BUILT_IN:
        raise _misfit(saved, wanted)  # Only the context may say which child is which.
    if codec.context_from == "template":
        return parts.context
    functions = None
    if not codec.dump_context and without_numbers(saved.context) == without_numbers(wanted.context):
        freezer = Freezer()
        freezer.freeze(parts.context, functions=True)
        functions = iter(freezer.functions)
    try:
        return rebuilder.context(codec, saved, functions)
    except UnknownType:
        if saved.type in BUILT_IN:
            return parts.context
        raise _misfit(saved, wanted) from None


def is_history(saved: Node, wanted: Node, codec: NodeCodec, extra: str) -> bool:
    """Tell whether the template is plain data that grows, and so takes all the saved items.

    That holds for a list without arrays, such as a list of losses, and for an empty dict.
    """
    if len(saved.children) == len(wanted.children) or not codec.assign:
        return False
    kinds = {
        BUILT_IN[node.type].kind if node.type in BUILT_IN else None for node in (saved, wanted)
    }
    if kinds == {"sequence"}:
        fits = (
            wanted.type != DEQUE or wanted.context is None or len(saved.children) <= wanted.context
        )
    else:
        fits = kinds == {"mapping"} and not wanted.children and extra == "error"
    return (
        fits
        and _is_plain(wanted.children)
        and not any(type(item) is Array and item.form.shape for item in descendants(saved))
    )


def _is_plain(items: Any, depth: int = 0) -> bool:
    if type(items) in (list, tuple, dict) and depth < 8:
        values = items.values() if type(items) is dict else items
        return all(_is_plain(value, depth + 1) for value in values)
    return type(items) in NATIVE or isinstance(items, np.generic)


def same_values(first: Tree, second: Tree) -> bool:
    """Whether two saved subtrees have the same keys and the same leaves."""
    if type(first) is Node and type(second) is Node:
        return (first.keys, len(first.children)) == (second.keys, len(second.children)) and all(
            map(same_values, first.children, second.children)
        )
    if type(first) is Array and type(second) is Array:
        return first is second or first.same_bytes(second)
    is_scalar = type(first) is type(second)
    return is_scalar and bool(encode_scalar(first) == encode_scalar(second))
