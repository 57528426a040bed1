"""Checkpoints made from a part of another's tree: a thinned checkpoint, and a fork of a subtree.

Each needs a new manifest, and so goes through an upload like any save. No array is read or copied.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache

from treevault_schemas.errors import Conflict, InvalidInput, PathNotFound
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.kept import locate_kept
from treevault_schemas.runs.refs import SAVE_DIGITS, parse_ref
from treevault_schemas.store import Manifest
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import Node, Tree, map_leaves
from treevault_schemas.tree.paths import entry, locate
from treevault_schemas.tree.types import Types, describe
from treevault_storage.packs.usage import count_manifest
from treevault_storage.runs import operations, purge
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.saving import Derived, Staged


@dataclass(frozen=True, slots=True, kw_only=True)
class SubtreeFork(Derived):
    thinned: tuple[str, ...]
    """The paths below the subtree that retention has dropped."""

    def apply(self, change: Change, staged: Staged) -> Checkpoint:
        part = {"manifest": staged.manifest.id, "nbytes": staged.nbytes}
        marks = {"thinned": list(self.thinned)} if self.thinned else {}
        return operations.fork(change, parse_ref(self.origin), self.run, part | marks)


@dataclass(frozen=True, slots=True, kw_only=True)
class Thinning(Derived):
    """Replaces a checkpoint with the same checkpoint less some subtrees."""

    rules: tuple[str, ...]
    """The paths of the policy that are dealt with, whether or not the checkpoint had them."""
    dropped: tuple[str, ...]
    """The printed paths of the subtrees that go."""
    latest: int
    """The sequence of the run's latest when the checkpoint was found due."""
    batch: purge.ThinningBatch

    def apply(self, change: Change, staged: Staged) -> Checkpoint:
        run = change.run(self.run)
        old = resolve(run, parse_ref(self.origin).at, Conflict)
        went_back = run.latest is None or run.latest["sequence"] < self.latest
        if went_back or run.tags_at(old["step"]) or set(self.rules) - set(run.policy.thin):
            raise Conflict(f"{self.origin} is no longer due to be thinned")
        new = old | {"thin_rules": [*old.get("thin_rules", ()), *self.rules]}
        # Counted and released even where nothing is dropped, so that gc finds the new manifest.
        count_manifest(change.records, staged.manifest.id, 1)
        if self.dropped:
            new |= {
                "id": old["id"][:SAVE_DIGITS] + uuid.uuid4().hex[SAVE_DIGITS:],
                "manifest": staged.manifest.id,
                "nbytes": staged.nbytes,
                "thinned": [*old.get("thinned", ()), *self.dropped],
            }
            purge.retire_whole(change, run, old, self.dropped, self.batch)
        else:
            count_manifest(change.records, staged.manifest.id, -1)
        run.replace(old, new)
        change.touch(run)
        return run.checkpoint(new)


def fork_of(found: Manifest, path: str, run: str) -> tuple[SubtreeFork, Content]:
    whole, (place, tree) = found.checkpoint, locate_kept(found.checkpoint, found.content.tree, path)
    below = [at for at in whole.thinned if at.startswith((f"{place}[", f"{place}."))]
    marks = tuple(at.removeprefix(place) for at in below)
    commit = SubtreeFork(run, origin=f"{whole.ref}@{whole.id}", thinned=marks)
    return commit, _around(tree, found.content)


def thinned(content: Content, rules: tuple[str, ...]) -> tuple[Content, tuple[str, ...]]:
    """Drop the subtrees that these paths name. Also returns each path that was found, printed."""
    tree, places = content.tree, {}
    for path in rules:
        with suppress(PathNotFound, InvalidInput):  # The latter is a path with several meanings.
            if place := locate(content.tree, path)[0]:
                tree, places[path] = _without(tree, place, content.types), place
    return _around(tree, content), tuple(places.values())


def _without(tree: Tree, place: str, types: Types) -> Tree:
    """A mapping loses the key. Any other container keeps its shape, with None in that place."""
    if type(tree) is not Node:
        return tree  # A subtree above this one has gone already.
    children = list(tree.children)
    for index, child in enumerate(children):
        rest = place.removeprefix(entry(tree, index))
        if not rest and tree.keys is not None and describe(tree.type, types).kind == "mapping":
            del children[index]
            return replace(
                tree, children=children, keys=[*tree.keys[:index], *tree.keys[index + 1 :]]
            )
        if rest != place and rest[:1] in ("", ".", "["):
            children[index] = _without(child, rest, types) if rest else None
    return replace(tree, children=children)


def _around(tree: Tree, content: Content) -> Content:
    # A commit changes its arrays, and these are shared with every reader of the original.
    own: Callable[[Array], Array] = cache(lambda array: Array(array.form, array.data))
    tree = map_leaves(lambda leaf: own(leaf) if type(leaf) is Array else leaf, tree)
    files = {name: own(file) for name, file in content.files.items()}
    by_rank = {own(array): list(map(own, each)) for array, each in content.by_rank.items()}
    return Content(tree, content.types, files, by_rank)
