"""Step into every file operation of a repository, and model what a power cut keeps."""

import os
import stat
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from treevault_storage.backends import directory as local

_FILE_CALLS = ("open", "pwrite", "fsync", "link", "replace", "unlink", "mkdir", "stat", "scandir")
_BUCKET_CALLS = ("add", "touch", "get", "read_into", "stat", "keys", "remove", "_upload")


class _Watched:
    """A module whose named functions go through `around`."""

    def __init__(self, module, names, around):
        self._module, self._names, self._around = module, names, around

    def __getattr__(self, name):
        real = getattr(self._module, name)
        if name not in self._names:
            return real
        return lambda *args, **options: self._around(name, args, lambda: real(*args, **options))


@contextmanager
def operations(around):
    """Have `around(name, args, do)` run each operation."""

    def request(name, real):
        return lambda *args: around(name, args, lambda: real(*args))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "os", _Watched(os, _FILE_CALLS, around))
        if bucket := sys.modules.get("treevault_storage.backends.bucket"):
            for name in _BUCKET_CALLS:
                real = getattr(bucket.Bucket, name)
                patch.setattr(bucket.Bucket, name, request(f"bucket.{name}", real))
        yield


class Disk:
    """What is durable under `top`: a file's bytes and a folder's entries as of their last fsync.

    An image is a dict from relative paths to bytes, or to None for a folder.
    """

    def __init__(self, top):
        self._top, self._durable, self._open = Path(top), {}, {}
        for path in (self._top, *self._top.rglob("*")):
            self._keep(path)
        self._root = self._inode(self._top)

    def close(self):
        for descriptor in self._open.values():
            os.close(descriptor)

    def path_of(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        return next(p for p in (self._top, *self._top.rglob("*")) if p.stat().st_ino == inode)

    def synced(self, descriptor):
        self._keep(self.path_of(descriptor))

    def image(self, entry_lasts, data_lasts, removals_last=False):
        """The two functions say, each time they are called, whether something unsynced survives."""
        now = {self._inode(path): path for path in (self._top, *self._top.rglob("*"))}
        image = {}

        def restore(folder, prefix):
            old = self._durable.get(folder, {})
            new = self._entries(now[folder]) if folder in now else old
            for name in sorted({*old, *new}):
                sqlite = name.startswith("catalog.sqlite")  # Of format 1. It syncs by itself.
                lasts = sqlite or entry_lasts() or (removals_last and name not in new)
                inode = (new if lasts else old).get(name)
                if inode is None or name.startswith("reserve-"):
                    continue
                if stat.S_ISDIR(os.fstat(self._open[inode]).st_mode):
                    image[prefix + name] = None
                    restore(inode, f"{prefix}{name}/")
                elif sqlite or data_lasts():
                    image[prefix + name] = self._bytes(inode)
                else:  # The size may have reached the disk without the bytes.
                    image[prefix + name] = self._durable.get(inode, bytes(len(self._bytes(inode))))

        restore(self._root, "")
        return image

    def _keep(self, path):
        inode = self._inode(path)
        self._durable[inode] = self._entries(path) if path.is_dir() else self._bytes(inode)

    def _entries(self, folder):
        return {path.name: self._inode(path) for path in folder.iterdir()}

    def _bytes(self, inode):
        return os.pread(self._open[inode], os.fstat(self._open[inode]).st_size, 0)

    def _inode(self, path):
        """It is held open, so that its number is not given to another file."""
        inode = path.stat().st_ino
        if inode not in self._open:
            self._open[inode] = os.open(path, os.O_RDONLY)
        return inode


def write_image(image, top):
    top.mkdir()
    for name, data in image.items():
        (top / name).mkdir() if data is None else (top / name).write_bytes(data)
