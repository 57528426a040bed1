"""The user's handle on a repository. Each method checks its arguments and makes one call."""

import os
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from treevault.analysis import Diff, LeafStats, LocalAnalyses, Nonfinite
from treevault.exchange.options import ExportOptions, ImportOptions
from treevault.loading.follow import Follower
from treevault.loading.inspection import Inspection
from treevault.loading.load import load
from treevault.loading.options import LoadOptions, Options
from treevault.loading.watch import After, watch
from treevault.objects.job import is_guest
from treevault.saving.background import Background
from treevault.saving.labels import Labels, commit_for, commit_or_refusal, label_changes
from treevault.saving.prepare import prepare
from treevault.saving.save import save
from treevault.transfer.copy import Copy
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.files import Files, GivenFiles, add_files, list_files
from treevault.transfer.mirror import Mirror
from treevault.transfer.repair import repair
from treevault_schemas.checkpoints import (
    Checkpoint,
    Collected,
    Deletion,
    Event,
    Mode,
    Retention,
    Rules,
    Run,
    Search,
    Verified,
    check_rules,
)
from treevault_schemas.errors import InvalidInput
from treevault_schemas.refs import (
    Ref,
    check_run,
    check_tag,
    is_url,
    parse_checkpoint_ref,
    parse_ref,
)
from treevault_schemas.store import ANYWHERE, Store, every_item

if TYPE_CHECKING:
    from treevault.analysis.remote import RemoteAnalyses
    from treevault_storage.upkeep.recover import Recovered

Location = str | os.PathLike[str]


def open(
    location: Location,
    token: str | None = None,
    *,
    catalog: str | None = None,
    compress: bool = False,
    create: bool = True,
    timeout: float = 120,
    rank_timeout: float = 600,
) -> "Vault":
    """Open a directory, a server's URL, or a bucket (`s3://`, `gs://`, `az://`) with a `catalog`.

    `timeout` is how many seconds a server may stay silent or away, and `rank_timeout` how long the
    ranks of a job wait for each other in a save.
    """
    store: Store
    analyses = None
    if is_url(os.fspath(location)):
        from treevault.analysis.remote import RemoteAnalyses
        from treevault.client import Client

        if catalog is not None:
            raise InvalidInput("a server has its own catalog; leave out catalog=")
        store = Client(os.fspath(location), token, timeout=timeout)
        analyses = RemoteAnalyses(store)
    else:
        from treevault_storage.repository import Repository

        store = Repository(location, catalog, create=create, timeout=timeout, guest=is_guest())
    return Vault(store, analyses, compress=compress, rank_timeout=rank_timeout)


def recover(location: Location, catalog: str | None = None) -> "Recovered":
    """Rebuild a lost or stale catalog from the repository's files."""
    from treevault_storage.upkeep.recover import recover

    return recover(location, catalog)


