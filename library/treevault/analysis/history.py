"""A run's checkpoints, a page at a time."""

from collections.abc import Iterator

from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.store import Store


def all_checkpoints(store: Store, run: str) -> Iterator[Checkpoint]:
    """By step."""
    page = store.checkpoints(run)
    yield from page.items
    while page.next is not None:
        page = store.checkpoints(run, page.next)
        yield from page.items
