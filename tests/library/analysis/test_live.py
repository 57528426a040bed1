"""A checkpoint against the tree in this process."""

from dataclasses import replace

import numpy as np
import pytest

from tests.library.analysis.exact import save_sharded
from treevault import Unsupported
from treevault.attrs import track
from treevault_schemas.chunks.chunk import CHUNK_SIZE


def test_a_live_tree_differs_as_its_checkpoint_would(vault):
    tied = np.arange(9e4)
    old = {"a": tied, "b": tied, "f": np.ones((300, 400)).T, "gone": 1, "n": np.ones(2), "s": b"x"}
    new = {"a": tied, "b": -tied, "f": np.eye(300, 400).T, "new": 2, "n": np.ones(3), "s": b"y"}
    vault.save("r", old)
    assert vault.diff("r", old).same and vault.diff("r", vault.load("r", lazy=True)).same
    live = vault.diff("r", new, layers=True)
    assert len(live.changes) == 6
    assert replace(live, b="r@1") == vault.diff("r@0", vault.save("r", new), layers=True)
    assert vault.diff("r@0", vault.load("r@1", lazy=True)).changes == live.changes
    with pytest.raises(Unsupported, match="cannot be compared"):
        vault.diff("r", {"a": object()})


def test_only_the_chunks_that_differ_are_read(local, reads):
    tree = [np.arange(CHUNK_SIZE, dtype="f4"), np.ones(5)]
    local.save("r", tree)
    assert local.diff("r", tree).same and reads == []
    tree[0][-1] += 3
    [change] = local.diff("r", tree).changes
    assert (change.path, change.elements, change.max_abs) == ("[0]", 1, 3)
    assert sum(span.size for span in reads) == CHUNK_SIZE


def test_a_tracked_model_and_its_optimizer(local):
    import torch

    model = torch.nn.BatchNorm1d(2)
    state = {"model": track(model), "opt": track(optimizer := torch.optim.Adam(model.parameters()))}
    model(torch.randn(3, 2)).sum().backward(), optimizer.step()
    local.save("r", state)
    local.save("plain", dict(model.state_dict()))
    assert local.diff("r", state).same and local.diff("plain", track(model)).same
    model.bias.data[1] += 1
    [change] = local.diff("r", track(model), path="model").changes
    assert change.path == "['model']['bias']"


@pytest.mark.parametrize("axis", [0, 1])
def test_jax_arrays_in_the_saved_layout_or_another(local, reads, axis):
    import jax

    mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, -1), ("x", "y"))
    values = np.arange(4e4, dtype="f4").reshape(200, 200)

    def placed(values, axis):
        return {"w": jax.device_put(values, jax.NamedSharding(mesh, jax.P(*[None] * axis, "x")))}

    local.save("r", placed(values, 0))
    assert local.diff("r", placed(values, axis)).same and bool(reads) == bool(axis)
    assert (
        local.diff("r", placed(values + np.eye(200, dtype="f4"), axis)).changes[0].elements == 200
    )


@pytest.mark.parametrize("rank", range(4))
def test_each_rank_answers_for_what_it_holds_also_as_a_replica(local, rank):
    import torch
    import torch.distributed as dist
    from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from treevault import PerRank

    values = np.arange(12.0).reshape(4, 3)
    ref = save_sharded(local, "r", values, 0, 2)
    local.save("own", {"seed": [10, 11, 12, 13]})
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=4)
    try:
        part = torch.from_numpy(values[2 * (rank % 2) :][:2].copy())
        tree = {
            "w": DTensor.from_local(part, init_device_mesh("cpu", (2, 2)), [Replicate(), Shard(0)])
        }
        assert local.diff(ref, tree).same and local.diff("own", {"seed": PerRank(10 + rank)}).same
        part[0, 0] += 5
        [change] = local.diff(ref, tree).changes
        assert (change.elements, change.max_abs) == (1, 5)
    finally:
        dist.destroy_process_group()
