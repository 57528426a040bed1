"""The names of a repository's files. Users' names never become one."""

import re

from treevault_schemas.chunks.chunk import PACK_ID
from treevault_storage.backends import Backend

FORMAT = 2
MARKER = "treevault.json"
CATALOG = "catalog.sqlite"
LOG, PACKS, REPACKED, BLOBS, DAMAGED = "log", "packs", "repacked", "blobs", "damaged"

_OURS = {
    LOG: re.compile(r"log/[0-9]{12}(-[0-9a-f]{16}\.snapshot)?\.json"),
    PACKS: re.compile(r"packs/[0-9a-f]{48}"),
    REPACKED: re.compile(rf"repacked/({PACK_ID.pattern})-[0-9a-f]{{32}}"),
    BLOBS: re.compile(r"blobs/([0-9a-f]{2})/\1[0-9a-f]{62}"),
    DAMAGED: re.compile(r"damaged/[-.0-9a-z]+\.json"),
}


def listing(backend: Backend, folder: str) -> list[str]:
    """Give the keys of our files in a folder. Files named otherwise are someone else's."""
    return sorted(filter(_OURS[folder].fullmatch, backend.keys(folder)))


def pack_key(pack: str) -> str:
    """Give the file that a pack was first written as.

    >>> pack_key("ab" * 24)[:10], pack_key("cd" * 32 + "z")[:13]
    ('packs/abab', 'blobs/cd/cdcd')
    """
    return f"{BLOBS}/{pack[:2]}/{pack[:64]}" if is_blob(pack) else f"{PACKS}/{pack}"


def repacked_key(pack: str, hold: str) -> str:
    return f"{REPACKED}/{pack}-{hold}"


def is_blob(pack: str) -> bool:
    """Tell whether the pack is a blob of format 1, which has no index."""
    return len(pack) >= 64


def pack_in(key: str) -> str:
    """Give the pack that a file holds. A compressed blob's id has a `z` after this."""
    return key.rpartition("/")[2].partition("-")[0]


def writer_of(key: str) -> str:
    """Give the hold under which a pack's file was written."""
    name = key.rpartition("/")[2]
    return name.partition("-")[2] or name[:32]
