"""What a format writes, read again, is the same tree."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.damage import pack_file
from tests.library.formats.shelf import Given, mapping
from tests.library.formats.trees import COMMON_DTYPES, DTYPES, TYPES, awkward, noise, trees
from treevault.formats import FORMATS
from treevault.formats.descriptions import used_types
from treevault.transfer.reader import Reader
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.errors import Damaged, InvalidInput, PathNotFound, TooLarge
from treevault_schemas.limits import Limits
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Form, Sharded
from treevault_schemas.tree.nodes import LIST, Node, zero_node
from treevault_schemas.tree.paths import select

FORMS = [(name, False) for name in FORMATS] + [("json", True), ("msgpack", True)]
every_form = pytest.mark.parametrize(("format", "flat"), FORMS)
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.fixture(scope="module")
def saved(shelf):
    return shelf.save(awkward(), TYPES)


@every_form
def test_an_awkward_tree_comes_back(shelf, saved, format, flat):
    again = shelf.post(format, shelf.get(format, saved, flat=flat))
    assert shelf.digest(again) == shelf.digest(saved)


@every_form
@pytest.mark.parametrize(
    "path", ["['boxes']", "['values'][1]", "['ordered']['a']", "['zero']", "['long_bytes']"]
)
def test_a_subtree_comes_back_with_only_its_own_types(shelf, saved, format, flat, path):
    part = select(shelf.content(saved).tree, path)
    again = shelf.post(format, shelf.get(format, saved, path=path, flat=flat))
    assert shelf.digest(again) == Content(part, used_types(part, TYPES)).digest


@settings(max_examples=60)
@given(trees(COMMON_DTYPES))
def test_any_tree_comes_back(shelf, drawn):
    ref = shelf.save(*drawn)
    for format, flat in FORMS:
        again = shelf.post(format, shelf.get(format, ref, flat=flat))
        assert shelf.digest(again) == shelf.digest(ref), (format, flat)


@pytest.mark.parametrize("format", ["json", "msgpack", "npz"])
def test_every_dtype_comes_back_bit_for_bit(shelf, format):
    arrays = [noise(dtype, shape) for dtype in DTYPES for shape in [(), (2,), (0, 2), (40, 30)]]
    arrays += [noise(dtype, (1,), seed) for dtype in DTYPES for seed in range(20)]
    ref = shelf.save(Node(LIST, arrays))
    assert shelf.digest(shelf.post(format, shelf.get(format, ref))) == shelf.digest(ref)


@every_format
def test_many_small_arrays_among_large_ones_keep_their_order(shelf, format):
    arrays = [Given(np.full(20_000 if n % 2000 == 7 else n % 3, n)) for n in range(5000)]
    ref = shelf.save(Node(LIST, arrays))
    with Reader(shelf.repository, ref) as reader:
        buffers = list(FORMATS[format].write(reader))
    assert len(buffers) < 20
    assert shelf.digest(shelf.post(format, b"".join(buffers))) == shelf.digest(ref)


@every_format
@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("0:2,::400", np.s_[0:2, ::400]),
        ("-1,-1", np.s_[-1, -1]),
        ("::-1,None", np.s_[::-1, None]),
        ("5:5", np.s_[5:5]),
    ],
)
def test_a_slice_is_one_array(shelf, saved, format, text, index):
    sliced = shelf.post(format, shelf.get(format, saved, path="['large']", slice=text))
    got, expected = shelf.leaf(sliced), shelf.leaf(saved, "['large']")[index]
    assert (got.shape, got.tobytes()) == (expected.shape, expected.tobytes())


@every_format
def test_a_slice_of_a_huge_zero_is_an_array_of_zeros(shelf, format):
    ref = shelf.save(zero_node(Form("float32", (10**9, 10**9))))
    sliced = shelf.post(format, shelf.get(format, ref, slice="5,:3"))
    assert shelf.leaf(sliced).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("format", "options"), [("safetensors", {}), ("npz", {}), ("json", {"slice": ":"})]
)
def test_a_huge_zero_is_refused_at_once_where_it_needs_bytes(shelf, format, options):
    ref = shelf.save(mapping(mu=zero_node(Form("float32", (10**5, 10**5)))))
    assert len(shelf.get("msgpack", ref)) < 200
    with Reader(shelf.repository, ref) as reader, pytest.raises(TooLarge) as caught:
        FORMATS[format].write(reader, path="['mu']", **options)
    assert caught.value.path == "['mu']"


@pytest.mark.parametrize(
    ("format", "options", "error"),
    [
        ("json", {"path": "['nope']"}, PathNotFound),
        ("json", {"slice": "0"}, InvalidInput),
        ("msgpack", {"path": "['large']", "slice": "0,0,0"}, InvalidInput),
        ("npz", {"flat": True}, InvalidInput),
    ],
)
def test_refusals_come_before_the_iterator(shelf, saved, format, options, error):
    with Reader(shelf.repository, saved) as reader, pytest.raises(error):
        FORMATS[format].write(reader, **options)


@every_format
@pytest.mark.parametrize("length", [1024, 100_000])
def test_ties_and_names_below_a_very_long_key_stay_apart(shelf, format, length):
    one, two = noise("int8", (1,)), noise("int8", (2,))
    ref = shelf.save(mapping(**{"k" * length: Node(LIST, [one, two, two, one] * 25)}))
    body = shelf.get(format, ref)
    again = shelf.post(format, body, limits=Limits(key_length=length))
    assert len(body) < 1_000_000 and shelf.digest(again) == shelf.digest(ref)


@every_format
def test_a_sharded_array_comes_back_whole(shelf, format):
    values = np.arange(24.0).reshape(4, 6)
    with Writer(shelf.repository) as writer:
        shards = [((0, at), (4, 3), source_of(values[:, at : at + 3])) for at in (0, 3)]
        ref = shelf.commit(writer, Content(writer.sharded(Given(values).form, Sharded(()), shards)))
    again = shelf.post(format, shelf.get(format, ref))
    assert shelf.digest(again) == shelf.digest(shelf.save(Given(values)))


@every_format
def test_damage_ends_the_reply_unfinished(shelf, format):
    seed = 1000 + list(FORMATS).index(format)
    ref = shelf.save(mapping(w=noise("uint8", (5_000_000,), seed)))
    last = shelf.content(ref).chunks()[-1]
    with pack_file(shelf.root, last).open("r+b") as file:
        file.seek(last.offset)
        file.write(bytes(last.size))
    sent = []
    with Reader(shelf.repository, ref) as reader, pytest.raises(Damaged, match=r"\['w'\]"):
        sent.extend(FORMATS[format].write(reader))
    with pytest.raises(InvalidInput):
        shelf.post(format, b"".join(sent))


@every_format
@settings(max_examples=40)
@given(data=st.data())
def test_every_truncation_is_refused(shelf, saved, format, data):
    body = shelf.get(format, saved, path="['boxes']")
    with pytest.raises(InvalidInput):
        shelf.post(format, body[: data.draw(st.integers(0, len(body) - 1))])


@every_format
def test_trailing_bytes_are_refused(shelf, saved, format):
    body = shelf.get(format, saved, path="['boxes']")
    for tail in (b"0", body):
        with pytest.raises(InvalidInput, match=r"trailing bytes|not at its start"):
            shelf.post(format, body + tail)


@every_format
@pytest.mark.parametrize("nested", [False, True])
def test_every_format_limits_the_length_of_keys(shelf, format, nested):
    def body(length):
        tree = mapping(**{"k" * length: Given(np.arange(2))})
        return shelf.get(format, shelf.save(mapping(a=tree) if nested else tree))

    shelf.post(format, body(1024))
    with pytest.raises(TooLarge, match="has 1025 characters; the limit is 1024"):
        shelf.post(format, body(1025))
