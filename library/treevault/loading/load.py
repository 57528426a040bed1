"""One load, from a leased checkpoint to the tree that the caller gets."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from treevault.loading.agreement import Team, agreed
from treevault.loading.match import Matcher
from treevault.loading.options import Options
from treevault.loading.rebuild import Plan, Rebuilder
from treevault.loading.rename import renamed
from treevault.objects.companions import together
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.errors import InvalidInput, TreeMismatch, TreevaultError
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.paths import locate, path_text


def load(
    store: Store,
    ref: Ref,
    path: str,
    like: Any,
    into: Any,
    options: Options,
    rank_timeout: float = 600,
    process_group: Any = None,
) -> Any:
    (template, in_place), path = template_of(like, into), path_text(path)
    opened = agreed(store, ref, path, template, process_group, rank_timeout)
    with collector_paused(), opened as (reader, team):
        return load_from(reader, path, template, in_place, options, team)


def template_of(like: Any, into: Any) -> tuple[Any, bool]:
    """Return the template, or None, and whether it is to be filled in place."""
    if like is not None and into is not None:
        raise InvalidInput("pass like= or into=, not both")
    return (like, False) if into is None else (into, True)


def load_from(
    reader: Reader,
    path: str,
    template: Any,
    in_place: bool,
    options: Options,
    team: Team | None = None,
) -> Any:
    """Load the subtree at `path` of an open checkpoint; as it was saved, if `template` is None."""
    path, saved = locate(reader.content.tree, path)
    if options.rename is not None:
        saved = renamed(saved, path, options.rename, reader.content.types)
    rebuilder = Rebuilder(reader.content.types, options, template)
    if template is None:
        if team:
            team.take_all(saved, path)
        return _run(reader, rebuilder, rebuilder.rebuild(saved, path))
    matcher = Matcher(rebuilder, in_place, partial(_fill_now, reader))
    matcher.unpaired.for_others = [] if team else None
    with together(template, saved), matcher.unpaired.something_must_match(path, "the template"):
        plan = matcher.match(saved, template, path)

    def check() -> None:
        matcher.unpaired.explain()
        _raise_faults(reader, rebuilder)

    def check_with_team() -> None:
        check()  # This rank's own faults go first, so that no other rank begins to write.
        if team:
            left_out = matcher.unpaired.for_others or ()
            matcher.unpaired.on_no_rank(team.unaccounted(saved, path, left_out))
            check()

    def build() -> Any:
        result = plan()
        check_with_team()  # A module with loading code of its own finds its misfits only now.
        return result

    check()
    for place, cause in rebuilder.pending.conflicts(reader):
        rebuilder.fault(place, TreeMismatch(cause))
    check_with_team()
    result = _run(reader, rebuilder, build, in_place)
    matcher.unpaired.log(reader.checkpoint.ref)
    return result


def load_subtrees(reader: Reader, subtrees: Sequence[tuple[str, Tree]]) -> list[Any]:
    """Load several (path, subtree) pairs of an open checkpoint as they were saved, in one read."""
    rebuilder = Rebuilder(reader.content.types, Options())
    plans = [rebuilder.rebuild(tree, path) for path, tree in subtrees]
    return list(_run(reader, rebuilder, lambda: [plan() for plan in plans]))


def _fill_now(reader: Reader, saved: Tree, path: str, array: Any) -> None:
    rebuilder = Rebuilder(reader.content.types, Options())
    Matcher(rebuilder, True, partial(_fill_now, reader)).match(saved, array, path)
    _raise_faults(reader, rebuilder)
    rebuilder.pending.read(reader)


def _raise_faults(reader: Reader, rebuilder: Rebuilder) -> None:
    ref, errors = reader.checkpoint.ref, [type(error) for _, error in rebuilder.faults]
    causes = [(path, str(error)) for path, error in rebuilder.faults]
    if TreeMismatch in errors and rebuilder.has_template:
        raise TreeMismatch.at_each(f"{ref} does not fit the template", causes)
    if errors:
        raise errors[0].at_each(f"{ref} cannot be loaded", causes)


def _run(reader: Reader, rebuilder: Rebuilder, plan: Plan, in_place: bool = False) -> Any:
    _raise_faults(reader, rebuilder)
    touched = rebuilder.pending.overwrites
    try:
        with progress(
            f"loading {reader.checkpoint.ref}", rebuilder.pending.nbytes
        ) as reader.progress:
            rebuilder.pending.read(reader)
        touched, reader.progress = in_place, None
        return plan()
    except TreevaultError as error:
        if not touched:
            raise
        message = f"{error}\nThe target is partly written: load into it again before using it."
        raise type(error)(message, path=error.path) from error
