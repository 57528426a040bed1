"""Tying a download to one checkpoint, though its tag moves or its step is overwritten."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

from fastapi import Query, Response

from treevault.transfer.reader import Reader
from treevault_schemas.errors import Conflict
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store

PinnedId = Annotated[
    str | None, Query(description="Only if the checkpoint has this id; any other is a 409.")
]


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
