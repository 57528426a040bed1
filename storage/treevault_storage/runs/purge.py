"""The four ways in which a checkpoint leaves for good. Every other removal goes to the trash.

1. A new step is saved, and the run's standing policy no longer keeps an older one: `retire`,
   or no longer keeps it whole: `retire_whole`.
   The deletions that saves make by themselves are limited in number: `trash_automatically`.
2. It has been in the trash for seven days: `expire`.
3. The user says so: `empty_trash` and `delete_for_good`.
4. A save needs room, and purging can make it fit: `make_room`.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from treevault_schemas.tree.scalars import Json
from treevault_storage.log.records import Records
from treevault_storage.packs.usage import Freeable, count_manifest
from treevault_storage.runs import trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import Entry, RunState

KEPT_AUTOMATIC = 3
"""The trash keeps this many of a run's automatic deletions. They never push out a person's."""


def retire(change: Change, run: RunState, steps: Sequence[int]) -> None:
    """Remove the steps that retention lets go at a save. Those marked `spared` go to the trash."""
    spared = {step for step in steps if run.entry(step).get("spared")}
    delete_for_good(change, run, [step for step in steps if step not in spared], "retention")
    trash_automatically(change, run, sorted(spared), "retention")


def trash_automatically(
    change: Change, run: RunState, steps: Sequence[int], cause: str, **undo: Json
) -> None:
    """Put in the trash what a save removes, which a job may do without end."""
    if deletion := trash.put(change, run, steps, cause, **undo):
        _limit_automatic(change, run, deletion)


@dataclass(frozen=True, slots=True)
class ThinningBatch:
    """The spared checkpoints that one pass thins. Their originals become one deletion."""

    is_automatic: bool
    steps: tuple[int, ...] = ()
    """The steps that the deletion's event names."""
    deletion: int = 0
    """The deletion's id, once the first of the commits has made it."""


def retire_whole(
    change: Change, run: RunState, whole: Entry, paths: Sequence[str], batch: ThinningBatch
) -> None:
    """Let go of the original of a checkpoint that is being thinned, as `retire` would."""
    if not whole.get("spared"):
        count_manifest(change.records, whole["manifest"], -1)
        change.event("thinned", run, [whole["step"]], paths=paths, trash=False)
        return
    deletion = change.records.get(trash.key_of(run.name, batch.deletion))
    if deletion is None:
        steps = batch.steps or [whole["step"]]
        id = change.event("thinned", run, steps, paths=paths, trash=True)
        trash.store(change.records, deletion := trash.new_deletion(change, run, "thinning", id, {}))
        if batch.is_automatic:
            _limit_automatic(change, run, deletion)
    change.records.put(trash.shelf_key(deletion, whole["step"]), whole)


def expired(records: Records) -> list[Json]:
    """List the deletions that are seven days old, by the store's clock."""
    found = trash.deletions(records)
    now = records.now() if found else 0  # On a bucket, asking for the time costs a request.
    return [deletion for deletion in found if now >= deletion["time"] + trash.KEPT_FOR]


def expire(change: Change) -> None:
    _purge(change, expired(change.records), "age")


def empty_trash(change: Change, expect: str | None = None) -> None:
    found = trash.deletions(change.records)
    entries = (entry for each in found for entry in trash.entries_of(change.records, each))
    trash.check_expected((entry["id"] for entry in entries), expect)
    _purge(change, found, "gc")


def delete_for_good(change: Change, run: RunState, steps: Sequence[int], cause: str) -> None:
    if steps:
        trash.announce(change, run, steps, cause, to_trash=False)
        for entry in trash.take_out(run, steps):
            count_manifest(change.records, entry["manifest"], -1)


def make_room(change: Change, needed: int, held: Container[str] = ()) -> bool:
    """Purge the oldest deletions, as few as let gc free `needed` bytes.

    Returns False, and purges nothing, if even the whole trash would not do.
    """
    chosen = deletions_to_free(change.records, needed, held)
    _purge(change, chosen or (), "room")
    return chosen is not None


def deletions_to_free(
    records: Records, needed: int, held: Container[str] = ()
) -> list[Json] | None:
    """List the deletions that `make_room` would purge, or return None if they would not do."""
    freeable, chosen = Freeable(records, held), []
    for deletion in trash.deletions(records):
        if freeable.nbytes >= needed:
            break
        chosen.append(deletion)
        for entry in trash.entries_of(records, deletion):
            freeable.release(entry["manifest"])
    return chosen if freeable.nbytes >= needed else None


def _limit_automatic(change: Change, run: RunState, newest: Json) -> None:
    earlier = (change.records.get(trash.key_of(run.name, id)) for id in run.automatic)
    kept = [*filter(None, earlier), newest]
    run.automatic = [each["id"] for each in kept[-KEPT_AUTOMATIC:]]
    _purge(change, kept[:-KEPT_AUTOMATIC], "limit")


def _purge(change: Change, deletions: Iterable[Json], reason: str) -> None:
    """Remove deletions from the trash, and tell each run's history which steps were lost."""
    records = change.records
    steps: dict[str, list[int]] = defaultdict(list)
    ids: dict[str, list[int]] = defaultdict(list)
    for deletion in deletions:
        name = deletion["run"]
        lost = [(entry["step"], entry["manifest"]) for entry in trash.entries_of(records, deletion)]
        for step, manifest in lost:
            count_manifest(records, manifest, -1)
            records.put(trash.shelf_key(deletion, step), None)
            steps[name].append(step)
        records.put(trash.key_of(name, deletion["id"]), None)
        ids[name].append(deletion["id"])
    for name in ids:
        change.event("purged", change.run(name), steps[name], by=reason, deletions=ids[name])
