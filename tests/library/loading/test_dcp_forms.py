"""What DCP has saved loads into tracked objects as `dcp.load` would load it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch.optim.lr_scheduler import ConstantLR, MultiStepLR, SequentialLR

from treevault import TreeMismatch, Unsupported
from treevault.attrs import track

pytestmark = pytest.mark.filterwarnings("ignore")


def through_dcp(vault, folder, state, **options):
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "dcp", **options))
    return vault.import_file(folder / "dcp", "run")


def trained(lr):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    groups = [{"params": layer.parameters(), "lr": lr * n} for n, layer in enumerate(model, 1)]
    optimizer = torch.optim.AdamW(groups)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


@pytest.mark.parametrize("nested", [False, True])
def test_a_schedulers_milestones_are_numbers_again(local, tmp_path, nested):
    def scheduler(milestones):
        optimizer = trained(1.0)[1]
        inner = MultiStepLR(optimizer, milestones)
        return SequentialLR(optimizer, [ConstantLR(optimizer), inner], [1]) if nested else inner

    saved, fresh = scheduler([2, 3]), scheduler([2])
    local.load(through_dcp(local, tmp_path, {"s": saved}), into={"s": track(fresh)})
    assert repr(fresh.state_dict()) == repr(saved.state_dict())


def test_an_optimizer_with_flat_keys(local, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    (model, saved), (other, fresh) = trained(0.1), trained(0.5)
    state = {"opt": get_optimizer_state_dict(model, saved, options=options)}
    local.load(through_dcp(local, tmp_path, state), into={"opt": track(fresh, model=other)})
    torch.testing.assert_close(fresh.state_dict()["state"], saved.state_dict()["state"])
    assert fresh.state_dict()["param_groups"] == saved.state_dict()["param_groups"]


def test_the_advice_for_one_stages_groups_works(local, tmp_path):
    (model, saved), (other, fresh) = trained(0.1), trained(0.5)
    state = get_optimizer_state_dict(model, saved)
    del state["param_groups"][1]
    ref, into = through_dcp(local, tmp_path, {"opt": state}), {"opt": track(fresh, model=other)}
    with pytest.raises(TreeMismatch, match="rename=lambda path"):
        local.load(ref, into=into)
    local.load(
        ref, into=into, rename=lambda path: None if "param_groups" in path else path, missing="keep"
    )
    torch.testing.assert_close(fresh.state_dict()["state"], saved.state_dict()["state"])


def test_shards_in_safetensors_are_refused_by_that_name(local, tmp_path):
    options = {"serialization_format": SerializationFormat.SAFETENSORS}
    with pytest.raises(Unsupported, match="SAFETENSORS"):
        through_dcp(local, tmp_path, {"w": torch.ones(2)}, **options)
