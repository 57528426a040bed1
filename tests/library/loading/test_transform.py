"""`transform=`, and the recipes in examples/transforms.py."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen
from torch import nn

from examples import transforms as recipes
from tests.corpus.compare import differences
from treevault import InvalidInput, TreeMismatch, at
from treevault.attrs import track
from treevault.loading import transform

W = np.arange(4.0)


def refusal(vault, **options):
    with pytest.raises(TreeMismatch) as error:
        vault.load("run", **options)
    return str(error.value)


def language_model(words, tied):
    model = nn.ModuleDict({"embed": nn.Embedding(words, 4), "head": nn.Linear(4, words)})
    if tied:
        model.head.weight = model.embed.weight
    optimizer = torch.optim.AdamW(model.parameters())
    return model, optimizer, {"model": track(model), "opt": track(optimizer)}


def train(model, optimizer, _):
    model.head(model.embed(torch.arange(5))).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("held", [0, 2**20])
@pytest.mark.parametrize("tied", [False, True])
def test_a_larger_vocabulary_with_its_optimizer(local, monkeypatch, tied, held):
    monkeypatch.setattr(transform, "HELD_BYTES", held)
    old, new = language_model(5, tied), language_model(8, tied)
    train(*old)
    if held:  # An optimizer that has state offers its own tensors, the step among them.
        train(*new)
    local.save("run", old[2])
    assert refusal(local, into=new[2]).count("transform=") >= 6
    local.load("run", into=new[2], transform=recipes.larger_vocabulary)
    for before, after in zip(old[0].parameters(), new[0].parameters(), strict=True):
        then, now = old[1].state[before], new[1].state[after]
        assert torch.equal(after[:5], before) and torch.equal(after[7], before.mean(0))
        assert torch.equal(now["exp_avg_sq"][:5], then["exp_avg_sq"]) and now["step"] == 1
        assert torch.equal(now["exp_avg"][:5], then["exp_avg"]) and not now["exp_avg"][5:].any()
    train(*new)


def test_scanned_layers_are_stacked_and_unstacked(local):
    layers = [{"w": jnp.full((8, 2), n), "b": jnp.full(2, -n)} for n in range(3)]
    apart = {"params": {f"layers_{n}": layer for n, layer in enumerate(layers)}, "step": 7}
    scanned = {"params": {"layers": jax.tree.map(lambda *xs: jnp.stack(xs), *layers)}, "step": 7}
    split = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    for saved, wanted, recipe in (
        (apart, scanned, recipes.stack_layers),
        (scanned, apart, recipes.unstack_layers),
    ):
        local.save("run", saved)
        like = {"params": jax.eval_shape(lambda p: p, wanted["params"]), "step": 0}
        assert "transform=" in refusal(local, like=like)
        got = local.load("run", like=like, transform=recipe)
        assert jax.tree.all(jax.tree.map(np.array_equal, got, wanted))
    like["params"]["layers_1"]["w"] = jax.ShapeDtypeStruct((8, 2), "int32", sharding=split)
    got = local.load("run", like=like, transform=recipe)["params"]["layers_1"]["w"]
    assert got.sharding == split and np.array_equal(got, layers[1]["w"])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_q_k_and_v_are_fused(local, device):
    saved = nn.ModuleDict({f"{name}_proj": nn.Linear(4, 4) for name in "qkvo"}).bfloat16()
    with torch.device(device):
        fused = nn.ModuleDict({"qkv_proj": nn.Linear(4, 12), "o_proj": nn.Linear(4, 4)}).bfloat16()
    local.save("run", {"model": track(saved)})
    assert "transform=" in refusal(local, into={"model": track(fused)})
    local.load("run", into={"model": track(fused)}, transform=recipes.fuse_qkv)
    x = torch.eye(4).bfloat16()
    assert torch.equal(fused.qkv_proj(x), torch.cat([saved[f"{n}_proj"](x) for n in "qkv"], 1))
    assert torch.equal(fused.o_proj.weight, saved.o_proj.weight)


def test_a_flax_model_gives_the_same_outputs_in_torch(local):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Conv(3, (2,), padding="VALID", name="conv")(
                linen.Embed(9, 4, name="e")(tokens)
            )
            return linen.Dense(2, name="out")(linen.LayerNorm(name="norm")(x))

    tokens, random = np.array([[1, 5, 8]]), np.random.default_rng(0)
    shapes = jax.eval_shape(Net().init, jax.random.key(0), tokens)
    variables = jax.tree.map(lambda x: random.normal(size=x.shape).astype(x.dtype), shapes)
    local.save("run", variables)
    parts = {"e": nn.Embedding(9, 4), "conv": nn.Conv1d(4, 3, 2), "norm": nn.LayerNorm(3, 1e-6)}
    net = nn.ModuleDict(parts | {"out": nn.Linear(3, 2)})
    local.load("run", into=track(net), transform=recipes.flax_to_torch)
    got = net.out(net.norm(net.conv(net.e(torch.tensor(tokens)).mT).mT))
    np.testing.assert_allclose(got.detach(), jax.jit(Net().apply)(variables, tokens), atol=1e-4)


def test_the_function_is_asked_once_for_each_array_with_the_templates_own_path(local):
    model, calls = nn.BatchNorm1d(2), []
    local.save("run", {"job": {"net": track(model), "w": W, "step": 1}})
    target = {"net": track(model), "w": np.zeros(4), "step": 0}

    def note(path, saved, leaf):
        calls.append((path, at(saved, path)))

    local.load("run", path="job", into=target, transform=note)
    assert [path for path, _ in calls] == [
        *(f"['net'][{k!r}]" for k in model.state_dict()),
        "['w']",
    ]
    assert differences(W, target["w"]) == [] and target["step"] == 1
    with pytest.raises(InvalidInput, match="has ended"):
        calls[0][1][...]


def test_a_tracked_model_under_a_new_key_and_a_stacked_array_for_a_list(local):
    local.save("run", {"w": np.ones((1, 4), "float32"), "rows": np.eye(2)})
    model, rows = nn.Linear(4, 1, bias=False), [np.zeros(2), np.zeros(2)]

    def convert(path, saved, target):
        return saved["w"] if "weight" in path else saved["rows"][int(path[-2])]

    local.load("run", into={"model": track(model), "rows": rows}, transform=convert)
    assert model.weight.tolist() == [[1] * 4] and np.array_equal(rows, np.eye(2))


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        (np.zeros(3), r"transform= gave float64[3], template float64[4]"),
        (np.zeros(4, "float32"), "pass cast=True"),
        ([0.0] * 4, "not this list"),
        (None, "only in the template"),
    ],
)
def test_a_result_that_does_not_fit_is_reported_before_anything_changes(local, result, cause):
    local.save("run", {"a": W})
    target = {"a": np.zeros(4), "b": np.zeros(4)}
    message = refusal(local, into=target, transform=lambda p, *_: W if "a" in p else result)
    assert cause in message and "partly" not in message and not target["a"].any()


def test_what_the_function_neither_reads_nor_supplies_is_still_a_misfit(local):
    local.save("run", {"old": {"used": W, "unused": -W}})
    target = {"new": {"w": np.zeros(4, "float32"), "count": 0}}
    options = {"transform": lambda path, saved, _: 2 * saved["old"]["used"][...], "cast": True}
    message = refusal(local, into=target, **options)
    assert "['old']['unused']" in message and "['new'] " in message and "['used']" not in message
    local.load("run", into=target, missing="keep", extra="ignore", **options)
    assert target["new"]["w"].tolist() == [0, 2, 4, 6]


def test_large_results_are_written_as_they_come_and_a_later_failure_says_so(local, monkeypatch):
    monkeypatch.setattr(transform, "HELD_BYTES", 0)
    local.save("run", {"a": W, "b": W})
    target = {"a": np.zeros(4), "b": np.zeros(3)}
    assert "partly written" in refusal(local, into=target, transform=lambda *_: -W)
    assert np.array_equal(target["a"], -W)
    with pytest.raises(KeyError) as error:
        local.load("run", into=target, transform=lambda p, saved, _: W if "a" in p else saved["c"])
    assert "['b']" in error.value.__notes__[0] and "partly written" in error.value.__notes__[1]


def test_a_prng_key_loads_as_usual(local):
    tree = {"key": jax.random.key(3), "w": jnp.ones(2)}
    local.save("run", tree)
    like = jax.eval_shape(lambda: tree)
    got = local.load("run", like=like, transform=lambda path, saved, _: -at(saved, path)[...])
    assert got["key"] == tree["key"] and got["w"].tolist() == [-1, -1]


def test_a_transform_needs_a_template(local):
    local.save("run", W)
    with pytest.raises(InvalidInput, match="like= or into="):
        local.load("run", transform=lambda *_: None)
