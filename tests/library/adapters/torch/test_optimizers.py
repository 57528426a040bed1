"""Each parameter gets its own state, as DCP's `set_state_dict` and `load_state_dict` leave it."""

import copy
import random

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as dcp

import treevault
from tests.corpus.compare import differences
from treevault import TreeMismatch
from treevault.attrs import track

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.LayerNorm(4),
    lambda: nn.Sequential(nn.Linear(4, 4, bias=False), nn.PReLU()),
    lambda: nn.GRUCell(4, 4),
]
WRAPPERS = [
    lambda layer: layer,
    checkpoint_wrapper,
    lambda layer: torch.compile(layer, backend="eager"),
]
OPTIMIZERS = [
    optim.AdamW,
    optim.RMSprop,
    optim.Adamax,
    optim.Adafactor,
    lambda groups: optim.SGD(groups, momentum=0.9),
    lambda groups: optim.Adam(groups, amsgrad=True, fused=True),
]
DTYPES = [torch.float32, torch.bfloat16, torch.float64]
LENIENT = {"missing": "keep", "extra": "ignore"}


@pytest.fixture(scope="module")
def vault(tmp_path_factory):
    with treevault.open(tmp_path_factory.mktemp("vault")) as opened:
        yield opened


def net(order="qk"):
    return nn.ModuleDict({name: nn.Linear(4, 4) for name in order})


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def job(model, optimizer=None):
    optimizer = optimizer or optim.AdamW(model.parameters())
    return model, optimizer, {"opt": track(optimizer), "model": track(model)}


def trained(vault, order="qk"):
    model, optimizer, state = job(net(order))
    stepped(optimizer)
    vault.save("run", state)
    return model, optimizer


def by_name(model, optimizer):
    """Each parameter's state and its group's settings, in an order that no declaration changes."""
    settings = {
        parameter: {key: group[key] for key in sorted(group) if not key.startswith("param")}
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    named = sorted(model.named_parameters(remove_duplicate=False))
    return [(dict(optimizer.state.get(p, {})), settings.get(p)) for _, p in named]


def same_state(first, second):
    return differences(by_name(*first[:2]), by_name(*second[:2])) == []


class Case:
    """One architecture. Each `make` declares its layers in another order, in other wrappers."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.layers = {name: self.random.choice(LAYERS) for name in "abcd"}
        self.optimizer, self.grouped = self.random.choice(OPTIMIZERS), seed % 2

    def make(self, seed, named=False):
        chance = random.Random(seed)
        names = chance.sample(list(self.layers), 4)
        model = nn.ModuleDict({n: chance.choice(WRAPPERS)(self.layers[n]()) for n in names})
        items = list(model.to(chance.choice(DTYPES)).named_parameters())
        groups = [
            {"params": [i if named else i[1] for i in items if i[1].ndim in ranks], "lr": rate}
            for ranks, rate in ([((1,), 0.1), ((2,), 0.2)] if self.grouped else [((1, 2), 0.3)])
        ]
        groups = [group for group in groups if group["params"]]
        return model, self.optimizer(chance.sample(groups, len(groups)))


SOURCES = {
    "beside its model": lambda model, opt: {"opt": track(opt), "model": track(model)},
    "with model=": lambda model, opt: {"opt": track(opt, model=model)},
    "param_names": lambda model, opt: {"opt": opt.state_dict()},
    "DCP": lambda model, opt: {"opt": dcp.get_optimizer_state_dict(model, opt)},
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("seed", range(8))
def test_state_ends_as_dcp_leaves_it(vault, seed, source):
    case = Case(seed)
    model, optimizer = case.make(seed, named=source == "param_names")
    vault.save("run", SOURCES[source](model, stepped(optimizer)))
    theirs, ours, via_dcp = (case.make(seed + 100) for _ in range(3))
    dcp.set_optimizer_state_dict(
        *theirs, copy.deepcopy(dcp.get_optimizer_state_dict(model, optimizer))
    )
    vault.load("run", path="['opt']", into=track(ours[1], model=ours[0]))
    assert same_state(theirs, ours)
    stepped(ours[1])
    loaded = vault.load("run", path="['opt']")
    if source != "param_names":
        dcp.set_optimizer_state_dict(*via_dcp, copy.deepcopy(loaded))
        assert same_state(theirs, via_dcp)
    unchanged = case.make(seed)
    unchanged[1].load_state_dict(loaded)
    assert same_state((model, optimizer), unchanged)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_transformers_model_resumes_as_with_dcp(vault, seed):
    """Each side loads through the other's calls: `dcp.load` what `track` saved, and the reverse."""
    import peft
    import torch.distributed.checkpoint as checkpoint
    import transformers as hf

    from treevault.integrations.dcp import VaultReader, VaultWriter

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    family = [hf.GPT2Config, hf.LlamaConfig, hf.GPTNeoXConfig][seed % 3]

    def make(variant):
        chance = random.Random(f"{seed} {variant}")
        model = hf.AutoModelForCausalLM.from_config(family(**sizes, intermediate_size=8))
        if seed >= 3:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2))
        trained = [p for p in model.to(DTYPES[seed % 2]).parameters() if p.requires_grad]
        return job(model, optim.AdamW(chance.sample(trained, len(trained))))

    def through_dcp(model, optimizer, _):
        return dict(zip(("model", "opt"), dcp.get_state_dict(model, optimizer), strict=True))

    saved, theirs, ours = map(make, range(3))
    stepped(saved[1])
    vault.save(f"tracked{seed}", saved[2])
    checkpoint.load(
        state := through_dcp(*theirs), storage_reader=VaultReader(vault, f"tracked{seed}")
    )
    dcp.set_state_dict(*theirs[:2], model_state_dict=state["model"], optim_state_dict=state["opt"])
    checkpoint.save(through_dcp(*saved), storage_writer=VaultWriter(vault, f"dcp{seed}"))
    vault.load(f"dcp{seed}", into=ours[2])
    for new in (theirs, ours):
        assert same_state(saved, new)
        assert all(map(torch.equal, saved[0].parameters(), new[0].parameters()))


