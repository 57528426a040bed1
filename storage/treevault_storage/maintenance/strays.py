"""Strays: files of packs that no record names.

Most are left by an upload that failed, and its hold or its receipt shows that. Only those are
removed. A stray that nothing explains may belong to a checkpoint whose entry was lost, or that was
saved in another copy of the vault, so it is kept, and `verify` names it.
"""

import re
from collections.abc import Callable, Collection
from functools import partial

from treevault_schemas.store import HOLD_SECONDS
from treevault_storage.backends.directory import SCRATCH
from treevault_storage.clock import SECOND
from treevault_storage.layout import PACK_FOLDERS, PACKS, our_keys, pack_in, writer_of
from treevault_storage.log import receipts
from treevault_storage.log.commit import Log, Need
from treevault_storage.log.records import Records
from treevault_storage.packs import holds
from treevault_storage.packs.integrity import ABANDONED, DEAD
from treevault_storage.packs.usage import get_pack

_TEMPORARY = re.compile(rf"{SCRATCH}/[0-9a-f]{{32}}")


def give_up_strays(log: Log, now: Callable[[], int], thorough: bool) -> list[str]:
    """Mark the strays of the uploads that are over. Returns the files of the holds that are over.

    Remove those after the strays. Unless `thorough`, packs are listed only if an upload is over.
    """
    found = holds.survey(log.backend)
    over = {id: hold for id, hold in found.items() if not hold.is_live(now())}
    uploads = {id for id, hold in over.items() if hold.values("writes", "ended")}
    expired = {id for id in uploads if not over[id].values("ended")}
    if uploads or thorough:
        strays = _strays(log)
        # An upload may have begun, or begun again, while the packs were listed.
        live = {id for id, hold in holds.survey(log.backend).items() if hold.is_live(now())}
        strays = [key for key in strays if writer_of(key) not in live]
        over = {id: hold for id, hold in over.items() if id not in live}
        log.change(partial(_abandon, strays=strays, over=uploads, expired=expired - live), Need.GC)
    return [key for hold in over.values() for key in hold.keys]


def unexplained(log: Log) -> list[str]:
    """List the strays that gc will never remove."""

    def find(records: Records) -> list[str]:
        return [k for k in strays if _is_stray(records, k) and not _is_explained(records, k, held)]

    # In this order: a hold is written before its packs, and removed after its entry.
    strays = _strays(log)
    held = holds.survey(log.backend) if strays else {}
    return [key for key in log.read(find) if log.backend.stat(key)]


def remove_temporary_files(log: Log, now: Callable[[], int]) -> None:
    """Remove what killed processes have left in a directory's folder for temporary files."""
    if not log.backend.remote:
        files = [item for item in log.backend.listing(SCRATCH).items() if _TEMPORARY.match(item[0])]
        log.backend.remove(
            [k for k, stat in files if stat.modified < now() - HOLD_SECONDS * SECOND]
        )


def _strays(log: Log) -> list[str]:
    files = {key for folder in PACK_FOLDERS for key in our_keys(log.backend, folder)}

    def unnamed(records: Records) -> list[str]:
        return sorted(files - {pack["file"] for _, pack in records.scan("pack/")})

    return log.read(unnamed)


def _abandon(records: Records, strays: list[str], over: set[str], expired: set[str]) -> None:
    by_upload: dict[str, list[str]] = {}
    for id in expired:
        # Its process may only be paused, and write more packs after its hold is removed.
        if not receipts.exists(records, id) and records.get(ABANDONED + id) is None:
            by_upload[id] = []
    for key in strays:
        if _is_stray(records, key) and _is_explained(records, key, over):
            by_upload.setdefault(writer_of(key), []).append(key)
            records.put(DEAD + key, True)
    for id, keys in by_upload.items():
        records.put(ABANDONED + id, sorted({*(records.get(ABANDONED + id) or ()), *keys}))


def _is_stray(records: Records, key: str) -> bool:
    packs = (get_pack(records, pack_in(key) + suffix) for suffix in ("", "z"))
    return not (records.get_text(DEAD + key) or any(pack and pack.file == key for pack in packs))


def _is_explained(records: Records, key: str, uploads: Collection[str]) -> bool:
    if key.startswith(PACKS) and get_pack(records, pack_in(key)):
        return False  # It seemed absent when the pack was mended, and may have more sound bytes.
    id = writer_of(key)
    return id in uploads or records.get(ABANDONED + id) is not None or receipts.exists(records, id)
