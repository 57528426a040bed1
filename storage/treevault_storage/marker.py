"""The marker, `treevault.json`: a repository's format and id, and which catalog is its own."""

import json
from typing import NamedTuple

from treevault_schemas.errors import RepositoryError
from treevault_storage.backends import Backend
from treevault_storage.backends.local import Local
from treevault_storage.layout import FORMAT, MARKER
from treevault_storage.log.records import Head


class Marker(NamedTuple):
    format: int
    id: str
    namespace: str = ""
    """Tells its rows from other repositories' in a shared catalog."""


def read_marker(backend: Backend) -> Marker | None:
    """Read the marker. Returns None if there is none."""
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
            return Marker(version, id, str(marker.get("namespace", "")))
    raise RepositoryError(
        f"{backend.location}/{MARKER} is damaged or not treevault's; if this is a repository, "
        "move that file away and run `treevault recover`"
    )


def write_marker(backend: Backend, marker: Marker) -> None:
    fields = {name: value for name, value in marker._asdict().items() if value}
    backend.replace(MARKER, json.dumps(fields).encode() + b"\n")


def new_head(backend: Backend, id: str) -> Head:
    """Give the head of an empty catalog for the repository at this location."""
    return Head(id, backend.location, _stamp(backend))


def has_same_marker(head: Head, backend: Backend) -> bool:
    """Tell whether the marker is the file that the catalog was made beside, and no copy."""
    return head.marker == _stamp(backend) != ""


def is_served_by(head: Head, backend: Backend) -> bool:
    """Tell whether the catalog was made for this location. A directory may have another path on
    another machine, and is then known by its marker's inode."""
    return head.location == backend.location or (
        isinstance(backend, Local) and has_same_marker(head, backend)
    )


def foreign_catalog(name: str, backend: Backend, home: str) -> RepositoryError:
    other = f"the one at {home}" if home != backend.location else "another one of that name"
    return RepositoryError(
        f"the catalog {name} belongs to another repository than {backend.location}: {other}. "
        "Name this one's own catalog or, for a copy or a repository that has moved, run "
        "`treevault recover` with an empty database as its catalog"
    )


def _stamp(backend: Backend) -> str:
    stat = backend.stat(MARKER)
    return stat.stamp if stat else ""
