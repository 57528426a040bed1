"""Tensor subclasses that flatten themselves, and TensorDict."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import treevault
from tests.corpus.compare import differences
from treevault.attrs import track
from treevault.objects import registry


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __tensor_flatten__(self):
        return ["codes"], self.scale

    @classmethod
    def __tensor_unflatten__(cls, inner, scale, size, stride):
        return cls(inner["codes"], scale)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        return cls(func(*tree_map_only(cls, lambda t: t.codes, args)), args[0].scale)


def scaled(code, scale=0.5):
    return Scaled(torch.full((2,), code, dtype=torch.int8), scale)


def test_a_subclass_loads_through_a_template_or_the_registry(local):
    local.save("run", nn.Parameter(scaled(3)))
    with pytest.raises(treevault.UnknownType, match="Scaled is not registered"):
        local.load("run")
    assert local.load("run", like=scaled(0)).codes.tolist() == [3, 3]
    treevault.register(Scaled)
    try:
        loaded = local.load("run", framework="numpy")
        assert treevault.tree.tree_leaves([loaded])[0] is loaded
    finally:
        registry.remove(Scaled)
    assert type(loaded) is Scaled and isinstance(loaded, nn.Parameter) and loaded.requires_grad
    assert differences(vars(nn.Parameter(scaled(3))), vars(loaded)) == []


def test_a_subclass_is_filled_where_it_is_and_only_if_its_attributes_agree(local):
    local.save("run", scaled(3))
    target = scaled(0)
    assert local.load("run", into=target) is target and target.codes.tolist() == [3, 3]
    for other in (scaled(0, scale=2.0), torch.zeros(2)):
        with pytest.raises(treevault.TreeMismatch, match=r"saved torch\.subclass"):
            local.load("run", into=other, cast=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "config",
    [
        "Int8WeightOnlyConfig",
        "Int8DynamicActivationInt8WeightConfig",
        "IntxWeightOnlyConfig",
        "Float8WeightOnlyConfig",
    ],
)
def test_the_weights_of_torchao_give_the_same_outputs(local, config):
    from torchao import quantization

    saved, tracked, plain = (nn.Sequential(nn.Linear(32, 32)) for _ in range(3))
    for model in (saved, tracked):
        quantization.quantize_(model, getattr(quantization, config)())
    local.save("run", track(saved))
    local.load("run", into=track(tracked))
    plain.load_state_dict(local.load("run"), assign=True)
    x = torch.rand(2, 32)
    assert torch.equal(tracked(x), saved(x)) and torch.equal(plain(x), saved(x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_the_optimizers_of_torchao_resume(local, name):
    from torchao import optim

    def make():
        model = nn.Linear(64, 64)
        return model, getattr(optim, name)(model.parameters())

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.linspace(0, 1, 64)).square().sum().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        return model.state_dict()

    job, resumed = make(), make()
    train(*job)
    local.save("run", list(map(track, job)))
    local.load("run", into=list(map(track, resumed)))
    assert type(resumed[1].state[resumed[0].weight]["exp_avg"]) is not torch.Tensor
    assert differences(train(*job), train(*resumed)) == []


@pytest.mark.filterwarnings("ignore")
def test_a_tensordict_keeps_its_batch_and_is_filled_where_it_is(local):
    from tensordict import TensorDict

    def make(n):
        items = {"a": torch.full((2, 3), n), "next": {"b": torch.full((2,), n)}, "note": str(n)}
        return TensorDict(items, [2], names=["time"], device="cpu")

    local.save("run", make(1).lock_())
    target = make(0)
    tensor = target["a"]
    assert local.load("run").is_locked and local.load("run", into=target) is target
    for loaded in (local.load("run"), local.load("run", like=make(0)), target):
        assert type(loaded["next"]) is TensorDict and loaded["next"].batch_size == (2,)
        assert (loaded.batch_size, loaded.names, loaded.device.type) == ((2,), ["time"], "cpu")
        assert differences(make(1).to_dict(), loaded.to_dict()) == []
    assert target["a"] is tensor
