"""Copying and verifying a root together with its projects."""

import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import cast

from treevault.client import Client
from treevault.projects import registry
from treevault_schemas.errors import Forbidden, TreevaultError, Unavailable
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.reports import Verified
from treevault_schemas.store import Store
from treevault_storage.repository import Repository


def copy_service(
    source: Store, destination: Store, copy: Callable[[Store, Store], list[Checkpoint]]
) -> list[Checkpoint]:
    """Copy the root, and each project to the destination's project of the same name.

    A failure in one of them does not stop the others, and the error names every failure.
    """
    copied: list[Checkpoint] = []
    failures: dict[str, TreevaultError] = {}
    try:
        names = _project_names(source)
    except Forbidden as error:  # A backup that lacks the projects must not look complete.
        advice = "to copy the root alone, pass projects=False or --no-projects"
        names, failures["only the root was copied"] = [], Forbidden(f"{error}; {advice}")
    if names and _is_project(destination, source):
        warnings.warn("only the root is copied, since a project cannot hold projects", stacklevel=3)
        names = []
    for name in ("", *names):
        try:
            with _open(source, name) as origin, _open(destination, name, create=True) as target:
                copied += copy(origin, target)
        except TreevaultError as error:
            if isinstance(error, Unavailable) or not names:
                raise
            failures[f"the project {name!r}" if name else "the root"] = error
    for first in failures.values():
        raise type(first)("\n".join(f"{where}: {error}" for where, error in failures.items()))
    return copied


def verify_service(
    root: Store, backup: Store | None, verify: Callable[[Store, Store | None], Verified]
) -> Verified:
    """Verify the root and each project, with its counterpart in `backup` if that has one."""

    def visible(store: Store) -> list[str]:
        try:
            return _project_names(store)
        except Forbidden as error:
            warnings.warn(f"the projects are left out: {error}", stacklevel=4)
            return []

    backed_up = ["", *visible(backup)] if backup else []

    def verify_one(name: str) -> Verified:
        with (
            _open(root, name) as store,
            _open(backup, name) if backup and name in backed_up else nullcontext() as copy,
        ):
            return verify(store, copy)

    return verify_each(visible(root), verify_one)


def verify_each(projects: Iterable[str], verify: Callable[[str], Verified]) -> Verified:
    """Join the reports on the root, "", and the projects, whose refs become `vision/gpt2@100`."""
    total = verify("")
    for name in projects:
        try:
            found = verify(name)
        except Unavailable:
            raise
        except TreevaultError as error:
            found = Verified(0, 0, problems=(str(error),))
        total = Verified(
            total.checkpoints + found.checkpoints,
            total.blobs + found.blobs,
            (*total.damage, *(replace(each, ref=f"{name}/{each.ref}") for each in found.damage)),
            (*total.problems, *(f"the project {name!r}: {text}" for text in found.problems)),
            (*total.repaired, *(f"{name}/{ref}" for ref in found.repaired)),
        )
    return total


def _project_names(store: Store) -> list[str]:
    if isinstance(store, Repository):
        return [entry.name for entry in registry.list_entries(store)]
    if isinstance(store, Client) and store.ask("GET", "/v1/project")["has_projects"]:
        try:
            return [project["name"] for project in store.ask("GET", "/v1/projects")["items"]]
        except Forbidden:
            raise Forbidden(f"the projects of {store.url} need its own TREEVAULT_TOKEN") from None
    return []


def _is_project(store: Store, root: Store) -> bool:
    """True if `store` is a server's project, or the folder of one of `root`'s projects."""
    if isinstance(store, Client):
        return bool(store.ask("GET", "/v1/project")["name"])
    if isinstance(store, Repository) and isinstance(root, Repository):
        return store.location.startswith(registry.location_of(root, ""))
    return False


def _open(root: Store, name: str, create: bool = False) -> AbstractContextManager[Store]:
    if not name:
        return nullcontext(root)
    if create and name not in _project_names(root):
        if isinstance(root, Client):
            root.ask("POST", "/v1/projects", {"name": name}, key=uuid.uuid4().hex)
        else:
            registry.create_project(cast(Repository, root), name)
    if isinstance(root, Client):
        return closing(root.project(name))
    assert isinstance(root, Repository)
    folder = registry.find_entry(root, name).folder
    return Repository(registry.location_of(root, folder), create=False)
