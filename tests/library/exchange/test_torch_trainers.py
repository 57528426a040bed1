"""The folders of DCP, Accelerate, Lightning and DeepSpeed, against those tools' own loads."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from treevault.attrs import track
from treevault_schemas.errors import InvalidInput, Unsupported

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def job(seed=0, steps=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(), nn.Linear(6, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, steps)
    return model, optimizer


def train(model, optimizer, steps):
    for _ in range(steps):
        model(torch.randn(5, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def assert_equal(got, wanted):
    if isinstance(wanted, dict | list):
        assert len(got) == len(wanted)
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            assert_equal(got[key], wanted[key])
    elif isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    else:
        np.testing.assert_equal(got, wanted)


def as_dcp_loads(folder):
    dcp_to_torch_save(folder, folder.with_suffix(".pt"))
    return torch.load(folder.with_suffix(".pt"), weights_only=False)


def odd_state():
    return {
        "model": {"a.w": torch.randn(5, 3).bfloat16(), "turned": torch.randn(3, 4).T},
        "groups": [{"betas": (0.9, 0.99), "params": ["a.w"]}, {"lr": torch.tensor(0.1)}],
        "rest": {"none": None, "empty": torch.empty(0, 2), "rng": np.random.get_state()},
    }


@pytest.mark.parametrize("zstd", [False, True])
def test_a_dcp_folder_comes_in_and_goes_out_as_dcp_loads_it(local, tmp_path, monkeypatch, zstd):
    from torch.distributed.checkpoint._extension import ZStandard

    monkeypatch.setattr("treevault.exchange.pickles.dcp_writer._SHARD_BYTES", 8)
    writer = dcp.FileSystemWriter(tmp_path / "step-40", _extensions=[ZStandard()] * zstd)
    dcp.save(odd_state(), storage_writer=writer)
    wanted = as_dcp_loads(tmp_path / "step-40")
    assert local.import_file(tmp_path / "step-40", "run").step == 40
    assert_equal(local.load("run"), wanted)
    local.export("run", tmp_path / "out", format="dcp")
    assert_equal(as_dcp_loads(tmp_path / "out"), wanted)
    assert local.diff("run", local.import_file(tmp_path / "out", "sharded")).same


def test_a_job_moves_from_dcp_to_track_and_back(local, tmp_path):
    wanted = train(*job(steps=2), 4)
    model, optimizer = job(steps=2)
    rng = torch.get_rng_state()
    dcp.save(
        dict(zip("mo", get_state_dict(model, optimizer), strict=True)),
        checkpoint_id=tmp_path / "in",
    )
    model, optimizer = job(1)
    state = {"m": track(model), "o": track(optimizer)}
    local.load(local.import_file(tmp_path / "in", "run"), into=state)
    local.export(local.save("run", state), tmp_path / "out", format="dcp")
    model, optimizer = job(2)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path / "out")
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    torch.set_rng_state(rng)
    assert_equal(train(model, optimizer, 4), wanted)


def test_a_parent_of_dcp_folders_arrives_step_by_step(local, tmp_path, caplog):
    for step in (5, 100, 200):
        dcp.save({"w": torch.full((2,), step)}, checkpoint_id=tmp_path / f"job/step-{step}")
    (tmp_path / "job/step-200/.metadata").unlink()
    assert (
        local.import_file(tmp_path / "job", "run").id
        == local.import_file(tmp_path / "job", "run").id
    )
    assert [local.load(each)["w"][0] for each in local.checkpoints("run")] == [5, 100]
    assert "'step-200/' (unfinished)" in caplog.text


def test_a_dcp_folder_that_is_damaged_or_would_run_code_is_refused(local, tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    dcp.save({"w": torch.ones(99)}, checkpoint_id=(folder := tmp_path / "in"))
    metadata = dcp.FileSystemReader(folder).read_metadata()
    outside = {i: replace(at, relative_path="../x") for i, at in metadata.storage_data.items()}
    os.truncate(folder / "__0_0.distcp", 100)
    for data, cause in [
        (metadata, "cut short"),
        (replace(metadata, storage_data=outside), "cannot name a file"),
        (Call(), "names posix.mkdir"),
    ]:
        (folder / ".metadata").write_bytes(pickle.dumps(data))
        with pytest.raises(InvalidInput, match=cause):
            local.import_file(folder, "run")
    dcp.save({"x": Call()}, checkpoint_id=tmp_path / "item")
    with pytest.raises(Unsupported, match="mkdir"):
        local.import_file(tmp_path / "item", "run")
    assert not (tmp_path / "ran").exists() and local.runs() == []


@pytest.mark.parametrize("safe", [True, False])
def test_accelerate_resumes_from_an_export_of_its_import(local, tmp_path, safe):
    from accelerate import Accelerator

    def prepared(seed):
        accelerator = Accelerator(cpu=True)
        model, optimizer = job(seed)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        accelerator.register_for_checkpointing(nn.Linear(1, 1))
        return accelerator, *accelerator.prepare(model, optimizer, scheduler, nn.Linear(2, 2))[:2]

    accelerator, *objects = prepared(0)
    for step in (1, 3):
        train(*objects, 2)
        accelerator.save_state(tmp_path / f"job/checkpoint-{step}", safe_serialization=safe)
    wanted = train(*objects, 2)
    last = local.import_file(tmp_path / "job", "run")
    assert (last.step, len(local.checkpoints("run")), last.meta.get("left_out")) == (3, 2, None)
    local.export("run", tmp_path / "back", optimizer=True)
    assert sorted(os.listdir(tmp_path / "back")) == sorted(
        os.listdir(tmp_path / "job/checkpoint-3")
    )
    accelerator, *objects = prepared(1)
    accelerator.load_state(tmp_path / "back")
    assert_equal(train(*objects, 2), wanted)


def test_dcp_subfolders_of_a_trainers_folder_come_and_go(local, tmp_path):
    model, optimizer = get_state_dict(*job(steps=1))
    parts = {"pytorch_model_fsdp_0": {"model": model}, "optimizer_0": {"optimizer": optimizer}}
    for name, state in parts.items():
        dcp.save(state, checkpoint_id=tmp_path / "in" / name)
    torch.save({"step": 0}, tmp_path / "in/random_states_0.pkl")
    assert "left_out" not in local.import_file(tmp_path / "in", "run").meta
    local.export("run", tmp_path / "back", optimizer=True)
    for name, state in parts.items():
        assert_equal(as_dcp_loads(tmp_path / "back" / name), state)
    local.export("run", tmp_path / "model")
    assert_equal(safetensors.torch.load_file(tmp_path / "model/model.safetensors"), model)


def test_lightnings_files_and_folders_arrive_at_their_steps(local, tmp_path):
    (folder := tmp_path / "job").mkdir()

    def rest(step):
        return {"global_step": step, "pytorch-lightning_version": "2.6.0"}

    for name, step in [("best", 8), ("epoch=1-step=16", 16), ("last", 16)]:
        torch.save(rest(step) | {"state_dict": {"w": torch.ones(step)}}, folder / f"{name}.ckpt")
    dcp.save({"state_dict": {"w": torch.ones(24)}}, checkpoint_id=folder / "sharded.ckpt")
    torch.save(rest(24), folder / "sharded.ckpt/meta.pt")
    assert local.import_file(folder / "best.ckpt", "one").step == 8
    assert local.import_file(folder / "sharded.ckpt", "one").step == 24
    local.import_file(folder, "run")
    for step in (8, 16, 24):
        assert_equal(
            local.load(f"run@{step}"), rest(step) | {"state_dict": {"w": torch.ones(step)}}
        )
    torch.save({"pytorch-lightning_version": "", "treevault": ""}, tmp_path / "pointer.ckpt")
    with pytest.raises(InvalidInput, match="only points to"):
        local.import_file(tmp_path / "pointer.ckpt", "other")
    os.link(folder / "best.ckpt", folder / "best-v1.ckpt")
    with pytest.raises(InvalidInput, match="several trainings"):
        local.import_file(folder, "other")


DEEPSPEED = """
import os, sys, deepspeed, torch, treevault

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would need a compiler.
torch.distributed.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=0, world_size=1)

