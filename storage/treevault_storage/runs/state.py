"""A run's records: one for each checkpoint, and one for the run, with totals that spare a scan."""

import math
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.limits import KiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.labels import Mode
from treevault_schemas.runs.listing import Run
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta
from treevault_storage.clock import now
from treevault_storage.log.records import Records
from treevault_storage.packs.ranges import length, union
from treevault_storage.packs.usage import get_manifest

Entry: TypeAlias = dict[str, Any]
"""A checkpoint's record: the JSON of a Checkpoint, less what its run knows, plus its `manifest`.

`parents` and `descent` hold links (see `lineage.py`). Retention puts an entry that is marked
`spared` in the trash, where it would otherwise remove it for good. `thin_rules` lists the
paths of the policy's `thin` that the entry has lost or never had.
"""

UNCOUNTED = "gc/run/"
"""Marks a run whose stored bytes gc has to count again."""
_SUBTOTAL_EVERY = 16
_MAX_RUN_META = 64 * KiB
_DERIVED = (
    "run",
    "tags",
    "warnings",
    "ancestor_ids",
    "thinned",
    "source_run",
    *Checkpoint.computed,
)
_OF_LATEST = ("step", "sequence", "created", "metrics", "manifest", "descent")
_NO_TOTALS: Json = {"count": 0, "nbytes": 0, "highest": None, "latest": None}


def entry_of(checkpoint: Checkpoint, manifest: str) -> Entry:
    entry = {name: value for name, value in encode(checkpoint).items() if name not in _DERIVED}
    return entry | {"manifest": manifest}


def step_key(run_id: str, step: int) -> str:
    return f"step/{run_id}/{step:019}"


def score(entry: Entry, metric: str | None, mode: Mode) -> float | None:
    """Return the metric, signed so that lower is better. A NaN or a missing value gives None."""
    value = decode_meta(entry["metrics"]).get(metric, math.nan)
    return None if math.isnan(value) else value if mode == "min" else -value


def tags_by_step(tags: Mapping[str, int]) -> dict[int, list[str]]:
    found = defaultdict(list)
    for tag, step in sorted(tags.items()):
        found[step].append(tag)
    return found


