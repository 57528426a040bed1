"""A save that one rank of a job makes alone. If other ranks make it too, their trees must be equal.

A rank that saves alone waits for no other, so it may commit before another comes with a different
tree. That rank then undoes the commit, since a resume would give every rank the first one's state.
"""

from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile

from treevault.ranks.claims import Claim
from treevault.ranks.meeting import Ranks
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import Conflict, NotFound, TreevaultError
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit, as_ref
from treevault_schemas.runs.events import Event
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store, every_item
from treevault_schemas.tree.arrays import Array
from treevault_schemas.tree.nodes import map_leaves
from treevault_schemas.tree.scalars import Json

Writing = AbstractContextManager[tuple[Writer, Content]]
"""Entering it gives a content, and the open writer that has taken the content's bytes."""


def save_alone(
    store: Store, ranks: Ranks, commit: Commit, writing: Writing, hashing: Writing
) -> Checkpoint:
    """Commit what `writing` gives. If another rank was first, compare what `hashing` gives."""

    @cache
    def hash_only() -> str:
        with hashing as hashed:
            return _digest(*hashed)

    run = hash_of(f"{store.create()} {commit.run}".encode())[:32]
    claim = Claim(ranks.job, run, commit, ranks.timeout)
    if (equal := claim.take(hash_only, partial(_undo, store))) is not None:
        checkpoint = decode(Checkpoint, equal["checkpoint"])
        return checkpoint if ranks.rank else _labelled(store, checkpoint, commit)
    try:
        with writing as (writer, content):
            digest = cache(partial(_digest, writer, content))
            claim.compare(digest)
            since = _last_event(store) if claim.may_be_disputed() else None
            checkpoint = writer.commit(replace(commit, undoable=since is not None), content)
            claim.end({"checkpoint": encode(checkpoint), "since": since}, digest())
            return checkpoint
    except BaseException as error:
        claim.end(error)
        raise


def _last_event(store: Store) -> int:
    return sum(event.id for event in store.events(limit=1, newest_first=True).items)


def _undo(store: Store, result: Json) -> str:
    """Undo another rank's commit, and say what became of it. Several ranks may do so at once."""
    saved = decode(Checkpoint, result["checkpoint"])
    stays = f"{saved.ref} holds only the first one's tree"
    if result["since"] is None:
        return stays
    try:
        after = str(result["since"])
        events = every_item(lambda later: store.events(saved.run, later or after))
        if not (effects := _effects(saved, events)):  # The step had this content before the save.
            return stays
        # The checkpoint goes last, so that a resume never finds the run empty.
        for event in effects:
            with suppress(NotFound, Conflict):
                if event.details.get("trash"):
                    store.undelete(Ref(saved.run), force=True, deletion=event.id)
        for event in effects:
            with suppress(NotFound, Conflict):
                if event.kind == "tagged" and (step := event.details["from"]) is not None:
                    store.tag(Ref(saved.run, step), event.details["tag"], expect=saved.step)
        with suppress(NotFound, Conflict):
            store.delete([as_ref(saved)], force=True)
    except TreevaultError as error:
        return f"{stays}, so delete it before a resume ({error})"
    return f"the first one's {saved.ref} is now in the trash"


def _effects(saved: Checkpoint, events: list[Event]) -> list[Event]:
    """Pick the events of the save that made this checkpoint."""
    for place, event in enumerate(events):
        if event.kind == "saved" and event.checkpoint and event.checkpoint.id == saved.id:
            earlier = [each for each in events[:place] if each.details.get("by") == "overwrite"]
            later = takewhile(lambda each: each.kind != "saved", events[place + 1 :])
            return [
                *(each for each in earlier[-1:] if each.step == saved.step),
                event,
                *(each for each in later if each.details.get("by") in (None, "retention")),
            ]
    return []


def _digest(writer: Writer, content: Content) -> str:
    """Hash the content without the devices of its arrays, since each rank has its own GPU."""
    writer.drain()
    bare = {a: Array(a.form._replace(device=None), a.data) for a in content.arrays if a.form.device}
    if bare:
        tree = map_leaves(
            lambda leaf: bare.get(leaf, leaf) if type(leaf) is Array else leaf, content.tree
        )
        content = replace(content, tree=tree)
    return content.digest


def _labelled(store: Store, checkpoint: Checkpoint, commit: Commit) -> Checkpoint:
    """Give rank 0's labels to the equal checkpoint that a faster rank has saved."""
    ref = Ref(checkpoint.run, checkpoint.step)
    for tag in set(commit.tags) - set(checkpoint.tags):
        checkpoint = store.tag(ref, tag)
    if any(commit.metrics.items() - checkpoint.metrics.items()) or commit.meta != checkpoint.meta:
        checkpoint = store.label(ref, commit.metrics, commit.meta)
    return checkpoint
