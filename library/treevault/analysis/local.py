"""The four analyses, worked out in this process from a store's bytes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from treevault.analysis.averaging import averaged, check_count, with_sources
from treevault.analysis.differences import compare
from treevault.analysis.layers import measure_layers
from treevault.analysis.nonfinite import search
from treevault.analysis.places import values_with_paths
from treevault.analysis.results import Change, Diff, Layer, LeafStats, Nonfinite
from treevault.analysis.statistics import leaf_stats
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault_schemas.errors import TooLarge
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.paths import locate, select

_MAX_AVERAGED_LEAVES = 5_000_000
"""The limit counts the leaves of all the checkpoints, whose trees are in memory together."""


@dataclass(frozen=True)
class LocalAnalyses:
    store: Store

    def diff(self, a: Ref, b: Ref, path: str = "", layers: bool = False) -> Diff:
        """Find what differs from `a` to `b`, in the whole tree or below `path`.

        With `layers`, also say how far each layer moved, which reads its unchanged arrays too.
        """
        with self._pair(a, b, path) as (before, after):
            return compare(before, after, path, layers)

    def layers(self, a: Ref, b: Ref, changes: Sequence[Change]) -> tuple[Layer, ...]:
        """Say how far each layer moved, given the changes of the whole tree from `a` to `b`."""
        with self._pair(a, b, "") as (before, after):
            return measure_layers(before, before.content.tree, after.content.tree, "", changes)

    def stats(self, ref: Ref, path: str = "") -> list[LeafStats]:
        """Describe the values of each leaf and Zero, in the whole tree or below `path`."""
        with Reader(self.store, ref) as reader:
            place, tree = locate(reader.content.tree, path)
            return leaf_stats(reader, values_with_paths(tree, place))

    def first_nonfinite(self, run: str, strict: bool = False) -> Nonfinite | None:
        """Find the lowest step that holds a NaN or an Inf, in its tree or its metrics.

        Unless `strict`, masks and placeholders such as `best_loss=inf` that the run's first
        checkpoint already has do not count.
        """
        return search(self.store, run, strict)

    def average(
        self, refs: Sequence[Ref], commit: Commit, compress: bool = False, upload: str | None = None
    ) -> Checkpoint:
        """Save the mean of the floating-point arrays of `refs`. All else comes from the last one.

        A call that is repeated with one `upload` id makes one checkpoint.
        """
        check_count(len(refs))
        with ExitStack() as exits:
            readers, leaves = [], 0
            for ref in refs:
                readers.append(exits.enter_context(Reader(self.store, ref)))
                leaves += len(readers[-1].content.leaves)
                if leaves > _MAX_AVERAGED_LEAVES:
                    raise TooLarge(
                        f"these checkpoints have over {_MAX_AVERAGED_LEAVES} leaves together"
                    )
            writer = exits.enter_context(
                Writer(self.store, upload, run=commit.run, compress=compress)
            )
            commit = with_sources(commit, [reader.checkpoint for reader in readers])
            return writer.commit(commit, averaged(readers, writer))

    @contextmanager
    def _pair(self, a: Ref, b: Ref, path: str) -> Iterator[tuple[Reader, Reader]]:
        """Open two checkpoints that both have `path`."""
        with Reader(self.store, a) as before, Reader(self.store, b) as after:
            for reader in before, after:
                select(reader.content.tree, path)
            yield before, after
