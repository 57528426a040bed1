"""The exact bytes of format 3, as docs/storage-format.md gives them."""

import itertools
import json
import math
import struct
import uuid

import numpy as np
import zstandard
from blake3 import blake3

from tests.storage.places import chunk_of, save
from treevault_schemas.chunks.encodings import make_patch
from treevault_storage import clock
from treevault_storage.layout import pack_key

NOW = 1893542400000000


def planes_in(data, count):
    planes = []
    for _ in range(count):
        end = 4 + struct.unpack("<I", data[:4])[0]
        planes.append(zstandard.decompress(data[4:end]))
        data = data[end:]
    assert not data
    return planes


def test_the_files_have_exactly_these_bytes(directory, monkeypatch):
    numbers = itertools.count(1)
    monkeypatch.setattr(uuid, "uuid4", lambda: uuid.UUID(int=next(numbers)))
    monkeypatch.setattr(clock, "time", type("Stopped", (), {"time_ns": lambda: NOW * 1000}))
    repository, upload = directory.open(), "ab" * 16
    labels = {"metrics": {"loss": math.nan}, "tags": ("prod",)}
    saved = save(repository, "é", {"a": b"abc"}, 7, inline=True, upload=upload, **labels)

    (key,) = directory.packs()
    pack, data = key.removeprefix("packs/"), directory.files.get(key)
    abc, leaf = (
        "6437b3ac38465133ffb63b75273a8db5",
        '{"type":null,"context":null,"children_spec":[]}',
    )
    outline = (
        f'{{"treespec":[1,{{"type":"builtins.dict","context":"[\\"a\\"]","children_spec":[{leaf}]}}],'
        '"types":{},"forms":[{"dtype":"uint8","shape":[3]}],"leaves":[[0]],"files":{}}'
    )
    manifest = f'{outline[:-1]},"packs":["{pack}"],"chunks":[["{abc}",0,0,3]]}}'.encode()
    size, own = len(manifest), blake3(manifest).hexdigest(16)
    assert pack.startswith(upload) and data[: 3 + size] == b"abc" + manifest
    index = data[3 + size : -24]
    assert data[-24:] == struct.pack("<I", len(index)) + blake3(index).digest(16) + b"TVI2"
    assert zstandard.decompress(index).decode() == (
        f'{{"pack":"{pack}","kept":[0,{3 + size}],'
        f'"chunks":[[3,"{abc}","",0,3],[{size},"{own}","",3,{size}]]}}'
    )

    marker = json.loads(directory.files.get("treevault.json"))
    log = f"{2:032x}"
    assert marker == {"format": 3, "id": f"{1:032x}", "log": log}
    assert directory.log_files() == [
        f"log/{log}/000000000001.entry",
        f"log/{log}/000000000001.snapshot",
        f"log/{log}/000000000002.entry",
    ]
    first = directory.files.get(f"log/{log}/000000000001.snapshot")
    assert directory.files.get(f"log/{log}/000000000001.entry") == 2 * first
    entry = directory.files.get(f"log/{log}/000000000002.entry")
    magic, length, digest = struct.unpack_from("<4sI16s", entry)
    frame, packed = entry[: 24 + length], entry[24 : 24 + length]
    assert (magic, digest, entry) == (b"TVL3", blake3(packed).digest(16), 2 * frame + first)

    header, keys, *values = map(json.loads, zstandard.decompress(packed).split(b"\n"))
    assert header == {
        "number": 2,
        "previous": first[8:16].hex(),
        "nonce": header["nonce"],
        "head": {"event": 2, "stored": len(data)},
        "pieces": None,
    }
    records = dict(zip(keys, values, strict=True))
    rows, run = [[size, own, pack, 3, size]], records["run/é"]["id"]
    id = blake3(json.dumps(rows, separators=(",", ":")).encode()).hexdigest(16)
    hints = sorted([abc[:12], own[:12]])
    assert keys == [
        "event/000000000001",
        "event/000000000002",
        *(f"hint/{hint}" for hint in hints),
        f"manifest/{id}",
        f"pack/{pack}",
        f"receipt/021916/{upload}",
        "run/é",
        f"step/{run}/0000000000000000007",
        f"uncounted/{id}",
    ]
    assert records[f"manifest/{id}"] == {
        "rows": rows,
        "uses": {pack: [0, 3]},
        "digest": blake3((outline + abc).encode()).hexdigest(),
        "patchable": False,
        "count": 1,
    }
    assert records[f"pack/{pack}"] == {
        "file": key,
        "size": len(data),
        "kept": [0, 3 + size],
        "stamp": directory.files.stat(key).stamp,
        "checked": NOW,
        "uses": [],
        "hints": " ".join(hints),
    }
    assert records["run/é"]["tags"] == {"prod": 7}
    assert records[f"step/{run}/0000000000000000007"] == {
        "step": 7,
        "metrics": {"loss": {"$float": "nan"}},
        "meta": {},
        "created": "2030-01-02T00:00:00+00:00",
        "nbytes": 3,
        "new_bytes": 3,
        "id": saved.id,
        "sequence": NOW,
        "parents": [],
        "descent": [],
        "source": None,
        "manifest": id,
    }


def test_a_compressed_chunk_is_a_header_and_one_frame_for_each_plane(directory):
    save(repository := directory.open(), "r", {"w": b"wxyz" * 30_000}, width=4)
    chunk = chunk_of(repository, "r", "w")
    stored = directory.files.get(pack_key(chunk.pack))[chunk.offset :][: chunk.stored]
    assert stored[:5] == b"TVZ1\4"
    assert planes_in(stored[5:], 4) == [bytes([letter]) * 30_000 for letter in b"wxyz"]


def test_a_patch_is_the_gaps_between_changed_items_and_their_differences():
    base = np.full(1000, 500, "<u2")
    new = base.copy()
    new[[3, 303, 999]] = [499, 501, 0x8000 + 500]
    sparse = make_patch(base.tobytes(), new.tobytes(), 2)
    assert sparse[:10] == b"TVP1" + struct.pack("<IBB", 3, 2, 2)
    gaps, differences = [b"\x03\x2c\xb8", b"\0\1\2"], [b"\1\2\xff", b"\0\0\xff"]
    assert planes_in(sparse[10:], 4) == gaps + differences
    dense = make_patch(base.tobytes(), (base - 2).tobytes(), 2, dense=True)
    assert (dense[:5], planes_in(dense[5:], 2)) == (b"TVD1\2", [b"\3" * 1000, bytes(1000)])
