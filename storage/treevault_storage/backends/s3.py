"""A repository's files in S3 or its kin. The usual AWS_* variables give endpoint and credentials.

S3 makes a PUT durable and visible, to listings too, before it answers. obstore follows a listing's
pages, splits a bulk delete, and retries 5xx replies and broken connections.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import obstore
from obstore.exceptions import BaseError
from obstore.store import S3Store

from treevault_schemas.chunks import Buffer
from treevault_schemas.errors import (
    Forbidden,
    InvalidInput,
    RepositoryError,
    StorageFull,
    TreevaultError,
    Unavailable,
)
from treevault_schemas.limits import MiB

RETRY_SECONDS = 10.0
_REQUEST_SECONDS = 60.0
_ONE_REQUEST = 16 * MiB
"""A larger file, which only a manifest can be, goes in parts so that each is in time."""

_first_process: int | None = None


class S3:
    late_removal = RETRY_SECONDS + _REQUEST_SECONDS

    def __init__(self, url: str) -> None:
        parts = re.fullmatch(r"s3://([a-zA-Z0-9][a-zA-Z0-9._-]*)(?:/(.*?))?/*", url)
        if (
            parts is None
            or not url.isprintable()
            or re.search(r"/\.{0,2}/", f"{parts[0][5:].rstrip('/')}/")
        ):
            raise InvalidInput(
                "an S3 location is s3://bucket/prefix; credentials come from AWS_* variables"
            )
        self.location = url.rstrip("/")
        self.scratch = Path(tempfile.gettempdir())
        endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
        with self._errors():
            self._store = S3Store(
                parts[1],
                prefix=parts[2] or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=_REQUEST_SECONDS),
                },
                retry_config={
                    "max_retries": 10,
                    "retry_timeout": timedelta(seconds=RETRY_SECONDS),
                    "backoff": {"max_backoff": timedelta(seconds=2)},
                },
            )

    def put(self, key: str, data: Buffer) -> None:
        with self._errors():
            obstore.put(self._store, key, data, use_multipart=len(data) > _ONE_REQUEST)

    def add(self, files: Iterable[tuple[str, Iterable[Buffer]]]) -> None:
        for key, pieces in files:
            self.put(key, b"".join(bytes(piece) for piece in pieces))

    def get(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return bytes(obstore.get(self._store, key).bytes())
        return None

    def read_into(self, key: str, size: int, offset: int, into: memoryview) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            if len(into) < size and self.size(key) == size:
                data = obstore.get_range(self._store, key, start=offset, length=len(into))
                offset = 0
            else:
                reply = obstore.get(self._store, key)
                if reply.meta["size"] > size:
                    return bytes(obstore.get_range(self._store, key, start=0, length=size))
                data = reply.bytes()
                if len(data) < size:
                    return bytes(data)
            into[:] = memoryview(data)[offset : offset + len(into)]
            return None
        return b""

    def size(self, key: str) -> int | None:
        with self._errors(), suppress(FileNotFoundError):
            return obstore.head(self._store, key)["size"]
        return None

    def keys(self, folder: str) -> list[str]:
        with self._errors():
            pages = obstore.list(self._store, folder, chunk_size=1000)
            return [item["path"] for page in pages for item in page]

    def remove(self, keys: Sequence[str]) -> None:
        if keys:
            with self._errors():
                obstore.delete(self._store, list(keys))

    def reserve(self, size: int) -> None:
        """A delete needs no space in a bucket."""

    def free_reserve(self) -> None:
        """There is none."""

    def tidy(self) -> None:
        """A PUT that is cut off leaves nothing."""

    @contextmanager
    def _errors(self) -> Iterator[None]:
        global _first_process
        _first_process = _first_process or os.getpid()
        if _first_process != os.getpid():
            # obstore's threads belong to the parent, so the request would hang for ever.
            raise RepositoryError(
                "S3 cannot be used in a process forked from one that has used it; "
                "start the process with multiprocessing's 'spawn', or go through a server"
            )
        try:
            yield
        except (BaseError, OSError) as error:
            raise _translate(self.location, error) from None


def _translate(location: str, error: Exception) -> TreevaultError:
    """obstore has a class for few failures, but its message holds the reply's status and code."""
    text = " ".join(str(error).partition("Debug source")[0].split())
    status = re.search(r"status code: (\d{3})", text)
    code = re.search(r"<Code>(\w+)</Code>", text)
    # Not the rest of a reply: S3 echoes a refused request, with its session token.
    cause = f"{location}: {text.partition('<')[0].rstrip(': ')}" + (f" ({code[1]})" if code else "")
    number, name = int(status[1]) if status else 0, code[1] if code else ""
    if number in (401, 403) or name in ("ExpiredToken", "InvalidToken"):
        return Forbidden(cause)
    if number == 507 or "Quota" in name:
        return StorageFull(cause)
    passing = number in (408, 409, 429) or name == "RequestTimeout"
    if (300 <= number < 500 and not passing) or "redirect" in text.lower():
        return RepositoryError(cause)
    return Unavailable(cause)
