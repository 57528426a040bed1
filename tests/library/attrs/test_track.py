import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import treevault
from tests.corpus.compare import differences
from treevault.attrs import track, track_rng


class Job:
    def __init__(self, seed, optimizer=torch.optim.AdamW, widths=(3, 4, 2)):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        a, b, c = widths
        self.model = torch.nn.Sequential(
            torch.nn.Linear(a, b),
            torch.nn.BatchNorm1d(b),
            torch.nn.Dropout(),
            torch.nn.Linear(b, c),
        )
        self.opt = optimizer(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.opt, 2)
        self.losses = []
        self.state = {
            "model": track(self.model),
            "job": track(self, "opt", "schedule", "losses"),
            "rng": track_rng(),
        }

    def train(self, steps):
        for _ in range(steps):
            batch = torch.randn(5, 3) * random.random() + np.random.rand()

            def loss(batch=batch):
                self.opt.zero_grad()
                value = self.model(batch).square().mean()
                value.backward()
                return value

            self.losses.append(self.opt.step(loss).item())
            self.schedule.step()
        return self.losses


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.LBFGS])
@pytest.mark.parametrize("steps_before_loading", [0, 2])
def test_a_job_resumes_in_one_line(local, optimizer, steps_before_loading):
    job = Job(0, optimizer)
    job.train(3)
    local.save("run", job.state)
    expected = job.train(3)
    resumed = Job(1, optimizer)
    resumed.train(steps_before_loading)
    local.load("run", into=resumed.state)
    assert resumed.train(3) == expected


def test_a_checkpoint_from_before_the_first_step_resets_the_optimizer(local):
    job = Job(0)
    local.save("run", job.state)
    expected = list(job.train(2))
    local.load("run", into=job.state)
    assert job.train(2) == expected


def test_tracked_state_loads_as_plain_data(local):
    job = Job(0)
    local.save("run", job.state)
    assert differences(job.model.state_dict(), local.load("run", path="['model']")) == []


def test_optimizer_state_is_checked_against_its_parameters(local):
    job = Job(0)
    job.train(1)
    local.save("run", track(job.opt))
    other = Job(0, widths=(3, 4, 7))
    with pytest.raises(
        treevault.TreeMismatch,
        match=r"\['state'\]\[4\]\['exp_avg'\] +saved float32\[2, 4\].*\[7, 4\]",
    ):
        local.load("run", into=track(other.opt))
    assert not other.opt.state
    with pytest.raises(treevault.TreeMismatch, match="saved 6 parameters, the optimizer has 2"):
        local.load("run", into=track(torch.optim.AdamW(other.model[0].parameters())))


def test_a_model_on_the_meta_device_gets_real_and_tied_weights(local):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    saved = make()
    local.save("run", track(saved))
    with torch.device("meta"):
        empty = make()
    local.load("run", into=track(empty))
    assert differences(saved.state_dict(), empty.state_dict()) == []
    assert empty[0].weight is empty[1].weight


def test_attributes_are_filled_replaced_or_created(local):
    local.save(
        "run", track(SimpleNamespace(ema=np.ones(2), best=np.ones(1), new=5), "ema", "best", "new")
    )
    ema = np.zeros(2)
    target = SimpleNamespace(ema=ema, best=None)
    local.load("run", into=track(target, "ema", "best", "new"))
    assert (ema.tolist(), target.best.tolist(), target.new) == ([1, 1], [1], 5)
    with pytest.raises(treevault.Unsupported, match="no attribute 'typo'"):
        local.save("run", track(target, "typo"))
