"""Models whose weights accelerate keeps on disk or on the host, behind meta tensors."""

import pytest
import torch
from torch import nn

import treevault
from treevault.attrs import track

X = torch.ones(4)


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4)))


@pytest.fixture(params=["a layer on disk", "all on the host"])
def offloaded(request, tmp_path):
    import accelerate

    if request.param == "all on the host":
        return accelerate.cpu_offload(model(), "cpu")
    return accelerate.dispatch_model(model(), {"0": "cpu", "1": "disk"}, offload_dir=tmp_path / "o")


def test_a_tracked_save_stores_the_real_weights_and_a_plain_one_is_refused(local, offloaded):
    local.save("run", track(offloaded))
    plain = model()
    local.load("run", into=track(plain))
    assert torch.equal(plain(X), offloaded(X))
    state = offloaded.state_dict()
    for weights in (state, dict(state), dict(offloaded.named_parameters())):
        with pytest.raises(treevault.Unsupported, match=r"meta device.*track\(model\)"):
            local.save("run", {"model": weights})


def test_a_load_that_would_miss_the_offloaded_weights_is_refused(local, offloaded):
    before = offloaded(X)
    local.save("run", track(model()))
    with pytest.raises(treevault.TreeMismatch, match="load into the model first"):
        local.load("run", into=track(offloaded))
    assert torch.equal(offloaded(X), before)


def test_meta_tensors_never_pass_for_loaded_weights(local):
    partly = model()
    partly[1].to("meta")
    local.save("run", dict(partly[1][0].state_dict()))
    with pytest.raises(treevault.TreeMismatch, match="the checkpoint lacks its values"):
        local.load("run", into=track(partly[1][0]))
    local.save("run", track(model()))
    for target in (partly.state_dict(), dict(partly.state_dict())):
        with pytest.raises(treevault.TreeMismatch, match="only a part of its model"):
            local.load("run", into=target)
