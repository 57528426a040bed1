"""The root's list of projects. Each project is a repository in a folder below `projects/`."""

import re
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from treevault_schemas.errors import Conflict, InvalidInput, ProjectNotFound
from treevault_schemas.tree.scalars import Json
from treevault_storage.repository import Repository
from treevault_storage.settings import StoredSettings

PROJECT_NAME = re.compile(r"(?!resolve(?![\w-]))[a-z0-9][a-z0-9_-]{0,39}")
"""No project is named "resolve": `/p/resolve/…` is the Hub's route for a run named "p"."""
_FOLDER = "project/"


@dataclass(frozen=True)
class ProjectRecord:
    """A project's record. It stays after removal, so `generation` can count the name's uses."""

    name: str
    generation: int
    created: str
    key: str | None = None
    """The Idempotency-Key of the request that created it."""
    removed: bool = False

    @property
    def folder(self) -> str:
        """A reused name gets a new folder, which a late write to the old project cannot reach."""
        return self.name if self.generation == 1 else f"{self.name}.{self.generation}"


def location_of(root: Repository, folder: str) -> str:
    return f"{root.location.rstrip('/')}/projects/{folder}"


def create_project(root: Repository, name: str, key: str | None = None) -> ProjectRecord:
    """Create the project. A repeat with the same `key` is no conflict."""
    if not PROJECT_NAME.fullmatch(name):
        raise InvalidInput(
            f"{name!r:.80} cannot be a project's name: a name has up to 40 small letters, digits, "
            "_ and -, starts with a letter or a digit, and is not 'resolve'"
        )
    entry = _after(_decode(root.setting(_FOLDER + name)), name, key)
    # The files go first: a listed project without them is one that has lost them.
    with Repository(location_of(root, entry.folder)) as repository:
        repository.create()
    _add_entry(root, entry)
    return entry


def list_entries(root: Repository) -> list[ProjectRecord]:
    entries = (ProjectRecord(**record) for _, record in sorted(root.settings(_FOLDER).items()))
    return [entry for entry in entries if not entry.removed]


def find_entry(root: Repository, name: str, *, or_removed: bool = False) -> ProjectRecord:
    entry = _decode(root.setting(_FOLDER + name)) if PROJECT_NAME.fullmatch(name) else None
    if entry is None or (entry.removed and not or_removed):
        raise ProjectNotFound(
            f"there is no project {name!r:.80}; `treevault project ls` lists them"
        )
    return entry


def _add_entry(root: Repository, entry: ProjectRecord) -> None:
    def add(settings: StoredSettings) -> None:
        earlier = _decode(settings.get(_FOLDER + entry.name))
        due = _after(earlier, entry.name, entry.key)
        if due.generation != entry.generation:
            raise Conflict(f"the project {entry.name!r} was just removed; try again")
        if due != earlier:
            settings.put(_FOLDER + entry.name, asdict(entry))
            settings.event("project_created", name=entry.name)

    root.change_settings(add)


def remove_entry(root: Repository, entry: ProjectRecord) -> None:
    def remove(settings: StoredSettings) -> None:
        if not entry.removed and _decode(settings.get(_FOLDER + entry.name)) == entry:
            settings.put(_FOLDER + entry.name, {**asdict(entry), "removed": True})
            settings.event("project_removed", name=entry.name)

    root.change_settings(remove)


def _after(earlier: ProjectRecord | None, name: str, key: str | None) -> ProjectRecord:
    if earlier is None or earlier.removed:
        generation = earlier.generation + 1 if earlier else 1
        return ProjectRecord(name, generation, datetime.now(UTC).isoformat(), key)
    if key is None or earlier.key != key:
        raise Conflict(f"the project {name!r} exists")
    return earlier


def _decode(record: Json) -> ProjectRecord | None:
    return ProjectRecord(**record) if record else None
