"""The callback that saves each folder that the Trainer writes, and writes it again for a resume."""

import logging
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from treevault.exchange.trainer import ARGUMENTS
from treevault.integrations.transformers.folders import Folder
from treevault.integrations.transformers.run import TrainerRun
from treevault.vault import Location, Vault
from treevault_schemas.errors import Unsupported
from treevault_schemas.runs.refs import parse_ref

log = logging.getLogger("treevault")


class VaultCallback(TrainerCallback):
    """`Trainer(callbacks=[VaultCallback("checkpoints", "gpt2")])` saves to the run `gpt2`.

    `vault` is a Vault, or a directory or URL to open. A training that starts from step 0 refuses a
    run that has checkpoints, unless `overwrite` is set.
    """

    def __init__(self, vault: Vault | Location, run: str, *, overwrite: bool = False) -> None:
        self._run = TrainerRun(vault, run, overwrite)
        self._saved_step = -1
        self._older_folders: dict[Folder, int | None] = {}
        self._stopping_before_step = self._stopped_within_step = False

    def restore(self, args: TrainingArguments, ref: str | None = None) -> str | None:
        """Write a checkpoint's folder into `args.output_dir`, for `resume_from_checkpoint=`.

        `ref` defaults to the job's newest work, which may be a folder that the vault lacks so far.
        The result is then None at a job's first start.
        """
        output_dir = _output_dir(args)
        with args.main_process_first(local=False):
            if (
                ref is None
                and not args.process_index
                and (adopted := self._run.unstored(output_dir))
            ):
                log.warning("resuming from %s, which the vault did not have yet", adopted.path)
                self._store(args, adopted)
        if ref is None:
            found = self._run.latest()
        else:
            found = self._run.vault.store.checkpoint(parse_ref(ref))
        if found is None:
            return None
        with args.main_process_first(local=args.save_on_each_node):
            if args.should_save:
                self._run.write(found, output_dir)
        return str(Folder(output_dir, found.step).path)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_hyper_param_search:
            raise Unsupported("the trials of a hyperparameter search cannot share one run")
        output_dir, step = _output_dir(args), state.global_step
        self._saved_step, self._stopped_within_step = step, False
        self._older_folders = {folder: folder.written_at() for folder in Folder.all_in(output_dir)}
        if step:
            origin = self._run.origin_of(Folder(output_dir, step))
            self._run.resume(step, origin, state.is_world_process_zero)
        else:
            self._run.start_anew("pass resume_from_checkpoint=callback.restore(trainer.args)")

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        gather_object([None])  # Wait until each process has written its RNG state into the folder.
        self._saved_step = state.global_step
        if state.is_world_process_zero:
            self._store(args, Folder(_output_dir(args), state.global_step))

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._stopping_before_step = control.should_training_stop

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._stopped_within_step = control.should_training_stop and not self._stopping_before_step

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Save the folder of a preemption, for which the Trainer calls no `on_save`."""
        if not getattr(args, "enable_jit_checkpoint", False):
            return
        within_step = any(gather_object([self._stopped_within_step]))
        for step in state.global_step, state.global_step - 1:
            folder = Folder(_output_dir(args), step)
            is_new = folder.written_at() not in (None, self._older_folders.get(folder))
            if is_new and step > self._saved_step and state.is_world_process_zero:
                self._store(args, folder)
                break
        # A folder from within a step has the old weights with the new state of the generators. The
        # Trainer has finished that step by now, and a resume from its end is exact.
        if within_step and self._saved_step < state.global_step:
            control.should_save = True

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._run.close()

    def _store(self, args: TrainingArguments, folder: Folder) -> None:
        # The folder's `training_args.bin` is a pickle of a class, and resuming does not read it.
        arguments = args.to_json_string()  # type: ignore[no-untyped-call]
        saved = self._run.store(folder, {ARGUMENTS: arguments.encode()})
        if named := args.metric_for_best_model:
            metric = "eval_" + named.removeprefix("eval_")
        else:
            metric = "loss" if args.eval_strategy == "no" else "eval_loss"
        if metric in saved.metrics:
            self._run.rank_by(metric, "max" if named and args.greater_is_better else "min")


def _output_dir(args: TrainingArguments) -> Path:
    return Path(str(args.output_dir))
