"""Holds: the uploads and leases that keep manifests and packs from gc until they end or expire."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from treevault_schemas.errors import InvalidInput, TreevaultError
from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.clock import SECOND, now
from treevault_storage.log.ledger import Ledger
from treevault_storage.log.records import Records

_ID = re.compile(r"[0-9a-f]{32}")
STRAYS = "gc/strays"
"""The record that asks gc to look for files that the catalog does not know."""


@dataclass
class Hold:
    expires: int = 0
    manifests: list[str] = field(default_factory=list)
    packs: list[str] = field(default_factory=list)
    writes: bool = False
    """This is true if files may have been written under it."""
    previous: str | None = None
    """An upload's chunks may be patches on this manifest's."""
    reserved: int = 0
    """The bytes that count against a quota."""


def is_hold(id: str) -> bool:
    return isinstance(id, str) and _ID.fullmatch(id) is not None


def check_hold(id: str) -> str:
    if not is_hold(id):
        raise InvalidInput(f"{id!r:.80} cannot name an upload or a lease: use 32 hex digits")
    return id


def get(records: Records, id: str) -> Hold | None:
    found = records.get(f"hold/{id}")
    return Hold(**found) if found else None


def keep(records: Records, id: str, hold: Hold) -> None:
    """Store the hold, to last for another HOLD_SECONDS."""
    hold.expires = now() + HOLD_SECONDS * SECOND
    records.put(f"hold/{id}", vars(hold))


def renew(records: Records, id: str) -> None:
    if hold := get(records, id):
        keep(records, id, hold)


def end(records: Records, id: str, *, committed: bool = False) -> bool:
    """End the hold. Returns whether there was one."""
    hold = get(records, id)
    if hold:
        records.put(f"hold/{id}", None)
        if hold.writes and not committed:
            records.put(STRAYS, now())
    return hold is not None


def every(records: Records) -> dict[str, Hold]:
    return {id: Hold(**found) for id, found in records.scan("hold/")}


@contextmanager
def writing(ledger: Ledger) -> Iterator[str]:
    """Start a hold under which to write one file that no upload owns."""
    id, done = uuid.uuid4().hex, False
    ledger.change(lambda records: keep(records, id, Hold(writes=True)), freeing=True)
    try:
        yield id
        done = True
    finally:
        with suppress(TreevaultError):  # It expires anyway.
            ledger.change(lambda records: end(records, id, committed=done), freeing=True)
