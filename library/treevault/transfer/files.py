"""The files beside a checkpoint's tree, on their way in and out."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias

from treevault.transfer.reader import Reader
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import InvalidInput, NotFound
from treevault_schemas.manifest.content import Content
from treevault_schemas.manifest.files import check_file_names, file_form
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array

GivenFiles: TypeAlias = str | os.PathLike[str] | Mapping[str, Buffer | str | os.PathLike[str]]
"""A folder, or names with their bytes or the paths to read."""
Listed: TypeAlias = dict[str, bytes | Path]

_log = logging.getLogger("treevault")


def list_files(given: GivenFiles | None) -> Listed:
    """Check the names, and that each path is a file. Nothing is read yet."""
    if isinstance(given, str | os.PathLike):
        given = files_under(Path(given).expanduser(), hidden=False)
    if not isinstance(given, Mapping | None):
        raise InvalidInput(f"files is a folder or a dict, not a {type(given).__name__}")
    check_file_names(given or {})
    return {name: _checked(name, value) for name, value in sorted((given or {}).items())}


def is_hidden(entry: Path) -> bool:
    """Whether it is the like of `.git` or `.env`, which hold secrets and are no part of a model."""
    return entry.name.startswith(".") and entry.name != ".gitattributes"


def files_under(folder: Path, hidden: bool = True) -> dict[str, Path]:
    """List the files at any depth by their relative names, following links."""
    left_out: list[str] = []

    def below(inside: Path, parents: frozenset[Path]) -> Iterator[Path]:
        with _reading(inside):
            real, entries = inside.resolve(), sorted(inside.iterdir())
        if real in parents:
            raise InvalidInput(f"{inside} is a link to a folder that holds it")
        for entry in entries:
            if is_hidden(entry) and not hidden:
                left_out.append(entry.relative_to(folder).as_posix())
            else:
                yield from below(entry, parents | {real}) if entry.is_dir() else [entry]

    files = {file.relative_to(folder).as_posix(): file for file in below(folder, frozenset())}
    if left_out:
        _log.warning("left out the hidden files of %s: %.500s", folder, ", ".join(left_out))
    return files


def without(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """Drop the names that match a shell pattern. A pattern that matches none is an error.

    >>> without(["config.json", "onnx/model.onnx"], ["onnx/*"])
    ['config.json']
    """
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InvalidInput(f"exclude_files has {pattern!r:.200}, which matches no file")
    return [name for name in names if not any(fnmatchcase(name, p) for p in patterns)]


def read_now(files: Listed) -> Listed:
    """The same files in memory, safe from later changes to the disk."""
    return {name: _bytes_of(value) for name, value in files.items()}


def size_of(files: Listed) -> int:
    """Add up the sizes. A file that has gone counts as empty, and `write_files` refuses it."""
    paths = [value for value in files.values() if isinstance(value, Path) and os.path.isfile(value)]
    held = sum(len(value) for value in files.values() if isinstance(value, bytes))
    return held + sum(map(os.path.getsize, paths))


def write_files(writer: Writer, files: Listed) -> dict[str, Array]:
    return {name: _write(writer, value) for name, value in files.items()}


def add_files(
    store: Store, ref: Ref, files: Listed, compress: bool, overwrite: bool, force: bool
) -> Checkpoint:
    step = store.checkpoint(ref).step
    commit = Commit(ref.run, step, overwrite=overwrite, force=force, attach=True)
    with Writer(store, compress=compress) as writer:
        return writer.commit(commit, Content(None, files=write_files(writer, files)))


class Files(Mapping[str, bytes]):
    """A checkpoint's files by name. Each is read, and verified, when it is asked for."""

    def __init__(self, store: Store, ref: Ref) -> None:
        manifest = store.manifest(ref)
        self._store, self.checkpoint = store, manifest.checkpoint
        self.sizes = {name: array.form.nbytes for name, array in manifest.content.files.items()}

    def __getitem__(self, name: str) -> bytes:
        return b"".join(self.stream(name))

    def __contains__(self, name: object) -> bool:
        return name in self.sizes

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"<the files of {self.checkpoint.ref}: {list(self)}>"

    def stream(self, name: str) -> Iterator[memoryview]:
        """A file of any size, a few megabytes at a time."""
        if name not in self:
            raise KeyError(name)
        with Reader(self._store, Ref(self.checkpoint.run, self.checkpoint.step)) as reader:
            if reader.checkpoint.id != self.checkpoint.id:
                raise NotFound(f"{self.checkpoint.ref} has changed since its files were listed")
            yield from reader.stream(reader.content.files[name])


def _checked(name: str, value: object) -> bytes | Path:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if not isinstance(value, str | os.PathLike):
        raise InvalidInput(f"the file {name!r} is bytes or a path, not a {type(value).__name__}")
    path = Path(value).expanduser()
    if not os.path.isfile(path):
        raise InvalidInput(
            f"the file {name!r}: {os.fspath(value)!r:.200} is not the path of a regular file"
            + "; pass text as bytes, with .encode()" * isinstance(value, str)
        )
    return path


def _bytes_of(value: bytes | Path) -> bytes:
    if isinstance(value, bytes):
        return value
    with _reading(value):
        return value.read_bytes()


def _write(writer: Writer, value: bytes | Path) -> Array:
    if isinstance(value, bytes):
        return writer.array(file_form(len(value)), Source((value,), borrowed=True))
    with _reading(value), value.open("rb") as file:
        form = file_form(os.fstat(file.fileno()).st_size)
        array = writer.array(form, Source(iter(lambda: file.read(CHUNK_SIZE), b"")))
    return array


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
