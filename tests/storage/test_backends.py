"""What the repository relies on, asked of every backend."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treevault
from treevault_storage.backends import open_backend

EMULATORS = ["fake_gcs", *(pytest.param(n, marks=pytest.mark.slow) for n in ("seaweed", "azurite"))]


@pytest.fixture(params=["directory", *EMULATORS])
def location(request, tmp_path):
    if request.param == "directory":
        (tmp_path / "vault").mkdir()
        return tmp_path / "vault"
    return request.getfixturevalue(request.param).location()


@pytest.fixture
def files(location):
    return open_backend(location, 30)


def written(files, key, *pieces):
    new = files.create(key)
    for piece in pieces:
        new.write(memoryview(piece))
    return new.finish()


@pytest.mark.parametrize("size", [0, 1, 5 << 20, (11 << 20) + 3])
def test_a_file_comes_back_as_it_was_written(files, size):
    data = random.Random(size).randbytes(size)
    files.add("a/whole", data)
    stat = written(files, "a/pieces", data[:1], b"", data[1:1000], data[1000:])
    assert files.get("a/whole") == files.get("a/pieces") == data
    assert stat[:2] == files.stat("a/pieces")[:2] and stat.size == size
    into = bytearray(size)
    assert files.read_into("a/pieces", 0, memoryview(into)) == size and into == data


def test_a_read_gives_the_bytes_that_the_file_has(files):
    data, seeded = bytes(range(200)), random.Random(0)
    files.add("a/b", data)
    ranges = [(0, 0), (0, 201), (199, 1), (199, 2), (200, 1), (900, 5)]
    for offset, length in ranges + [seeded.sample(range(260), 2) for _ in range(20)]:
        into, expected = bytearray(length), data[offset : offset + length]
        assert files.read_into("a/b", offset, memoryview(into)) == len(expected)
        assert into[: len(expected)] == expected


def test_an_absent_file_is_none(files):
    assert files.get("a/b") is files.stat("a/b") is None
    assert files.read_into("a/b", 0, memoryview(bytearray(1))) is None
    assert files.keys("a") == []


def test_an_aborted_file_leaves_nothing(files):
    new = files.create("a/b")
    new.write(bytes(6 << 20))
    new.abort()
    assert files.keys("a") == []


def test_the_stamp_changes_with_the_file_and_not_with_a_read(files):
    before = written(files, "a/b", b"right")
    assert files.get("a/b") == b"right" and files.stat("a/b")[:2] == before[:2]
    files.remove(["a/b"])
    files.add("a/b", b"wrong")
    assert files.stat("a/b").stamp != before.stamp


def test_a_listing_has_one_folder_at_any_depth(files):
    for key in ("a/b", "a/c/d", "ab/c", "e"):
        files.add(key, b".")
    assert sorted(files.keys("a")) == ["a/b", "a/c/d"]


def test_a_removal_passes_over_absent_files(files):
    for key in "abcd":
        files.add(f"f/{key}", b".")
    files.remove([])
    files.remove(["f/absent", "f/a", "f/gone", "f/b", "f/c", "f/none"])
    assert files.keys("f") == ["f/d"]


@pytest.mark.slow
@pytest.mark.parametrize("location", ["directory", "seaweed", "azurite"], indirect=True)
def test_listings_and_removals_go_past_one_page(files):
    keys = [f"many/{number:04}" for number in range(1005)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: files.add(key, b"."), keys))
    assert sorted(files.keys("many")) == keys
    files.remove(keys)
    assert files.keys("many") == []


def test_the_marker_can_be_replaced(files):
    files.add("marker", b"the first")
    files.replace("marker", b"next")
    files.sync("")
    assert files.get("marker") == b"next"


def test_a_vault_saves_loads_and_gives_space_back(location, files, tmp_path):
    def stored():
        return sum(files.stat(key).size for key in files.keys("packs"))

    trees = [{"w": np.random.default_rng(seed).random(1 << 20), "n": seed} for seed in range(2)]
    with treevault.open(location) as vault:
        for tree in trees:
            vault.save("run", tree)
        assert stored() > 2 * trees[0]["w"].nbytes
        vault.delete("run@0")
        vault.gc()
        assert stored() < 1.25 * trees[0]["w"].nbytes
    with treevault.open(location) as vault:
        np.testing.assert_equal(vault.load("run"), trees[1])
        assert vault.verify().ok
