"""A repository's files in a directory, with the syncs that make them survive a power cut."""

import ctypes
import errno
import fcntl
import os
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from treevault_schemas.chunks import Buffer
from treevault_schemas.errors import Forbidden, RepositoryError, StorageFull
from treevault_schemas.store import HOLD_SECONDS

SCRATCH, RESERVE = "treevault.tmp", "treevault.reserve"
_PART = ".part"
_OPEN_FILES = 16
"""Of one call. 32 threads then stay well under the usual limit of 1,024."""
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_UNREADABLE = (errno.ENOENT, errno.EIO, errno.EBADMSG)

if sys.platform == "linux":
    _sync_file_range = ctypes.CDLL(None).sync_file_range
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)


class Local:
    late_removal = 0.0

    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._durable_folders: set[str] = set()

    @property
    def scratch(self) -> Path:
        path = Path(self.location, SCRATCH)
        with self._errors():
            path.mkdir(exist_ok=True)
        return path

    def create(self) -> None:
        """Make the directory, and those above it."""
        root = Path(self.location)
        with self._errors():
            new = [path for path in (root, *root.parents) if not path.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for path in new:
                _sync_folder(str(path.parent))

    def put(self, key: str, data: Buffer) -> None:
        with self._errors():
            folders = self._make_folders([key])
            self._replace(key, [data])
            self._sync_folders(folders)

    def add(self, files: Iterable[tuple[str, Iterable[Buffer]]]) -> None:
        files = iter(files)
        folders: set[str] = set()
        with self._errors():
            while group := list(islice(files, _OPEN_FILES)):
                folders |= self._make_folders([key for key, _ in group])
                self._add_group(group)
            self._sync_folders(folders)

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError), open(self._path(key), "rb", 0) as file:
            return file.readall()
        return None

    def read_into(self, key: str, size: int, offset: int, into: memoryview) -> bytes | None:
        with self._errors():
            try:
                with open(self._path(key), "rb") as file:
                    if os.fstat(file.fileno()).st_size != size:
                        return file.read(size)
                    file.seek(offset)
                    return None if file.readinto(into) == len(into) else b""
            except OSError as error:
                if error.errno in _UNREADABLE:
                    return b""
                raise

    def size(self, key: str) -> int | None:
        with self._errors(), suppress(FileNotFoundError):
            return os.stat(self._path(key)).st_size
        return None

    def keys(self, folder: str) -> list[str]:
        found: list[str] = []
        with self._errors(), suppress(FileNotFoundError), os.scandir(self._path(folder)) as entries:
            for entry in entries:
                key = f"{folder}/{entry.name}"
                found += self.keys(key) if entry.is_dir() else [key]
        return found

    def remove(self, keys: Sequence[str]) -> None:
        with self._errors():
            for key in keys:
                with suppress(FileNotFoundError):
                    os.unlink(self._path(key))
            for folder in {os.path.dirname(key) for key in keys}:
                with suppress(FileNotFoundError):
                    _sync_folder(self._path(folder))

    def reserve(self, size: int) -> None:
        held = self.size(RESERVE) or 0
        if held < size:
            with self._errors(), ExitStack() as closing:
                file = os.open(self._path(RESERVE), os.O_WRONLY | os.O_CREAT, 0o666)
                closing.callback(os.close, file)
                os.lseek(file, held, os.SEEK_SET)
                # Random, since a file system that compresses would set nothing aside for zeros.
                _write(file, [os.urandom(size - held)])

    def free_reserve(self) -> None:
        with self._errors(), suppress(FileNotFoundError):
            os.unlink(self._path(RESERVE))

    def tidy(self) -> None:
        for key in self.keys(SCRATCH):
            with self._errors(), suppress(FileNotFoundError):
                path = self._path(key)
                if key.endswith(_PART) and os.stat(path).st_mtime < time.time() - HOLD_SECONDS:
                    os.unlink(path)

    def _add_group(self, files: list[tuple[str, Iterable[Buffer]]]) -> None:
        with ExitStack() as closing:
            written = []
            for key, data in files:
                try:
                    file = os.open(self._path(key), _NEW_FILE, 0o666)
                except FileExistsError:
                    # Another writer may have just finished it, so it must never hold less.
                    self._replace(key, data)
                    continue
                closing.callback(os.close, file)
                _write(file, data)
                if sys.platform == "linux" and len(files) > 1:
                    _sync_file_range(file, 0, 0, 2)  # The disk starts now, not at the first fsync.
                written.append(file)
            for file in written:
                _sync(file)

    def _replace(self, key: str, data: Iterable[Buffer]) -> None:
        part = self._path(f"{SCRATCH}/{uuid.uuid4().hex}{_PART}")
        try:
            file = os.open(part, _NEW_FILE, 0o666)
        except FileNotFoundError:
            file = os.open(self.scratch / os.path.basename(part), _NEW_FILE, 0o666)
        try:
            _write(file, data)
            _sync(file)
            os.replace(part, self._path(key))
        except BaseException:
            with suppress(OSError):
                os.unlink(part)
            raise
        finally:
            os.close(file)

    def _make_folders(self, keys: list[str]) -> set[str]:
        """Returns the folders whose entries have to be synced for these keys to last."""
        folders = set()
        for key in keys:
            folders.add(folder := os.path.dirname(key))
            # A folder that exists may be another process's, made a moment ago and not yet synced.
            while folder and folder not in self._durable_folders:
                os.makedirs(self._path(folder), exist_ok=True)
                folders.add(folder := os.path.dirname(folder))
        return folders

    def _sync_folders(self, folders: set[str]) -> None:
        for folder in sorted(folders):
            _sync_folder(self._path(folder))
        self._durable_folders |= folders

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._durable_folders = set()  # One may have been removed.
            cause = f"{error.filename or self.location}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageFull(f"{cause}; delete checkpoints or make room") from error
            if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise Forbidden(cause) from error
            raise RepositoryError(cause) from error


def _write(file: int, pieces: Iterable[Buffer]) -> None:
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            rest = rest[os.write(file, rest) :]


def _sync(file: int) -> None:
    if sys.platform == "darwin":  # Its fsync stops at the drive's cache.
        with suppress(OSError):  # Network file systems lack this call.
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file)


def _sync_folder(path: str) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        _sync(folder)
    except OSError as error:
        if error.errno != errno.EINVAL:  # SMB and some FUSE mounts have no such operation.
            raise
    finally:
        os.close(folder)
