from contextlib import nullcontext

import pytest

from treevault import InvalidInput
from treevault.exchange.step_folders import steps_in


def dcp_folders(parent, names):
    for name in names:
        (parent / name).mkdir(parents=True)
        (parent / name / "__0_0.distcp").touch()
        (parent / name / ".metadata").touch()
    return parent


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["epoch_1_step_900", "epoch_2_step_100", "epoch_10_step_50"], "numbers disagree"),
        (["step_900_epoch_1", "step_100_epoch_2"], "numbers disagree"),
        (["stage1-step900", "stage2-step100"], "numbers disagree"),
        (["ckpt-900k", "ckpt-1M"], "no step could be read"),
        (["step-900k", "step-1.5M"], "no step could be read"),
    ],
)
def test_names_that_give_no_sure_order_are_refused(local, tmp_path, names, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.import_file(dcp_folders(tmp_path / "job", names), "run")


@pytest.mark.parametrize(
    "names",
    [
        ["epoch_2_step_100", "epoch_2_step_900", "epoch_10_step_1000"],
        ["step-100-loss-0.9", "step-200-loss-0.5"],
        ["loss-10.25-step-100", "loss-9.15-step-200"],
    ],
)
def test_names_whose_counters_agree_are_ordered_by_step(tmp_path, names):
    steps = steps_in(dcp_folders(tmp_path, names), nullcontext)
    assert [source.name for source in steps.sources.values()] == names
