"""What the client and the server say to each other: strict JSON, and blobs in frames."""

import json
import struct
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote

import zstandard

from treevault_schemas.blobs import Blob, Buffer, Chunk, Extent
from treevault_schemas.checkpoints import Checkpoint, Commit, Damage, Run, Verified
from treevault_schemas.content import Content, decode_content, encode_content
from treevault_schemas.limits import Limits
from treevault_schemas.refs import Ref
from treevault_schemas.scalars import Json, decode_meta, encode_meta
from treevault_schemas.store import Manifest

API_HEADER = "treevault-api"
"""On every reply, so that one from a proxy or another program is never taken for ours."""
FRAMES = "application/vnd.treevault.frames"
BLOB_HEAD = struct.Struct("<32sIB")
"""Before each blob that is sent: its hash, its size, and the byte planes to compress it in."""
COMMIT_HEAD = struct.Struct("<Q")
"""Before a commit's blobs: the size of the zstd frame that holds its JSON."""
INTACT, DAMAGED = b"\x00", b"\x01"
"""Before each extent that is read. Zeros stand in for a damaged one."""
MAX_ITEMS = 4096
"""Blobs asked about, or extents read, in one request."""

# What a repository holds has passed that repository's limits, which may be above the defaults.
_STORED = Limits(depth=2**31, nodes=2**63, checkpoint_bytes=2**127)


def dumps(data: Json) -> bytes:
    return json.dumps(data, allow_nan=False, check_circular=False, separators=(",", ":")).encode()


def run_path(run: str, *rest: object) -> str:
    """
    >>> run_path("50% ü?", "tags", "a#b")
    '/v1/runs/50%25%20%C3%BC%3F/tags/a%23b'
    """
    return "/v1/runs/" + "/".join(quote(str(part), safe="") for part in (run, *rest))


def checkpoint_path(ref: Ref, *rest: str) -> str:
    return run_path(ref.run, "checkpoints", ref.at, *rest)


def blob_frames(chunks: Sequence[Chunk]) -> list[Buffer]:
    """The callers' own buffers, each behind its head."""
    frames: list[Buffer] = []
    for blob, data, planes in chunks:
        frames += [BLOB_HEAD.pack(bytes.fromhex(blob.hash), len(data), planes), data]
    return frames


def commit_frame(commit: Commit, content: Content) -> bytes:
    document = {
        "run": commit.run,
        "step": commit.step,
        "metrics": encode_meta(dict(commit.metrics)),
        "meta": encode_meta(commit.meta),
        "tags": commit.tags,
        "overwrite": commit.overwrite,
        "force": commit.force,
        "content": encode_content(content),
    }
    packed = zstandard.compress(dumps(document), 1)
    return COMMIT_HEAD.pack(len(packed)) + packed


def encode_extent(extent: Extent) -> Json:
    return [*extent.blob, extent.offset, extent.size, extent.hash]


def decode_blobs(data: Json) -> list[Blob]:
    return [Blob(*row) for row in data["blobs"]]


def encode_checkpoint(checkpoint: Checkpoint) -> dict[str, Json]:
    return {
        "ref": checkpoint.ref,
        "run": checkpoint.run,
        "step": checkpoint.step,
        "tags": list(checkpoint.tags),
        "metrics": encode_meta(dict(checkpoint.metrics)),
        "meta": encode_meta(dict(checkpoint.meta)),
        "created": checkpoint.created.isoformat(),
        "nbytes": checkpoint.nbytes,
        "new_bytes": checkpoint.new_bytes,
        "id": checkpoint.id,
    }


def decode_checkpoint(data: Json) -> Checkpoint:
    return Checkpoint(
        run=data["run"],
        step=data["step"],
        tags=tuple(data["tags"]),
        metrics=decode_meta(data["metrics"]),
        meta=decode_meta(data["meta"]),
        created=datetime.fromisoformat(data["created"]),
        nbytes=data["nbytes"],
        new_bytes=data["new_bytes"],
        id=data["id"],
    )


def encode_manifest(manifest: Manifest) -> dict[str, Json]:
    return {
        "checkpoint": encode_checkpoint(manifest.checkpoint),
        "content": encode_content(manifest.content),
    }


def decode_manifest(data: Json) -> Manifest:
    return Manifest(decode_checkpoint(data["checkpoint"]), decode_content(data["content"], _STORED))


def encode_run(run: Run) -> dict[str, Json]:
    return {
        "name": run.name,
        "checkpoints": run.checkpoints,
        "latest_step": run.latest_step,
        "updated": run.updated.isoformat(),
        "nbytes": run.nbytes,
        "stored_bytes": run.stored_bytes,
    }


def decode_run(data: Json) -> Run:
    return Run(
        name=data["name"],
        checkpoints=data["checkpoints"],
        latest_step=data["latest_step"],
        updated=datetime.fromisoformat(data["updated"]),
        nbytes=data["nbytes"],
        stored_bytes=data["stored_bytes"],
    )


def decode_verified(data: Json) -> Verified:
    damage = [Damage(item["ref"], tuple(item["paths"]), item["cause"]) for item in data["damage"]]
    return Verified(data["checkpoints"], data["blobs"], tuple(damage), tuple(data["problems"]))
