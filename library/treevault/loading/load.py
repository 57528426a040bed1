"""One load, from a leased checkpoint to the tree that the caller gets."""

from collections.abc import Sequence
from typing import Any

from treevault.loading.match import Matcher
from treevault.loading.options import Options
from treevault.loading.rebuild import Plan, Rebuilder
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.errors import InvalidInput, TreeMismatch, TreevaultError
from treevault_schemas.nodes import Tree
from treevault_schemas.paths import locate
from treevault_schemas.refs import Ref
from treevault_schemas.store import Store


def load(store: Store, ref: Ref, path: str, like: Any, into: Any, options: Options) -> Any:
    if like is not None and into is not None:
        raise InvalidInput("pass like= or into=, not both")
    in_place = into is not None
    with collector_paused(), Reader(store, ref) as reader:
        return load_from(reader, path or "", into if in_place else like, in_place, options)


def load_from(reader: Reader, path: str, template: Any, in_place: bool, options: Options) -> Any:
    """Load the subtree at `path` of an open checkpoint; as it was saved, if `template` is None."""
    path, saved = locate(reader.content.tree, path)
    rebuilder = Rebuilder(reader.content.types, options, template)
    if template is None:
        return _run(reader, rebuilder, rebuilder.rebuild(saved, path))
    plan = Matcher(rebuilder, in_place).match(saved, template, path)
    if any(type(error) is TreeMismatch for _, error in rebuilder.faults):
        headline = f"{reader.checkpoint.ref} does not fit the template"
        raise TreeMismatch.at_each(headline, _causes(rebuilder))
    return _run(reader, rebuilder, plan, in_place)


def load_subtrees(reader: Reader, subtrees: Sequence[tuple[str, Tree]]) -> list[Any]:
    """Load several (path, subtree) pairs of an open checkpoint as they were saved, in one read."""
    rebuilder = Rebuilder(reader.content.types, Options())
    plans = [rebuilder.rebuild(tree, path) for path, tree in subtrees]
    return list(_run(reader, rebuilder, lambda: [plan() for plan in plans]))


def _causes(rebuilder: Rebuilder) -> list[tuple[str, str]]:
    return [(path, str(error)) for path, error in rebuilder.faults]


def _run(reader: Reader, rebuilder: Rebuilder, plan: Plan, in_place: bool = False) -> Any:
    ref = reader.checkpoint.ref
    if rebuilder.faults:
        raise type(rebuilder.faults[0][1]).at_each(f"{ref} cannot be loaded", _causes(rebuilder))
    touched = rebuilder.slots.overwrites
    try:
        with progress(f"loading {ref}", rebuilder.slots.nbytes) as reader.progress:
            rebuilder.slots.read(reader)
        touched = in_place
        return plan()
    except TreevaultError as error:
        if not touched:
            raise
        message = f"{error}\nThe target is partly written: load into it again before using it."
        raise type(error)(message, path=error.path) from error
