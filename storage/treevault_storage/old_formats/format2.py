"""Format 2, whose packs and records are much like today's. Its catalog was only a copy of its log.

`log/<number>.json` has the records that one change set or removed, and
`log/<number>-<random>.snapshot.json` has all of them. Each file is a JSON object whose first line
holds the hash of the rest.
"""

import json
import re

from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import LOG, number_in

_OURS = re.compile(r"log/[0-9]{12}(-[0-9a-f]{16}\.snapshot)?\.json")
_SEAL = b'{"hash":"%s",\n'
_SEAL_BYTES = len(_SEAL % bytes(64))


def files(backend: Backend) -> list[str]:
    return sorted(filter(_OURS.fullmatch, backend.keys(LOG)))


def entry_key(number: int) -> str:
    return f"{LOG}/{number:012}.json"


def sealed(document: Json) -> bytes:
    body = dumps(document)[1:] + b"\n"
    return _SEAL % hash_of(body).encode() + body


def unsealed(data: bytes | None) -> Json:
    """Return a file's JSON, or None if the file is gone or fails its hash."""
    seal = _SEAL % hash_of(memoryview(data or b"")[_SEAL_BYTES:]).encode()
    return json.loads(data) if data and data.startswith(seal) else None


def replay(backend: Backend, keys: list[str]) -> tuple[dict[str, Json], str | None]:
    """Return the records, and the key of the entry at which damage ended the replay, if any."""
    records, number = dict[str, Json](), 0
    for key in (key for key in reversed(keys) if "snapshot" in key):
        if snapshot := unsealed(backend.get(key)):
            records, number = snapshot["records"], snapshot["number"]
            break
    last = max(map(number_in, keys), default=0)
    wanted = map(entry_key, range(number + 1, last + 1))
    for key, data in ask_each(backend.get, wanted, backend.remote).items():
        if (entry := unsealed(data)) is None:
            # Entries were written in place, so a writer that died left a part of the last one.
            is_torn = key == entry_key(last) and data is not None and not data.endswith(b"}}\n")
            return _present(records), None if is_torn else key
        records |= entry["records"]
    return _present(records), None


def _present(records: dict[str, Json]) -> dict[str, Json]:
    return {key: value for key, value in records.items() if value is not None}
