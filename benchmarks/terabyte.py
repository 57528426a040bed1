"""What rank 0 and the repository do to commit 1 TiB from 1,024 ranks, and a rank to load it.

The ranks' messages, the merge, the manifest, the packs' indexes and the commit are real. The chunks
are not: their hashes are made up, and their packs are sparse files. What each rank does for itself,
side by side with the others, is not timed, and neither is the network between them.
"""

import json
import threading
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from treevault_storage.packs.writing import PACK_SIZE

import treevault
from benchmarks.measure import Report, fresh, seconds
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live
from treevault.saving.collective import Rank
from treevault.saving.plan import Listing
from treevault.saving.prepare import Prepared
from treevault.transfer.cycle_collector import collector_paused
from treevault.transfer.plan import Target, steps
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Chunk, Piece, hash_of
from treevault_schemas.limits import TiB
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Form, Sharded
from treevault_schemas.tree.nodes import DICT, Node
from treevault_storage.layout import pack_key
from treevault_storage.packs.index import Index, encode_index

RANKS = 1024
_ZEROS = memoryview(bytes(CHUNK_SIZE))
_TABLE = "Committing 1 TiB from 1,024 ranks"


def terabyte(report: Report, folder: Path) -> None:
    for arrays, target in ((256, 2), (1024, 5)):
        for stages in (1, 16):
            name = f"{TiB // RANKS // arrays >> 20} MiB shards" + ", 16 stages" * (stages > 1)
            job = Job(fresh(folder / "terabyte"), arrays, stages)
            first, later = job.save(), job.save()
            figures = {
                "first save": f"{first.seconds:.1f} s",
                "later save": f"{later.seconds:.1f} s",
                "read the manifest, on each rank": f"{job.read():.2f} s",
                "messages to rank 0, before compression": f"{later.messages / 1e6:.0f} MB",
            }
            report.add(_TABLE, name, figures)
            report.at_most(f"1 TiB in {name}: rank 0's seconds", later.seconds, target)


@dataclass
class Job:
    """Each rank holds 1 GiB as shards of `arrays` arrays, which only its pipeline stage has."""

    root: Path
    arrays: int
    stages: int
    ranks: int = RANKS

    def save(self) -> SimpleNamespace:
        upload, later = uuid.uuid4().hex, []
        with treevault.open(self.root) as vault, ExitStack() as exits, collector_paused():
            writer = partial(Writer, vault.store, upload, run="run")
            ranks = [
                Rank(self._prepared(number), Commit("run"), partial(writer, part=number), exits)
                for number in range(self.ranks)
            ]
            announced = [json.dumps(rank.announce()) for rank in ranks]
            host, orders = ranks[0], []
            time = seconds(lambda: orders.extend(host.arrange(map(json.loads, announced))))
            time += seconds(lambda: list(map(json.dumps, orders)))
            for number, (rank, (_, *own)) in enumerate(zip(ranks, orders, strict=True)):
                packs = _SparsePacks(self.root, upload)
                with patch.object(vault.store, "join", lambda *_, **__: packs):  # noqa: B023
                    guest = Rank(rank._prepared, Commit("run"), partial(writer, part=number), exits)
                    guest.announce()
                    later.append(json.dumps(guest.write({}, *own)))
            time += seconds(lambda: host.commit(map(json.loads, later)))
        return SimpleNamespace(seconds=time, messages=sum(map(len, announced + later)))

    def read(self) -> float:
        """The time until a rank knows where each of its shards is."""
        size, sink = TiB // RANKS // self.arrays, SimpleNamespace()

        def read() -> None:
            with treevault.open(self.root) as vault, collector_paused():
                arrays = vault.store.manifest(Ref("run")).content.arrays[: self.arrays]
                own = (range(1, 2), range(size))
                found = [step for a in arrays for step in steps(Target(a, sink, own))]
            assert len(found) == self.arrays

        return seconds(read)

    def _prepared(self, rank: int) -> Prepared:
        size, width = TiB // RANKS // self.arrays, self.ranks // self.stages
        stage, row = divmod(rank, width)
        form, first = Form("uint8", (width, size), "torch"), stage * self.arrays
        names = {Live(form, None, None): f"layers.{first + n:05}.w" for n in range(self.arrays)}
        shard = (row, 0), (1, size), Source((_ZEROS[:size],), borrowed=True)
        shards = Shards(Sharded((), (("data", width),), (("data",),)), [shard])
        flat = Flat(Node(DICT, list(names), list(names.values())), arrays=list(names))
        listing = Listing({live: [f"[{name!r}]"] for live, name in names.items()})
        return Prepared(flat, dict.fromkeys(names, shards), listing=listing)


class _SparsePacks:
    """A rank's share of an upload, which writes the index of each pack and none of its chunks."""

    batch_bytes = 16 * PACK_SIZE

    def __init__(self, root: Path, upload: str) -> None:
        self._root, self._upload = root, upload
        self._packs: list[list[Chunk]] = []
        self._lock = threading.Lock()

    def put(self, pieces: Sequence[Piece]) -> list[Chunk]:
        with self._lock:
            return [self._append(len(piece.data)) for piece in pieces]

    def flush(self) -> None:
        while self._packs:
            chunks = self._packs.pop()
            pack, size = chunks[0].pack, sum(chunk.size for chunk in chunks)
            path = self._root / pack_key(pack)
            path.parent.mkdir(exist_ok=True)
            with path.open("wb") as file:
                file.seek(size)
                file.write(encode_index(pack, Index(chunks, [0, size])))

    def findings(self) -> dict:
        return {}

    def close(self) -> None:
        pass

    def _append(self, size: int) -> Chunk:
        last = self._packs[-1][-1] if self._packs else None
        if last and last.offset + last.size < PACK_SIZE:
            pack, offset = last.pack, last.offset + last.size
        else:
            pack, offset = self._upload + uuid.uuid4().hex[16:], 0
            self._packs.append([])
        self._packs[-1].append(Chunk(hash_of(f"{pack}{offset}".encode()), size, pack, offset, size))
        return self._packs[-1][-1]
