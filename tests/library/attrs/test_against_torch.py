"""`into=track(x)` ends as `x.load_state_dict(saved)` does, which is the oracle here."""

import copy
import random

import pytest
import torch
from torch import nn, optim
from torch.ao import quantization
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler, swa_utils

import treevault
from tests.corpus.compare import differences
from treevault.attrs import track

pytestmark = pytest.mark.filterwarnings("ignore")
LARGE = 512
"""A square weight of this width is read only when the module's own code asks for it."""


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with treevault.open(tmp_path_factory.mktemp("vault")) as opened:
        yield opened


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


def used(module, *shape):
    module(torch.rand(*shape))
    return module


def compare(vault, state, make, strict=True, **options):
    theirs, ours = seeded(make, 1), seeded(make, 1)
    theirs.load_state_dict(copy.deepcopy(state), strict=strict)
    vault.load(vault.save("run", state).ref, into=track(ours), **options)
    assert differences(theirs.state_dict(), ours.state_dict()) == []
    assert list(map(type, theirs.parameters())) == list(map(type, ours.parameters()))
    return theirs, ours


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def tied():
    model = block()
    model[2].weight = model[0].weight
    return model


def checkpointed():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return nn.Sequential(checkpoint_wrapper(tied()), checkpoint_wrapper(Logarithm()))


def quantization_aware():
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 4))
    model.qconfig = quantization.get_default_qat_qconfig()
    return quantization.prepare_qat(model)


def metrics():
    import torchmetrics

    metric = torchmetrics.MetricCollection([torchmetrics.CatMetric(), torchmetrics.MeanMetric()])
    metric.persistent(True)
    return metric


class Plain(nn.Module):
    def __init__(self, width=2):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.rand(width, width)) for _ in range(2))


class Logarithm(Plain):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "a"] = state[prefix + "a"].log10()
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Extra(Plain):
    def get_extra_state(self):
        return {"seen": self.a.detach()[0].tolist()}

    def set_extra_state(self, state):
        self.b.data[0] = torch.tensor(state["seen"])


class Overriding(Plain):
    def load_state_dict(self, state):
        return super().load_state_dict({"a": state["b"], "b": state["a"]})


def same(make, *shape):
    return (lambda: used(make(), *shape) if shape else make()), make


MODULES = {
    "batch norm": same(block, 3, 4),
    "tied": same(tied),
    "transformer": same(lambda: nn.TransformerEncoderLayer(4, 2, 4)),
    "LSTM": same(lambda: nn.LSTM(2, 2, 2, bidirectional=True)),
    "channels last": same(lambda: nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)),
    "instance norm": same(lambda: nn.InstanceNorm1d(4, track_running_stats=True), 2, 4, 3),
    "lazy": same(lambda: nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), 3, 4),
    "spectral norm": same(lambda: nn.utils.spectral_norm(nn.Linear(4, 4)), 4),
    "orthogonal": same(lambda: parametrizations.orthogonal(nn.Linear(4, 4))),
    "pruned": same(lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.5)),
    "averaged": same(lambda: swa_utils.AveragedModel(block()), 3, 4),
    "scripted": same(lambda: torch.jit.script(nn.Linear(4, 4))),
    "checkpointed": same(checkpointed),
    "quantization-aware": same(quantization_aware, 3, 4),
    "dynamically quantized": same(lambda: quantization.quantize_dynamic(block())),
    "extra state": same(Extra),
    "no state": same(nn.ReLU),
    "current version": same(Logarithm),
    "old version": (lambda: nn.Sequential(Plain()), lambda: nn.Sequential(Logarithm())),
    "old version, large": (lambda: Plain(LARGE), lambda: Logarithm(LARGE)),
    "old weight norm": (
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    ),
    "one item into none": (
        lambda: nn.ParameterList([torch.rand(1)]),
        lambda: nn.ParameterList([torch.rand(())]),
    ),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_ends_as_torch_leaves_it(vault, name):
    saved, make = MODULES[name]
    compare(vault, seeded(saved, 0).state_dict(), make)


