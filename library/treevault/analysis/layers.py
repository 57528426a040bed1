"""How far each layer moved. Layers are found from the tree's structure, for any framework."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from treevault.analysis.batches import grouped, is_inexact, is_numeric
from treevault.analysis.distances import array_norms, ratio
from treevault.analysis.places import align, is_container
from treevault.analysis.results import Change, Layer
from treevault.transfer.reader import Reader
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import Node, Tree, form_of
from treevault_schemas.tree.paths import entry

_WORD = re.compile(r"""[^\[\]'"./]+""")
_NUMBERED = re.compile(r"(.*_)?[0-9]+")
_OPTIMIZER_KEY = re.compile(
    r"(?<![a-z])([Oo]pt(ims?|imi[sz]ers?)?(?![a-z]|_model)|exp_avg|momentum_buffer)"
)
_MOMENT_KEYS = {"mu": "nu", "nu": "mu", "m": "v", "v": "m"}
"""Adam's two moments. Either key alone is as likely to be a layer, such as a VAE's `mu`."""
_MOST_WORDS = 32
_FEW = 4
"""A module has at most this many arrays of its own, and a tuple of parts has fewer parts."""

_Words = tuple[str, ...]


class _Part(NamedTuple):
    """A model, or an optimizer's state, within a job's tree."""

    path: str
    optimizer: bool


class _Weight(NamedTuple):
    part: _Part
    path: str
    before: Tree


def measure_layers(
    reader: Reader, before: Tree, after: Tree, path: str, changes: Sequence[Change]
) -> tuple[Layer, ...]:
    """Measure each layer's arrays together, as one vector. `reader` holds the tree `before`."""
    weights = list(_weights(before, after, path))
    names: dict[str, str] = {}
    # An optimizer's numbered state must not make the model beside it look like a stack's block.
    for kind in grouped(weights, lambda weight: weight.part.optimizer).values():
        names |= layer_names([weight.path for weight in kind])
    groups = grouped(weights, lambda weight: (weight.part, names[weight.path]))
    changed = {change.path: change for change in changes if change.distance is not None}
    moved = [group for group in groups.values() if any(each.path in changed for each in group)]
    still = [each.before for group in moved for each in group if each.path not in changed]
    norms = array_norms(reader, [array for array in still if type(array) is Array])

    def measure(part: _Part, name: str, group: list[_Weight]) -> Layer:
        found = [changed.get(each.path) for each in group]
        # Tied arrays count once. A Zero has no norm.
        distinct = {id(each.before): change for each, change in zip(group, found, strict=True)}
        distance = math.hypot(*(change.distance or 0 for change in distinct.values() if change))
        sizes = (change.norm if change else norms.get(key) for key, change in distinct.items())
        relative = ratio(distance, math.hypot(*filter(None, sizes)))
        return Layer(name, part.path, len(group), sum(map(bool, found)), relative, part.optimizer)

    return tuple(measure(part, name, group) for (part, name), group in groups.items())


def layer_names(paths: Sequence[str]) -> dict[str, str]:
    """Name the layer of each path: its block in a stack of numbered blocks, or else its module.

    >>> paths = [f"[0]['h.{n}.{name}.weight']" for n in (0, 1) for name in ("attn", "mlp")]
    >>> list(layer_names([*paths, "[1]['head']['w']", "[1]['head']['b']"]).values())
    ['0.h.0', '0.h.0', '0.h.1', '0.h.1', '1.head', '1.head']
    >>> list(layer_names([".head.kernel.value", ".head.bias.value"]).values())
    ['head', 'head']
    """
    words = {path: tuple(_WORD.findall(path)[:_MOST_WORDS]) for path in paths}
    # flax boxes each array in a variable whose only child is `value`. A box is not a module.
    siblings = Counter(each[:-1] for each in words.values())
    for path, each in words.items():
        if len(each) > 1 and each[-1] == "value" and siblings[each[:-1]] == 1:
            words[path] = each[:-1]
    depths = _depths(list(set(words.values())), 0)[0]
    return {path: ".".join(each[: depths[each]]) for path, each in words.items()}


def is_in_layer(path: str, name: str) -> bool:
    """Whether the leaf at `path` belongs to the layer with this name.

    >>> is_in_layer("['h'][5].w", "h.5"), is_in_layer("['h.50.w']", "h.5")
    (True, False)
    """
    return f"{'.'.join(_WORD.findall(path))}.".startswith(f"{name}.")


def _depths(paths: list[_Words], depth: int) -> tuple[dict[_Words, int], bool]:
    """For paths that share their first `depth` words, count the words in each layer's name.

    The second result says whether the paths include a stack of numbered blocks.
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
    """Whether most blocks share a child's name. Under `_FEW` blocks must share half the names."""
    uses = Counter(name for names in blocks for name in names)
    common = sum(count > max(1, len(blocks) / 2) for count in uses.values())
    return common > 0 and (len(blocks) >= _FEW or 2 * common >= len(uses))


def _weights(before: Tree, after: Tree, path: str) -> Iterator[_Weight]:
    """Yield the floating-point arrays that have the same shape in both trees."""
    starts = _parts(after, path) if is_container(after) else {}
    part = _Part(path, False)
    for place, (old, new) in align([before, after], path):
        part = starts.get(place, part)
        a, b = form_of(old), form_of(new)
        if a and b and a.shape == b.shape and _is_weight(a) and _is_weight(b):
            yield _Weight(part, place, old)


def _parts(node: Node, path: str) -> dict[str, _Part]:
    """Map each path at which a part begins to that part.

    The root's children are parts. A child that has optimizer state inside is split in turn, so
    `{"state": {"model": …, "optimizer": …}}` has two parts.
    """
    starts: dict[str, _Part] = {}
    for index, child in enumerate(node.children):
        place, optimizer = path + entry(node, index), _is_optimizer(node, index)
        inner = _parts(child, place) if is_container(child) and not optimizer else {}
        if any(part.optimizer for part in inner.values()):
            starts |= inner
        else:
            starts[place] = _Part(place if is_container(child) else path, optimizer)
    return starts


def _is_optimizer(parent: Node, index: int) -> bool:
    """Whether this child of `parent` is optimizer state, going by its key, keys and type."""
    child, key = parent.children[index], str(parent.keys[index]) if parent.keys else ""
    if not is_container(child):
        return bool(_OPTIMIZER_KEY.search(key))
    keys = child.keys or ()
    if "opt_state" in keys:  # A TrainState, or an older nnx.Optimizer, also holds the model.
        return False
    return bool(
        _OPTIMIZER_KEY.search(key)
        or "param_groups" in keys
        or (child.type.startswith("optax.") and child.type.endswith("State"))
        or (key in _MOMENT_KEYS and _MOMENT_KEYS[key] in (parent.keys or ()))
    )


@lru_cache(maxsize=1024)
def _is_weight(form: Form) -> bool:
    """Leave out step counters and generators' integers, whose changes would dwarf the rest."""
    return bool(form.shape and form.nbytes) and is_numeric(form) and is_inexact(form)
