"""Our msgpack parser against the stock packer, and its streaming."""

import msgpack
import numpy as np
import pytest

from tests.library.formats.shelf import mapping
from tests.library.formats.trees import noise
from treevault.formats import msgpack as ours
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import Limits


def test_every_width_of_every_value_is_read(shelf):
    numbers = [sign * 2**bits for sign in (1, -1) for bits in (0, 5, 6, 7, 8, 15, 16, 31, 32, 63)]
    sizes = (0, 15, 16, 31, 32, 255, 256, 65536)
    data = [None, True, False, 0.1, numbers]
    data += [["x" * n, b"x" * n, [0] * n, dict.fromkeys(map(str, range(n)))] for n in sizes]
    ref = shelf.post("msgpack", msgpack.packb(data))
    assert msgpack.unpackb(shelf.get("msgpack", ref)) == data
    assert shelf.leaf(shelf.post("msgpack", msgpack.packb(0.5, use_single_float=True))) == 0.5


def test_a_maps_keys_keep_their_types(shelf):
    keys = [1, "1", b"1", (1, None), 1.5]
    assert (
        shelf.content(shelf.post("msgpack", msgpack.packb(dict.fromkeys(keys)))).tree.keys == keys
    )


@pytest.mark.parametrize(
    "size", [10, 70_000, CHUNK_SIZE + 4, 2 * CHUNK_SIZE, 2 * CHUNK_SIZE + 70_000]
)
def test_a_list_of_bins_is_the_array_that_one_bin_is(shelf, monkeypatch, size):
    ref = shelf.save(mapping(w=noise("int16", (size // 2,))))
    monkeypatch.setattr(ours, "BIN_LIMIT", 8)
    monkeypatch.setattr(ours, "BIN_PART", size // 3 + 1)
    body = shelf.get("msgpack", ref)
    bins = msgpack.unpackb(body)["w"]["$array"]
    assert len(bins) == 3 and b"".join(bins) == shelf.leaf(ref, "['w']").tobytes()
    assert shelf.digest(shelf.post("msgpack", body)) == shelf.digest(ref)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b"\xc1", "0xc1"),
        (b"\x91\xa1\xff", r"\[0\]: a string is not UTF-8"),
        (b"\x81\xa1a\x82\xa1b\x01\xa1b\x02", r"\['a'\]: the key 'b' occurs twice"),
        (b"\x82\x01\x00\xc3\x00", "occurs twice"),
        (b"\x81\x80\x00", "expected a scalar"),
        (msgpack.packb({"w": msgpack.ExtType(1, b"x")}), r"\['w'\]: msgpack ext types"),
        (msgpack.packb({"w": {"$array": bytes(99)}})[:-1], r"\['w'\]: the data is truncated"),
        (msgpack.packb({"$array": [b"x", 1]}), "either bins or numbers"),
        (b"\x81\xa6$array\xc6\xff\xff\xff\xff", "truncated"),
        (b"\xdd\xff\xff\xff\xff", "more than 2000000 nodes"),
        (b"\xdf\xff\xff\xff\xff", "more than 2000000 nodes"),
        (b"\xdb\xff\xff\xff\xff", "outside arrays"),
        (b"\x91" * 100_000, "deeper than 64"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_bytes_are_refused_with_their_cause(shelf, body, cause):
    with pytest.raises(InvalidInput, match=cause):
        shelf.post("msgpack", body)


@pytest.mark.parametrize("item", [[], {}, {"a": [None]}, {"children": [0]}], ids=str)
def test_too_many_nodes_are_refused_before_the_rest_is_parsed(shelf, item):
    body = msgpack.packb({"w": [[item] * 100] * 11})
    with pytest.raises(TooLarge, match="more than 1000 nodes"):
        shelf.post("msgpack", body[:-1] + b"\xc1", limits=Limits(nodes=1000))


def test_the_parts_of_a_form_are_no_nodes_even_before_its_dollar_key(shelf):
    array = {"shape": [1] * 9, "order": list(range(9)), "dtype": "int8", "$array": b"x"}
    pairs = {"items": [[[1, [2, 3]], array]], "$type": "builtins.dict"}
    value = {"data": [0, 10, 1], "$value": "builtins.range"}
    body = msgpack.packb({"children": [pairs, value], "$type": "builtins.tuple"})
    assert len(shelf.content(shelf.post("msgpack", body, limits=Limits(nodes=4))).leaves) == 2


def test_only_data_outside_arrays_counts_against_the_manifest_limit(shelf):
    limits = Limits(manifest_bytes=1000)
    array = {"$array": bytes(5000), "dtype": "uint8", "shape": [5000]}
    assert not np.any(shelf.leaf(shelf.post("msgpack", msgpack.packb(array), limits=limits)))
    with pytest.raises(TooLarge, match="outside arrays"):
        shelf.post("msgpack", msgpack.packb(["x" * 100] * 11), limits=limits)
