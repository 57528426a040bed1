"""A Trainer's folders on their way into a run, and out of it."""

import logging
from pathlib import Path

from transformers import TrainingArguments

from treevault.exchange.trainer import BEST_MODEL, best_step, trainer_state
from treevault.integrations.destination import DestinationRun
from treevault.integrations.transformers.folders import Folder, State, continues
from treevault.integrations.transformers.processes import on_each_disk, on_first
from treevault.integrations.transformers.shares import export_shares, import_shares
from treevault.objects.state_dicts import saved_items
from treevault.saving.labels import commit_for
from treevault.vault import Location, Vault
from treevault_schemas.errors import InvalidInput
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref, parse_ref

log = logging.getLogger("treevault")


class TrainerRun(DestinationRun):
    def __init__(self, vault: Vault | Location, run: str, overwrite: bool) -> None:
        super().__init__(vault, run, overwrite, own_tags=BEST_MODEL)

    def store(self, folder: Folder, files: dict[str, bytes], args: TrainingArguments) -> Checkpoint:
        """Save a folder at its step, with the best model that it names. All processes call this."""
        best, lacks_best = on_first(lambda: self._make_room(folder))
        if lacks_best:
            # The best model goes first: what is saved last is what the job resumes from.
            self._import(Folder(folder.output_dir, best), files, args, True, keeps_origin=True)
        return self._import(folder, files, args, is_best=best == folder.step)

    def _make_room(self, folder: Folder) -> tuple[int, bool]:
        """Roll back and tag. Returns the best model's step, and whether to import its folder."""
        state = folder.state()
        if state is None:
            raise InvalidInput(
                f"the Trainer left no whole checkpoint in {folder.path}; its save_total_limit may "
                "have removed it in favour of an earlier training's, so use an empty output_dir"
            )
        self.roll_back()
        best = best_step(state)
        if best is None or best >= folder.step:
            return -1 if best is None else best, False
        found = self.find(Ref(self.run, best))
        if found and BEST_MODEL not in found.tags:
            self.vault.tag(found.ref, BEST_MODEL)
        # A folder that the run lacks is from before a fork, or before the job had the callback.
        return best, not found and bool(Folder(folder.output_dir, best).state())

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
        # A step that was deleted or rolled back does not come back from its folder on the disk.
        known = {event.step for event in self.vault.history(self.run)}
        known |= {item.step for item in self.vault.checkpoints(self.run)}
        known |= {item.step for gone in self.vault.trash(self.run) for item in gone.checkpoints}
        return None if folder.step in known else folder

    def origin_of(self, folder: Folder) -> Checkpoint | None:
        """Find the checkpoint that a folder was saved as or made from."""
        ref, id = folder.stored_as() or (None, None)
        found = self.find(ref) if ref else None
        return found if found and found.id == id else None

    def write(self, checkpoint: Checkpoint, output_dir: Path, args: TrainingArguments) -> None:
        """Write a checkpoint's folder, and that of its best model. All processes call this.

        A folder that is there and unchanged stays, with the files that a vault leaves out.
        """
        state, best = on_first(lambda: self._state_and_best(checkpoint))
        # The best model goes first, since the Trainer rotates its folders by their times.
        if best:
            state["best_model_checkpoint"] = str(Folder(output_dir, best.step).path)
            if best.step != checkpoint.step:
                self._export(best, output_dir, args)
        folder = self._export(checkpoint, output_dir, args)

        def point_to_best() -> None:
            key = "best_model_checkpoint"
            if (folder.state() or {}).get(key) != state.get(key):
                folder.write_state(state)
                folder.note_stored_as(checkpoint)

        on_each_disk(args, point_to_best)

    def _state_and_best(self, checkpoint: Checkpoint) -> tuple[State, Checkpoint | None]:
        state = self._state(checkpoint)
        if state is None:
            raise InvalidInput(f"{checkpoint.ref} is no Trainer's checkpoint: it has no state")
        best = self._best(checkpoint, state)
        if best is None and best_step(state) is not None:
            log.warning("the vault no longer has the best model that %s names", checkpoint.ref)
        return state, best

    def _import(
        self,
        folder: Folder,
        files: dict[str, bytes],
        args: TrainingArguments,
        is_best: bool,
        keeps_origin: bool = False,
    ) -> Checkpoint:
        def labels() -> Commit:
            taken = self.find(Ref(self.run, folder.step))
            return commit_for(
                self.run,
                tags=[BEST_MODEL] if is_best else [],
                parent=self.origin_of(folder) if keeps_origin else None,
                overwrite=taken is not None,
                force=taken is not None and not self.users_tags(taken),
            )

        commit = on_first(labels)
        on_each_disk(args, lambda: folder.note_stored_as(None))
        saved = import_shares(self.vault, folder.path, commit, files, args)
        on_each_disk(args, lambda: folder.note_stored_as(saved))
        return saved

    def _export(self, checkpoint: Checkpoint, output_dir: Path, args: TrainingArguments) -> Folder:
        folder = Folder(output_dir, checkpoint.step)
        if any(on_each_disk(args, lambda: not folder.is_still(checkpoint))):
            keep = self._random_states_to_keep(checkpoint, folder) if args.should_save else {}
            export_shares(self.vault, checkpoint, folder.path, keep, args)
            on_each_disk(args, lambda: folder.note_stored_as(checkpoint))
        return folder

    def _random_states_to_keep(self, checkpoint: Checkpoint, folder: Folder) -> dict[str, bytes]:
        """Read the random states that this checkpoint's own folder has, and the vault lacks.

        A checkpoint that was imported from one node's disk has only the states of that node.
        """
        state = folder.state()
        if state is None or not continues(state, self._state(checkpoint)):
            return {}
        stored = saved_items(self.vault.inspect(checkpoint).content.tree)
        files = folder.path.glob("rng_state_*.pth")
        return {file.name: file.read_bytes() for file in files if file.name not in stored}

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
