"""What rank 0 and the repository do to commit 1 TiB from 1,024 ranks, and a rank to load it.

The ranks' messages, the merge, the manifest with its parts, and the commit are real. The chunks are
not: their hashes are made up, and their packs are sparse files. What each rank does for itself,
side by side with the others, is not timed, and neither is the network between them.
"""

import json
import os
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import treevault
from benchmarks.measure import Report, fresh, seconds
from benchmarks.memory import peak_growth
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live
from treevault.saving.assignment import Listing
from treevault.saving.capture import content_of
from treevault.saving.collective import Rank
from treevault.saving.merge import Report as RankReport
from treevault.saving.prepare import Prepared
from treevault.transfer.plan import Target, steps
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Chunk, chunk_hash, encode_sized
from treevault_schemas.cycle_collector import collector_paused
from treevault_schemas.limits import TiB
from treevault_schemas.manifest.content import dumps, encode_content
from treevault_schemas.manifest.parts import encode_part
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Array, Form, Sharded
from treevault_schemas.tree.nodes import DICT, Node
from treevault_storage.backends.directory import Directory
from treevault_storage.layout import pack_key
from treevault_storage.packs.hints import Sample
from treevault_storage.packs.index import Index, encode_index
from treevault_storage.packs.usage import Pack
from treevault_storage.packs.writer import PACK_SIZE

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
                "memory for merge and commit": f"{first.memory / 1e6:.0f} MB",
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
        upload, times = uuid.uuid4().hex, []
        with treevault.open(self.root) as vault, ExitStack() as exits, collector_paused():
            vault.store.create()
            writer = partial(Writer, vault.store, upload, run="run", part=0)
            announced, reports = [], []
            for number in range(self.ranks):
                if (row := number % (self.ranks // self.stages)) == 0:
                    # The ranks of a stage differ only in their box and their chunks.
                    prepared = self._prepared(number)
                    first = Rank(prepared, Commit("run"), writer, exits).announce()
                    arrays = {a: Array(a.form, s.layout) for a, s in prepared.captured.items()}
                    common = dumps(encode_content(content_of(prepared.flat, arrays))).decode()
                boxes = [[((row, 0), shape)] for ((_, shape),) in first.held.choices]
                announced.append(json.dumps(first._replace(held=[boxes, first.held.chosen])))
                part, findings = self._store_share(upload)
                reports.append(json.dumps(RankReport(common, None, part, [], findings)))
            host = Rank(self._prepared(0), Commit("run"), writer, exits)

            def as_rank_0() -> None:
                times.append(seconds(lambda: json.dumps(host.arrange(map(json.loads, announced)))))
                times.append(seconds(lambda: host.commit(map(json.loads, reports))))

            memory = peak_growth(as_rank_0)
        size = sum(map(len, announced + reports))
        return SimpleNamespace(seconds=sum(times), messages=size, memory=memory)

    def _store_share(self, upload: str) -> tuple[list, dict]:
        """Write one rank's packs, and its part after them. Returns the part and the findings."""
        size, sample = TiB // RANKS // self.arrays, Sample(self.ranks)
        packs: dict[str, list[Chunk]] = {}
        for _ in range(TiB // RANKS // PACK_SIZE):
            id, offsets = upload + uuid.uuid4().hex[16:], range(0, PACK_SIZE, size)
            packs[id] = [Chunk(os.urandom(32).hex(), size, id, at, size) for at in offsets]
        text, digest = encode_part([chunk for chunks in packs.values() for chunk in chunks])
        data, id = text.encode(), upload + uuid.uuid4().hex[16:]
        packs[id] = [Chunk(chunk_hash(data), len(data), id, 0, len(data))]
        records, backend = {}, Directory(self.root, 60)
        for pack, chunks in packs.items():
            index, path = (
                Index(chunks, [0, sum(c.size for c in chunks)]),
                self.root / pack_key(pack),
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(data) if pack == id else file.seek(index.kept[-1])
                file.write(encode_index(pack, index))
            stat = backend.stat(pack_key(pack))
            records[pack] = vars(Pack.new(pack, stat, index.kept, sample.of(chunks)))
        uses = {pack: record["kept"] for pack, record in records.items()}
        return [[encode_sized(*packs[id])], digest], {"packs": records, "uses": uses}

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
