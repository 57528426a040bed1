"""Making a stored manifest a checkpoint of its run: the one transaction in which a save happens."""

import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from treevault_schemas.errors import Conflict
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import MAX_STEP, SAVE_DIGITS
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.scalars import decode_meta
from treevault_storage.clock import as_datetime
from treevault_storage.packs.ranges import Uses, covers, length
from treevault_storage.packs.usage import Stored, count_manifest, get_manifest
from treevault_storage.runs import lineage, purge, retention, trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.labels import set_labels, set_tags
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import Entry, RunState, entry_of


@dataclass(frozen=True)
class Staged:
    """A checkpoint whose bytes are stored."""

    manifest: Stored
    nbytes: int
    new: frozenset[str]
    """The packs that this save's upload wrote."""
    tree: Tree = None

    @property
    def new_bytes(self) -> int:
        return sum(length(ranges) for id, ranges in self.manifest.uses.items() if id in self.new)


@dataclass(frozen=True, slots=True, kw_only=True)
class Derived(Commit, ABC):
    """A commit that the repository makes itself, of content taken from a stored checkpoint."""

    origin: str
    """The ref of that checkpoint, pinned by its whole id."""

    @abstractmethod
    def apply(self, change: Change, staged: Staged) -> Checkpoint: ...


def save(change: Change, commit: Commit, staged: Staged) -> Checkpoint:
    if isinstance(commit, Derived):
        return commit.apply(change, staged)
    run = change.run(commit.run)
    step = commit.step
    if step is None:
        step = 0 if run.highest is None else run.highest + 1
        if step > MAX_STEP:
            raise Conflict(f"the run {run.name!r} has reached the highest step; name a free one")
    occupant = run.get(step)
    if commit.replaces and not (occupant and occupant["id"].startswith(commit.replaces)):
        raise Conflict(f"{run.name}@{step} is no longer the checkpoint that was to be replaced")
    stored = occupant and get_manifest(change.records, occupant["manifest"])
    if occupant and stored and stored.digest == staged.manifest.digest:
        entry = _again(change, run, occupant, commit, staged)
    else:
        entry = _new(change, run, step, occupant, commit, staged)
    set_tags(change, run, commit.tags, entry)
    run.settle()
    checkpoint = run.checkpoint(entry)
    if occupant or commit.original:  # Only a new step removes older ones, and a copy never does.
        return checkpoint
    # In this transaction, so that nothing goes unless its successor is durable.
    warnings = retention.after_new_step(change, run, step, commit.undoable)
    return replace(checkpoint, warnings=tuple(warnings))


def check(change: Change, commit: Commit) -> None:
    """Raise what a save of new content would raise, before that content is there."""
    if isinstance(commit, Derived) or commit.attach:
        return
    run = change.run(commit.run)
    lineage.of_save(change, run, commit.parents)
    if occupant := commit.step is not None and run.get(commit.step):
        _check_may_replace(change, run, occupant, commit)


def attach(
    change: Change, commit: Commit, staged: Staged, id: str, added: list[str], replaces: bool
) -> Checkpoint | None:
    """Give the checkpoint with this id more files. Returns None if it has changed since."""
    run = change.run(commit.run)
    old = resolve(run, commit.step or 0)
    if old["id"] != id:
        return None
    entry: Entry = old | {
        "manifest": staged.manifest.id,
        "new_bytes": old["new_bytes"] + staged.new_bytes,
    }
    if added and run.tags_at(old["step"]):  # A new file can change what a loader makes of it.
        change.caller.check_may_remove(f"adding files to the tagged {run.name}@{old['step']}")
    if added:
        # With more files, the checkpoint is no mere copy any more.
        entry |= {"id": id[:SAVE_DIGITS] + uuid.uuid4().hex[SAVE_DIGITS:], "source": None}
    count_manifest(change.records, entry["manifest"], 1)
    if replaces:
        _check_may_replace(change, run, old, commit)
        trash.put(change, run, [old["step"]], "overwrite", successor=entry["id"])
        run.add(entry)
    else:
        count_manifest(change.records, old["manifest"], -1)
        run.replace(old, entry)
    change.touch(run)
    if added:
        change.event("labelled", run, [entry["step"]], files=added[:100])
    return run.checkpoint(entry)


