"""What differs between two trees. Hashes settle what they can; only the rest is read."""

import json
from collections.abc import Iterator, Mapping

from treevault.analysis.batches import grouped, is_numeric
from treevault.analysis.distances import Distance, array_distances, scalar_distance
from treevault.analysis.layers import measure_layers
from treevault.analysis.places import ABSENT, align, is_container, label, type_of
from treevault.analysis.results import Change, ChangeKind, Diff, Layer
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import Tree, form_of
from treevault_schemas.tree.paths import locate, select
from treevault_schemas.tree.scalars import encode_scalar

_Pair = tuple[Tree, Tree, Form, Form]


def compare(a: Reader, b: Reader, path_a: str, path_b: str, by_layer: bool) -> Diff:
    """Compare a subtree of `a` with one of `b`. The changes have the paths of `b`."""
    first, (path, second) = select(a.content.tree, path_a), locate(b.content.tree, path_b)
    changes, unchanged, moved = compare_trees(a, b, first, second, path, by_layer)
    files = () if path_a or path_b else tuple(_changed_files(a.content.files, b.content.files))
    return Diff(a.checkpoint.ref, b.checkpoint.ref, changes, unchanged, moved, files)


def compare_trees(
    a: Reader, b: Reader, first: Tree, second: Tree, path: str, by_layer: bool
) -> tuple[tuple[Change, ...], int, tuple[Layer, ...]]:
    """Return the changes, the number of unchanged leaves, and the layers if they are wanted."""
    found: list[tuple[str, ChangeKind, Tree, Tree]] = []
    pairs: dict[tuple[int, int], _Pair] = {}
    unchanged = 0
    # A live tree is compared through one reader, and only with its own rank's buffers.
    has_ranks = a is not b and bool(a.content.by_rank or b.content.by_rank)
    for place, (before, after) in align([first, second], path):
        if has_ranks and type(before) is type(after) is Array:
            before, after = _differing_rank(a, b, before, after)
        if type(before) is type(after) is Array and _are_twins(before, after):
            unchanged += 1
            continue
        old, new = form_of(before), form_of(after)
        kind = _array_kind(before, after, old, new) if old and new else _kind(before, after)
        if kind is None:
            unchanged += after is not ABSENT and not _has_children(after) and before is not ABSENT
            continue
        found.append((place, kind, before, after))
        if old and new and Array in (type(before), type(after)) and _comparable(old, new):
            pairs[id(before), id(after)] = before, after, old, new  # Tied leaves are read once.

    measured = _measure(a, b, list(pairs.values()))
    changes = []
    for place, kind, before, after in found:
        distance = measured.get((id(before), id(after))) or scalar_distance(before, after)
        if kind == "changed" and distance.elements == 0 and type(before) is type(after):
            unchanged += 1  # The same bytes, sharded in two ways.
        else:
            old_text, new_text, new = _text(kind, before), _text(kind, after), form_of(after)
            shape = new.shape if new else None
            changes.append(Change(place, kind, old_text, new_text, *distance, shape))
    moved = measure_layers(a, first, second, path, changes) if by_layer else ()
    return tuple(changes), unchanged, moved


def _differing_rank(a: Reader, b: Reader, before: Array, after: Array) -> tuple[Array, Array]:
    """Pick the copies of a buffer from the first rank on which they differ.

    A rank that one job lacks would get rank 0's copy from it.
    """
    old, new = a.content.by_rank.get(before, ()), b.content.by_rank.get(after, ())
    for rank in range(max(len(old), len(new))):
        pair = old[rank] if rank < len(old) else before, new[rank] if rank < len(new) else after
        if not pair[0].same_bytes(pair[1]):
            return pair
    return before, after


def _are_twins(a: Array, b: Array) -> bool:
    """The quick test for the usual unchanged array, which is stored in the very same chunks."""
    return a is b or (type(a.data) is tuple and a.data == b.data and a.form == b.form)


def _changed_files(a: Mapping[str, Array], b: Mapping[str, Array]) -> Iterator[Change]:
    for name in sorted({*a, *b}):
        if name not in a:
            yield Change(name, "added", None, label(b[name]))
        elif name not in b:
            yield Change(name, "removed", label(a[name]), None)
        elif not a[name].same_bytes(b[name]):
            yield Change(name, "changed", label(a[name]), label(b[name]))


def _array_kind(before: Tree, after: Tree, old: Form, new: Form) -> ChangeKind | None:
    if old.shape != new.shape:
        return "reshaped"
    if type_of(before) != type_of(after):
        return "retyped"
    if type(before) is not type(after):
        return "changed"
    if type(before) is not Array or not old.nbytes or before.same_bytes(after):
        return None
    return "changed"


def _kind(before: Tree, after: Tree) -> ChangeKind | None:
    """An added or removed container is reported through its children, unless it is empty."""
    if before is ABSENT:
        return None if _has_children(after) else "added"
    if after is ABSENT:
        return None if _has_children(before) else "removed"
    if type(before) is not type(after) or type_of(before) != type_of(after):
        return "retyped"
    if is_container(before):
        return None if before.context == after.context else "changed"
    # As text, NaN equals NaN, and 0.0 differs from -0.0.
    return None if repr(encode_scalar(before)) == repr(encode_scalar(after)) else "changed"


def _has_children(item: Tree) -> bool:
    return is_container(item) and bool(item.children)


def _comparable(old: Form, new: Form) -> bool:
    alike = old.dtype == new.dtype or (is_numeric(old) and is_numeric(new))
    return alike and old.shape == new.shape and old.nbytes > 0


def _measure(a: Reader, b: Reader, pairs: list[_Pair]) -> dict[tuple[int, int], Distance]:
    def key(pair: _Pair) -> tuple[tuple[str, str], bool]:
        _, _, old, new = pair
        return (old.dtype, new.dtype), is_numeric(old) and is_numeric(new)

    measured: dict[tuple[int, int], Distance] = {}
    total = sum(old.nbytes + new.nbytes for _, _, old, new in pairs)
    with progress(f"Comparing {a.checkpoint.ref}", total) as advance:
        for (dtypes, numeric), group in grouped(pairs, key).items():
            leaves = [pair[:2] for pair in group]
            distances = array_distances((a, b), leaves, dtypes, numeric, advance)
            measured.update(zip([(id(x), id(y)) for x, y in leaves], distances, strict=True))
    return measured


def _text(kind: ChangeKind, item: Tree) -> str | None:
    if item is ABSENT:
        return None
    if kind == "changed" and is_container(item):
        return f"{label(item)} {json.dumps(item.context):.120}"
    return label(item)
