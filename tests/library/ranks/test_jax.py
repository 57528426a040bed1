import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.forks import JAX
from tests.library.ranks.jax_ranks import WHOLE, sharding, spread
from tests.library.ranks.ranks import launch


@pytest.mark.parametrize("spec", [("x", "y"), (("y", "x"),), (None, "x"), ()])
def test_a_2x4_mesh_loads_as_4x2(local, spec):
    local.save("run", spread((2, 4), "x", "y"))
    wanted = sharding((4, 2), *spec)
    loaded = local.load("run", into=jax.device_put(0 * WHOLE, wanted))
    assert loaded.sharding == wanted and np.array_equal(loaded, WHOLE)


def test_replicas_are_stored_once(local):
    assert local.save("run", spread((2, 4), "x")).new_bytes == WHOLE.nbytes
    record = local.inspect("run").content.tree.data
    assert (len(record.shards), record.mesh, record.spec) == (2, (("x", 2), ("y", 4)), (("x",),))


def test_sharded_keys_keep_their_values_and_take_the_templates_sharding(local):
    keys = jax.random.split(jax.random.key(0), 8)
    local.save("run", jax.device_put(keys, sharding((2, 4), "x")))
    like = jax.device_put(jax.random.split(jax.random.key(1), 8), sharding((4, 2), "x"))
    loaded = local.load("run", like=like)
    assert loaded.sharding.is_equivalent_to(like.sharding, 1) and (loaded == keys).all()


def test_an_unreduced_array_is_summed(local):
    with jax.set_mesh(jax.make_mesh((2, 4), ("x", "y"))):
        left, right = jax.device_put(WHOLE, jax.P("x", "y")), jax.device_put(WHOLE[:8], jax.P("y"))
        product = jax.jit(lambda a, b: jnp.dot(a, b, out_sharding=jax.P("x", unreduced={"y"})))(
            left, right
        )
    local.save("run", product)
    assert np.array_equal(local.load("run"), WHOLE @ WHOLE[:8])


def test_two_processes_save_and_load_together(local, tmp_path):
    scenes = ("disagree", "save", "load", "mapped", "stay_away")
    later = ("load_around_a_save", "shut_down_during_a_save")
    found = launch(JAX, "jax_ranks", 2, tmp_path / "local", *scenes, *later)
    assert found["shut_down_during_a_save"] == ["last@7"] * 2
    equal, unequal = zip(*found["mapped"], strict=True)
    assert equal == ("equal@0",) * 2 and "refused" in unequal and "unequal@1" not in unequal
    assert found["save"] == ["run@0"] * 2
    assert found["load"] == [[True, [True] * 4, rank] for rank in range(2)]
    assert ["['n']  rank 0 has 0, rank 1 has 1" in error for error in found["disagree"]] == [
        True
    ] * 2
    assert found["stay_away"][0].startswith("Unavailable: a rank died or did not join")
    assert local.checkpoints("failed") == []
    assert np.array_equal(local.load("run")["w"], WHOLE)
    assert found["load_around_a_save"] == [True] * 2
