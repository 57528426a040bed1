from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from treevault.attrs import jax_getattr, jax_setattr, jvp, linearize, vjp
from treevault.objects.zero import Zero
from treevault_schemas.errors import InvalidInput, TreeMismatch, Unsupported


@dataclass
class Layer:  # Unhashable, and equal to its twins.
    params: Any
    mean: Any


X, X_DOT = jnp.array([0.3, -1.2]), jnp.array([1.0, 0.5])
PARAMS = {"w": jnp.array([0.5, 2.0]), "b": jnp.float32(0.1)}
PARAMS_DOT = {"w": jnp.array([-1.0, 3.0]), "b": jnp.float32(2.0)}
MEAN, MEAN_DOT = jnp.float32(0.7), jnp.float32(-0.4)


def explicit(x, params, mean):
    y = jax.jit(jnp.tanh)(x * params["w"] + params["b"] - mean)
    return y, params, 0.9 * mean + 0.1 * y.sum()


@pytest.fixture
def layer():
    return Layer(PARAMS, MEAN)


def stateful(layer):
    def f(x):
        y, _, mean = explicit(x, jax_getattr(layer, "params"), jax_getattr(layer, "mean"))
        jax_setattr(layer, "mean", mean)
        return y

    return f


def assert_close(got, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), got, wanted)


def test_jvp_equals_explicit_state(layer):
    (y, _, mean), tangents = jax.jvp(explicit, (X, PARAMS, MEAN), (X_DOT, PARAMS_DOT, MEAN_DOT))
    given = [(layer, "params", PARAMS_DOT), (layer, "mean", MEAN_DOT)]
    out, out_dot, attrs = jvp(stateful(layer), (X,), (X_DOT,), given)
    assert [(obj is layer, name) for obj, name, _ in attrs] == [(True, "params"), (True, "mean")]
    assert_close((out, layer.mean, (out_dot, attrs[0][2], attrs[1][2])), (y, mean, tangents))
    assert layer.params is PARAMS and not isinstance(layer.mean, jax.core.Tracer)


def test_a_tangent_that_is_left_out_or_a_zero_is_zero(layer):
    zeros = jax.tree.map(jnp.zeros_like, PARAMS)
    _, (y_dot, _, mean_dot) = jax.jvp(explicit, (X, PARAMS, MEAN), (X_DOT, zeros, 0.0))
    _, out_dot, [(_, name, tangent)] = jvp(stateful(layer), (X,), (X_DOT,), [])
    assert name == "mean"
    assert_close((out_dot, tangent), (y_dot, mean_dot))
    layer.mean = MEAN
    symbolic = {"w": Zero((2,), "float32"), "b": Zero((), "float32")}
    assert_close(jvp(stateful(layer), (X,), (X_DOT,), [(layer, "params", symbolic)])[1], y_dot)


def test_linearize_equals_explicit_state_and_runs_f_once(layer):
    (y, _, mean), push = jax.linearize(explicit, X, PARAMS, MEAN)
    out, linear = linearize(stateful(layer), X, attrs=[(layer, "params"), (layer, "mean")])
    for given, mean_dot in (({}, 0.0), ([(layer, "mean", MEAN_DOT)], MEAN_DOT)):
        out_dot, attrs = linear(X_DOT, attr_tangents=given)
        wanted = push(X_DOT, jax.tree.map(jnp.zeros_like, PARAMS), jnp.float32(mean_dot))
        assert_close((out_dot, attrs[layer, "params"], attrs[layer, "mean"]), wanted)
    assert_close((out, layer.mean), (y, mean))


def test_vjp_equals_explicit_state(layer):
    _, pull = jax.vjp(explicit, X, PARAMS, MEAN)
    _, pullback = vjp(stateful(layer), X, attrs=[(layer, "params"), (layer, "mean")])
    (x_bar,), attrs = pullback(X_DOT, attr_cotangents=[(layer, "mean", MEAN_DOT)])
    wanted = pull((X_DOT, jax.tree.map(jnp.zeros_like, PARAMS), MEAN_DOT))
    assert_close((x_bar, attrs[layer, "params"], attrs[layer, "mean"]), wanted)