def engine(stage, seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Linear(6, 1))
    sizes = {"reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4}
    config = {"train_batch_size": 1, "zero_optimization": {"stage": stage, **sizes}}
    optimizer = torch.optim.AdamW(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

def train(job):
    for _ in range(2):
        job.backward(loss := job(torch.ones(1, 4)).square().sum())
        job.step()
    return loss

with treevault.open("vault") as vault:
    for stage in range(4):
        job, run = engine(stage, 0), f"zero{stage}"
        for _ in range(2):
            train(job), job.save_checkpoint(run)
        assert vault.import_file(run, run).step == 4 and len(vault.checkpoints(run)) == 2
        vault.export(run, f"{run}-back", optimizer=True)
        resumed = engine(stage, 1)
        resumed.load_checkpoint(f"{run}-back")
        assert [train(resumed), train(resumed)] == [train(job), train(job)], stage
"""


@pytest.mark.slow
def test_deepspeed_resumes_from_an_export_of_its_import(tmp_path):
    import treevault

    settings = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "LOCAL_RANK": "0"}
    command = [sys.executable, "-c", DEEPSPEED]
    subprocess.run(command, cwd=tmp_path, env=os.environ | settings, check=True)
    with treevault.open(tmp_path / "vault") as vault:
        vault.export("zero2", tmp_path / "model")
        assert len(safetensors.torch.load_file(tmp_path / "model/model.safetensors")) == 4
        with pytest.raises(Unsupported, match="zero_to_fp32"):
            vault.export("zero3", tmp_path / "parts")


def test_deepspeed_state_of_only_some_ranks_is_refused(local, tmp_path):
    (tag := tmp_path / "final").mkdir()
    torch.save({"global_steps": 7}, tag / "mp_rank_00_model_states.pt")
    state = {"optimizer_state_dict": {"partition_count": [2]}}
    torch.save(state, tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    with pytest.raises(InvalidInput, match="1 of 2 ranks"):
        local.import_file(tag, "run")
    torch.save(state, tag / "zero_pp_rank_1_mp_rank_00_optim_states.pt")
    assert local.import_file(tag, "run").step == 7 and local.files("run")["latest"] == b"final"


@pytest.mark.slow
@pytest.mark.parametrize("service", ["seaweed", "fake_gcs"])
def test_a_source_in_a_bucket(local, tmp_path, request, monkeypatch, service):
    from treevault_storage.backends.bucket import Bucket

    monkeypatch.setattr("treevault.exchange.bucket_source._PIECE", 1000)
    url = request.getfixturevalue(service).location()
    for step in (1, 2):
        dcp.save({"w": torch.full((900,), step)}, checkpoint_id=tmp_path / f"in/job/step-{step}")
    torch.save({"w": torch.ones(2)}, tmp_path / "in/epoch=0.pt")
    for file in filter(os.path.isfile, tmp_path.glob("in/**/*")):
        Bucket(url, 30).replace(str(file.relative_to(tmp_path / "in")), file.read_bytes())
    assert_equal(local.load(local.import_file(f"{url}/epoch=0.pt", "file")), {"w": torch.ones(2)})
    last = local.import_file(f"{url}/job/", "run")
    assert [local.load(each)["w"].sum() for each in local.checkpoints("run")] == [900, 1800]
    with pytest.raises(InvalidInput, match=f"cannot tell the format of {url}/job"):
        local.import_file(f"{url}/job/step-1/.metadata", "other")
    with pytest.raises(InvalidInput, match="no file or folder"):
        local.import_file(f"{url}/absent", "other")
    monkeypatch.setattr(Bucket, "read_into", lambda *_: pytest.fail("a step was fetched again"))
    assert local.import_file(f"{url}/job", "run").id == last.id


FSDP = """
import os, sys, torch, treevault
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

rank = int(sys.argv[1])
dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)

def state(seed):
    torch.manual_seed(seed)
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 1)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 4)).sum().backward(), optimizer.step()
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))

saved, fresh = state(0), state(1)
dcp.save(saved, checkpoint_id="in")
if not rank:
    with treevault.open("vault") as vault:
        vault.export(vault.import_file("in", "run"), "out", format="dcp")
dist.barrier()
dcp.load(fresh, checkpoint_id="out")
for one, other in zip(*map(torch.utils._pytree.tree_leaves, (saved, fresh)), strict=True):
    assert torch.equal(one, other) if torch.is_tensor(one) else one == other
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_the_shards_of_an_fsdp_job_come_from_dcp_and_go_back(tmp_path):
    settings = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", FSDP, rank] for rank in "01"]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=settings) for command in commands]
    try:
        assert [rank.wait() for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
