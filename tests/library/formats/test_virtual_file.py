import io
import random

import numpy as np
import pytest
import safetensors.numpy

from tests.library.formats.shelf import Given, mapping
from treevault.formats import OUTPUTS
from treevault.formats.safetensors import tensors_file
from treevault.formats.view import View
from treevault.transfer.reader import Reader
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import Unsupported
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Form, Sharded
from treevault_schemas.tree.nodes import zero_node

RNG = np.random.default_rng(0)
LARGE = RNG.random((7, 311, 1009), np.float32)
SHARDED = RNG.random((60, 70))
RECORDS = np.frombuffer(RNG.bytes(7 * 700_000), [("a", "<f4"), ("b", "S3")])


@pytest.fixture(scope="module")
def reader(shelf):
    with Writer(shelf.repository) as writer:
        halves = [((0, at), (60, 35), source_of(SHARDED[:, at : at + 35])) for at in (0, 35)]
        small = writer.array(Form("int16", (5,)), source_of(np.arange(5, dtype="int16")))
        model = mapping(
            small=small,
            large=writer.array(Form("float32", LARGE.shape), source_of(LARGE)),
            sharded=writer.sharded(Form("float64", SHARDED.shape), Sharded(()), halves),
            empty=writer.array(Form("int8", (0, 3)), source_of(np.empty((0, 3), "int8"))),
            scalar=writer.array(Form("float64", ()), source_of(np.array(2.5))),
            zero=zero_node(Form("float32", (30, 3))),
            tied=small,
        )
        records = writer.array(Given(RECORDS).form, source_of(RECORDS))
        tree = mapping(model=model, records=records, step=7, note=b"hi", name="x", huge=2**70)
        ref = shelf.commit(writer, Content(tree))
    with Reader(shelf.repository, ref) as reader:
        yield reader


def layout_of(reader, format, path, slice=None):
    return OUTPUTS[format].prepare(View(reader, path, slice))


@pytest.mark.parametrize(
    "what",
    [
        ("safetensors", "['model']"),
        ("safetensors", "['model']['large']", "::-2, 5, 3::7"),
        ("npy", "['model']['sharded']", "None, 4:50, ::3"),
        ("raw", "['records']"),
    ],
    ids=str,
)
def test_every_range_has_the_bytes_of_the_whole(reader, what):
    layout, rng = layout_of(reader, *what), random.Random(0)
    whole = b"".join(layout)
    assert len(whole) == layout.size
    marks = [0, 8, 2000, 35_000, CHUNK_SIZE, CHUNK_SIZE + 35_000, layout.size - 300, layout.size]
    for _ in range(40):
        start, stop = sorted(max(0, rng.choice(marks) + rng.randint(-300, 300)) for _ in "ab")
        assert b"".join(layout.stream(start, stop)) == whole[start:stop], (start, stop)


def test_a_range_reads_only_the_chunks_that_hold_it(reader, monkeypatch):
    read = []
    monkeypatch.setattr(reader, "progress", read.append)
    layout = layout_of(reader, "npy", "['model']['large']")
    assert (len(layout.digest), len(b"".join(layout.stream(0, 100))), read) == (64, 100, [])
    assert len(b"".join(layout.stream(CHUNK_SIZE + 1000, CHUNK_SIZE + 1100))) == 100
    assert 0 < sum(read) <= CHUNK_SIZE


def test_the_digest_follows_the_bytes(shelf, reader):
    digests = [layout_of(reader, "raw", "['model']['large']", at).digest for at in ("0", "1", "0")]
    for values in [1, 2], [1, 3], [1, 2]:
        with Reader(shelf.repository, shelf.save(mapping(w=Given(np.array(values))))) as other:
            digests.append(layout_of(other, "safetensors", "").digest)
    assert [digests.index(digest) for digest in digests] == [0, 1, 0, 3, 4, 3]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("['model']['large']", LARGE),
        ("['model']['sharded']", SHARDED),
        ("['model']['empty']", np.empty((0, 3), "int8")),
        ("['model']['zero']", np.zeros((30, 3), "float32")),
        ("['records']", RECORDS),
        ("['step']", np.array(7)),
        ("['note']", np.frombuffer(b"hi", "uint8")),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_a_leaf_comes_as_npy_and_as_raw_bytes(reader, path, expected):
    loaded = np.load(io.BytesIO(b"".join(layout_of(reader, "npy", path))))
    assert (loaded.dtype, loaded.shape) == (expected.dtype, expected.shape)
    assert loaded.tobytes() == b"".join(layout_of(reader, "raw", path)) == expected.tobytes()


@pytest.mark.parametrize("path", ["", "['name']", "['huge']"])
def test_what_is_no_array_has_no_npy(reader, path):
    with pytest.raises(Unsupported, match="one array, number or bytes") as caught:
        layout_of(reader, "npy", path)
    assert caught.value.path == path


def test_tensors_for_other_tools_carry_no_structure(reader):
    data = b"".join(tensors_file(reader, reader.content.tree.children[0], {"format": "pt"}))
    assert b'{"__metadata__":{"format":"pt"},' in data[:50]
    loaded = safetensors.numpy.load(data)
    assert loaded["tied"].tolist() == loaded["small"].tolist() == [0, 1, 2, 3, 4]
    assert np.array_equal(loaded["sharded"], SHARDED)
    assert not loaded["zero"].any()
