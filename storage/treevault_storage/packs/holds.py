"""Holds: empty files by which a running save or load keeps what it needs from gc.

A holder first writes its file, then reads the log, and relies only on what is still in use there.
gc first reads the log, then lists the holds, and frees only what was already unused in that state.
So one of the two always sees the other.

A hold that has expired only makes its save or load fail. No checkpoint depends on a hold.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from treevault_schemas.errors import InvalidInput
from treevault_schemas.store import HOLD_SECONDS, SIGNED_SECONDS
from treevault_storage.backends import Backend
from treevault_storage.clock import SECOND
from treevault_storage.layout import DIRECT, HOLDS, is_ours, our_keys

Kind = Literal["manifest", "pack", "writes", "wrote", "renewed", "ended"]
"""A hold's file is `holds/<id>.<kind>.<value>`.

- `manifest` and `pack` keep the manifest or pack with this id.
- `writes` says that packs with the hold's id may appear, which gc may remove if no commit follows.
  It also keeps the manifest with this id, on which the upload builds its patches.
- `wrote` gives the size of one such pack, for a quota.
- `renewed` only has a time, and `ended` says that the hold is over before it expires.
"""
_ID = re.compile(r"[0-9a-f]{32}")


@dataclass
class Hold:
    keys: list[str] = field(default_factory=list)
    renewed: int = 0

    def values(self, *kinds: Kind) -> list[str]:
        return [value for _, kind, value in (key.split(".") for key in self.keys) if kind in kinds]

    def is_live(self, now: int) -> bool:
        if not self.values("ended"):
            return now < self.renewed + HOLD_SECONDS * SECOND
        # A pack may still arrive at a signed URL, so its bytes go on counting against the quota.
        is_signed = any(f"-{DIRECT}" in value for value in self.values("wrote"))
        return is_signed and now < self.renewed + SIGNED_SECONDS * SECOND


def is_hold(id: str) -> bool:
    return isinstance(id, str) and _ID.fullmatch(id) is not None


def check_hold(id: str) -> str:
    if not is_hold(id):
        raise InvalidInput(f"{id!r:.80} cannot name an upload or a lease: use 32 hex digits")
    return id


def key_of(id: str, kind: Kind, value: str = "") -> str:
    return f"{HOLDS}/{id}.{kind}.{value}"


def find(backend: Backend, id: str) -> Hold:
    """List one hold's files, without their times."""
    prefix = f"{HOLDS}/{id}"
    return Hold([key for key in our_keys(backend, HOLDS, prefix) if key.startswith(prefix)])


def survey(backend: Backend) -> dict[str, Hold]:
    """List every hold, by its id."""
    holds: dict[str, Hold] = {}
    for key, stat in backend.listing(HOLDS).items():
        if is_ours(key):
            hold = holds.setdefault(key[len(HOLDS) + 1 :][:32], Hold())
            hold.keys.append(key)
            hold.renewed = max(hold.renewed, stat.modified)
    return holds


def start_writing(backend: Backend, id: str, previous: str = "") -> str:
    """Declare that files with this id may appear. Returns the key of the hold's file."""
    backend.touch(key := key_of(id, "writes", previous))
    # Durably, since gc never removes a pack that neither the log nor such a file explains.
    backend.sync(HOLDS)
    return key


def written_bytes(keys: Iterable[str]) -> int:
    """Add up the packs of these holds, which no commit has recorded and no gc has removed."""
    return sum(int(value.partition("-")[0]) for value in Hold(list(keys)).values("wrote"))
