"""The names of a repository's files. Users' names never become one, only their hashes do."""

import re

from treevault_schemas.chunks import hash_of
from treevault_storage.backends import Backend

FORMAT = 1
MARKER = "treevault.json"
CATALOG = "catalog.sqlite"
BLOBS, MANIFESTS, RUNS, TYPES, DAMAGED = "blobs", "manifests", "runs", "types", "damaged"

_OURS = {
    BLOBS: re.compile(r"blobs/([0-9a-f]{2})/(?P<name>\1[0-9a-f]{62})"),
    MANIFESTS: re.compile(r"manifests/(?P<name>[0-9a-f]{32})\.json"),
    RUNS: re.compile(r"runs/(?P<name>[0-9a-f]{64})\.json"),
    TYPES: re.compile(r"types/(?P<name>[0-9a-f]{64})\.json"),
    DAMAGED: re.compile(r"damaged/(?P<name>[0-9a-f]{32,64})\.json"),
}


def blob_key(hash: str) -> str:
    return f"{BLOBS}/{hash[:2]}/{hash}"


def manifest_key(id: str) -> str:
    return f"{MANIFESTS}/{id}.json"


def named_key(folder: str, name: str) -> str:
    """The file of a run or a type.

    >>> named_key(RUNS, "../gpt2")[:21]
    'runs/60771d8b9a6582cd'
    """
    return f"{folder}/{hash_of(name.encode())}.json"


def listing(backend: Backend, folder: str) -> list[str]:
    """The ids or hashes in a folder. Files named otherwise are someone else's."""
    matches = map(_OURS[folder].fullmatch, backend.keys(folder))
    return [match["name"] for match in matches if match]
