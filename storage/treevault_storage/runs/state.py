"""A run's records: one for the run, with totals that spare a scan, and one for each checkpoint."""

import math
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta
from treevault_storage.clock import now
from treevault_storage.log.records import Records
from treevault_storage.packs.ranges import length, union
from treevault_storage.packs.uses import get_manifest

Entry: TypeAlias = dict[str, Any]
"""A checkpoint's record: the JSON of a Checkpoint without what its run knows, and with `manifest`.
Each of its `parents` and `descent` is [run's id, run's name then, step]. `lost_tag` is set if a tag
was taken from it, which sends it to the trash when retention removes it."""

UNCOUNTED = "gc/run/"
"""Marks a run whose stored bytes gc has to count again."""
_FROM_RUN = ("run", "tags", "warnings", *Checkpoint.computed)
_OF_LATEST = ("step", "sequence", "created", "metrics", "manifest", "descent")


def entry_of(checkpoint: Checkpoint, manifest: str) -> Entry:
    entry = {name: value for name, value in encode(checkpoint).items() if name not in _FROM_RUN}
    return entry | {"manifest": manifest}


def score(entry: Entry, metric: str | None, mode: Mode) -> float | None:
    """Give the metric so that lower is better, or None for a NaN or no value."""
    value = decode_meta(entry["metrics"]).get(metric, math.nan)
    return None if math.isnan(value) else value if mode == "min" else -value


