"""Receipts: what a commit, or a change with an idempotency key, returned, for its repeats.

Each lasts for at least a day. They are filed by day, so that old ones go without a search.
"""

from itertools import takewhile

from treevault_schemas.errors import Conflict
from treevault_schemas.tree.scalars import Json
from treevault_storage.clock import DAY, now
from treevault_storage.log.records import Records

_AT_ONCE = 10_000


def get(records: Records, id: str, request: str) -> list[Json] | None:
    """Return what the first such request returned. `request` hashes all that it asked for."""
    today = now() // DAY
    for day in (today, today - 1):
        if found := records.get(f"receipt/{day:06}/{id}"):
            if found["request"] != request:
                done = "".join(f" ({item['ref']})" for item in found["result"][:1])
                raise Conflict(
                    f"this upload or idempotency key has already saved or changed something{done}; "
                    "another request needs a new one"
                )
            return found["result"]  # type: ignore[no-any-return]
    return None


def put(records: Records, id: str, request: str, result: list[Json]) -> None:
    records.put(f"receipt/{now() // DAY:06}/{id}", {"request": request, "result": result})


def exists(records: Records, id: str) -> bool:
    """Tell whether the request with this id was carried out, as far as the receipts go back."""
    day = ""
    while later := [key[:6] for key, _ in records.scan_text("receipt/", day and f"{day}/g", 1)]:
        if records.get_text(f"receipt/{(day := later[0])}/{id}"):
            return True
    return False


def expired(records: Records) -> list[str]:
    found = (key for key, _ in records.scan_text("receipt/", limit=_AT_ONCE))
    return list(takewhile(lambda key: int(key[:6]) < now() // DAY - 1, found))


def remove(records: Records, keys: list[str]) -> None:
    for key in keys:
        records.put(f"receipt/{key}", None)
