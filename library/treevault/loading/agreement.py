"""One checkpoint for all the ranks that each load their share of it."""

import time
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from treevault.objects.flatten import Splitter
from treevault.objects.job import current_group
from treevault.objects.markers import PerRank, Tracked
from treevault.ranks.group import ALONE, Group
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import HOLD_SECONDS, Manifest, Store
from treevault_schemas.tree.scalars import Json


def group_loading(template: Any, timeout: float) -> Group:
    """Return the job's ranks for a sharded or per-rank template, and else this process alone."""
    group = current_group(timeout)
    return group if group.size > 1 and _spans_ranks(template) else ALONE


def _spans_ranks(template: Any) -> bool:
    splitter, waiting, seen = Splitter(), [template], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        framework = splitter.framework_for(type(value))
        if type(value) is PerRank or (framework and framework.spans_processes(value)):
            return True
        with suppress(InvalidInput):  # The load itself reports it, with its path.
            if type(value) is Tracked:
                waiting.append((value.live_arrays or value.read)())
            elif codec := splitter.node_codec(value):
                waiting += codec.split(value).children
    return False


def agreed_reader(store: Store, ref: Ref, path: str, group: Group) -> Reader:
    """Open what `ref` named when the first of the group's ranks came to this load."""
    if group.size == 1:
        return Reader(store, ref)
    found = _from_rank_0(store, ref, group) or _look(store, ref)
    chosen = group.choose(ref.run, f"{ref} {path}", found.identity, found.repository)
    if not chosen:
        raise found.absent or NotFound(f"{ref} did not exist when the first rank looked for it")
    if found.manifest and chosen == found.identity:
        return Reader(store, found.manifest, found.lease)
    agreed = Ref(ref.run, chosen[0])
    # This is no NotFound, which a job takes for its first start.
    gone = Conflict(f"the ranks are loading {agreed}, but it has been replaced or deleted")
    try:
        reader = Reader(store, agreed)
    except NotFound:
        raise gone from None
    if reader.checkpoint.id != chosen[1]:
        reader.close()
        raise gone
    return reader


class _Found(NamedTuple):
    """The checkpoint that a ref names now, or the error that says why it names none."""

    repository: str
    checkpoint: Checkpoint | None = None
    absent: NotFound | None = None
    manifest: Manifest | None = None
    lease: str | None = None

    @property
    def identity(self) -> list[Json]:
        return [self.checkpoint.step, self.checkpoint.id] if self.checkpoint else []


def _look(store: Store, ref: Ref) -> _Found:
    repository = store.summary().id
    try:
        return _Found(repository, store.checkpoint(ref))
    except NotFound as error:
        return _Found(repository, absent=error)


def _from_rank_0(store: Store, ref: Ref, group: Group) -> _Found | None:
    """Have rank 0 ask the catalog for all. Its lease is left to expire, as others still read."""

    def issue() -> Json:
        lease = uuid.uuid4().hex
        ticket = store.ticket(lease, ref)
        return [time.time(), lease, ticket, ticket and store.summary().id]

    def redeem(notice: Json) -> _Found | None:
        issued, lease, ticket, repository = notice
        if not ticket or time.time() - issued > HOLD_SECONDS / 2:
            return None
        try:
            manifest = store.redeem(ticket)
        except NotFound as error:
            return _Found(repository, absent=error)
        return _Found(repository, manifest.checkpoint, None, manifest, lease) if manifest else None

    return group.notice(str(ref), issue, redeem) if store.wants_tickets or not group.rank else None
