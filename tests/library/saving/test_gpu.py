"""Saves and loads on a real GPU. Each also runs on the CPU, so that the test itself is checked."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from treevault.attrs import track


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def tensors(device):
    large = torch.rand(3000, 1500, device=device)
    return {
        "large": large.repeat(4, 1),
        "turned": large.T,
        "half": large[:7].bfloat16(),
        "flags": large[0] > 0.5,
        "count": torch.tensor(3, device=device),
        "host": torch.rand(5),
    }


def same(found, wanted):
    return all(found[k].device == v.device and torch.equal(found[k], v) for k, v in wanted.items())


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_save_on_a_side_stream_has_the_work_before_it_and_none_after(local, device, call):
    module, tree = torch.get_device_module(device), tensors(device)
    module.synchronize()
    with module.stream(module.Stream()):
        for _ in range(200 if device == "cuda" else 1):  # These are still queued at the save.
            tree["large"].add_(1)
        wanted = {name: tensor.clone() for name, tensor in tree.items()}
        getattr(local, call)("run", tree)
        for tensor in tree.values():
            tensor.zero_()
    module.synchronize()
    assert same(local.load("run"), wanted)
    assert same(local.load("run", into=tree), wanted)


@pytest.mark.gpu
def test_the_snapshot_is_pinned_and_takes_no_memory_on_the_gpu(local):
    tree = [torch.rand(8, 2**20, device="cuda") for _ in range(4)]
    torch.cuda.reset_peak_memory_stats()
    local.save_async("run", tree).result()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()
    assert torch.from_numpy(local._background._snapshots._memory).is_pinned()


def test_a_follower_applies_patches_to_weights_on_the_device(local, device):
    weights = torch.rand(3000, 1000, device=device).bfloat16()
    target = torch.zeros_like(weights)
    local.save("run", weights)
    follower = local.follow("run", into=target, timeout=0)
    for _ in range(3):
        next(follower)
        assert torch.equal(target, weights)
        weights[::10, ::10] += 1
        local.save_async("run", weights).result()
    assert any(chunk.base for chunk in local.inspect("run@2").content.chunks())


def test_fsdp2_resumes_over_nccl(local, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def job(seed):
        torch.manual_seed(seed)
        model = fully_shard(torch.nn.Linear(64, 64, device=device), mesh=mesh)
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        (loss := model(torch.ones(2, 64, device=device)).square().sum()).backward()
        optimizer.step(), optimizer.zero_grad()
        return loss.item()

    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh, world = init_device_mesh(device, (1,)), dist.group.WORLD
        first, second = job(0), job(1)
        step(*first)
        local.save_async("run", list(map(track, first)), process_group=world)
        wanted = [step(*first) for _ in range(3)]
        local.load("run", into=list(map(track, second)), process_group=world)
        assert [step(*second) for _ in range(3)] == wanted
    finally:
        dist.destroy_process_group()


def test_jax_arrays_come_back_to_their_device(local, device):
    import jax

    place = jax.devices(device)[0]
    tree = jax.device_put({"w": np.random.rand(3000, 3000).astype("f4"), "n": np.int32(3)}, place)
    local.save_async("run", tree)
    loaded = local.load("run", like=tree)
    assert all(loaded[k].devices() == {place} and np.array_equal(loaded[k], tree[k]) for k in tree)
