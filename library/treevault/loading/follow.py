"""Keeping a target at a run's newest checkpoint, by fetching only what the target lacks.

A fetch plans a load, and downloads the chunks that the load would read. Applying the update is then
an ordinary load from those chunks.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

from treevault.loading.agreement import agreed, rank_0_says
from treevault.loading.load import load_from, load_subtrees, subtree, template_of
from treevault.loading.options import Options
from treevault.loading.watch import Newest
from treevault.objects.job import within
from treevault.transfer.held import HeldChunks
from treevault.transfer.reader import Reader
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import Conflict, InvalidInput, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree, form_of
from treevault_schemas.tree.paths import entry


class _Leaf(NamedTuple):
    name: str
    """The leaf's keys, joined by dots."""
    saved: Tree
    fingerprint: object


class Follower:
    """What `Vault.follow` returns. Iterating it fetches and applies each update.

    One thread may fetch while another applies. After a timeout or an error it can be used again.

    Attributes:
        tree: What `load` would have returned for the update that was applied last, such as a tree
            of new JAX arrays. Before the first update it is the template.
    """

    def __init__(
        self,
        newest: Newest,
        path: str,
        like: Any,
        into: Any,
        options: Options,
        process_group: Any,
        rank_timeout: float,
    ) -> None:
        self._newest, self._path, self._options = newest, path, options
        self._template, self._in_place = template_of(like, into)
        self._group, self._rank_timeout = process_group, rank_timeout
        self._held, self._fetched = HeldChunks(), 0
        self._delivered: dict[str, object] = {}
        """The fingerprint of each leaf that the program is known to have, by path."""
        self._unsure: set[str] = set()
        """The paths that an update which was fetched and not delivered would change."""
        self._oldest_valid, self._lock = 0, threading.Lock()
        self.tree: Any = self._template

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Checkpoint:
        if not (update := self.fetch()):
            raise StopIteration
        update.apply()
        return update.checkpoint

    def fetch(self) -> "Update | None":
        """Wait for another checkpoint, and download and verify what the target lacks of it.

        The target is only read, so the program can go on using it.

        Returns:
            The update, or None if the follower's `timeout` passed without a new checkpoint.

        Raises:
            TreeMismatch: The checkpoint does not fit the template.
            Damaged: Stored bytes are gone or fail their hash.

        >>> follower = vault.follow("gpt2", timeout=0)
        >>> follower.fetch().checkpoint.run, follower.fetch()
        ('gpt2', None)
        """
        newest, patience = self._newest, self._rank_timeout / 2
        newest.renew()
        while True:
            state = rank_0_says(
                self._group, self._rank_timeout, newest.ref, lambda: newest.wait(patience)
            )
            if state == "over":
                return None
            if state == "new":
                try:
                    return self._download()
                except NotFound:  # It was deleted just now.
                    continue

    def _download(self) -> "Update":
        store, ref, template = self._newest.store, self._newest.ref, self._template
        with (
            collector_paused(),
            agreed(store, ref, self._path, template, self._group, self._rank_timeout) as opened,
        ):
            reader, team = opened
            reads = load_from(
                reader, self._path, template, self._in_place, self._options, team, dry_run=True
            )
            path, saved = subtree(reader, self._path, self._options)
            leaves = dict(_leaves(saved, path))
            paths = {leaf.saved: at for at, leaf in leaves.items() if type(leaf.saved) is Array}
            held = self._held.advance(reader, reads, paths)
        with self._lock:
            self._fetched += 1
            if held.targets != self._held.targets:
                # These edits know nothing of what earlier updates have yet to write.
                self._oldest_valid = self._fetched
            known = self._delivered
            changed = [
                at
                for at, leaf in leaves.items()
                if at in self._unsure or known.get(at) != leaf.fingerprint
            ]
            changed += [at for at in known if at not in leaves]
            self._unsure = set(changed)
        self._held, reader.held, self._newest.seen = held, held, reader.checkpoint
        # The ranks have already checked together that each saved leaf has a place.
        options = replace(self._options, extra="ignore") if team else self._options
        return Update(self, reader, options, leaves, changed)


