"""Our npz against NumPy's, both ways."""

import io
import os
import struct
import tempfile
import warnings
import zipfile

import numpy as np
import pytest

from tests.library.formats.shelf import Given, mapping
from tests.library.formats.trees import noise
from treevault.formats import npz
from treevault_schemas.errors import InvalidInput, StorageFull, TooLarge
from treevault_schemas.limits import Limits
from treevault_schemas.tree.nodes import DICT, Node


def savez(save=np.savez, **arrays):
    with warnings.catch_warnings(action="ignore"):
        save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(*members, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), zipfile.ZipFile(file, "w", compression) as zip:
        for name, data in members:
            zip.writestr(name, data)
    return file.getvalue()


def npy(descr="'|u1'", shape="(1,)", data=b"x"):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpys_files_are_read_in_every_layout(shelf, save):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "fortran": np.asfortranarray(cube),
        "big": cube.astype(">i4"),
        "spooled": np.asfortranarray((np.arange(2_200_000) % 7).astype(">f8").reshape(2000, -1)),
        "text": np.array(["a", "ß"], ">U2"),
        "records": np.array([(1, 2)], [("α", ">i2"), ("b", "f4")]),  # noqa: RUF001
        "when": np.array(["2026-01-01"], "M8[D]"),
        "a/b": np.array(5),
        "empty": np.zeros((0, 3)),
    }
    ref = shelf.post("npz", savez(save, **arrays))
    reply = np.load(io.BytesIO(shelf.get("npz", ref)))
    for name, array in arrays.items():
        np.testing.assert_array_equal(shelf.leaf(ref, f"[{name!r}]"), array)
        np.testing.assert_array_equal(reply[name], array)
    fortran, big, *_ = shelf.content(ref).leaves
    assert (fortran.form.order, big.form.big_endian) == ((2, 1, 0), True)


def test_a_plain_dict_of_arrays_gets_no_extra_member(shelf):
    ref = shelf.save(mapping(b=Given(np.ones(2)), a=Given(np.ones(1))))
    assert np.load(io.BytesIO(shelf.get("npz", ref))).files == ["b", "a"]


def test_bfloat16_survives_numpy_loading_and_saving_the_file(shelf):
    ref = shelf.save(mapping(layer=mapping(w=noise("bfloat16", (3,))), step=3))
    arrays = dict(np.load(io.BytesIO(shelf.get("npz", ref))))
    assert arrays["layer.w"].dtype == "V2"
    assert shelf.digest(shelf.post("npz", savez(**arrays))) == shelf.digest(ref)
    with pytest.raises(InvalidInput, match="was saved as bfloat16"):
        shelf.post("npz", savez(**arrays | {"layer.w": np.ones(3, np.float16)}))


def test_names_stay_apart_and_inside_the_folder(shelf):
    keys = ["a", "a.npy", "../up", "/root", "nul\0", "x/y"]
    ref = shelf.save(Node(DICT, [Given(np.array(n)) for n in range(6)], keys))
    arrays = np.load(io.BytesIO(shelf.get("npz", ref)))
    names = ["a", "a.npy~2", "..%2Fup", "%2Froot", "nul%00", "x/y"]
    assert [arrays[name] for name in names] == list(range(6))


def overlapping():
    body = bytearray(zipped(("a.npy", npy()), ("b.npy", npy())))
    struct.pack_into("<I", body, body.rindex(b"PK\1\2") + 42, 0)
    return bytes(body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "truncated"),
        (npy(), "no npz"),
        (savez(a=np.array([{}])), r"\['a'\]: it is an object array"),
        (zipped(("a.npy", npy("[('x', 'O')]"))), "object array"),
        (zipped(("a.npy", npy()), ("a", npy())), "occurs twice"),
        (zipped(("notes.txt", "hello, world")), r"\['notes.txt'\]: it is no .npy"),
        (zipped(("a.npy", npy(shape="(10**9,)"))), "header cannot be read"),
        (zipped(("a.npy", npy(shape="(1000000000000,)"))), "needs 1000000000000 bytes, but 1"),
        (zipped(("a.npy", npy(shape="(-1,)"))), "none negative"),
        (zipped(("a.npy", npy(data=b"xy"))), "needs 1 bytes, but 2"),
        (zipped(("a.npy", npy(data=b"!"))).replace(b"}!", b"}?"), r"\['a'\].*CRC"),
        (zipped(("a.npy", npy()), compression=zipfile.ZIP_BZIP2), "other than by deflate"),
        (overlapping(), "overlap"),
    ],
    ids=lambda value: value if type(value) is str else "",
)
def test_bad_files_are_refused_with_their_cause(shelf, body, cause):
    with pytest.raises(InvalidInput, match=cause):
        shelf.post("npz", body)


def test_a_zip_bomb_is_refused_by_its_directory(shelf, monkeypatch):
    body = savez(np.savez_compressed, a=np.zeros(2_000_000))
    assert not shelf.leaf(shelf.post("npz", body), "['a']").any()
    with pytest.raises(TooLarge, match="the limit is 1000000"):
        shelf.post("npz", body, limits=Limits(checkpoint_bytes=10**6))
    monkeypatch.setattr(npz, "_UNPACKED_BYTES", 10**6)
    with pytest.raises(TooLarge, match="zip bomb"):
        shelf.post("npz", body)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_scratch_disk_is_storage_full(shelf, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    with pytest.raises(StorageFull):
        shelf.post("npz", savez(a=np.ones(2)))
