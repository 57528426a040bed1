"""The `checkpoint-<step>` folders in a Trainer's `output_dir`, and the states in them."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeAlias

from treevault.exchange.trainer import NOTE, STATE, STEP_FOLDER, UNFINISHED_MARK
from treevault.transfer.files import files_under
from treevault_schemas.errors import InvalidInput
from treevault_schemas.json.strict import parse_json
from treevault_schemas.runs.checkpoints import Checkpoint

State: TypeAlias = dict[str, Any]
"""The contents of a `trainer_state.json`."""


@dataclass(frozen=True)
class Folder:
    output_dir: Path
    step: int

    @classmethod
    def all_in(cls, output_dir: Path) -> list[Self]:
        """List the folders, the highest step first."""
        matches = (STEP_FOLDER.fullmatch(path.name) for path in output_dir.glob("checkpoint-*"))
        return [cls(output_dir, n) for n in sorted((int(m[1]) for m in matches if m), reverse=True)]

    @property
    def path(self) -> Path:
        return self.output_dir / f"checkpoint-{self.step}"

    def state(self) -> State | None:
        """Read the Trainer's state. It is written last, so an unfinished folder gives None."""
        state = None if (self.path / UNFINISHED_MARK).exists() else self._read(STATE)
        return state if state and state.get("global_step") == self.step else None

    def write_state(self, state: State) -> None:
        (self.path / STATE).write_text(json.dumps(state, indent=2, sort_keys=True) + "\n")

    def written_at(self) -> int | None:
        with suppress(FileNotFoundError):
            return (self.path / STATE).stat().st_mtime_ns
        return None

    def stored_as(self) -> tuple[str, str] | None:
        """Return the ref and the id of the checkpoint that the folder was saved as or made from."""
        note = self._read(NOTE)
        return (str(note.get("ref")), str(note.get("id"))) if note else None

    def is_still(self, checkpoint: Checkpoint) -> bool:
        """Tell whether the folder's note names this checkpoint, and no noted file has changed."""
        noted = (self._read(NOTE) or {}).get("files")
        if self.stored_as() != (checkpoint.ref, checkpoint.id) or not isinstance(noted, dict):
            return False
        now = self._sizes_and_times()
        return all(now.get(name) == marks for name, marks in noted.items())

    def note_stored_as(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            (self.path / NOTE).unlink(missing_ok=True)
        else:
            note = {"ref": checkpoint.ref, "id": checkpoint.id, "files": self._sizes_and_times()}
            (self.path / NOTE).write_text(json.dumps(note) + "\n")

    def _sizes_and_times(self) -> dict[str, list[int]]:
        stats = {name: file.stat() for name, file in files_under(self.path).items() if name != NOTE}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            parsed = parse_json((self.path / name).read_bytes(), name, nan=True)
        except (FileNotFoundError, NotADirectoryError, InvalidInput):
            return None
        return parsed if isinstance(parsed, dict) else None


def continues(state: State, earlier: State | None) -> bool:
    """Tell whether `state` is of the same training as `earlier`, by what both have logged."""
    if earlier is None:
        return False
    logged = earlier.get("log_history", [])
    # As text, a NaN equals itself.
    return json.dumps(state.get("log_history", [])[: len(logged)]) == json.dumps(logged)
