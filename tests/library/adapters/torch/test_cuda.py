"""Generators and placement on GPUs: on real ones where there are any, and with stand-ins always."""

import pytest
import torch
import torch.distributed as dist

from treevault.adapters.torch.arrays import TorchArrays
from treevault.attrs import track, track_rng
from treevault.loading import match_marker


class Average:
    def __init__(self, *shadow):
        self.shadow = list(shadow)

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@pytest.fixture
def new_process(monkeypatch):
    """Resets torch.cuda's own Python code to a start with two GPUs, whose generators are CPUs'."""

    def start(current):
        for owner, name, value in [
            (torch.cuda, "_initialized", False),
            (torch.cuda, "_cudart", object()),
            (torch.cuda, "_queued_calls", []),
            (torch.cuda, "_lazy_seed_tracker", torch._utils._LazySeedTracker()),
            (torch.cuda, "default_generators", (torch.Generator(), torch.Generator())),
            (torch.cuda, "is_available", lambda: True),
            (torch.cuda, "device_count", lambda: 2),
            (torch.cuda.random, "device_count", lambda: 2),
            (torch._C, "_cuda_getDeviceCount", lambda: 2),
            (torch._C, "_cuda_init", lambda: None),
            (torch._C, "_cuda_getDevice", lambda: current),
        ]:
            monkeypatch.setattr(owner, name, value, raising=False)
        torch.manual_seed(0)

    return start


def draw(gpu):
    torch.cuda.init()
    return torch.rand((), generator=torch.cuda.default_generators[gpu]).item()


@pytest.mark.parametrize(
    ("current", "used", "new_current", "new_used", "started"),
    [
        (0, 0, 0, 0, True),
        (0, 1, 0, 1, True),  # model.to("cuda:1")
        (0, 0, 0, 0, False),  # The load comes before the first use of a GPU.
        (1, 1, 0, 1, False),  # The load comes before set_device(1).
        (0, 0, 1, 1, True),  # The job resumes on another GPU.
    ],
)
def test_the_gpu_in_use_goes_on_drawing(
    local, new_process, current, used, new_current, new_used, started
):
    new_process(current)
    draw(used)
    local.save("run", track_rng())
    expected = draw(used)
    new_process(new_current)
    if started:
        torch.cuda.init()
    local.load("run", into=track_rng())
    assert draw(new_used) == expected


def test_a_tracked_object_loads_to_its_own_devices(local, monkeypatch):
    form = TorchArrays.form
    with monkeypatch.context() as saver:
        saver.setattr(TorchArrays, "dense", lambda *_: None)
        saver.setattr(TorchArrays, "form", lambda *a, **k: form(*a, **k)._replace(device="cuda:7"))
        local.save("run", track(Average(torch.ones(2), torch.ones(3))))
    target = Average(torch.zeros(2), torch.zeros(0))
    local.load("run", into=track(target))
    assert [tensor.tolist() for tensor in target.shadow] == [[1] * 2, [1] * 3]

    devices = []
    monkeypatch.setattr(match_marker, "rank_and_size", lambda: (1, 2))
    monkeypatch.setattr(TorchArrays, "check", lambda _, form, *rest: devices.append(form.device))
    local.load("run", into=track(Average()), device="cpu")
    assert devices == ["cuda", "cuda"]


def test_moments_stay_beside_a_shard_that_is_offloaded(local):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    try:
        weight = torch.nn.Parameter(DTensor.from_local(torch.ones(4, 4), mesh, [Shard(0)]))
        saved, fresh = torch.optim.AdamW([weight]), torch.optim.AdamW([weight])
        weight.grad = torch.ones_like(weight)
        saved.step()
        local.save("run", track(saved))
        mesh._device_type = "cuda"  # As under FSDP2's CPUOffloadPolicy.
        local.load("run", into=track(fresh))
        moments = (optimizer.state[weight]["exp_avg"].to_local() for optimizer in (saved, fresh))
        assert torch.equal(*moments)
    finally:
        mesh._device_type = "cpu"
        dist.destroy_process_group()


@pytest.mark.gpu
def test_every_real_gpu_goes_on_drawing(local):
    def draws():
        return [torch.rand(3, device=gpu).tolist() for gpu in range(torch.cuda.device_count())]

    draws()
    local.save("run", track_rng())
    expected = draws()
    local.load("run", into=track_rng())
    assert draws() == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("saved_on", "target_on"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_tracked_object_stays_on_its_real_device(local, saved_on, target_on):
    local.save("run", track(Average(torch.ones(2, device=saved_on))))
    target = Average(torch.zeros(2, device=target_on))
    local.load("run", into=track(target))
    assert target.shadow[0].device.type == target_on and target.shadow[0].tolist() == [1, 1]


@pytest.mark.gpu
def test_moments_go_to_their_weights_gpu_unless_they_are_offloaded(local):
    weight = torch.nn.Parameter(torch.ones(2, device="cuda"))
    saved, fresh = torch.optim.AdamW([weight]), torch.optim.AdamW([weight])
    weight.grad = torch.ones_like(weight)
    saved.step()
    local.save("run", track(saved))
    saved.state[weight]["exp_avg"] = torch.zeros(2)
    local.load("run", into=track(saved))
    local.load("run", into=track(fresh))
    offloaded, moment = (optimizer.state[weight]["exp_avg"] for optimizer in (saved, fresh))
    assert offloaded.is_cpu and moment.is_cuda and torch.equal(offloaded, moment.cpu())
