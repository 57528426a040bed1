"""The names of a repository's files, and its marker. Users' names never become file names."""

import json
import re
from typing import NamedTuple

from treevault_schemas.chunks.chunk import PACK_ID
from treevault_schemas.errors import RepositoryError
from treevault_storage.backends import Backend

FORMAT = 3
MARKER = "treevault.json"
LOG, SNAPSHOTS, SPARES, HOLDS = "log", "snapshots", "spares", "holds"
PACKS, REPACKED, BLOBS, DAMAGED = "packs", "repacked", "blobs", "damaged"
PACK_FOLDERS = (PACKS, REPACKED, BLOBS)
DIRECT = "d1ec"
"""Follows the upload's id in the id of a direct pack. In other packs, 8, 9, a or b follows."""

_ID = "[0-9a-f]{32}"
_OURS = {
    LOG: re.compile(rf"log/{_ID}/[0-9]{{12}}\.(entry|snapshot)"),
    SNAPSHOTS: re.compile(rf"snapshots/{_ID}/[0-9]{{12}}-{_ID}\.[ab]"),
    SPARES: re.compile(rf"spares/{_ID}/[0-9]{{12}}-[0-9a-f]{{16}}"),
    HOLDS: re.compile(rf"holds/{_ID}\.[a-z]+\.[-0-9a-z]*"),
    PACKS: re.compile(r"packs/[0-9a-f]{48}"),
    REPACKED: re.compile(rf"repacked/({PACK_ID.pattern})-{_ID}"),
    BLOBS: re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}"),
    DAMAGED: re.compile(rf"damaged/([-.0-9a-z]+\.json|{_ID}/.+)"),
}
FOLDERS = tuple(_OURS)


class Marker(NamedTuple):
    """The content of `treevault.json`."""

    format: int
    id: str
    """The repository's id."""
    log: str = ""
    """The name of the log's folder. A repository that is made anew in the same place has another,
    so a process that still has the former one open cannot write into it."""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


def read_marker(backend: Backend) -> Marker | None:
    """Read the marker, or return None if there is none."""
    data = backend.get(MARKER)
    if data is None:
        return None
    try:
        marker = json.loads(data)
    except ValueError:
        marker = None
    match marker:
        case {"format": int(version)} if version > FORMAT:
            raise RepositoryError(
                f"{backend.location} has format {version}, and this treevault reads format "
                f"{FORMAT}; upgrade treevault"
            )
        case {"format": 1 | 2 as version, "id": str(id)} if id:
            return Marker(version, id)
        case {"format": 3, "id": str(id), "log": str(log)} if id and re.fullmatch(_ID, log):
            return Marker(FORMAT, id, log)
    raise RepositoryError(
        f"{backend.location}/{MARKER} is damaged or not treevault's; if this is a repository, "
        "move that file away and run `treevault recover`"
    )


def our_keys(backend: Backend, folder: str, after: str = "") -> list[str]:
    """List our files in a folder, in order. Files with other names are someone else's."""
    return sorted(filter(is_ours, backend.keys(folder, after)))


def is_ours(key: str) -> bool:
    return _OURS[key.partition("/")[0]].fullmatch(key) is not None


def number_in(key: str) -> int:
    """Return the entry's number that the name of a file of the log begins with.

    >>> number_in("log/ab/000000000007.entry")
    7
    """
    return int(key.rpartition("/")[2][:12])


def pack_key(pack: str) -> str:
    """Return the file that a pack was first written as.

    >>> pack_key("ab" * 24)[:10], pack_key("cd" * 32 + "z")[:13]
    ('packs/abab', 'blobs/cd/cdcd')
    """
    return f"{BLOBS}/{pack[:2]}/{pack[:64]}" if is_blob(pack) else f"{PACKS}/{pack}"


def repacked_key(pack: str, hold: str) -> str:
    return f"{REPACKED}/{pack}-{hold}"


def is_blob(pack: str) -> bool:
    """Tell whether the pack is a blob of format 1, which has no index."""
    return len(pack) >= 64


def is_direct(pack: str) -> bool:
    """Tell whether a client sent the pack to a signed URL. Then only that client has hashed it."""
    return not is_blob(pack) and pack.startswith(DIRECT, 32)


def pack_in(key: str) -> str:
    """Return the pack that a file holds. A compressed blob's id has a `z` after this."""
    return key.rpartition("/")[2].partition("-")[0]


def writer_of(key: str) -> str:
    """Return the id of the upload or the rewrite that wrote a pack's file."""
    name = key.rpartition("/")[2]
    return name.partition("-")[2] or name[:32]
