"""Our safetensors against the stock library's, both ways."""

import json
import re

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from tests.library.formats.shelf import Given, mapping
from tests.library.formats.trees import noise
from treevault_schemas.errors import InvalidInput, Unsupported
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.nodes import DICT, LIST, Node, zero_node


def split(body):
    size = int.from_bytes(body[:8], "little")
    return json.loads(body[8 : 8 + size]), body[8 + size :]


def join(header, data=b""):
    text = (header if type(header) is str else json.dumps(header)).encode()
    return len(text).to_bytes(8, "little") + text + data


def tensor(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


def test_every_dtype_of_stock_torch_files_goes_in_and_out(shelf):
    import safetensors.torch
    import torch

    names = (
        "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
        "complex64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
        "float4_e2m1fn_x2"
    )
    raw = torch.arange(32, dtype=torch.uint8).reshape(2, 16) % 2
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names.split()}
    body = safetensors.torch.save(tensors, {"format": "pt"})
    ref = shelf.post("safetensors", body)
    tree = shelf.content(ref).tree
    assert {name: leaf.form for name, leaf in zip(tree.keys[:-1], tree.children, strict=False)} == {
        name: Form(name, tuple(value.shape), "torch") for name, value in tensors.items()
    }
    reply = shelf.get("safetensors", ref)
    assert dict(safetensors.deserialize(reply)) == dict(safetensors.deserialize(body))


def test_metadata_is_kept_in_the_tree_and_written_back(shelf):
    body = safetensors.numpy.save({"w": np.ones(2)}, {"license": "mit"})
    ref = shelf.post("safetensors", body)
    assert shelf.json(ref)["__metadata__"] == {"license": "mit"}
    assert split(shelf.get("safetensors", ref)) == split(body)


def test_names_are_natural_and_never_collide(shelf):
    one, two, three = (Given(np.full(n, n, f"u{2 ** (n - 1)}")) for n in (1, 2, 3))
    children = [mapping(b=one), two, Node(LIST, [three, two]), one, two, three]
    ref = shelf.save(Node(DICT, children, ["a", "a.b", "list", 1, "1", "__metadata__"]))
    body = shelf.get("safetensors", ref)
    assert {name: len(value) for name, value in safetensors.numpy.load(body).items()} == {
        "a.b~2": 1,
        "a.b": 2,
        "list.0": 3,
        "list.1": 2,
        "1~2": 1,
        "1": 2,
        "__metadata__~2": 3,
    }
    header, data = split(body)
    assert (len(body) - len(data)) % 8 == 0 and header["list.0"]["data_offsets"][0] % 4 == 0


def test_a_dtype_that_safetensors_lacks_is_refused_with_its_path(shelf):
    ref = shelf.save(mapping(fine=noise("int8", (1,)), z=noise("complex128", (1,))))
    with pytest.raises(Unsupported, match="complex128") as caught:
        shelf.get("safetensors", ref)
    assert caught.value.path == "['z']"


@pytest.fixture(scope="module")
def carried(shelf):
    tied = Given(np.ones(2))
    tree = mapping(a=tied, b=tied, c=Given(np.ones(3)), z=zero_node(Form("float64", (2,))), step=1)
    ref = shelf.save(tree)
    body = shelf.get("safetensors", ref)
    return ref, safetensors.numpy.load(body), split(body)[0]["__metadata__"]


def test_the_structure_survives_the_stock_library_and_new_values(shelf, carried):
    ref, tensors, metadata = carried
    again = shelf.post("safetensors", safetensors.numpy.save(tensors, metadata))
    assert shelf.digest(again) == shelf.digest(ref)
    edited = shelf.post(
        "safetensors", safetensors.numpy.save(tensors | {"c": np.zeros(3)}, metadata)
    )
    assert shelf.json(edited)["c"]["$array"] == [0, 0, 0] and shelf.json(edited)["step"] == 1


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("c", None, "removed"),
        ("new", np.ones(1), "added"),
        ("c", np.ones((3, 1)), "was saved as float64"),
        ("c", np.ones(3, np.int64), "was saved as float64"),
        ("b", np.zeros(2), "its tie"),
        ("z", np.ones(2), "a Zero"),
    ],
)
def test_an_edit_that_breaks_the_structure_is_refused(shelf, carried, name, value, cause):
    _, tensors, metadata = carried
    edited = {key: array for key, array in (tensors | {name: value}).items() if array is not None}
    with pytest.raises(InvalidInput, match=cause) as caught:
        shelf.post("safetensors", safetensors.numpy.save(edited, metadata))
    assert caught.value.path == f"[{name!r}]"


def test_metadata_added_beside_the_structure_is_not_dropped(shelf, carried):
    _, tensors, metadata = carried
    with pytest.raises(InvalidInput, match="'license'"):
        shelf.post("safetensors", safetensors.numpy.save(tensors, metadata | {"license": "mit"}))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (b'{"json": "by mistake"}', "its length reads as"),
        (join("[]"), "no JSON object"),
        (join('{"a": {}, "a": {}}'), "'a' occurs twice"),
        (
            join({"a": tensor(0, 2), "b": tensor(1, 3)}, b"abc"),
            "['b']: its data_offsets [1, 3] overlap",
        ),
        (join({"a": tensor(1, 2)}, b"ab"), "leave a gap"),
        (join({"a": tensor(0, 2)}, b"a"), "['a']: the data is truncated"),
        (join({"a": tensor(0, 2, "F32")}, b"ab"), "needs 8 bytes"),
        (join({"a": tensor(0, 2**50)}), "passes the limit"),
        (join({"a": tensor(0, 0, shape=[2**62, 2**62, 0])}), "too large"),
        (join({"a": tensor(0, 1, "F128")}, b"a"), "unknown dtype 'F128'"),
        (join({"a": {"dtype": "U8", "shape": [1], "data_offsets": [-1, 0]}}), "a start and an end"),
        (join({"__metadata__": {"step": 1}}), "strings to strings"),
        (join({"__metadata__": {"treevault": "{"}}), "structure cannot be read"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_files_are_refused_with_their_cause(shelf, body, cause):
    with pytest.raises(InvalidInput, match=re.escape(cause)):
        shelf.post("safetensors", body)
