"""One checkpoint for all the ranks that each load their share of it."""

from contextlib import suppress
from typing import Any

from treevault.objects.flatten import Splitter
from treevault.objects.job import current_group
from treevault.objects.markers import PerRank, Tracked
from treevault.ranks.group import ALONE, Group
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.refs import Ref
from treevault_schemas.store import Store


def group_loading(template: Any, timeout: float) -> Group:
    """The job's ranks if the template is sharded or per-rank, and otherwise this process alone."""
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
    """A reader of what `ref` named when the first of the group's ranks came to this load."""
    if group.size == 1:
        return Reader(store, ref)
    absent = NotFound(f"{ref} did not exist when the first rank looked for it")
    try:
        found = store.checkpoint(ref)
        mine = [found.step, found.id]
    except NotFound as error:
        mine, absent = [], error
    chosen = group.choose(ref.run, f"{ref} {path}", mine)
    if not chosen:
        raise absent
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
