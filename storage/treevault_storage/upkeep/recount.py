"""Making records consistent again after some of the log was lost, or never existed."""

from collections import Counter

from treevault_schemas.tree.scalars import Json
from treevault_storage.layout import pack_key
from treevault_storage.packs.ranges import covers, merged, pairs
from treevault_storage.packs.uses import Pack, Stored


def recount(records: dict[str, Json]) -> None:
    """Drop the records that lack what they refer to, and count every use from the beginning."""
    manifests, runs = _under(records, "manifest/"), _under(records, "run/")
    shelves = {deletion["shelf"] for deletion in _under(records, "trash/").values()}
    entries = {key: e for key, e in records.items() if key.startswith(("step/", "trashed/"))}
    for key, entry in entries.items():
        is_stray = key.startswith("trashed/") and key[:-19] not in shelves
        if is_stray or entry["manifest"] not in manifests:
            del records[key]
    entries = {key: entry for key, entry in entries.items() if key in records}
    steps = _under(entries, "step/")
    _name_every_run(records, runs, {k[:32] for k in steps if f"step/{k[:-19]}" not in shelves})

    for run in runs.values():
        tags = run.get("tags", {}).items()
        run["tags"] = {tag: step for tag, step in tags if f"{run['id']}/{step:019}" in steps}
    filled = {key[:-19] for key in entries} - {f"step/{run['id']}/" for run in runs.values()}
    for key, deletion in _under(records, "trash/").items():
        if deletion["shelf"] not in filled:
            del records[f"trash/{key}"]

    counts = Counter(entry["manifest"] for entry in entries.values())
    packs = {id: Pack(**pack | {"uses": []}) for id, pack in _under(records, "pack/").items()}
    for id, manifest in manifests.items():
        manifest["count"] = counts[id]
        for name, ranges in Stored(**manifest).all_uses().items():
            pack = packs.setdefault(name, Pack(pack_key(name), 0, []))
            if not covers(pack.kept, ranges):
                pack.kept = merged([*pairs(pack.kept), *pairs(ranges)])
            pack.count(ranges, 1)
    records |= {f"pack/{id}": vars(pack) for id, pack in packs.items()}


def _name_every_run(records: dict[str, Json], runs: dict[str, Json], ids: set[str]) -> None:
    """Give each run that has checkpoints exactly one name."""
    names: dict[str, str] = {}
    for name, run in sorted(runs.items(), key=lambda item: item[1].get("last_event", 0)):
        if earlier := names.get(run["id"]):
            del runs[earlier], records[f"run/{earlier}"]
        names[run["id"]] = name
    for id in ids - names.keys():
        records[f"run/recovered-{id}"] = runs[f"recovered-{id}"] = {"id": id}


def _under(records: dict[str, Json], prefix: str) -> dict[str, Json]:
    return {key[len(prefix) :]: value for key, value in records.items() if key.startswith(prefix)}
