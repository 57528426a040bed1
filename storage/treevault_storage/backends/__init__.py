"""Where a repository's files live: a directory, or a prefix in an S3 bucket."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

from treevault_schemas.chunks import Buffer
from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_storage.backends.local import Local


class Backend(Protocol):
    """Files under keys such as `blobs/ab/<hash>`. Whatever a call changed is durable on return."""

    location: str
    late_removal: float
    """For how many seconds a `remove` that was cut off may still take effect."""

    @property
    def scratch(self) -> Path:
        """A directory for temporary files."""

    def put(self, key: str, data: Buffer) -> None:
        """Store all of `data` or none of it."""

    def add(self, files: Iterable[tuple[str, Iterable[Buffer]]]) -> None:
        """Store files that come in pieces, each valid until the next is taken.

        A key that exists is replaced by all of its file or not at all. A new one may hold a part
        until this returns, which is what makes it quicker than `put`.
        """

    def get(self, key: str) -> bytes | None:
        """None if there is no such file."""

    def read_into(self, key: str, size: int, offset: int, into: memoryview) -> bytes | None:
        """Fill `into` from a file of `size` bytes, and return None.

        Of a file with another size, return the first `size` bytes; of an unreadable one, none.
        """

    def size(self, key: str) -> int | None: ...

    def keys(self, folder: str) -> list[str]:
        """Every key under the folder, at any depth."""

    def remove(self, keys: Sequence[str]) -> None:
        """A key that is absent is ignored."""

    def reserve(self, size: int) -> None:
        """Set at least this much space aside, where space can run out."""

    def free_reserve(self) -> None: ...

    def tidy(self) -> None:
        """Remove the temporary files of writers that died."""


def open_backend(location: str | os.PathLike[str]) -> Backend:
    """Touches nothing."""
    text = os.fspath(location)
    scheme = re.match(r"([a-zA-Z][a-zA-Z0-9+]*)://", text)
    if scheme is None and text and "\0" not in text:
        return Local(Path(text).expanduser().absolute())
    if scheme is None or scheme[1] != "s3":
        given = repr(scheme[0] if scheme else text)
        raise InvalidInput(f"a repository is a directory or s3://bucket/prefix, not {given}")
    try:
        from treevault_storage.backends.s3 import S3
    except ModuleNotFoundError as error:
        raise RepositoryError(f"S3 needs {error.name}: install treevault's `s3` extra") from None
    return S3(text)
