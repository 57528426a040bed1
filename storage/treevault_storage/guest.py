"""What a rank other than rank 0 does in a repository. It needs the files, and not the catalog."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from treevault_schemas.chunks.chunk import CHUNK_SIZE, Chunk, Piece
from treevault_schemas.errors import Forbidden, NotFound, StorageFull
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Manifest
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.layout import FORMAT, LOG, listing
from treevault_storage.log.files import entry_key, seal_of
from treevault_storage.marker import read_marker
from treevault_storage.opened import Opened
from treevault_storage.packs.encoder import Encoder
from treevault_storage.packs.offers import Offered
from treevault_storage.packs.uses import Stored
from treevault_storage.packs.writing import PackWriter

T = TypeVar("T")

_MOST_ENTRIES = 64
"""After this many changes to the repository, asking the catalog is cheaper than reading them."""


class GuestUpload:
    """See `treevault_schemas.store.Share`."""

    batch_bytes = CHUNK_SIZE

    def __init__(self, opened: Opened, id: str, part: int, invitation: Json) -> None:
        self._opened = opened
        self._offered = Offered(opened.packs, opened.manifests, part, invitation)
        # The ranks write side by side anyway, and each pack that is open ends up part-filled.
        self._writer = PackWriter(opened.packs, id, self._with_room, open_packs=1)
        self._encoder = Encoder(opened.packs, self._writer, self._offered, lambda size: None)

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        return self._encoder.put(pieces)

    def flush(self) -> None:
        self._writer.flush()

    def findings(self) -> Json:
        return self._offered.findings

    def close(self) -> None:
        self._writer.close()

    def _with_room(self, store: Callable[[], T]) -> T:
        try:
            return store()
        except StorageFull:  # Making room is worth opening the catalog for.
            return self._opened.housekeeping.with_room(store)


def issue_ticket(opened: Opened, lease: str, ref: Ref) -> Json:
    """See `Store.ticket`."""
    head = opened.ledger.read(lambda records: records.head)
    ticket = {"repository": head.repository, "entry": head.number, "run": ref.run}
    try:
        found = None
        with suppress(Forbidden, StorageFull):  # Loading goes on where nothing can be written.
            found = opened.hold(lease, ref)
        checkpoint, manifest = found or opened.look(ref)
    except NotFound as error:
        return ticket | {"absent": str(error)}
    return ticket | {"checkpoint": encode(checkpoint), "manifest": manifest.rows}


def redeem_ticket(opened: Opened, ticket: Json) -> Manifest | None:
    """See `Store.redeem`."""
    backend = opened.packs.backend
    marker = read_marker(backend)
    if not (marker and marker.format == FORMAT and marker.id == ticket["repository"]):
        return None
    if not _is_unchanged(backend, ticket["run"], ticket["entry"]):
        return None
    if "absent" in ticket:
        raise NotFound(ticket["absent"])
    checkpoint = decode(Checkpoint, ticket["checkpoint"])
    manifest = Stored(ticket["manifest"], {}, "", False)
    return Manifest(checkpoint, opened.manifests.content(manifest, checkpoint.ref))


def _is_unchanged(backend: Backend, run: str, since: int) -> bool:
    """Tell whether the log shows that no change after its entry `since` has touched the run."""
    record = b"\n%s:" % dumps(f"run/{run}")
    for last in range(since, since + _MOST_ENTRIES):
        entry = backend.get(entry_key(last + 1))
        if entry is None:  # The log ends here, unless a snapshot has replaced its entries.
            return bool(backend.stat(entry_key(last))) if last else not listing(backend, LOG)
        if record in entry or not seal_of(entry):
            return False
    return False
