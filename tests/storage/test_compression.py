import struct
import tracemalloc

import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.storage.places import chunk_of, large, load, save
from treevault_schemas.chunks.encodings import COMPRESSED, compress, decompress
from treevault_schemas.errors import Damaged

WEIGHTS = np.random.default_rng(0).normal(0, 0.02, 50_000).astype("float32").tobytes()


@given(st.binary(min_size=1, max_size=40), st.integers(1, 300), st.integers(1, 16))
def test_any_bytes_come_back_or_stay_plain(piece, repeats, planes):
    data = piece * repeats
    stored, plain = compress(data, planes), memoryview(bytearray(len(data)))
    assert stored is data or (
        len(stored) < len(data) and decompress(stored, plain) and plain == data
    )


@given(st.data())
def test_a_damaged_file_never_raises(data):
    stored = bytearray(compress(WEIGHTS[:4000], 4))
    stored[data.draw(st.integers(0, 60))] = data.draw(st.integers(0, 255))
    cut = data.draw(st.integers(0, len(stored) - 1))
    assert decompress(bytes(stored), memoryview(bytearray(4000))) in (True, False)
    assert not decompress(bytes(stored[:cut]), memoryview(bytearray(4000)))


@pytest.mark.parametrize("declared", [True, False])
def test_a_bomb_is_refused_without_being_unpacked(declared):
    frame = zstandard.ZstdCompressor(write_content_size=declared).compress(bytes(64 << 20))
    into = memoryview(bytearray(70_000))
    tracemalloc.start()
    try:
        assert not decompress(COMPRESSED + b"\1" + struct.pack("<I", len(frame)) + frame, into)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("first", "second"), [(4, 0), (0, 4)])
def test_compressed_and_plain_saves_share_chunks(place, repository, first, second):
    tree = {"w": WEIGHTS, "a": bytes(999), "b": b"tail"}
    saved, stored = save(repository, "r", tree, width=first), chunk_of(repository, "r", "w").stored
    assert saved.new_bytes == stored + 1003 < place.pack_bytes() < stored + 3000
    assert (stored < 0.9 * len(WEIGHTS)) == bool(first)
    assert save(repository, "r", tree, width=second).new_bytes == 0
    assert load(repository, "r") == tree
    assert repository.verify(full=False).ok and repository.verify().ok


def test_what_does_not_shrink_stays_plain_even_if_it_looks_compressed(place, repository):
    data = compress(large(0, 300_000) + bytes(300_000), 1)
    save(repository, "r", {"w": data, "noise": large(1)}, width=1)
    assert data.startswith(COMPRESSED)
    assert chunk_of(repository, "r", "noise").stored == len(large(1))
    assert load(repository, "r") == {"w": data, "noise": large(1)}


@pytest.mark.parametrize("at", [0, 4, 5, 1000, -2])
def test_a_flipped_bit_in_a_compressed_chunk_is_damage(place, repository, at):
    save(repository, "r", {"w": WEIGHTS}, width=4)
    place.flip_in(chunk_of(repository, "r", "w"), at)
    with pytest.raises(Damaged):
        load(repository, "r")
    save(repository, "r", {"w": WEIGHTS})
    assert load(repository, "r@0") == {"w": WEIGHTS}