@pytest.mark.parametrize("seed", range(12))
def test_a_generated_model_ends_as_torch_leaves_it(vault, seed):
    """Four of those modules, in any wrappers, order and dtype, saved with or without versions."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    chance = random.Random(seed)
    names = chance.sample([name for name in MODULES if "quantiz" not in name], 4)
    wrappers = [lambda module: module, checkpoint_wrapper, nn.Sequential, nn.DataParallel]
    wrapper = {name: chance.choice(wrappers) for name in names}

    def build(side, order, dtype):
        parts = {name: wrapper[name](MODULES[name][side]()) for name in order}
        return nn.ModuleDict(parts).to(dtype)

    before, after = chance.choices([torch.float32, torch.bfloat16, torch.float64], k=2)
    state = seeded(lambda: build(0, names, before), 0).state_dict()
    state = state if seed % 3 or "spectral norm" in names else dict(state)
    compare(vault, state, lambda: build(1, names[::-1], after), cast=before != after)


@pytest.mark.parametrize("make", [block, Logarithm])
def test_a_state_dict_without_versions_is_migrated(vault, make):
    state = seeded(make, 0).state_dict()
    compare(vault, {key: value for key, value in state.items() if "num_batches" not in key}, make)


def test_an_override_of_load_state_dict_gets_the_saved_state(vault):
    saved, model = Plain(LARGE), Overriding(LARGE)
    vault.load(vault.save("run", track(saved)).ref, into=track(model))
    assert torch.equal(model.a, saved.b) and torch.equal(model.b, saved.a)


HOOKS = {
    "nothing": lambda module, state: None,
    "swap": lambda module, state: state.update(a=state["b"], b=state["a"]),
    "transpose": lambda module, state: state.update(a=state["a"].T),
    "change in place": lambda module, state: state["a"].mul_(2),
    "keep its own": lambda module, state: state.update(a=module.a),
    "blend": lambda module, state: state.update(a=torch.stack([state["a"], module.a]).mean(0)),
    "new parameter": lambda module, state: setattr(module, "a", nn.Parameter(state["a"])),
    "new data": lambda module, state: setattr(module.a, "data", state["a"]),
    "through NumPy": lambda module, state: state.update(b=torch.tensor(state["a"].numpy())),
    "hold on": lambda module, state: module.register_buffer("held", state["a"]),
}


def hooked(hook, width):
    model = Plain(width)
    model.register_load_state_dict_pre_hook(lambda module, state, *_: hook(module, state))
    return model


@pytest.mark.parametrize("width", [2, LARGE])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_sees_the_saved_state_and_the_untouched_module(vault, name, width):
    state = seeded(lambda: Plain(width), 0).state_dict()
    compare(vault, state, lambda: hooked(HOOKS[name], width), strict=False, missing="keep")


class Allocations(torch.overrides.TorchFunctionMode):
    def __init__(self):
        self.sizes = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_permuted, torch.Tensor.clone):
            self.sizes.append(result.numel())
        return result


@pytest.mark.parametrize("make", [Plain, Logarithm])
def test_a_module_is_loaded_without_a_second_copy(vault, make):
    saved, model = make(LARGE), make(LARGE)
    ref = vault.save("run", track(saved)).ref
    with Allocations() as allocated:
        vault.load(ref, into=track(model))
    assert not [size for size in allocated.sizes if size >= saved.a.numel()]
    with Allocations() as allocated:
        vault.load(ref)
    assert allocated.sizes == [saved.a.numel()] * 2
    assert differences(saved.state_dict(), model.state_dict()) == []


@pytest.mark.parametrize("make", [Plain, Logarithm])
def test_options_and_misfits_hold_with_and_without_code_of_its_own(vault, make):
    state = make().state_dict()
    state["c"] = state.pop("b")
    compare(vault, state, make, strict=False, missing="keep", extra="ignore")
    for options, key in (({"missing": "keep"}, "c"), ({"extra": "ignore"}, "b")):
        with pytest.raises(treevault.TreeMismatch, match=rf"1 place:\n  \['{key}'\]  only in"):
            vault.load("run", into=track(make()), **options)
    zeroed = make()
    vault.load("run", into=track(zeroed), missing="zeros", extra="ignore")
    assert not zeroed.b.any()
    vault.save("zero", {"a": treevault.Zero((2, 2), "float32"), "b": state["c"]})
    vault.load("zero", into=track(zeroed))
    theirs = make()
    theirs.load_state_dict({"a": torch.zeros(2, 2), "b": state["c"]})
    assert differences(theirs.state_dict(), zeroed.state_dict()) == []
    with pytest.raises(treevault.TreeMismatch, match="cast=True"):
        vault.load("run", into=track(make().half()), missing="keep", extra="ignore")
    compare(vault, make(LARGE).state_dict(), lambda: make(LARGE).half(), cast=True)


def test_a_misfit_beside_or_in_a_batch_norm_is_found_before_any_write(vault):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(5))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(treevault.TreeMismatch, match=r"\['1.weight'\] +saved float32\[4\]"):
        vault.load(vault.save("run", track(block())).ref, into=track(model), extra="ignore")
    assert differences(before, model.state_dict()) == []


@pytest.mark.parametrize("rename", [{"net.": ""}, lambda path: path.replace("net.", "")])
@pytest.mark.parametrize("saved", [Plain, Logarithm])
def test_versions_follow_a_rename(vault, saved, rename):
    for nest in (lambda module: module, nn.Sequential):
        source, theirs, ours = nest(saved()), nest(Logarithm()), nest(Logarithm())
        theirs.load_state_dict(source.state_dict())
        vault.save("run", {"model": track(nn.ModuleDict({"net": source}))})
        vault.load("run", into={"model": track(ours)}, rename=rename)
        assert differences(theirs.state_dict(), ours.state_dict()) == []


def test_a_meta_model_decides_what_is_tied(vault):
    saved = tied()
    with torch.device("meta"):
        model = block()
    vault.load(vault.save("run", track(saved)).ref, into=track(model))
    assert torch.equal(model[2].weight, saved[0].weight)
    assert model[0].weight.data_ptr() != model[2].weight.data_ptr()


class LowRank(optim.Optimizer):
    """Keeps a moment of another shape, and state that belongs to no parameter."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self, closure):
        closure()
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            moment = self.state[parameter].setdefault("exp_avg", torch.zeros(1))
            parameter.data -= moment.add_(parameter.grad.mean()) / self.state["count"]


