"""FSDP2, DTensors and DCP over gloo, saved by 4 processes through a server."""

import io

import jax
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import treevault
from tests.forks import TORCH
from tests.library.ranks.ranks import launch
from tests.library.ranks.torch_ranks import WHOLE
from tests.servers import Server
from treevault.integrations.dcp import VaultReader, VaultWriter
from treevault_schemas.tree.paths import select

FAILURES = {
    "values_differ": ["TreeMismatch", "['rng']", "['epoch']", "PerRank"],
    "replicas_differ": ["TreeMismatch", "['norm']", "rank 3's replica"],
    "trees_differ": ["TreeMismatch", "['ema']", "rank 2 has a builtins.list"],
    "steps_differ": ["TreeMismatch", "disagree on the step"],
    "one_cannot_save": ["Unsupported", "rank 1", "['log']"],
}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("sharded") / "data") as server:
        yield server.url


@pytest.fixture(scope="module")
def four(url):
    return launch(
        TORCH,
        "torch_ranks",
        4,
        url,
        *FAILURES,
        "fsdp_save",
        "layouts",
        "own_state",
        "rank_0_alone",
        "rank_0_alone_under_fsdp1_without_shards",
        "dcp_save",
        "a_rank_dies",
    )


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def two(url, four, directory):
    return launch(
        TORCH,
        "torch_ranks",
        2,
        url,
        "fsdp_resume",
        "reshard",
        "own_state",
        "own_state_or_fresh",
        "dcp_load",
        "dcp_cached_plans",
        "dcp_load_around_a_save",
        "load_around_a_save",
        "files_from_rank_0",
        "in_a_directory",
        "no_gloo_network",
        "a_rank_stays_away",
        "save_again",
        "destroy_during_a_save",
        DIRECTORY=str(directory),
    )


@pytest.fixture
def saved(url, four):
    with treevault.open(url) as vault:
        yield vault


def test_fsdp_saved_on_4_ranks_resumes_on_2_and_on_1(url, four, two):
    expected = four["fsdp_save"][0]
    resumed = (
        two["fsdp_resume"] + launch(TORCH, "torch_ranks", 1, url, "fsdp_resume")["fsdp_resume"]
    )
    assert resumed == [expected] * 3 and len(expected["losses"]) == 3


def test_with_no_template_whole_arrays_come_back(saved):
    tree = saved.load("layouts")
    for name, whole in {
        "rows": WHOLE,
        "grid": WHOLE[:5, :3],
        "replicas": -WHOLE[:100],
        "submesh": WHOLE[:3, :2],
    }.items():
        assert torch.equal(tree[name], whole), name
    assert (tree["sum"].tolist(), tree["max"].tolist()) == ([6] * 3, [3] * 3)
    assert [(part["seen"], part["own"][0].item()) for part in tree["rank"]] == [
        (r, r) for r in range(4)
    ]


def test_a_record_has_the_mesh_and_each_shard_once(saved, four):
    record = select(saved.inspect("layouts").content.tree, "['replicas']").data
    assert (record.mesh, record.spec) == ((("data", 2), ("model", 2)), (("model",),))
    assert [shard.start for shard in record.shards] == [(0, 0), (50, 0)]
    assert four["layouts"][0] < WHOLE.nbytes + WHOLE[:100].nbytes + 1000


def test_each_rank_reads_only_what_overlaps_its_shard(two):
    assert [found[1:] for found in two["reshard"]] == [[True, True]] * 2
    assert all(0.49 < share < 0.76 for share, *_ in two["reshard"])


def test_a_torch_save_loads_sharded_in_jax(saved):
    sharding = jax.NamedSharding(jax.make_mesh((2, 4), ("x", "y")), jax.P("x", "y"))
    loaded = saved.load(
        "layouts",
        path="['rows']",
        like=jax.ShapeDtypeStruct(WHOLE.shape, "float32", sharding=sharding),
    )
    assert loaded.sharding == sharding and np.array_equal(loaded, WHOLE)


def test_per_rank_state_goes_back_to_its_rank(four, two):
    assert four["own_state"] == [0, 1, 2, 3]
    assert ["saved by 4 ranks, loaded by 2" in error for error in two["own_state"]] == [True] * 2
    assert two["own_state_or_fresh"] == [-1, -1]


