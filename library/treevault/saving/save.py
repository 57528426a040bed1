"""One save, in two rounds. A tree that one process holds whole is saved by a group of one.

First the ranks say which shards they hold, and rank 0 answers who stores which and invites them to
its upload. Then each stores its own, and rank 0 commits what they report. No bytes pass through it.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live
from treevault.ranks.group import PLAIN, AsJson
from treevault.saving.capture import content_of, write_array
from treevault.saving.layouts import Held, lay_out
from treevault.saving.merge import DISAGREE, Written, encode_written, merge
from treevault.saving.prepare import Prepared
from treevault.transfer.files import write_files
from treevault.transfer.parts import probes, store_parts
from treevault.transfer.progress import progress
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.errors import TreeMismatch
from treevault_schemas.json.dataclasses import decode, encode
from treevault_schemas.manifest.parts import Layout, digest_of, encode_part
from treevault_schemas.runs.checkpoints import Checkpoint, Commit
from treevault_schemas.store import Store
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.scalars import Json

_CHECKPOINT: AsJson[Checkpoint] = AsJson(encode, partial(decode, Checkpoint))


def save(
    store: Store, prepared: Prepared, commit: Commit, compress: bool, repeats: bool = False
) -> Checkpoint:
    group = prepared.group
    with group.meet(commit.run, commit.step) as upload, ExitStack() as exits:
        advance = None
        if group.size == 1:  # Several bars would draw over each other.
            total = sum(live.form.nbytes for live in prepared.flat.arrays)
            advance = exits.enter_context(progress(f"saving {commit.run}", total))
        writer = partial(
            Writer,
            store,
            upload,
            run=commit.run,
            repeats=repeats,
            compress=compress,
            progress=advance,
            part=group.rank if group.size > 1 else None,
        )
        rank = Rank(prepared, commit, writer, exits)
        orders = group.deal(rank.announce, rank.arrange)
        written = AsJson(partial(encode_written, per_rank=prepared.flat.per_rank), PLAIN.decode)
        return group.exchange(partial(rank.write, *orders), rank.commit, written, _CHECKPOINT)


class Rank:
    """One process's steps, in their order. `arrange` and `commit` are for rank 0 alone."""

    def __init__(
        self, prepared: Prepared, commit: Commit, writer: partial[Writer], exits: ExitStack
    ) -> None:
        self._prepared, self._commit = prepared, commit
        self._new_writer, self._exits = writer, exits
        self._forms: list[Form] = []
        self._sources: list[Source] = []
        """The forms and the bytes of this rank's shards of the arrays that span processes."""
        self._layouts: list[Layout] = []
        self._arrays: dict[Live, Array] = {}

    def announce(self) -> Json:
        prepared = self._prepared
        if prepared.refusal:
            raise prepared.refusal
        boxes = []
        for live in prepared.spread:
            shards = prepared.captured[live]
            assert isinstance(shards, Shards)
            held = sorted(shards.held, key=lambda shard: shard[:2])
            boxes.append([shard[:2] for shard in held])
            self._forms += [Form(live.form.dtype, shape) for _, shape, _ in held]
            self._sources += [source for _, _, source in held]
            self._arrays[live] = Array(live.form, shards.layout)
        self._held = Held.of(boxes)
        forms = json.dumps({path: str(live.form) for live, path in prepared.spread.items()})
        return [[self._commit.run, self._commit.step, prepared.flat.per_rank], forms, self._held]

    def arrange(self, announced: Iterator[Json]) -> list[Json]:
        """Decide who stores which shard. Returns the arguments of each rank's `write`."""
        ranks = list(announced)
        for rank, (intent, forms, _) in enumerate(ranks):
            _check_intent(ranks[0][0], intent, rank)
            _check_forms(ranks[0][1], forms, rank)
        shapes = [(path, live.form.shape) for live, path in self._prepared.spread.items()]
        self._layouts, twins = lay_out(shapes, [Held(*held) for _, _, held in ranks])
        self._writer = self._exits.enter_context(self._new_writer())
        sample = probes(self._sources, [form.nbytes for form in self._forms])
        invitations = self._writer.invite(len(ranks), sample)
        return [[i, list(own.items())] for i, own in zip(invitations, twins, strict=True)]

    def write(self, invitation: Json, twins: Json) -> Written:
        prepared, guest = self._prepared, self._prepared.group.rank > 0
        if guest:
            self._writer = self._exits.enter_context(self._new_writer(invitation=invitation))
        # What a lower rank stores is only hashed here, to prove that the two agree.
        writer = common = copies = self._writer
        if guest:
            common, copies = (self._exits.enter_context(writer.hasher()) for _ in range(2))
        own, twinned = [], []
        for number, shards in enumerate(self._shards(dict(twins))):
            for start, form, source, place, stores in shards:
                shard = (writer if stores else copies).array(form, source, start)
                own += [shard] if stores else []
                twinned += [] if place is None else [(number, place, shard)]
        for live in prepared.captured:
            if live not in prepared.spread:
                to = writer if live.per_rank else common
                self._arrays[live] = write_array(to, live, prepared.captured[live])
        files = write_files(writer, prepared.files)
        # A writer that is alone sends a small save with its commit.
        for each in {writer, common, copies} if prepared.group.size > 1 else ():
            each.flush()
        return Written(
            replace(content_of(prepared.flat, self._arrays), files=files),
            encode_part([chunk for shard in own for chunk in shard.chunks()]),
            [(number, place, digest_of(shard.chunks())) for number, place, shard in twinned],
            writer.findings(),
        )

    def commit(self, written: Iterator[Json]) -> Checkpoint:
        spread = self._prepared.spread
        placed = list(zip(spread.values(), self._layouts, strict=True))
        content, parts, findings = merge(
            next(written), written, self._prepared.flat.per_rank, placed
        )
        self._writer.hear(findings)
        store_parts(self._writer, parts, [self._arrays[live] for live in spread], self._layouts)
        return self._writer.commit(self._commit, content)

    def _shards(self, twins: dict[int, Json]) -> Iterator[list[Json]]:
        """Yield each array's shards, with their places among twins and whether to store them."""
        shards = zip(self._forms, self._sources, strict=True)
        for number, choice in enumerate(self._held.chosen):
            boxes = self._held.choices[choice]
            roles = twins.get(number, [(None, True)] * len(boxes))
            yield [(box[0], *next(shards), *role) for box, role in zip(boxes, roles, strict=True)]


def _check_intent(ours: Json, theirs: Json, rank: int) -> None:
    for what, first, other in zip(("run", "step", "per-rank paths"), ours, theirs, strict=True):
        if first != other:
            raise TreeMismatch(
                f"the ranks disagree on the {what}: rank 0 has {first!r}, rank {rank} has {other!r}"
            )


def _check_forms(ours: str, theirs: str, rank: int) -> None:
    if ours != theirs:
        first, other = json.loads(ours), json.loads(theirs)
        shown = {
            path: [
                f"a sharded {forms[path]}" if path in forms else "none" for forms in (first, other)
            ]
            for path in sorted(first | other)
        }
        faults = [
            (p, f"rank 0 has {a}, rank {rank} has {b}") for p, (a, b) in shown.items() if a != b
        ]
        raise TreeMismatch.at_each(DISAGREE, faults)
