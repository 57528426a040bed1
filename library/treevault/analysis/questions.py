"""Each analysis, run where the blobs are: in this process, or on the server."""

import uuid
from collections.abc import Sequence
from contextlib import ExitStack

from treevault.analysis.averaging import averaged
from treevault.analysis.differences import compare
from treevault.analysis.nonfinite import search
from treevault.analysis.places import values_with_paths
from treevault.analysis.results import (
    Diff,
    LeafStats,
    Nonfinite,
    decode_diff,
    decode_nonfinite,
    decode_stats,
)
from treevault.analysis.statistics import leaf_stats
from treevault.client import Client, wire
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault_schemas.checkpoints import Checkpoint, Commit, decode_checkpoint
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.paths import locate
from treevault_schemas.refs import Ref, check_run
from treevault_schemas.store import Store

MAX_AVERAGED = 1000
_MAX_AVERAGED_LEAVES = 5_000_000
"""Over all of the checkpoints, whose manifests are in memory together."""


def diff(store: Store, a: Ref, b: Ref, path: str = "") -> Diff:
    """What differs from `a` to `b`, in the whole tree or below `path`."""
    if isinstance(store, Client):
        return decode_diff(store.ask("GET", "/v1/diff", a=str(a), b=str(b), path=path))
    with Reader(store, a) as before, Reader(store, b) as after:
        return compare(before, after, path)


def stats(store: Store, ref: Ref, path: str = "") -> list[LeafStats]:
    """The statistics of each leaf and Zero, in the whole tree or below `path`."""
    if isinstance(store, Client):
        return decode_stats(store.ask("GET", wire.checkpoint_path(ref, "stats"), path=path))
    with Reader(store, ref) as reader:
        place, tree = locate(reader.content.tree, path)
        return leaf_stats(reader, values_with_paths(tree, place))


def first_nonfinite(store: Store, run: str, strict: bool = False) -> Nonfinite | None:
    """The lowest step at which a NaN or an Inf appears, or None.

    Unless `strict`, masks and placeholders such as `best_loss=inf` that the run's first checkpoint
    already has do not count.
    """
    if isinstance(store, Client):
        route = wire.run_path(check_run(run), "nonfinite")
        return decode_nonfinite(store.ask("GET", route, strict=strict))
    return search(store, run, strict)


def average(
    store: Store,
    refs: Sequence[Ref],
    commit: Commit,
    *,
    compress: bool = False,
    upload: str | None = None,
) -> Checkpoint:
    """Save the mean of the floating-point arrays of `refs`. All else comes from the last of them.

    A call repeated with one `upload` id makes one checkpoint.
    """
    if not 1 <= len(refs) <= MAX_AVERAGED:
        raise InvalidInput(f"an average is of 1 to {MAX_AVERAGED} checkpoints, not {len(refs)}")
    if isinstance(store, Client):
        body = {
            "refs": [str(ref) for ref in refs],
            **wire.encode_labels(commit),
            "compress": compress,
        }
        route = wire.run_path(commit.run, "average")
        return decode_checkpoint(store.ask("POST", route, body, key=upload or uuid.uuid4().hex))
    with ExitStack() as exits:
        readers, leaves = [], 0
        for ref in refs:
            readers.append(exits.enter_context(Reader(store, ref)))
            leaves += len(readers[-1].content.leaves)
            if leaves > _MAX_AVERAGED_LEAVES:
                raise TooLarge(
                    f"these checkpoints have over {_MAX_AVERAGED_LEAVES} leaves together"
                )
        writer = exits.enter_context(Writer(store, upload, compress=compress))
        return writer.commit(commit, averaged(readers, writer))
