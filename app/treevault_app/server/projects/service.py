"""The root's repository and its projects', with their quotas and tokens."""

import copy
import logging
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

from anyio import to_thread
from cachetools import TTLCache

from treevault_app.server.projects import registry as projects
from treevault_app.server.projects import tokens
from treevault_app.server.projects.pool import Pool
from treevault_app.server.projects.registry import Entry
from treevault_app.server.projects.tokens import Token, TokenRole
from treevault_schemas.errors import Conflict, InvalidInput, RepositoryError
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.events import Event, News
from treevault_schemas.runs.listing import Page
from treevault_storage.backends import open_backend
from treevault_storage.maintenance.destroy import destroy
from treevault_storage.repository import Repository
from treevault_storage.settings import Settings

T = TypeVar("T")
log = logging.getLogger(__name__)

FRESH_SECONDS = 1.0
"""A change to a project, token or session holds on every worker and replica within this time."""
_QUOTA = "quota"
ManifestCache = Callable[[str, Callable[[], Content]], Content]


@dataclass(frozen=True)
class Project:
    """A project's quota and use, in bytes. The root is the project "", which has no quota.

    In a list, `stored_bytes` is None if the project's files cannot be read.
    """

    name: str
    quota: int | None
    stored_bytes: int | None
    created: datetime | None


class _Root(Repository):
    """The root's repository. Its history names projects only to callers who may list them."""

    sees_projects = True

    def events(self, *arguments: Any, **options: Any) -> Page[Event]:
        page = super().events(*arguments, **options)
        return replace(page, items=list(filter(self._shows, page.items)))

    def news(self, run: str | None, after: int, wait: float = 0) -> News:
        news = super().news(run, after, wait)
        return replace(news, events=tuple(filter(self._shows, news.events)))

    def __repr__(self) -> str:
        # Listeners share a poll if their repositories have the same repr.
        return f"{super().__repr__()}{'' if self.sees_projects else ' without projects'}"

    def _shows(self, event: Event) -> bool:
        return self.sees_projects or not event.kind.startswith("project_")


class Glance(NamedTuple):
    stored_bytes: int
    settings: dict[str, Any]


