import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treevault
from tests.storage.places import chunk_of, delete, load, save, steps
from treevault_schemas.chunks.chunk import MAX_PATCHES, SMALL_LEAF, Span
from treevault_schemas.chunks.encodings import apply_patches, make_patch
from treevault_schemas.errors import Damaged
from treevault_schemas.runs.refs import parse_ref

SIZE = 400_000


def drifting(count, share=0.01, seed=0, size=SIZE):
    """Bytes in which a few items, at random places, move a little at each step."""
    dice = np.random.default_rng(seed)
    values = dice.integers(0, 256, size, np.uint8)
    for _ in range(count):
        yield {"w": values.tobytes()}
        values[dice.integers(0, size, int(size * share))] += 1


@given(st.sampled_from([1, 2, 4, 8]), st.integers(0, 2**32), st.sampled_from([0, 0.001, 0.1, 1]))
def test_any_change_comes_back_bit_for_bit(width, seed, share):
    dice = np.random.default_rng(seed)
    base, other = (np.frombuffer(dice.bytes(20_000 * width), f"u{width}") for _ in range(2))
    new = np.where(dice.random(len(base)) < share, other, base)
    patch, into = make_patch(base.tobytes(), new.tobytes(), width, True), bytearray(base)
    assert apply_patches([patch], memoryview(into)) and into == new.tobytes()


@given(
    st.lists(st.tuples(st.sampled_from([1, 2, 8]), st.sampled_from([0, 2, 900, 9999])), max_size=8),
    st.integers(0, 2**32),
)
def test_a_chain_of_any_widths_and_densities_gives_its_last_link(changes, seed):
    dice = np.random.default_rng(seed)
    into, patches = bytearray(base := dice.bytes(160_000)), []
    for width, count in changes:
        items = np.frombuffer(bytearray(base), f"u{width}")
        items[dice.integers(0, len(items), count)] -= 3
        patches.append(make_patch(base, base := items.tobytes(), width, True))
    assert apply_patches(patches, memoryview(into)) and into == base


def test_changes_far_apart_come_back():
    base, new = bytes(200_000), b"\1" + bytes(199_998) + b"\2"
    assert (
        apply_patches([make_patch(base, new, 1)], memoryview(into := bytearray(base)))
        and into == new
    )


@given(st.data(), st.booleans())
def test_a_damaged_patch_never_raises(data, dense):
    base, new = bytes(4000), (b"\3\0" * 2000 if dense else b"\3" + bytes(3999))
    patch = bytearray(make_patch(base, new, 2, dense))
    patch[data.draw(st.integers(0, len(patch) - 1))] = data.draw(st.integers(0, 255))
    assert apply_patches([patch], memoryview(bytearray(base))) in (True, False)
    assert not apply_patches([patch[: data.draw(st.integers(0, 12))]], memoryview(bytearray(base)))


def test_each_save_stores_a_share_of_the_chunks_whole_with_their_shortcuts(directory):
    repository, wholes = directory.open(), []
    runs = [drifting(18, seed=seed, size=SMALL_LEAF) for seed in range(28)]
    before = {}
    for step in zip(*runs, strict=True):
        tree = {str(number): leaf["w"] for number, leaf in enumerate(step)}
        save(repository, "r", tree)
        chunks = repository.manifest(parse_ref("r")).content.listed()
        wholes.append(sum(chunk.base is None for chunk in chunks))
        for name, chunk in zip(before, chunks, strict=False):
            if chunk.base is None:
                patch, into = bytearray(chunk.shortcut.stored), memoryview(bytearray(before[name]))
                repository.fetch([(Span(*chunk.shortcut[2:5]), memoryview(patch))])
                assert apply_patches([patch], into) and into == tree[name]
        assert load(repository, "r") == tree
        before = tree
    assert wholes[:3] == [28, 0, 0] and sum(wholes[3:17]) == 28 and max(wholes[3:]) <= 7
    assert wholes[17] == wholes[3] and repository.verify().ok


def test_a_run_is_patches_between_whole_copies(place, repository):
    trees = list(drifting(MAX_PATCHES + 2))
    sizes = [save(repository, "r", tree).new_bytes for tree in trees]
    assert sum(size > SIZE / 50 for size in sizes) == 2
    place.close()
    repository = place.open()
    assert [load(repository, f"r@{step}") for step in range(len(trees))] == trees
    assert save(repository, "r", trees[-1]).new_bytes == 0
    assert save(repository, "another", trees[5]).new_bytes == 0


def test_bases_outlive_their_checkpoints_and_no_more_than_three_copies_stay(place, repository):
    repository.set_retention("r", {"keep_last": 2})
    for tree in drifting(2 * MAX_PATCHES + 4):
        save(repository, "r", tree)
        repository.gc()
        assert load(repository, "r") == tree and place.pack_bytes() < 2.5 * SIZE
    assert repository.verify().ok
    for step in steps(repository, "r"):
        delete(repository, f"r@{step}")
    repository.gc()
    assert not place.packs()


def test_where_everything_changed_only_a_sample_is_read(directory, monkeypatch):
    repository, read = directory.open(), []
    first, second = drifting(2, share=3)
    save(repository, "r", first)
    real = type(directory.files).read_into
    monkeypatch.setattr(
        type(directory.files), "read_into", lambda *a: (read.append(len(a[3])), real(*a))[1]
    )
    assert save(repository, "r", second).new_bytes == SIZE and sum(read) <= 8192


def test_verify_names_every_checkpoint_on_a_damaged_base_and_a_save_goes_on(place, repository):
    trees = list(drifting(5))
    for tree in trees[:4]:
        save(repository, "r", tree)
    place.flip_in(chunk_of(repository, "r@1", "w"), 30)
    for full in (False, True):
        assert [damage.ref for damage in repository.verify(full).damage] == ["r@1", "r@2", "r@3"]
    with pytest.raises(Damaged):
        load(repository, "r@3")
    for step, tree in enumerate(trees):
        save(repository, "r", tree, step)
    assert repository.verify().ok and load(repository, "r@3") == trees[3]


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, "float32", "float64", "complex128", "S3"])
def test_every_dtype_is_patched_without_loss(vault, dtype):
    dice = np.random.default_rng(0)
    raw = dice.integers(0, 256, 96 * 4000, np.uint8)  # As floats, with NaNs of every kind.
    for step in range(2):
        saved = vault.save("r", {"w": raw.view(dtype)})
        assert vault.load("r")["w"].tobytes() == raw.tobytes()
        assert (saved.new_bytes < raw.size / 20) == bool(step)
        raw[dice.integers(0, raw.size, 1000)] ^= 0xFF


def test_with_compress_a_change_to_every_item_is_stored_as_differences(tmp_path):
    dice = np.random.default_rng(0)
    weights = dice.normal(0, 0.02, 100_000).astype("float32")
    with treevault.open(tmp_path, compress=True) as vault:
        whole = vault.save("r", weights).new_bytes
        weights += dice.normal(0, 1e-6, weights.size).astype("float32")
        assert vault.save("r", weights).new_bytes < 0.7 * whole
        assert np.array_equal(vault.load("r"), weights)
