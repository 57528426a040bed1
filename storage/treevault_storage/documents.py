"""The JSON files of a repository. Each begins with the hash of the rest of it."""

import json
from collections.abc import Iterable
from datetime import datetime

from treevault_schemas.checkpoints import Checkpoint
from treevault_schemas.chunks import hash_of
from treevault_schemas.content import Content, decode_content
from treevault_schemas.errors import Damaged, InvalidInput
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.scalars import Json, decode_meta, encode_meta
from treevault_storage.backends import Backend
from treevault_storage.layout import manifest_key

_SEAL = b'{"hash":"%s",\n'
_SEAL_BYTES = len(_SEAL % bytes(64))


def dumps(data: Json) -> str:
    try:
        return json.dumps(data, separators=(",", ":"), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"a node's context is not strict JSON: {error}") from None


def seal(**members: str) -> bytes:
    r"""One JSON object of members that are JSON already, a line each.

    >>> seal(name='"gpt2"')[70:]
    b'568",\n"name":"gpt2"}\n'
    """
    parts = [part for name, value in members.items() for part in (",\n", f'"{name}":', value)]
    body = "".join([*parts[1:], "}\n"]).encode()
    return _SEAL % hash_of(body).encode() + body


def read_sealed(backend: Backend, key: str) -> Json:
    data = backend.get(key)
    if data is None:
        raise Damaged(f"{key} is missing")
    if data[:_SEAL_BYTES] != _SEAL % hash_of(memoryview(data)[_SEAL_BYTES:]).encode():
        raise Damaged(f"{key} fails its hash")
    return json.loads(data)


def encode_record(checkpoint: Checkpoint, sequence: int) -> str:
    """All about a checkpoint that never changes, which leaves out its tags."""
    return dumps(
        {
            "id": checkpoint.id,
            "run": checkpoint.run,
            "step": checkpoint.step,
            "sequence": sequence,
            "created": checkpoint.created.isoformat(timespec="microseconds"),
            "nbytes": checkpoint.nbytes,
            "new_bytes": checkpoint.new_bytes,
            "metrics": encode_meta(dict(checkpoint.metrics)),
            "meta": encode_meta(checkpoint.meta),
        }
    )


def decode_record(record: str, tags: Iterable[str] = ()) -> Checkpoint:
    data = json.loads(record)
    return Checkpoint(
        run=data["run"],
        step=data["step"],
        tags=tuple(sorted(tags)),
        metrics=decode_meta(data["metrics"]),
        meta=decode_meta(data["meta"]),
        created=datetime.fromisoformat(data["created"]),
        nbytes=data["nbytes"],
        new_bytes=data["new_bytes"],
        id=data["id"],
    )


def read_manifest(backend: Backend, id: str) -> Json:
    """The checked JSON of a manifest: its `checkpoint` record and its `content`."""
    data = read_sealed(backend, manifest_key(id))
    if data.get("checkpoint", {}).get("id") != id:
        raise Damaged(f"{manifest_key(id)} holds another file's bytes")
    return data


def read_content(backend: Backend, checkpoint: Checkpoint) -> Content:
    try:
        return decode_content(read_manifest(backend, checkpoint.id)["content"], UNLIMITED)
    except (Damaged, InvalidInput) as error:
        raise Damaged(f"the manifest of {checkpoint.ref} is damaged: {error}") from None