def test_the_stored_form_is_dcps(vault):
    model, optimizer = trained(vault)
    expected = dcp.get_optimizer_state_dict(model, optimizer)
    assert differences(expected, vault.load("run", path="['opt']")) == []


def test_a_model_that_was_tracked_earlier_names_the_parameters(vault):
    saved, (model, optimizer, _) = trained(vault), job(net("kq"))
    vault.load("run", path="['model']", into=track(model))
    vault.load("run", path="['opt']", into=track(optimizer))
    assert same_state(saved, (model, optimizer))


def test_like_gives_a_state_dict_in_the_optimizers_order(vault):
    saved, new = trained(vault), job(net("kq"))
    new[1].load_state_dict(vault.load("run", like=new[2])["opt"])
    assert same_state(saved, new)


def test_a_plain_state_dict_is_a_template_in_the_saved_order_only(vault):
    saved, new = trained(vault), job(net())
    vault.load("run", path="['opt']", into=stepped(new[1]).state_dict())
    assert same_state(saved, new)
    moved = stepped(optim.AdamW(net("kq").named_parameters()))
    with pytest.raises(TreeMismatch, match="another order"):
        vault.load("run", path="['opt']", into=moved.state_dict())


@pytest.mark.parametrize("key", [int, str])
def test_state_without_names_goes_by_position_unless_the_model_was_reordered(vault, key):
    saved = job(net())
    state = stepped(saved[1]).state_dict()
    state["state"] = {key(number): entries for number, entries in state["state"].items()}
    vault.save("run", {"model": saved[0].state_dict(), "opt": state})
    same, model = job(net()), net("kq")
    with pytest.raises(TreeMismatch, match=r"has since moved 'k\.weight'"):
        vault.load("run", into=job(model)[2])
    advised = job(model, optim.AdamW([*model.q.parameters(), *model.k.parameters()]))
    for new in (same, advised):
        vault.load("run", into=new[2])
        assert same_state(saved, new)


