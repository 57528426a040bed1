"""The private parts of torch and JAX that the adapters use are still where they were."""

import threading

import jax
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from treevault.adapters.jax import private as jax_private
from treevault.adapters.torch import private as torch_private


def test_torch_has_them():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        before = store.num_keys()
        torch_private.default_store().set("key", "value")
        assert store.num_keys() == before + 1
        mesh = init_device_mesh("cpu", (1,))
        one, other = (distribute_tensor(torch.ones(3, 2), mesh, [Shard(0)]) for _ in range(2))
        assert torch_private.local_box(one) == ((0, 0), (3, 2))
        assert torch_private.local_tensor(one).data_ptr() == one.to_local().data_ptr()
        place = torch_private.local_place
        assert place(one) == place(one.detach()) != place(other)
    finally:
        dist.destroy_process_group()
    state = {"a": [0, {"b": 0}]}
    torch_private.set_in_state_dict(state, ("a", 1, "b"), 5)
    assert state == {"a": [0, {"b": 5}]}


def test_jax_has_them(monkeypatch):
    assert jax_private.coordination_client() is None
    monkeypatch.setitem(vars(jax_private.global_state), "shutdown", None)
    lock, taken = threading.Lock(), []
    monkeypatch.setattr(
        type(jax_private.global_state), "shutdown", lambda _: taken.append(lock.locked())
    )
    jax_private.shut_down_under(lock)
    jax.distributed.shutdown()
    assert taken == [True]