def test_results_compare_equal_to_a_dict_and_go_back_in():
    thing = type("Thing", (), {"x": 2.0})()
    _, pullback = vjp(lambda: jax_setattr(thing, "x", 3 * thing.x), attrs=[(thing, "x")])
    _, once = pullback(None, attr_cotangents={(thing, "x"): 1.0})
    assert pullback(None, attr_cotangents=once) == ((), {(thing, "x"): 9.0})


def test_equal_objects_are_told_apart():
    a, b = Layer(None, 1.0), Layer(None, 1.0)
    _, pullback = vjp(lambda: 2 * a.mean + 3 * b.mean, attrs=[(a, "mean"), (b, "mean")])
    attrs = pullback(1.0)[1]
    assert (attrs[a, "mean"], attrs[b, "mean"]) == (2, 3)


def test_integer_state_and_new_attributes_are_carried():
    layer = Layer({"count": 1}, None)

    def f(x):
        jax_getattr(layer, "params")["count"] += 1
        jax_setattr(layer, "last", 2 * x)

    _, _, [(_, _, count_dot), (_, name, last_dot)] = jvp(f, (1.0,), (1.0,))
    assert count_dot["count"].dtype == jax.dtypes.float0
    assert (layer.params["count"], name, layer.last, last_dot) == (2, "last", 2, 2)


def test_derivatives_nest():
    layer = Layer(None, 2.0)

    def cube():
        jax_setattr(layer, "mean", jax_getattr(layer, "mean") ** 3)

    def slope():
        return jvp(cube, (), (), [(layer, "mean", 1.0)])[2][0][2]

    first, second, [(_, _, again)] = jvp(slope, (), (), [(layer, "mean", 1.0)])
    assert (layer.mean, first, second, again) == (8, 12, 12, 12)


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, layer: jvp(f, (X,), (X,), [(layer, "mean", MEAN)]),
        lambda f, layer: linearize(f, X, attrs=[(layer, "mean")]),
        lambda f, layer: vjp(f, X, attrs=[(layer, "mean")]),
    ],
)
def test_an_exception_leaves_the_object_as_it_was(layer, differentiate):
    def f(x):
        jax_getattr(layer, "params")["w"] = x
        jax_setattr(layer, "mean", x)
        jax_setattr(layer, "new", x)
        raise KeyError

    with pytest.raises(KeyError):
        differentiate(f, layer)
    assert layer.params is PARAMS and layer.mean is MEAN and not hasattr(layer, "new")
    assert not isinstance(PARAMS["w"], jax.core.Tracer)


@pytest.mark.parametrize(
    "call",
    [
        lambda f: jvp(jax.jit(f), (X,), (X,)),
        lambda f: vjp(jax.vmap(f), X[None]),
        lambda f: jax.jit(f)(X),
        lambda f: jax.grad(lambda x: f(x).sum())(X),
        lambda f: jax.jit(lambda x: jvp(f, (x,), (x,))[0])(X),
    ],
)
def test_jaxs_own_transformations_cannot_leave_a_tracer(layer, call):
    with pytest.raises(Unsupported, match=r"^Layer\."):
        call(stateful(layer))
    assert layer.params is PARAMS and layer.mean is MEAN


@pytest.mark.parametrize(
    ("tangent", "place"),
    [
        ({"w": X}, "Layer.params: "),
        ({"w": X[:1], "b": MEAN}, "Layer.params['w']: "),
        ({"w": Zero((2,), "int8"), "b": MEAN}, "Layer.params['w']: "),
    ],
)
def test_a_tangent_must_fit_its_attribute(layer, tangent, place):
    with pytest.raises(TreeMismatch) as caught:
        jvp(stateful(layer), (X,), (X,), [(layer, "params", tangent)])
    assert str(caught.value).startswith(place) and layer.mean is MEAN


def test_a_tangent_for_an_untracked_attribute_is_refused(layer):
    _, linear = linearize(stateful(layer), X)
    with pytest.raises(InvalidInput, match=r"Layer\.params"):
        linear(X, attr_tangents=[(layer, "params", PARAMS)])
