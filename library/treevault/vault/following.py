"""The methods of a vault that wait for a run's new checkpoints."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treevault.loading.follow import Follower
from treevault.loading.options import Extra, FrameworkName, Missing, Options, Rename, Unknown
from treevault.loading.watch import After, Newest, watch
from treevault.vault.handle import Handle, Location
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.paths import TreePath, path_text


class Following(Handle):
    def watch(
        self, ref: str, *, after: After = None, timeout: float | None = None
    ) -> Iterator[Checkpoint]:
        """Yield each new checkpoint of a run in commit order, or each that a tag moves to.

        Args:
            ref: A run, or a run's tag such as "gpt2@prod".
            after: The checkpoint that was seen last, or its step or ref. Those since come first.
                By default the watch begins now.
            timeout: End after this many seconds without a new checkpoint. By default, never.

        Returns:
            An iterator that misses no checkpoint and repeats none.

        Raises:
            Conflict: The watcher has fallen behind the history that the vault keeps.

        >>> [checkpoint.step for checkpoint in vault.watch("gpt2", after=200, timeout=0)]
        [300, 400]
        """
        return watch(self.store, self._ref(ref), after, timeout)

    def follow(
        self,
        ref: str | Checkpoint,
        *,
        path: TreePath = "",
        like: Any = None,
        into: Any = None,
        after: After = None,
        timeout: float | None = None,
        process_group: Any = None,
        framework: FrameworkName | None = None,
        device: Any = None,
        missing: Missing = "error",
        extra: Extra = "error",
        cast: bool = False,
        rename: Rename | None = None,
        unknown: Unknown = "error",
    ) -> Follower:
        """Load `ref`, and again whenever it names another checkpoint, fetching only the changes.

        Args:
            ref: What to follow, such as "policy" or "policy@prod".
            path: The subtree to follow. By default, the whole tree.
            like: A template for a new tree at each step.
            into: A target that each step fills in place.
            after: The checkpoint that the program has already, or its step or ref.
            timeout: Stop waiting after this many seconds. By default, never.
            process_group: The ranks that follow together. They get the same steps and timeouts.
            framework, device, missing, extra, cast, rename, unknown: As for `load`.

        Returns:
            A follower. `fetch()` gives its next update, and iterating it applies each update.

        Raises:
            InvalidInput: Both `like` and `into` are given, or an option has no such value.

        >>> weights = {"w": np.zeros((2, 3), "float32")}
        >>> update = vault.follow("gpt2", path="['model']", into=weights).fetch()
        >>> update.checkpoint.step, update.changed
        (400, ["['model']['w']"])
        >>> float(update.apply()["w"].max())
        400.0
        """
        options = Options(
            framework=framework,
            device=device,
            missing=missing,
            extra=extra,
            cast=cast,
            rename=rename,
            unknown=unknown,
        )
        newest = Newest(self.store, self._ref(ref), after, timeout)
        return Follower(
            newest, path_text(path), like, into, options, process_group, self.rank_timeout
        )

    def follow_folder(
        self,
        ref: str | Checkpoint,
        folder: Location,
        *,
        path: TreePath = "",
        timeout: float | None = None,
    ) -> Iterator[tuple[Checkpoint, Path]]:
        """Keep a folder for `from_pretrained` at whichever checkpoint `ref` names.

        Args:
            ref: What to follow, such as "policy" or "policy@prod".
            folder: A new name. It becomes a link that moves to each finished folder in one step.
            path: Where the weights are in the tree. By default they are found, as by `export`.
            timeout: End after this many seconds without a new checkpoint. By default, never.

        Returns:
            An iterator that does the work. It yields each checkpoint with that checkpoint's own
            folder, which stays until two more have come.

        Raises:
            Conflict: `folder` holds something else.

        >>> checkpoint, _ = next(vault.follow_folder("gpt2", "live"))
        >>> checkpoint.step, [file.name for file in Path("live").iterdir()]
        (400, ['model.safetensors'])
        """
        from treevault.exchange.live_folder import keep_folder

        newest = Newest(self.store, self._ref(ref), None, timeout)
        return keep_folder(newest, Path(folder), path_text(path))
