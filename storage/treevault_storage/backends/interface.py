"""What a repository needs of the place that holds its files."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from treevault_schemas.chunks.chunk import Buffer


class Stat(NamedTuple):
    size: int
    stamp: str
    """Changes whenever the file system or the bucket can see that the file has changed."""
    modified: int = 0
    """The store's own time of the file, in microseconds since 1970. 0 if it is not known."""


class NewFile(Protocol):
    """A file under a name that nobody else writes. Used by one thread at a time."""

    def write(self, data: Buffer) -> None:
        """Append `data`. After a StorageFull, the same call may be made again."""

    def finish(self) -> Stat:
        """Make the file durable and visible. Until then, any part of it may be seen."""

    def abort(self) -> None:
        """Give the file up. This never raises, and may leave a part for gc to remove."""


class Backend(Protocol):
    """Files under keys such as `packs/<id>`. Whatever a call changed is durable on return."""

    location: str

    @property
    def scratch(self) -> Path:
        """Give a directory for temporary files."""

    def create(self, key: str) -> NewFile: ...

    def put(self, key: str, data: Buffer) -> None:
        """Write a small file in place. Several writers may put the same bytes at once."""

    def replace(self, key: str, data: Buffer) -> None:
        """Swap a small file for another in one step. Only the marker is ever replaced."""

    def sync(self, key: str) -> None:
        """Make durable a file that another process has just put."""

    def get(self, key: str) -> bytes | None:
        """Give the whole file, or None if there is no such file."""

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        """Fill `into` from `offset` on. Returns the bytes read, or None if the file is absent."""

    def stat(self, key: str) -> Stat | None: ...

    def keys(self, folder: str) -> list[str]:
        """Give every key under the folder, at any depth."""

    def remove(self, keys: Sequence[str]) -> None:
        """Remove these files. A key that is absent is ignored."""

    def reserve(self, size: int) -> None:
        """Set at least this much space aside, where space can run out."""

    def free_reserve(self) -> None: ...
