"""A repository's files under a prefix in an object store: s3://, gs:// or az://.

These stores make an upload durable and visible, to listings too, before they answer. Each file is
sent in one request. Nothing is uploaded in parts, so a killed writer leaves no hidden parts that
would cost money and need aborting.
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
from typing import TYPE_CHECKING, TypeVar

import obstore
from obstore import exceptions

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import InvalidInput, RepositoryError, Unavailable
from treevault_schemas.limits import MiB
from treevault_storage.backends.bucket_errors import (
    describe,
    is_absent_file,
    is_race,
    is_wrong_region,
    spool_errors,
    translate,
)
from treevault_storage.backends.credentials import CLOUDS, Connection, amazon_put_url, amazon_region
from treevault_storage.backends.interface import Stat

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutMode

T = TypeVar("T")

_PART = 5 * MiB
"""The most that one ranged read asks for."""
_STALL_SECONDS = 60.0
"""A request that takes longer than this, or than the timeout, is given up and sent again."""
_LARGE_SLACK = 8
"""An upload of more than `_PART` may take this many times as long."""

_jitter = random.SystemRandom()  # Jobs seed and save the global generator, so it must not move.
_first_process: int | None = None


class Bucket:
    """Every call is tried again for `timeout` seconds while the store is away, busy or silent."""

    remote = True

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
        self._region: dict[str, str] = {}
        """Holds the option `region` once S3 has said that the bucket is in another one."""
        self._connections: dict[int, Connection] = {}
        self._connecting = threading.Lock()

    @property
    def scratch(self) -> Path:
        return Path(tempfile.gettempdir())

    def create(self, key: str) -> "Spool":
        return Spool(lambda data: self._upload(key, data, "overwrite"))

    def add(self, key: str, data: Buffer) -> bool:
        """Create the file if its name is free. Returns True only if this call surely created it.

        After False the caller reads the file: it may be this call's own, whose reply was lost, or
        still be absent, if S3 reported a race twice.
        """
        for _ in range(2):
            try:
                self._upload(key, data, "create")
                return True
            except exceptions.AlreadyExistsError as error:
                if not is_race(error):
                    break
        return False

    def replace(self, key: str, data: Buffer) -> None:
        self._upload(key, data, "overwrite")

    def touch(self, key: str) -> None:
        self._upload(key, b"", "overwrite")

    def make_root(self) -> None:
        """A prefix needs no making."""

    def sync(self, folder: str) -> None:
        """A file that can be seen is durable already."""

    def discard(self, key: str, offset: int, size: int) -> None:
        """An object is only ever freed whole."""

    def reserve(self, size: int) -> None:
        """A delete needs no space in a bucket, so none is set aside."""

    def free_reserve(self, for_gc: bool) -> bool:
        return False

    def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._call(
                key, lambda store: bytes(obstore.get(store, key).bytes()), is_absent_file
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
            return _stat(self._call(key, lambda store: obstore.head(store, key), is_absent_file))
        return None

    def listing(self, folder: str, after: str = "") -> dict[str, Stat]:
        """Give the keys under the folder, at any depth, that sort after the key `after`."""
        found: dict[str, Stat] = {}

        def read_pages(store: Connection) -> None:
            # A retry goes on from the last key, so that a long listing ends on a flaky store.
            start = max(found, default=after)
            for page in obstore.list(store, folder, offset=start or None, chunk_size=1000):
                # Some stores ignore the offset.
                found.update((item["path"], _stat(item)) for item in page if item["path"] > start)

        self._call(folder, read_pages)
        return found

    def keys(self, folder: str, after: str = "") -> list[str]:
        return list(self.listing(folder, after))

    def sign(self, key: str, seconds: int, new_size: int | None = None) -> str | None:
        if new_size is None:
            with suppress(exceptions.BaseError):  # Not all of Google's credentials can sign.
                return obstore.sign(self._connect(1), "GET", key, timedelta(seconds=seconds))
        elif self._scheme == "s3":
            key = f"{self._prefix}/{key}" if self._prefix else key
            return amazon_put_url(self._name, key, new_size, seconds, **self._region)
        return None

    def remove(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        try:
            self._call(keys[0], lambda store: obstore.delete(store, list(keys)), is_absent_file)
        except FileNotFoundError:  # Google and Azure stop at a key that is absent.
            if len(keys) > 1:
                self.remove(keys[: len(keys) // 2])
                self.remove(keys[len(keys) // 2 :])

    def _upload(self, key: str, data: Buffer, mode: "PutMode") -> Stat:
        """Store the file with one PUT. The reply has no time, so the result's `modified` is 0."""
        reply = self._call(
            key,
            lambda store: obstore.put(store, key, data, mode=mode, use_multipart=False),
            lambda error: mode == "create" and isinstance(error, exceptions.AlreadyExistsError),
            slack=1 if len(data) <= _PART else _LARGE_SLACK,
        )
        return Stat(len(data), _stamp(reply["e_tag"]))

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

        return self._call(key, read, is_absent_file)

    def _call(
        self,
        key: str,
        request: Callable[[Connection], T],
        is_answer: Callable[[Exception], bool] = lambda error: False,
        slack: int = 1,
    ) -> T:
        """Make a request until it succeeds, fails for good, or has failed for `timeout` seconds.

        An error for which `is_answer` is true is left for the caller to catch. obstore's own
        retries are off, since they miss throttling with a 400 and a reply that breaks off.
        """
        deadline, pause, redirected = None, 0.1, False
        while True:
            try:
                return request(self._connect(slack))
            except (exceptions.BaseError, OSError) as error:
                if is_answer(error):
                    raise
                failure = translate(self.location, key, error)
                elsewhere = self._scheme == "s3" and not redirected and is_wrong_region(error)
            if elsewhere and (region := amazon_region(self._name)):
                with self._connecting:
                    self._region, self._connections, redirected = {"region": region}, {}, True
                continue
            deadline = deadline or time.monotonic() + self._timeout
            left = deadline - time.monotonic()
            if not isinstance(failure, Unavailable) or left <= 0:
                raise failure  # Outside `except`, since obstore's own message may hold a secret.
            time.sleep(min(left, _jitter.uniform(0, pause)))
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
                options = {"prefix": self._prefix, "retry_config": {"max_retries": 0}}
                try:
                    self._connections[slack] = CLOUDS[self._scheme](
                        self._name, {"timeout": limit}, **options, **self._region
                    )
                except (exceptions.BaseError, OSError, ValueError) as error:
                    raise RepositoryError(describe(self.location, error)) from None
            return self._connections[slack]


class Spool:
    """A new file, gathered in a temporary file so that a failed upload can be sent again."""

    def __init__(self, upload: Callable[[Buffer], Stat]) -> None:
        self._upload = upload
        with spool_errors():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def allocate(self, size: int) -> None:
        """Purging the trash would make no room for a temporary file."""

    def write(self, data: Buffer) -> None:
        with spool_errors():
            self._file.write(data)

    def finish(self) -> Stat:
        try:
            with spool_errors():
                self._file.flush()
                # Mapped pages are the system's cache, which it can drop at any time. obstore may
                # hold on to them for a moment, so the mapping is closed by its last user.
                size = self._file.tell()
                data = size and mmap.mmap(self._file.fileno(), size, access=mmap.ACCESS_READ)
            return self._upload(memoryview(data or b""))
        finally:
            self.abort()

    def abort(self) -> None:
        with suppress(OSError):
            self._file.close()


def _stat(meta: "ObjectMeta") -> Stat:
    modified = round(meta["last_modified"].timestamp() * 1e6)
    return Stat(meta["size"], _stamp(meta["e_tag"]), modified)


def _stamp(etag: str | None) -> str:
    return (etag or "").strip('"')  # Azure quotes an ETag in a header, but not in a listing.
