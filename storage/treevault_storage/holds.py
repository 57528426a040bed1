"""Uploads and leases, which keep blobs from gc until they end or expire."""

import re

from treevault_schemas.errors import InvalidInput
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.catalog import SECOND, Transaction, now

_ID = re.compile(r"[0-9a-f]{32}")
_SLACK = 5 * SECOND
"""A hold is extended by this much more, so that most calls need not write at all."""


def is_hold(id: str) -> bool:
    return isinstance(id, str) and _ID.fullmatch(id) is not None


def check_hold(id: str) -> None:
    if not is_hold(id):
        raise InvalidInput(f"{id!r:.80} cannot name an upload or a lease: use 32 hex digits")


def begin_upload(tx: Transaction, upload: str) -> None:
    """Or extend it."""
    needed = now() + HOLD_SECONDS * SECOND
    tx.run(
        """INSERT INTO holds (id, expires) VALUES (:upload, :expires)
        ON CONFLICT (id) DO UPDATE SET expires = excluded.expires WHERE holds.expires < :needed""",
        upload=upload,
        expires=needed + _SLACK,
        needed=needed,
    )


def begin_lease(tx: Transaction, lease: str, checkpoint: str) -> None:
    tx.run(
        """INSERT INTO holds (id, expires, checkpoint) VALUES (:lease, :expires, :checkpoint)
        ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, checkpoint = :checkpoint""",
        lease=lease,
        expires=now() + HOLD_SECONDS * SECOND,
        checkpoint=checkpoint,
    )


def pin_for_leases(tx: Transaction, checkpoint: str, hashes: str) -> None:
    """A lease is one row. It needs pins only once its checkpoint stops holding the blobs."""
    for lease in tx.column("SELECT id FROM holds WHERE checkpoint = :id", id=checkpoint):
        pin(tx, lease, hashes)


def pin(tx: Transaction, hold: str, hashes: list[str] | str) -> None:
    tx.run(
        """INSERT INTO pins (hold, blob, added) SELECT :hold, value, 0 FROM :hashes WHERE true
        ON CONFLICT DO NOTHING""",
        hold=hold,
        hashes=hashes,
    )


def renew(tx: Transaction, hold: str) -> None:
    expires = now() + HOLD_SECONDS * SECOND
    tx.run("UPDATE holds SET expires = :expires WHERE id = :hold", hold=hold, expires=expires)


def end(tx: Transaction, hold: str) -> bool:
    """Returns whether it had pinned anything."""
    tx.run("DELETE FROM holds WHERE id = :hold", hold=hold)
    return tx.run("DELETE FROM pins WHERE hold = :hold", hold=hold) > 0


def end_expired(tx: Transaction) -> None:
    for hold in tx.column("SELECT id FROM holds WHERE expires < :now", now=now()):
        end(tx, hold)