@pytest.mark.parametrize("scene", FAILURES)
def test_ranks_that_disagree_all_hear_why(four, saved, scene):
    assert [all(words in error for words in FAILURES[scene]) for error in four[scene]] == [
        True
    ] * 4, four[scene]
    assert saved.checkpoints("failed") == []


def test_a_dead_or_absent_rank_gives_an_error_and_no_checkpoint(four, two, saved):
    errors = [*four["a_rank_dies"], two["a_rank_stays_away"][0]]
    assert [error.startswith("Unavailable: a rank died or did not join") for error in errors] == [
        True
    ] * 4, errors
    assert saved.checkpoints("failed") == []


def test_a_timeout_does_not_break_later_saves(two):
    assert two["save_again"] == ["again@3"] * 2


def test_a_background_save_outlasts_the_process_group(two, saved):
    assert two["destroy_during_a_save"] == ["last@7"] * 2
    assert torch.equal(saved.load("last"), WHOLE[:9])


def test_a_save_needs_no_gloo_network(two):
    assert two["no_gloo_network"] == ["nccl@0"] * 2


def test_the_files_are_rank_0s(two, saved):
    assert two["files_from_rank_0"] == ["files@0"] * 2
    assert dict(saved.files("files")) == {"config.json": b"{}"}


def test_ranks_load_one_step_when_a_save_lands_between_them(two):
    assert two["load_around_a_save"] == [[1] * 4] * 2


def test_dcp_loads_one_step_when_a_save_lands_between_the_ranks(two):
    assert two["dcp_load_around_a_save"] == [[[1] * 4, 1]] * 2


def test_dcp_with_cached_plans_has_a_new_upload_for_each_save(two, saved):
    first, second = two["dcp_cached_plans"]
    assert first == second and len(set(first)) == 4
    for step in range(4):
        tree = saved.load(f"cached@{step}")
        assert torch.equal(tree["model"]["w"], step * WHOLE[:7, :5])
        assert ("late" in tree) == (step > 1)


def test_equal_shards_are_stored_once_in_a_directory(two, directory):
    for same, (first, second) in two["in_a_directory"]:
        assert same and first > WHOLE[:64].nbytes and second == 0
    with treevault.open(directory) as vault:
        assert vault.inspect("run@2").checkpoint.new_bytes < 1000 and not vault.verify().damage


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_keeps_a_bytesio(local):
    dcp.save({"extra": io.BytesIO(b"abc")}, storage_writer=VaultWriter(local, "run"))
    state = {"extra": io.BytesIO()}
    dcp.load(state, storage_reader=VaultReader(local, "run"))
    assert state["extra"].getvalue() == local.load("run")["extra"].getvalue() == b"abc"


def test_a_plain_tree_from_rank_0_waits_for_nobody(four):
    assert four["rank_0_alone"] == ["alone@0", 1, 2, 3]
    assert four["rank_0_alone_under_fsdp1_without_shards"] == ["ddp@0", 1, 2, 3]


def test_dcp_saves_on_4_ranks_and_loads_on_2_without_unpickling(four, two, saved):
    assert four["dcp_save"] == ["saved"] * 4
    assert two["dcp_load"] == [[True, [2, 2], "[{'betas': (1.8, 1), 'ids': [2]}]", 14]] * 2
    tree = saved.load("dcp@1")
    assert torch.equal(tree["model"]["w"], WHOLE[:7, :5]) and tree["groups"] == [
        {"betas": (0.9, 1), "ids": [1]}
    ]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_reads_an_ordinary_save_and_refuses_what_it_would_pickle(local):
    with pytest.raises(treevault.NotFound):
        VaultReader(local, "run")
    local.save("run", {"state": {0: {"mu": torch.ones(2), "n": 3}}})
    state = {"state": {"0": {"mu": torch.zeros(2, dtype=torch.bfloat16), "n": 0}}}
    dcp.load(state, storage_reader=VaultReader(local, "run"))
    assert (state["state"]["0"]["mu"].tolist(), state["state"]["0"]["n"]) == ([1, 1], 3)
    with pytest.raises(dcp.CheckpointException, match="cannot be saved"):
        dcp.save({"a": object()}, storage_writer=VaultWriter(local, "run"))
