import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from treevault.objects.zero import Zero
from treevault.tree import instantiate_zeros, tree_add, tree_flatten, tree_map, zeros_like
from treevault_schemas.errors import TreeMismatch, Unsupported

ONES = {
    "numpy": lambda: np.ones((2, 3), jnp.bfloat16),
    "torch": lambda: torch.ones(2, 3, dtype=torch.bfloat16),
    "jax": lambda: jnp.ones((2, 3), jnp.bfloat16),
}
ZERO = Zero((2, 3), "bfloat16")


def test_a_zero_is_a_node_with_no_leaves():
    leaves, spec = tree_flatten([ZERO, 1])
    assert leaves == [1] and tree_map(str, [ZERO, 1]) == [ZERO, "1"]
    assert spec != tree_flatten([Zero((2, 3), "int8"), 1])[1]


@pytest.mark.parametrize("framework", ONES)
def test_zeros_have_the_framework_shape_and_dtype(framework):
    ones = ONES[framework]()
    tree = {"w": ones, "step": 3, "name": "adam", "none": None, "zero": ZERO}
    symbolic = zeros_like(tree, symbolic=True)
    assert symbolic == {"w": ZERO, "step": 0, "name": "adam", "none": None, "zero": ZERO}
    for real in (zeros_like(tree)["w"], instantiate_zeros(symbolic, framework=framework)["w"]):
        assert (type(real), real.shape, real.dtype) == (type(ones), ones.shape, ones.dtype)
        assert not real.any()


@pytest.mark.parametrize("framework", ONES)
def test_adding_a_zero_does_no_work(framework):
    ones = ONES[framework]()
    total = tree_add([ones, ZERO, ZERO, ones, None], [ZERO, ones, ZERO, ones, None])
    assert total[0] is ones and total[1] is ones and total[2] == ZERO and total[4] is None
    assert (total[3] == 2).all() and (ones == 1).all()


def test_they_work_on_tracers():
    def add(x):
        return tree_add(zeros_like([x]), [x], zeros_like([x], symbolic=True), [x])

    assert jax.jit(add)(jnp.ones(2))[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "other", [Zero((3,), "bfloat16"), Zero((2, 3), "float32"), np.ones(3, jnp.bfloat16), 1.0, None]
)
def test_another_shape_or_dtype_is_refused_with_its_path(other):
    for first in (ZERO, ONES["numpy"]()):
        with pytest.raises(TreeMismatch, match=r"^\['w'\]: cannot add bfloat16\[2, 3\] and"):
            tree_add({"n": 1, "w": first}, {"n": 1, "w": other})


def test_jax_does_not_narrow_a_zero():
    with pytest.raises(Unsupported, match=r"^\[0\]: JAX would narrow"):
        instantiate_zeros([Zero((), "float64")], "jax")


def test_a_shape_and_a_dtype_alone_give_an_array_of_zeros():
    shapes = jax.eval_shape(lambda: jnp.ones((2, 3), jnp.bfloat16))
    zeros, other = zeros_like([shapes, type("Spec", (), {"shape": (2,), "dtype": "int8"})()])
    assert isinstance(zeros, jax.Array) and (zeros.shape, zeros.dtype) == ((2, 3), jnp.bfloat16)
    assert not zeros.any() and repr(other) == repr(np.zeros(2, "int8"))
