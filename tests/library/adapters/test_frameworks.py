"""What is particular to torch and JAX, and conversion between frameworks."""

import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from jax.interpreters import ad

import treevault
from tests.corpus import frameworks
from tests.corpus.compare import differences
from treevault.adapters.jax.memory import downloads
from treevault.objects.freezing import thaw
from treevault.transfer.writer import Writer
from treevault_schemas.manifest.content import Content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.tree.scalars import Value

MAKERS = {
    "numpy": lambda: np.array([1.5, -2], ml_dtypes.bfloat16),
    "torch": lambda: torch.tensor([1.5, -2], dtype=torch.bfloat16),
    "jax": lambda: jnp.array([1.5, -2], jnp.bfloat16),
}


def test_each_framework_loads_as_each_other(local):
    for source, goal in itertools.product(MAKERS, repeat=2):
        saved = local.save("run", {"w": MAKERS[source]()})
        assert differences({"w": MAKERS[goal]()}, local.load(saved.ref, framework=goal)) == []


def test_a_shared_jax_array_does_not_become_shared_mutable_memory(local):
    zeros = jnp.zeros(2)
    local.save("run", [zeros, zeros])
    first, second = local.load("run", framework="torch")
    first += 1
    assert second.tolist() == [0, 0]


def test_float64_is_refused_by_jax_and_not_narrowed(local):
    local.save("run", {"w": np.array([0.1])})
    with pytest.raises(treevault.Unsupported, match=r"\['w'\]  JAX would narrow float64"):
        local.load("run", framework="jax")
    with jax.enable_x64():
        assert local.load("run", framework="jax")["w"].item() == 0.1


def test_a_tensor_from_a_gpu_loads_here_through_device(local):
    local.save("run", torch.ones(2))
    array = local.inspect("run").content.tree
    array.form = array.form._replace(device="cuda:63")
    with Writer(local.store) as writer:
        writer.commit(Commit("gpu"), Content(array))
    with pytest.raises(treevault.Unsupported, match=r"no device cuda:63.*device='cpu'"):
        local.load("gpu")
    assert (
        local.load("gpu", device="cpu").tolist()
        == local.load("gpu", framework="numpy").tolist()
        == [1, 1]
    )


def test_device_places_a_jax_array(local):
    local.save("run", jnp.ones(2))
    for device in (jax.devices()[3], "cpu:3"):
        assert local.load("run", device=device).devices() == {jax.devices()[3]}


def test_the_way_off_a_jax_device_gives_the_same_bytes():
    array = jnp.arange(9_000_000, dtype=jnp.float32).reshape(3, -1)
    assert b"".join(downloads(array)) == np.asarray(array).tobytes()


def test_a_view_stores_only_its_own_bytes(local):
    assert local.save("run", torch.ones(1000, 1000)[:2, :3]).new_bytes == 24


def test_saved_and_loaded_tensors_can_still_be_resized(local):
    tensor = torch.ones(2)
    local.save("run", tensor)
    assert tensor.resize_(100).shape == local.load("run").resize_(100).shape == (100,)


def test_an_array_without_memory_is_refused(local):
    freed, donated = torch.ones(100), jnp.ones(2)
    freed.untyped_storage().resize_(0)
    donated.delete()
    with pytest.raises(treevault.Unsupported, match=r"(?s)\[0\].*no memory.*\[1\].*no values"):
        local.save("run", [freed, donated])


def test_symbolic_zeros_of_jax_save_as_zero(local):
    aval = jax.typeof(jnp.ones(2))
    assert local.save("run", [ad.Zero(aval), jax.custom_derivatives.SymbolicZero(aval)]).nbytes == 0
    assert local.load("run") == [treevault.Zero((2,), "float32")] * 2


@pytest.mark.slow
def test_library_types_have_public_names_and_load_before_their_library_is_imported(local, tmp_path):
    local.save(
        "run",
        [frameworks.EXACT[name]() for name in ("optax adamw", "flax nnx.State", "equinox Linear")],
    )
    names = set(local.inspect("run").content.types)
    assert {
        "optax.ScaleByAdamState",
        "flax.nnx.Param",
        "flax.nnx.State",
        "equinox.nn.Linear",
    } <= names
    assert not any("._" in name for name in names)
    code = (
        "import sys, treevault; "
        "print(type(treevault.open(sys.argv[1]).load('run')[1]['s']).__name__)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, tmp_path / "local"], text=True)
        == "State\n"
    )


def test_a_sharding_that_does_not_fit_is_refused_with_its_path(local):
    local.save("run", {"w": jnp.ones(2), "step": jnp.ones(())})
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("x",)), jax.P("x"))
    with pytest.raises(treevault.Unsupported, match=r"\['step'\] .*cannot be sharded"):
        local.load("run", device=sharding)


def test_a_sparse_tensor_that_would_not_load_is_refused(local):
    unsorted = torch.sparse_csr_tensor([0, 2], [1, 0], [1.0, 2.0], check_invariants=False)
    with pytest.raises(treevault.Unsupported, match=r"\['a'\] .*indexes"):
        local.save("run", {"a": unsorted})


@pytest.mark.parametrize(
    "value",
    [
        Value("builtins.set", Value("builtins.range", (0, 5, 1))),
        Value("fractions.Fraction", ("1e5",)),
        Value("numpy.generic", ("uint8", 5)),
    ],
)
def test_a_stored_number_is_never_taken_for_an_amount_of_memory(value):
    with pytest.raises(treevault.InvalidInput, match="does not make"):
        thaw(value)


@pytest.mark.slow
def test_tensors_on_a_device_without_addresses_are_not_taken_for_tied(tmp_path):
    # The lazy backend cannot be turned off again, so it gets a process of its own.
    script = """if True:
        import sys, torch, torch._lazy.ts_backend, treevault
        torch._lazy.ts_backend.init()
        vault = treevault.open(sys.argv[1])
        vault.save("run", [torch.full((2,), n, device="lazy") for n in (1, 2)])
        target = [torch.full((2,), 0, device="lazy") for _ in range(2)]
        for loaded in (vault.load("run"), vault.load("run", into=target)):
            assert [tensor.cpu().tolist() for tensor in loaded] == [[1, 1], [2, 2]]
    """
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
