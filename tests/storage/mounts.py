"""Real FUSE mounts of a folder, the export, which behave as a cluster's file systems do.

The kernel caches each mount's attributes, names and absent names for an hour, and keeps its locks
to itself, as an NFS client with `nolock` does. Unlike on NFS, listing a folder refreshes nothing.
Run as a script, this module fails where FUSE does not work.
"""

import ctypes
import errno
import fcntl
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

_CACHE_SECONDS = 3600


@contextmanager
def mounted(export, point, *, read_only=False, links=True, capacity=None, locks=True):
    """Mount `export` at `point`, a new folder, for the length of the block.

    Without `links` it has no hard links and no fsync of a folder, as SMB has not. Once the export
    holds `capacity` bytes, a write is dropped and the error comes from a later call, as on NFS.
    Without `locks`, every attempt to lock fails and leaves the file `locked` beside `point`.
    """
    point.mkdir()
    settings = json.dumps([str(export), str(point), read_only, links, capacity, locks])
    with subprocess.Popen([sys.executable, __file__, settings]) as process:
        try:
            deadline = time.monotonic() + 60
            while not point.is_mount():
                assert process.poll() is None and time.monotonic() < deadline, "cannot mount"
                time.sleep(0.02)
            yield point
        finally:
            subprocess.run(["fusermount3", "-u", "-z", "-q", point])
            process.kill()


def _failure(code):
    return OSError(code, os.strerror(code))


class _Export:
    """The file system's calls. libfuse leaves those that are missing here to the kernel."""

    use_ns = True

    def __init__(self, export, point, links, capacity, locks):
        self._export, self._links, self._capacity = export, links, capacity
        self._witness, self._late = Path(point).with_name("locked"), set()
        if not locks:
            self.flock, self.lock = self._refuse_lock, self._refuse_range_lock

    def getattr(self, path, fh=None):
        found = os.fstat(fh) if fh else os.lstat(self._export + path)
        names = "mode", "ino", "nlink", "uid", "gid", "size", "blocks"
        return {f"st_{name}": getattr(found, f"st_{name}") for name in names} | {
            f"st_{name}": getattr(found, f"st_{name}_ns") for name in ("atime", "mtime", "ctime")
        }

    def statfs(self, path):
        found = os.statvfs(self._export)
        return {name: getattr(found, name) for name in dir(found) if name.startswith("f_")}

    def readdir(self, path, fh):
        return [
            (item.name, {"st_ino": item.inode()}, 0) for item in os.scandir(self._export + path)
        ]

    def mkdir(self, path, mode):
        os.mkdir(self._export + path, mode)

    def rmdir(self, path):
        os.rmdir(self._export + path)

    def unlink(self, path):
        os.unlink(self._export + path)

    def rename(self, old, new):
        os.rename(self._export + old, self._export + new)

    def link(self, new, old):
        if not self._links:
            raise _failure(errno.EOPNOTSUPP)
        os.link(self._export + old, self._export + new)

    def chmod(self, path, mode):
        os.chmod(self._export + path, mode)

    def utimens(self, path, times=None):
        os.utime(self._export + path, **({"ns": times} if times else {}))

    def truncate(self, path, length, fh=None):
        os.truncate(fh or self._export + path, length)

    def create(self, path, mode, flags):
        return os.open(self._export + path, flags | os.O_CREAT, mode)

    def open(self, path, flags):
        return os.open(self._export + path, flags)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        self.flush(path, fh)
        if self._capacity is not None and self._used() + len(data) > self._capacity:
            self._late.add(fh)
            return len(data)
        return os.pwrite(fh, data, offset)

    def flush(self, path, fh):
        """Report a dropped write, once."""
        if fh in self._late:
            self._late.remove(fh)
            raise _failure(errno.ENOSPC)

    def fsync(self, path, datasync, fh):
        self.flush(path, fh)

    def fsyncdir(self, path, datasync, fh):
        if not self._links:
            raise _failure(errno.EINVAL)

    def release(self, path, fh):
        os.close(fh)

    def _refuse_lock(self, path, *_):
        self._witness.write_text(str(path))
        raise _failure(errno.ENOLCK)

    def _refuse_range_lock(self, path, fh, command, lock):
        # libfuse itself unlocks each file that is closed. A lock's first member is its type.
        if ctypes.cast(lock, ctypes.POINTER(ctypes.c_short))[0] != fcntl.F_UNLCK:
            self._refuse_lock(path)

    def _used(self):
        files = (
            os.path.join(top, name) for top, _, names in os.walk(self._export) for name in names
        )
        return sum({found.st_ino: 512 * found.st_blocks for found in map(os.lstat, files)}.values())


def _serve(export, point, read_only, links, capacity, locks):
    import mfusepy

    caches = dict.fromkeys(["attr_timeout", "entry_timeout", "negative_timeout"], _CACHE_SECONDS)
    calls = _Export(export, point, links, capacity, locks)
    mfusepy.FUSE(
        calls, point, foreground=True, nothreads=True, use_ino=True, ro=read_only, **caches
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        _serve(*json.loads(sys.argv[1]))
    else:
        with (
            tempfile.TemporaryDirectory() as export,
            tempfile.TemporaryDirectory() as scratch,
            mounted(export, Path(scratch, "mount")) as point,
        ):
            (point / "probe").touch()
