"""What the states of the ModelCheckpoint callbacks in a checkpoint say about paths and scores."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from treevault.integrations.lightning.pointers import is_missing
from treevault_schemas.runs.labels import Mode


class Score(NamedTuple):
    metric: str
    mode: Mode
    value: float


def scores(checkpoint: dict[str, Any], path: str | Path) -> list[Score]:
    """List what each callback ranks this path by. Its `current_score` may be an older step's."""
    return [
        Score(state["monitor"], "max" if "'mode': 'max'" in key else "min", float(ranked))
        for key, state in _states(checkpoint).items()
        if (ranked := state["best_k_models"].get(str(path))) is not None
    ]


def named_paths(checkpoint: dict[str, Any]) -> set[str]:
    return {
        path
        for state in _states(checkpoint).values()
        for path in (*state["best_k_models"], state["best_model_path"], state["last_model_path"])
    }


def carry_over(
    checkpoint: dict[str, Any], callbacks: list[Any], is_ours: Callable[[str], bool]
) -> set[str]:
    """Change the saved states so that these callbacks go on ranking what the run still has.

    ModelCheckpoint forgets its ranking when its directory changes, and never removes a path in
    another directory. Returns those paths, which the plugin has to remove in its place.
    """
    elsewhere, states = set(), _states(checkpoint)
    for callback in callbacks:
        if (state := states.get(callback.state_key)) is None:
            continue
        state["dirpath"] = callback.dirpath
        state["best_k_models"] = {p: s for p, s in state["best_k_models"].items() if is_ours(p)}
        if state["last_model_path"] and not is_ours(state["last_model_path"]):
            state["last_model_path"] = ""
        rotated = {*state["best_k_models"], state["last_model_path"]}
        if callback.save_top_k == 1:
            rotated.add(state["best_model_path"])
        here = os.path.join(callback.dirpath, "")
        elsewhere |= {path for path in rotated if path and not path.startswith(here)}
        moved = here + os.path.basename(state["last_model_path"])
        if state["last_model_path"] in elsewhere and (is_missing(moved) or is_ours(moved)):
            state["last_model_path"] = moved  # Otherwise it changes between two saves of one step.
    return elsewhere


def _states(checkpoint: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        key: state
        for key, state in checkpoint.get("callbacks", {}).items()
        if isinstance(state, dict) and "best_k_models" in state
    }
