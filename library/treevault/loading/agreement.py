"""One checkpoint for all the ranks that each load their share of it.

With `process_group=` the load is collective: rank 0 looks the ref up, and the ranks succeed or fail
together. Without it no rank waits, and ranks with sharded templates take the first rank's choice.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from treevault.objects import adapters
from treevault.objects.flatten import Splitter
from treevault.objects.job import within
from treevault.objects.markers import PerRank, Tracked
from treevault.ranks.board import Job
from treevault.ranks.choice import choose
from treevault.ranks.meeting import Ranks
from treevault.ranks.messages import PLAIN
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Tree, map_leaves
from treevault_schemas.tree.paths import leaves_with_paths
from treevault_schemas.tree.scalars import Json


class Team:
    """The ranks of one collective load."""

    def __init__(self, ranks: Ranks, reader: Reader) -> None:
        self._ranks, self._reader = ranks, reader

    def unaccounted(self, saved: Tree, path: str, left_out: Iterable[str]) -> list[str]:
        """Wait for all ranks, and list the paths of the leaves that no rank's template has.

        `left_out` has the paths of the subtrees of `saved` that this rank's template lacks.
        """
        # Arrays go by number, since the ranks may have renamed them differently.
        numbers = {array: number for number, array in enumerate(self._reader.content.arrays)}
        keys = {
            place: numbers.get(leaf, place) if type(leaf) is Array else place
            for place, leaf in leaves_with_paths(saved, path)
        }
        roots = set(left_out)
        lacking = {place for place in keys if roots and not roots.isdisjoint(_ancestors(place))}
        mine = [key for place, key in keys.items() if place not in lacking]
        taken = set(self._ranks.exchange(lambda: mine, _union, PLAIN, PLAIN))
        return [place for place, key in keys.items() if key not in taken]

    def take_all(self, saved: Tree, path: str) -> None:
        """Stand in for both calls of `unaccounted`, on a rank that loads with no template."""
        for _ in ("before reading", "after"):
            self.unaccounted(saved, path, ())


def _union(lists: Iterator[Json]) -> Json:
    return list(set(chain.from_iterable(lists)))


def _ancestors(path: str) -> list[str]:
    """List the path and every prefix of it that may be the path of a node."""
    return [path, *(path[:at] for at, letter in enumerate(path) if letter in "[.")]


@contextmanager
def agreed(
    store: Store, ref: Ref, path: str, template: Any, process_group: Any, timeout: float
) -> Iterator[tuple[Reader, Team | None]]:
    """Open the checkpoint that this rank is to load. A collective load also has a team."""
    with within(process_group) as job, ExitStack() as exits:
        if job and process_group is not None:
            ranks = Ranks(job, timeout, "load")
            exits.enter_context(ranks.meet(str(ref), None))
            exits.enter_context(ranks.failing_together())
            reader = _from_rank_0(store, ref, ranks, exits)
            team = Team(ranks, reader)
        else:
            is_shared = job and _spans_ranks(template)
            reader = (
                chosen(store, ref, path, job, timeout) if job and is_shared else Reader(store, ref)
            )
            reader, team = exits.enter_context(reader), None
        if job:
            reader.content = _as_on_rank(reader.content, job)
        yield reader, team


def rank_0_says(process_group: Any, timeout: float, ref: Ref, ask: Callable[[], Json]) -> Json:
    """Return on all ranks of the group what `ask` gives on rank 0. Without a group, just ask."""
    with within(process_group) as job:
        if not job or process_group is None:
            return ask()
        with (ranks := Ranks(job, timeout, "load")).meet(str(ref), None):
            return ranks.exchange(lambda: None, lambda _: ask(), PLAIN, PLAIN)


def chosen(store: Store, ref: Ref, path: str, job: Job, timeout: float) -> Reader:
    """Open what `ref` named when the first rank of the job came to this load."""
    mine, absent = "", NotFound(f"{ref} did not exist when the first rank looked for it")
    try:
        mine = store.checkpoint(ref).pinned
    except NotFound as error:
        absent = error
    if pinned := choose(job, ref.run, f"{ref} {path}", mine, store.summary().id, timeout):
        return open_pinned(store, pinned)
    raise absent


def open_pinned(store: Store, pinned: str) -> Reader:
    """Open the very checkpoint that another rank has found."""
    ref = parse_ref(pinned)
    try:
        return Reader(store, ref)
    except NotFound:
        # A job would take NotFound for its first start.
        raise Conflict(
            f"the ranks are loading {ref.unpinned()[0]}, but it has been replaced or deleted, or "
            "this rank has opened another vault"
        ) from None


def _from_rank_0(store: Store, ref: Ref, ranks: Ranks, exits: ExitStack) -> Reader:
    """Open `ref` on rank 0, and the same checkpoint on the other ranks."""
    opened: list[Reader] = []

    def look_up(_: object) -> Json:
        opened.append(exits.enter_context(Reader(store, ref)))
        return opened[0].checkpoint.pinned

    pinned = ranks.exchange(lambda: None, look_up, PLAIN, PLAIN)
    return opened[0] if opened else exits.enter_context(open_pinned(store, pinned))


def _as_on_rank(content: Content, job: Job) -> Content:
    """Give buffers this rank's values, if a job of this size has saved them."""
    own = {a: each[job.rank] for a, each in content.by_rank.items() if len(each) == job.size}
    if not own:
        return content
    tree = map_leaves(
        lambda leaf: own.get(leaf, leaf) if type(leaf) is Array else leaf, content.tree
    )
    return replace(content, tree=tree, by_rank={})


def _spans_ranks(template: Any) -> bool:
    """Tell whether the template has a sharded array or a per-rank subtree."""
    splitter, waiting, seen = Splitter(), [template], {}
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        framework = splitter.framework_for(type(value))
        if type(value) is PerRank or (framework and framework.spans_processes(value)):
            return True
        if type(value) is Tracked and any(a.is_split(value.obj) for a in adapters.in_use()):
            return True
        with suppress(InvalidInput):  # The load itself reports it, with its path.
            if type(value) is Tracked:
                waiting.append((value.live_arrays or value.read)())
            elif codec := splitter.node_codec(value):
                waiting += codec.split(value).children
    return False
