"""The four analyses, worked out in this process from a store's bytes."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from treevault.analysis.differences import compare
from treevault.analysis.layers import measure_layers
from treevault.analysis.nonfinite import search
from treevault.analysis.places import values_with_paths
from treevault.analysis.results import Change, Diff, Layer, LeafStats, Nonfinite
from treevault.analysis.statistics import leaf_stats
from treevault.transfer.reader import Reader
from treevault.transfer.writer import Writer
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import TooLarge
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.paths import locate, select

_MAX_AVERAGED_LEAVES = 5_000_000
"""The limit counts the leaves of all the checkpoints, whose trees are in memory together."""


@dataclass(frozen=True)
class LocalAnalyses:
    """The methods are documented on `Vault`, which calls them."""

    store: Store

    @collector_paused()
    def diff(
        self, a: Ref, b: Ref, path: str = "", layers: bool = False, path_b: str | None = None
    ) -> Diff:
        with Reader(self.store, a) as before, Reader(self.store, b) as after:
            return compare(before, after, path, path if path_b is None else path_b, layers)

    def layers(
        self, a: Ref, b: Ref, changes: Sequence[Change], path: str = "", path_b: str | None = None
    ) -> tuple[Layer, ...]:
        """Say how far each layer moved, given the changes that `diff` found for these paths."""
        with Reader(self.store, a) as before, Reader(self.store, b) as after:
            place, second = locate(after.content.tree, path if path_b is None else path_b)
            return measure_layers(before, select(before.content.tree, path), second, place, changes)

    @collector_paused()
    def stats(self, ref: Ref, path: str = "") -> list[LeafStats]:
        with Reader(self.store, ref) as reader:
            place, tree = locate(reader.content.tree, path)
            return leaf_stats(reader, values_with_paths(tree, place))

    def first_nonfinite(
        self, run: str, strict: bool = False, after: int | None = None, path: str = ""
    ) -> Nonfinite | None:
        return search(self.store, run, strict, after, path)

    def average(
        self,
        refs: Sequence[Ref],
        commit: Commit,
        compress: bool = False,
        path: str = "",
        weights: Sequence[float] | None = None,
        exclude_files: Sequence[str] = (),
        upload: str | None = None,
    ) -> Checkpoint:
        """Calls that are repeated with one `upload` id make one checkpoint."""
        # Averaging needs the file formats, which would slow every `import treevault`.
        from treevault.analysis.averaging.averaged_tree import averaged, with_sources
        from treevault.analysis.averaging.mean import check_weights

        weights = check_weights(len(refs), weights)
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
            content = averaged(readers, writer, path, weights, exclude_files)
            return writer.commit(with_sources(commit, readers, path), content)