def test_modules_with_equal_names_a_tied_weight_and_a_loose_parameter(vault):
    def make(order):
        parts = {name: net(order) for name in order}
        parts["q"].q.weight = parts["q"].k.weight
        whole = nn.ModuleDict(parts)
        whole.scale = nn.Parameter(torch.ones(4))
        optimizer = optim.AdamW(whole.parameters())
        return whole, optimizer, {"opt": track(optimizer), **{n: track(parts[n]) for n in order}}

    saved, new = make("qk"), make("kq")
    stepped(saved[1])
    vault.load(vault.save("run", saved[2]).ref, into=new[2])
    assert same_state(saved, new)
    assert {0, "q.q.weight", "k.q.weight"} <= vault.load("run")["opt"]["state"].keys()


@pytest.mark.parametrize(
    ("order", "rename"),
    [
        ("kv", {"q.": "v."}),
        ("kv", lambda path: path.replace("['model']['q.", "['model']['v.")),
        ("qk", {"q.": "k.", "k.": "q."}),
    ],
)
def test_state_follows_a_renamed_weight(vault, order, rename):
    (model, optimizer), new = trained(vault), job(net(order))
    vault.load("run", into=new[2], rename=rename)
    moved = new[0][order[1]].weight
    assert torch.equal(moved, model.q.weight)
    assert differences(optimizer.state[model.q.weight], new[1].state[moved]) == []
    state = vault.load("run", rename=rename)["opt"]
    assert list(state["state"]) == state["param_groups"][0]["params"]


def test_parameters_that_one_side_lacks_need_an_option(vault):
    (model, optimizer), new = trained(vault), job(net("vq"))
    target = track(new[1], model=new[0])
    with pytest.raises(TreeMismatch, match=r"(?s)v\.weight'\] +only in the t.*k\.bias'\] +only in"):
        vault.load("run", path="['opt']", into=target)
    vault.load("run", path="['opt']", into=target, missing="keep", extra="ignore")
    assert differences(optimizer.state[model.q.bias], new[1].state[new[0].q.bias]) == []
    assert new[0].v.bias not in new[1].state
    with pytest.raises(TreeMismatch, match="saved for parameters such as"):
        vault.load("run", into=job(net("ab"))[2], missing="keep", extra="ignore")


def test_groups_that_changed_are_refused_where_a_setting_would_be_a_guess(vault):
    def make(*groups):
        model = net()
        listed = [
            {"params": [p for n in names for p in model[n].parameters()], "lr": rate}
            for names, rate in groups
        ]
        return job(model, optim.AdamW(listed))

    saved, merged = make(("q", 0.1), ("k", 0.2)), make(("kq", 0.5))
    vault.save("schedule", track(optim.lr_scheduler.StepLR(stepped(saved[1]), 1)))
    vault.save("run", saved[2])
    with pytest.raises(TreeMismatch, match="by position"):
        vault.load("run", into=make(("k", 0.2), ("q", 0.1))[2])
    with pytest.raises(TreeMismatch, match="saved for 2 groups"):
        vault.load("schedule", into=track(optim.lr_scheduler.StepLR(merged[1], 1)))
    with pytest.raises(TreeMismatch, match="whose settings differ"):
        vault.load("run", into=merged[2])
    vault.load("run", into=merged[2], rename={"param_groups": None}, missing="keep")
    assert merged[1].param_groups[0]["lr"] == 0.5
    assert differences(saved[1].state[saved[0].k.bias], merged[1].state[merged[0].k.bias]) == []


class OwnLoader(optim.AdamW):
    def load_state_dict(self, state):
        assert all(type(key) is int for key in state["state"])
        super().load_state_dict(state)


def with_hook(parameters):
    optimizer = optim.AdamW(parameters)
    optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    return optimizer


class Wrapper:
    def __init__(self, parameters):
        self.inner = optim.AdamW(parameters)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.mark.parametrize("make", [OwnLoader, with_hook, Wrapper])
