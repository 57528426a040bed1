"""What rank 0 and the repository do to commit 1 TiB from 1,024 ranks, and a rank to load it.

The ranks' messages, the merge, the manifest, the packs' indexes and the commit are real. The chunks
are not: their hashes are made up, and their packs are sparse files. What each rank does for itself,
side by side with the others, is not timed, and neither is the network between them.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from benchmarks.measure import Report, fresh, seconds
from benchmarks.memory import peak_growth
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Flat, Live
from treevault.saving.merge import encode_written
from treevault.saving.prepare import Prepared
from treevault.saving.save import Rank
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
from treevault_storage.packs.writing import PACK_SIZE
from treevault_storage.repository import Repository

RANKS = 1024
_ZEROS = memoryview(bytes(CHUNK_SIZE))
_TABLE = "Committing 1 TiB from 1,024 ranks"
_OWN_BENCHMARK = """
import json, pathlib, benchmarks.measure, benchmarks.terabyte
benchmarks.terabyte.terabyte(report := benchmarks.measure.Report(), pathlib.Path("data"), 1)
print(json.dumps(report.tables))
"""


def terabyte(report: Report, folder: Path, against: str | None = None) -> None:
    """`against` is a git revision of format 1, whose own benchmark takes ten minutes."""
    before = _format_1(against, folder / "before") if against else []
    for arrays, old in zip_longest((256, 1024), before):
        root, shard = fresh(folder / "terabyte"), f"{TiB // RANKS // arrays >> 20} MiB shards"
        with Repository(root) as repository:
            first, later = (_save(repository, root, arrays) for _ in range(2))
            read = _read(repository, root, arrays)
        figures = {
            "first save: catalog, merge and commit": f"{first.seconds:.1f} s",
            "next save, which offers each rank its chunks": f"{later.seconds:.1f} s",
            "read the manifest, on each rank": f"{read:.2f} s",
            "messages to rank 0, before compression": f"{later.messages / 1e6:.0f} MB",
            "memory for merge and commit": f"{first.memory / 1e6:.0f} MB",
        }
        report.add(_TABLE, f"{arrays:,} arrays, {shard}", figures)
        if old:
            *commit_before, read_before = old
            faster = sum(commit_before) / max(first.seconds, later.seconds)
            report.at_least(f"1 TiB in {shard}: commit, times faster", faster, 10)
            report.at_least(
                f"1 TiB in {shard}: a rank's read, times faster", read_before / read, 20
            )


def _format_1(revision: str, folder: Path) -> list[list[float]]:
    """For each size of shard, the seconds for its catalog rows, merge, commit and read."""
    archive = subprocess.check_output(["git", "archive", revision], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    output = subprocess.check_output(
        [sys.executable, "-c", _OWN_BENCHMARK],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": "app:library:storage:schemas"},
    )
    times = [row for row in json.loads(output)[_TABLE].values() if max(row.values()).endswith(" s")]
    return [[float(row[column][:-2]) for row in times] for column in times[0]]


def _save(repository: Repository, root: Path, arrays: int) -> SimpleNamespace:
    upload, found = uuid.uuid4().hex, []

    def rank(number: int, exits: ExitStack) -> Rank:
        writer = partial(Writer, repository, upload, run="run", part=number)
        return Rank(_prepared(number, arrays), Commit("run"), writer, exits)

    def write(number: int, rank: Rank, invitation: object) -> object:
        packs = _SparsePacks(root, upload)
        with patch.object(repository, "join", lambda *_, **__: packs):
            written = rank.write(invitation, [])
        return json.dumps(encode_written(written, [])) if number else written

    with ExitStack() as exits, collector_paused():
        host = rank(0, exits)
        announced = [json.dumps(rank(number, exits).announce()) for number in range(1, RANKS)]
        own = host.announce()

        def arrange() -> None:
            orders = host.arrange(iter([own, *map(json.loads, announced)]))
            found.extend(map(json.dumps, orders))

        time = seconds(arrange)
        with patch.object(host._writer, "_put", (packs := _SparsePacks(root, upload)).put):
            messages = [write(0, host, None)]
            packs.flush()
        for number in range(1, RANKS):
            with ExitStack() as own_exits:
                (guest := rank(number, own_exits)).announce()
                messages.append(write(number, guest, {}))

        def commit() -> None:
            others = map(json.loads, messages[1:])
            found.append(seconds(lambda: host.commit(chain(messages[:1], others))))

        memory = peak_growth(commit)
    size = sum(map(len, announced + messages[1:]))
    return SimpleNamespace(seconds=time + found[-1], messages=size, memory=memory)


def _read(repository: Repository, root: Path, arrays: int) -> float:
    """The time until a rank knows where each of its shards is."""
    ticket = json.dumps(repository.ticket(uuid.uuid4().hex, Ref("run")))
    rank, sink = RANKS // 2, SimpleNamespace()

    def read() -> None:
        with Repository(root, guest=True) as guest, collector_paused():
            content = guest.redeem(json.loads(ticket)).content
            own = (range(rank, rank + 1), range(TiB // RANKS // arrays))
            found = [step for a in content.arrays for step in steps(Target(a, sink, own))]
        assert len(found) == arrays

    return seconds(read)


def _prepared(rank: int, arrays: int) -> Prepared:
    size = TiB // RANKS // arrays
    layout = Sharded((), (("data", RANKS),), (("data",),))
    form = Form("uint8", (RANKS, size), "torch")
    names = {Live(form, None, None): f"layers.{number:04}.weight" for number in range(arrays)}
    source = Source((_ZEROS[:size],), borrowed=True)
    captured = {live: Shards(layout, [((rank, 0), (1, size), source)]) for live in names}
    flat = Flat(Node(DICT, list(names), list(names.values())), arrays=list(names))
    group = SimpleNamespace(rank=rank, size=RANKS)
    return Prepared(flat, group, captured, {}, {live: f"[{names[live]!r}]" for live in names})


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
