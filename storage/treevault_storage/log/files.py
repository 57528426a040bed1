"""The log's files. An entry holds the records that one change put or removed; a snapshot, all.

Both are JSON objects that begin with the hash of the rest of the file.
"""

import errno
import json
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from blake3 import blake3

from treevault_schemas.chunks.chunk import CHUNK_SIZE, hash_of
from treevault_schemas.errors import Forbidden, RepositoryError, StorageFull
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.layout import LOG, listing

SNAPSHOT_COPIES = 2
"""A snapshot replaces every entry before it, so one flipped bit must not be able to take it."""
_SEAL = b'{"hash":"%s",\n'
_SEAL_BYTES = len(_SEAL % bytes(64))


def entry_key(number: int) -> str:
    return f"{LOG}/{number:012}.json"


def number_of(key: str) -> int:
    return int(key[len(LOG) + 1 :][:12])


def is_snapshot(key: str) -> bool:
    return key.endswith(".snapshot.json")


def sealed(number: int, records: Iterable[tuple[bytes, bytes | None]]) -> bytes:
    r"""Give the bytes of an entry or a snapshot, with a line for each record.

    >>> sealed(7, [(b"a", b"[1]"), (b"b", None)])[76:]
    b'"number":7,"records":{\n"a":[1],\n"b":null}}\n'
    """
    body = b"".join(_body(number, records))
    return _SEAL % hash_of(body).encode() + body


def spooled(number: int, records: Iterable[tuple[bytes, bytes]], scratch: Path) -> IO[bytes]:
    """Give what `sealed` would as a temporary file, since all records may not fit in memory."""
    hasher = blake3()
    file = tempfile.SpooledTemporaryFile(CHUNK_SIZE, dir=str(scratch))  # noqa: SIM115
    try:
        file.write(bytes(_SEAL_BYTES))
        for text in _body(number, records):
            hasher.update(text)
            file.write(text)
        file.seek(0)
        file.write(_SEAL % hasher.hexdigest().encode())
        file.flush()
    except BaseException as error:
        with suppress(OSError):
            file.close()
        if not isinstance(error, OSError):
            raise
        kind = StorageFull if error.errno in (errno.ENOSPC, errno.EDQUOT) else RepositoryError
        raise kind(f"{scratch} cannot hold a snapshot of the log: {error.strerror}") from None
    return file


def _body(number: int, records: Iterable[tuple[bytes, bytes | None]]) -> Iterator[bytes]:
    yield b'"number":%d,"records":{\n' % number
    for index, (key, value) in enumerate(records):
        yield b"%s%s:%s" % (b",\n" * bool(index), dumps(key.decode()), value or b"null")
    yield b"}}\n"


def seal_of(data: bytes | None) -> str | None:
    """Give the hash that a file begins with, or None if the file does not have that hash."""
    seal = hash_of(memoryview(data or b"")[_SEAL_BYTES:])
    return seal if data and data.startswith(_SEAL % seal.encode()) else None


def write_snapshot(backend: Backend, number: int, data: IO[bytes]) -> None:
    """Write the snapshot, and then remove what it replaces. Entry `number` itself stays."""
    older = [k for k in listing(backend, LOG) if number_of(k) < number + is_snapshot(k)]
    for _ in range(SNAPSHOT_COPIES):
        file = backend.create(f"{LOG}/{number:012}-{uuid.uuid4().hex[:16]}.snapshot.json")
        try:
            data.seek(0)
            while piece := data.read(CHUNK_SIZE):
                file.write(piece)
            file.finish()
        except BaseException:
            file.abort()
            raise
    # Where a bucket denies deletes, a failure here would have every sweep write the snapshot again.
    with suppress(Forbidden):
        backend.remove(older)


@dataclass
class Replayed:
    """What the log's files say."""

    records: dict[str, Json] = field(default_factory=dict)
    number: int = 0
    seal: str = ""
    snapshot: int = 0
    damaged: list[str] = field(default_factory=list)
    """The files that were needed, and are gone or fail their hash."""
    spare: list[str] = field(default_factory=list)
    """The files that fail their hash, but that nothing depends on."""


def replay(backend: Backend, until: int | None = None) -> Replayed:
    keys = [key for key in listing(backend, LOG) if until is None or number_of(key) <= until]
    state = Replayed()
    for key in filter(is_snapshot, reversed(keys)):
        if number_of(key) >= state.snapshot and not _apply(state, key, backend.get(key)):
            state.spare.append(key)
        state.snapshot = state.number
    last = max(map(number_of, keys), default=0) if until is None else until
    entries = {number_of(key) for key in keys if not is_snapshot(key)}
    for number in sorted({n for n in entries if n > state.snapshot} | {last} - {state.snapshot}):
        if number > state.number + 1:
            state.damaged.append(entry_key(state.number + 1))
        data = backend.get(key := entry_key(number))
        if _apply(state, key, data):
            continue
        if until is None and number == last and data is not None and not data.endswith(b"}}\n"):
            state.spare.append(key)  # Its writer died, so its change was never acknowledged.
        else:
            state.damaged.append(key)
            state.number, state.seal = number, ""
    if state.damaged:  # A snapshot that failed would have made up for them.
        state.damaged += filter(is_snapshot, state.spare)
        state.spare = [key for key in state.spare if not is_snapshot(key)]
    return state


def _apply(state: Replayed, key: str, data: bytes | None) -> bool:
    seal = seal_of(data)
    document = json.loads(data or b"") if seal else {}
    if seal is None or document.get("number") != number_of(key):
        return False
    for name, value in document["records"].items():
        if value is None:
            state.records.pop(name, None)
        else:
            state.records[name] = value
    state.number, state.seal = number_of(key), "" if is_snapshot(key) else seal
    return True
