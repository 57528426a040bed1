"""Other libraries' errors and the file system's, as treevault's own."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from treevault_schemas.errors import (
    Forbidden,
    InvalidInput,
    StorageFull,
    TreevaultError,
    Unsupported,
)


def require(module: str, package: str, what: str) -> None:
    if find_spec(module) is None:
        raise Unsupported(f"{what} needs {package}; install it with `pip install {package}`")


@contextmanager
def read_by(library: str, file: Path | str) -> Iterator[None]:
    """Report whatever a library raises on a bad file as an InvalidInput."""
    try:
        yield
    except (TreevaultError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        raise InvalidInput(f"{library} cannot read {file}: {cause:.400}") from error


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Put the file's name before the message of a reader that does not know it."""
    try:
        yield
    except InvalidInput as error:
        raise type(error)(f"{file}: {error}", path=error.path) from None


@contextmanager
def file_errors(action: str, file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        culprit = error.filename if action == "read" and error.filename else file
        message = f"cannot {action} {culprit}: {error.strerror or error}"
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageFull(message) from error
        raise (Forbidden if isinstance(error, PermissionError) else InvalidInput)(
            message
        ) from error
