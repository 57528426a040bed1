"""One save: what the caller's thread has to do, and the rest, which may run in another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treevault.objects.flatten import Flat, Live, flatten
from treevault.ranks.group import Group
from treevault.saving.capture import Captured, capture_all, content_of, write_array
from treevault.saving.collective import group_for, save_together
from treevault.transfer.files import Listed, write_files
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.checkpoints import Checkpoint, Commit
from treevault_schemas.store import Store


@dataclass
class Prepared:
    flat: Flat
    captured: Mapping[Live, Captured]
    group: Group | None
    """The processes that have to take part, if it is more than this one."""
    files: Listed


def prepare(tree: Any, files: Listed, rank_timeout: float) -> Prepared:
    flat = flatten(tree)
    group = group_for(flat, rank_timeout)
    if group:
        group.join()
    captured = capture_all(flat)
    if group is None:  # In a group, the other ranks have to hear of the faults.
        flat.refuse_faults()
    return Prepared(flat, captured, group, files)


def save(store: Store, prepared: Prepared, commit: Commit, compress: bool) -> Checkpoint:
    flat, captured = prepared.flat, prepared.captured
    if prepared.group:
        return save_together(store, prepared.group, flat, captured, commit, compress)
    with (
        progress(f"saving {commit.run}", sum(live.form.nbytes for live in flat.arrays)) as advance,
        Writer(store, compress=compress, progress=advance) as writer,
    ):
        arrays = {live: write_array(writer, live, source) for live, source in captured.items()}
        files = write_files(writer, prepared.files)
        return writer.commit(commit, replace(content_of(flat, arrays), files=files))
