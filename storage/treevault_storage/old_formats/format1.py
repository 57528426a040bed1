"""The files of format 1, read into the records of format 2. No array's bytes are copied.

`manifests/<id>.json` has a `checkpoint` and its `content`; `runs/<hash>.json` a run's tags and
retention; `types/<hash>.json` a description. Each is sealed like an entry of the log. A blob is
`blobs/<2 digits>/<hash>`, and is compressed if its file is shorter than the manifests say.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from treevault_schemas.chunks.chunk import CHUNK_SIZE, SMALL_LEAF, Chunk, chunk_hash, hash_of
from treevault_schemas.chunks.encodings import COMPRESSED, compress
from treevault_schemas.json.dataclasses import encode
from treevault_schemas.limits import UNLIMITED
from treevault_schemas.manifest.content import decode_content, manifest_text
from treevault_schemas.runs.retention import Retention
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.scalars import Json
from treevault_storage.backends import Backend
from treevault_storage.backends.parallel import ask_each
from treevault_storage.layout import pack_key
from treevault_storage.maintenance.log_check import LOST
from treevault_storage.old_formats.format2 import unsealed
from treevault_storage.packs.index import Index, encode_index
from treevault_storage.packs.ranges import uses_of
from treevault_storage.packs.usage import UNCOUNTED_MANIFEST, Pack, Stored

_OURS = re.compile(r"manifests/[0-9a-f]{32}\.json|(runs|types)/[0-9a-f]{64}\.json")


def files(backend: Backend) -> dict[str, str]:
    """List the files that the upgrade replaces, with their stamps."""
    found = (item for f in ("manifests", "runs", "types") for item in backend.listing(f).items())
    return {key: stat.stamp for key, stat in found if _OURS.fullmatch(key)}


def convert(
    backend: Backend, keys: list[str], facts: Json
) -> tuple[dict[str, Json], dict[str, bytes]]:
    """Return the records, without the runs' totals, and the new packs that hold the manifests.

    The same files always give the same packs, so that processes which upgrade at once agree.
    """
    converter = _Converter(backend, keys)
    ids = {key[10:42] for key in keys if key.startswith("manifests/")} | facts["checkpoints"].keys()
    for id in sorted(ids - set(facts["deleted"])):
        manifest = converter.read(f"manifests/{id}.json")
        if manifest and manifest["checkpoint"]["id"] == id:
            converter.add(manifest["checkpoint"], manifest["content"])
        else:
            # It stays listed, and fails to load, so that no job takes its run for a new one.
            with suppress(KeyError, ValueError):
                converter.add(json.loads(facts["checkpoints"][id]), None)
    records = converter.finish()
    runs = {found["name"]: found for found in converter.documents("runs/")} | facts["runs"]
    for name, found in runs.items():
        policy, run = Retention(**found["retention"]), converter.run(name)
        tags = {t: at for t, at in found["tags"].items() if f"step/{run['id']}/{at:019}" in records}
        run.update(tags=tags, rules={} if policy == Retention() else encode(policy))
    types = {found["name"]: found["description"] for found in converter.documents("types/")}
    for name, description in (types | facts["types"]).items():
        records[f"type/{hash_of(name.encode())}"] = {"name": name, "description": description}
    return records, converter.packs


@dataclass
class _Converter:
    backend: Backend
    keys: list[str]
    records: dict[str, Json] = field(default_factory=dict)
    blobs: dict[str, str] = field(default_factory=dict)
    packs: dict[str, bytes] = field(default_factory=dict)

    def read(self, key: str) -> Json:
        if (document := unsealed(self.backend.get(key))) is None:
            self.records[LOST + key] = True
        return document

    def documents(self, folder: str) -> Iterator[Json]:
        return filter(None, (self.read(key) for key in self.keys if key.startswith(folder)))

    def run(self, name: str) -> Json:
        return self.records.setdefault(f"run/{name}", {"id": hash_of(name.encode())[:32]})

    def add(self, record: Json, old: Json) -> None:
        key = f"step/{self.run(record['run'])['id']}/{record['step']:019}"
        # Of two manifests for one step, the later overwrote the earlier.
        if key not in self.records or self.records[key]["sequence"] < record["sequence"]:
            manifest = self._store(old)
            self.records[f"manifest/{manifest.id}"] = manifest.record()
            self.records[UNCOUNTED_MANIFEST + manifest.id] = True
            entry = {name: value for name, value in record.items() if name != "run"}
            more: Json = {"parents": [], "descent": [], "source": None, "manifest": manifest.id}
            self.records[key] = entry | more

    def finish(self) -> dict[str, Json]:
        for key, entry in self.records.items():
            if key.startswith("step/"):
                self.records[f"manifest/{entry['manifest']}"]["count"] += 1
        return self.records

    def _store(self, old: Json) -> Stored:
        """Put the manifest in a pack of its own, which is named by its hash."""
        content = old and decode_content(self._manifest(old), UNLIMITED)
        text = manifest_text(content) if content else b"null"
        id, data, own = hash_of(text)[:48], b"", []
        for at in range(0, len(text), CHUNK_SIZE):
            stored = compress(piece := text[at : at + CHUNK_SIZE], 1)
            own.append(Chunk(chunk_hash(piece), len(piece), id, len(data), len(stored)))
            data += stored
        self.packs[key := pack_key(id)] = data + encode_index(id, Index(own, [0, len(data)]))
        self.records[f"pack/{id}"] = vars(Pack(key, len(self.packs[key]), [0, len(data)]))
        chunks = content.chunks() if content else []
        patchable = any(chunk.size >= SMALL_LEAF for chunk in chunks)
        return Stored.of(own, uses_of(chunks), content.digest if content else "", patchable)

    def _manifest(self, old: Json) -> Json:
        """Return the manifest of today's format for a `content` of format 1."""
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
        self.blobs |= ask_each(lambda h: self._pack(h, sizes[h]), sizes, self.backend.remote)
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