OPTIMIZERS = {
    name: getattr(optim, name)
    for name in optim.__all__
    if name[0].isupper() and name not in ("Optimizer", "SparseAdam")
} | {
    "momentum": lambda parameters: optim.SGD(parameters, momentum=0.9, nesterov=True),
    "fused": lambda parameters: optim.AdamW(parameters, amsgrad=True, fused=True),
    "groups": lambda parameters: optim.Adam([{"params": [p], "name": "x"} for p in parameters]),
    "low rank": LowRank,
}
SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.9**step),
    "multiplicative": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "steps": lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    "polynomial": lr_scheduler.PolynomialLR,
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 9),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, mode="exp_range"),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 9),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "averaging": lambda o: swa_utils.SWALR(o, 0.05),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [2]
    ),
    "chained": lambda o: lr_scheduler.ChainedScheduler(
        [lr_scheduler.ConstantLR(o), lr_scheduler.StepLR(o, 2)]
    ),
}


class Job:
    def __init__(self, optimizer=optim.Adam, scheduler=None, model=lambda: nn.Linear(4, 3, False)):
        self.parts = {"model": model()}
        self.parts["opt"] = optimizer(self.parts["model"].parameters())
        if scheduler:
            self.parts["schedule"] = scheduler(self.parts["opt"])

    def train(self):
        model, optimizer, *schedulers = self.parts.values()

        @torch.enable_grad()
        def loss():
            optimizer.zero_grad()
            value = model(torch.arange(8.0).view(2, 4)).square().mean()
            value.backward()
            return value

        for _ in range(3):
            optimizer.step(loss)
            for scheduler in schedulers:
                scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
        return self

    def state(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts.items()})

    def tracked(self):
        return {name: track(part) for name, part in self.parts.items()}


def resume(vault, make):
    job, theirs, ours = make().train(), make(), make()
    for name, state in job.state().items():
        theirs.parts[name].load_state_dict(state)
    vault.load(vault.save("run", job.tracked()).ref, into=ours.tracked())
    assert differences(theirs.state(), ours.state()) == []
    assert differences(job.train().state()["model"], ours.train().state()["model"]) == []


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_ends_as_torch_leaves_it(vault, name):
    resume(vault, lambda: Job(OPTIMIZERS[name]))


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_ends_as_torch_leaves_it(vault, name):
    resume(vault, lambda: Job(scheduler=SCHEDULERS[name]))


def test_a_lazy_model_resumes_with_its_optimizer(vault):
    resume(vault, lambda: Job(model=lambda: nn.LazyLinear(2)))


