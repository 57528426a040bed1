"""Files and folders that appear whole and durable, or leave what was there."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from treevault.exchange.foreign_errors import file_errors
from treevault_schemas.errors import Conflict, InvalidInput

_OVERWRITE = "pass overwrite=True, or --overwrite, to replace it"


@contextmanager
def durable_file(file: Path) -> Iterator[BinaryIO]:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("xb") as out:
        yield out
        out.flush()
        os.fsync(out.fileno())


@contextmanager
def staged_file(file: Path, overwrite: bool) -> Iterator[BinaryIO]:
    # A link is replaced, not followed: Hugging Face's cache shares its files through links.
    partial = _beside(file, "partial")
    with file_errors("write", file):
        if file.is_file() and not overwrite:
            raise Conflict(f"{file} exists; {_OVERWRITE}")
        try:
            with durable_file(partial) as out:
                if file.is_file():
                    partial.chmod(file.stat().st_mode & 0o777)
                yield out
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(file.parent)


@contextmanager
def staged_folder(folder: Path, names: Collection[str], overwrite: bool) -> Iterator[Path]:
    """Give an empty folder to write `names` into, which then takes the place of `folder`."""
    with file_errors("write", folder):
        folder = folder.resolve()
        _check_replaceable(folder, names, overwrite)
        partial, old = _beside(folder, "partial"), _beside(folder, "replaced")
        try:
            partial.mkdir(parents=True)
            if folder.exists():
                partial.chmod(folder.stat().st_mode & 0o7777)
            yield partial
            for inside, _, _ in os.walk(partial):
                _sync_folder(Path(inside))
            _check_replaceable(folder, names, overwrite)
            if folder.exists():
                folder.rename(old)
            partial.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(partial, ignore_errors=True)
        _sync_folder(folder.parent)
        shutil.rmtree(old, ignore_errors=True)


def _check_replaceable(folder: Path, names: Collection[str], overwrite: bool) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise Conflict(f"{folder} is a file, where the export would put a folder")
    if folder.is_mount() or Path.cwd().is_relative_to(folder):
        raise InvalidInput(
            f"{folder} is in use as a mount or as the working directory, so an export cannot take "
            "its place whole; name a new folder inside it"
        )
    entries = sorted(folder.iterdir())
    if entries and not overwrite:
        raise Conflict(f"{folder} is not empty; name a new folder, or {_OVERWRITE}")
    # A mistyped name must not cost a repository, a vault or a job's checkpoints.
    if not names and any((folder / mark).is_file() for mark in ("_METADATA", ".metadata")):
        return  # One tree of Orbax or DCP replaces another, whose subfolders are its arrays.
    written = {name.partition("/")[0] for name in names} | {"__pycache__"}
    for entry in entries:
        if entry.is_dir() and entry.name not in written:
            raise Conflict(
                f"replacing {folder} would delete {entry.name}/, which is no part of this model; "
                "move that away, or name a new folder"
            )


def _beside(place: Path, state: str) -> Path:
    return place.with_name(f".treevault-{uuid.uuid4().hex}.{state}")


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
