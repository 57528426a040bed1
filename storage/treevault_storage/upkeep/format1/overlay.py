"""A backend whose writes stay in memory, for reading a format 1 repository on a read-only disk."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import Forbidden
from treevault_storage.backends import Backend, Stat
from treevault_storage.layout import LOG


class Overlay:
    def __init__(self, below: Backend) -> None:
        self.location, self._below = below.location, below
        self.scratch = Path(tempfile.gettempdir())
        self._files: dict[str, bytearray] = {}
        self.refusal = ""
        """Once this is set, every write fails with it."""

    def create(self, key: str) -> "_NewFile":
        self.put(key, b"")
        return _NewFile(self._files[key])

    def put(self, key: str, data: Buffer) -> None:
        self.reserve(0)
        self._files[key] = bytearray(data)

    replace = put

    def sync(self, key: str) -> None:
        """Nothing here is durable."""

    def get(self, key: str) -> bytes | None:
        return bytes(self._files[key]) if key in self._files else self._below.get(key)

    def read_into(self, key: str, offset: int, into: memoryview) -> int | None:
        if key not in self._files:
            return self._below.read_into(key, offset, into)
        found = self._files[key][offset : offset + len(into)]
        into[: len(found)] = found
        return len(found)

    def stat(self, key: str) -> Stat | None:
        return Stat(len(self._files[key]), "") if key in self._files else self._below.stat(key)

    def keys(self, folder: str) -> list[str]:
        own = [key for key in self._files if key.startswith(f"{folder}/")]
        # A log below is that of an upgrade that was cut short.
        return own if own and folder == LOG else sorted({*own, *self._below.keys(folder)})

    def remove(self, keys: Sequence[str]) -> None:
        self.reserve(0)

    def reserve(self, size: int) -> None:
        if self.refusal:
            raise Forbidden(self.refusal)

    def free_reserve(self) -> None:
        """There is no reserve."""


class _NewFile:
    def __init__(self, data: bytearray) -> None:
        self._data = data

    def write(self, data: Buffer) -> None:
        self._data += data

    def finish(self) -> Stat:
        return Stat(len(self._data), "")

    def abort(self) -> None:
        self._data.clear()
