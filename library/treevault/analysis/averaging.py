"""The mean of several checkpoints, written as a new one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from treevault.adapters.composites import INTEGERS_WITH_SCALES, VALUES_WITH_PATTERN
from treevault.analysis.batches import Part, batch_size, batches, cut, grouped, is_inexact, read
from treevault.analysis.places import ABSENT, align, label
from treevault.transfer.boxes import box
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source, bytes_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.tree.arrays import Array, Shard, Sharded
from treevault_schemas.tree.dtypes import NDArray, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, form_of

MAX_AVERAGED = 1000

_FOLDER_META = "__metadata__", "weights_file", "weights_path"
_COMPONENTS = {"complex32": np.dtype(np.float16)}

_Terms = Sequence[Tree]
"""The terms of a mean are what each checkpoint has at one path."""


def with_sources(commit: Commit, sources: Sequence[Checkpoint]) -> Commit:
    """Add the sources as parents, and the meta by which the last one is exported as a folder."""
    layout = {key: value for key, value in sources[-1].meta.items() if key in _FOLDER_META}
    parents = tuple(dict.fromkeys([*commit.parents, *(source.ref for source in sources)]))
    return replace(commit, meta={**layout, **commit.meta}, parents=parents)


def check_count(count: int) -> None:
    if not 1 <= count <= MAX_AVERAGED:
        raise InvalidInput(f"an average is of 1 to {MAX_AVERAGED} checkpoints, not {count}")


def averaged(readers: Sequence[Reader], writer: Writer) -> Content:
    """Write the mean of each floating-point array, and put it into the last checkpoint's tree."""
    last = readers[-1].content
    places = list(align([reader.content.tree for reader in readers], whole=INTEGERS_WITH_SCALES))
    refs = [reader.checkpoint.ref for reader in readers]
    faults = [(path, cause) for path, terms in places if (cause := _mismatch(refs, terms))]
    if faults:
        raise TreeMismatch.at_each("these checkpoints cannot be averaged: they differ", faults)
    # Leaves that are tied in every checkpoint have one key, and so stay tied.
    wanted = {_key(terms): terms for _, terms in places if _is_averaged(terms[-1]) and _vary(terms)}
    means: dict[tuple[int, ...], Array] = {}
    total = sum(_last_array(terms).form.nbytes for terms in wanted.values())
    with progress(f"Averaging {len(readers)} checkpoints", total) as advance:
        for group in grouped(list(wanted.values()), lambda t: _last_array(t).form.dtype).values():
            for terms, array in _write(readers, group, writer, advance):
                means[_key(terms)] = array
    # `align` has the last tree's places in the order in which `rebuild` meets them.
    results = (means.get(_key(terms), terms[-1]) for _, terms in places if terms[-1] is not ABSENT)

    def rebuild() -> Tree:
        item: Tree = next(results)
        if type(item) is not Node or item.type in INTEGERS_WITH_SCALES:
            return item
        return replace(item, children=[rebuild() for _ in item.children])

    return Content(rebuild(), last.types, last.files)


def _key(terms: _Terms) -> tuple[int, ...]:
    return tuple(map(id, terms))


def _is_averaged(item: Tree) -> bool:
    """A NumPy scalar goes with the Python scalars: it is a learning rate, not a weight."""
    form = form_of(item)
    return form is not None and is_inexact(form) and not form.scalar


def _mismatch(refs: Sequence[str], terms: _Terms) -> str | None:
    if type(terms[-1]) is Node and terms[-1].type in VALUES_WITH_PATTERN:
        return None if _same_pattern(terms) else "its values sit at other indexes or masks"
    if not any(map(_is_averaged, terms)):
        return None
    if len({form and form[:2] for form in map(form_of, terms)}) == 1:
        return None
    labels = ["nothing" if item is ABSENT else label(item) for item in terms]
    holders = grouped(range(len(refs)), lambda side: labels[side])
    return "; ".join(
        f"{text} in {refs[sides[0]]}" + (f" and {len(sides) - 1} more" if sides[1:] else "")
        for text, sides in holders.items()
    )


def _same_pattern(nodes: _Terms) -> bool:
    parts = [terms for _, terms in align(nodes) if type(terms[-1]) is Array]
    pattern = [terms for terms in parts if not is_inexact(terms[-1].form)]
    return len(pattern) == len(parts) or not any(map(_vary, pattern))


def _vary(terms: _Terms) -> bool:
    """Terms do not vary if all are Zeros or all have one hash. The last one is then the mean."""
    arrays = [item for item in terms if type(item) is Array]
    if not arrays or not arrays[0].form.nbytes:
        return False
    return len(arrays) < len(terms) or not all(map(arrays[-1].same_bytes, arrays))


def _last_array(terms: _Terms) -> Array:
    """Choose the array whose form and shards the mean takes."""
    return next(item for item in reversed(terms) if type(item) is Array)


def _write(
    readers: Sequence[Reader],
    group: Sequence[_Terms],
    writer: Writer,
    advance: Callable[[int], None],
) -> Iterator[tuple[_Terms, Array]]:
    dtype = _last_array(group[0]).form.dtype
    limit, itemsize = batch_size(dtype), numpy_dtype(dtype).itemsize

    def mean(sides: Sequence[Sequence[Tree]], batch: Sequence[Part]) -> memoryview:
        values = (read(r, side, batch, dtype) for r, side in zip(readers, sides, strict=True))
        data = bytes_of(_mean(values, len(readers), dtype))
        advance(len(data))
        return data

    def source(terms: _Terms, shard: Shard) -> Source:
        parts = cut(0, box(shard.start, shard.shape), limit)
        return Source(mean([[item] for item in terms], [part]) for part in parts)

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
        data = mean(sides, batch)
        for leaf, _, size in batch:
            own, data = data[: size * itemsize], data[size * itemsize :]
            yield small[leaf], writer.array(lasts[leaf].form, Source([own]))


@np.errstate(all="ignore")
def _mean(terms: Iterator[NDArray], count: int, dtype: str) -> NDArray:
    """Average in the stored dtype, one term at a time. Real and imaginary parts go separately."""
    stored = numpy_dtype(dtype)
    real = np.finfo(stored).dtype if stored.kind == "c" else _COMPONENTS.get(dtype, stored)
    terms = (term.view(real) for term in terms)
    if real.itemsize >= 8:
        return _compensated_mean(terms, count)
    total = next(terms).astype(np.float64)
    for term in terms:
        total += term.astype(np.float32, copy=False)
    total /= count
    return total.astype(real)


def _compensated_mean(terms: Iterator[NDArray], count: int) -> NDArray:
    """No wider float is portable, so carry each addition's rounding error along (Knuth's two-sum),
    and keep a scaled-down sum for the elements whose sum overflows."""
    total, shrink = next(terms), 0.5 ** count.bit_length()
    error, shrunk = np.zeros_like(total), total * shrink
    for term in terms:
        grown = total + term
        taken = grown - total
        error += (total - (grown - taken)) + (term - taken)
        total = grown
        shrunk += term * shrink
    exact = np.where(error == 0, total, total + error) / count  # Adding 0.0 would lose -0.0.
    return np.where(np.isfinite(exact), exact, shrunk / count / shrink)
