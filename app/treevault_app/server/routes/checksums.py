"""The SHA-256 of a Hub file, with which `verify_repo_checksums` checks a download.

A vault has no such hash, since it hashes chunks. Hashing a whole model for each listing would delay
every download, so a listing hashes only the small files. A large file is hashed while it is first
sent whole, and the repository keeps that hash for all replicas.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256

from cachetools import LRUCache, cached

from treevault.formats.virtual_file import VirtualFile
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import TreevaultError
from treevault_schemas.limits import MiB
from treevault_storage.repository import Repository

_LARGE = 32 * MiB
_FOLDER = "sha256/"


def sha256_of(repository: Repository, file: VirtualFile) -> str | None:
    """Return the file's hash, or None for a large file that was never sent whole."""
    known = _hash_small(file) if file.size < _LARGE else repository.setting(_FOLDER + file.digest)
    return known or None


def noting_sha256(
    repository: Repository, file: VirtualFile, buffers: Iterable[Buffer]
) -> Iterator[Buffer]:
    """Pass on the bytes of a whole file. Its hash is stored before the last of them is sent."""
    if file.size < _LARGE or sha256_of(repository, file):
        yield from buffers
        return
    running, left = sha256(), file.size
    for buffer in buffers:
        running.update(buffer)
        if not (left := left - len(buffer)):
            with suppress(TreevaultError):  # A read-only repository still serves its files.
                repository.change_settings(
                    lambda settings: settings.put(_FOLDER + file.digest, running.hexdigest())
                )
        yield buffer


@cached(LRUCache(10_000), key=lambda file: file.digest, lock=threading.Lock())
def _hash_small(file: VirtualFile) -> str:
    running = sha256()
    for buffer in file:
        running.update(buffer)
    return running.hexdigest()
