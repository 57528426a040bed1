"""Any selection of any array, however it is cut into shards and chunks, against NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import treevault
from treevault.transfer.boxes import parse_slice
from treevault.transfer.reader import Reader
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Form, Sharded

SHAPE = (7, 501, 703)
NUMBERS = np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE)
ARRAYS = {
    "plain": NUMBERS,
    "sharded": NUMBERS,
    "items across chunks": NUMBERS.astype("<u8").view("S8").astype("S3"),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    with treevault.open(tmp_path_factory.mktemp("vault")) as vault:
        for name in ("plain", "items across chunks"):
            vault.save(name, ARRAYS[name])
        with Writer(vault.store) as writer:
            cuts = itertools.product([(0, 6), (6, 7)], [(0, 501)], [(0, 2), (2, 2), (2, 703)])
            parts = [
                (tuple(a for a, _ in cut), NUMBERS[tuple(slice(*axis) for axis in cut)])
                for cut in cuts
            ]
            shards = [(start, part.shape, source_of(part)) for start, part in parts]
            writer.commit(
                Commit("sharded"),
                Content(writer.sharded(Form("int32", SHAPE), Sharded(()), shards)),
            )
        yield vault


def as_text(index):
    def spell(item):
        if isinstance(item, slice):
            return ":".join("" if n is None else str(n) for n in (item.start, item.stop, item.step))
        return "..." if item is ... else str(item)

    return ",".join(map(spell, index if isinstance(index, tuple) else (index,))) or "..."


@settings(max_examples=120)
@given(st.sampled_from(list(ARRAYS)), basic_indices(SHAPE, allow_newaxis=True))
def test_a_slice_is_what_numpy_gives(stored, name, index):
    selection, shape = parse_slice(as_text(index), SHAPE)
    expected = np.asarray(ARRAYS[name][index], ARRAYS[name].dtype)
    with Reader(stored.store, Ref(name)) as reader:
        assert shape == expected.shape
        assert b"".join(reader.stream(reader.content.tree, selection)) == expected.tobytes()


@pytest.mark.parametrize(
    ("text", "chunks"), [("0", [0]), ("3, 5", [1]), ("::6", [0, 2]), ("2:2", [])]
)
def test_only_the_chunks_that_a_slice_overlaps_are_read(stored, monkeypatch, text, chunks):
    seen, read = [], stored.store.fetch
    monkeypatch.setattr(
        stored.store, "fetch", lambda reads: seen.extend(span for span, _ in reads) or read(reads)
    )
    with Reader(stored.store, Ref("plain")) as reader:
        reader.array(reader.content.tree, parse_slice(text, SHAPE)[0])
    places = [chunk[2:5] for chunk in reader.content.tree.data]
    assert sorted(map(places.index, seen)) == chunks


@pytest.mark.parametrize("text", ["", "7", "::0", "1,2,3,4", "a", "1.5", "...,...", "[1,2]:"])
def test_a_bad_slice_is_refused(text):
    with pytest.raises(treevault.InvalidInput):
        parse_slice(text, SHAPE)


def test_a_small_load_writes_nothing_and_outlasts_a_deletion(local, tmp_path):
    local.save("r", {"w": np.arange(100)}, files={"a": b"text"})
    before = set((tmp_path / "local").rglob("*"))
    with Reader(local.store, Ref("r")) as reader:
        assert set((tmp_path / "local").rglob("*")) == before
        local.delete("r@0"), local.gc()
        assert not list((tmp_path / "local" / "packs").iterdir())
        assert reader.array(*reader.content.arrays).tolist() == list(range(100))
        assert b"".join(reader.stream(reader.content.files["a"])) == b"text"
