"""A repository's files under a prefix in an object store: s3://, gs:// or az://.

Each of them makes an upload durable and visible, to listings too, before it answers.
"""

import mmap
import os
import random
import re
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import IO, TypeVar

import obstore
from obstore import exceptions

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput, RepositoryError, Unavailable
from treevault_schemas.limits import MiB
from treevault_storage.backends.bucket_errors import (
    describe,
    is_absent_file,
    spool_errors,
    translate,
)
from treevault_storage.backends.clouds import CLOUDS, Connection
from treevault_storage.backends.interface import Stat

T = TypeVar("T")

_PART = 5 * MiB
"""The most that one request reads or writes. S3 takes no smaller part of an upload."""
_STALL_SECONDS = 60.0
"""A request that takes longer than this, or than the timeout, is given up and sent again."""

_first_process: int | None = None


class Bucket:
    """Every call is tried again for `timeout` seconds while the store is away, busy or silent."""

    def __init__(self, url: str, timeout: float) -> None:
        parts = re.fullmatch(r"(\w+)://([a-zA-Z0-9][a-zA-Z0-9._-]*)(?:/(.*?))?/*", url)
        if (
            parts is None
            or parts[1] not in CLOUDS
            or not url.isprintable()
            or (parts[3] and {"", ".", ".."} & set(parts[3].split("/")))
        ):
            raise InvalidInput(
                "a bucket is s3://bucket/prefix, gs://bucket/prefix or az://container/prefix; "
                "credentials come from the environment"
            )
        self.location = url.rstrip("/")
        self._scheme, self._name, self._prefix = parts[1], parts[2], parts[3] or None
        self._timeout = timeout
        self._connections: dict[int, Connection] = {}
        self._connecting = threading.Lock()

    @property
    def scratch(self) -> Path:
        return Path(tempfile.gettempdir())

    def create(self, key: str) -> "Spool":
        return Spool(self, key)

    def put(self, key: str, data: Buffer) -> None:
        self._send(key, lambda: data, len(data))

    replace = put

    def sync(self, key: str) -> None:
        """A file that can be seen is durable already."""

    def reserve(self, size: int) -> None:
        """A delete needs no space in a bucket, so none is set aside."""

    def free_reserve(self) -> None:
        pass

    def upload(self, key: str, file: IO[bytes], size: int) -> Stat:
        """Store an open file of `size` bytes, with only a few parts of it in memory at a time."""

        def rewound() -> IO[bytes]:
            file.seek(0)
            return file

        if size > _PART and not self._takes_parts:
            # The pages of a mapped file are the system's cache, which it can drop at any time.
            # obstore may hold on to them for a moment, so the mapping is closed by its last user.
            mapped = memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))
            self._send(key, lambda: mapped, size)
        else:
            self._send(key, rewound, size)
        if (stat := self.stat(key)) is None or stat.size != size:
            raise RepositoryError(f"{self.location}: {key} is not there as it was just written")
        return stat

    def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._call(
                lambda store: bytes(obstore.get(store, key).bytes()), may_be_absent=True
            )
        return None

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        if not into:
            return None if self.stat(key) is None else 0
        with suppress(FileNotFoundError):
            done = 0
            while done < len(into):
                piece, size = self._read(key, offset + done, min(_PART, len(into) - done))
                into[done : done + len(piece)] = piece
                done += len(piece)
                if not piece or offset + done >= size:
                    break
            return done
        return None

    def stat(self, key: str) -> Stat | None:
        with suppress(FileNotFoundError):
            meta = self._call(lambda store: obstore.head(store, key), may_be_absent=True)
            return Stat(meta["size"], f"{meta['e_tag']} {meta['last_modified'].timestamp():.0f}")
        return None

    def keys(self, folder: str) -> list[str]:
        return self._call(
            lambda store: [item["path"] for page in obstore.list(store, folder) for item in page]
        )

    def remove(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            self._call(lambda store: obstore.delete(store, list(keys)), may_be_absent=True)
        except FileNotFoundError:  # Google and Azure stop at a key that is absent.
            if len(keys) > 1:
                self.remove(keys[: len(keys) // 2])
                self.remove(keys[len(keys) // 2 :])

    @property
    def _takes_parts(self) -> bool:
        """Google is sent whole files, since no emulator of it could test an upload in parts."""
        return self._scheme != "gs"

    def _send(self, key: str, source: Callable[[], Buffer | IO[bytes]], size: int) -> None:
        in_parts = size > _PART and self._takes_parts
        self._call(
            lambda store: obstore.put(
                store, key, source(), use_multipart=in_parts, chunk_size=_PART, max_concurrency=2
            ),
            slack=1 if in_parts or size <= _PART else 5,
        )

    def _read(self, key: str, start: int, length: int) -> tuple[memoryview, int]:
        """Return up to `length` bytes from `start`, and the size of the whole file."""

        def read(store: Connection) -> tuple[memoryview, int]:
            try:
                reply = obstore.get(store, key, options={"range": (start, start + length)})
            except exceptions.GenericError as error:
                # The stores refuse a range that starts past the end, each in its own words.
                if "range" not in str(error).lower():
                    raise
                if (size := obstore.head(store, key)["size"]) > start:
                    raise
                return memoryview(b""), size
            size = reply.meta["size"]
            return memoryview(reply.bytes()), size

        return self._call(read, may_be_absent=True)

    def _call(
        self, request: Callable[[Connection], T], *, may_be_absent: bool = False, slack: int = 1
    ) -> T:
        """Make a request until it succeeds, fails for good, or has failed for `timeout` seconds.

        obstore's own retries do not cover a 400 RequestTimeout, or a reply that breaks off.
        """
        deadline, pause = None, 0.1
        while True:
            try:
                return request(self._connect(slack))
            except (exceptions.BaseError, OSError) as error:
                if may_be_absent and is_absent_file(error):
                    raise
                failure = translate(self.location, error)
            deadline = deadline or time.monotonic() + self._timeout
            left = deadline - time.monotonic()
            if not isinstance(failure, Unavailable) or left <= 0:
                raise failure  # Outside `except`, since obstore's own message may hold a secret.
            time.sleep(min(left, random.uniform(pause / 2, pause)))
            pause = min(2 * pause, 5)

    def _connect(self, slack: int) -> Connection:
        """Return a connection whose requests may take `slack` times as long as usual."""
        global _first_process
        _first_process = _first_process or os.getpid()
        if _first_process != os.getpid():
            # obstore's threads belong to the parent, so the request would hang for ever.
            raise RepositoryError(
                "a bucket cannot be used in a process forked from one that has used one; "
                "start the process with multiprocessing's 'spawn', or go through a server"
            )
        with self._connecting:
            if slack not in self._connections:
                limit = timedelta(seconds=slack * min(self._timeout, _STALL_SECONDS))
                retries = {
                    "retry_timeout": timedelta(seconds=min(self._timeout / 4, 10)),
                    "backoff": {"max_backoff": timedelta(seconds=2)},
                }
                try:
                    self._connections[slack] = CLOUDS[self._scheme](
                        self._name, {"timeout": limit}, prefix=self._prefix, retry_config=retries
                    )
                except (exceptions.BaseError, OSError, ValueError) as error:
                    raise RepositoryError(describe(self.location, error)) from None
            return self._connections[slack]


class Spool:
    """A new file, gathered in a temporary one so that a failed upload can be sent again."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        with spool_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def write(self, data: Buffer) -> None:
        with spool_errors():
            self._file.write(data)

    def finish(self) -> Stat:
        try:
            with spool_errors():
                self._file.flush()
            return self._bucket.upload(self._key, self._file, self._file.tell())
        finally:
            self.abort()

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()
