"""The mean of several trees. A leaf that is neither averaged nor safe to copy is refused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from treevault.adapters.composites import INTEGERS_WITH_SCALES, VALUES_WITH_PATTERN
from treevault.analysis.averaging.averaged_files import AveragedFiles
from treevault.analysis.averaging.kinds import (
    comes_from_last,
    is_about_training,
    is_generator,
    module_of,
    why_not_averaged,
)
from treevault.analysis.averaging.mean import mean
from treevault.analysis.averaging.settings import setting_fault
from treevault.analysis.batches import (
    ArrayPart,
    batch_size,
    batches,
    cut,
    grouped,
    is_inexact,
    read,
)
from treevault.analysis.places import ABSENT, align, label
from treevault.analysis.thinned import refuse_thinned
from treevault.transfer.boxes import box
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source, bytes_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.arrays import Array, Shard, Sharded
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, form_of
from treevault_schemas.tree.paths import locate

_Terms = Sequence[Tree]
"""What each checkpoint has at one path."""
_Places = Sequence[tuple[str, _Terms]]


def with_sources(commit: Commit, readers: Sequence[Reader], path: str) -> Commit:
    """Add the sources as parents, and the meta by which the last source is exported as a folder."""
    keys = ["weights_file"] if path else ["weights_file", "weights_path", "__metadata__"]
    layout = {key: value for key, value in readers[-1].checkpoint.meta.items() if key in keys}
    sources = (reader.checkpoint.ref for reader in readers)
    parents = tuple(dict.fromkeys([*commit.parents, *sources]))
    return replace(commit, meta={**layout, **commit.meta}, parents=parents)


def averaged(
    readers: Sequence[Reader],
    writer: Writer,
    path: str,
    weights: Sequence[float],
    exclude_files: Sequence[str],
) -> Content:
    """Write the mean of the subtrees at `path`, in the structure of the last checkpoint's."""
    located = [locate(reader.content.tree, path) for reader in readers]
    for reader, (place, _) in zip(readers, located, strict=True):
        refuse_thinned(reader.checkpoint, place)
    types = {name: kind for reader in readers for name, kind in reader.content.types.items()}
    whole = INTEGERS_WITH_SCALES | set(filter(is_generator, types))
    places = list(align([tree for _, tree in located], located[-1][0], whole))
    ranked = [(place, t, own) for place, t in places if (own := _of_each_rank(readers, t))]
    every = places + [(place, terms) for place, _, own in ranked for terms in own]
    varying = [(place, t) for place, t in every if _is_averaged(place, t[-1]) and _vary(t)]
    files = AveragedFiles(readers, exclude_files)
    has_arrays = any(_is_averaged(place, terms[-1]) for place, terms in places)
    faults = _scaled_codes(varying)
    for place, terms in every:
        why = _fault(readers, place, terms) or setting_fault(place, terms, types)
        if why := why or _plain_weights(place, terms, has_arrays):
            faults.append((place, why))
    faults = list(dict.fromkeys(faults))
    if faults or files.faults:
        steps = ["path= averages one subtree"] * bool(faults)
        steps += ["exclude_files= leaves files out"] * bool(files.faults)
        headline = f"these checkpoints cannot be averaged ({', and '.join(steps)}): they differ"
        raise TreeMismatch.at_each(headline, faults + files.faults)
    # Leaves that are tied in every checkpoint have one key, and so stay tied.
    wanted = {_key(terms): terms for _, terms in varying}
    means: dict[tuple[int, ...], Array] = {}
    total = sum(_last_array(terms).form.nbytes for terms in wanted.values())
    with progress(f"Averaging {len(readers)} checkpoints", total) as advance:
        for group in grouped(list(wanted.values()), lambda t: _last_array(t).form.dtype).values():
            for terms, array in _write(readers, weights, group, writer, advance):
                means[_key(terms)] = array

    def result(terms: _Terms) -> Tree:
        return means.get(_key(terms), terms[-1])

    # `align` lists the last tree's places in the order in which `rebuild` meets them.
    results = (result(terms) for _, terms in places if terms[-1] is not ABSENT)

    def rebuild() -> Tree:
        item: Tree = next(results)
        if type(item) is not Node or item.type in whole:
            return item
        return replace(item, children=[rebuild() for _ in item.children])

    by_rank = {result(terms): list(map(result, own)) for _, terms, own in ranked}
    return Content(rebuild(), readers[-1].content.types, files.write(writer, weights), by_rank)


def _of_each_rank(readers: Sequence[Reader], terms: _Terms) -> list[_Terms]:
    """List each rank's terms of a buffer that differs between ranks, if the jobs have one size."""
    if not all(type(item) is Array for item in terms):
        return []
    copies = [r.content.by_rank.get(item) for r, item in zip(readers, terms, strict=True)]
    sizes = {len(each) for each in copies if each}
    return [
        [each[rank] if each else item for each, item in zip(copies, terms, strict=True)]
        for rank in range(sizes.pop() if len(sizes) == 1 else 0)
    ]


