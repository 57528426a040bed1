"""One load, from a leased checkpoint to the tree that the caller gets."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from treevault.loading.agreement import Team, agreed
from treevault.loading.lazy import OpenCheckpoint
from treevault.loading.match import Matcher
from treevault.loading.options import Options
from treevault.loading.rebuild import Plan, Rebuilder
from treevault.loading.rename import renamed
from treevault.loading.transform import Transformer, TransformFailed
from treevault.objects.companions import together
from treevault.transfer.progress import progress
from treevault.transfer.reader import Reader
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.errors import InvalidInput, PathNotFound, TreeMismatch, TreevaultError
from treevault_schemas.runs.kept import locate_kept
from treevault_schemas.runs.refs import Ref
from treevault_schemas.store import Store
from treevault_schemas.tree.nodes import Tree

_PARTLY_WRITTEN = "The target is partly written: load into it again before using it."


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
    template, in_place = template_of(like, into)
    opened = agreed(store, ref, path, template, process_group, rank_timeout)
    with collector_paused(), opened as (reader, team):
        return load_from(reader, path, template, in_place, options, team)


def load_lazily(store: Store, ref: Ref, path: str, options: Options) -> tuple[OpenCheckpoint, Any]:
    """Return the lazy tree, and the open checkpoint that its arrays keep alive."""
    with collector_paused(), ExitStack() as on_failure:
        reader = on_failure.enter_context(Reader(store, ref, always_lease=True))
        opened = OpenCheckpoint(reader, options)
        tree = opened.tree(subtree(reader, path, options)[1])
        on_failure.pop_all()
        return opened, tree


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
    dry_run: bool = False,
) -> Any:
    """Load the subtree at `path` of an open checkpoint; as it was saved, if `template` is None.

    A `dry_run` makes all the checks and changes nothing. It returns `PendingArrays.reads()`.
    """
    path, saved = subtree(reader, path, options)
    finish = _list_reads if dry_run else _read_and_build
    rebuilder = Rebuilder(reader.content.types, options, template)
    if template is None:
        if options.transform:
            raise InvalidInput("transform= fills a template; pass like= or into=, or lazy=True")
        if team:
            team.take_all(saved, path)
        return finish(reader, rebuilder, rebuilder.rebuild(saved, path))
    with _reporting_partial_writes(rebuilder), _mentioning_thinning(reader):
        transformer = Transformer(reader, rebuilder, path, saved) if options.transform else None
        fill_now, thinned = partial(_fill_now, reader), reader.checkpoint.thinned
        matcher = Matcher(rebuilder, in_place, fill_now, transformer, thinned)
        unpaired = matcher.unpaired
        unpaired.for_others = [] if team else None
        with (
            together(template, saved),
            unpaired.something_must_match(path, "the template"),
            transformer.at_work(unpaired) if transformer else nullcontext(),
        ):
            plan = matcher.match(saved, template, path)

        def check() -> None:
            unpaired.explain()
            _raise_faults(reader, rebuilder)

        def check_with_team() -> None:
            check()  # This rank's own faults go first, so that no other rank begins to write.
            if team:
                unpaired.on_no_rank(team.unaccounted(saved, path, unpaired.for_others or ()))
                check()

        def build() -> Any:
            rebuilder.pending.touched |= in_place
            result = plan()
            check_with_team()  # A module with loading code of its own finds its misfits only now.
            return result

        check()
        for place, cause in rebuilder.pending.conflicts(reader):
            rebuilder.fault(place, TreeMismatch(cause))
        check_with_team()
        result = finish(reader, rebuilder, build)
    if not dry_run:
        unpaired.log(reader.checkpoint.ref)
    return result


def load_subtrees(
    reader: Reader, subtrees: Sequence[tuple[str, Tree]], options: Options | None = None
) -> list[Any]:
    """Load several (path, subtree) pairs of an open checkpoint as they were saved, in one read."""
    rebuilder = Rebuilder(reader.content.types, options or Options())
    plans = [rebuilder.rebuild(tree, path) for path, tree in subtrees]
    return list(_read_and_build(reader, rebuilder, lambda: [plan() for plan in plans]))


def subtree(reader: Reader, path: str, options: Options) -> tuple[str, Tree]:
    """Give the path as it is printed, and the saved subtree there under the template's names."""
    path, saved = locate_kept(reader.checkpoint, reader.content.tree, path)
    if options.rename is not None:
        saved = renamed(saved, path, options.rename, reader.content.types)
    return path, saved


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


def _list_reads(reader: Reader, rebuilder: Rebuilder, plan: Plan) -> Any:
    _raise_faults(reader, rebuilder)
    return rebuilder.pending.reads()


def _read_and_build(reader: Reader, rebuilder: Rebuilder, plan: Plan) -> Any:
    _raise_faults(reader, rebuilder)
    with progress(f"loading {reader.checkpoint.ref}", rebuilder.pending.nbytes) as reader.progress:
        rebuilder.pending.read(reader)
    reader.progress = None  # What a module reads while it loads was not counted.
    return plan()


@contextmanager
def _reporting_partial_writes(rebuilder: Rebuilder) -> Iterator[None]:
    try:
        yield
    except TransformFailed as failed:
        if rebuilder.pending.touched:
            failed.error.add_note(_PARTLY_WRITTEN)
        raise failed.error from failed.error.__cause__
    except TreevaultError as error:
        if not rebuilder.pending.touched:
            raise
        raise type(error)(f"{error}\n{_PARTLY_WRITTEN}", path=error.path) from error


@contextmanager
def _mentioning_thinning(reader: Reader) -> Iterator[None]:
    try:
        yield
    except (PathNotFound, TreeMismatch) as error:
        if not (paths := ", ".join(reader.checkpoint.thinned)):
            raise
        cause = f"retention has thinned {reader.checkpoint.ref} of {paths}"
        advice = "resume from a checkpoint that was not thinned"
        raise type(error)(f"{error}\n{cause}; {advice}", path=error.path) from error
