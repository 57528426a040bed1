"""How far each layer moved. Layers are told from the paths alone, for any framework."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from treevault.analysis.batches import grouped, is_inexact, is_numeric
from treevault.analysis.distances import array_norms, ratio
from treevault.analysis.places import align, is_container
from treevault.analysis.results import Change, Layer
from treevault.transfer.reader import Reader
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import Tree, form_of
from treevault_schemas.tree.paths import entry

_WORD = re.compile(r"""[^\[\]'"./]+""")
_NUMBERED = re.compile(r"(.*_)?[0-9]+")
_MOST_WORDS = 32
_FEW = 4
"""A module has at most this many arrays of its own, and a tuple of parts has fewer parts."""

_Words = tuple[str, ...]


class _Weight(NamedTuple):
    part: str
    path: str
    before: Tree


def measure_layers(
    reader: Reader, before: Tree, after: Tree, path: str, changes: Sequence[Change]
) -> tuple[Layer, ...]:
    """Take each layer's weights together as one vector. `reader` holds the tree `before`."""
    weights = list(_weights(before, after, path))
    names = layer_names([weight.path for weight in weights])
    groups = grouped(weights, lambda weight: (weight.part, names[weight.path]))
    changed = {change.path: change for change in changes if change.distance is not None}
    moved = [group for group in groups.values() if any(each.path in changed for each in group)]
    still = [each.before for group in moved for each in group if each.path not in changed]
    norms = array_norms(reader, [array for array in still if type(array) is Array])

    def measure(part: str, name: str, group: list[_Weight]) -> Layer:
        found = [changed.get(each.path) for each in group]
        if not any(found):
            return Layer(name, part, len(group), 0, 0.0)
        # Tied arrays count once. A Zero has no norm.
        distinct = {id(each.before): (each, one) for each, one in zip(group, found, strict=True)}
        distance = math.hypot(*(one.distance or 0 for _, one in distinct.values() if one))
        sizes = (one.norm if one else norms.get(id(each.before)) for each, one in distinct.values())
        norm = math.hypot(*filter(None, sizes))
        return Layer(name, part, len(group), sum(map(bool, found)), ratio(distance, norm))

    return tuple(measure(part, name, group) for (part, name), group in groups.items())


def layer_names(paths: Sequence[str]) -> dict[str, str]:
    """Name the layer of each path: its block in a stack of numbered blocks, or else its module.

    >>> paths = [f"[0]['h.{n}.{name}.weight']" for n in (0, 1) for name in ("attn", "mlp")]
    >>> list(layer_names([*paths, "[1]['head']['w']", "[1]['head']['b']"]).values())
    ['0.h.0', '0.h.0', '0.h.1', '0.h.1', '1.head', '1.head']
    """
    words = {path: tuple(_WORD.findall(path)[:_MOST_WORDS]) for path in paths}
    depths = _depths(list(set(words.values())), 0)[0]
    return {path: ".".join(each[: depths[each]]) for path, each in words.items()}


def is_in_layer(path: str, name: str) -> bool:
    """
    >>> is_in_layer("['h'][5].w", "h.5"), is_in_layer("['h.50.w']", "h.5")
    (True, False)
    """
    return f"{'.'.join(_WORD.findall(path))}.".startswith(f"{name}.")


def _depths(paths: list[_Words], depth: int) -> tuple[dict[_Words, int], bool]:
    """For paths that share `depth` words, count the words that name each one's layer.

    Also says whether there is a stack among them.
    """
    depths = {path: depth for path in paths if len(path) == depth}
    children = grouped([path for path in paths if len(path) > depth], lambda path: path[depth])
    if all(len(path) <= depth + 1 for path in paths):
        is_module = depth > 0 and len(paths) <= _FEW and not any(map(str.isdigit, children))
        return {path: depth if is_module else len(path) for path in paths}, False
    with_stacks = set()
    for word, below in children.items():
        found, has_stack = _depths(below, depth + 1)
        depths |= found
        if has_stack:
            with_stacks.add(word)
    numbered = [word for word in children if _NUMBERED.fullmatch(word)]
    for family in grouped(numbered, lambda word: word.rstrip("0123456789")).values():
        inside = [
            {path[depth + 1] for path in children[word] if path[depth + 1 :]} for word in family
        ]
        # `(params, ema)` and `Sequential(backbone, head)` are numbered too, but are no stacks.
        are_parts = len(family) < _FEW and (depth == 0 or not with_stacks.isdisjoint(family))
        if _are_alike(inside) and not are_parts:
            depths |= {path: depth + 1 for word in family for path in children[word]}
            with_stacks.update(family)
    return depths, bool(with_stacks)


def _are_alike(blocks: list[set[str]]) -> bool:
    """Most blocks of a stack have a name in common. A few blocks have to share half of theirs."""
    uses = Counter(name for names in blocks for name in names)
    common = sum(count > max(1, len(blocks) / 2) for count in uses.values())
    return common > 0 and (len(blocks) >= _FEW or 2 * common >= len(uses))


def _weights(before: Tree, after: Tree, path: str) -> Iterator[_Weight]:
    """Yield the floating-point arrays that both trees have in one shape."""
    children = enumerate(after.children) if is_container(after) else ()
    top = {path + entry(after, index): is_container(child) for index, child in children}
    part = path
    for place, (old, new) in align([before, after], path):
        if place in top:
            part = place if top[place] else path
        a, b = form_of(old), form_of(new)
        if a and b and a.shape == b.shape and _is_weight(a) and _is_weight(b):
            yield _Weight(part, place, old)


def _is_weight(form: Form) -> bool:
    """Step counters, which have no axes, and the integers of generators would outweigh the rest."""
    return bool(form.shape and form.nbytes) and is_numeric(form) and is_inexact(form)
