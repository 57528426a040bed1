"""Downloads that can be resumed: RFC 9110's ETags, conditions and ranges, and a pinned id."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated
from urllib.parse import quote

from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response

from treevault.formats.virtual_file import VirtualFile
from treevault.transfer.reader import Reader
from treevault_app.server.http.errors import Problem
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.errors import Conflict
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store

PinnedId = Annotated[
    str | None, Query(description="Only if the checkpoint has this id; any other is a 409.")
]
_ONE_RANGE = re.compile(r"bytes=([0-9]{0,30})-([0-9]{0,30})", re.IGNORECASE)


@contextmanager
def pinned_reader(store: Store, ref: Ref, id: str | None, reply: Response) -> Iterator[Reader]:
    """Open the checkpoint if it has this id, and name it in the reply's headers."""
    with Reader(store, ref) as reader:
        found = reader.checkpoint
        if id not in (None, found.id):
            raise Conflict(
                f"{ref} is no longer the checkpoint with the id {id!r:.80}; "
                "start the download again from its first byte"
            )
        reply.headers.update({"treevault-step": str(found.step), "treevault-id": found.id})
        yield reader


def etag_of(layout: VirtualFile) -> str:
    """Return an ETag of 40 digits. Hub clients would take 64 digits for a SHA-256."""
    return layout.digest[:40]


def attach(reply: Response, name: str) -> None:
    """Have browsers save the reply under `name`, and never show it."""
    reply.headers["content-disposition"] = f"attachment; filename*=UTF-8''{quote(name, safe='')}"
    reply.headers["content-security-policy"] = "sandbox"


def answer(request: Request, reply: Response, layout: VirtualFile) -> Iterable[Buffer]:
    """Set the reply's status and headers as the request asks, and return the bytes to send."""
    etag = f'"{etag_of(layout)}"'
    reply.headers.update(
        {"etag": etag, "accept-ranges": "bytes", "cache-control": "private, no-cache"}
    )
    if (wanted := _etags(request, "if-match")) and wanted.isdisjoint((etag, "*")):
        raise Problem(
            412, "precondition_failed", f"the download has changed: its ETag is now {etag}"
        )
    if not _etags(request, "if-none-match").isdisjoint((etag, f"W/{etag}", "*")):
        reply.status_code = 304
        return ()
    start, stop = 0, layout.size
    if (
        request.method == "GET"
        and request.headers.get("if-range", etag) == etag
        and (asked := _range(request.headers.get("range", ""), layout.size))
    ):
        (start, stop), reply.status_code = asked, 206
        reply.headers["content-range"] = f"bytes {start}-{stop - 1}/{layout.size}"
    reply.headers["content-length"] = str(stop - start)
    return layout.stream(start, stop)


def _etags(request: Request, header: str) -> set[str]:
    return set(",".join(request.headers.getlist(header)).replace(",", " ").split())


def _range(header: str, size: int) -> tuple[int, int] | None:
    """Return the start and stop of a Range header, or None for several or malformed ranges.

    >>> [_range(f"bytes={text}", 10) for text in ("2-4", "7-", "-3", "8-99", "0-1,5-6", "4-2")]
    [(2, 5), (7, 10), (7, 10), (8, 10), None, None]
    """
    if not (match := _ONE_RANGE.fullmatch(header)) or not any(match.groups()):
        return None
    first, last = match.groups()
    if first and last and int(last) < int(first):
        return None
    start = int(first) if first else max(0, size - int(last))
    if start >= size:
        detail = f"the range {header} lies outside the {size} bytes"
        raise Problem(416, "bad_range", detail, headers={"content-range": f"bytes */{size}"})
    return start, min(size, int(last) + 1) if first and last else size
