"""Lightning's checkpoints in a vault.

Lightning lists, dates and links checkpoint files itself, past any CheckpointIO. So each path still
gets a file, a pointer of a few lines. The checkpoint behind it carries a tag made from that path,
which keeps it from retention, counts the paths that share it, and finds it if the file is lost.
"""

import json
import os
import posixpath
import re
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from lightning.fabric.plugins import CheckpointIO, TorchCheckpointIO

from treevault.integrations.destination import Destination
from treevault.vault import Location, Vault
from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.chunks import hash_of
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.refs import parse_ref

_HEADER = (
    b"# A treevault pointer. Load it with treevault.integrations.lightning.VaultCheckpointIO.\n"
)


class VaultCheckpointIO(CheckpointIO):
    """`Trainer(plugins=VaultCheckpointIO("checkpoints", "mnist"))` saves to the run `mnist`.

    `vault` is a Vault, or a directory or URL to open. A checkpoint's step is `global_step`.
    """

    def __init__(self, vault: Vault | Location, run: str) -> None:
        self._to = Destination(vault, run)
        self._loaded: set[str] = set()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise InvalidInput("VaultCheckpointIO takes no storage_options")
        tag, previous = _tag(path), self._pointed_at(path)
        # With its file lost, an earlier training's checkpoint is replaced only by its own resume.
        if previous is None and tag in self._loaded:
            previous = self._tagged(path)
        # The previous one goes last, so that the path has a checkpoint at every moment.
        saved = self._save(checkpoint, path, previous)
        _write_pointer(path, saved)
        if previous and previous.ref != saved.ref and tag in previous.tags:
            self._release(previous, tag if previous.run != saved.run else None)

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """`path` may also be a ref, or a file that Lightning wrote before the move to treevault."""
        if not isinstance(map_location, str | torch.device | None):
            raise InvalidInput("map_location is a device here, such as 'cpu'")
        if not _HEADER.startswith(_read(path)[: len(_HEADER)]):
            return TorchCheckpointIO().load_checkpoint(path, map_location or "cpu", True)  # type: ignore[arg-type]
        found = self._pointed_at(path) or self._tagged(path) or self._named(path)
        if found is None:
            raise NotFound(f"the vault has no checkpoint for {path} in the run {self._to.run}")
        self._loaded.add(_tag(path))
        checkpoint: dict[str, Any] = self._to.vault.load(found.ref, device=map_location or "cpu")
        return checkpoint

    def remove_checkpoint(self, path: str | Path) -> None:
        found, tag = self._pointed_at(path) or self._tagged(path), _tag(path)
        TorchCheckpointIO().remove_checkpoint(path)
        if found and tag in found.tags:
            self._release(found, tag)

    def teardown(self) -> None:
        self._to.close()

    def restore_pointers(self, dirpath: str | Path) -> None:
        """Write again the files of a lost `dirpath`, in which `ckpt_path="last"` looks."""
        saved = [item for run in self._runs() for item in self._to.vault.checkpoints(run)]
        newest: dict[str, Checkpoint] = {}
        for checkpoint in sorted(saved, key=lambda item: item.created):
            for tag in checkpoint.tags:
                path = os.path.join(dirpath, tag.rpartition("~")[0])
                if _tag(path) == tag:
                    newest.pop(path, None)
                    newest[path] = checkpoint
        for path, checkpoint in newest.items():  # Oldest first: Lightning compares their times.
            if not _read(path):
                _write_pointer(path, checkpoint)

    def _save(
        self, checkpoint: dict[str, Any], path: str | Path, previous: Checkpoint | None
    ) -> Checkpoint:
        """A step holds one tree. Where another path has a different one, try `run~1`, `run~2`…"""
        step, tag = checkpoint.get("global_step"), _tag(path)
        for run in (f"{self._to.run}~{number}" if number else self._to.run for number in count()):
            own = previous and (previous.run, previous.step, previous.tags) == (run, step, (tag,))
            try:
                return self._to.vault.save(
                    run,
                    checkpoint,
                    step=step,
                    metrics=_scores(checkpoint, path),
                    meta={"epoch": checkpoint["epoch"]} if "epoch" in checkpoint else {},
                    tags=[tag],
                    overwrite=bool(own),
                    force=bool(own),
                )
            except Conflict:
                if self._named(f"{run}@{step}") is None:
                    raise
        raise AssertionError("unreachable")

    def _release(self, checkpoint: Checkpoint, tag: str | None) -> None:
        # A Conflict means that another path, or the user, has a tag on it still.
        with suppress(NotFound, Conflict):
            if tag:
                self._to.vault.untag(checkpoint.run, tag)
            self._to.vault.delete(checkpoint.ref)

    def _pointed_at(self, path: str | Path) -> Checkpoint | None:
        try:
            pointer = json.loads(_read(path).removeprefix(_HEADER))
            found = self._named(pointer["ref"])
            return found if found and found.id == pointer["id"] else None
        except (ValueError, KeyError, TypeError):
            return None

    def _tagged(self, path: str | Path) -> Checkpoint | None:
        found = filter(None, (self._named(f"{run}@{_tag(path)}") for run in self._runs()))
        return max(found, key=lambda checkpoint: checkpoint.created, default=None)

    def _named(self, ref: str | Path) -> Checkpoint | None:
        try:
            return self._to.find(parse_ref(str(ref)))
        except InvalidInput:
            return None

    def _runs(self) -> list[str]:
        ours = re.compile(re.escape(self._to.run) + "(~[0-9]+)?")
        return [run.name for run in self._to.vault.runs() if ours.fullmatch(run.name)]


def _tag(path: str | Path) -> str:
    """The file's name, and a hash that tells it from its namesakes in other directories."""
    filesystem, full = url_to_fs(str(path))
    directory, name = posixpath.split(full)
    if "file" in filesystem.protocol:
        directory = os.path.realpath(directory)
    shown = "".join(c if c.isprintable() and c != "@" else "_" for c in name[:180])
    return f"{shown}~{hash_of(os.fsencode(f'{directory}/{name}'))[:10]}"


def _scores(checkpoint: dict[str, Any], path: str | Path) -> dict[str, float]:
    """What each ModelCheckpoint ranks this path by. Its `current_score` may be an older step's."""
    return {
        state["monitor"]: float(state["best_k_models"][str(path)])
        for state in checkpoint.get("callbacks", {}).values()
        if isinstance(state, dict) and str(path) in state.get("best_k_models", ())
    }


def _read(path: str | Path) -> bytes:
    """Enough of a file to hold a pointer; nothing if there is none."""
    filesystem, full = url_to_fs(str(path))
    return bytes(filesystem.head(full, 4096)) if filesystem.isfile(full) else b""


def _write_pointer(path: str | Path, checkpoint: Checkpoint) -> None:
    filesystem, full = url_to_fs(str(path))
    directory, name = posixpath.split(full)
    filesystem.makedirs(directory, exist_ok=True)
    staged = f"{directory}/.{name}.{os.getpid()}.tmp"
    pointer = json.dumps({"ref": checkpoint.ref, "id": checkpoint.id})
    filesystem.pipe_file(staged, _HEADER + pointer.encode() + b"\n")
    filesystem.mv(staged, full)