def _new(
    change: Change, run: RunState, step: int, occupant: Entry | None, commit: Commit, staged: Staged
) -> Entry:
    checkpoint = Checkpoint(
        run=run.name,
        step=step,
        tags=(),
        metrics=commit.metrics,
        meta=commit.meta,
        created=as_datetime(change.time),
        nbytes=staged.nbytes,
        new_bytes=staged.new_bytes,
        id=uuid.uuid4().hex,
        sequence=run.next_sequence(),
    )
    entry = entry_of(checkpoint, staged.manifest.id) | lineage.of_save(change, run, commit.parents)
    entry |= _of_original(change, commit.original, entry["sequence"])
    if lacking := retention.lacking(staged.tree, run.policy):
        entry["thin_rules"] = lacking
    if commit.original:
        # Like a checkpoint that is back from the trash, a copy returns there if retention drops it.
        entry["spared"], run.contenders = True, None
    if occupant:
        _check_may_replace(change, run, occupant, commit)
        # A copy is a person's doing, so the trash keeps all that it replaces.
        discard = trash.put if commit.original else purge.trash_automatically
        discard(change, run, [step], "overwrite", successor=entry["id"])
    count_manifest(change.records, entry["manifest"], 1)
    run.add(entry, _bytes_new_to_run(run, staged))
    if commit.meta:
        run.set_meta({**run.meta, **commit.meta})
    tags = sorted({*run.tags_at(step), *commit.tags})
    change.event("saved", run, [step], run.checkpoint(entry, tags))
    return entry


def _again(change: Change, run: RunState, old: Entry, commit: Commit, staged: Staged) -> Entry:
    """Save a step's own content again, which merges its labels and never moves `latest`.

    The checkpoint takes the new manifest, whose chunks were just found sound. That mends damage.
    """
    entry: Entry = old | {"manifest": staged.manifest.id}
    if commit.parents and not old["parents"]:
        entry |= lineage.of_save(change, run, commit.parents)
    metrics, meta = dict(commit.metrics), dict(commit.meta)
    if commit.original and commit.overwrite and change.caller.may_remove:
        entry |= _of_original(change, commit.original, run.next_sequence())
    else:
        metrics, meta = decode_meta(old["metrics"]) | metrics, decode_meta(old["meta"]) | meta
    if entry != old:
        count_manifest(change.records, entry["manifest"], 1)
        count_manifest(change.records, old["manifest"], -1)
        run.replace(old, entry)
        change.touch(run)
    if entry["sequence"] != old["sequence"]:  # The run may have another latest now.
        change.event("restored", run, [entry["step"]], run.checkpoint(entry), by="copy")
    return set_labels(change, run, entry, metrics, meta)


def _check_may_replace(change: Change, run: RunState, occupant: Entry, commit: Commit) -> None:
    ref, tags = f"{run.name}@{occupant['step']}", run.tags_at(occupant["step"])
    if commit.overwrite and (commit.force or not tags):
        return change.caller.check_may_remove(f"replacing {ref}")
    tagged = f" and is tagged {', '.join(map(repr, tags))}" if tags else ""
    advice = f"pass overwrite{' and force' * bool(tags)} to replace it"
    if commit.attach:
        raise Conflict(f"{ref} has such a file with other bytes{tagged}; {advice}")
    raise Conflict(
        f"{ref} exists with other content{tagged}; if the job has gone back to an earlier step, "
        f"`rollback` to that step first, which puts the later ones in the trash; or {advice}"
    )


def _of_original(change: Change, original: Checkpoint | None, sequence: int) -> Entry:
    """Return what a copy keeps of its original. A copy without a sequence becomes the latest."""
    if original is None:
        return {}
    kept = lineage.of_copy(change, original) | {"created": original.created.isoformat()}
    if original.thinned:
        kept["thinned"] = list(original.thinned)
    if not change.caller.may_remove:  # With the rest, it could pass one checkpoint off as another.
        return kept
    sequence = original.sequence or sequence
    source = {"source": original.source, "source_run": original.source_run}
    return kept | source | {"id": original.id, "sequence": sequence}


def _bytes_new_to_run(run: RunState, staged: Staged) -> int | None:
    """Count the bytes that a save adds to its run. None if the latest is not enough to tell."""
    uses = staged.manifest.uses
    if not run.count:
        return sum(map(length, uses.values()))
    reused = {id: ranges for id, ranges in uses.items() if id not in staged.new}
    known: Uses = (
        get_manifest(run.records, run.latest["manifest"]).uses if run.latest and reused else {}
    )
    shared = all(covers(known.get(id, []), ranges) for id, ranges in reused.items())
    return staged.new_bytes if shared else None