def _plain_weights(path: str, terms: _Terms, has_arrays: bool) -> str | None:
    """Find weights that are Python's floats, as JSON makes them, which the last would replace."""
    if has_arrays:  # Beside arrays, a single float is a plain value.
        rows = [item.children for item in terms if type(item) is Node and item.keys is None]
    else:
        rows = [[item] for item in terms]
    if len(rows) < len(terms) or len(set(map(len, rows))) > 1:
        return None
    kinds = {type(item) for row in rows for item in row}
    is_numbers = float in kinds and kinds <= {int, float}
    if not is_numbers or len({repr(list(row)) for row in rows}) == 1 or is_about_training(path):
        return None
    return "these plain numbers differ, and only arrays are averaged; save weights as arrays"


def _key(terms: _Terms) -> tuple[int, ...]:
    return tuple(map(id, terms))


def _is_averaged(path: str, item: Tree) -> bool:
    form = form_of(item)
    return form is not None and is_inexact(form) and not comes_from_last(path, form)


def _fault(readers: Sequence[Reader], path: str, terms: _Terms) -> str | None:
    """Say why the terms at a path have no mean, or return None if they have one."""
    types = {item.type for item in terms if type(item) is Node}
    if types & INTEGERS_WITH_SCALES and not _are_equal(readers, terms):
        return "it differs, and is quantized; average the weights before quantizing them"
    if types & VALUES_WITH_PATTERN:
        parts = [part for _, part in align(terms) if type(part[-1]) is Array]
        pattern = [part for part in parts if not is_inexact(part[-1].form)]
        if not all(_are_equal(readers, part) for part in pattern):
            return "its indexes or masks differ"
    forms = list(map(form_of, terms))
    if all(form is None or comes_from_last(path, form) for form in forms):
        return None
    if forms[-1] and len({form and (*form[:2], form.scalar) for form in forms}) == 1:
        is_fine = is_inexact(forms[-1]) or _are_equal(readers, terms)
        return None if is_fine else why_not_averaged(forms[-1])
    labels = ["nothing" if item is ABSENT else label(item) for item in terms]
    holders = grouped(range(len(readers)), lambda side: labels[side])
    return "; ".join(
        f"{text} in {readers[sides[0]].checkpoint.ref}"
        + (f" and {len(sides) - 1} more" if sides[1:] else "")
        for text, sides in holders.items()
    )


def _scaled_codes(varying: _Places) -> list[tuple[str, str]]:
    """Find 8-bit floats that vary beside wider ones: a mean of products is no product of means."""
    widths = {path: numpy_dtype(_last_array(terms).form.dtype).itemsize for path, terms in varying}
    codes = [path for path, width in widths.items() if width == 1]
    if not codes:
        return []
    scaled = {module_of(path) for path, width in widths.items() if width > 1 and "bias" not in path}
    cause = "it differs, and so do the scales beside it; average the weights before quantizing them"
    return [(path, cause) for path in codes if module_of(path) in scaled]


def _are_equal(readers: Sequence[Reader], terms: _Terms) -> bool:
    """Compare whole subtrees. Arrays are read only if their hashes do not show them equal."""
    for _, items in align(terms):
        if len({(form_of(item) or ())[:2] or label(item) for item in items}) > 1:
            return False
        if _vary(items):
            dtype = _last_array(items).form.dtype
            for batch in batches([_last_array(items)], batch_size(dtype)):
                sides = zip(readers, items, strict=True)
                values = (read(reader, [item], batch, dtype).tobytes() for reader, item in sides)
                if any(one != other for one, other in pairwise(values)):
                    return False
    return True


def _vary(terms: _Terms) -> bool:
    """False if the terms are all Zeros or have equal hashes. The last term is then the mean."""
    arrays = [item for item in terms if type(item) is Array]
    if not arrays or not arrays[0].form.nbytes:
        return False
    return len(arrays) < len(terms) or not all(map(arrays[-1].same_bytes, arrays))


def _last_array(terms: _Terms) -> Array:
    """Choose the array whose form and shards the mean takes."""
    return next(item for item in reversed(terms) if type(item) is Array)


def _write(
    readers: Sequence[Reader],
    weights: Sequence[float],
    group: Sequence[_Terms],
    writer: Writer,
    advance: Callable[[int], None],
) -> Iterator[tuple[_Terms, Array]]:
    dtype = _last_array(group[0]).form.dtype
    limit, itemsize = batch_size(dtype), numpy_dtype(dtype).itemsize

    def mean_of(sides: Sequence[Sequence[Tree]], batch: Sequence[ArrayPart]) -> memoryview:
        values = (read(r, side, batch, dtype) for r, side in zip(readers, sides, strict=True))
        data = bytes_of(mean(values, weights, dtype))
        advance(len(data))
        return data

    def source(terms: _Terms, shard: Shard) -> Source:
        parts = cut(0, box(shard.start, shard.shape), limit)
        return Source(mean_of([[item] for item in terms], [part]) for part in parts)

    small = []
    for terms in group:
        last = _last_array(terms)
        if isinstance(last.data, Sharded):
            shards = ((s.start, s.shape, source(terms, s)) for s in last.shards)
            yield terms, writer.sharded(last.form, last.data, shards)
        elif last.form.nbytes > limit * itemsize:
            yield terms, writer.array(last.form, source(terms, last.shards[0]))
        else:
            small.append(terms)
    lasts, sides = [_last_array(terms) for terms in small], list(zip(*small, strict=True))
    for batch in batches(lasts, limit):
        data = mean_of(sides, batch)
        for leaf, _, size in batch:
            own, data = data[: size * itemsize], data[size * itemsize :]
            yield small[leaf], writer.array(lasts[leaf].form, Source([own]))
