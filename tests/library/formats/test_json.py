"""JSON as editors and Python write it, and as nobody should."""

import json
import math
import tracemalloc

import pytest

from treevault.formats import parsed
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import Limits

TEXT = '{\r\n\t"größe": [1, 2.0],\r\n\t"top": Infinity\r\n}\r\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_every_unicode_encoding_gives_the_same_tree(shelf, encoding):
    reply = shelf.get("json", shelf.post("json", TEXT.encode(encoding)))
    assert reply.decode() == '{"größe":[1,2.0],"top":{"$float":"inf"}}'


def test_nan_is_read_as_python_writes_it(shelf):
    ref = shelf.post("json", '[NaN, {"$array": [NaN], "dtype": "float32"}]')
    assert math.isnan(shelf.leaf(ref, "[0]")) and math.isnan(shelf.leaf(ref, "[1]")[0])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        ('{"a": [1, 2', "truncated"),
        ('{"a": "b', "truncated"),
        ('{"a": 1,\n}', "line [12], column"),
        ("[1, 2,]", "trailing comma"),
        ("// note\n[]", "no comments"),
        ("```json\n[]\n```", "Markdown fence"),
        ("{'a': 1}", "double quotes"),
        ('{"a": None}', "JSON spells these"),
        ('{"a": {"b": 1, "b": 2}}', r"\['a'\]: the key 'b' occurs twice"),
        ('{"a": {"$array": [1], "dtype": "int8", "dtype": "int8"}}', "'dtype' occurs twice"),
        ('{"a": 1e999}', r"\['a'\]: 1e999 overflows"),
        ('[{"$array": [1e999], "dtype": "float64"}]', r"\[0\]: 1e999 overflows"),
        ('[{"$array": [1' + "0" * 400 + '], "dtype": "float64"}]', "overflows float64"),
        ('[{"$complex": [1e999, 0]}]', "overflows"),
        ("1" * 5000, r"\$int"),
        ("[" * 100 + "]" * 100, "deeper than 64"),
        ("[" * 100_000, "deeper than 64"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_text_is_refused_with_its_cause(shelf, body, cause):
    with pytest.raises(InvalidInput, match=cause):
        shelf.post("json", body)


def test_a_long_body_is_sent_to_msgpack(shelf):
    with pytest.raises(TooLarge, match="msgpack"):
        shelf.post("json", json.dumps("x" * 100), limits=Limits(json_bytes=100))


@pytest.mark.parametrize(
    ("first", "item"), [("", "[],"), ('"$",', "{},"), ('{"$array":0},', "0,"), ('"\\"",', '"",')]
)
def test_nodes_are_counted_before_they_are_parsed(shelf, monkeypatch, first, item):
    body = f"[{first}{item * 1_000_000}0]".encode()
    monkeypatch.setattr(parsed, "_SCAN", 1 << 16)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge, match="1000 nodes"):
            shelf.post("json", body, limits=Limits(nodes=1000))
        assert tracemalloc.get_traced_memory()[1] < 2 * len(body) + (5 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scan", [7, 1 << 20])
def test_strings_and_array_numbers_are_not_nodes(shelf, monkeypatch, scan):
    monkeypatch.setattr(parsed, "_SCAN", scan)
    text = '\\"[{,' * 30_000 + "\\"
    ref = shelf.post("json", json.dumps([text, [], text]), limits=Limits(nodes=4))
    assert shelf.leaf(ref, "[2]") == text
    body = json.dumps({"$array": [1] * 100_000, "dtype": "int8"})
    assert shelf.leaf(shelf.post("json", body, limits=Limits(nodes=1))).sum() == 100_000
