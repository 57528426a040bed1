"""A target that is kept at a run's newest checkpoint, by fetching only what it lacks."""

from contextlib import ExitStack
from typing import Any, Self

from treevault.loading.agreement import agreed
from treevault.loading.load import load_from, template_of
from treevault.loading.options import Options
from treevault.loading.watch import After, Patience, is_same, last_seen
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.held import HeldChunks
from treevault_schemas.errors import NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store


class Follower:
    """Each step loads what the ref then names, once that is another checkpoint, and gives it.

    Nothing is read or changed between steps. After a timeout or an error it can be iterated again.
    """

    def __init__(
        self,
        store: Store,
        ref: Ref,
        path: str,
        like: Any,
        into: Any,
        options: Options,
        after: After,
        timeout: float | None,
        rank_timeout: float,
    ) -> None:
        self._store, self._ref, self._path, self._options = store, ref, path or "", options
        self._template, self._in_place = template_of(like, into)
        self._rank_timeout = rank_timeout
        self._patience, self._seen = Patience(timeout), last_seen(store, ref, after)
        self._held = HeldChunks()
        self.tree: Any = self._template
        """This is what `load` would return for the last step, such as a tree of new JAX arrays."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Checkpoint:
        self._patience.renew()
        position = self._store.summary().last_event
        while not (loaded := self._load_if_new()):
            news = self._patience.news(self._store, self._ref.run, position)
            if news is None:
                raise StopIteration
            position = news.position
        return loaded

    def _load_if_new(self) -> Checkpoint | None:
        exits = ExitStack()
        try:
            if is_same(self._store.checkpoint(self._ref), self._seen):
                return None
            reader, _ = exits.enter_context(
                agreed(self._store, self._ref, self._path, self._template, None, self._rank_timeout)
            )
        except NotFound:  # The run or the tag is yet to come.
            return None
        with collector_paused(), exits:
            reader.held, self._seen = self._held, None  # After a failure, load it anew.
            self.tree = load_from(reader, self._path, self._template, self._in_place, self._options)
        self._held.drop_unused()
        self._seen = reader.checkpoint
        if self._in_place:
            self._template = self.tree
        return reader.checkpoint
