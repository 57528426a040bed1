"""The files of format 1, read into the records of format 2.

`manifests/<id>.json` has a `checkpoint` and its `content`; `runs/<hash>.json` a run's tags and
retention; `types/<hash>.json` a description. Each is sealed like an entry of the log. A blob is
`blobs/<2 digits>/<hash>`, and is compressed if its file is shorter than the manifests say.
"""

import json
import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, chunk_hash, hash_of
from treevault_schemas.chunks.encodings import COMPRESSED, compress
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.manifest.content import decode_content, manifest_text
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.layout import DAMAGED, pack_key
from treevault_storage.log.files import seal_of
from treevault_storage.packs.files import Packs
from treevault_storage.packs.ranges import uses_of
from treevault_storage.packs.uses import Pack, Stored
from treevault_storage.packs.writing import Encoded, PackWriter
from treevault_storage.threads import ask_each

_OURS = re.compile(r"manifests/[0-9a-f]{32}\.json|(runs|types)/[0-9a-f]{64}\.json")
_FOLDERS = ("manifests", "runs", "types")


def exists(backend: Backend) -> bool:
    return any(_keys(backend, folder) for folder in _FOLDERS)


def remove(backend: Backend) -> None:
    backend.remove([key for folder in _FOLDERS for key in _keys(backend, folder)])


def convert(backend: Backend, facts: Json) -> dict[str, Json]:
    """Write the manifests into packs, and return the records. Their counts are left at 0."""
    converter = _Converter(backend, PackWriter(Packs(backend), uuid.uuid4().hex, lambda f: f()))
    deleted = set(facts["deleted"])
    ids = {key[10:42] for key in _keys(backend, "manifests")} | facts["checkpoints"].keys()
    for id in sorted(ids - deleted):
        manifest = _read(backend, f"manifests/{id}.json")
        if manifest and manifest["checkpoint"]["id"] == id:
            converter.add(manifest["checkpoint"], manifest["content"])
        else:
            # It stays listed, and fails to load, so that no job takes its run for a new one.
            with suppress(KeyError, ValueError):
                converter.add(json.loads(facts["checkpoints"][id]), None)
    records = converter.finish()
    runs = {found["name"]: found for found in _documents(backend, "runs")} | facts["runs"]
    for name, found in runs.items():
        policy = Retention(**found["retention"])
        rules = {} if policy == Retention() else encode(policy)
        converter.run(name).update(tags=found["tags"], rules=rules)
    types = {found["name"]: found["description"] for found in _documents(backend, "types")}
    for name, description in (types | facts["types"]).items():
        records[f"type/{hash_of(name.encode())}"] = {"name": name, "description": description}
    return records


@dataclass
class _Converter:
    backend: Backend
    writer: PackWriter
    records: dict[str, Json] = field(default_factory=dict)
    blobs: dict[str, str] = field(default_factory=dict)

    def run(self, name: str) -> Json:
        return self.records.setdefault(f"run/{name}", {"id": uuid.uuid4().hex})

    def add(self, record: Json, old: Json) -> None:
        key = f"step/{self.run(record['run'])['id']}/{record['step']:019}"
        # Of two manifests for one step, the later overwrote the earlier.
        if key not in self.records or self.records[key]["sequence"] < record["sequence"]:
            manifest = self._store(old)
            self.records[f"manifest/{manifest.id}"] = manifest.record()
            entry = {name: value for name, value in record.items() if name != "run"}
            more: Json = {"parents": [], "descent": [], "source": None, "manifest": manifest.id}
            self.records[key] = entry | more

    def finish(self) -> dict[str, Json]:
        self.writer.flush()
        for id, stat in self.writer.finished.items():
            index = Packs(self.backend).index(id, key := pack_key(id))
            self.records[f"pack/{id}"] = vars(Pack(key, stat.size, index.kept if index else []))
        return self.records

    def _store(self, old: Json) -> Stored:
        content = old and decode_content(self._manifest(old), UNLIMITED)
        text = manifest_text(content) if content else b"null"
        pieces = [text[at : at + CHUNK_SIZE] for at in range(0, len(text), CHUNK_SIZE)]
        own = self.writer.append([Encoded(chunk_hash(p), len(p), compress(p, 1)) for p in pieces])
        chunks = content.chunks() if content else []
        patchable = any(chunk.size >= SMALL_LEAF for chunk in chunks)
        return Stored.of(own, uses_of(chunks), content.digest if content else "", patchable)

    def _manifest(self, old: Json) -> Json:
        """Give the manifest of format 2 for a `content` of format 1."""
        blobs, chunks = old["blobs"], []

        def take(tail: list[Json], form: Json, shape: list[int]) -> None:
            if type(tail[0]) is not list:  # A small array: its blob, offset and hash.
                size = Form(form["dtype"], tuple(shape)).nbytes
                chunks.append([tail[2], tail[0], tail[1], size])
                return
            for index in tail[0]:
                hash, size = blobs[index]
                chunks.append([hash[: 32 if size < SMALL_LEAF else 64], index, 0, size])

        def row(leaf: Json) -> Json:
            if type(leaf) is not list:
                return leaf
            form = old["forms"][leaf[0]]
            if type(leaf[1]) is not dict:
                take(leaf[1:], form, form["shape"])
                return leaf[:1]
            for shard in leaf[1]["shards"]:
                take(shard[2:], form, shard[1])
            return [leaf[0], leaf[1] | {"shards": [shard[:2] for shard in leaf[1]["shards"]]}]

        leaves = list(map(row, old["leaves"]))
        sizes = {hash: size for hash, size in blobs if hash not in self.blobs}
        self.blobs |= ask_each(lambda hash: self._pack(hash, sizes[hash]), sizes)
        packs = [self.blobs[hash] for hash, _ in blobs]
        return old | {"leaves": leaves, "files": {}, "packs": packs, "chunks": chunks}

    def _pack(self, hash: str, size: int) -> str:
        """Record the blob as a pack that was never checked, so a save hashes it before reuse."""
        stat, compressed = self.backend.stat(key := pack_key(hash)), False
        if stat and stat.size < size:  # Or else it was cut short, and may hold whole leaves.
            self.backend.read_into(key, 0, magic := memoryview(bytearray(len(COMPRESSED))))
            compressed = magic == COMPRESSED
        id = hash + "z" * compressed
        self.records[f"pack/{id}"] = vars(Pack(key, stat.size if stat else 0, [0, size]))
        return id


def _keys(backend: Backend, folder: str) -> list[str]:
    return list(filter(_OURS.fullmatch, backend.keys(folder)))


def _documents(backend: Backend, folder: str) -> Iterator[Json]:
    return filter(None, (_read(backend, key) for key in _keys(backend, folder)))


def _read(backend: Backend, key: str) -> Json:
    """Give the file's JSON. One that is gone or damaged is put in `damaged/`, and gives None."""
    data = backend.get(key) or b""
    if seal_of(data):
        return json.loads(data)
    backend.put(f"{DAMAGED}/{key.partition('/')[2]}", data)
    return None
