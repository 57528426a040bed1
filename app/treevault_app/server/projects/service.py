"""The root's repository and its projects', with their quotas and tokens."""

import logging
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import Any, TypeVar

from anyio import to_thread
from cachetools import TTLCache

from treevault.projects import registry as projects
from treevault.projects.registry import ProjectRecord
from treevault_app.server.projects import tokens
from treevault_app.server.projects.pool import Pool
from treevault_app.server.projects.tokens import Token, TokenRole
from treevault_schemas.errors import Conflict, InvalidInput, RepositoryError, TreevaultError
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.reports import Verified
from treevault_storage.backends import open_backend
from treevault_storage.maintenance.destroy import destroy
from treevault_storage.repository import Repository
from treevault_storage.settings import StoredSettings

T = TypeVar("T")
log = logging.getLogger(__name__)

FRESH_SECONDS = 1.0
"""A change to a project, token or session holds on every worker and replica within this time."""
_QUOTA, _VERIFIED = "quota", "verified"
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
    last_save: datetime | None = None
    last_verify: datetime | None = None
    faults: int = 0
    """The number of damaged checkpoints and other problems that the last verify found."""


class Service:
    """A server's repositories. A project's is open only while in use. The methods block."""

    def __init__(self, data: str, sharing: Callable[[], ManifestCache]) -> None:
        self.root = Repository(data)
        self.root.manifests.share, self._sharing = sharing(), sharing
        self.forget()
        self.pool = Pool(self._open)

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
            return _describe(self.root, None)
        entry = projects.find_entry(self.root, name)
        with self.pool.borrowed(entry.folder) as repository:
            return _describe(repository, entry)

    def projects(self) -> list[Project]:
        """List the projects by name, without the root."""
        return self._read_each(
            _describe, lambda entry: Project(entry.name, None, None, _created(entry))
        )

    def verify(self, project: str, full: bool) -> Verified:
        """Verify the root or one project, and keep the result for the metrics of every replica."""
        with self.repository(project) as repository:
            found = repository.verify(full)
            note = {
                "time": datetime.now(UTC).isoformat(),
                "faults": len(found.damage + found.problems),
            }
            with suppress(TreevaultError):  # A read-only repository can still be verified.
                repository.change_settings(lambda settings: settings.put(_VERIFIED, note))
        return found

    def create_project(
        self, actor: str, name: str, quota: int | None, key: str | None = None
    ) -> Project:
        """Create the project. A repeat with the same `key` is no conflict."""
        _check_quota(quota)
        projects.create_project(self.root.acting(actor=actor), name, key)
        return self.set_quota(actor, name, quota)

    def set_quota(self, actor: str, name: str, quota: int | None) -> Project:
        """Set the quota, or lift it with None. One below the present use removes nothing."""
        _check_quota(quota)

        def change(settings: StoredSettings) -> None:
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
        self.pool.close_if_idle(entry.folder)  # Its housekeeping would report the files as lost.
        destroy(open_backend(projects.location_of(self.root, entry.folder)))

    def tokens(self, project: str) -> list[Token]:
        with self.repository(project) as repository:
            return tokens.list_tokens(repository.settings(tokens.FOLDER), project)

    def all_tokens(self) -> list[Token]:
        """List the tokens of the root, and of each project that can be read."""

        def read(repository: Repository, entry: ProjectRecord) -> list[Token]:
            return tokens.list_tokens(repository.settings(tokens.FOLDER), entry.name)

        return list(chain(self.tokens(""), *self._read_each(read, lambda _: [])))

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

    def _open(self, folder: str) -> Repository:
        opened = Repository(projects.location_of(self.root, folder), create=False)
        opened.manifests.share = self._sharing()
        return opened

    def _read_each(
        self,
        read: Callable[[Repository, ProjectRecord], T],
        unreadable: Callable[[ProjectRecord], T],
    ) -> list[T]:
        def read_one(entry: ProjectRecord) -> T:
            try:
                with self._open(entry.folder) as repository:
                    return read(repository, entry)
            except RepositoryError as error:
                log.error("the project %r cannot be read: %s", entry.name, error)
                return unreadable(entry)

        with ThreadPoolExecutor(8) as threads:  # On a bucket, opening takes several round trips.
            return list(threads.map(read_one, projects.list_entries(self.root)))


def _describe(repository: Repository, entry: ProjectRecord | None) -> Project:
    saves = repository.events(limit=1, kind="saved", newest_first=True).items
    verified = repository.setting(_VERIFIED)
    return Project(
        name=entry.name if entry else "",
        quota=repository.setting(_QUOTA) if entry else None,
        stored_bytes=repository.summary().stored_bytes,
        created=_created(entry) if entry else None,
        last_save=saves[0].time if saves else None,
        last_verify=verified and datetime.fromisoformat(verified["time"]),
        faults=verified["faults"] if verified else 0,
    )


def _created(entry: ProjectRecord) -> datetime:
    return datetime.fromisoformat(entry.created)


def _check_quota(quota: int | None) -> None:
    if quota is not None and not 0 < quota < 2**63:
        raise InvalidInput("a quota is a number of bytes above 0")
