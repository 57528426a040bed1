"""The tags and labels that a store once had, by its history.

A copy uses this to tell a label that the source has withdrawn from one that the destination added.
Which checkpoints a copy may replace never depends on it.
"""

from functools import cached_property, partial
from typing import Any

from treevault_schemas.store import Store, every_item


class Past:
    """Reads the history at the first question. A label that it has forgotten is left alone."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def had_tag(self, run: str, tag: str) -> bool:
        return ("tag", run, tag) in self._facts

    def had_ranking(self, run: str, metric: str, mode: str) -> bool:
        return ("ranking", run, metric, mode) in self._facts

    def changed_label(self, run: str, step: int, kind: str, key: Any) -> bool:
        """Tell whether that key of the checkpoint's `metrics` or `meta` was ever changed."""
        return (kind, run, step, key) in self._facts

    @cached_property
    def _facts(self) -> set[tuple[Any, ...]]:
        facts: set[tuple[Any, ...]] = set()
        for event in every_item(partial(self._store.events, None)):
            details = event.details
            if event.kind == "deleted":
                facts |= {("tag", event.run, tag) for tag in details["tags"]}
            elif event.kind == "tagged":
                facts.add(("tag", event.run, details["tag"]))
            elif event.kind == "policy_changed":
                facts.add(("ranking", event.run, *map(details["from"].get, ("metric", "mode"))))
            elif event.kind == "labelled":
                for kind in ("metrics", "meta"):
                    facts |= {(kind, event.run, event.step, key) for key in details.get(kind, ())}
        return facts