def test_loading_code_of_its_own_gets_numbers_in_its_own_order(vault, make):
    saved, new = (job(model, make(model.parameters())) for model in (net("qk"), net("kq")))
    stepped(saved[1])
    vault.load(vault.save("run", saved[2]).ref, into=new[2])
    assert same_state(saved, new)
    saved[1].load_state_dict(vault.load("run")["opt"])


@pytest.mark.parametrize("tensors", [nn.Module.state_dict, lambda m: dict(m.named_parameters())])
def test_a_dict_in_the_tree_names_the_parameters(vault, tensors):
    saved, new = job(net("qk")), job(net("kq"))
    vault.save("run", {"weights": tensors(saved[0]), "opt": track(stepped(saved[1]))})
    vault.load("run", into={"weights": tensors(new[0]), "opt": track(new[1])})
    assert same_state(saved, new)


@pytest.mark.parametrize("weights", [track, nn.Module.state_dict])
@pytest.mark.parametrize(
    ("saved_as", "loaded_as"),
    [
        (optim.Optimizer.state_dict, track),
        (optim.Optimizer.state_dict, optim.Optimizer.state_dict),
        (track, optim.Optimizer.state_dict),
    ],
)
def test_position_is_refused_beside_any_model_that_shows_another_order(
    vault, weights, saved_as, loaded_as
):
    def tree(made, form):
        return {"model": weights(made[0]), "opt": form(stepped(made[1]))}

    saved, same = job(net()), job(net())
    vault.load(vault.save("run", tree(saved, saved_as)), into=tree(same, loaded_as))
    assert same_state(saved, same)
    with pytest.raises(TreeMismatch, match="by position"):
        vault.load("run", into=tree(job(net("kq")), loaded_as))


class Holder:
    """Another class, whose state has an optimizer's or a list of weights somewhere inside."""

    def __init__(self, model, as_list):
        self.opt, self.shadow = optim.AdamW(model.parameters()), list(model.parameters())
        self.as_list = as_list

    def state_dict(self):
        return {"inside": self.shadow if self.as_list else self.opt.state_dict()}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    "make",
    [lambda m: optim.LBFGS(m.parameters()), lambda m: Holder(m, True), lambda m: Holder(m, False)],
)
def test_state_that_can_only_go_by_position_needs_the_saved_order(vault, make):
    saved, same, moved = (
        {"model": track(m), "it": track(make(m))} for m in map(net, ["qk", "qk", "kq"])
    )
    vault.load(vault.save("run", saved), into=same)
    with pytest.raises(TreeMismatch, match="position"):
        vault.load("run", into=moved)


def test_a_saved_group_without_state_is_not_lost(vault):
    model = net()
    optimizer = optim.SGD([{"params": layer.parameters()} for layer in model.values()])
    vault.save("run", job(model, optimizer)[2])
    fewer = job(model, optim.SGD(model.q.parameters()))[2]
    with pytest.raises(TreeMismatch, match=r"lacks 2 of the saved parameters, such as 'k\.weight'"):
        vault.load("run", into=fewer)
    vault.load("run", into=fewer, extra="ignore")


def test_groups_keep_their_order_for_a_scheduler_that_leaves_no_trace_in_them(vault):
    def make(order):
        model = net()
        optimizer = optim.SGD([{"params": model[name].parameters()} for name in order])
        floors = [0.1 * (name == "q") for name in order]
        schedule = optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=floors)
        return [track(model), track(optimizer), track(schedule)]

    vault.load(vault.save("run", make("qk")), into=make("qk"))
    with pytest.raises(TreeMismatch, match="by position"):
        vault.load("run", into=make("kq"))


class Momentum(optim.Optimizer):
    def __init__(self, parameters, dtype=None):
        super().__init__(parameters, {})
        self.dtype = dtype

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["moment"] = parameter.grad.to(self.dtype or parameter.dtype)


