"""What sets a checkpoint of the Trainer, Accelerate or DeepSpeed apart from a model's folder."""

import re
from pathlib import Path
from typing import Any

from treevault.exchange.pickles import deepspeed
from treevault.exchange.signatures import check_downloaded
from treevault.objects.state_dicts import saved_items
from treevault.transfer.reader import Reader
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node

BEST_MODEL = "best-model"
"""The tag that keeps retention from the checkpoint which `load_best_model_at_end` will need."""
STATE = "trainer_state.json"
ARGUMENTS, PICKLED_ARGUMENTS = "training_args.json", "training_args.bin"
UNFINISHED_MARK = "checkpoint-is-incomplete.txt"
NOTE = ".treevault"
"""The file in which VaultCallback notes which checkpoint a folder is."""
STEP_FOLDER = re.compile(r"checkpoint-(\d+)")

_RESUME_PICKLES = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|dl_state_dict|pytorch_model_fsdp"
    r"|pytorch_model(?=_\d))(_\d+)?(_rank\d+)?\.(pt|pth|bin)|(random_states|custom_checkpoint)_\d+\.pkl"
    rf"|global_step\d+/.*\.pt|{deepspeed.STATES.pattern}|.*\.distcp|(.*/)?\.metadata",
    re.IGNORECASE,
)


def is_resume_pickle(name: str) -> bool:
    """Whether a resume unpickles the file of this name."""
    return bool(_RESUME_PICKLES.fullmatch(name))


def is_trainer_step(folder: Path) -> bool:
    """Tell a checkpoint from a finished model, which often has a trainer_state.json too."""
    return (folder / STATE).is_file() and (
        bool(STEP_FOLDER.fullmatch(folder.resolve().name))
        or any(is_resume_pickle(file.name) for file in folder.iterdir())
    )


def is_accelerate_step(folder: Path) -> bool:
    """Whether Accelerate's `save_state` wrote the folder. It ends with the random states."""
    return any(folder.glob("random_states_*.pkl"))


def trainer_steps(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    """Return an `output_dir`'s finished checkpoints by step, and its unfinished ones."""
    named = [entry for entry in folder.iterdir() if STEP_FOLDER.fullmatch(entry.name)]
    # The Trainer writes its state last.
    steps = {int(e.name.partition("-")[2]): e for e in named if (e / STATE).is_file()}
    return steps, [entry for entry in named if entry not in steps.values()]


def read_state(folder: Path) -> dict[str, Any]:
    check_downloaded(folder / STATE)
    state = parse_json((folder / STATE).read_bytes(), str(folder / STATE), nan=True)
    if type(state) is not dict or type(state.get("global_step")) is not int:
        raise InvalidInput(f"{folder / STATE} has no whole number as its global_step")
    return state


def metrics_of(state: dict[str, Any]) -> dict[str, float]:
    """Collect the numbers that were logged at the checkpoint's own step."""
    return {
        name: float(value)
        for entry in state.get("log_history") or ()
        if type(entry) is dict and entry.get("step") == state["global_step"]
        for name, value in entry.items()
        if name != "step" and isinstance(value, int | float)
    }


def best_step(state: dict[str, Any]) -> int | None:
    found = STEP_FOLDER.findall(str(state.get("best_model_checkpoint")))
    return int(found[-1]) if found else None


def stored_state(content: Content) -> Array | bytes | None:
    """Find the trainer_state.json of a Trainer's checkpoint. Older ones have it in the tree."""
    by_name = saved_items(content.tree)
    state = content.files.get(STATE, by_name.get(STATE))
    has_files_as_keys = any(
        type(name) is str and name.endswith((".safetensors", ".bin", ".pt", ".pth", "/"))
        for name, child in by_name.items()
        if type(child) is Node
    )
    return state if has_files_as_keys and isinstance(state, Array | bytes) else None


def trainer_state(store: Store, ref: Ref) -> dict[str, Any] | None:
    """Parse a checkpoint's trainer_state.json. Returns None if it is no Trainer's checkpoint."""
    with Reader(store, ref) as reader:
        if (stored := stored_state(reader.content)) is None:
            return None
        text = stored if isinstance(stored, bytes) else b"".join(reader.stream(stored))
    state: dict[str, Any] = parse_json(text, f"the {STATE} of {ref}", nan=True)
    return state
