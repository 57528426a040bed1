"""A model's folder that is kept at a ref's newest checkpoint, for engines that reload from disk.

Each checkpoint is written to a folder of its own, and the name that the user gave is a link that
moves from one finished folder to the next.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treevault.exchange.folder import folder_of
from treevault.exchange.foreign_errors import file_errors
from treevault.exchange.staging import durable_file, staged_folder
from treevault.loading.watch import Newest
from treevault.transfer.held import HeldChunks, whole_reads
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.paths import leaves_with_paths


def keep_folder(newest: Newest, link: Path, path: str) -> Iterator[tuple[Checkpoint, Path]]:
    """Yield each checkpoint with its own folder, once `link` leads to that folder."""
    link = Path(os.path.abspath(link.expanduser()))
    versions, held = link.with_name(f".{link.name}.treevault"), HeldChunks()
    _check_replaceable(link, versions)
    newest.with_files = True
    while (state := newest.wait()) != "over":
        if state == "quiet":
            continue
        try:
            reader = Reader(newest.store, newest.ref)
        except NotFound:  # It was deleted just now.
            continue
        with reader:
            # One file has all the weights, so that a reader who opens the link cannot mix steps.
            files = folder_of(reader, path, sharded=False, for_user=True)
            leaves = leaves_with_paths(reader.content.tree)
            paths = {leaf: place for place, leaf in leaves if type(leaf) is Array}
            arrays = dict.fromkeys(array for file in files.values() for array in file.arrays)
            reader.held = held = held.advance(reader, whole_reads(arrays), paths)
        newest.seen = checkpoint = reader.checkpoint
        folder = versions / f"{checkpoint.step}-{checkpoint.id}"
        if not folder.exists():
            with staged_folder(folder, files, overwrite=False) as staged:
                for name, file in files.items():
                    with durable_file(staged / name) as out:
                        out.writelines(file)
        _move_link(link, folder)
        yield checkpoint, folder
        newest.renew()


def _check_replaceable(link: Path, versions: Path) -> None:
    with file_errors("write", link):
        if link.is_symlink() and link.readlink().parent == Path(versions.name):
            return
        with suppress(OSError):
            link.rmdir()
        if os.path.lexists(link):
            raise Conflict(f"{link} exists, and `follow` did not make it; name a new folder")


def _move_link(link: Path, folder: Path) -> None:
    """Point `link` at `folder`. One older folder stays, for the readers that are still in it."""
    with file_errors("write", link):
        kept, fresh = {folder.name, link.resolve().name}, folder.with_name("link")
        fresh.unlink(missing_ok=True)
        fresh.symlink_to(folder.relative_to(link.parent))
        fresh.replace(link)
        for old in folder.parent.iterdir():
            if old.name not in kept:
                shutil.rmtree(old, ignore_errors=True)
