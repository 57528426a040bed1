import json

import numpy as np
import pytest
import torch.utils._pytree as torch_pytree
from hypothesis import given
from hypothesis import strategies as st

from tests import corpus
from treevault.objects.flatten import flatten
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.errors import InvalidInput
from treevault_schemas.manifest.content import decode_content, encode_content
from treevault_schemas.tree.scalars import decode_scalar, encode_scalar
from treevault_schemas.tree.shards import check_cover
from treevault_schemas.tree.treespec import encode_treespec

SCALARS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.binary()
    | st.text(st.characters()),
    lambda inner: st.lists(inner).map(tuple),
)
HASH = "ab" * 32


@given(SCALARS)
def test_a_scalar_survives_strict_json(value):
    text = json.dumps(encode_scalar(value), allow_nan=False, ensure_ascii=False).encode()
    assert repr(decode_scalar(json.loads(text))) == repr(value)


@pytest.mark.parametrize(
    "name", ["int keys", "key order", "empty containers", "deque with maxlen", "tuples and lists"]
)
def test_a_treespec_has_torchs_bytes(name):
    tree = corpus.EXACT[name]()
    flat = flatten(tree)
    assert json.dumps(encode_treespec(flat.tree, flat.types)) == torch_pytree.treespec_dumps(
        torch_pytree.tree_structure(tree)
    )


def test_torch_reads_enum_keys_as_enums():
    tree = corpus.EXACT["enum keys"]()
    flat = flatten(tree)
    spec = torch_pytree.treespec_loads(json.dumps(encode_treespec(flat.tree, flat.types)))
    assert repr(spec.unflatten(tree.values())) == repr(tree)


def manifest(shape, *chunks, row=(0,)):
    leaf = {"type": None, "context": None, "children_spec": []}
    spec = {"type": "builtins.dict", "context": '["w"]', "children_spec": [leaf]}
    forms = [{"dtype": "uint8", "shape": shape}]
    return {
        "treespec": [1, spec],
        "types": {},
        "forms": forms,
        "leaves": [list(row) if type(row) is tuple else row],
        "files": {},
        "packs": [HASH[:48]],
        "chunks": list(chunks),
    }


def test_a_manifest_that_fits_its_chunks_is_written_as_it_was_read():
    data = manifest([10], [HASH[:32], 0, 90, 3, HASH[:32], 0, 0, 10])
    assert encode_content(decode_content(data)) == data


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (manifest([10], [HASH[:32], 0, 0, 11]), "cannot lie in the range"),
        (manifest([10], [HASH[:32], 0, -1, 10]), "cannot lie in the range"),
        (manifest([10], [HASH[:32], 0, 0, 10] * 2), "cannot lie in the range"),
        (manifest([10], [HASH[:32], 0, 0, 5] * 17), "up to 15 bases"),
        (manifest([10], [HASH[:32], 1, 0, 10]), "an index into packs"),
        (manifest([10], [HASH, 0, 0, 10]), "32 lower-case hex digits"),
        (manifest([10], ["A" * 32, 0, 0, 10]), "32 lower-case hex digits"),
        (manifest([10], ["\ud800" * 32, 0, 0, 10]), "32 lower-case hex digits"),
        (manifest([10], [HASH[:32], False, 0, 10]), "an index into packs"),
        (manifest([10], [HASH[:32], 0, 0.0, 10]), "cannot lie in the range"),
        (manifest([10], [HASH[:32], 0, 0, 10], row=(-1,)), "an index into forms"),
        (manifest([CHUNK_SIZE + 1], [HASH, 0, 0, CHUNK_SIZE]), "need 2 chunks"),
        (manifest([10], row={"$tie": 0}), "earlier leaf"),
        (
            manifest([10], row=(0, {"mesh": [], "spec": [], "shards": [[[0], [5]]]})),
            "5 of the array's 10",
        ),
    ],
)
def test_a_record_that_does_not_fit_is_refused_with_its_path(data, cause):
    with pytest.raises(InvalidInput, match=cause) as error:
        decode_content(data)
    assert error.value.path == "['w']"


@given(st.lists(st.tuples(*[st.integers(0, 2)] * 4), max_size=4))
def test_cover_agrees_with_counting(corners):
    boxes = [((min(a, b), min(c, d)), (abs(a - b), abs(c - d))) for a, b, c, d in corners]
    counts = np.zeros((2, 2), int)
    for (row, column), (rows, columns) in boxes:
        counts[row : row + rows, column : column + columns] += 1
    if (counts == 1).all():
        check_cover((2, 2), boxes)
    else:
        with pytest.raises(InvalidInput):
            check_cover((2, 2), boxes)


def test_an_overlap_that_hides_a_gap_is_refused():
    with pytest.raises(InvalidInput, match="overlap"):
        check_cover((2, 2), [((0, 0), (1, 2)), ((0, 0), (2, 1))])
