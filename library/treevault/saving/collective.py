"""A save by the ranks of a group, in two rounds. No array's bytes pass through rank 0.

First the ranks list what they hold, and rank 0 answers who stores what and invites them to its
upload. Then each rank stores its share, and rank 0 commits the union of what they report.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live
from treevault.ranks.meeting import Ranks
from treevault.ranks.messages import PLAIN, AsJson
from treevault.saving.assignment import Announcement, Listing, Orders, Plan
from treevault.saving.capture import content_of, write_array
from treevault.saving.labels import labels_of, with_labels
from treevault.saving.merge import Report, merge
from treevault.saving.prepare import Prepared
from treevault.saving.shard_owners import Held
from treevault.transfer.files import write_files
from treevault.transfer.write_parts import write_part
from treevault.transfer.writer import Writer
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.content import Content, dumps, encode_content
from treevault_schemas.manifest.parts import digest_of
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import LIST, Node
from treevault_schemas.tree.paths import select
from treevault_schemas.tree.scalars import Json

_CHECKPOINT: AsJson[Checkpoint] = AsJson(encode, partial(decode, Checkpoint))


def save_together(
    ranks: Ranks, prepared: Prepared, commit: Commit, new_writer: partial[Writer]
) -> Checkpoint:
    with ranks.meet(commit.run, commit.step) as upload, ExitStack() as exits:
        rank = Rank(prepared, commit, partial(new_writer, upload, part=ranks.rank), exits)
        orders = ranks.deal(rank.announce, rank.arrange)
        return ranks.exchange(partial(rank.write, *orders), rank.commit, PLAIN, _CHECKPOINT)


class Rank:
    """One process's steps, in their order. Only rank 0 runs `arrange` and `commit`."""

    def __init__(
        self, prepared: Prepared, commit: Commit, new_writer: partial[Writer], exits: ExitStack
    ) -> None:
        self._prepared, self._listing = prepared, prepared.listing or Listing()
        self._commit, self._exits = commit, exits
        self._open: Callable[..., Writer] = lambda **how: exits.enter_context(new_writer(**how))
        self._hasher = exits.enter_context(Writer.hasher(new_writer.args[0]))
        self._plan: Plan | None = None
        self._per_rank = sorted(
            prepared.flat.per_rank
        )  # The ranks may order their keys differently.
        self._shards: dict[Live, Shards] = {}

    def announce(self) -> Json:
        if self._prepared.refusal:
            raise self._prepared.refusal
        for live in self._listing.sharded:
            shards = self._prepared.captured[live]
            assert isinstance(shards, Shards)
            self._shards[live] = shards._replace(held=sorted(shards.held, key=lambda s: s[:2]))
        held = Held.of([shard[:2] for shard in own.held] for own in self._shards.values())
        buffers = [self._write_array(self._hasher, live) for live in self._listing.buffer]
        self._hasher.drain()
        digests = [digest_of(buffer.chunks()) for buffer in buffers]
        arguments = self._prepared.dtype, self._prepared.has_files, labels_of(self._commit)
        return Announcement(self._per_rank, self._listing.text(), held, digests, *arguments)

    def arrange(self, announcements: Iterator[Json]) -> list[Json]:
        """Decide who stores what. Returns the arguments of each rank's `write`."""
        self._plan = Plan(announcements)
        self._writer = self._open()
        invitations = self._writer.invite(len(self._plan.orders))
        return [[one, *orders] for one, orders in zip(invitations, self._plan.orders, strict=True)]

    def write(self, invitation: Json, *fields: Json) -> Json:
        prepared, listing, orders = self._prepared, self._listing, Orders(*fields)
        if self._plan is None:
            self._writer = self._open(invitation=invitation)
        writer = self._writer
        stored, twins = self._write_shards(dict(orders.twins))
        whole, buffers = list(listing.whole), list(listing.buffer)
        hashed = set(whole) - {whole[index] for index in orders.whole}
        arrays = {live: Array(live.form, shards.layout) for live, shards in self._shards.items()}
        arrays |= {live: Array(live.form, Sharded(())) for live in buffers}
        for live in prepared.flat.arrays:
            if live not in arrays:
                arrays[live] = self._write_array(self._hasher if live in hashed else writer, live)
        own_buffers = [self._write_array(writer, buffers[index]) for index in orders.buffers]
        content = replace(
            content_of(prepared.flat, arrays), files=write_files(writer, prepared.files)
        )
        self._hasher.drain()
        part = write_part(writer, stored)
        writer.flush()

        items = [select(content.tree, path).children.pop() for path in self._per_rank]
        own = Content(Node(LIST, [Node(LIST, items), Node(LIST, own_buffers)]), content.types)
        return Report(
            dumps(encode_content(content)).decode(),
            encode_content(own) if items or own_buffers else None,
            part,
            [digest_of(shard.chunks()) for shard in twins],
            writer.findings(),
        )

    def commit(self, reports: Iterator[Json]) -> Checkpoint:
        assert self._plan
        content, findings = merge(self._plan, reports, self._writer.store.fetch)
        self._writer.hear(findings)
        return self._writer.commit(with_labels(self._commit, self._plan.labels), content)

    def _write_array(self, writer: Writer, live: Live) -> Array:
        return write_array(writer, live, self._prepared.captured[live])

    def _write_shards(self, twins: dict[int, Json]) -> tuple[list[Array], list[Array]]:
        """Return the shards that this rank stores, and those that another rank may hold too."""
        stored, twinned = [], []
        for index, (live, shards) in enumerate(self._shards.items()):
            roles = twins.get(index, [(None, True)] * len(shards.held))
            for (start, shape, source), (place, stores) in zip(shards.held, roles, strict=True):
                writer = self._writer if stores else self._hasher
                shard = writer.array(Form(live.form.dtype, shape), source, start)
                stored += [shard] if stores else []
                twinned += [] if place is None else [shard]
        return stored, twinned
