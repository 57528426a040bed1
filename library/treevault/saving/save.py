"""One save: what the caller's thread has to do, and the rest, which may run in another.

Each rank stores its own shards under one upload. Rank 0 gathers the records, never the bytes, and
commits. A tree that one process holds whole is saved by a group of one.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live, flatten
from treevault.objects.job import current_group
from treevault.ranks.group import ALONE, PLAIN, AsJson, Group
from treevault.saving.capture import Captured, capture_all, content_of, is_spread, write_array
from treevault.saving.merge import merge
from treevault.transfer.files import GivenFiles, Listed, list_files, read_now, write_files
from treevault.transfer.progress import progress
from treevault.transfer.writer import Writer
from treevault_schemas.checkpoints import Checkpoint, Commit, decode_checkpoint, encode_checkpoint
from treevault_schemas.content import Content, decode_content, encode_content
from treevault_schemas.errors import InvalidInput, TreeMismatch
from treevault_schemas.scalars import Json
from treevault_schemas.store import Store

PART: AsJson[Content] = AsJson(encode_content, partial(decode_content, partial=True))
_CHECKPOINT: AsJson[Checkpoint] = AsJson(encode_checkpoint, decode_checkpoint)


@dataclass
class Prepared:
    flat: Flat
    captured: Mapping[Live, Captured]
    files: Listed
    group: Group
    refusal: InvalidInput | None
    """Why this rank cannot save, which the other ranks have to hear too."""


def prepare(
    tree: Any, files: GivenFiles | None, rank_timeout: float, *, read_files: bool = False
) -> Prepared:
    """Only rank 0 looks at `files`. With `read_files`, it takes them into memory now."""
    flat = flatten(tree)
    group = current_group(rank_timeout)
    if group.size > 1 and not (flat.per_rank or any(map(is_spread, flat.arrays))):
        group = ALONE
    captured = capture_all(flat)
    try:
        flat.refuse_faults()
        listed = list_files(None if group.rank else files)
        return Prepared(flat, captured, read_now(listed) if read_files else listed, group, None)
    except InvalidInput as refusal:
        if group.size == 1:
            raise
        return Prepared(flat, {}, {}, group, refusal)


def save(
    store: Store, prepared: Prepared, commit: Commit, compress: bool, repeats: bool = False
) -> Checkpoint:
    flat, group = prepared.flat, prepared.group

    def intent() -> Json:
        if prepared.refusal:
            raise prepared.refusal
        return [commit.run, commit.step, flat.per_rank]

    with group.meet(commit.run, commit.step) as upload, ExitStack() as exits:
        group.exchange(intent, _check_intents, PLAIN, PLAIN)
        advance = None
        if group.size == 1:  # Several bars would draw over each other.
            total = sum(live.form.nbytes for live in flat.arrays)
            advance = exits.enter_context(progress(f"saving {commit.run}", total))
        writer = exits.enter_context(
            Writer(
                store, upload, run=commit.run, repeats=repeats, compress=compress, progress=advance
            )
        )
        return group.exchange(
            partial(_write_part, writer, prepared),
            lambda parts: writer.commit(commit, merge(parts, flat.per_rank)),
            PART,
            _CHECKPOINT,
        )


def _write_part(writer: Writer, prepared: Prepared) -> Content:
    with ExitStack() as exits:
        # Rank 0 stores what all ranks hold. The others hash it, to prove that they agree.
        common = writer
        if prepared.group.rank:
            common = exits.enter_context(Writer(writer.store, hash_only=True))
        arrays = {
            live: write_array(
                writer if live.per_rank or isinstance(held, Shards) else common, live, held
            )
            for live, held in prepared.captured.items()
        }
        files = write_files(writer, prepared.files)
        if prepared.group.size > 1:  # A writer that is alone sends a small save with its commit.
            writer.flush()
            common.flush()
    return replace(content_of(prepared.flat, arrays), files=files)


def _check_intents(intents: Iterator[Json]) -> None:
    first = next(intents)
    for rank, intent in enumerate(intents, 1):
        for what, ours, theirs in zip(
            ("run", "step", "per-rank paths"), first, intent, strict=True
        ):
            if theirs != ours:
                raise TreeMismatch(
                    f"the ranks disagree on the {what}: "
                    f"rank 0 has {ours!r}, rank {rank} has {theirs!r}"
                )
