"""The methods of a vault that read a checkpoint."""

from functools import cached_property
from typing import Any
from weakref import WeakSet

from treevault.loading.inspection import Inspection
from treevault.loading.lazy import OpenCheckpoint
from treevault.loading.load import load, load_lazily
from treevault.loading.options import (
    Extra,
    FrameworkName,
    Missing,
    Options,
    Rename,
    Transform,
    Unknown,
)
from treevault.transfer.files import Files
from treevault.vault.handle import Handle
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.paths import TreePath, path_text


class Loads(Handle):
    def load(
        self,
        ref: str | Checkpoint,
        *,
        path: TreePath = "",
        like: Any = None,
        into: Any = None,
        lazy: bool = False,
        framework: FrameworkName | None = None,
        device: Any = None,
        missing: Missing = "error",
        extra: Extra = "error",
        cast: bool = False,
        rename: Rename | None = None,
        transform: Transform | None = None,
        unknown: Unknown = "error",
        process_group: Any = None,
    ) -> Any:
        """Load the tree that was saved, verifying every byte that is read.

        Args:
            ref: The checkpoint, such as "gpt2@400", "gpt2@prod", or "gpt2" for the latest.
            path: The subtree to load, such as "model.layers". A template is then for that subtree.
            like: A template. The result is a new tree with its classes, dtypes and shardings.
            into: A live tree to fill where it is. It may hold `treevault.attrs.track` markers.
            lazy: Read no array, and give a `LazyArray` for each. The checkpoint stays readable
                until they are all dropped or the vault is closed. Unknown classes become `Opaque`.
            framework: Give all plain arrays as this framework's.
            device: Where new torch and JAX arrays go. By default a tensor returns to its GPU.
            missing: For paths that only the template has: "keep" them, or fill them with "zeros".
            extra: "ignore" leaves out the paths that only the checkpoint has.
            cast: Convert arrays to the template's dtypes.
            rename: From saved names to the template's: a dict of key prefixes, or a function of
                the path. None drops what was saved there.
            transform: A function `(path, saved, target)` that is called for each array `target` of
                the template. `saved` is the lazy tree. It returns the values for that array, or
                None to load it as usual.
            unknown: "opaque" gives an `Opaque` for each class that the program lacks.
            process_group: Makes the call collective over this torch group. Each rank's template
                may hold a part of the tree, and together they must account for all of it.

        Returns:
            The tree. With `into` that is the same tree, unless its root cannot change in place.

        Raises:
            NotFound: There is no such run, step or tag.
            PathNotFound: The checkpoint has no such path.
            TreeMismatch: The checkpoint does not fit the template. The error lists every place.
            UnknownType: The tree has a class that is neither registered nor in the template.
            Damaged: Stored bytes are gone or fail their hash.

        >>> vault.load("gpt2")["step"]
        400
        >>> weights = {"w": np.zeros((2, 3), "float32")}
        >>> vault.load("gpt2@100", path="model", into=weights)["w"][0]
        array([100., 100., 100.], dtype=float32)
        """
        options = Options(framework, device, missing, extra, cast, rename, unknown, transform)
        found, path = self._ref(ref), path_text(path)
        if not lazy:
            timeout = self.rank_timeout
            return load(self.store, found, path, like, into, options, timeout, process_group)
        if any(given is not None for given in (like, into, transform, process_group)):
            raise InvalidInput(
                "lazy=True takes no template and no process_group; to fill a template from the "
                "lazy tree, pass transform= without lazy="
            )
        opened, tree = load_lazily(self.store, found, path, options)
        self._lazy_checkpoints.add(opened)
        return tree

    def files(self, ref: str | Checkpoint) -> Files:
        """Give the files that were saved beside a checkpoint's tree.

        Args:
            ref: The checkpoint.

        Returns:
            A mapping from names to bytes, which reads a file when it is asked for. It also has
            `sizes`, and `stream(name)` for large files.

        Raises:
            NotFound: There is no such checkpoint.

        >>> saved = vault.save("tuned", {}, files={"config.json": b"{}"})
        >>> vault.files(saved)["config.json"]
        b'{}'
        """
        return Files(self.store, self._ref(ref))

    def inspect(self, ref: str | Checkpoint) -> Inspection:
        """Give the paths, dtypes and shapes of a checkpoint, without reading an array.

        Args:
            ref: The checkpoint.

        Returns:
            An object with the `checkpoint`, its `leaves` by path and its `treespec`.

        Raises:
            NotFound: There is no such checkpoint.

        >>> vault.inspect("gpt2").leaves["['model']['w']"].shape
        (2, 3)
        """
        manifest = self.store.manifest(self._ref(ref))
        return Inspection(manifest.checkpoint, manifest.content)

    def close(self) -> None:
        """Finish the asynchronous save, end the leases of lazy trees, and close the store.

        Raises:
            TreevaultError: The asynchronous save has failed, and nobody has seen that failure.

        >>> vault.close()
        """
        self._background.wait()  # That save may be reading a lazy tree.
        for opened in list(self._lazy_checkpoints):
            opened.close("their vault was closed")
        super().close()

    @cached_property
    def _lazy_checkpoints(self) -> WeakSet[OpenCheckpoint]:
        return WeakSet()
