"""The CheckpointIO that Lightning's Trainer saves and loads through."""

import logging
import os
import weakref
from pathlib import Path
from typing import Any, cast

import torch

from treevault.integrations.lightning import internals, pointers, strategies, top_k
from treevault.integrations.lightning.internals import CheckpointIO, Module, TorchCheckpointIO
from treevault.integrations.lightning.side_runs import LightningRuns, Save
from treevault.vault import Location, Vault
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint

log = logging.getLogger("treevault")


class VaultCheckpointIO(CheckpointIO):
    """The plugin with which Lightning's Trainer saves to a run, each checkpoint at its global step.

    Args:
        vault: A Vault, or a directory or URL to open.
        run: The name of the run.
        overwrite: Let a training from step 0 move the run's checkpoints to the trash. Without
            it, such a training is refused.

    >>> io = VaultCheckpointIO("checkpoints", "mnist")  # For Trainer(plugins=io).
    >>> io.latest() is None  # For trainer.fit(model, ckpt_path=io.latest()).
    True
    """

    def __init__(self, vault: Vault | Location, run: str, *, overwrite: bool = False) -> None:
        self._runs = LightningRuns(vault, run, overwrite)
        self._started = self._found_nothing = False
        self._first_step = 0
        self._trainer: weakref.ref[Any] | None = None
        self._paths_elsewhere: set[str] = set()

    @property
    def vault(self) -> Vault:
        return self._runs.vault

    def latest(self) -> str | None:
        """Return the ref to resume from, for `ckpt_path=`, or None at a job's first start.

        >>> VaultCheckpointIO("checkpoints", "mnist").latest() is None
        True
        """
        found = self._runs.newest_resumable()
        self._found_nothing = found is None
        return found.ref if found else None

    def load_model(
        self,
        cls: type[Module],
        ref: str | Path | Checkpoint | None = None,
        /,
        *,
        map_location: str | torch.device = "cpu",
        **arguments: Any,
    ) -> Module:
        """Build a model from a checkpoint, as `cls.load_from_checkpoint` does from a file.

        Args:
            cls: The class of a LightningModule or a LightningDataModule.
            ref: A ref, a Checkpoint or the path of a pointer. Defaults to the run's latest.
            map_location: The device to put the model on.
            **arguments: `strict`, and the hyperparameters to replace.

        Returns:
            An instance of `cls`, with the checkpoint's hyperparameters and weights.

        Raises:
            NotFound: The vault has no such checkpoint.

        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> _ = vault.save("mnist", {"state_dict": BoringModel().state_dict()})
        >>> VaultCheckpointIO(vault, "mnist").load_model(BoringModel).layer.out_features
        2
        """
        package = internals.package_of(cls)
        ref = ref.pinned if isinstance(ref, Checkpoint) else ref
        checkpoint = self.load_checkpoint(self._runs.run if ref is None else ref)
        built = internals.build(package, cls, checkpoint, arguments)
        if isinstance(built, torch.nn.Module):
            built.to(map_location)
        return built

    def restore_pointers(self, dirpath: str | Path) -> None:
        """Write the pointer files that `dirpath` has lost, so that `ckpt_path="last"` works.

        Args:
            dirpath: The directory of the `ModelCheckpoint`.

        >>> _ = vault.save("mnist", {"state_dict": {}, "lr_schedulers": []})
        >>> VaultCheckpointIO(vault, "mnist").restore_pointers("out")
        >>> os.listdir("out")
        ['last.ckpt']
        """
        for checkpoint in self._runs.checkpoints():  # Oldest first: Lightning compares their times.
            for tag in checkpoint.tags:
                path = os.path.join(dirpath, tag.rpartition("~")[0])
                if pointers.tag_for(path) == tag and pointers.is_missing(path):
                    pointers.write_pointer(path, self._runs.behind(path) or checkpoint)
        if not pointers.last_files(dirpath) and (found := self._runs.newest_resumable()):
            pointers.write_pointer(os.path.join(dirpath, "last.ckpt"), found)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Save the checkpoint in the vault, and leave a pointer to it at `path`."""
        if storage_options is not None:
            raise InvalidInput("VaultCheckpointIO takes no storage_options")
        if internals.is_scratch(path):
            return TorchCheckpointIO().save_checkpoint(checkpoint, path)
        self.save_with(self.vault.save, checkpoint, path)

    def save_with(self, save: Save, checkpoint: dict[str, Any], path: str | Path) -> None:
        """Do the work of `save_checkpoint`, with `save` in place of `Vault.save`."""
        trainer = internals.calling_trainer()  # None on the thread of an AsyncCheckpointIO.
        fitting = trainer is None or internals.is_fitting(trainer)
        known = self._started and (trainer is None or self._is_training(trainer))
        if fitting and not known and "loops" in checkpoint:
            self.check_new_training([os.path.dirname(path)])
            self._started, self._first_step, self._paths_elsewhere = True, 0, set()
            self._trainer = weakref.ref(trainer) if trainer else None
        # Two saves must not become what the job resumes from, and go aside: that of a Trainer
        # which has not trained the run, and the fresh weights saved when a resume has failed.
        if known:
            aside = checkpoint.get("global_step", self._first_step) < self._first_step
        else:
            aside = not fitting and self._runs.latest() is not None
        if not aside:
            self._runs.roll_back()
        scores = top_k.scores(checkpoint, path)
        metrics = {score.metric: score.value for score in scores}
        saved = self._runs.save(save, checkpoint, path, metrics, fitting and not aside, aside)
        if aside:
            log.warning("%s is saved as %s, beside the training's run", path, saved.ref)
        # A ModelCheckpoint that monitors the step only keeps the last few, and ranks nothing.
        if ranked := [s for s in scores if s.metric not in ("step", "global_step", "epoch")]:
            self._runs.rank_by(ranked[0].metric, ranked[0].mode)
        if not aside and (named := top_k.named_paths(checkpoint)):
            for dropped in self._paths_elsewhere - named:
                self.remove_checkpoint(dropped)
            self._paths_elsewhere &= named

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Load a pointer, a ref, or a file that Lightning wrote before the move to treevault."""
        if internals.is_scratch(path):
            options: dict[str, Any] = {} if weights_only is None else {"weights_only": weights_only}
            return TorchCheckpointIO().load_checkpoint(path, **options)
        if not isinstance(map_location, str | torch.device | None):
            raise InvalidInput("map_location is a device here, such as 'cpu'")
        device, found = map_location or "cpu", None
        if pointers.holds_weights(path):
            checkpoint = pointers.load_file(path, device)
        else:
            found = self.get(path)
            checkpoint = self.vault.load(found.pinned, device=device)
        self.note_load(path, checkpoint, found)
        return cast(dict[str, Any], checkpoint)

    def find(self, path: str | Path) -> Checkpoint | None:
        """Return the checkpoint that a pointer's path or a ref names, or None."""
        return self._runs.behind(path) or self._runs.find(path)

    def get(self, path: str | Path) -> Checkpoint:
        """Return the checkpoint that a pointer's path or a ref names, or raise NotFound."""
        if found := self.find(path):
            return found
        raise NotFound(f"{path} is no ref or path of a checkpoint that the vault has")

    def note_load(self, path: str | Path, loaded: dict[str, Any], found: Checkpoint | None) -> None:
        """Take a load for the start of a training if a Trainer resumes from it."""
        trainer = internals.calling_trainer()
        if trainer and internals.is_fitting(trainer) and trainer.ckpt_path == path:
            self._resume(trainer, loaded, found)

    def remove_checkpoint(self, path: str | Path) -> None:
        """Remove the pointer, and its checkpoint unless another path or a tag still needs it."""
        TorchCheckpointIO().remove_checkpoint(path)
        self._runs.release(path)

    def teardown(self) -> None:
        self._runs.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None, "_started": False}

    def _is_training(self, trainer: Any) -> bool:
        return self._trainer is None or self._trainer() is trainer

    def check_new_training(self, dirpaths: list[str]) -> None:
        """Raise Conflict if a training from step 0 would take the place of earlier work."""
        for dirpath in dirpaths if self._found_nothing and not self._runs.overwrite else ():
            for file in filter(pointers.holds_weights, pointers.last_files(dirpath)):
                raise Conflict(
                    f"this training started from step 0, though {file} is there; to go on from "
                    'it pass ckpt_path=io.latest() or "last", and otherwise use another dirpath'
                )
        self._runs.start_anew("pass ckpt_path=io.latest()")

    def _resume(self, trainer: Any, checkpoint: dict[str, Any], origin: Checkpoint | None) -> None:
        def is_ours(path: str) -> bool:
            found = self._runs.behind(path)
            return self._runs.holds(found) if found else pointers.holds_weights(path)

        self._first_step = checkpoint.get("global_step", 0)
        self._runs.resume(self._first_step, origin, trainer.is_global_zero)
        self._started, self._trainer = True, weakref.ref(trainer)
        elsewhere = top_k.carry_over(checkpoint, trainer.checkpoint_callbacks, is_ours)
        self._paths_elsewhere = {
            path
            for path in elsewhere - {str(trainer.ckpt_path)}
            if is_ours(path) and not pointers.holds_weights(path)
        }


internals.accept_everywhere(VaultCheckpointIO)
strategies.wrap_strategies(VaultCheckpointIO)