@pytest.mark.parametrize("cast", [False, True])
@pytest.mark.parametrize(
    ("weights", "moments", "new_weights", "expected"),
    [
        (torch.bfloat16, None, torch.float32, torch.float32),
        (torch.float32, None, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.float64, torch.bfloat16),
        (torch.float32, torch.uint8, torch.float32, torch.uint8),
    ],
)
def test_state_follows_its_weights_unless_it_had_a_dtype_of_its_own(
    vault, weights, moments, new_weights, expected, cast
):
    saved, new = (Momentum(net().to(d).parameters(), moments) for d in (weights, new_weights))
    vault.load(vault.save("run", track(stepped(saved))).ref, into=track(new), cast=cast)
    for old, loaded in zip(saved.state.values(), new.state.values(), strict=True):
        assert differences(old["moment"].to(expected), loaded["moment"]) == []


def test_adams_state_is_refused_by_an_optimizer_with_fewer_settings(vault):
    trained(vault)
    model = net()
    with pytest.raises(TreeMismatch, match=r"amsgrad.*another kind"):
        vault.load("run", into=job(model, optim.Adamax(model.parameters()))[2])


def test_a_cast_leaves_a_learning_rate_in_its_own_dtype(vault):
    saved, new = (
        optim.AdamW(net().parameters(), lr=rate)
        for rate in (torch.tensor(0.5).bfloat16(), torch.tensor(0.1))
    )
    vault.load(vault.save("run", track(saved)), into=track(new), cast=True)
    assert differences(torch.tensor(0.5), new.param_groups[0]["lr"]) == []


def test_a_weight_that_stays_fresh_gets_no_state_by_position(vault):
    model, optimizer, _ = job(net())
    vault.save("run", {"model": model.state_dict(), "opt": stepped(optimizer).state_dict()})
    vault.load("run", into=job(net())[2], missing="keep")
    with pytest.raises(TreeMismatch, match=r"would give 'k\.weight' the state"):
        vault.load("run", into=job(net())[2], rename={"k.": None}, missing="keep")


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("options", [{}, LENIENT])
def test_another_kind_of_schedulers_state_is_refused(vault, chained, options):
    optimizer, kinds = optim.SGD(net().parameters()), optim.lr_scheduler
    pair = [kinds.StepLR(optimizer, 5), kinds.ExponentialLR(optimizer, 0.9)]
    pair = [kinds.ChainedScheduler([each]) for each in pair] if chained else pair
    for saved, other in (pair, pair[::-1]):
        vault.load(vault.save("run", track(saved)), into=track(saved))
        with pytest.raises(TreeMismatch, match=r"step_size.*another kind"):
            vault.load("run", into=track(other), **options)


@pytest.mark.parametrize("kind", ["Adamax", "NAdam", "RMSprop", "SGD", "Adagrad"])
def test_no_option_lets_in_state_that_the_optimizer_cannot_use(vault, kind):
    trained(vault)
    model = net()
    with pytest.raises(TreeMismatch, match="it has no '"):
        vault.load("run", into=job(model, getattr(optim, kind)(model.parameters()))[2], **LENIENT)


def test_adams_state_goes_into_adamw(vault):
    model, new = net(), job(net())
    saved = job(model, stepped(optim.Adam(model.parameters())))
    vault.load(vault.save("run", saved[2]), into=new[2])
    assert differences(saved[1].state[model.k.bias], new[1].state[new[0].k.bias]) == []


def test_a_scheduler_does_not_undo_the_settings_that_were_kept(vault):
    def make(rate):
        model = net()
        _, optimizer, state = job(model, optim.AdamW(model.parameters(), lr=rate))
        scheduler = optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        return stepped(optimizer), scheduler, state

    _, scheduler, state = make(0.1)
    scheduler.step()
    vault.save("run", state | {"lr": track(scheduler)})
    optimizer, scheduler, state = make(4.0)
    options = {"rename": {"param_groups": None}, **LENIENT}
    with pytest.raises(TreeMismatch, match="leave its scheduler out"):
        vault.load("run", into=state | {"lr": track(scheduler)}, **options)
    vault.load("run", into=state, **options)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 2.0


def test_model_is_a_module():
    optimizer = optim.AdamW(net().parameters())
    with pytest.raises(treevault.InvalidInput, match="goes in model="):
        track(optimizer, net())
    with pytest.raises(treevault.InvalidInput, match="not a generator"):
        track(optimizer, model=net().parameters())
