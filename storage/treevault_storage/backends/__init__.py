"""Where a repository's files live: a directory, or a prefix in a bucket.

`interface.py` says what both promise.
"""

import os
import re
from pathlib import Path

from treevault_schemas.errors import InvalidInput, RepositoryError
from treevault_storage.backends.directory import Directory
from treevault_storage.backends.interface import Backend, NewFile, Stat

__all__ = ["Backend", "NewFile", "Stat", "open_backend"]


def open_backend(location: str | os.PathLike[str], timeout: float = 120) -> Backend:
    """Make a backend without any I/O. It waits up to `timeout` seconds for a store that is away."""
    text = os.fspath(location)
    if re.match(r"[a-zA-Z][a-zA-Z0-9+]*://", text):
        try:
            from treevault_storage.backends.bucket import Bucket
        except ModuleNotFoundError as error:
            raise RepositoryError(
                f"a bucket needs {error.name}: install treevault's `s3` extra"
            ) from None
        return Bucket(text, timeout)
    if not text or "\0" in text:
        raise InvalidInput(f"a repository is a directory or a bucket's URL, not {text!r}")
    return Directory(Path(text).expanduser().absolute(), timeout)