class Service:
    """A server's repositories. A project's is open only while in use. The methods block."""

    def __init__(self, data: str, sharing: Callable[[], ManifestCache]) -> None:
        self._data = data.rstrip("/")
        self.root = _Root(data)
        self.root.manifests.share, self._sharing = sharing(), sharing
        self.forget()
        self.pool = Pool(partial(self._open, create=False))

    def close(self) -> None:
        self.pool.close()
        self.root.close()

    async def cached(self, read: Callable[..., T], *arguments: Hashable) -> T:
        """Return `read(*arguments)`, from a thread or from the last second. No error is kept."""
        answers, key = self._answers, (read, *arguments)
        try:
            answer: T = answers[key]
        except KeyError:
            answer = answers[key] = await to_thread.run_sync(read, *arguments)
        return answer

    def forget(self) -> None:
        """Drop the answers of `cached`, after a change."""
        # A new cache, so that a read that began before the change puts its answer in the old one.
        self._answers: TTLCache[Hashable, Any] = TTLCache(10_000, FRESH_SECONDS)

    def root_for(self, sees_projects: bool) -> Repository:
        view = copy.copy(self.root)
        view.sees_projects = sees_projects
        return view

    def repository(self, project: str) -> AbstractContextManager[Repository]:
        if not project:
            return nullcontext(self.root)
        return self.pool.borrowed(projects.find_entry(self.root, project).folder)

    def folder_and_quota(self, project: str) -> tuple[str, int | None]:
        folder = projects.find_entry(self.root, project).folder
        with self.pool.borrowed(folder) as repository:
            return folder, repository.setting(_QUOTA)

    def project(self, name: str) -> Project:
        if not name:
            return Project("", None, self.root.summary().stored_bytes, None)
        entry = projects.find_entry(self.root, name)
        return _describe(entry, self._glance(entry, _QUOTA))

    def projects(self) -> list[Project]:
        """List the projects by name, without the root."""
        return [_describe(entry, found) for entry, found in self._glance_at_all(_QUOTA)]

    def create_project(
        self, actor: str, name: str, quota: int | None, key: str | None = None
    ) -> Project:
        """Create the project. A repeat with the same `key` is no conflict."""
        _check_quota(quota)
        entry = projects.next_entry(self.root, name, key)
        # The files go first: a listed project without them is one that has lost them.
        with self._open(entry.folder, create=True) as repository:
            repository.create()
        projects.add_entry(self.root.acting(actor=actor), entry)
        return self.set_quota(actor, name, quota)

    def set_quota(self, actor: str, name: str, quota: int | None) -> Project:
        """Set the quota, or lift it with None. One below the present use removes nothing."""
        _check_quota(quota)

        def change(settings: Settings) -> None:
            if (before := settings.get(_QUOTA)) != quota:
                settings.put(_QUOTA, quota)
                settings.event("quota_changed", quota=quota, before=before)

        with self.pool.borrowed(projects.find_entry(self.root, name).folder) as repository:
            repository.acting(actor=actor).change_settings(change)
        self.forget()
        return self.project(name)

    def remove_project(self, actor: str, name: str, force: bool = False) -> None:
        """Erase the project for good. Removing it again finishes an erasure that was cut short."""
        entry = projects.find_entry(self.root, name, or_removed=True)
        if not (force or entry.removed):
            with self.pool.borrowed(entry.folder) as repository:
                if repository.runs(limit=1).items or repository.trash():
                    raise Conflict(
                        f"the project {name!r} has checkpoints, in its runs or its trash; "
                        "pass force to erase them too"
                    )
        projects.remove_entry(self.root.acting(actor=actor), entry)
        self.forget()
        time.sleep(FRESH_SECONDS)  # By then no replica lets a new request in.
        destroy(open_backend(self._location(entry.folder)))

    def tokens(self, project: str) -> list[Token]:
        with self.repository(project) as repository:
            return tokens.list_tokens(repository.settings(tokens.FOLDER), project)

    def all_tokens(self) -> list[Token]:
        """List the tokens of the root, and of each project that can be read."""
        listed = self.tokens("")
        for entry, found in self._glance_at_all(tokens.FOLDER):
            listed += tokens.list_tokens(found.settings if found else {}, entry.name)
        return listed

    def create_token(
        self,
        actor: str,
        project: str,
        name: str,
        role: TokenRole,
        expires: timedelta | None,
        key: str | None = None,
    ) -> tuple[Token, str]:
        """Return the token and its secret, which cannot be had again."""
        with self.repository(project) as repository:
            acting = repository.acting(actor=actor)
            return tokens.create_token(acting, project, name, role, expires, key)

    def rotate_token(
        self, actor: str, project: str, name: str, overlap: timedelta, key: str | None = None
    ) -> tuple[Token, str]:
        with self.repository(project) as repository:
            made = tokens.rotate_token(repository.acting(actor=actor), project, name, overlap, key)
        self.forget()
        return made

    def revoke_token(self, actor: str, project: str, name: str) -> None:
        with self.repository(project) as repository:
            tokens.revoke_token(repository.acting(actor=actor), name)
        self.forget()

    def _open(self, folder: str, create: bool) -> Repository:
        opened = Repository(self._location(folder), create=create)
        opened.manifests.share = self._sharing()
        return opened

    def _location(self, folder: str) -> str:
        return f"{self._data}/projects/{folder}"

    def _glance(self, entry: Entry, prefix: str) -> Glance:
        with self._open(entry.folder, create=False) as repository:
            return Glance(repository.summary().stored_bytes, repository.settings(prefix))

    def _glance_at_all(self, prefix: str) -> Iterator[tuple[Entry, Glance | None]]:
        for entry in projects.list_entries(self.root):
            try:
                yield entry, self._glance(entry, prefix)
            except RepositoryError as error:
                log.error("the project %r cannot be read: %s", entry.name, error)
                yield entry, None


def _describe(entry: Entry, found: Glance | None) -> Project:
    quota, stored = (found.settings.get(_QUOTA), found.stored_bytes) if found else (None, None)
    return Project(entry.name, quota, stored, datetime.fromisoformat(entry.created))


def _check_quota(quota: int | None) -> None:
    if quota is not None and not 0 < quota < 2**63:
        raise InvalidInput("a quota is a number of bytes above 0")
