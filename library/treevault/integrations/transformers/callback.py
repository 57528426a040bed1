"""The callback that saves each folder that the Trainer writes, and writes it again for a resume."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.state import AcceleratorState  # type: ignore[import-untyped]
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from treevault.exchange.trainer import ARGUMENTS
from treevault.integrations.transformers.folders import Folder
from treevault.integrations.transformers.processes import on_each, on_first
from treevault.integrations.transformers.trainer_run import TrainerRun
from treevault.objects.job import rank_and_size
from treevault.vault import Location, Vault
from treevault_schemas.errors import Unsupported
from treevault_schemas.runs.checkpoints import Checkpoint, as_ref

log = logging.getLogger("treevault")


class VaultCallback(TrainerCallback):
    """The callback with which the Trainer saves each checkpoint folder to a run, at its step.

    Args:
        vault: A Vault, or a directory or URL to open.
        run: The name of the run.
        overwrite: Let a training from step 0 move the run's checkpoints to the trash. Without
            it, such a training is refused.

    >>> callback = VaultCallback("checkpoints", "gpt2")  # For Trainer(callbacks=[callback]).
    >>> args = TrainingArguments("out", use_cpu=True)
    >>> callback.restore(args) is None  # For trainer.train(resume_from_checkpoint=...).
    True
    """

    def __init__(self, vault: Vault | Location, run: str, *, overwrite: bool = False) -> None:
        self._run = TrainerRun(vault, run, overwrite)
        self._saved_step = -1
        self._model_files: dict[str, bytes] = {}
        self._older_folders: dict[Folder, int | None] = {}
        self._stopping_before_step = self._stopped_within_step = False

    def restore(self, args: TrainingArguments, ref: str | Checkpoint | None = None) -> str | None:
        """Write a checkpoint's folder into `args.output_dir`. Every process of the job calls this.

        Args:
            args: The Trainer's arguments.
            ref: The checkpoint. Defaults to the job's newest work: the run's latest, or a newer
                folder in `output_dir`, which is then saved first.

        Returns:
            The folder's path, for `resume_from_checkpoint=`, or None at a job's first start.

        Raises:
            NotFound: `ref` names no checkpoint.
            InvalidInput: The checkpoint is not a Trainer's.

        >>> args = TrainingArguments("out", use_cpu=True)
        >>> VaultCallback("checkpoints", "gpt2").restore(args) is None
        True
        """
        output_dir, run = _output_dir(args), self._run
        if ref is None and (adopted := on_first(lambda: run.unstored(output_dir))):
            if args.process_index == 0:
                log.warning("resuming from %s, which the vault did not have yet", adopted.path)
            self._store(args, adopted)
        found = on_first(
            run.latest if ref is None else lambda: run.vault.store.checkpoint(as_ref(ref))
        )
        if found is None:
            return None
        run.write(found, output_dir, args)
        return str(Folder(output_dir, found.step).path)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **objects: Any
    ) -> None:
        _check_setup(args, state)
        self._model_files = _config_of(objects.get("model")) if _fsdp_layout() == "SHARDED" else {}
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
        self._saved_step = state.global_step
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
        within_step = any(on_each(lambda: self._stopped_within_step))
        for step in state.global_step, state.global_step - 1:
            folder = Folder(_output_dir(args), step)
            is_new = folder.written_at() not in (None, self._older_folders.get(folder))
            if on_first(partial(bool, is_new)) and step > self._saved_step:
                self._store(args, folder)
                break
        # A folder from within a step has the old weights but the generators' new state. The Trainer
        # has finished that step by now, so ask for a second folder, from which a resume is exact.
        if within_step and self._saved_step < state.global_step:
            control.should_save = True

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._run.close()

    def _store(self, args: TrainingArguments, folder: Folder) -> None:
        on_each(lambda: None)  # Wait until each process has written its files into the folder.
        # The folder's `training_args.bin` is a pickle of a class, and resuming does not read it.
        arguments = args.to_json_string()  # type: ignore[no-untyped-call]
        saved = self._run.store(folder, {ARGUMENTS: arguments.encode(), **self._model_files}, args)
        if named := args.metric_for_best_model:
            metric = "eval_" + named.removeprefix("eval_")
        else:
            metric = "loss" if args.eval_strategy == "no" else "eval_loss"
        if metric in saved.metrics and args.process_index == 0:
            self._run.rank_by(metric, "max" if named and args.greater_is_better else "min")


def _check_setup(args: TrainingArguments, state: TrainerState) -> None:
    """Refuse, before the first step, a job whose folders could not be saved."""
    if state.is_hyper_param_search:
        raise Unsupported("the trials of a hyperparameter search cannot share one run")
    if args.deepspeed and rank_and_size()[1] != args.world_size:
        raise Unsupported(
            "the Trainer takes each of DeepSpeed's processes for the only one, so they would save "
            "over each other; on CPUs, pass use_cpu=True"
        )
    if _fsdp_layout() == "LOCAL":
        raise Unsupported("FSDP's LOCAL_STATE_DICT is a pickle; use SHARDED_STATE_DICT")
    has_several_nodes = any(on_each(lambda: args.process_index != args.local_process_index))
    if _fsdp_layout() == "SHARDED" and args.save_on_each_node and has_several_nodes:
        raise Unsupported(
            "FSDP's sharded folders need one output_dir that all nodes see; leave out "
            "save_on_each_node, or use FULL_STATE_DICT"
        )


def _fsdp_layout() -> str | None:
    """Return "FULL", "SHARDED" or "LOCAL" for the state dicts of FSDP, or None without FSDP."""
    plugin = getattr(AcceleratorState(), "fsdp_plugin", None)
    return str(plugin.state_dict_type.name).partition("_")[0] if plugin else None


def _config_of(model: Any) -> dict[str, bytes]:
    """Give the config that an export needs, and that the Trainer leaves out of sharded folders."""
    config = None if hasattr(model, "peft_config") else getattr(model, "config", None)
    to_json = getattr(config, "to_json_string", None)
    return {"config.json": to_json().encode()} if to_json else {}


def _output_dir(args: TrainingArguments) -> Path:
    args.device  # noqa: B018 (The first use of this property starts the job's process group.)
    return Path(str(args.output_dir))
