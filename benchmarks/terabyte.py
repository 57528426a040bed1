"""What rank 0 and the repository do to commit 1 TiB from 1,024 ranks.

The records, the merge, the manifest, the catalog rows and the commit are real. The blobs' bytes are
not written: their rows are entered as if they had been.
"""

import json
import uuid
from pathlib import Path

from benchmarks.measure import Report, fresh, seconds
from benchmarks.memory import peak_growth
from treevault.saving.merge import merge
from treevault_schemas.arrays import Array, Form, Shard, Sharded
from treevault_schemas.checkpoints import Commit
from treevault_schemas.chunks import Blob, hash_of
from treevault_schemas.content import Content, decode_content, encode_content
from treevault_schemas.limits import TiB
from treevault_schemas.nodes import DICT, Node
from treevault_schemas.refs import Ref
from treevault_storage import claims
from treevault_storage.repository import Repository

RANKS = 1024


def part_of(rank: int, leaves: int) -> Content:
    size = TiB // RANKS // leaves
    form = Form("uint8", (RANKS, size), "torch")
    blobs = [Blob(hash_of(f"{rank} {leaf}".encode()), size) for leaf in range(leaves)]
    layout = ((("data", RANKS),), (("data",),))
    arrays = [
        Array(form, Sharded((Shard((rank, 0), (1, size), (blob,)),), *layout)) for blob in blobs
    ]
    return Content(Node(DICT, arrays, [f"layers.{leaf}.weight" for leaf in range(leaves)]))


def terabyte(report: Report, folder: Path, rounds: int) -> None:
    for leaves in (256, 1024):
        with Repository(fresh(folder / "terabyte")) as repository:
            report.add(
                "Committing 1 TiB from 1,024 ranks",
                f"{leaves:,} arrays, {leaves * RANKS:,} blobs",
                _once(repository, folder / "terabyte", leaves),
            )


def _once(repository: Repository, root: Path, leaves: int) -> dict[str, str]:
    upload, messages, times, merged = uuid.uuid4().hex, [], {"catalog rows for all blobs": 0.0}, []
    for rank in range(RANKS):
        part = part_of(rank, leaves)
        messages.append(json.dumps(encode_content(part)))

        def record(tx, blobs=part.blobs) -> None:
            claims.record_written(
                tx, upload, {blob: blob.size for blob in blobs}, claims.claim(tx, upload, blobs, 0)
            )

        times["catalog rows for all blobs"] += seconds(
            lambda: repository._catalog.write(record), collect=False
        )

    def finish() -> None:
        parts = (decode_content(json.loads(message), partial=True) for message in messages)
        times["merge on rank 0"] = seconds(lambda: merged.append(merge(parts, [])))
        times["commit"] = seconds(lambda: repository.commit(upload, Commit("run"), merged.pop()))

    memory = peak_growth(finish)
    times["read the manifest, on each rank"] = seconds(lambda: repository.manifest(Ref("run")))
    sizes = {
        "records sent to rank 0": sum(map(len, messages)),
        "manifest": next(root.glob("manifests/*")).stat().st_size,
        "memory for merge and commit": memory,
    }
    return {name: f"{time:.1f} s" for name, time in times.items()} | {
        name: f"{size / 1e6:.0f} MB" for name, size in sizes.items()
    }
