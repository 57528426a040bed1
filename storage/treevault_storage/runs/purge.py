"""The four ways in which a checkpoint leaves for good. Every other removal goes to the trash.

1. A new step is saved, and the run's standing policy no longer keeps an older one: `retire`.
   The deletions that saves make by themselves are limited in number: `trash_automatically`.
2. It has been in the trash for seven days: `expire`.
3. The user says so: `empty_trash` and `delete_for_good`.
4. A save needs room, and purging can make it fit: `make_room`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from treevault_schemas.tree.scalars import Json
from treevault_storage.log.records import Records
from treevault_storage.packs.uses import Freeable, count_manifest
from treevault_storage.runs import trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.state import RunState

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
        earlier = (change.records.get(trash.key_of(run.name, id)) for id in run.automatic)
        kept = [*filter(None, earlier), deletion]
        run.automatic = [each["id"] for each in kept[-KEPT_AUTOMATIC:]]
        _purge(change, kept[:-KEPT_AUTOMATIC], "limit")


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


def make_room(change: Change, needed: int) -> bool:
    """Purge the oldest deletions, as few as let gc free `needed` bytes.

    Returns False, and purges nothing, if even the whole trash would not do.
    """
    chosen = deletions_to_free(change.records, needed)
    _purge(change, chosen or (), "room")
    return chosen is not None


def deletions_to_free(records: Records, needed: int) -> list[Json] | None:
    """List the deletions that `make_room` would purge, or return None if they would not do."""
    freeable, chosen = Freeable(records), []
    for deletion in trash.deletions(records):
        if freeable.nbytes >= needed:
            break
        chosen.append(deletion)
        for entry in trash.entries_of(records, deletion):
            freeable.release(entry["manifest"])
    return chosen if freeable.nbytes >= needed else None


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