@dataclass
class RunState:
    """A run's record. Changes reach the catalog through `add`, `remove` and `save`."""

    records: Records = field(repr=False)
    name: str
    id: str
    """Stays the same through a rename, so that nothing else has to move."""
    count: int = 0
    nbytes: int = 0
    stored: int | None = 0
    """The distinct bytes that it uses, or None until they are counted again."""
    highest: int | None = None
    latest: Entry | None = None
    best: dict[str, dict[str, list[Json]]] = field(default_factory=dict)
    """This maps each metric and mode to the score, sequence and step of the best checkpoint."""
    tags: dict[str, int] = field(default_factory=dict)
    rules: dict[str, Json] = field(default_factory=dict)
    contenders: list[int] | None = None
    """The only steps that retention has to look at, if that is known."""
    returned: list[int] | None = None
    """The step that the job last went back to, and the sequence of its next save."""
    deletions: list[int] = field(default_factory=list)
    events: list[int] = field(default_factory=list)
    """The ids of its first and its last event."""

    def __post_init__(self) -> None:
        # Only an odd name or an infinite score needs decoding, which a list of runs would feel.
        found = (best for modes in self.best.values() for best in modes.values())
        if "$items" in self.best or any(type(best[0]) is dict for best in found):
            self.best = decode_meta(self.best)
        self._needs_scan = False

    @classmethod
    def load(cls, records: Records, name: str) -> Self:
        """Give the run's state, which is empty if the run does not exist."""
        return cls(records, name, **records.get(f"run/{name}") or {"id": uuid.uuid4().hex})

    @property
    def policy(self) -> Retention:
        return Retention(**self.rules)

    def get(self, step: int) -> Entry | None:
        return self.records.get(self._key(step)) if self.count else None

    def entries(self, after: int | None = None, limit: int | None = None) -> Iterator[Entry]:
        """Go through the run's checkpoints by step."""
        start = "" if after is None else f"{after:019}"
        return (entry for _, entry in self.records.scan(f"step/{self.id}/", start, limit))

    def tags_at(self, step: int) -> tuple[str, ...]:
        return tuple(sorted(tag for tag, at in self.tags.items() if at == step))

    def checkpoint(self, entry: Entry, tags: Iterable[str] | None = None) -> Checkpoint:
        def refs(links: list[Json]) -> list[str]:
            return [
                f"{(id and self.records.get(f'name/{id}')) or name}@{step}"
                for id, name, step in links
            ]

        given = {
            "run": self.name,
            "tags": self.tags_at(entry["step"]) if tags is None else tags,
            "parents": refs(entry["parents"]),
            "descent": refs(entry["descent"]),
        }
        return decode(Checkpoint, entry | given)

    def summary(self) -> Run:
        assert self.latest, "only a run with checkpoints is listed"
        ranges = {name: [best["min"][0], -best["max"][0]] for name, best in self.best.items()}
        given = {
            "name": self.name,
            "checkpoints": self.count,
            "latest_step": self.latest["step"],
            "updated": self.latest["created"],
            "nbytes": self.nbytes,
            "stored_bytes": self.count_stored() if self.stored is None else self.stored,
            "metrics": self.latest["metrics"],
            "ranges": encode_meta(ranges),
        }
        return decode(Run, given)

    def count_stored(self) -> int:
        manifests = {entry["manifest"] for entry in self.entries()}
        uses = union(get_manifest(self.records, id).uses for id in manifests)
        return sum(map(length, uses.values()))

    def next_sequence(self) -> int:
        """The clock orders checkpoints across runs too, and keeps their order through a copy."""
        return max(now(), self.latest["sequence"] + 1 if self.latest else 0)

    def add(self, entry: Entry, stored: int | None = None) -> None:
        """Put a checkpoint at a free step. `stored` is the bytes that it adds, if that is known."""
        self.records.put(self._key(entry["step"]), entry)
        self._tally(entry)
        if self.stored is not None and stored is not None:
            self.stored += stored
        else:
            self.stored = None

    def remove(self, entry: Entry) -> None:
        """Take a checkpoint out. Its tags, and the count of its manifest, are the caller's."""
        step = entry["step"]
        self.records.put(self._key(step), None)
        self.count -= 1
        self.nbytes -= entry["nbytes"]
        self.stored = self.contenders = None
        leading = {best[2] for modes in self.best.values() for best in modes.values()}
        self._needs_scan |= step in {self.highest, self.latest and self.latest["step"], *leading}

    def replace(self, old: Entry, new: Entry) -> None:
        stored = self.stored if old["manifest"] == new["manifest"] else None
        needed_scan = self._needs_scan
        self.remove(old)
        self.add(new)
        self.stored = stored
        before, after = decode_meta(old["metrics"]), decode_meta(new["metrics"])
        if old["sequence"] == new["sequence"] and before.items() <= after.items():
            self._needs_scan = needed_scan  # It has lost no rank, so no other can take one.

    def settle(self, *, always: bool = False) -> None:
        """Bring the totals up to date after a removal."""
        if self._needs_scan or always:
            self.count, self.nbytes, self.highest, self.latest, self.best = 0, 0, None, None, {}
            for entry in self.entries():
                self._tally(entry)
            self._needs_scan = False

    def save(self) -> None:
        self.settle()
        if not self.count:
            self.stored, self.returned = 0, None
        if self.stored is None:
            self.records.put(UNCOUNTED + self.name, True)
        state = {name: getattr(self, name) for name in _STORED}
        self.records.put(f"run/{self.name}", state | {"best": encode_meta(self.best)})

    def _tally(self, entry: Entry) -> None:
        step, sequence = entry["step"], entry["sequence"]
        self.count += 1
        self.nbytes += entry["nbytes"]
        self.highest = max(step, self.highest or 0)
        if self.latest is None or sequence >= self.latest["sequence"]:
            self.latest = {name: entry[name] for name in _OF_LATEST}
        for name, value in decode_meta(entry["metrics"]).items():
            if not math.isnan(value):
                modes = self.best.setdefault(name, {})
                for mode, rank in (("min", value), ("max", -value)):
                    contender = [rank, sequence, step]
                    modes[mode] = min(modes.get(mode, contender), contender)

    def _key(self, step: int) -> str:
        return f"step/{self.id}/{step:019}"


_STORED = [name for name in RunState.__dataclass_fields__ if name not in ("records", "name")]
