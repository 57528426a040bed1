"""Bringing checkpoints back from the trash."""

from collections.abc import Iterator, Sequence

from treevault_schemas.errors import Conflict, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import LATEST, SAVE_DIGITS, Ref
from treevault_schemas.tree.scalars import Json, decode_meta
from treevault_storage.log.records import Records
from treevault_storage.packs.usage import Stored, get_manifest
from treevault_storage.runs import trash
from treevault_storage.runs.change import Change
from treevault_storage.runs.operations import follow_name, free_name
from treevault_storage.runs.state import Entry, RunState


def undelete(
    change: Change, ref: Ref, force: bool, id: int | None, name: str | None
) -> list[Checkpoint]:
    """Restore what `ref` names, from the deletion with this `id` or else the last that has it."""
    records = change.records
    deletion, steps = _find(records, ref, id)
    run = change.run(ref.run) if name in (None, ref.run) else free_name(change, name or "")
    is_whole = len(list(records.scan_text(deletion["shelf"], limit=len(steps) + 1))) == len(steps)
    if deletion["cause"] == "delete_run" and (ref.at == LATEST or not run.count):
        _join(change, run, deletion, steps)
    occupied = [step for step in steps if run.get(step)]
    if occupied and not force:
        _check_is_swap(run, deletion, occupied)
    successor = records.get(trash.shelf_key(deletion, steps[0]))["id"]
    trash.put(change, run, occupied, "overwrite", successor=successor)
    if is_whole:
        records.put(trash.key_of(deletion["run"], deletion["id"]), None)
        _undo_the_rest(run, deletion)

    # A tag that has been put elsewhere since stays there.
    back = set(steps)
    tags = {t: at for t, at in deletion["tags"].items() if at in back and t not in run.tags}
    run.tags |= tags
    run.job_tags = sorted({*run.job_tags, *(tags.keys() & deletion.get("job_tags", ()))})
    restored = trash.describe(run, _move_back(run, deletion, steps), run.tags)
    run.contenders = None
    single = restored[0] if len(restored) == 1 else None
    named = {tag: at for tag, at in run.tags.items() if at in back}
    change.event("restored", run, steps, single, tags=named)
    return restored


def displacing(records: Records, ref: Ref, id: int | None) -> dict[int, Stored]:
    """Map each step at which `undelete` would replace a checkpoint to the returning manifest."""
    (deletion, steps), run = _find(records, ref, id), RunState.load(records, ref.run)
    entries = (records.get(trash.shelf_key(deletion, step)) for step in steps if run.get(step))
    return {entry["step"]: get_manifest(records, entry["manifest"]) for entry in entries}


def _find(records: Records, ref: Ref, id: int | None) -> tuple[Json, list[int]]:
    """Return the last deletion that has what `ref` names, with the steps that it names."""
    (name, at), pin = ref.unpinned()
    found = [each for each in trash.deletions(records, name) if id in (None, each["id"])]
    for deletion in reversed(found):
        if ref.at == LATEST:
            return deletion, list(map(int, records.keys(deletion["shelf"])))
        step = at if isinstance(at, int) else deletion["tags"].get(at)
        entry = step is not None and records.get(trash.shelf_key(deletion, step))
        if entry and entry["id"].startswith(pin):
            return deletion, [entry["step"]]
    steps = sorted({int(key) for deletion in found for key in records.keys(deletion["shelf"])})
    shown = "…, " * (len(steps) > 10) + ", ".join(map(str, steps[-10:]))
    hint = f"of that run it has {shown}" if steps else "`history` says what became of it"
    what = ref if id is None else f"{ref} of the deletion {id}"
    raise NotFound(f"{what} is not in the trash; {hint}")


def _join(change: Change, run: RunState, deletion: Json, steps: Sequence[int]) -> None:
    """Make `run` the continuation of a deleted run: its forks, history and trash follow."""
    ids = [id for id in (deletion["run_id"], *deletion["joined"]) if id not in run.ids]
    if not ids:
        return
    if run.latest:  # A job that was saving went on under the same name.
        if next(run.entries(limit=1))["step"] <= steps[-1]:
            raise Conflict(
                f"a new run is named {run.name!r}, and not all of its steps lie above those of "
                "the deleted run; pass a name under which to restore the deleted run",
                option="name",
            )
        # The two may have been saved by different clocks, and the job's step has to stay latest.
        newest = max(entry["sequence"] for entry in trash.entries_of(run.records, deletion))
        if newest >= (latest := run.entry(run.latest["step"]))["sequence"]:
            run.replace(latest, latest | {"sequence": newest + 1})
    run.joined += ids
    follow_name(run)
    run.set_meta(decode_meta(deletion["meta"]) | run.meta)
    if run.name != deletion["run"]:
        trash.hand_over(change.records, deletion["run"], run.name, ids)
        deletion["run"] = run.name


def _check_is_swap(run: RunState, deletion: Json, occupied: Sequence[int]) -> None:
    """Without force, a checkpoint displaces only the one that overwrote it, or its thinned self."""
    for step in occupied:
        returning = run.records.get(trash.shelf_key(deletion, step))["id"]
        saves = returning[:SAVE_DIGITS], deletion.get("successor", "")[:SAVE_DIGITS]
        if run.entry(step)["id"][:SAVE_DIGITS] not in saves:
            raise Conflict(
                f"{run.name}@{step} has been saved again; "
                "pass force to put that one in the trash instead",
                option="force",
            )
    trash.check_untagged(run, occupied, "put it in the trash instead")


def _undo_the_rest(run: RunState, deletion: Json) -> None:
    """Put back what the deleting call changed besides the checkpoints."""
    if deletion["run_id"] not in run.ids:  # Another run's policy must not remove this run's steps.
        return
    if deletion.get("rules") and not run.rules:
        run.rules = deletion["rules"]
        for step in run.records.keys(f"step/{run.id}/"):  # They were saved under no policy.
            run.spare(int(step))
    if bumped := deletion.get("bumped"):
        step, before, after = bumped
        if (entry := run.get(step)) and entry["sequence"] == after:
            run.replace(entry, entry | {"sequence": before})


def _move_back(run: RunState, deletion: Json, steps: Sequence[int]) -> Iterator[Entry]:
    for step in steps:
        entry = run.records.get(key := trash.shelf_key(deletion, step))
        run.records.put(key, None)
        # Retention may remove it at the next save, and then it returns to the trash.
        run.add(entry | {"spared": True})
        yield entry
