"""The checkpoints of the Hugging Face Trainer in a vault.

The Trainer writes and resumes only folders. So each folder is saved as a tree, with the contents of
each file under its name, and a resume writes the folder anew from that tree.
"""

import os
import pickle
import shutil
import tempfile
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import safe_globals

from treevault.formats.safetensors import METADATA
from treevault.integrations.destination import Destination
from treevault.vault import Location, Vault
from treevault_schemas.errors import Conflict, InvalidInput, NotFound, Unsupported
from treevault_schemas.refs import Ref, parse_ref

BEST_MODEL = "best-model"
"""The tag of the checkpoint that `load_best_model_at_end` will need, which retention thus keeps."""

_STATE = "trainer_state.json"
_TORCH_FILES = (".pt", ".pth", ".bin")
_PICKLES = (".metadata", ".distcp", ".pkl", ".pickle")
_USUAL_METADATA = {"format": "pt"}


class VaultCallback(TrainerCallback):
    """`Trainer(callbacks=[VaultCallback("checkpoints", "gpt2")])` saves to the run `gpt2`.

    `vault` is a Vault, or a directory or URL to open. A training that starts from step 0 refuses a
    run that has checkpoints, unless `overwrite` is set. A resumed one replaces repeated steps.
    """

    def __init__(self, vault: Vault | Location, run: str, *, overwrite: bool = False) -> None:
        self._to = Destination(vault, run)
        self.overwrite = overwrite

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if state.is_hyper_param_search:
            raise Unsupported("the trials of a hyperparameter search cannot share one run")
        if not state.global_step and not self.overwrite and self._to.find(Ref(self._to.run)):
            raise Conflict(
                f"the run {self._to.run} has checkpoints, and this training starts from step 0; "
                "pass resume_from_checkpoint=callback.restore(trainer.args), name another run, "
                "or give the callback overwrite=True"
            )

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if args.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.barrier()  # Each process writes its own RNG state into the folder.
        if not state.is_world_process_zero:
            return
        step, folder = state.global_step, _folder(args, state.global_step)
        # The arguments are a pickle of a class, and resuming does not read them.
        arguments = args.to_json_string()  # type: ignore[no-untyped-call]
        tree: dict[str, Any] = {"training_args.json": arguments.encode()}
        for file in sorted(folder.rglob("*")):
            if file.is_file() and file.name != "training_args.bin":
                tree[file.relative_to(folder).as_posix()] = _read(file)
        if _STATE not in tree:
            raise InvalidInput(f"the Trainer left no checkpoint in {folder}")
        if (best := self._to.find(Ref(self._to.run, BEST_MODEL))) and best.step == step:
            self._to.vault.untag(self._to.run, BEST_MODEL)  # A tag would bar the overwrite.
        metrics = {
            name: float(value)
            for entry in state.log_history
            for name, value in entry.items()
            if entry.get("step") == step and name != "step" and isinstance(value, Real)
        }
        self._to.vault.save(self._to.run, tree, step=step, metrics=metrics, overwrite=True)
        if state.best_global_step is not None:
            with suppress(NotFound):  # An evaluation may fall between two saves.
                self._to.vault.tag(f"{self._to.run}@{state.best_global_step}", BEST_MODEL)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._to.close()

    def restore(self, args: TrainingArguments, ref: str | None = None) -> str | None:
        """Write a checkpoint's folder into `args.output_dir`, for `resume_from_checkpoint=`.

        `ref` defaults to the run's latest, and the result is then None at a job's first start.
        """
        if ref is None and self._to.find(Ref(self._to.run)) is None:
            return None
        found = self._to.vault.store.checkpoint(parse_ref(self._to.run if ref is None else ref))
        with args.main_process_first(local=args.save_on_each_node):
            if args.should_save:
                self._restore(args, Ref(found.run, found.step))
        return str(_folder(args, found.step))

    def _restore(self, args: TrainingArguments, ref: Ref) -> None:
        folder = _folder(args, int(ref.at))
        self._write_folder(ref, folder)
        state = TrainerState.load_from_json(str(folder / _STATE))
        best = state.best_global_step
        if best is not None and self._to.find(Ref(ref.run, best)):
            if best != ref.at:
                self._write_folder(Ref(ref.run, best), _folder(args, best))
            state.best_model_checkpoint = str(_folder(args, best))
            state.save_to_json(str(folder / _STATE))
            os.utime(folder)  # The Trainer rotates its folders by their times.

    def _write_folder(self, ref: Ref, folder: Path) -> None:
        tree = self._to.vault.load(str(ref), device="cpu")
        if not isinstance(tree, dict) or _STATE not in tree:
            raise InvalidInput(f"{ref} was not saved by a VaultCallback")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".restoring-") as scratch:
            staged = Path(scratch, "new").resolve()
            for name, contents in tree.items():
                file = (staged / str(name)).resolve()
                if staged not in file.parents:
                    raise InvalidInput(f"{ref} names a file outside its folder: {name!r}")
                _write(file, contents)
            if folder.exists():
                shutil.move(folder, Path(scratch, "old"))
            staged.rename(folder)


def _folder(args: TrainingArguments, step: int) -> Path:
    return Path(str(args.output_dir), f"checkpoint-{step}")


def _read(file: Path) -> Any:
    _refuse_pickle(file)
    if file.suffix == ".safetensors":
        with safetensors.safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        tensors = safetensors.torch.load_file(file)
        return tensors if metadata == _USUAL_METADATA else {**tensors, METADATA: metadata}
    if file.suffix not in _TORCH_FILES:
        return file.read_bytes()
    try:
        with safe_globals():  # type: ignore[no-untyped-call]
            return torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise Unsupported(f"{file} holds more than tensors and plain values") from error


def _write(file: Path, contents: Any) -> None:
    """Stored bytes never become a file that the Trainer unpickles: those are made from trees."""
    _refuse_pickle(file)
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix.lower() in _TORCH_FILES:
        torch.save(contents, file)
    elif file.suffix == ".safetensors" and isinstance(contents, dict):
        metadata = contents.pop(METADATA, _USUAL_METADATA)
        safetensors.torch.save_file(contents, file, metadata)
    elif isinstance(contents, bytes):
        file.write_bytes(contents)
    else:
        raise InvalidInput(f"the checkpoint holds a {type(contents).__name__} for {file.name}")


def _refuse_pickle(file: Path) -> None:
    if file.name.lower().endswith(_PICKLES):
        raise Unsupported(
            f"{file.name} is a pickle, which a vault does not hold; "
            "under FSDP, use state_dict_type='FULL_STATE_DICT'"
        )
