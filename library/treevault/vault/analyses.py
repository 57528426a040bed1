"""The methods of a vault that compare, measure and average checkpoints."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from treevault.analysis import Diff, LeafStats, Nonfinite
from treevault.saving.labels import commit_for
from treevault.vault.handle import Handle
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.paths import TreePath, path_text


class Analyses(Handle):
    def diff(
        self,
        a: str | Checkpoint,
        b: Any,
        *,
        path: TreePath = "",
        path_b: TreePath | None = None,
        layers: bool = False,
    ) -> Diff:
        """Find what differs from a checkpoint to another, or to a tree in this process.

        Leaves with equal hashes are not read.

        Args:
            a: The checkpoint to compare from.
            b: The checkpoint to compare to, or any tree that `save` takes. Of a sharded array, each
                rank compares the part that it holds.
            path: Compare only this subtree. A live tree stands for this subtree, as in `load`.
            path_b: The subtree of `b`, if it is not at `path`.
            layers: Also measure how far each layer moved.

        Returns:
            The leaves and files that differ, and by how much.

        Raises:
            NotFound: A checkpoint does not exist.
            PathNotFound: A checkpoint has nothing at its path.

        >>> vault.diff("gpt2@100", "gpt2@400", path="['model']").changes[0].max_abs
        300.0
        >>> vault.diff("gpt2@400", {"w": np.full((2, 3), 400, "float32")}, path="['model']").same
        True
        """
        if not isinstance(b, str | Checkpoint):
            from treevault.analysis.live import compare_live

            paths = path_text(path), path_text(path_b)
            return compare_live(self.store, self._ref(a), b, *paths, layers)
        other = None if path_b is None else path_text(path_b)
        return self._analyses.diff(self._ref(a), self._ref(b), path_text(path), layers, other)

    def stats(self, ref: str | Checkpoint, *, path: TreePath = "") -> list[LeafStats]:
        """Measure each leaf's range, mean, standard deviation and histogram, and count its NaNs.

        Args:
            ref: The checkpoint to read.
            path: Measure only this subtree.

        Returns:
            One entry for each leaf, in the order of the tree.

        Raises:
            NotFound: The checkpoint does not exist.
            PathNotFound: The checkpoint has nothing at `path`.

        >>> vault.stats("gpt2@100", path="['model']")[0].mean
        100.0
        """
        return self._analyses.stats(self._ref(ref), path_text(path))

    def first_nonfinite(
        self, run: str, *, strict: bool = False, after: int | None = None, path: TreePath = ""
    ) -> Nonfinite | None:
        """Find a run's first leaves, and its first metrics, that hold a NaN or an Inf.

        Args:
            run: The run to search.
            strict: Also count masks, and placeholders such as `best_loss=inf`.
            after: Search only the steps above this one.
            path: Search only this subtree of each checkpoint, beside the metrics.

        Returns:
            The leaves and the metrics, each with their step, or None if the run has neither.

        Raises:
            NotFound: The run does not exist.
            Unsupported: An array holds raw bytes, whose values cannot be known.

        >>> _ = vault.save("gpt2", {"w": np.array([np.nan])}, step=500)
        >>> found = vault.first_nonfinite("gpt2")
        >>> found.first_leaf.step, found.leaves[0].path, found.first_metric
        (500, "['w']", None)
        """
        if not isinstance(after, int | None):
            raise InvalidInput(f"after is a step, such as 400, not {after!r:.80}")
        return self._analyses.first_nonfinite(self._run(run), strict, after, path_text(path))

    def average(
        self,
        refs: Iterable[str | Checkpoint],
        run: str,
        *,
        path: TreePath = "",
        weights: Sequence[float] | None = None,
        exclude_files: str | Sequence[str] = (),
        step: Any = None,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
        tags: Iterable[str] = (),
        overwrite: bool = False,
        force: bool = False,
        parent: str | Checkpoint | None = None,
    ) -> Checkpoint:
        """Save the mean of several checkpoints as a new one.

        Floating-point arrays are averaged, also in safetensors files beside the tree. Counters,
        the states of random generators and plain values come from the last checkpoint.

        Args:
            refs: The checkpoints to average.
            run: The run to save the mean in.
            path: Average only this subtree, which becomes the whole tree of the result.
            weights: One number for each checkpoint. They are divided by their sum.
            exclude_files: Shell patterns of files to leave out, such as "onnx/*".
            step, metrics, meta, tags, overwrite, force, parent: As for `save`.

        Returns:
            The new checkpoint, which has the sources as its parents.

        Raises:
            TreeMismatch: Something that cannot be averaged differs, such as an array of integers
                or a config. Nothing is saved.

        >>> mean = vault.average(["gpt2@100", "gpt2@200"], "soup", path="['model']", weights=[1, 3])
        >>> float(vault.load(mean.ref)["w"][0, 0])
        175.0
        """
        parent = None if parent is None else str(self._ref(parent))
        commit = commit_for(self._run(run), step, metrics, meta, tags, overwrite, force, parent)
        patterns = [exclude_files] if isinstance(exclude_files, str) else exclude_files
        sources = self._refs(refs)
        return self._analyses.average(
            sources, commit, self.compress, path_text(path), weights, patterns
        )
