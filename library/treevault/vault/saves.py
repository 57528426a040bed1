"""The methods of a vault that save a tree, or add files to a checkpoint."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from treevault.saving.labels import commit_or_refusal
from treevault.saving.prepare import prepare
from treevault.saving.save import save
from treevault.transfer.files import GivenFiles, add_files, list_files
from treevault.vault.handle import Handle
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.runs.checkpoints import Checkpoint


class Saves(Handle):
    def save(
        self,
        run: str,
        tree: Any,
        *,
        step: Any = None,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        files: GivenFiles | None = None,
        parent: str | Checkpoint | None = None,
        overwrite: bool | Checkpoint = False,
        force: bool = False,
        dtype: Any = None,
        process_group: Any = None,
    ) -> Checkpoint:
        """Save a tree as a checkpoint of a run, and return once the checkpoint is durable.

        Args:
            run: The run's name. The first save makes the run.
            tree: Arrays and plain values in any containers, and objects marked with `track`.
            step: A whole number, or a 0-d array. By default, the run's highest step plus one.
            metrics: Numbers or 0-d arrays by name, for curves, `run@best` and retention.
                `{"train": {"loss": x}}` is the metric "train/loss".
            meta: Plain data by name, such as the settings of the run.
            tags: Tags to move to this checkpoint.
            files: Files to keep beside the tree: a folder, or a dict from names to bytes or paths.
            parent: The checkpoint that this one was made from.
            overwrite: Whether to replace other content at this step, which goes to the trash.
                A Checkpoint allows replacing that very checkpoint, and no other.
            force: Let `overwrite` replace a step that has a tag.
            dtype: Cast floating-point arrays to bfloat16, float16, float32 or float64, given by
                name or as a framework's dtype. Quantized tensors are not cast, nor are an
                optimizer's counters and rates.
            process_group: A `torch.distributed` group, all of whose ranks make this call. The
                checkpoint is the union of their trees and labels, with the files of the group's
                rank 0. A metric that several ranks give has the lowest rank's value. By default
                the whole job saves a tree with sharded or `PerRank` leaves, and this process
                alone saves any other tree.

        Returns:
            The new checkpoint, or the existing one if the step has this very content.

        Raises:
            Unsupported: The tree holds something that could not be restored exactly.
            Conflict: The step has other content, and `overwrite` does not allow replacing it.
            TreeMismatch: Ranks gave different values for one path, or a different run or step.
            Unavailable: The store cannot be reached, or a rank did not come in `rank_timeout`.
            StorageFull: There is no room. Earlier checkpoints are intact.

        >>> tree = {"w": np.ones(3), "epoch": 2}
        >>> vault.save("mlp", tree, step=100, metrics={"loss": 0.5}, tags=["warm"]).ref
        'mlp@100'
        """
        commit, refusal = commit_or_refusal(
            run, step, metrics, meta, tags, overwrite, force, parent
        )
        self._background.wait()
        with collector_paused():
            prepared = prepare(tree, files, dtype, refusal, process_group, self.rank_timeout)
            with self._background.reporting(prepared):
                return save(self.store, prepared, commit, self.compress)

    def save_async(
        self,
        run: str,
        tree: Any,
        *,
        step: Any = None,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        files: GivenFiles | None = None,
        parent: str | Checkpoint | None = None,
        overwrite: bool | Checkpoint = False,
        force: bool = False,
        dtype: Any = None,
        process_group: Any = None,
    ) -> Future[Checkpoint]:
        """Copy a tree to host memory, and save the copy in the background.

        The call first waits for the previous background save. Once it returns, the program may
        change the tree. If ranks save together without `step`, it also waits for all to call.

        Args:
            run: The run's name.
            tree: The tree to save.
            step: As for `save`, like all the arguments that follow.
            metrics: Numbers by name.
            meta: Plain data by name.
            tags: Tags to move to this checkpoint.
            files: Files to keep beside the tree. They are read before the call returns.
            parent: The checkpoint that this one was made from.
            overwrite: Whether to replace other content at this step.
            force: Let `overwrite` replace a step that has a tag.
            dtype: The dtype to cast floating-point arrays to, in the background.
            process_group: The ranks that make this call together.

        Returns:
            A future of the checkpoint, or of any error that `save` would raise.

        Raises:
            Unsupported: The tree holds something that could not be restored exactly.
            TreevaultError: The previous background save failed, and its future was never asked.

        >>> pending = vault.save_async("mlp", {"w": np.ones(3)}, step=200)
        >>> pending.result().ref
        'mlp@200'
        """
        commit, refusal = commit_or_refusal(
            run, step, metrics, meta, tags, overwrite, force, parent
        )
        return self._background.start(
            commit,
            partial(prepare, tree, files, dtype, refusal, process_group, self.rank_timeout),
            partial(save, self.store, commit=commit, compress=self.compress, in_background=True),
        )

    def add_files(
        self,
        ref: str | Checkpoint,
        files: GivenFiles,
        *,
        overwrite: bool = False,
        force: bool = False,
    ) -> Checkpoint:
        """Put more files beside a checkpoint's tree.

        Args:
            ref: The checkpoint.
            files: A folder, or a dict from names to bytes or paths.
            overwrite: Whether to replace a file that has other bytes.
            force: Let `overwrite` change a checkpoint that has a tag.

        Returns:
            The checkpoint with its new id.

        Raises:
            NotFound: There is no such checkpoint.
            Conflict: A file of that name has other bytes, and `overwrite` does not allow it.

        >>> _ = vault.add_files(vault.save("mlp", {}), {"config.json": b"{}"})
        >>> list(vault.files("mlp"))
        ['config.json']
        """
        listed = list_files(files)
        return add_files(self.store, self._ref(ref), listed, self.compress, overwrite, force)
