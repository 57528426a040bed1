"""The small files that stand at Lightning's checkpoint paths, and the tags made from those paths.

Lightning lists, dates and links checkpoint files itself, past any CheckpointIO. So each path gets a
pointer. The checkpoint behind it carries a tag made from the path, which keeps it from retention,
counts the paths that share it, and finds it if the file is lost.
"""

import io
import json
import os
import posixpath
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from fsspec.core import url_to_fs  # type: ignore[import-untyped]

from treevault.exchange.pickles.torch_file import read_torch
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.json.strict import parse_json
from treevault_schemas.runs.checkpoints import Checkpoint

PATH_TAG = r".*~[0-9a-f]{10}"

_MOST_BYTES = 8192
_MARK = b"treevault pointer"
_TARGET = re.compile(rb'\{"ref": "(?:[^"\\]|\\.)*", "id": "\w+"\}')


class Pointer(NamedTuple):
    ref: str
    id: str


def tag_for(path: str | Path) -> str:
    """Join the file's name and a hash that tells it from its namesakes in other directories."""
    filesystem, full = url_to_fs(str(path))
    directory, name = posixpath.split(full)
    if "file" in filesystem.protocol:
        directory = os.path.realpath(directory)
    shown = "".join(c if c.isprintable() and c != "@" else "_" for c in name[:180])
    return f"{shown}~{hash_of(os.fsencode(f'{directory}/{name}'))[:10]}"


def read_pointer(path: str | Path) -> Pointer | None:
    """Find the pointer's JSON among the file's bytes, without unpickling them."""
    head = _head(path)
    target = _TARGET.search(head) if _MARK in head else None
    return Pointer(**parse_json(target[0], f"the pointer {path}")) if target else None


def write_pointer(path: str | Path, checkpoint: Checkpoint) -> None:
    # `load_from_checkpoint` asks no plugin. It starts by parsing this version, and quotes it in
    # its error. Any file that torch cannot read would bring the advice of weights_only=False.
    advice = f"this file is a {_MARK.decode()}: use VaultCheckpointIO.load_model(YourModule, path)"
    target = json.dumps(Pointer(checkpoint.ref, checkpoint.id)._asdict())
    torch.save({"pytorch-lightning_version": advice, "treevault": target}, data := io.BytesIO())
    filesystem, full = url_to_fs(str(path))
    directory, name = posixpath.split(full)
    filesystem.makedirs(directory, exist_ok=True)
    staged = f"{directory}/.{name}.{os.getpid()}.tmp"
    filesystem.pipe_file(staged, data.getvalue())
    if _is_folder_of_shards(path):  # Lightning's own save would replace it too.
        filesystem.rm(full, recursive=True)
    filesystem.mv(staged, full)


def is_missing(path: str | Path) -> bool:
    """Tell whether the path holds nothing. An empty file, as a power cut leaves it, is nothing."""
    return not (_head(path) or _is_folder_of_shards(path))


def holds_weights(path: str | Path) -> bool:
    """Tell a file or folder that Lightning wrote without the plugin from a pointer."""
    return not is_missing(path) and read_pointer(path) is None


def load_file(path: str | Path, device: str | torch.device) -> Any:
    """Read a whole checkpoint file, which Lightning wrote without the plugin."""
    filesystem, full = url_to_fs(str(path))
    with TemporaryDirectory() as scratch:
        if "file" not in filesystem.protocol:
            remote, full = full, os.path.join(scratch, posixpath.basename(full))
            filesystem.get_file(remote, full)
        return read_torch(Path(full), device, lazily=False)


def last_files(directory: str | Path) -> list[str]:
    """List the files among which `ckpt_path="last"` chooses."""
    filesystem, full = url_to_fs(str(directory))
    names = map(posixpath.basename, filesystem.ls(full, False) if filesystem.isdir(full) else [])
    paths = [os.path.join(directory, n) for n in names if re.fullmatch(r"last.*\.ckpt", n)]
    return [path for path in paths if not is_missing(path)]


def _is_folder_of_shards(path: str | Path) -> bool:
    filesystem, full = url_to_fs(str(path))
    return bool(filesystem.isfile(f"{full}/meta.pt"))


def _head(path: str | Path) -> bytes:
    filesystem, full = url_to_fs(str(path))
    return bytes(filesystem.head(full, _MOST_BYTES)) if filesystem.isfile(full) else b""
