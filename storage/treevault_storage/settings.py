"""Small JSON documents that a service keeps in a repository, such as its projects and tokens."""

from treevault_schemas.tree.scalars import Json
from treevault_storage.runs.change import Change


class StoredSettings:
    """The documents within one change."""

    def __init__(self, change: Change) -> None:
        self._change, self._records = change, change.records

    def get(self, name: str) -> Json:
        return self._records.get(f"setting/{name}")

    def put(self, name: str, value: Json) -> None:
        """Set the document. None removes it."""
        self._records.put(f"setting/{name}", value)

    def list(self, prefix: str = "") -> dict[str, Json]:
        """Give the documents whose names start with `prefix`, by their whole names."""
        return {prefix + rest: value for rest, value in self._records.scan(f"setting/{prefix}")}

    def event(self, kind: str, /, **details: Json) -> None:
        self._change.event(kind, None, **details)