class Update:
    """A checkpoint that a follower has downloaded and verified. Using it needs no store.

    Attributes:
        checkpoint: The checkpoint that the update brings.
        changed: The paths of the leaves that differ from the last update that was applied, or whose
            tensors were all taken. The first update lists every leaf.
    """

    def __init__(
        self,
        follower: Follower,
        reader: Reader,
        options: Options,
        leaves: dict[str, _Leaf],
        changed: list[str],
    ) -> None:
        self.checkpoint, self.changed = reader.checkpoint, changed
        self._follower, self._number, self._held = follower, follower._fetched, follower._held
        self._reader, self._options, self._leaves = reader, options, leaves

    def __repr__(self) -> str:
        return f"<Update to {self.checkpoint.ref}: {len(self.changed)} leaves changed>"

    def apply(self) -> Any:
        """Write the checkpoint into the target, which must not have changed since the fetch.

        Returns:
            What `load` would return, which is also the follower's `tree` from now on.

        Raises:
            Conflict: A later update of this follower has been used, or a sample shows that the
                target has changed. Nothing was written.

        >>> follower = vault.follow("gpt2", timeout=0)
        >>> follower.fetch().apply() is follower.tree
        True
        """
        follower = self._follower
        with follower._lock, collector_paused(), within(follower._group):
            self._claim()
            try:
                self._held.check_targets()
                follower.tree = load_from(
                    self._reader,
                    follower._path,
                    follower._template,
                    follower._in_place,
                    self._options,
                )
            except BaseException:
                follower._newest.seen = None  # The next fetch brings the checkpoint again.
                raise
            if follower._in_place:
                follower._template = follower.tree
            self._mark_delivered()
            return follower.tree

    def tensors(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and a new copy of each changed array, as vLLM and SGLang take them.

        A name is the array's keys below the follower's `path`, joined by dots. The target is left
        as it is.

        Raises:
            Conflict: A later update of this follower has been used.
            InvalidInput: The follower's template takes only a part of a changed array, or two
                arrays have one name.

        >>> _ = vault.save("policy", {"head": {"bias": np.ones(2)}, "epoch": 1})
        >>> list(vault.follow("policy").fetch().tensors())
        [('head.bias', array([1., 1.]))]
        """
        names = Counter(leaf.name for leaf in self._leaves.values() if _is_tensor(leaf.saved))
        for name in (name for name, count in names.items() if count > 1):
            raise InvalidInput(f"several arrays of {self.checkpoint.ref} have the name {name!r}")
        for path in self.changed:
            if (leaf := self._leaves.get(path)) and _is_tensor(leaf.saved):
                with self._follower._lock:
                    self._claim()
                    (tensor,) = load_subtrees(self._reader, [(path, leaf.saved)], self._options)
                yield leaf.name, tensor
        with self._follower._lock:
            self._claim()
            self._mark_delivered()

    def _claim(self) -> None:
        """End the earlier updates, whose edits do not fit the memory once this one has used it."""
        if self._number < self._follower._oldest_valid:
            raise Conflict(f"the update to {self.checkpoint.ref} is out of date; use the later one")
        self._follower._oldest_valid = self._number

    def _mark_delivered(self) -> None:
        self._follower._delivered = {at: leaf.fingerprint for at, leaf in self._leaves.items()}
        if self._number == self._follower._fetched:
            self._follower._unsure = set()


def _leaves(tree: Tree, path: str, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, _Leaf]]:
    if type(tree) is Array:
        yield (
            path,
            _Leaf(".".join(keys), tree, (tree.form.dtype, tree.form.shape, tree.fingerprint())),
        )
    elif type(tree) is not Node or form_of(tree):
        yield path, _Leaf("", tree, repr(tree))
    else:
        for index, child in enumerate(tree.children):
            key = tree.keys[index] if tree.keys else index
            yield from _leaves(child, path + entry(tree, index), (*keys, str(key)))


def _is_tensor(saved: Tree) -> bool:
    return type(saved) is Array and saved.form.framework != "bytes"
