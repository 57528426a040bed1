"""A Trainer's folders on their way into a run, and out of it."""

import logging
from pathlib import Path

from treevault.exchange.trainer import BEST_MODEL, best_step, trainer_state
from treevault.integrations.destination import Destination
from treevault.integrations.transformers.folders import Folder, State, continues
from treevault.vault import Location, Vault
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref, parse_ref

log = logging.getLogger("treevault")


class TrainerRun(Destination):
    def __init__(self, vault: Vault | Location, run: str, overwrite: bool) -> None:
        super().__init__(vault, run, overwrite, own_tags=BEST_MODEL)

    def store(self, folder: Folder, files: dict[str, bytes]) -> Checkpoint:
        """Save a folder at its step, and see that the run holds the best model that it names."""
        state = folder.state()
        if state is None:
            raise InvalidInput(
                f"the Trainer left no whole checkpoint in {folder.path}; its save_total_limit may "
                "have removed it in favour of an earlier training's, so use an empty output_dir"
            )
        self.roll_back()
        best = best_step(state)
        if best is not None and best < folder.step:
            # The best model goes first: what is saved last is what the job resumes from.
            self._hold_best(Folder(folder.output_dir, best), files)
        return self._import(folder, files, is_best=best == folder.step)

    def unstored(self, output_dir: Path) -> Folder | None:
        """Find the newest whole folder, if it is this job's and the vault has never had it."""
        for folder in Folder.all_in(output_dir):
            if folder.step and (state := folder.state()):
                break
        else:
            return None
        latest = self.latest()
        if latest and (latest.step >= folder.step or not continues(state, self._state(latest))):
            return None
        if (noted := folder.stored_as()) and self._has_existed(parse_ref(noted[0]).run):
            return None
        # A step that was deleted or rolled back stays so, though its folder is still on the disk.
        known = {event.step for event in self.vault.history(self.run)}
        known |= {item.step for item in self.vault.checkpoints(self.run)}
        known |= {item.step for gone in self.vault.trash(self.run) for item in gone.checkpoints}
        return None if folder.step in known else folder

    def origin_of(self, folder: Folder) -> Checkpoint | None:
        """Find the checkpoint that a folder was saved as or made from."""
        ref, id = folder.stored_as() or (None, None)
        found = self.find(ref) if ref else None
        return found if found and found.id == id else None

    def write(self, checkpoint: Checkpoint, output_dir: Path) -> None:
        """Write a checkpoint's folder, and that of the best model that it names.

        A folder that is there and unchanged stays, with the files that a vault leaves out.
        """
        state = self._state(checkpoint)
        if state is None:
            raise InvalidInput(f"{checkpoint.ref} is no Trainer's checkpoint: it has no state")
        # The best model goes first, since the Trainer rotates its folders by their times.
        if best := self._best(checkpoint, state):
            state["best_model_checkpoint"] = str(Folder(output_dir, best.step).path)
            if best.step != checkpoint.step:
                self._export(best, output_dir)
        elif best_step(state) is not None:
            log.warning("the vault no longer has the best model that %s names", checkpoint.ref)
        folder = self._export(checkpoint, output_dir)
        if (folder.state() or {}).get("best_model_checkpoint") != state.get(
            "best_model_checkpoint"
        ):
            folder.write_state(state)
            folder.note_stored_as(checkpoint)

    def _hold_best(self, folder: Folder, files: dict[str, bytes]) -> None:
        if found := self.find(Ref(self.run, folder.step)):
            if BEST_MODEL not in found.tags:
                self.vault.tag(found.ref, BEST_MODEL)
        elif folder.state():  # It is from before a fork, or before the job had the callback.
            self._import(folder, files, is_best=True, parent=self.origin_of(folder))

    def _import(
        self,
        folder: Folder,
        files: dict[str, bytes],
        is_best: bool,
        parent: Checkpoint | None = None,
    ) -> Checkpoint:
        taken = self.find(Ref(self.run, folder.step))
        folder.note_stored_as(None)
        saved = self.vault.import_file(
            folder.path,
            self.run,
            files=files,
            tags=[BEST_MODEL] if is_best else [],
            parent=parent.ref if parent else None,
            overwrite=taken is not None,
            force=taken is not None and not self.users_tags(taken),
        )
        folder.note_stored_as(saved)
        return saved

    def _export(self, checkpoint: Checkpoint, output_dir: Path) -> Folder:
        folder = Folder(output_dir, checkpoint.step)
        if not folder.is_still(checkpoint):
            self.vault.export(checkpoint.ref, folder.path, optimizer=True, overwrite=True)
            folder.note_stored_as(checkpoint)
        return folder

    def _best(self, checkpoint: Checkpoint, state: State) -> Checkpoint | None:
        """Find the best model in the checkpoint's run, or in the runs that it was forked from."""
        if (step := best_step(state)) is None:
            return None
        for ref in (checkpoint.ref, *checkpoint.descent):
            found = self.find(Ref(parse_ref(ref).run, step))
            if found and continues(state, self._state(found)):
                return found
        return None

    def _state(self, checkpoint: Checkpoint) -> State | None:
        return trainer_state(self.vault.store, Ref(checkpoint.run, checkpoint.step))

    def _has_existed(self, run: str) -> bool:
        return bool(self.find(Ref(run)) or self.vault.store.events(run, limit=1).items)
