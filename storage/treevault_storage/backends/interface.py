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
    """The time of the last write by the store's own clock, in microseconds since 1970."""


class NewFile(Protocol):
    """A file under a name that nobody else writes. Used by one thread at a time."""

    def allocate(self, size: int) -> None:
        """Claim space for the next write. After a StorageFull, this may be called again."""

    def write(self, data: Buffer) -> None:
        """Append `data`. After any error the file must be given up: earlier writes may be lost."""

    def finish(self) -> Stat:
        """Make the file durable and visible. Until then, any part of the file may be seen."""

    def abort(self) -> None:
        """Give the file up. This never raises, and may leave a part for gc to remove."""


class Backend(Protocol):
    """Files under keys such as `packs/<id>`. No call takes a lock or waits for another process."""

    location: str
    remote: bool
    """True if every call is a round trip, so that calls are best made few and side by side."""

    @property
    def scratch(self) -> Path:
        """A directory for temporary files."""

    def make_root(self) -> None:
        """Make the location itself. No other call does, so a removed repository stays removed."""

    def create(self, key: str) -> NewFile: ...

    def add(self, key: str, data: Buffer) -> bool:
        """Create a whole file, durably, if its name is free. Of racing callers, only one does.

        Returns True only if this call surely created the file. After False, the file may be
        another's, or absent, or this call's own, if a reply was lost.
        """

    def replace(self, key: str, data: Buffer) -> None:
        """Swap a small file for another in one step. Only the marker is ever replaced."""

    def touch(self, key: str) -> None:
        """Create an empty file, or renew its time. It is durable only after `sync`."""

    def sync(self, folder: str) -> None:
        """Make durable the names that any process has just put in this folder."""

    def get(self, key: str) -> bytes | None:
        """Return the whole file, or None if it is absent. No cached absence is believed."""

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        """Fill `into` from `offset` on. Returns the bytes read, or None if the file is absent.

        Raises Unreadable for bytes that exist and cannot be read now.
        """

    def stat(self, key: str) -> Stat | None: ...

    def keys(self, folder: str, after: str = "") -> list[str]:
        """Return the keys under the folder, at any depth, that sort after the key `after`.

        Every file that existed throughout the call is among them, whichever machine made it.
        """

    def listing(self, folder: str) -> dict[str, Stat]:
        """Return the keys under the folder with their sizes and times."""

    def sign(self, key: str, seconds: int, new_size: int | None = None) -> str | None:
        """Give a URL that reads the file or, with `new_size`, only creates it at that size.

        Returns None if the store cannot make such a URL.
        """

    def remove(self, keys: Sequence[str]) -> None:
        """Remove these files. Absent keys are ignored, and a power cut may bring some back."""

    def discard(self, key: str, offset: int, size: int) -> None:
        """Free the space of bytes in a file that nothing will read again, if the store can."""

    def reserve(self, size: int) -> None:
        """Set about this much space aside, where space can run out."""

    def free_reserve(self, for_gc: bool) -> bool:
        """Give up a part of the reserve, if one is left. The last parts are only for gc."""
