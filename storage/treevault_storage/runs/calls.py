"""The methods of a `Store` that read or change runs. Each checks its arguments first."""

import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from treevault_schemas.chunks.chunk import hash_of
from treevault_schemas.errors import Conflict, Damaged, InvalidInput, NotFound, TreevaultError
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.events import Event, EventFilter
from treevault_schemas.runs.labels import check_labels
from treevault_schemas.runs.listing import Page, Run, Search, check_limit
from treevault_schemas.runs.refs import MAX_STEP, Ref, check_ref, check_run, check_step, check_tag
from treevault_schemas.runs.retention import Retention, Rules, check_rules
from treevault_schemas.runs.trash import Deletion
from treevault_schemas.store import ANYWHERE, Manifest, Upload
from treevault_schemas.tree.paths import locate
from treevault_storage.log.records import Records
from treevault_storage.packs.usage import Stored
from treevault_storage.permissions import Caller
from treevault_storage.runs import labels, listing, operations, purge, retention, subtrees, trash
from treevault_storage.runs.find import find
from treevault_storage.runs.history import page_of_events
from treevault_storage.runs.resolve import check_exists, renamed_run, resolve
from treevault_storage.runs.state import RunState
from treevault_storage.runs.undelete import displacing, undelete

T = TypeVar("T")


