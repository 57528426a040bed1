"""Receipts: what a commit, or a change with an idempotency key, returned, for its repeats.

Each lasts for at least a day. They are filed by day, so that old ones go without a search.
"""

import json
from base64 import b64decode, b64encode
from itertools import takewhile

import zstandard

from treevault_schemas.errors import Conflict
from treevault_schemas.manifest.content import dumps
from treevault_schemas.tree.scalars import Json
from treevault_storage.clock import DAY, now
from treevault_storage.log.records import Records

_AT_ONCE = 10_000
_PLAIN_ITEMS = 8


def get(records: Records, id: str, request: str) -> list[Json] | None:
    """Return what the first such request returned. `request` hashes all that it asked for."""
    today = now() // DAY
    for day in (today, today - 1):
        if found := records.get(f"receipt/{day:06}/{id}"):
            result: list[Json] = found.get("result") or _unpacked(found.get("packed"))
            if found["request"] != request:
                done = "".join(f" ({item['ref']})" for item in result[:1])
                raise Conflict(
                    f"this upload or idempotency key has already saved or changed something{done}; "
                    "another request needs a new one"
                )
            return result
    return None


def put(records: Records, id: str, request: str, result: list[Json]) -> None:
    reply: Json = {"result": result}
    if len(result) > _PLAIN_ITEMS:  # The checkpoints of a large deletion are much alike.
        reply = {"packed": b64encode(zstandard.compress(dumps(result))).decode()}
    records.put(f"receipt/{now() // DAY:06}/{id}", {"request": request, **reply})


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


def _unpacked(packed: str | None) -> Json:
    return json.loads(zstandard.decompress(b64decode(packed))) if packed else []