@dataclass
class RunState:
    """A run's record. `add` and `remove` write its checkpoints, and `save` writes the record."""

    records: Records = field(repr=False)
    name: str
    id: str
    """Checkpoints are filed under the id, so that a rename moves none of them."""
    joined: list[str] = field(default_factory=list)
    """The ids of the deleted runs that were restored into this run."""
    tags: dict[str, int] = field(default_factory=dict)
    job_tags: list[str] = field(default_factory=list)
    """The tags that a `save` token set, which are the only ones that a `save` token may move."""
    rules: dict[str, Json] = field(default_factory=dict)
    contenders: list[int] | None = None
    """The only steps that retention has to look at, or None if it has to look at all."""
    automatic: list[int] = field(default_factory=list)
    """The ids of the run's last deletions by overwrites and retention."""
    last_event: int = 0

    count: int = 0
    nbytes: int = 0
    highest: int | None = None
    latest: Entry | None = None
    best: dict[str, dict[str, list[Json]]] = field(default_factory=dict)
    """For each metric and mode, the score, sequence and step of the best checkpoint."""
    subtotal: int | None = None
    """The step of the last subtotal: a record of the totals above, for the steps up to that one.
    After a removal, counting resumes from the last subtotal that is still right."""
    stored: int | None = 0
    """The distinct bytes that the run uses, or None until they are counted again."""
    counted: int = 0
    """Each checkpoint with a higher sequence added exactly its `new_bytes` to `stored`."""

    def __post_init__(self) -> None:
        # Only an odd name or an infinite score needs decoding, which would slow a list of runs.
        found = (best for modes in self.best.values() for best in modes.values())
        if "$items" in self.best or any(type(best[0]) is dict for best in found):
            self.best = decode_meta(self.best)
        self._needs_scan = False
        self._ancestors: dict[tuple[Json, ...], str] = {}

    @classmethod
    def load(cls, records: Records, name: str) -> Self:
        """Read the run's state, which is empty if the run does not exist."""
        return cls(records, name, **records.get(f"run/{name}") or {"id": uuid.uuid4().hex})

    @property
    def ids(self) -> list[str]:
        return [self.id, *self.joined]

    @property
    def policy(self) -> Retention:
        return decode(Retention, self.rules)

    @property
    def meta(self) -> dict[Any, Any]:
        """The newest value that the run gave for each key. It outlasts the checkpoints."""
        return dict(decode_meta(self.records.get(f"meta/{self.id}") or {}))

    def set_meta(self, meta: Mapping[Any, Any]) -> None:
        """Store the run's meta. It comes with the list of runs, so the largest values may not."""
        kept = dict(meta)
        if (excess := len(dumps(encode_meta(kept))) - _MAX_RUN_META) > 0:
            sizes = {key: len(dumps(encode_meta({key: value}))) - 1 for key, value in kept.items()}
            for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if excess > 0:
                    excess -= sizes[key]
                    del kept[key]
        if repr(kept) != repr(self.meta):  # Compared as text, where a NaN equals itself.
            self.records.put(f"meta/{self.id}", encode_meta(kept) or None)

    def get(self, step: int) -> Entry | None:
        return self.records.get(step_key(self.id, step)) if self.count else None

    def entry(self, step: int) -> Entry:
        """Read the checkpoint at a step that is known to have one."""
        found: Entry = self.records.get(step_key(self.id, step))
        return found

    def entries(self, after: int | None = None, limit: int | None = None) -> Iterator[Entry]:
        """Iterate over the run's checkpoints by step."""
        start = "" if after is None else f"{after:019}"
        return (entry for _, entry in self.records.scan(f"step/{self.id}/", start, limit))

    def tags_at(self, step: int) -> tuple[str, ...]:
        return tuple(sorted(tag for tag, at in self.tags.items() if at == step))

    def checkpoint(self, entry: Entry, tags: Iterable[str] | None = None) -> Checkpoint:
        given = {
            "run": self.name,
            "tags": self.tags_at(entry["step"]) if tags is None else tags,
            "parents": map(self._ancestor, entry["parents"]),
            "descent": map(self._ancestor, entry["descent"]),
            "ancestor_ids": [link[3] for link in entry["parents"] + entry["descent"]],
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
            "id": self.id,
            "meta": self.records.get(f"meta/{self.id}") or {},
            "retention": self.rules,
        }
        return decode(Run, given)

    def count_stored(self) -> int:
        manifests = {entry["manifest"] for entry in self.entries()}
        uses = union(get_manifest(self.records, id).uses for id in manifests)
        return sum(map(length, uses.values()))

    def next_sequence(self) -> int:
        """Use the clock, which also orders checkpoints across runs and through a copy."""
        return max(now(), self.latest["sequence"] + 1 if self.latest else 0)

    def add(self, entry: Entry, stored: int | None = None) -> None:
        """Put a checkpoint at a free step. `stored` is the bytes that it adds, if that is known."""
        if not self.count:
            self.stored = stored
        elif self.stored is not None and stored is not None:
            self.stored += stored
        else:
            self.stored = None
        if self.latest and entry["sequence"] < self.latest["sequence"]:
            self.counted = max(self.counted, self.latest["sequence"])
        self._drop_subtotals(entry["step"])
        self.records.put(step_key(self.id, entry["step"]), entry)
        self._tally(entry)
        if not self._needs_scan and entry["step"] == self.highest and self._is_subtotal_due():
            self._add_subtotal(self._totals())

    def remove(self, entry: Entry) -> None:
        """Take a checkpoint out. The caller sees to its tags and its manifest's count."""
        step = entry["step"]
        self._drop_subtotals(step)
        self.records.put(step_key(self.id, step), None)
        self.count -= 1
        self.nbytes -= entry["nbytes"]
        self.contenders = None
        is_latest = self.latest is not None and self.latest["step"] == step
        if is_latest and self.stored is not None and entry["sequence"] > self.counted:
            self.stored -= entry["new_bytes"]
        else:
            self.stored = None
        leading = (best[2] for modes in self.best.values() for best in modes.values())
        self._needs_scan = self._needs_scan or is_latest or step == self.highest or step in leading

    def replace(self, old: Entry, new: Entry) -> None:
        stored = self.stored if old["manifest"] == new["manifest"] else None
        needed_scan, counted, contenders = self._needs_scan, self.counted, self.contenders
        self.remove(old)
        self.add(new)
        self.stored = stored
        if old["sequence"] != new["sequence"]:
            self.counted = max(self.counted, old["sequence"], new["sequence"])
            return
        self.counted = counted
        if decode_meta(old["metrics"]).items() <= decode_meta(new["metrics"]).items():
            self._needs_scan = needed_scan  # The checkpoint lost no rank for another to take.
            self.contenders = contenders and sorted({*contenders, new["step"]})

    def spare(self, step: int) -> None:
        """Have retention put this checkpoint in the trash, if it ever removes it."""
        self.records.put(step_key(self.id, step), self.entry(step) | {"spared": True})

    def settle(self) -> None:
        """Bring the totals up to date after a removal."""
        if not self._needs_scan:
            return
        subtotal = self.subtotal
        totals = _NO_TOTALS if subtotal is None else self.records.get(self._subtotal_key(subtotal))
        vars(self).update(totals, best=decode_meta(totals.get("best", {})), subtotal=subtotal)
        due = []
        for entry in self.entries(after=subtotal):
            self._tally(entry)
            due += [self._totals()] if self._is_subtotal_due() else []
        # Retention may undo them all at the next save, so only a few are written: ever more
        # towards the end, where removals are likeliest.
        for power in reversed(range(len(due).bit_length())):
            self._add_subtotal(due[-(2**power)])
        self._needs_scan = False

    def recount(self) -> None:
        """Work out all totals from the checkpoints alone, trusting no subtotal."""
        for step in self.records.keys(f"subtotal/{self.id}/"):
            self.records.put(self._subtotal_key(int(step)), None)
        self.subtotal, self.contenders, self._needs_scan = None, None, True
        self.settle()
        self.stored = self.count_stored()
        self.counted = self.latest["sequence"] if self.latest else 0

    def vacated(self) -> "RunState":
        """Return an empty run of this name. This run's checkpoints stay filed under its id."""
        self._drop_subtotals(0)
        self.set_meta({})
        return RunState(self.records, self.name, uuid.uuid4().hex, last_event=self.last_event)

    def save(self) -> None:
        self.settle()
        if self.latest is None:
            self.stored = 0
        elif self.stored is None:
            self.counted = self.latest["sequence"]
            self.records.put(UNCOUNTED + self.name, True)
        # Each save logs this record, so a field that has its empty default is left out.
        state = {name: value for name in _FIELDS if (value := getattr(self, name)) not in ([], {})}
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

    def _is_subtotal_due(self) -> bool:
        return self.count % _SUBTOTAL_EVERY == 0

    def _totals(self) -> Json:
        return {name: getattr(self, name) for name in _NO_TOTALS} | {"best": encode_meta(self.best)}

    def _add_subtotal(self, totals: Json) -> None:
        """Record the totals up to their highest step. Each subtotal names the one before it."""
        self.records.put(
            self._subtotal_key(totals["highest"]), totals | {"subtotal": self.subtotal}
        )
        self.subtotal = totals["highest"]

    def _drop_subtotals(self, step: int) -> None:
        """Remove the subtotals that a change at this step makes wrong."""
        while self.subtotal is not None and self.subtotal >= step:
            key = self._subtotal_key(self.subtotal)
            self.subtotal = self.records.get(key)["subtotal"]
            self.records.put(key, None)

    def _subtotal_key(self, step: int) -> str:
        return f"subtotal/{self.id}/{step:019}"

    def _ancestor(self, link: list[Json]) -> str:
        """Spell a link as a ref, which is pinned if another checkpoint has taken the place."""
        if (key := tuple(link)) not in self._ancestors:
            run_id, name, step, id = link
            name = (run_id and self.records.get(f"name/{run_id}")) or name
            run = {"id": self.id} if name == self.name else self.records.get(f"run/{name}")
            there = run and self.records.get(step_key(run["id"], step))
            is_other = there and not there["id"].startswith(id)
            self._ancestors[key] = f"{name}@{step}@{id}" if is_other else f"{name}@{step}"
        return self._ancestors[key]


_FIELDS = [name for name in RunState.__dataclass_fields__ if name not in ("records", "name")]
