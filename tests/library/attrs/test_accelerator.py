"""`track(accelerator)` in one process. tests/library/integrations/test_sharded.py has two ranks."""

import pytest
import torch
from accelerate import Accelerator, DistributedType

import treevault
from treevault.attrs import track


def prepared(seed):
    torch.manual_seed(seed)
    accelerator = Accelerator(cpu=True)
    models = [torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout()) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in reversed(models)]
    loader = torch.utils.data.DataLoader(torch.arange(12.0).view(6, 2), 2, shuffle=True)
    return accelerator, accelerator.prepare(*models, *optimizers, loader)


def train_an_epoch(accelerator, first, second, *rest):
    *optimizers, loader = rest
    for batch in loader:
        accelerator.backward(second(first(batch)).sum())
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
    return [first.state_dict(), second.state_dict()]


@pytest.mark.slow
def test_two_models_go_on_as_if_never_stopped(local):
    accelerator, objects = prepared(0)
    train_an_epoch(accelerator, *objects)
    local.save("run", track(accelerator))
    straight = train_an_epoch(accelerator, *objects)
    accelerator, objects = prepared(1)
    local.load("run", into=track(accelerator))
    torch.testing.assert_close(train_an_epoch(accelerator, *objects), straight, rtol=0, atol=0)
    assert list(local.load("run")) == ["model", "model_1", "optimizer", "optimizer_1", "ranks"]


def test_hooks_whose_files_would_be_lost_are_refused():
    accelerator = Accelerator(cpu=True)
    accelerator.register_save_state_pre_hook(print)
    with pytest.raises(treevault.Unsupported, match="register_for_checkpointing"):
        track(accelerator)


@pytest.mark.parametrize("kind", [DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM])
def test_engines_that_keep_their_state_to_themselves_are_refused(monkeypatch, kind):
    accelerator = Accelerator(cpu=True)
    monkeypatch.setattr(accelerator.state, "distributed_type", kind)
    with pytest.raises(treevault.Unsupported, match="import_file"):
        track(accelerator)
