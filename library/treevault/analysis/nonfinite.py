"""The first checkpoint of a run with a NaN or an Inf in its tree or its metrics.

Every checkpoint up to that one is looked at: a job that rolls back or skips a batch loses its NaNs
again, so a bisection could miss them.
"""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from treevault.analysis.batches import grouped, is_inexact
from treevault.analysis.places import values_with_paths
from treevault.analysis.results import Nonfinite
from treevault.analysis.statistics import leaf_stats, scalar_figures, survey
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store, every_item
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Tree, form_of

_REMEMBERED = 250_000


class _Count(NamedTuple):
    nan: int = 0
    inf: int = 0
    mask: bool = False
    """A mask holds zeros and -inf, and nothing else."""


_Seen = dict[str, _Count]


def search(store: Store, run: str, strict: bool) -> Nonfinite | None:
    checkpoints = every_item(partial(store.checkpoints, run))
    seen: _Seen = {}
    excused: dict[str, int] = {}
    previous = None
    placeholders = {} if strict else _placeholders(checkpoints)
    with progress(f"Searching {run}", sum(each.nbytes for each in checkpoints)) as advance:
        for number, checkpoint in enumerate(checkpoints):
            # Retention may have removed it since it was listed.
            with suppress(NotFound), Reader(store, Ref(run, checkpoint.step)) as reader:
                found = _nonfinite_leaves(reader, seen)
                if previous is None and not strict:
                    excused = _excused(store, found, checkpoints[number + 1 :])
                new = [
                    (path, leaf) for path, leaf, n in found if n.nan or n.inf > excused.get(path, 0)
                ]
                metrics = {
                    name: value
                    for name, value in checkpoint.metrics.items()
                    if not math.isfinite(value) and checkpoint.step >= placeholders.get(name, 0)
                }
                if new or metrics:
                    leaves = tuple(leaf_stats(reader, new))
                    return Nonfinite(checkpoint.ref, checkpoint.step, previous, leaves, metrics)
                excused = {path: count.inf for path, _, count in found}
                previous = checkpoint.step
            advance(checkpoint.nbytes)
    # A run that is mistyped, or was renamed meanwhile, is an error and not a run without NaNs.
    store.checkpoint(Ref(run))
    return None


def _placeholders(checkpoints: list[Checkpoint]) -> dict[str, int]:
    """Find the metrics that start as an infinity, and the step at which each turns finite.

    One that never does is no placeholder: retention may have removed the steps before it diverged.
    """
    first = checkpoints[0].metrics if checkpoints else {}
    ends = {}
    for name in [name for name, value in first.items() if math.isinf(value)]:
        values = ((each.step, each.metrics.get(name, math.inf)) for each in checkpoints)
        ends[name] = next((step for step, value in values if not math.isinf(value)), 0)
    return ends


def _nonfinite_leaves(reader: Reader, seen: _Seen) -> list[tuple[str, Tree, _Count]]:
    """Only arrays with hashes that are not in `seen` are read, and are then added to it."""
    keys = {array: _key(array) for array in reader.content.arrays if is_inexact(array.form)}
    if len(seen) > _REMEMBERED:
        for key in seen.keys() - keys.values():
            del seen[key]
    unseen = {key: array for array, key in keys.items() if key not in seen}
    for arrays in grouped(list(unseen.values()), lambda array: array.form.dtype).values():
        found = survey(reader, arrays, lambda _: None)
        masks = (found.inf == found.negative_inf) & (found.low == 0) & (found.high == 0)
        counts = map(_Count, found.nan.tolist(), found.inf.tolist(), masks.tolist())
        seen.update(zip([keys[array] for array in arrays], counts, strict=True))
    leaves = []
    for path, leaf in values_with_paths(reader.content.tree):
        if type(leaf) is not Array:
            count = _Count(*scalar_figures(leaf)[:2])
        else:
            count = seen[keys[leaf]] if leaf in keys else _Count()
        if count.nan or count.inf:
            leaves.append((path, leaf, count))
    return leaves


def _excused(
    store: Store, found: list[tuple[str, Tree, _Count]], later: list[Checkpoint]
) -> dict[str, int]:
    """Count the infinities that a run's first checkpoint has on purpose: in a single number such
    as `best_loss`, a mask, or an array that the next checkpoint has unchanged."""
    following: dict[str, Tree] = {}
    if found and later:
        with suppress(NotFound):
            tree = store.manifest(Ref(later[0].run, later[0].step)).content.tree
            following = dict(values_with_paths(tree))

    def on_purpose(path: str, leaf: Tree, count: _Count) -> bool:
        form, after = form_of(leaf), following.get(path)
        if form is None or math.prod(form.shape) == 1 or count.mask:
            return True
        return type(after) is Array and after.same_bytes(leaf)

    return {path: count.inf for path, leaf, count in found if on_purpose(path, leaf, count)}


def _key(array: Array) -> str:
    return hash_of(f"{array.form.dtype} {array.fingerprint()}".encode())
