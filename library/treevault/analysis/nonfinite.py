"""The first leaves and the first metrics of a run that hold a NaN or an Inf.

Checkpoints are searched one by one. A job that rolls back or skips a batch loses its NaNs again, so
a bisection could miss them.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from treevault.analysis.batches import batch_size, batches, grouped, is_inexact, numbers, read
from treevault.analysis.places import values_with_paths
from treevault.analysis.results import LeafStats, Nonfinite, Onset
from treevault.analysis.statistics import leaf_stats, scalar_figures, survey
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import InvalidInput, NotFound, Unsupported
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store, every_item
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import NDArray, dtype_name, numpy_dtype
from treevault_schemas.tree.nodes import Tree, form_of
from treevault_schemas.tree.paths import locate
from treevault_schemas.tree.scalars import Value

_REMEMBERED = 250_000
_PLACEHOLDER = re.compile(
    r"(?<![a-z])(best|worst|kth|min|max|low|high|loss|score|metric|bound|limit|clip|threshold)",
    re.IGNORECASE,
)
"""The names of arrays of one number that may start as an infinity. A weight may not."""
_LARGEST_POINTER = 1024


class _Count(NamedTuple):
    nan: int = 0
    inf: int = 0
    mask: bool = False
    """A mask holds zeros and -inf, and nothing else."""


_Seen = dict[str, _Count]
_Found = list[tuple[str, Tree, _Count]]


def search(store: Store, run: str, strict: bool, after: int | None, path: str) -> Nonfinite | None:
    checkpoints = every_item(partial(store.checkpoints, run))
    start = 0 if after is None else sum(each.step <= after for each in checkpoints)
    first_leaf, leaves = _first_leaves(store, checkpoints, start, strict, path)
    first_metric, metrics = _first_metrics(checkpoints, start, strict)
    if first_leaf is None:
        # A run that is mistyped, or was renamed meanwhile, is an error and not a run without NaNs.
        store.checkpoint(Ref(run))
    first = min(filter(None, [first_leaf, first_metric]), key=lambda at: at.step, default=None)
    if first is None:
        return None
    return Nonfinite(
        first.ref, first.step, first.previous_step, leaves, metrics, first_leaf, first_metric
    )


def _onset(checkpoints: list[Checkpoint], number: int) -> Onset:
    previous = checkpoints[number - 1].step if number else None
    return Onset(checkpoints[number].ref, checkpoints[number].step, previous)


def _first_metrics(
    checkpoints: list[Checkpoint], start: int, strict: bool
) -> tuple[Onset | None, dict[str, float]]:
    placeholders = {} if strict else _placeholders(checkpoints)
    for number, checkpoint in enumerate(checkpoints[start:], start):
        if metrics := {
            name: value
            for name, value in checkpoint.metrics.items()
            if not math.isfinite(value) and checkpoint.step >= placeholders.get(name, 0)
        }:
            return _onset(checkpoints, number), metrics
    return None, {}


def _first_leaves(
    store: Store, checkpoints: list[Checkpoint], start: int, strict: bool, path: str
) -> tuple[Onset | None, tuple[LeafStats, ...]]:
    seen: _Seen = {}
    in_files: dict[str, _Found] = {}
    excused: dict[str, int] | None = {} if strict else None
    # The first checkpoint shows which infinities are on purpose, and the one before `start` shows
    # which of those are left.
    needed = [
        n for n in range(len(checkpoints)) if n >= start or (n in (0, start - 1) and not strict)
    ]
    with progress("Searching for NaNs", sum(checkpoints[n].nbytes for n in needed)) as advance:
        for number in needed:
            ref = Ref(checkpoints[number].run, checkpoints[number].step)
            # Retention may have removed the checkpoint since it was listed.
            with collector_paused(), suppress(NotFound), Reader(store, ref) as reader:
                found = _nonfinite_leaves(reader, path, seen)
                found += [] if path else _nonfinite_in_files(reader, in_files)
                if excused is None:
                    excused = _excused(found, is_searched=number >= start)
                new = [
                    (at, leaf, n) for at, leaf, n in found if n.nan or n.inf > excused.get(at, 0)
                ]
                if new and number >= start:
                    stored = leaf_stats(reader, [n[:2] for n in new if type(n[1]) is not LeafStats])
                    stats = [*stored, *(leaf for _, leaf, _ in new if type(leaf) is LeafStats)]
                    pairs = zip(stats, new, strict=True)
                    leaves = (replace(one, nan=n.nan, inf=n.inf) for one, (_, _, n) in pairs)
                    return _onset(checkpoints, number), tuple(leaves)
                excused = {at: min(count.inf, excused.get(at, 0)) for at, _, count in found}
            advance(checkpoints[number].nbytes)
    return None, ()


def _placeholders(checkpoints: list[Checkpoint]) -> dict[str, int]:
    """Find the metrics that start as an infinity, and the step at which each turns finite.

    A metric that never turns finite is no placeholder, since retention may have removed the steps
    before it diverged.
    """
    first = checkpoints[0].metrics if checkpoints else {}
    ends = {}
    for name in [name for name, value in first.items() if math.isinf(value)]:
        values = ((each.step, each.metrics.get(name, math.inf)) for each in checkpoints)
        ends[name] = next((step for step, value in values if not math.isinf(value)), 0)
    return ends


def _nonfinite_leaves(reader: Reader, path: str, seen: _Seen) -> _Found:
    """Count each leaf's NaNs and Infs. An array is read only if `seen` lacks its hash."""
    place, tree = locate(reader.content.tree, path)
    places = values_with_paths(tree, place)
    by_rank = reader.content.by_rank  # The tree has only rank 0's buffers.
    places += [
        (at, own)
        for at, leaf in places
        if type(leaf) is Array and leaf in by_rank
        for own in dict.fromkeys(by_rank[leaf])
        if not own.same_bytes(leaf)
    ]
    stored = [(at, leaf) for at, leaf in places if type(leaf) is Array]
    if opaque := [(at, str(leaf.form)) for at, leaf in stored if leaf.form.dtype.startswith("V")]:
        raise Unsupported.at_each(
            f"{reader.checkpoint.ref} holds raw bytes, as NumPy writes bfloat16 to an npz, which "
            "could hide a NaN. Save them in their real dtype, or search another path=. They are",
            opaque,
        )
    keys = {a: _key(a) for _, a in stored if is_inexact(a.form) or a.form.dtype.startswith("{")}
    if len(seen) > _REMEMBERED:
        for key in seen.keys() - keys.values():
            del seen[key]
    unseen = {key: array for array, key in keys.items() if key not in seen}
    for dtype, arrays in grouped(list(unseen.values()), lambda array: array.form.dtype).items():
        counts = (_count_records if dtype.startswith("{") else _count_numbers)(reader, arrays)
        seen.update(zip([keys[array] for array in arrays], counts, strict=True))
    leaves = []
    for path, leaf in places:
        if type(leaf) is not Array:
            count = _count_scalar(leaf)
        else:
            count = seen[keys[leaf]] if leaf in keys else _Count()
        if count.nan or count.inf:
            leaves.append((path, leaf, count))
    return leaves


