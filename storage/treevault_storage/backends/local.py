"""A repository's files in a directory, with the syncs that make them survive a power cut."""

import ctypes
import errno
import fcntl
import os
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from blake3 import blake3

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import Forbidden, RepositoryError, StorageFull
from treevault_schemas.limits import MiB
from treevault_storage.backends.interface import Stat

SCRATCH, RESERVE = "treevault.tmp", "treevault.reserve"
_UNREADABLE = (errno.EIO, errno.EBADMSG)
_GONE = (errno.ENOENT, errno.ESTALE)

if sys.platform == "linux":
    _sync_file_range = ctypes.CDLL(None).sync_file_range
    _sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    # Not `os.posix_fallocate`, which writes every block where the file system lacks the call.
    _fallocate = ctypes.CDLL(None).fallocate
    _fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Local:
    def __init__(self, root: Path) -> None:
        self.location = str(root)
        self._durable_folders: set[str] = set()

    @property
    def scratch(self) -> Path:
        path = Path(self.location, SCRATCH)
        with self._errors():
            path.mkdir(exist_ok=True)
        return path

    def make_root(self) -> None:
        """Make the directory, and those above it."""
        root = Path(self.location)
        with self._errors():
            new = [path for path in (root, *root.parents) if not path.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for path in new:
                _sync_folder(str(path.parent))

    def create(self, key: str) -> "_NewFile":
        with self._errors():
            return _NewFile(self, key, self._open(key, os.O_EXCL))

    def put(self, key: str, data: Buffer) -> None:
        with self._errors():
            self._write_whole(key, data)
            self._sync_entry(key)

    def replace(self, key: str, data: Buffer) -> None:
        part = f"{SCRATCH}/{uuid.uuid4().hex}"
        with self._errors():
            try:
                self._write_whole(part, data)
                os.replace(self._path(part), self._path(key))
            except BaseException:
                with suppress(OSError):
                    os.unlink(self._path(part))
                raise
            self._sync_entry(key)

    def sync(self, key: str) -> None:
        with self._errors(), suppress(FileNotFoundError), open(self._path(key), "rb", 0) as file:
            _sync(file.fileno())
            self._sync_entry(key)

    def get(self, key: str) -> bytes | None:
        with self._errors(), _unless_gone(), open(self._path(key), "rb", 0) as file:
            return file.readall()
        return None

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        done = 0
        with self._errors(), _unless_gone():
            try:
                with open(self._path(key), "rb", 0) as file:
                    file.seek(offset)
                    while done < len(into) and (count := file.readinto(into[done:])):
                        done += count
            except OSError as error:
                if error.errno not in _UNREADABLE:
                    raise
            return done
        return None

    def stat(self, key: str) -> Stat | None:
        with self._errors(), _unless_gone():
            return _stat(os.stat(self._path(key)))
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
        held = found.size if (found := self.stat(RESERVE)) else 0
        if held < size:
            with self._errors(), open(self._path(RESERVE), "ab", 0) as file:
                # Random, since a file system that compresses would set nothing aside for zeros.
                _write(file.fileno(), blake3(os.urandom(16)).digest(size - held), held)

    def free_reserve(self) -> None:
        with self._errors(), suppress(FileNotFoundError):
            os.unlink(self._path(RESERVE))

    def _write_whole(self, key: str, data: Buffer) -> None:
        file = self._open(key)
        try:
            _write(file, data, 0)
            # Only now: another writer of the same bytes may have been told that they are safe.
            if os.fstat(file).st_size > len(data):
                os.ftruncate(file, len(data))
            _sync(file)
        finally:
            os.close(file)

    def _open(self, key: str, flags: int = 0) -> int:
        flags |= os.O_WRONLY | os.O_CREAT
        try:
            return os.open(self._path(key), flags, 0o666)
        except FileNotFoundError:
            self._durable_folders = set()
            with suppress(FileExistsError):  # Not the root: a repository that is gone stays gone.
                os.mkdir(self._path(os.path.dirname(key)))
            return os.open(self._path(key), flags, 0o666)

    def _sync_entry(self, key: str) -> None:
        """Make the file's name durable."""
        _sync_folder(self._path(folder := os.path.dirname(key)))
        # A folder that exists may be another process's, made a moment ago and not yet synced.
        if folder and folder not in self._durable_folders:
            _sync_folder(self.location)
            self._durable_folders.add(folder)

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.filename or self.location}: {error.strerror}"
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise StorageFull(f"{cause}; delete checkpoints or make room") from error
            if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise Forbidden(cause) from error
            raise RepositoryError(cause) from error


class _NewFile:
    def __init__(self, backend: Local, key: str, file: int) -> None:
        self._backend, self._key, self._file, self._size = backend, key, file, 0

    def write(self, data: Buffer) -> None:
        if sys.platform == "linux" and len(data) >= MiB:
            # One extent now costs less than a reservation for each page. The size stays as it is.
            _fallocate(self._file, 1, self._size, len(data))
        with self._backend._errors():
            try:
                _write(self._file, data, self._size)
            except OSError:
                # A part of it would keep the last free bytes from the gc that is to make room.
                os.ftruncate(self._file, self._size)
                raise
        if sys.platform == "linux" and len(data) >= MiB:
            # The disk starts now, and not at the fsync.
            _sync_file_range(self._file, self._size, len(data), 2)
        self._size += len(data)

    def finish(self) -> Stat:
        with self._backend._errors():
            _sync(self._file)
            stat = _stat(os.fstat(self._file))
            self._close()
            self._backend._sync_entry(self._key)
        return stat

    def abort(self) -> None:
        with suppress(OSError):
            self._close()
            os.unlink(self._backend._path(self._key))

    def _close(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)


def _stat(found: os.stat_result) -> Stat:
    return Stat(found.st_size, f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}")


@contextmanager
def _unless_gone() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _GONE:
            raise


def _write(file: int, data: Buffer, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        count = os.pwrite(file, rest, offset)
        rest, offset = rest[count:], offset + count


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
