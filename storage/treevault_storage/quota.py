"""A quota bounds a repository's packs, its log and its running uploads together."""

from treevault_schemas.errors import StorageFull
from treevault_storage.log.records import Records


class OverQuota(StorageFull):
    excess = 0
    """The bytes that would have to be freed."""


def check_save(records: Records, quota: int, running: int) -> None:
    """Refuse a save if the repository, with `running` bytes of uploads, would pass its quota."""
    log = _log_bytes(records)
    if (needed := records.head.stored + log + running) > quota:
        error = OverQuota(
            f"this save would bring the project to {needed:,} bytes or more, of which {log:,} are "
            f"labels and history, and its quota is {quota:,}; "
            + "delete checkpoints, or " * (log < quota // 2)
            + "have the quota raised",
            option="quota",
        )
        error.excess = needed - quota
        raise error


def check_labels(records: Records, quota: int) -> None:
    """Refuse other changes only if the log alone passes the quota, so a full project is usable."""
    if (needed := _log_bytes(records)) > quota:
        raise StorageFull(
            f"this change would bring the project's labels and history to {needed:,} bytes, and "
            f"its quota is {quota:,}; delete checkpoints and run gc, or have the quota raised",
            option="quota",
        )


def _log_bytes(records: Records) -> int:
    return records.state.log_bytes + sum(map(len, filter(None, records.changes.values())))
