"""`dtype=` on `save` and `save_async`, against each framework's own cast."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import treevault
from treevault.attrs import track

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(900, 700)) * 10.0 ** RANDOM.integers(-9, 6, (900, 700))
VALUES[0, :4] = np.inf, -0.0, 1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40  # Rounding twice shows here.


@pytest.mark.parametrize("call", ["save", "save_async"])
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_arrays_are_rounded_as_their_framework_rounds(local, call, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    rows = jax.NamedSharding(jax.make_mesh((2,), ("d",)), jax.P("d"))
    tensors = [torch.from_numpy(VALUES), torch.from_numpy(VALUES).float().T, torch.rand(3).half()]
    arrays = [VALUES, VALUES[:3].astype(">f4"), jax.device_put(jnp.asarray(VALUES), rows)]
    getattr(local, call)("run", [tensors, arrays], dtype=name)
    found = local.load("run")
    for ours, tensor in zip(found[0], tensors, strict=True):
        assert torch.equal(
            ours.view(torch.int16), tensor.to(getattr(torch, name)).view(torch.int16)
        )
    for ours, array in zip(found[1], arrays, strict=True):
        with np.errstate(over="ignore"):
            assert np.asarray(ours).tobytes() == np.asarray(array.astype(dtype)).tobytes()


def test_counters_ties_and_what_is_not_floating_stay(local):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward(), optimizer.step()
    optimizer.state[model.bias]["step"] += 1000
    others = [torch.arange(3), torch.eye(2).to_sparse(), np.float32(0.1), 0.1]
    tree = {"model": track(model), "opt": track(optimizer), "tied": [model.bias] * 2, "x": others}
    local.save("run", tree, dtype=torch.bfloat16)
    found = local.load("run")
    state, (first, second) = found["opt"]["state"]["bias"], found["tied"]
    assert (state["step"].item(), state["exp_avg"].dtype) == (1001, torch.bfloat16)
    assert (
        first.data_ptr() == second.data_ptr() and first.dtype == torch.bfloat16 != model.bias.dtype
    )
    assert [getattr(x, "dtype", x) for x in found["x"]] == [getattr(x, "dtype", x) for x in others]


@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.ASGD])
def test_an_optimizers_rates_and_factors_stay(local, kind):
    model = torch.nn.Linear(2, 2)
    optimizer = kind(model.parameters(), torch.tensor(0.001))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    model(torch.ones(2)).sum().backward(), optimizer.step()
    tree = {"opt": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    found = torch.utils._pytree.tree_leaves(local.load(local.save("run", tree, dtype="bfloat16")))
    tensors = [leaf for leaf in found if isinstance(leaf, torch.Tensor)]
    assert {(bool(t.ndim), t.dtype) for t in tensors} == {
        (False, torch.float32),
        (True, torch.bfloat16),
    }


def test_patches_are_made_after_the_cast(local):
    weights = torch.rand(1000, 1000).bfloat16().float()
    first = local.save("run", weights, dtype=jnp.bfloat16)
    weights *= 1 + 2**-12  # Every element changes, and too little for bfloat16 to show it.
    weights[::10, ::10] += 1
    assert local.save("run", weights, dtype="bfloat16").new_bytes < first.new_bytes / 20
    assert first.nbytes == 2 * weights.numel() and torch.equal(
        local.load("run"), weights.bfloat16()
    )


def test_another_dtype_is_refused(local):
    with pytest.raises(treevault.InvalidInput, match="dtype is one of bfloat16"):
        local.save_async("run", np.ones(2), dtype="int8")


def test_a_loss_scale_does_not_overflow(local):
    local.save("run", {"loss_scale": torch.tensor(2.0**16)}, dtype="float16")
    assert local.load("run")["loss_scale"] == 2**16
