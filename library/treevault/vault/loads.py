"""The methods of a vault that read a checkpoint."""

from typing import TYPE_CHECKING, Any, Unpack

from treevault.loading.inspection import Inspection
from treevault.loading.load import load
from treevault.loading.options import LoadOptions, Options
from treevault.transfer.files import Files

if TYPE_CHECKING:
    pass

from treevault.vault.handle import Handle


class Loads(Handle):
    def load(
        self,
        ref: str,
        *,
        path: str = "",
        like: Any = None,
        into: Any = None,
        process_group: Any = None,
        **options: Unpack[LoadOptions],
    ) -> Any:
        """Load the tree that was saved, or its subtree at `path`.

        `like` gives classes, functions, dtypes and shardings for a new tree. `into` is filled where
        it is, and returned. `missing`, `extra`, `cast` and `rename` say how either may differ.
        `process_group` makes the call collective: each rank's template may hold a part of the tree.
        """
        return load(
            self.store,
            self._ref(ref),
            path,
            like,
            into,
            Options(**options),
            self.rank_timeout,
            process_group,
        )

    def files(self, ref: str) -> Files:
        """The files beside the checkpoint's tree: a mapping from names to bytes."""
        return Files(self.store, self._ref(ref))

    def inspect(self, ref: str) -> Inspection:
        """The paths, dtypes and shapes of a checkpoint, without reading an array."""
        manifest = self.store.manifest(self._ref(ref))
        return Inspection(manifest.checkpoint, manifest.content)
