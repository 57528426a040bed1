"""A repository's files in a directory, on a local disk or a network file system.

Every change comes with the syncs that make it survive a power cut.
"""

import ctypes
import errno
import fcntl
import os
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from blake3 import blake3

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import (
    Forbidden,
    RepositoryError,
    StorageFull,
    Unavailable,
    Unreadable,
)
from treevault_schemas.limits import MiB
from treevault_storage.backends.interface import Stat

T = TypeVar("T")

SCRATCH = "treevault.tmp"
RESERVE = [f"{SCRATCH}/reserve-{number:02}" for number in range(24)]
"""The reserve is many files, so that each deletion on a full disk finds both bytes and an inode."""
_RESERVE_FOR_GC = 8
_WRAPPED = "treevault.file"
"""Where there are no hard links, `add` makes a folder that holds one file of this name."""
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EMLINK, errno.EINVAL)
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)
_PUNCH_HOLE = 3
_FULL = (errno.ENOSPC, errno.EDQUOT)

if sys.platform == "linux":
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.sync_file_range.argtypes = (ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)
    # Not `os.posix_fallocate`, which writes every block where the file system lacks the call.
    _libc.fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)


class Directory:
    """See `Backend`."""

    remote = False

    def __init__(self, root: Path, timeout: float) -> None:
        self.location, self._timeout = str(root), timeout
        self._durable_folders: set[str] = set()

    @property
    def scratch(self) -> Path:
        with self._errors():
            self._make_folder(SCRATCH)
        return Path(self._path(SCRATCH))

    def make_root(self) -> None:
        root = Path(self.location)
        with self._errors():
            new = [path for path in (root, *root.parents) if not path.exists()]
            root.mkdir(parents=True, exist_ok=True)
            for path in new:
                _sync_folder(str(path.parent))

    def create(self, key: str) -> "_NewFile":
        with self._errors():
            return _NewFile(self, key, self._open(key, os.O_EXCL))

    def add(self, key: str, data: Buffer) -> bool:
        with self._errors(), self._temporary(data) as temporary:
            try:
                self._in_folder(key, lambda: _publish(temporary, self._path(key)))
            except OSError as error:
                if error.errno in _TAKEN:
                    return False
                raise
        self.sync(os.path.dirname(key))
        return True

    def replace(self, key: str, data: Buffer) -> None:
        with self._errors(), self._temporary(data) as temporary:
            os.replace(temporary, self._path(key))
        self.sync(os.path.dirname(key))

    def touch(self, key: str) -> None:
        with self._errors():
            os.close(self._open(key, os.O_TRUNC))  # Truncating sets the time by the store's clock.

    def sync(self, folder: str) -> None:
        with self._errors():
            _sync_folder(self._path(folder))
            # A folder that exists may be another process's, made a moment ago and not yet synced.
            if folder and folder not in self._durable_folders:
                self.sync(os.path.dirname(folder))
                self._durable_folders.add(folder)

    def get(self, key: str) -> bytes | None:
        def read(path: str) -> bytes:
            with open(path, "rb", 0) as file:
                return file.readall()

        return self._uncached(self._path(key), lambda path: _reading(read, path))

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        def read(path: str) -> int:
            done = 0
            with open(path, "rb", 0) as file:
                file.seek(offset)
                while done < len(into) and (count := file.readinto(into[done:])):
                    done += count
            return done

        with self._errors(), suppress(FileNotFoundError):
            return _reading(read, self._path(key))
        return None

    def stat(self, key: str) -> Stat | None:
        with self._errors(), suppress(FileNotFoundError):
            return _stat(_reading(os.stat, self._path(key)))
        return None

    def keys(self, folder: str, after: str = "") -> list[str]:
        found: list[str] = []
        first = after[len(folder) + 1 :]
        for entry in self._uncached(self._path(folder), lambda path: list(os.scandir(path))) or ():
            if entry.name == _WRAPPED:
                return [folder]
            if entry.name > first:
                key = f"{folder}/{entry.name}"
                found += self.keys(key) if entry.is_dir() else [key]
        return found

    def listing(self, folder: str) -> dict[str, Stat]:
        return {key: stat for key in self.keys(folder) if (stat := self.stat(key))}

    def sign(self, key: str, seconds: int, new_size: int | None = None) -> None:
        return None

    def remove(self, keys: Sequence[str]) -> None:
        with self._errors():
            for key in keys:
                _remove(self._path(key))

    def discard(self, key: str, offset: int, size: int) -> None:
        with suppress(OSError), open(self._path(key), "r+b", 0) as file:
            # A second link may be a backup's, which still needs the bytes.
            if sys.platform == "linux" and os.fstat(file.fileno()).st_nlink == 1:
                _libc.fallocate(file.fileno(), _PUNCH_HOLE, offset, size)

    def reserve(self, size: int) -> None:
        each = size // len(RESERVE)
        # The last file is filled last and freed first, so it speaks for all.
        if (last := self.stat(RESERVE[-1])) and last.size >= each:
            return
        # Random, since a file system that compresses would set nothing aside for zeros.
        data = blake3(os.urandom(16)).digest(each)
        for key in RESERVE:
            with self._errors(), open(self._open(key), "wb", 0) as file:
                if os.fstat(file.fileno()).st_size < each:
                    _write(file.fileno(), data, 0)

    def free_reserve(self, for_gc: bool) -> bool:
        for key in reversed(RESERVE if for_gc else RESERVE[_RESERVE_FOR_GC:]):
            with self._errors(), suppress(FileNotFoundError):
                os.unlink(self._path(key))
                return True
        return False

    @contextmanager
    def _temporary(self, data: Buffer) -> Iterator[str]:
        """Write a durable file under a temporary name, which is removed afterwards."""
        key = f"{SCRATCH}/{uuid.uuid4().hex}"
        try:
            with open(self._open(key, os.O_EXCL), "wb", 0) as file:
                _write(file.fileno(), data, 0)
                _sync(file.fileno())
            yield self._path(key)
        finally:
            with suppress(OSError):
                _remove(self._path(key))

    def _uncached(self, path: str, read: Callable[[str], T]) -> T | None:
        """Return `read(path)`, or None if the path is surely absent.

        NFS and FUSE clients remember for up to a minute that a name was absent, though another
        machine has made it since. Listing a folder always asks the server.
        """
        deadline = time.monotonic() + self._timeout
        while True:
            with self._errors():
                with suppress(FileNotFoundError):
                    return read(path)
                if not (hidden := _listed_but_absent(path)):
                    return None
            if time.monotonic() > deadline:
                raise Unavailable(f"{hidden} is listed in its folder, but cannot be opened")
            with suppress(OSError):  # This link always fails, after looking the name up afresh.
                os.link("/", hidden)
            time.sleep(0.001)

    def _open(self, key: str, flags: int = 0) -> int:
        flags |= os.O_WRONLY | os.O_CREAT
        return self._in_folder(key, lambda: os.open(self._path(key), flags, 0o666))

    def _in_folder(self, key: str, make: Callable[[], T]) -> T:
        """Make a file, and its folder first if that is lacking."""
        try:
            return make()
        except FileNotFoundError:
            self._make_folder(os.path.dirname(key))
            return make()

    def _make_folder(self, folder: str) -> None:
        if folder:
            with suppress(FileExistsError):
                self._in_folder(folder, lambda: os.mkdir(self._path(folder)))
                self._durable_folders.discard(folder)

    def _path(self, key: str) -> str:
        return f"{self.location}/{key}"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.filename or self.location}: {error.strerror}"
            if error.errno in _FULL:
                raise StorageFull(
                    f"{cause}; delete checkpoints and run gc, or make room"
                ) from error
            if error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise Forbidden(cause) from error
            raise RepositoryError(cause) from error


