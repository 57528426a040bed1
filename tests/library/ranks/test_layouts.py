"""Pipelines, experts, ZeRO and FSDP1 on four ranks over gloo, all in one launch."""

import pytest
import torch

import treevault
from tests.forks import TORCH
from tests.library.ranks.layout_ranks import LAYOUTS, Layout, Net, adam
from tests.library.ranks.ranks import launch

pytestmark = pytest.mark.slow
SCENES = (*LAYOUTS, "across", "by_dcp", "misfits", "buffers", "side_by_side", "shares")


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    return tmp_path_factory.mktemp("layouts") / "vault"


@pytest.fixture(scope="module")
def found(location):
    return launch(TORCH, "layout_ranks", 4, location, *SCENES)


@pytest.fixture
def saved(location, found):
    with treevault.open(location) as vault:
        yield vault


def joined(ranks):
    return {name: value for values in ranks for name, value in values.items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_job_resumes_bit_for_bit(found, name):
    assert [rank["resumes"] for rank in found[name]] == [True] * 4, found[name]


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_checkpoint_loads_in_other_layouts_and_in_one_process(found, saved, name):
    wanted, alone = joined(rank["saved"] for rank in found[name]), Layout([Net(1)])
    saved.load(name, into=alone.state)
    assert alone.values() == wanted and len(wanted) == 8 * 2 * 4
    pairs = [pair for pair in found["across"][0] if pair.split()[0] == name]
    assert [joined(rank[pair] for rank in found["across"]) for pair in pairs] == [wanted] * 2


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name != "looped"])
def test_the_union_fits_torchs_own_load_state_dict(found, saved, name):
    tree, model = saved.load(name), Net(1)
    model.load_state_dict(tree["model"])
    (optimizer := adam(model)).load_state_dict(tree["opt"])
    assert Layout([model], [optimizer]).values() == joined(rank["saved"] for rank in found[name])


def test_a_load_across_layouts_equals_dcps(found):
    assert found["by_dcp"] == [True] * 4


def test_templates_have_to_account_for_the_checkpoint_together(found, saved):
    for rank, own in enumerate(found["misfits"]):
        assert "in 8 places" in own["short"] and "['layers.7.bias']" in own["short"]
        assert "on rank 2" in own["wrong"] and "['layers.4.weight']" in own["wrong"]
        assert own["untouched"] and own["ignored"] and own["mixed"] == (16 if rank == 3 else 2)
        assert own["absent"].startswith("NotFound")
        assert own["same_names"].startswith("TreeMismatch") and "layers.0" in own["same_names"]
    assert saved.checkpoints("failed") == []


def test_each_rank_gets_its_own_buffers_and_other_jobs_get_rank_0s(found, saved, tmp_path):
    had, got, in_pairs = zip(*found["buffers"], strict=True)
    assert got == had and len(set(map(tuple, had))) == 3 and in_pairs == (had[0],) * 4
    assert saved.load("buffers")["model"]["1.running_var"].tolist() == had[0]
    with treevault.open(tmp_path / "copy") as copy:
        saved.copy(copy)
        copy.gc()
        content = copy.inspect("buffers").content
        assert content.digest == saved.inspect("buffers").content.digest
        assert list(map(len, content.by_rank.values())) == [4, 4] and not copy.verify().damage


def test_groups_of_one_world_work_side_by_side(found, saved):
    first, second = ["pair0@0"], ["pair1@0", "pair1@1"]
    assert found["side_by_side"] == [
        [first if rank < 2 else second, rank, rank, [1 + rank // 2] * 2] for rank in range(4)
    ]
    assert saved.load("pair1") == {"w2": 2, "w3": 3, "own": [2, 3]}


def test_a_share_of_a_model_is_refused(found, saved):
    for subgroup, *others in found["shares"]:
        assert "shards do not add up" in subgroup
        assert ["only one rank's share" in error for error in others] == [True] * 3
    assert saved.checkpoints("failed") == []


def test_stages_that_reuse_a_name_are_refused(local):
    with pytest.raises(treevault.Unsupported, match=r"two of these modules have a 'layers\.0"):
        local.save("run", Layout([Net(0, [0]), Net(1, [0])]).state)
    with pytest.raises(treevault.InvalidInput, match="process_group is a"):
        local.save("run", torch.ones(1), process_group=-100)
