import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treevault.analysis.layers import layer_names


def by_numpy(before, after, prefix):
    a, b = (
        np.concatenate([np.ravel(v) for k, v in side.items() if k.startswith(prefix)], dtype=float)
        for side in (before, after)
    )
    return np.linalg.norm(b - a) / np.linalg.norm(a)


def test_a_layer_counts_its_unchanged_arrays_as_numpy_does(vault):
    random = np.random.default_rng(0)
    shapes = {"mlp.weight": (30, 30), "mlp.bias": 30, "attn.weight": (30, 30)}
    before = {f"h.{n}.{k}": random.normal(size=v) for n in range(6) for k, v in shapes.items()}
    before["h.3.mlp.bias"] /= 100
    trained = [name for name in before if name.startswith("h.5") or name.endswith("bias")]
    after = before | {name: before[name] + 0.01 for name in trained if name != "h.0.mlp.bias"}
    for step, model in enumerate((before, after)):
        vault.save("r", {"model": model, "step": np.array(step * 1.0), "rng": np.full(3, step)})
    layers = vault.diff("r@0", "r@1", layers=True).layers
    assert [(layer.part, layer.name) for layer in layers] == [
        ("['model']", f"model.h.{n}") for n in range(6)
    ]
    expected = [by_numpy(before, after, f"h.{n}.") for n in range(6)]
    assert [layer.relative for layer in layers] == pytest.approx(expected, rel=1e-12)
    assert max(layers, key=lambda layer: layer.relative).name == "model.h.5"
    assert [(layer.arrays, layer.changed) for layer in layers[::5]] == [(3, 0), (3, 3)]
    assert vault.diff("r@0", "r@1").layers == ()


def test_ties_count_once_and_nans_show(local):
    for w in (3.0, 8.0):
        tied = np.array([w])
        nan = np.array([1.0 if w == 3 else math.nan])
        local.save("r", {"a": {"w": tied, "v": tied, "b": np.array([4, np.inf])}, "n": nan})
    a, n = local.diff("r@0", "r@1", layers=True).layers
    assert (a.name, a.relative, n.name, n.part) == ("a", 1, "n", "") and math.isnan(n.relative)


def parts_of(vault, tree):
    vault.save("parts", tree, step=0)
    layers = vault.diff("parts@0", "parts@0", layers=True).layers
    return {layer.part: layer.optimizer for layer in layers}


NET = {name: {"w": np.ones(2), "b": np.ones(2)} for name in ("fc", "mu")}
ADAM = {"state": {0: {"exp_avg": np.ones(2), "step": np.array(1.0)}}, "param_groups": [{"lr": 1}]}


@pytest.mark.parametrize(
    ("tree", "parts"),
    [
        (
            {"state": {"model": NET, "optimizer": ADAM}, "step": 1},
            {"['state']['model']": False, "['state']['optimizer']": True},
        ),
        (
            {"G": NET, "D": NET, "G_ema": NET, "adam": ADAM, "optD": NET},
            {
                "['G']": False,
                "['D']": False,
                "['G_ema']": False,
                "['adam']": True,
                "['optD']": True,
            },
        ),
        ({"params": NET, "m": NET, "v": NET}, {"['params']": False, "['m']": True, "['v']": True}),
        ({"optics": NET, "opt_model": NET}, {"['optics']": False, "['opt_model']": False}),
    ],
)
def test_weights_and_optimizer_state_are_told_apart_at_any_depth(local, tree, parts):
    assert parts_of(local, tree) == parts


def test_the_layers_of_an_nnx_job_and_of_a_train_state(local):
    import jax
    import optax
    from flax import nnx
    from flax.training.train_state import TrainState

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.up, self.down = (nnx.Linear(8, 8, rngs=rngs) for _ in range(2))

    model = Net(nnx.Rngs(0))
    job = {"model": model, "opt": nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)}
    local.save("nnx", job, step=0)
    # A bias that leaves zero has moved infinitely far by itself, but hardly moves its layer.
    model.up.bias[...] += 1e-3
    model.down.kernel[...] *= 1.5
    local.save("nnx", job, step=1)
    layers = local.diff("nnx@0", "nnx@1", layers=True).layers
    weights = {layer.name: layer.relative for layer in layers if not layer.optimizer}
    assert weights == pytest.approx({"model.up": 0, "model.down": 0.5}, abs=0.01)

    state = TrainState.create(apply_fn=None, params=NET, tx=optax.adam(1e-2))
    found = parts_of(local, (state, jax.random.key(0)))
    assert found == {"[0].params": False, "[0].opt_state": True}


def blocks(prefix, count, *inside):
    return [f"{prefix}{n}.{name}" for n in range(count) for name in inside]


DENSE = blocks("Dense_", 2, "kernel", "bias")
BLOCK = "attn.weight", "mlp.weight"


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (
            [f"{part}.{name}" for part in ("0", "1.0.mu") for name in DENSE],
            "0.Dense_0 0.Dense_1 1.0.mu.Dense_0 1.0.mu.Dense_1",
        ),
        (
            [f"s.{n}.{name}" for n in (0, 1) for name in DENSE],
            "s.0.Dense_0 s.0.Dense_1 s.1.Dense_0 s.1.Dense_1",
        ),
        ([*blocks("m.0.h.", 2, *BLOCK), "m.1.weight", "m.1.bias"], "m.0.h.0 m.0.h.1 m.1"),
        ([*blocks("0.", 2, "weight"), *blocks("1.", 2, "weight")], "0.0 0.1 1.0 1.1"),
        (["m.0.conv.w", "m.0.bn.w", "m.0.fc.w", "m.1.fc.w"], "m.0.conv m.0.bn m.0.fc m.1.fc"),
        (
            [*blocks("", 2, "a.w", "b.w"), "2.bn.mean", "3.mu.a.w", "3.mu.b.w"],
            "0.a 0.b 1.a 1.b 2.bn 3.mu.a 3.mu.b",
        ),
        (blocks("", 4, *BLOCK), "0 1 2 3"),
        (blocks("Block_", 4, *DENSE), "Block_0 Block_1 Block_2 Block_3"),
        (blocks("h.", 4, *blocks("experts.", 8, "w")), "h.0 h.1 h.2 h.3"),
        ([*blocks("layer1.", 2, "conv.w"), "layer1.0.down.0.w", "fc.w"], "layer1.0 layer1.1 fc"),
        (["ws.0", "ws.1", "b"], "ws.0 ws.1 b"),
    ],
)
def test_layers_are_the_blocks_of_a_stack_wherever_it_is(paths, names):
    assert list(dict.fromkeys(layer_names(paths).values())) == names.split()


@given(st.lists(st.lists(st.sampled_from(["0", "1", "a", "b_0", "b_1"]), max_size=5)))
def test_every_path_is_inside_its_layer(words):
    for path, name in layer_names([".".join(each) for each in words]).items():
        assert path.startswith(name) and bool(name) == bool(path)
