"""Making a stored manifest a checkpoint of its run: the one transaction in which a save happens."""

import uuid
from dataclasses import dataclass, replace

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.refs import MAX_STEP, SAVE_DIGITS, parse_ref
from treevault_schemas.tree.scalars import Json, decode_meta
from treevault_storage.clock import as_datetime
from treevault_storage.packs.ranges import Uses, covers, length
from treevault_storage.packs.uses import Stored, count_manifest, get_manifest
from treevault_storage.runs import retention, trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.labels import move_tag, set_labels
from treevault_storage.runs.life import MAX_DESCENT, descent_from, link_to
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import Entry, RunState, entry_of


@dataclass(frozen=True)
class Staged:
    """A checkpoint whose bytes are stored."""

    manifest: Stored
    nbytes: int
    new: frozenset[str]
    """The packs that its upload wrote."""

    @property
    def new_bytes(self) -> int:
        return sum(length(ranges) for id, ranges in self.manifest.uses.items() if id in self.new)


def save(change: Change, commit: Commit, staged: Staged) -> Checkpoint:
    run = change.run(commit.run)
    step = commit.step
    if step is None:
        step = 0 if run.highest is None else run.highest + 1
        if step > MAX_STEP:
            raise Conflict(f"the run {run.name!r} has reached the highest step; name a free one")
    occupant = run.get(step)
    stored = occupant and get_manifest(change.records, occupant["manifest"])
    is_same = stored and stored.digest == staged.manifest.digest
    if occupant and is_same:
        entry = _again(change, run, occupant, commit, staged)
    else:
        entry = _new(change, run, step, occupant, commit, staged)
    for tag in commit.tags:
        move_tag(change, run, tag, entry)
    run.settle()
    checkpoint = run.checkpoint(entry)
    if is_same and commit.original:  # A repair or a copy of labels adds nothing to make room for.
        return checkpoint
    # In this transaction, so that nothing goes unless its successor is durable.
    return replace(checkpoint, warnings=tuple(retention.apply(change, run)[1]))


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
        trash.remove(change, run, [old], "overwrite", successor=entry["id"])
        run.add(entry)
    else:
        count_manifest(change.records, old["manifest"], -1)
        run.replace(old, entry)
    change.touch(run)
    if added:
        change.event("labelled", run, entry["step"], files=added[:100])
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
    entry = entry_of(checkpoint, staged.manifest.id) | _ancestry(change, run, commit)
    entry |= _of_original(change, commit.original, entry["sequence"])
    before = run.latest
    if occupant:
        _check_may_replace(change, run, occupant, commit)
        trash.remove(change, run, [occupant], "overwrite", successor=entry["id"])
    if before and step < before["step"] and entry["sequence"] > before["sequence"]:
        run.returned = _returned_to(run, entry)
    count_manifest(change.records, entry["manifest"], 1)
    run.add(entry, _bytes_new_to_run(run, staged))
    if run.contenders is not None:
        run.contenders = [*run.contenders, step, *(run.returned or [step])[:1]]
        run.contenders = sorted(set(run.contenders))
    change.event(
        "saved", run, step, run.checkpoint(entry, sorted({*run.tags_at(step), *commit.tags}))
    )
    return entry


def _again(change: Change, run: RunState, old: Entry, commit: Commit, staged: Staged) -> Entry:
    """Save a step's own content again, which merges its labels and never moves `latest`.

    It takes the new manifest, whose chunks have just been found sound, and so mends any damage.
    """
    entry: Entry = old | {"manifest": staged.manifest.id}
    if commit.parents and not old["parents"]:
        entry |= _ancestry(change, run, commit)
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
        change.event("restored", run, entry["step"], run.checkpoint(entry), by="copy")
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


def _ancestry(change: Change, run: RunState, commit: Commit) -> Entry:
    """A checkpoint without a parent in another run descends from whatever its run does."""
    inherited = run.latest["descent"] if run.latest else []
    parents, descent = [], None
    for ref in map(parse_ref, commit.parents):
        source = change.run(ref.run)
        try:
            parent = resolve(source, ref.at)
        except NotFound:
            # A fine-tune that names its parent at every save goes on when the parent is gone.
            _, name, step = inherited[0] if inherited else (None, None, None)
            was_meant = ref.at == step or (isinstance(ref.at, str) and not source.count)
            if not (ref.run == name and was_meant):
                raise
            parents.append(inherited[0])
            continue
        parents.append(link_to(source, parent["step"]))
        if descent is None and source is not run:
            descent = descent_from(source, parent)
    return {"parents": parents, "descent": descent or inherited}


def _of_original(change: Change, original: Checkpoint | None, sequence: int) -> Entry:
    """Give what a copy keeps of its original. One without a sequence becomes the latest."""
    if original is None:
        return {}

    def links(refs: tuple[str, ...]) -> list[Json]:
        found = [(change.run(ref.run), ref.at) for ref in map(parse_ref, refs)]
        return [[run.id if run.count else None, run.name, step] for run, step in found]

    kept = {
        "created": original.created.isoformat(),
        "parents": links(original.parents),
        "descent": links(original.descent[:MAX_DESCENT]),
    }
    if change.caller.may_remove:  # These could otherwise pass one checkpoint off as another.
        kept |= {"id": original.id, "source": original.source}  # type: ignore[dict-item]
        return kept | {"sequence": original.sequence or sequence}
    return kept


def _returned_to(run: RunState, entry: Entry) -> list[int] | None:
    """Find the step that a job must have resumed from, to save this one after a higher one."""
    steps = [step for id, _, step in entry["parents"] if id == run.id]
    steps = steps or [e["step"] for e in run.entries() if e["step"] < entry["step"]]
    return [steps[-1], entry["sequence"]] if steps else None


def _bytes_new_to_run(run: RunState, staged: Staged) -> int | None:
    """Count what the checkpoint adds to the run's stored bytes, if its latest is enough to tell."""
    uses = staged.manifest.uses
    if not run.count:
        return sum(map(length, uses.values()))
    reused = {id: ranges for id, ranges in uses.items() if id not in staged.new}
    known: Uses = (
        get_manifest(run.records, run.latest["manifest"]).uses if run.latest and reused else {}
    )
    shared = all(covers(known.get(id, []), ranges) for id, ranges in reused.items())
    return staged.new_bytes if shared else None
