import random
from collections import defaultdict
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


@pytest.mark.parametrize("name", ["model", "opt", "schedule"])
def test_an_attribute_that_is_still_none_does_not_become_a_dict(local, name):
    job, fresh = Job(0), SimpleNamespace(**{name: None})
    local.save("run", track(job, name))
    with pytest.raises(treevault.TreeMismatch, match=rf"\['{name}'\] +an object's state"):
        local.load("run", into=track(fresh, name))
    assert getattr(fresh, name) is None
    state = getattr(job, name).state_dict()
    local.save("run", track(SimpleNamespace(**{name: state}), name))
    local.load("run", into=track(fresh, name))  # This time a dict was saved.
    assert differences(state, getattr(fresh, name)) == []


def test_a_state_dict_of_unknown_origin_needs_a_dict_or_an_object(local):
    state, fresh = Job(0).model.state_dict(), SimpleNamespace(ema=None)
    local.save("run", {"ema": state})
    with pytest.raises(treevault.TreeMismatch, match="set the attribute to"):
        local.load("run", into=track(fresh, "ema"))
    fresh.ema = {}
    local.load("run", into=track(fresh, "ema"))
    assert differences(state, fresh.ema) == []


def test_optimizer_state_keeps_its_dtype_unless_it_is_cast(local):
    def make():
        return torch.optim.NAdam([torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))])

    saved = make()
    state = {"exp_avg": torch.rand(2), "mu_product": torch.tensor(0.1), "step": torch.tensor(1.0)}
    saved.state[saved.param_groups[0]["params"][0]] = state | {"history": [torch.rand(2)]}
    local.save("run", track(saved))
    exact, cast = make(), make()
    local.load("run", into=track(exact))
    assert differences(saved.state_dict(), exact.state_dict()) == []
    local.load("run", into=track(cast), cast=True)
    assert cast.state_dict()["state"][0]["exp_avg"].dtype == torch.bfloat16


def test_another_kind_of_optimizer_or_scheduler_is_a_mismatch(local):
    job, other = Job(0), Job(0, torch.optim.SGD)
    job.train(1)
    local.save("run", [track(job.opt), track(job.schedule)])
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(other.opt, 5)
    with pytest.raises(treevault.TreeMismatch, match=r"(?s)\['momentum'\].*\[1\]\['T_max'\]"):
        local.load("run", into=[track(other.opt), track(cosine)])
    assert not other.opt.state and cosine.last_epoch == 0


def test_an_optimizer_of_meta_parameters_is_refused(local):
    job = Job(0)
    local.save("run", job.state)
    with torch.device("meta"):
        empty = Job(0)
    with pytest.raises(treevault.TreeMismatch, match="load the model first"):
        local.load("run", into=empty.state)


def test_a_partly_meta_model_keeps_its_real_parameters(local):
    job, other = Job(0), Job(1)
    local.save("run", track(job.model))
    weight = other.model[0].weight
    other.model[3].to("meta")
    local.load("run", into=track(other.model))
    assert other.model[0].weight is weight
    assert differences(job.model.state_dict(), other.model.state_dict()) == []


def test_a_symbolic_zero_cannot_make_an_optimizer_allocate_without_bound(local):
    job = Job(0)
    state = job.opt.state_dict() | {"state": {0: {"trace": treevault.Zero((2**50,), "float32")}}}
    local.save("run", state)
    with pytest.raises(treevault.TreeMismatch, match="trace"):
        local.load("run", into=track(job.opt))


def test_lazy_layers_and_observers_take_their_saved_shapes(local):
    def make():
        observer = torch.ao.quantization.PerChannelMinMaxObserver()
        return torch.nn.Sequential(torch.nn.LazyLinear(2), observer)

    used, fresh = make(), make()
    used(torch.rand(3, 4))
    local.save("run", track(used))
    local.load("run", into=track(fresh))
    assert differences(used.state_dict(), fresh.state_dict()) == []


def test_tracked_objects_within_an_attribute_are_restored(local):
    job, fresh = Job(0), Job(0)
    job.train(2)
    local.save("run", track(SimpleNamespace(all=[track(job.schedule)]), "all"))
    local.load("run", into=track(SimpleNamespace(all=[track(fresh.schedule)]), "all"))
    assert fresh.schedule.last_epoch == 2


class Meter:
    def __init__(self, **counts):
        self.counts = defaultdict(lambda: 7, counts)

    def state_dict(self):
        return {"counts": self.counts}

    def load_state_dict(self, state):
        self.counts = state["counts"]


def test_a_tracked_object_supplies_its_own_functions(local):
    meter, holder = Meter(b=2), Meter(b=2)
    local.save("run", [track(Meter(a=1)), track(Meter(a=1), "counts")])
    local.load("run", into=[track(meter), track(holder, "counts")])
    for counts in (meter.counts, holder.counts):
        assert counts == {"a": 1} and counts["new"] == 7


def test_an_object_that_refuses_its_state_is_named(local):
    local.save("run", {"meter": {"other": 1}})
    with pytest.raises(treevault.TreeMismatch, match=r"(?s)\['meter'\].*KeyError.*partly written"):
        local.load("run", into={"meter": track(Meter())})


def test_an_object_with_get_state_and_set_state_is_tracked(local):
    class Iterator:
        def __init__(self, position):
            self.position = position

        def get_state(self):
            return str(self.position).encode()

        def set_state(self, state):
            self.position = int(state)

    fresh, job = Iterator(0), SimpleNamespace(data=Iterator(0))
    local.save("run", [track(Iterator(5)), track(SimpleNamespace(data=Iterator(6)), "data")])
    local.load("run", into=[track(fresh), track(job, "data")])
    assert (fresh.position, job.data.position) == (5, 6)


def test_a_learning_rate_may_be_a_tensor(local):
    weight = torch.nn.Parameter(torch.ones(1))
    saved, fresh = (torch.optim.AdamW([weight], lr=torch.tensor(lr)) for lr in (0.5, 0.1))
    local.save("run", track(saved))
    local.load("run", into=track(fresh))
    assert differences(saved.state_dict(), fresh.state_dict()) == []
