"""The records of runs as formats 1 and 2 had them, converted to today's.

A deletion held its checkpoints in its own record, a link to an ancestor had no id, a run had no
meta of its own, and nothing said who had set a tag.
"""

import json
from collections import defaultdict
from operator import itemgetter

from treevault_schemas.runs.refs import SAVE_DIGITS
from treevault_schemas.tree.scalars import Json, decode_meta, encode_meta
from treevault_storage.log.records import Records
from treevault_storage.runs import trash
from treevault_storage.runs.lineage import UNKNOWN_SAVE
from treevault_storage.runs.state import Entry, RunState, step_key


def convert(records: Records) -> None:
    """Convert the records in place. Those of the manifests have to be there already."""
    links = _Links(records)
    for key in records.keys("step/"):
        entry = records.get(f"step/{key}")
        if (new := links.convert(key[:32], entry)) != entry:
            records.put(f"step/{key}", new)
    for key in records.keys("trash/"):
        _convert_deletion(records, int(key), links)
    job_tags = _tags_set_by_save_tokens(records)
    for name in records.keys("run/"):
        old = records.get(f"run/{name}")
        last_event = (old.get("events") or [0])[-1]
        kept = {k: v for k, v in old.items() if k not in ("returned", "deletions", "events")}
        run = RunState(records, name, **kept, last_event=last_event)
        run.job_tags = sorted(job_tags[run.id] & run.tags.keys())
        if "count" not in old:  # Format 1 kept no totals.
            run.recount()
        if run.latest:
            run.latest["descent"] = run.entry(run.latest["step"])["descent"]
            run.counted = run.latest["sequence"]
        # One checkpoint's meta is in memory at a time, however long the run is.
        meta: dict[object, object] = {}
        for _, step in sorted((e["sequence"], e["step"]) for e in run.entries() if e["meta"]):
            meta |= decode_meta(run.entry(step)["meta"])
        run.set_meta(meta)
        run.save()


class _Links:
    """Finds the checkpoint that an old link meant: the last at that step before its first child."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._trashed: dict[tuple[str, int], list[tuple[str, str]]] = defaultdict(list)
        self._first_use: dict[tuple[Json, ...], str] = {}
        for key, entry in records.scan("step/"):
            self._note_links(key[:32], entry)
        for _, deletion in records.scan("trash/"):
            for entry in deletion["entries"]:
                self._note_links(deletion["run_id"], entry)
                place = deletion["run_id"], entry["step"]
                self._trashed[place].append((entry["created"], entry["id"]))
        self._saves = {key: self._save(key[1:], time) for key, time in self._first_use.items()}

    def convert(self, run_id: str, entry: Entry) -> Entry:
        new = {name: value for name, value in entry.items() if name not in ("lost_tag", "tags")}
        for name in ("parents", "descent"):
            new[name] = [[*link, self._saves[run_id, *link]] for link in entry[name]]
        return new | ({"spared": True} if "lost_tag" in entry else {})

    def _note_links(self, run_id: str, entry: Entry) -> None:
        for link in entry["parents"] + entry["descent"]:
            key, created = (run_id, *link), str(entry["created"])
            self._first_use[key] = min(created, self._first_use.get(key, created))

    def _save(self, link: tuple[Json, ...], child_created: str) -> str:
        run_id, name, step = link
        run_id = run_id or (self._records.get(f"run/{name}") or {}).get("id", "")
        live = self._records.get(step_key(run_id, step))
        # The live checkpoint is last, so that it wins over its own self with fewer files.
        found = self._trashed[run_id, step] + ([(live["created"], live["id"])] if live else [])
        earlier = sorted((each for each in found if each[0] <= child_created), key=itemgetter(0))
        return earlier[-1][1][:SAVE_DIGITS] if earlier else UNKNOWN_SAVE


def _convert_deletion(records: Records, id: int, links: _Links) -> None:
    old = records.get(key := f"trash/{id:012}")
    records.put(key, None)
    entries, event = old.pop("entries"), records.get(f"event/{id:012}")
    deletion = old | {
        "id": id,
        "time": min(old["time"], records.now()),  # It was dated by the deleting process's clock.
        "actor": event and event["actor"],
        "tags": {tag: entry["step"] for entry in entries for tag in entry["tags"]},
        "shelf": f"trashed/{id:012}/",
    }
    if old["cause"] == "delete_run":
        meta = {k: v for entry in entries for k, v in decode_meta(entry["meta"]).items()}
        deletion |= {"joined": [], "meta": encode_meta(meta)}
    for entry in entries:
        records.put(trash.shelf_key(deletion, entry["step"]), links.convert(old["run_id"], entry))
    trash.store(records, deletion)


def _tags_set_by_save_tokens(records: Records) -> dict[str, set[str]]:
    """Read from the history, by run id, which tags a `save` token was the last to set."""
    savers = {name for name, token in records.scan("setting/token/") if token["role"] == "save"}
    tags: dict[str, set[str]] = defaultdict(set)
    for _, text in records.scan_text("event/") if savers else ():
        if b'"tagged"' in text and (event := json.loads(text))["kind"] == "tagged":
            of_run = tags[event["run_id"]]
            (of_run.add if event["actor"] in savers else of_run.discard)(event["details"]["tag"])
    return tags
