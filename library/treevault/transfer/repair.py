"""Mending damaged checkpoints with the chunks of a copy."""

from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace

from treevault.transfer.reader import Reader
from treevault.transfer.resend import resend
from treevault_schemas.errors import Conflict, Damaged, NotFound
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.runs.listing import Search
from treevault_schemas.runs.refs import Ref, parse_ref
from treevault_schemas.runs.reports import Verified
from treevault_schemas.store import Store


def repair(store: Store, backup: Store, full: bool, compress: bool) -> Verified:
    """Verify, mend each checkpoint whose bytes the backup has, and report the damage left."""
    before = store.verify(full)
    if not before.damage:
        return before
    copies = backup.find(Search())
    for damage in before.damage:
        with suppress(Damaged, Conflict, NotFound):  # The second look reports what is left.
            _mend(store, store.checkpoint(parse_ref(damage.ref)), backup, copies, compress)
    after = store.verify(full)
    left = {damage.ref for damage in after.damage}
    return replace(after, repaired=tuple(d.ref for d in before.damage if d.ref not in left))


def _mend(
    store: Store, target: Checkpoint, backup: Store, copies: list[Checkpoint], compress: bool
) -> None:
    """Commit the checkpoint again with sound chunks. That changes no label and no content."""
    commit = Commit(target.run, target.step, target.metrics, target.meta, original=target)
    commit = replace(commit, replaces=target.id)  # A step that was deleted meanwhile stays so.
    runs = {target.run, *(parse_ref(ref).run for ref in (*target.parents, *target.descent))}
    runs |= {copy.run for copy in copies if copy.id == target.id}
    # A checkpoint that was never copied still shares chunks with its neighbours and ancestors.
    related = sorted(
        (copy for copy in copies if copy.run in runs),
        key=lambda c: (c.id != target.id, c.ref != target.ref, abs(c.step - target.step)),
    )
    try:
        reader = Reader(store, Ref(target.run, target.step))
    except Damaged:
        if not related or (related[0].id != target.id and related[0].ref != target.ref):
            raise
        reader = Reader(backup, Ref(related[0].run, related[0].step))
    with reader, closing(_readers(backup, related)) as spares:
        resend(reader, store, commit, compress, spares)


def _readers(store: Store, checkpoints: list[Checkpoint]) -> Generator[Reader, None, None]:
    for checkpoint in checkpoints:
        with (
            suppress(Damaged, NotFound),
            Reader(store, Ref(checkpoint.run, checkpoint.step)) as reader,
        ):
            yield reader
