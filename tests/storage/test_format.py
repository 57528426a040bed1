"""The exact bytes of format 2, as docs/storage-format.md gives them."""

import itertools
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

    rows = f'[[{size},"{own}","{pack}",3,{size}]]'
    id, digest = blake3(rows.encode()).hexdigest(16), blake3((outline + abc).encode()).hexdigest()
    run, created = f"{4:032x}", '"2030-01-02T00:00:00+00:00"'
    metrics = '"metrics":{"loss":{"$float":"nan"}}'
    facts = (
        f'{metrics},"meta":{{}},"created":{created},"nbytes":3,"new_bytes":3,"id":"{saved.id}",'
        f'"sequence":{NOW},"parents":[],"descent":[],"source":null'
    )
    checkpoint = (
        '{"ref":"\\u00e9@7","parent":null,"run":"\\u00e9","step":7,"tags":["prod"],'
        f'{facts},"ancestor_ids":[],"thinned":[],"warnings":[]}}'
    )
    event = f'"run":"\\u00e9","step":7,"time":{created},"actor":null,"details":'
    body = f"""\
"number":1,"records":{{
"event/000000000001":{{"id":1,"kind":"saved",{event}{{}},"checkpoint":{checkpoint},"run_id":"{run}"}},
"event/000000000002":{{"id":2,"kind":"tagged",{event}{{"tag":"prod","from":null,"to":7}},\
"checkpoint":{checkpoint},"run_id":"{run}"}},
"manifest/{id}":{{"rows":{rows},"uses":{{"{pack}":[0,3]}},"digest":"{digest}","patchable":false,\
"count":1}},
"pack/{pack}":{{"file":"{key}","size":{len(data)},"kept":[0,{3 + size}],\
"stamp":"{directory.files.stat(key).stamp}","checked":{NOW},"uses":[0,1,{3 + size},-1]}},
"run/\\u00e9":{{"id":"{run}","tags":{{"prod":7}},"contenders":null,"last_event":2,\
"count":1,"nbytes":3,"highest":7,"latest":{{"step":7,\
"sequence":{NOW},"created":{created},{metrics},"manifest":"{id}","descent":[]}},\
"subtotal":null,"stored":3,"counted":0,"best":{{}}}},
"step/{run}/0000000000000000007":{{"step":7,{facts},"manifest":"{id}"}}}}}}
"""
    assert directory.files.keys("log") == ["log/000000000001.json"]
    entry = directory.files.get("log/000000000001.json").decode()
    assert entry[76:].splitlines() == body.splitlines()
    assert entry[:76] == f'{{"hash":"{blake3(body.encode()).hexdigest()}",\n'
    assert directory.files.get("treevault.json") == b'{"format": 2, "id": "%032x"}\n' % 1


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
