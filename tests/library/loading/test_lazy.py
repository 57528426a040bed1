"""`load(lazy=True)`: what it reads, what it keeps alive, and what saving it again moves."""

import copy
import pickle
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import treevault
from tests.corpus import EXACT, WITH_FUNCTIONS
from tests.corpus.compare import differences
from tests.damage import bytes_under, flip_a_bit
from treevault import InvalidInput, LazyArray
from treevault.loading import read_ahead
from treevault_schemas.chunks.chunk import CHUNK_SIZE

SHAPE = (6, 601, 701)
NUMBERS = np.arange(np.prod(SHAPE), dtype=np.int32).reshape(SHAPE)


def noise(seed, size=100_000):
    return np.random.default_rng(seed).random(size)


def sharded(values):
    return jax.device_put(values, jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d")))


def fetches(vault, monkeypatch):
    """Note the bytes of each fetch from now on."""
    sizes, fetch = [], vault.store.fetch

    def noted(reads):
        sizes.append(sum(span.size for span, _ in reads))
        fetch(reads)

    monkeypatch.setattr(vault.store, "fetch", noted)
    return sizes


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with treevault.open(tmp_path_factory.mktemp("vault")) as vault:
        arrays = {"numpy": NUMBERS, "torch": torch.from_numpy(NUMBERS), "jax": sharded(NUMBERS)}
        yield vault, vault.load(vault.save("numbers", arrays), lazy=True)


def axis_index(size):
    positions = st.integers(-size, size - 1)
    masks = st.integers(0, 9).map(lambda seed: noise(seed, size) < 3 / size)
    return positions | st.slices(size) | st.lists(positions, max_size=3) | masks


ADVANCED = st.tuples(*map(axis_index, SHAPE), st.integers(1, 3), st.booleans()).map(
    lambda drawn: (None,) * drawn[4] + drawn[: drawn[3]]
)


@settings(max_examples=120)
@given(
    st.sampled_from(["numpy", "torch", "jax"]), basic_indices(SHAPE, allow_newaxis=True) | ADVANCED
)
def test_an_index_gives_what_numpy_gives(shared, framework, index):
    lazy = shared[1][framework]
    try:
        expected = NUMBERS[index]
    except IndexError:
        with pytest.raises(IndexError):
            lazy[index]
        return
    got = lazy[index]
    classes = {"numpy": type(expected), "torch": torch.Tensor, "jax": jax.Array}
    assert isinstance(got, classes[framework]) and got.dtype == lazy.dtype
    assert got.shape == expected.shape and np.array_equal(got, expected)


@pytest.mark.parametrize(
    "index",
    [NUMBERS % 999_999 == 0, (..., [[700], [0]]), ([], 1), True, torch.tensor([5, 0]), np.int8(-1)],
)
def test_the_rarer_indexes(shared, index):
    assert differences(NUMBERS[index].copy(), shared[1]["numpy"][index].copy()) == []


def test_a_lazy_array_describes_itself(shared):
    tree = shared[1]
    lazy = tree["jax"]
    assert (lazy.shape, lazy.ndim, len(lazy), lazy.nbytes) == (SHAPE, 3, 6, NUMBERS.nbytes)
    assert lazy.sharding == ({"d": 2}, treevault.PartitionSpec("d")) and not tree["torch"].sharding
    assert repr(tree["torch"]) == "LazyArray(int32[6, 601, 701], torch)" and "'d': 2" in repr(lazy)
    assert np.array_equal(np.asarray(lazy), NUMBERS) and copy.deepcopy(tree)["jax"] is lazy
    for misuse in (
        lambda: pickle.dumps(lazy),
        lambda: lazy.__setitem__(0, 1),
        lambda: bool(lazy),
        lambda: lazy == 0,
        lambda: lazy != tree["numpy"],
    ):
        with pytest.raises(TypeError):
            misuse()
    with pytest.raises(IndexError):
        lazy[6]


def test_opening_reads_no_array_and_rows_read_their_chunks(vault, monkeypatch):
    table = noise(0, (4096, 640))
    vault.save(
        "run", {"table": table, "key": jax.random.key(0), "sparse": torch.eye(2).to_sparse()}
    )
    sizes = fetches(vault, monkeypatch)
    tree = vault.load("run", lazy=True)
    lazy = tree["table"]
    assert tree["key"][...] == jax.random.key(0) and tree["sparse"].is_sparse and sum(sizes) < 100
    sizes.clear()
    assert np.array_equal(lazy[815:825], table[815:825]) and sum(sizes) == 2 * CHUNK_SIZE
    assert np.array_equal(lazy[[3000, 1, 2]], table[[3000, 1, 2]]) and sum(sizes) == 4 * CHUNK_SIZE


@pytest.mark.parametrize("name", EXACT | WITH_FUNCTIONS)
def test_any_tree_is_the_same_after_a_lazy_load_and_a_save(shared, name):
    vault = shared[0]
    saved = vault.save("first", (EXACT | WITH_FUNCTIONS)[name]())
    again = vault.save("again", vault.load(saved, lazy=True))
    assert vault.inspect(again).content.digest == vault.inspect(saved).content.digest


def test_no_class_is_needed_and_an_opaque_node_can_be_changed(local):
    @dataclass
    class State:
        params: dict
        step: int

    local.save("run", State({"w": noise(0)}, 3))
    tree = local.load("run", lazy=True)
    assert type(treevault.at(tree, "params.w")) is LazyArray and tree.params["w"].size == 100_000
    assert np.array_equal(local.load("run", like=tree, unknown="opaque").params["w"], noise(0))
    tree["step"] = 0
    loaded = local.load(local.save("new", tree), like=State({"w": noise(1)}, 9))
    assert differences(State({"w": noise(0)}, 0), loaded) == []


def test_reading_in_turn_fetches_ahead_and_other_reading_does_not(local, monkeypatch):
    monkeypatch.setattr(read_ahead, "_MOST_BYTES", 2**20)
    arrays = [noise(seed, 300_000 if seed == 200 else 1000) for seed in range(400)]
    local.save("run", arrays)
    tree, sizes = local.load("run", lazy=True), fetches(local, monkeypatch)
    assert all(np.array_equal(tree[n][...], arrays[n]) for n in range(1, 400, 50))
    assert sizes == [8000] * 8
    sizes.clear()
    for lazy, array in zip(tree, arrays, strict=True):
        lazy[...][0] = -1  # What was handed out belongs to the program.
        assert array.size > 1000 or lazy is not tree[100] or np.array_equal(lazy[...], array)
    assert len(sizes) < 12 and sorted(sizes)[-2] <= 2**20
    assert all(map(np.array_equal, map(np.asarray, tree), arrays))


def test_damage_ahead_fails_only_the_array_that_has_it(local, tmp_path):
    local.save("run", [noise(seed, 10_000) for seed in range(6)])
    flip_a_bit(local, tmp_path / "local", "run", "[4]")
    tree = local.load("run", lazy=True)
    assert all(np.array_equal(tree[seed][...], noise(seed, 10_000)) for seed in range(4))
    for index in (..., 5):
        with pytest.raises(treevault.Damaged, match=r"\[4\]"):
            tree[4][index]


@pytest.mark.parametrize("size", [10, 100_000])
def test_it_outlives_its_checkpoint_and_can_be_saved_again(vault, size):
    vault.save("run", {"w": noise(0, size)}, step=1)
    tree = vault.load("run", lazy=True)
    vault.save("run", {"w": noise(1, size)}, step=1, overwrite=True)
    vault.delete_run("run")
    vault.gc()
    assert np.array_equal(tree["w"][...], noise(0, size))
    saved = vault.save("rescued", tree)
    del tree
    vault.gc()
    assert saved.parent is None and np.array_equal(vault.load(saved)["w"], noise(0, size))


def test_the_last_array_or_closing_ends_the_lease(tmp_path):
    with treevault.open(tmp_path) as vault:
        vault.save("a", [noise(0), noise(1)])
        vault.save("b", [noise(2)])
        kept, other = vault.load("a", lazy=True)[0], vault.load("b", lazy=True)
        vault.delete_run("a")
        vault.delete_run("b")
        vault.gc()
        before = bytes_under(tmp_path)
        del kept
        vault.gc()
        assert bytes_under(tmp_path) < before - 1_000_000
        before = bytes_under(tmp_path)
    with treevault.open(tmp_path) as vault:
        for use in (lambda: other[0][0], lambda: vault.save("c", other)):
            with pytest.raises(InvalidInput, match="vault was closed"):
                use()
        vault.gc()
        assert bytes_under(tmp_path) < before - 500_000


def job():
    tied = torch.from_numpy(noise(1))
    model = {"emb": tied, "out": tied, "head": noise(2), "bias": noise(3, 5)}
    return {"model": model | {"split": sharded(noise(4).astype("float32"))}, "opt": noise(5)}


@pytest.mark.parametrize("in_background", [False, True])
def test_saved_into_its_own_vault_it_moves_only_what_is_new(vault, monkeypatch, in_background):
    vault.save("big", expected := job(), step=100)
    tree, sizes = vault.load("big", lazy=True), fetches(vault, monkeypatch)
    for each in (tree, expected):
        del each["opt"]
        each["model"]["head"] = noise(6)
    saved = vault.save_async("small", tree).result() if in_background else vault.save("small", tree)
    assert (sizes, saved.new_bytes, saved.parent) == ([], noise(6).nbytes, "big@100")
    whole = vault.save("whole", expected)
    assert vault.inspect(saved).content.digest == vault.inspect(whole).content.digest
    assert vault.save("small", tree, parent="whole").parents == ("whole@0",)


def test_another_handle_on_the_vault_moves_nothing_and_another_vault_gets_all(
    local, tmp_path, monkeypatch
):
    digest = local.inspect(local.save("big", job() | {"table": NUMBERS})).content.digest
    tree, sizes = local.load("big", lazy=True), fetches(local, monkeypatch)
    with treevault.open(tmp_path / "local") as same:
        assert same.save("again", tree).parent == "big@0" and sizes == []
    with treevault.open(tmp_path / "other") as other:
        other.save("big", 1)
        saved = other.save_async("copy", tree).result()
        assert saved.parent is None and other.inspect(saved).content.digest == digest
        assert np.array_equal(other.load(saved)["table"], NUMBERS)


@pytest.mark.slow
def test_surgery_on_a_bucket(seaweed):
    with treevault.open(seaweed.location()) as vault:
        vault.save("big", {"table": NUMBERS, "opt": noise(0)})
        tree = vault.load("big", lazy=True)
        vault.delete_run("big")
        vault.gc()
        assert np.array_equal(tree["table"][2, 290:300], NUMBERS[2, 290:300])
        saved = vault.save("small", {"renamed": tree["table"]})
        assert saved.new_bytes == 0 and np.array_equal(vault.load(saved)["renamed"], NUMBERS)


def test_the_options_that_apply_and_those_that_cannot(local):
    local.save("run", {"model": {"a.w": torch.ones(2).bfloat16()}})
    tree = local.load("run", lazy=True, path="model", rename={"a.": "b."}, framework="numpy")
    assert tree["b.w"][...].dtype == tree["b.w"].dtype == "bfloat16"
    like = local.load("run", lazy=True)
    assert differences(local.load("run"), local.load("run", like=like)) == []
    with pytest.raises(InvalidInput, match="transform="):
        local.load("run", lazy=True, into=like)