class Vault:
    """A handle on a store, safe to share between threads. Close it, or use it in `with`."""

    def __init__(
        self,
        store: Store,
        analyses: "RemoteAnalyses | None" = None,
        *,
        compress: bool = False,
        rank_timeout: float = 600,
    ) -> None:
        self.store, self._analyses = store, analyses or LocalAnalyses(store)
        self.compress, self.rank_timeout = compress, rank_timeout
        self._background = Background()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def save(
        self, run: str, tree: Any, *, files: GivenFiles | None = None, **labels: Unpack[Labels]
    ) -> Checkpoint:
        """Save a tree as a checkpoint of the run, and return once that is durable."""
        commit, refusal = commit_or_refusal(run, labels)
        self._background.wait()
        with collector_paused():
            prepared = prepare(tree, files, refusal, self.rank_timeout)
            with self._background.reporting(prepared):
                return save(self.store, prepared, commit, self.compress)

    def save_async(
        self, run: str, tree: Any, *, files: GivenFiles | None = None, **labels: Unpack[Labels]
    ) -> Future[Checkpoint]:
        """Wait for the save before, copy the tree, and save the copy in the background."""
        commit, refusal = commit_or_refusal(run, labels)
        return self._background.start(
            run,
            partial(prepare, tree, files, refusal, self.rank_timeout),
            partial(save, self.store, commit=commit, compress=self.compress, repeats=True),
        )

    def load(
        self,
        ref: str,
        *,
        path: str = "",
        like: Any = None,
        into: Any = None,
        **options: Unpack[LoadOptions],
    ) -> Any:
        """Load the tree that was saved, or its subtree at `path`.

        `like` gives classes, functions, dtypes and shardings for a new tree. `into` is filled where
        it is, and returned. `missing`, `extra`, `cast` and `rename` say how either may differ.
        """
        return load(
            self.store, self._ref(ref), path, like, into, Options(**options), self.rank_timeout
        )

    def watch(
        self, ref: str, *, after: After = None, timeout: float | None = None
    ) -> Iterator[Checkpoint]:
        """Yield each new checkpoint of a run in commit order, or each that a tag moves to.

        It begins now or `after` the one that was seen last, and ends at `timeout` seconds of quiet.
        """
        return watch(self.store, self._ref(ref), after, timeout)

    def follow(
        self,
        ref: str,
        *,
        path: str = "",
        like: Any = None,
        into: Any = None,
        after: After = None,
        timeout: float | None = None,
        **options: Unpack[LoadOptions],
    ) -> Follower:
        """Load `ref`, and again whenever it names another checkpoint, fetching only the changes."""
        loading = path, like, into, Options(**options)
        return Follower(self.store, self._ref(ref), *loading, after, timeout, self.rank_timeout)

    def files(self, ref: str) -> Files:
        """The files beside the checkpoint's tree: a mapping from names to bytes."""
        return Files(self.store, self._ref(ref))

    def add_files(
        self, ref: str, files: GivenFiles, *, overwrite: bool = False, force: bool = False
    ) -> Checkpoint:
        """Put more files beside a checkpoint's tree. Replacing one needs `overwrite`."""
        listed = list_files(files)
        return add_files(self.store, self._ref(ref), listed, self.compress, overwrite, force)

    def runs(self) -> list[Run]:
        self._background.wait()
        return every_item(self.store.runs)

    def checkpoints(self, run: str) -> list[Checkpoint]:
        """List a run's checkpoints by step. A run that does not exist has none."""
        return every_item(partial(self.store.checkpoints, self._run(run)))

    def inspect(self, ref: str) -> Inspection:
        """The paths, dtypes and shapes of a checkpoint, without reading an array."""
        manifest = self.store.manifest(self._ref(ref))
        return Inspection(manifest.checkpoint, manifest.content)

    def find(
        self,
        pattern: str = "*",
        *,
        metric: str | None = None,
        mode: Mode = "min",
        tag: str | None = None,
        meta: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[Checkpoint]:
        """List the checkpoints of matching runs: best first by `metric`, or else newest first."""
        self._background.wait()
        wanted = label_changes(None, meta)[1]
        with collector_paused():
            return self.store.find(Search(pattern, metric, mode, tag, wanted, limit))

    def history(self, run: str | None = None) -> list[Event]:
        """The changes to one run, also one that is gone, or to all, oldest first."""
        return every_item(partial(self.store.events, self._optional(run)))

    def tag(self, ref: str, tag: str, *, expect: int | None = ANYWHERE) -> Checkpoint:
        """Point a tag at this checkpoint, moving it if the run has it already.

        With `expect`, the tag moves only from that step or, for None, only if it is new.
        """
        step = expect if expect in (None, ANYWHERE) else commit_for("run", expect).step
        return self.store.tag(self._ref(ref), check_tag(tag), step)

    def untag(self, run: str, tag: str) -> None:
        self.store.untag(self._run(run), check_tag(tag))

    def label(
        self,
        ref: str,
        *,
        metrics: Mapping[str, Any] | None = None,
        meta: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Merge metrics and meta into a checkpoint's own. None removes a key."""
        return self.store.label(self._ref(ref), *label_changes(metrics, meta))

    def fork(self, ref: str, run: str) -> Checkpoint:
        """Start a new run with this checkpoint, at the same step. No array is copied."""
        return self.store.fork(self._ref(ref), self._run(run))

    def rollback(self, ref: str, *, force: bool = False) -> list[Checkpoint]:
        """Make this checkpoint its run's latest. Returns the later steps, now in the trash."""
        return self.store.rollback(self._ref(ref), force)

    def rename(self, run: str, name: str) -> None:
        self.store.rename(self._run(run), self._run(name))

    def delete(
        self, ref: str | Iterable[str], *, force: bool = False, trash: bool = True
    ) -> list[Checkpoint]:
        """Put a checkpoint, or several at once, in the trash. A tagged one needs `force`."""
        given = list(ref) if isinstance(ref, Iterable) and not isinstance(ref, str) else [ref]
        refs = list(map(parse_checkpoint_ref, given))
        self._background.wait()
        return self.store.delete(refs, force, trash=trash)

    def delete_run(self, run: str, *, force: bool = False) -> list[Checkpoint]:
        """Put a run in the trash, with its tags and its policy. One with tags needs `force`."""
        return self.store.delete_run(self._run(run), force)

    def trash(self, run: str | None = None) -> list[Deletion]:
        """The deletions that `undelete` can bring back, oldest first."""
        return self.store.trash(self._optional(run))

    def undelete(self, ref: str, *, force: bool = False) -> list[Checkpoint]:
        """Bring back a checkpoint or, for a run's name, all of its last deletion.

        If the step has been saved again, `force` puts that one in the trash instead.
        """
        return self.store.undelete(self._ref(ref), force)

    def retention(self, run: str) -> Retention:
        return self.store.retention(check_run(run))

    def set_retention(
        self, run: str, *, dry_run: bool = False, **rules: Unpack[Rules]
    ) -> list[Checkpoint]:
        """Change the run's policy: a rule that is not given stays, and None drops one.

        Returns the checkpoints that it removed, or would remove.
        """
        return self.store.set_retention(self._run(run), check_rules(rules), dry_run)

    def verify(self, *, full: bool = True, repair_from: "Vault | None" = None) -> Verified:
        """Check every hash or, if not `full`, only the files that show a change.

        With `repair_from`, mend the damage from that copy, and report what is left.
        """
        if repair_from is not None:
            return repair(self.store, repair_from.store, full, self.compress)
        return self.store.verify(full)

    def gc(self) -> Collected:
        """Empty the trash, and free now what would be freed within a minute."""
        return self.store.gc()

    def diff(self, a: str, b: str, *, path: str = "", layers: bool = False) -> Diff:
        """Find what differs from `a` to `b` and, with `layers`, how far each layer moved."""
        return self._analyses.diff(self._ref(a), self._ref(b), path, layers)

    def stats(self, ref: str, *, path: str = "") -> list[LeafStats]:
        return self._analyses.stats(self._ref(ref), path)

    def first_nonfinite(self, run: str, *, strict: bool = False) -> Nonfinite | None:
        """Find the first step with a NaN or an Inf, and the leaves and metrics that hold them."""
        return self._analyses.first_nonfinite(self._run(run), strict)

    def average(self, refs: Iterable[str], run: str, **labels: Unpack[Labels]) -> Checkpoint:
        """Save the mean of these checkpoints as a new one."""
        commit = commit_for(self._run(run), **labels)
        return self._analyses.average(self._refs(refs), commit, self.compress)

    def import_file(self, file: Location, run: str, **options: Unpack[ImportOptions]) -> Checkpoint:
        """Save another tool's file or folder. For a folder of steps, return the last step."""
        from treevault.exchange.importing import import_file

        return import_file(self.store, file, self._run(run), self.compress, **options)

    def export(self, ref: str, file: Location, **options: Unpack[ExportOptions]) -> None:
        """Write the format that the name's suffix tells, or a model's folder if it has none."""
        from treevault.exchange.exporting import export

        export(self.store, self._ref(ref), file, **options)

    def copy(
        self, destination: "Vault", refs: Iterable[str] | None = None, *, mirror: bool = False
    ) -> list[Checkpoint]:
        """Copy these checkpoints, or all, with their labels. Only missing chunks are sent.

        `mirror` makes the destination's runs equal to this vault's, through its trash.
        """
        self._background.wait()
        copy = (Mirror if mirror else Copy)(self.store, destination.store, destination.compress)
        return copy.carry_out(None if refs is None else self._refs(refs))

    def close(self) -> None:
        """Finish an asynchronous save, raising its failure if nobody has seen it."""
        try:
            self._background.close()
        finally:
            self.store.close()

    def _run(self, run: str) -> str:
        """Check the name, and wait for a save to that run, so that a program sees its own saves."""
        self._background.wait(check_run(run))
        return run

    def _optional(self, run: str | None) -> str | None:
        self._background.wait(run if run is None else check_run(run))
        return run

    def _ref(self, ref: str) -> Ref:
        parsed = parse_ref(ref)
        self._run(parsed.run)
        return parsed

    def _refs(self, refs: Iterable[str]) -> list[Ref]:
        return [self._ref(ref) for ref in ([refs] if isinstance(refs, str) else refs)]
