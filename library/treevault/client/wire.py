"""What the client and the server say to each other: strict JSON, and blobs in frames."""

import json
import struct
from collections.abc import Sequence
from datetime import datetime
from urllib.parse import quote

import zstandard

from treevault_schemas.checkpoints import (
    Commit,
    Damage,
    Run,
    Verified,
    decode_checkpoint,
    encode_checkpoint,
)
from treevault_schemas.chunks import Blob, Buffer, Chunk, Extent
from treevault_schemas.content import Content, decode_content, encode_content
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.refs import Ref
from treevault_schemas.scalars import Json, encode_meta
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


def encode_labels(commit: Commit) -> dict[str, Json]:
    return {
        "step": commit.step,
        "metrics": encode_meta(dict(commit.metrics)),
        "meta": encode_meta(commit.meta),
        "tags": commit.tags,
        "overwrite": commit.overwrite,
        "force": commit.force,
    }


def commit_frame(commit: Commit, content: Content) -> bytes:
    document = {"run": commit.run, **encode_labels(commit), "content": encode_content(content)}
    packed = zstandard.compress(dumps(document), 1)
    return COMMIT_HEAD.pack(len(packed)) + packed


def encode_extent(extent: Extent) -> Json:
    return [*extent.blob, extent.offset, extent.size, extent.hash]


def decode_blobs(data: Json) -> list[Blob]:
    return [Blob(*row) for row in data["blobs"]]


def encode_manifest(manifest: Manifest) -> dict[str, Json]:
    return {
        "checkpoint": encode_checkpoint(manifest.checkpoint),
        "content": encode_content(manifest.content),
    }


def decode_manifest(data: Json) -> Manifest:
    content = decode_content(data["content"], UNLIMITED)
    return Manifest(decode_checkpoint(data["checkpoint"]), content)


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