class RunCalls(ABC):
    """See `Store` for what each method does."""

    _caller: Caller

    def checkpoint(self, ref: Ref) -> Checkpoint:
        name, at = check_ref(ref)
        return self._of_run(name, lambda run: run.checkpoint(resolve(run, at)))

    def run(self, name: str) -> Run:
        def summary(run: RunState) -> Run:
            check_exists(found := renamed_run(run) or run)
            return found.summary()

        return self._of_run(name, summary)

    def runs(self, after: str | None = None, limit: int = 1000) -> Page[Run]:
        start = check_run(after) if after else ""
        return self._read(lambda r: listing.page_of_runs(r, start, check_limit(limit)))

    def checkpoints(
        self, run: str, after: str | None = None, limit: int = 1000
    ) -> Page[Checkpoint]:
        start, limit = _number(after, "checkpoints"), check_limit(limit)
        return self._of_run(run, lambda state: listing.page_of_checkpoints(state, start, limit))

    def find(self, search: Search) -> list[Checkpoint]:
        return self._read(lambda records: find(records, search))

    def events(
        self,
        run: str | None = None,
        after: str | None = None,
        limit: int = 1000,
        *,
        kind: str | None = None,
        actor: str | None = None,
        newest_first: bool = False,
    ) -> Page[Event]:
        wanted = EventFilter(_optional_run(run), kind, actor, newest_first)
        start, limit = _number(after, "events"), check_limit(limit)
        return self._read(lambda r: page_of_events(r, self._caller, wanted, start, limit))

    def trash(self, run: str | None = None) -> list[Deletion]:
        return self._read(lambda records: trash.listing(records, _optional_run(run)))

    def retention(self, run: str) -> Retention:
        return self._of_run(run, lambda state: state.policy)

    def tag(self, ref: Ref, tag: str, expect: int | None = ANYWHERE) -> Checkpoint:
        return self._change(labels.tag, check_ref(ref), check_tag(tag), _expected(expect))[0]

    def untag(self, run: str, tag: str, expect: int = ANYWHERE) -> None:
        self._change(labels.untag, check_run(run), check_tag(tag), _expected(expect), freeing=True)

    def label(
        self, ref: Ref, metrics: Mapping[str, float | None], meta: Mapping[str, Any]
    ) -> Checkpoint:
        check_labels(
            {name: 0.0 if value is None else value for name, value in metrics.items()}, meta
        )
        return self._change(labels.label, check_ref(ref), metrics, meta)[0]

    def fork(self, ref: Ref, run: str, path: str = "") -> Checkpoint:
        self._check_sound(ref, "a fork of it could not be loaded")
        if not path:
            return self._change(operations.fork, check_ref(ref), check_run(run))[0]
        return self._commit(*subtrees.fork_of(self.manifest(ref), path, run), self._caller.key)

    def rename(self, run: str, name: str, *, id: str | None = None) -> None:
        self._change(operations.rename, check_run(run), check_run(name), id)

    def delete(
        self, refs: Sequence[Ref], force: bool = False, *, trash: bool = True
    ) -> list[Checkpoint]:
        checked = list(map(check_ref, refs))
        return self._change(operations.delete, checked, force, trash, freeing=True)

    def rollback(
        self, ref: Ref, force: bool = False, *, expect: str | None = None
    ) -> list[Checkpoint]:
        self._check_sound(ref, "no job could resume from it")
        return self._change(operations.rollback, check_ref(ref), force, expect, freeing=True)

    def delete_run(
        self, run: str, force: bool = False, *, id: str | None = None, expect: str | None = None
    ) -> list[Checkpoint]:
        return self._change(operations.delete_run, check_run(run), force, id, expect, freeing=True)

    def undelete(
        self, ref: Ref, force: bool = False, *, deletion: int | None = None, name: str | None = None
    ) -> list[Checkpoint]:
        ref, name = check_ref(ref), _optional_run(name)
        if name in (None, ref.run):
            with suppress(NotFound):  # A request that is sent again finds its work done.
                returning = self._read(lambda records: displacing(records, ref, deletion))
                for step in (step for step in returning if self._lacks_bytes(returning[step])):
                    raise Damaged(
                        f"the {ref.run}@{step} in the trash has lost stored bytes, so it may not "
                        "replace the one in the run; pass a name to restore it as another run"
                    )
        return self._change(undelete, ref, force, deletion, name)

    def set_retention(
        self,
        run: str,
        rules: Rules,
        dry_run: bool = False,
        *,
        id: str | None = None,
        expect: str | None = None,
        apply: bool = True,
    ) -> list[Checkpoint]:
        if apply and (paths := check_rules(rules).get("thin")):
            self._check_thin_paths(run, paths)
        if dry_run:
            return self._of_run(run, lambda state: retention.preview(state, rules, id))
        if not rules:
            raise InvalidInput(
                "no rule was given, and rules that are not given stay; to switch retention off, "
                f"call set_retention({run!r}, keep_last=None, keep_every=None, "
                "keep_best=None, thin=None)"
            )
        arguments = check_run(run), rules, id, expect, apply
        removed = self._change(retention.set_rules, *arguments, freeing=True)
        if apply:
            self.thin(run, is_automatic=False)
        return removed

    def thin(self, name: str, *, is_automatic: bool = True) -> None:
        """Thin the checkpoints that are due."""

        def plan(run: RunState) -> tuple[dict[Ref, tuple[str, ...]], int, tuple[int, ...]]:
            due = retention.due_for_thinning(run)
            spared = tuple(step for step in due if run.entry(step).get("spared"))
            pinned = {Ref(name, f"{step}@{run.entry(step)['id']}"): due[step] for step in due}
            return pinned, run.latest["sequence"] if run.latest else 0, spared

        due, latest, spared = self._of_run(name, plan)
        batch = purge.ThinningBatch(is_automatic, spared)
        for ref, rules in due.items():
            with suppress(Conflict, NotFound):  # It was deleted, tagged or thinned meanwhile.
                whole = self.manifest(ref)
                content, dropped = subtrees.thinned(whole.content, rules)
                commit = subtrees.Thinning(
                    name, origin=str(ref), rules=rules, dropped=dropped, latest=latest, batch=batch
                )
                self._commit(commit, content)
                if dropped and whole.checkpoint.step in batch.steps:
                    made = self._read(lambda records: trash.deletions(records, name))
                    ids = [each["id"] for each in made if each["cause"] == "thinning"]
                    batch = purge.ThinningBatch(is_automatic, deletion=max(ids, default=0))

    def after_new_step(self, saved: Checkpoint) -> Checkpoint:
        """Thin the run of a save that is durable already, and so must not fail."""
        try:
            self.thin(saved.run)
        except TreevaultError as error:
            warning = f"retention will thin {saved.run!r} at its next save: {error}"
            return replace(saved, warnings=(*saved.warnings, warning))
        return saved

    def _check_sound(self, ref: Ref, consequence: str) -> None:
        for damaged in self.damaged([check_ref(ref)]):
            raise Damaged(
                f"{damaged} has lost stored bytes, so {consequence}; "
                "`verify` names the leaves, and can repair them from a backup"
            )

    def _check_thin_paths(self, run: str, paths: Iterable[str]) -> None:
        """Refuse a new path that the run's latest checkpoint does not have."""
        if new := set(paths) - set(self.retention(run).thin):
            with suppress(NotFound):
                latest = self.manifest(Ref(run))
                for path in () if latest.checkpoint.thinned else sorted(new):
                    locate(latest.content.tree, path)

    def _commit(self, commit: Commit, content: Content, key: str | None = None) -> Checkpoint:
        id = hash_of(f"derived {key}".encode())[:32] if key else uuid.uuid4().hex
        try:
            return self.upload(id).commit(commit, content)
        except BaseException:
            self.release(id)
            raise

    def _of_run(self, name: str, function: Callable[[RunState], T]) -> T:
        return self._read(lambda records: function(RunState.load(records, check_run(name))))

    @abstractmethod
    def manifest(self, ref: Ref) -> Manifest: ...

    @abstractmethod
    def upload(self, id: str) -> Upload: ...

    @abstractmethod
    def release(self, hold: str) -> None: ...

    @abstractmethod
    def damaged(self, refs: Sequence[Ref]) -> list[str]: ...

    @abstractmethod
    def _lacks_bytes(self, manifest: Stored) -> bool: ...

    @abstractmethod
    def _read(self, function: Callable[[Records], T]) -> T:
        """Return what `function` finds in the current records."""

    @abstractmethod
    def _change(
        self,
        function: Callable[..., Checkpoint | list[Checkpoint] | None],
        *arguments: object,
        freeing: bool = False,
    ) -> list[Checkpoint]:
        """Commit `function(change, *arguments)`, once for each idempotency key."""


def _expected(step: int | None) -> int | None:
    return step if step is None or step == ANYWHERE else check_step(step)


def _optional_run(name: str | None) -> str | None:
    return None if name is None else check_run(name)


def _number(after: str | None, what: str) -> int | None:
    if after and not (re.fullmatch("[0-9]{1,19}", after) and int(after) <= MAX_STEP):
        raise InvalidInput(f"{after!r:.80} is not the `next` of a page of {what}")
    return int(after) if after else None