def _nonfinite_in_files(reader: Reader, seen: dict[str, _Found]) -> _Found:
    """Search the safetensors beside the tree. A LeafStats stands in place of each tensor."""
    files = reader.content.files
    keys = {name: name + _key(files[name]) for name in files if name.endswith(".safetensors")}
    for name, key in keys.items():
        try:
            seen[key] = seen[key] if key in seen else list(_count_file(reader, name))
        except InvalidInput as error:
            seen[key] = []
            if files[name].form.nbytes > _LARGEST_POINTER:  # Git LFS's pointers hold no weights.
                raise Unsupported(f"cannot search {name}: {error}; search a path=") from None
    return [each for key in keys.values() for each in seen[key]]


def _count_file(reader: Reader, name: str) -> Iterator[tuple[str, LeafStats, _Count]]:
    # The file formats would slow every `import treevault`.
    from treevault.analysis.file_tensors import PIECE, read_bytes, tensors_in

    for key, (start, end, _, form) in tensors_in(reader, name).items():
        nan, inf, mask = 0, 0, True
        for at in range(start, end, PIECE) if is_inexact(form) else ():
            stored = read_bytes(reader, name, at, min(PIECE, end - at))
            values = numbers(stored.view(numpy_dtype(form.dtype)), form.dtype)
            if not np.isfinite(values).all():
                nan, inf = nan + int(np.isnan(values).sum()), inf + int(np.isinf(values).sum())
            mask = mask and bool(((values == 0) | (values == -np.inf)).all())
        if nan or inf:
            path = f"{name}: {key}"
            yield path, LeafStats(path, form.dtype, form.shape), _Count(nan, inf, mask)


def _count_numbers(reader: Reader, arrays: list[Array]) -> Iterator[_Count]:
    found = survey(reader, arrays, lambda _: None)
    masks = (found.inf == found.negative_inf) & (found.low == 0) & (found.high == 0)
    return map(_Count, found.nan.tolist(), found.inf.tolist(), masks.tolist())


def _count_records(reader: Reader, arrays: list[Array]) -> Iterator[_Count]:
    def fields(values: NDArray) -> Iterator[NDArray]:
        for name in values.dtype.names or ():
            yield from fields(values[name])
        if is_inexact(Form(dtype_name(values.dtype), ())):
            yield values

    for array in arrays:
        nan = inf = 0
        for batch in batches([array], batch_size(array.form.dtype)):
            for field in fields(read(reader, [array], batch, array.form.dtype)):
                nan, inf = nan + int(np.isnan(field).sum()), inf + int(np.isinf(field).sum())
        yield _Count(nan, inf)


def _count_scalar(value: Tree) -> _Count:
    """Count in a number, or in the numbers of a value such as a set or a Decimal."""
    if type(value) is Value and value.type == "decimal.Decimal":
        return _Count(str(value.data).count("NaN"), str(value.data).count("Inf"))
    if type(value) is Value:
        return _count_scalar(value.data)
    if type(value) is tuple:
        counts = list(map(_count_scalar, value))
        return _Count(sum(count.nan for count in counts), sum(count.inf for count in counts))
    return _Count(*scalar_figures(value)[:2])


def _excused(found: _Found, is_searched: bool) -> dict[str, int]:
    """Count the infinities that a run's first checkpoint has on purpose: in a mask, or in a single
    number such as `best_loss`. A search that starts after that checkpoint excuses them all."""

    def on_purpose(path: str, leaf: Tree) -> bool:
        form = leaf if type(leaf) is LeafStats else form_of(leaf)
        return form is None or (math.prod(form.shape) == 1 and bool(_PLACEHOLDER.search(path)))

    return {at: n.inf for at, leaf, n in found if not is_searched or n.mask or on_purpose(at, leaf)}


def _key(array: Array) -> str:
    return hash_of(f"{array.form.dtype} {array.fingerprint()}".encode())
