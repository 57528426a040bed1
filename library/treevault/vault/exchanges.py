"""The methods of a vault that import and export other tools' files."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from treevault.saving.labels import commit_for
from treevault.transfer.files import GivenFiles, list_files
from treevault.transfer.reader import Reader
from treevault.vault.handle import Handle, Location
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.paths import TreePath, path_text

ExportFormat = Literal[
    "model", "dcp", "orbax", "torch", "flax", "safetensors", "npz", "json", "msgpack"
]


class Exchanges(Handle):
    def import_file(
        self,
        file: Location,
        run: str,
        *,
        steps: bool = True,
        files: GivenFiles | None = None,
        step: Any = None,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        overwrite: bool = False,
        force: bool = False,
        parent: str | Checkpoint | None = None,
    ) -> Checkpoint:
        """Save another tool's file, its checkpoint, or each new checkpoint in its folder of steps.

        Args:
            file: A local path, or an s3://, gs:// or az:// URL. It may be a model's folder, a
                checkpoint of the Trainer, Accelerate, Lightning, DeepSpeed, DCP or Orbax, or a
                safetensors, torch, npz, flax or JSON file.
            run: The run to save in.
            steps: False takes the model at the top of a folder of steps, and not the steps.
            files: More files to keep beside the tree. They replace the folder's of the same names.
            step, metrics, meta, tags, overwrite, force, parent: As for `save`. A trainer's
                checkpoint brings its own step.

        Returns:
            The new checkpoint, or the last one of a folder of steps.

        Raises:
            InvalidInput: The source is missing, unfinished or damaged.
            Unsupported: A pickle holds a class that is not on treevault's list.
            Conflict: The run has that step with other content.

        >>> np.savez("weights.npz", w=np.ones(3))
        >>> vault.import_file("weights.npz", "imported").ref
        'imported@0'
        """
        from treevault.exchange.importing import import_file

        parent = None if parent is None else str(self._ref(parent))
        commit = commit_for(self._run(run), step, metrics, meta, tags, overwrite, force, parent)
        return import_file(self.store, file, commit, self.compress, list_files(files), steps)

    def export(
        self,
        ref: str | Checkpoint,
        file: Location,
        *,
        path: TreePath = "",
        format: ExportFormat | None = None,
        dtype: Any = None,
        optimizer: bool = False,
        exclude_files: str | Sequence[str] = (),
        overwrite: bool | None = None,
    ) -> None:
        """Write a checkpoint as a file or a folder that another tool loads. It appears whole.

        Args:
            ref: The checkpoint to write.
            file: The file or folder to make.
            path: Write only this subtree. For a model's folder, it is where the weights are.
            format: Left out, the suffix of `file` decides, and a name without one is a "model"
                folder for `from_pretrained`. "dcp" and "orbax" are those tools' folders.
            dtype: Cast floating-point arrays to bfloat16, float16, float32 or float64.
            optimizer: Give an imported trainer's folder all that a resume needs.
            exclude_files: Shell patterns of stored files to leave out of a model's folder.
            overwrite: Whether to replace what is there. Left out, a file is replaced and a folder
                that is not empty is refused.

        Raises:
            Unsupported: The format cannot hold the tree, or its library would not find the weights.
            Conflict: Something is in the way at `file`.

        >>> vault.export("gpt2@400", "model.npz", path="['model']", dtype="float16")
        >>> np.load("model.npz")["w"].dtype
        dtype('float16')
        """
        from treevault.exchange.casts import cast
        from treevault.exchange.exporting import export

        patterns = [exclude_files] if isinstance(exclude_files, str) else exclude_files
        with Reader(self.store, self._ref(ref)) as reader:
            export(
                cast(reader, dtype), file, path_text(path), format, optimizer, patterns, overwrite
            )
