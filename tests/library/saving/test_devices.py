"""The branches that arrays on a GPU, a TPU or Apple's MPS take, made to run on the CPU."""

import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

from treevault.adapters.jax import memory as jax_memory
from treevault.adapters.torch import memory as torch_memory

VALUES = np.arange(8 * 50 * 30, dtype=np.float32).reshape(8 * 50, 30)


@pytest.fixture
def jax_device(monkeypatch):
    monkeypatch.setattr(jax_memory, "is_addressable", lambda _: False)
    monkeypatch.setattr(jax_memory, "PIECE_BYTES", 1024)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("memory_kind", ["device", "pinned_host"])
def test_large_shards_are_saved_and_loaded_under_a_mesh(local, jax_device, kind, memory_kind):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(kind,))
    tree = [
        jax.device_put(VALUES, jax.NamedSharding(mesh, spec, memory_kind=memory_kind))
        for spec in (jax.P("d"), jax.P())
    ]
    with jax.set_mesh(mesh):
        with jax.transfer_guard("disallow"):
            local.save("run", tree)
            local.save_async("run", tree)
        for step in range(2):
            for saved, back in zip(tree, local.load(f"run@{step}", like=tree), strict=True):
                assert back.sharding == saved.sharding and np.array_equal(back, VALUES)


@settings(max_examples=10)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 40))
def test_the_pieces_are_the_array_and_none_is_too_large(shape, most):
    values = np.arange(np.prod(shape), dtype=np.int32).reshape(shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax_memory, "PIECE_BYTES", 4 * most)
        pieces = list(jax_memory.downloads(jax.device_put(values)))
    assert b"".join(pieces) == values.tobytes() and max(map(len, pieces)) <= 4 * most


def test_one_array_compiles_one_program(local, jax_device, caplog):
    array = jax.device_put(VALUES[:397])
    with jax.log_compiles():
        local.save("run", array)
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.parametrize("rows", [2, 4000])
def test_no_host_copy_is_left_behind(local, monkeypatch, rows):
    # JAX copies int4 for NumPy even on the CPU, as it does every dtype on a GPU.
    monkeypatch.setattr(jax_memory, "PIECE_BYTES", 1024)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    tree = [jax.device_put(np.ones((rows, 4), jnp.int4), to) for to in (sharding, None)]
    local.save("run", tree)
    held = [tree[1], *(shard.data for array in tree for shard in array.addressable_shards)]
    assert [array._npy_value is None for array in held] == [True] * 4
    np.asarray(tree[1])
    assert tree[1]._npy_value is not None


def test_copies_to_a_device_other_than_cuda_run_one_at_a_time(local, monkeypatch):
    values = torch.arange(6_000_000.0)
    staging, inside, most = torch_memory._staging, set(), []

    def watched(like):
        inside.add(threading.get_ident())
        time.sleep(0.01)
        most.append(len(inside))
        inside.discard(threading.get_ident())
        return staging(like)

    monkeypatch.setattr(torch_memory, "is_addressable", lambda _: False)
    monkeypatch.setattr(torch_memory, "_staging", watched)
    local.save("run", values)
    assert torch.equal(local.load("run", into=torch.zeros_like(values)), values)
    assert len(most) >= 12 and max(most) == 1