class _NewFile:
    """See `NewFile`."""

    def __init__(self, backend: Directory, key: str, file: int) -> None:
        self._backend, self._key, self._file, self._size = backend, key, file, 0

    def allocate(self, size: int) -> None:
        with self._backend._errors():
            if sys.platform == "linux":
                # One extent now also costs less than one for each page. The file's size stays.
                if not _libc.fallocate(self._file, 1, self._size, size):
                    return
                if (code := ctypes.get_errno()) in _FULL:
                    # What was allocated would keep the last free bytes from gc.
                    os.ftruncate(self._file, self._size)
                    raise OSError(code, os.strerror(code))
            disk = os.fstatvfs(self._file)
            if disk.f_blocks and disk.f_bfree * disk.f_frsize < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def write(self, data: Buffer) -> None:
        with self._backend._errors():
            _write(self._file, data, self._size)
        if sys.platform == "linux" and len(data) >= MiB:
            # The disk starts now, and not at the fsync.
            _libc.sync_file_range(self._file, self._size, len(data), 2)
        self._size += len(data)

    def finish(self) -> Stat:
        with self._backend._errors():
            _sync(self._file)
            stat = _stat(os.fstat(self._file))
            self._close()
        self._backend.sync(os.path.dirname(self._key))
        return stat

    def abort(self) -> None:
        with suppress(OSError):
            self._close()
        with suppress(OSError):
            os.unlink(self._backend._path(self._key))

    def _close(self) -> None:
        file, self._file = self._file, -1
        if file >= 0:
            os.close(file)


def _publish(temporary: str, path: str) -> None:
    """Give a file another name, or fail if that name is taken."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        # A file is renamed over whatever has the name. A folder is not, unless that is empty.
        os.mkdir(folder := f"{temporary}.folder")
        os.rename(temporary, inner := f"{folder}/{_WRAPPED}")
        try:
            _sync_folder(folder)
            os.rename(folder, path)
        except OSError as failure:
            os.rename(inner, temporary)
            os.rmdir(folder)
            if os.path.exists(path):  # SMB reports a taken name as a lack of permission.
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST)) from failure
            raise


def _reading(read: Callable[[str], T], path: str, again: bool = True) -> T:
    """Return `read(path)`. A failed read says nothing of the bytes, so it is not damage."""
    try:
        return read(path)
    except IsADirectoryError:
        return read(f"{path}/{_WRAPPED}")
    except OSError as error:
        if error.errno == errno.ESTALE and again:  # Opening anew shows whether the file is gone.
            return _reading(read, path, again=False)
        if error.errno in (errno.EIO, errno.EBADMSG, errno.ESTALE):
            raise Unreadable(f"{path} cannot be read now: {error.strerror}") from error
        raise


def _listed_but_absent(path: str) -> str | None:
    """Return the path, or the folder above it that could not be found, if its parent lists it."""
    parent, name = os.path.split(path)
    try:
        return path if name in os.listdir(parent) and not os.path.islink(path) else None
    except FileNotFoundError:
        return _listed_but_absent(parent)
    except PermissionError:
        return None


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass
    except OSError:
        if not os.path.isdir(path):
            raise
        _remove(f"{path}/{_WRAPPED}")
        with suppress(OSError):  # Another process has removed the folder, or taken its name.
            os.rmdir(path)


def _stat(found: os.stat_result) -> Stat:
    stamp = f"{found.st_ino} {found.st_mtime_ns} {found.st_ctime_ns}"
    return Stat(found.st_size, stamp, found.st_mtime_ns // 1000)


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
        # SMB and some FUSE mounts have no such operation.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(folder)
