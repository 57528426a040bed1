"""What the catalog knows of blobs, as an upload sees and changes it.

A blob is claimed (it has a row and a pin, so gc will find it but not take it), then written and
synced, and only then present.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treevault_schemas.chunks import Blob
from treevault_storage import holds
from treevault_storage.catalog import SECOND, Transaction, now


class Claim(NamedTuple):
    """A blob's row, as it was when an upload pinned it."""

    size: int
    stored: int
    checked: int | None
    claimed: int
    going: int | None
    added: int | None
    """Whether the upload stored it. None if the upload had not pinned it before."""


def claim(
    tx: Transaction, upload: str, blobs: Sequence[Blob], late_removal: float
) -> dict[str, Claim] | None:
    """Pin the blobs. None, with nothing done, while a removal of one of them may still land."""
    time, hashes = now(), sorted(blob.hash for blob in blobs)
    found = {
        row[0]: Claim(*row[1:])
        for row in tx.rows(
            """SELECT hash, size, stored, checked, claimed, going,
            (SELECT added FROM pins WHERE hold = :upload AND blob = hash)
            FROM blobs WHERE hash IN :hashes""",
            upload=upload,
            hashes=hashes,
        )
    }
    going = {hash: row.going for hash, row in found.items() if row.going is not None}
    if late_removal and any(time < since + late_removal * SECOND for since in going.values()):
        return None
    holds.begin_upload(tx, upload)
    if new := [hash for hash in hashes if hash not in found or hash in going]:
        fresh = dict.fromkeys(new, Claim(0, 0, None, time, None, None))
        tx.run(
            """INSERT INTO blobs (hash, size, stored, claimed, unused)
            SELECT value, 0, 0, :now, 1 FROM :hashes WHERE true
            ON CONFLICT (hash) DO UPDATE SET claimed = excluded.claimed, going = NULL""",
            hashes=list(fresh),
            now=time,
        )
        found |= fresh
    if unpinned := [hash for hash, row in found.items() if row.added is None]:
        holds.pin(tx, upload, unpinned)
    return found


def record_written(
    tx: Transaction, upload: str, written: Mapping[Blob, int], claims: Mapping[str, Claim]
) -> None:
    """Make present the blobs whose files, of these sizes, are durable.

    One that gc has marked since it was claimed stays absent: its upload had ended or expired.
    """
    if not written:
        return
    time = now()
    tx.run_for_each(
        """UPDATE blobs SET size = :size, stored = :stored, checked = :now
        WHERE hash = :hash AND claimed = :claimed AND going IS NULL""",
        [
            {
                "hash": hash,
                "size": size,
                "stored": stored,
                "now": time,
                "claimed": claims[hash].claimed,
            }
            for (hash, size), stored in written.items()
        ],
    )
    tx.run(
        "UPDATE pins SET added = 1 WHERE hold = :upload AND blob IN :hashes",
        upload=upload,
        hashes=[blob.hash for blob in written],
    )


def record_checked(tx: Transaction, results: Sequence[tuple[str, int, int | None]]) -> None:
    """Take (hash, `checked` as it was read, size of the sound file or None) for each blob.

    A row that has changed since knows better: someone has written the blob again.
    """
    time = now()
    tx.run_for_each(
        """UPDATE blobs SET stored = :stored, checked = :checked
        WHERE hash = :hash AND checked = :seen""",
        [
            {"hash": hash, "seen": seen, "stored": size or 0, "checked": time if size else None}
            for hash, seen, size in results
        ],
    )


def suspect(tx: Transaction, hashes: list[str]) -> None:
    """Have the next save that reuses these blobs hash them first."""
    tx.run("UPDATE blobs SET checked = 0 WHERE hash IN :hashes AND checked > 0", hashes=hashes)


def absent(tx: Transaction, hashes: list[str] | str) -> list[str]:
    return tx.column(
        """SELECT value FROM :hashes
        WHERE NOT EXISTS (SELECT 1 FROM blobs WHERE hash = value AND checked IS NOT NULL)""",
        hashes=hashes,
    )
