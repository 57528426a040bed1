"""Links from a checkpoint to those that it was made from.

A link is [run's id, run's name at the time, step, id of the save]. The run's id follows a rename,
and the id of the save tells the ancestor from a later checkpoint at the same step.
"""

from treevault_schemas.errors import NotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.refs import SAVE_DIGITS, Ref, parse_ref
from treevault_schemas.tree.scalars import Json
from treevault_storage.runs.change import Change
from treevault_storage.runs.resolve import resolve
from treevault_storage.runs.state import Entry, RunState

UNKNOWN_SAVE = "0" * SAVE_DIGITS
_MAX_DESCENT = 20


def child_of(run: RunState, parent: Entry) -> Entry:
    """Return the `parents` and `descent` of a checkpoint that starts another run from `parent`."""
    link = [run.id, run.name, parent["step"], parent["id"][:SAVE_DIGITS]]
    return {"parents": [link], "descent": [link, *parent["descent"]][:_MAX_DESCENT]}


def of_save(change: Change, run: RunState, refs: tuple[str, ...]) -> Entry:
    """Link a save to its parents. Without one in another run, it keeps its run's descent."""
    inherited = run.latest["descent"] if run.latest else []
    parents, descent = [], None
    for ref in map(parse_ref, refs):
        source = change.run(ref.run)
        try:
            links = child_of(source, resolve(source, ref.at))
        except NotFound:
            # A fine-tune that names its parent at every save goes on when the parent is gone.
            if not (inherited and _meant(ref, source, inherited[0])):
                raise
            parents.append(inherited[0])
            continue
        parents += links["parents"]
        if descent is None and source is not run:
            descent = links["descent"]
    return {"parents": parents, "descent": descent or inherited}


def of_copy(change: Change, original: Checkpoint) -> Entry:
    """Link a copy to the ancestors of its original, whether or not they have been copied."""
    ids, links = iter(original.ancestor_ids), []
    for text in (*original.parents, *original.descent[:_MAX_DESCENT]):
        name, step = parse_ref(text).unpinned()[0]
        run = change.run(name)
        links.append([run.id if run.count else None, name, step, next(ids, UNKNOWN_SAVE)])
    return {"parents": links[: len(original.parents)], "descent": links[len(original.parents) :]}


def _meant(ref: Ref, source: RunState, link: Json) -> bool:
    """Tell whether a ref that names nothing now once named the link's checkpoint."""
    _, name, step, id = link
    if pin := ref.unpinned()[1]:
        return pin.startswith(id)
    return bool(ref.run == name and (ref.at == step if type(ref.at) is int else not source.count))
