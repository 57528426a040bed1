"""Finding checkpoints across runs, best first."""

import json
import re
from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import translate

from treevault_schemas.budget import weigh_json
from treevault_schemas.errors import TooLarge
from treevault_schemas.limits import MiB
from treevault_schemas.manifest.content import dumps
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.retention import best_mode
from treevault_schemas.tree.scalars import decode_meta, encode_meta
from treevault_storage.log.records import Records
from treevault_storage.runs.listing import every_run
from treevault_storage.runs.state import Entry, RunState, score

_FEW_RUNS = 100
"""Beyond this many, one scan of all checkpoints is quicker than a scan for each run."""
_MOST_BYTES = 600 * MiB
"""The most memory that the results may take."""

_Rank = tuple[float, int]


def find(records: Records, search: Search) -> list[Checkpoint]:
    matches = re.compile(translate(search.pattern)).match
    runs = [
        run
        for run in every_run(records, re.split(r"[*?\[]", search.pattern)[0])
        if (matches(run.name) or run.name == search.pattern)
        and (search.metric is None or search.metric in run.best)
        and (search.tag is None or search.tag in run.tags)
    ]
    if search.metric and not search.mode:
        policies = (run.policy for run in runs if run.rules)
        search = replace(search, mode=best_mode(search.metric, policies))
    best = _Best(search)
    few = search.limit is not None and search.limit <= _FEW_RUNS and not search.meta
    if search.tag is None and len(runs) > _FEW_RUNS and not few:
        by_id = {run.id: run for run in runs}
        texts = records.scan_text("step/")
        best.consider((by_id[key[:32]], text) for key, text in texts if key[:32] in by_id)
    else:
        for bound, run in sorted(((_bound(run, search), run) for run in runs), key=lambda x: x[0]):
            if best.is_closed_to(bound):
                break
            best.consider((run, text) for text in _texts(run, search.tag))
    return [run.checkpoint(entry) for _, run, entry, _ in best.ranked()]


class _Best:
    """The best matches so far, at most as many as the search's limit."""

    def __init__(self, search: Search) -> None:
        self._search, self._size = search, 0
        self._found: list[tuple[_Rank, RunState, Entry, int]] = []
        # Parsing is the cost, and a text that lacks a wanted string cannot match.
        self._signs = [
            dumps(encode_meta(value)) for value in search.meta.values() if type(value) is str
        ]

    def consider(self, candidates: Iterable[tuple[RunState, bytes]]) -> None:
        search = self._search
        for run, text in candidates:
            if not all(sign in text for sign in self._signs):
                continue
            entry = json.loads(text)
            rank = _rank(entry, search)
            if rank is None or self.is_closed_to(rank) or not _has(entry, search):
                continue
            size = 2000 + (weigh_json(text.decode()) if len(text) > 1000 else 0)
            self._size += size
            if search.limit is None:
                self._found.append((rank, run, entry, size))
            else:
                insort(self._found, (rank, run, entry, size), key=lambda item: item[0])
                if len(self._found) > search.limit:
                    self._size -= self._found.pop()[3]
            if self._size > _MOST_BYTES:
                raise TooLarge("too many checkpoints match; narrow the search, or give it a limit")

    def is_closed_to(self, rank: _Rank) -> bool:
        return len(self._found) == self._search.limit and rank >= self._found[-1][0]

    def ranked(self) -> list[tuple[_Rank, RunState, Entry, int]]:
        return sorted(self._found, key=lambda item: item[0])


def _texts(run: RunState, tag: str | None) -> Iterator[bytes]:
    if tag is not None:
        return iter([dumps(run.get(run.tags[tag]))])
    return (text for _, text in run.records.scan_text(f"step/{run.id}/"))


def _rank(entry: Entry, search: Search) -> _Rank | None:
    if search.metric is None:
        return 0, -entry["sequence"]
    value = score(entry, search.metric, search.mode or "min")
    return None if value is None else (value, entry["sequence"])


def _bound(run: RunState, search: Search) -> _Rank:
    """Return the rank of the run's best checkpoint."""
    if search.metric is None:
        return 0, -(run.latest or {})["sequence"]
    value, sequence, _ = run.best[search.metric][search.mode or "min"]
    return value, sequence


def _has(entry: Entry, search: Search) -> bool:
    meta = decode_meta(entry["meta"]) if search.meta else {}
    return all(key in meta and meta[key] == value for key, value in search.meta.items())