def test_an_optimizer_takes_other_ids_other_names_and_what_its_hook_makes(vault):
    job = Job().train()
    state = job.state()["opt"]
    state["state"] = {"w": state["state"][0]}
    state["param_groups"][0] |= {"params": ["w"], "param_names": ["_orig_mod.weight"]}
    for saved, hook in ((state, None), ({"inside": state}, lambda _, state: state["inside"])):
        theirs, ours = (optim.Adam(job.parts["model"].named_parameters()) for _ in range(2))
        for optimizer in (theirs, ours) if hook else ():
            optimizer.register_load_state_dict_pre_hook(hook)
        theirs.load_state_dict(copy.deepcopy(saved))
        vault.load(vault.save("run", saved).ref, into=track(ours))
        assert differences(theirs.state_dict()["state"], ours.state_dict()["state"]) == []


def test_an_optimizer_that_has_to_gather_its_state_ends_as_torch_leaves_it(vault):
    import torch.distributed as dist
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = nn.Linear(2, 2)
        saved, ours, theirs = (
            ZeroRedundancyOptimizer(model.parameters(), optim.Adam) for _ in range(3)
        )
        model(torch.ones(2)).sum().backward()
        saved.step()
        saved.consolidate_state_dict()
        vault.load(vault.save("run", track(saved)).ref, into=track(ours))
        theirs.load_state_dict(copy.deepcopy(saved.state_dict()))
        assert differences(theirs.optim.state_dict(), ours.optim.state_dict()) == []
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("enabled", [True, False])
def test_a_gradient_scaler_ends_as_torch_leaves_it(vault, enabled):
    saved, theirs, ours = (torch.GradScaler("cpu", 2.0**n, enabled=enabled) for n in (3, 5, 5))
    theirs.load_state_dict(saved.state_dict())
    vault.load(vault.save("run", track(saved)).ref, into=track(ours))
    assert vars(ours) == vars(theirs)


@pytest.mark.slow
def test_metrics_that_have_grown_end_as_torch_leaves_them(vault):
    saved = metrics()
    saved.update(torch.rand(3)), saved.update(torch.rand(2))
    theirs, ours = compare(vault, saved.state_dict(), metrics)
    assert differences(theirs.compute(), ours.compute()) == []


@pytest.mark.slow
def test_models_of_transformers_and_peft_end_as_torch_leaves_them(vault):
    import peft
    import transformers as hf

    def gpt2():
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2))

    def mamba():  # Its root has a hook.
        return hf.MambaForCausalLM(
            hf.MambaConfig(vocab_size=4096, hidden_size=64, num_hidden_layers=1)
        )

    for make in (gpt2, mamba, lambda: peft.get_peft_model(gpt2(), peft.LoraConfig())):
        compare(vault, seeded(make, 0).state_dict(), make)
    resume(vault, lambda: Job(hf.Adafactor))
    resume(vault, lambda: Job(scheduler=lambda o: hf.get_cosine_schedule_with_warmup(o, 2, 9)))


@pytest.mark.slow
def test_a_compiled_model_loads_into_a_plain_one_and_back(vault):
    saved, plain, again = block(), block(), block()
    vault.save("run", track(torch.compile(saved, backend="eager")))
    vault.load("run", into=track(plain), rename={"_orig_mod.": ""})
    vault.save("run", track(plain))
    vault.load("run", into=track(torch.compile(again, backend="eager")), rename={"": "_orig_mod."})
    assert differences(saved.state_dict(), again.state_dict()) == []


@pytest.mark.parametrize("left_out", ["0.weight", "2.weight"])
def test_a_tied_weight_that_was_saved_under_one_name_is_loaded_under_both(vault, left_out):
    saved = tied()
    vault.save("run", {k: v for k, v in saved.state_dict().items() if k != left_out})
    copied = tied()
    copied.load_state_dict(vault.load("run", like=tied().state_dict(), missing="keep"))
    assert differences(saved.state_dict(), copied.state_dict()) == []
    for missing in ("keep", "zeros"):
        hooked = tied()
        hooked.register_load_state_dict_pre_hook(lambda *_: None)
        with torch.device("meta"):
            empty = tied()
        for model in (hooked, empty):
            vault.load("run", into=track(model), missing=missing)
            assert model[0].weight is model[2].weight
            assert torch.equal(model[0].weight, saved[0].weight)
