"""Exports that flax and Orbax restore as they restore their own, and streamed imports."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization, struct
from flax.core import freeze
from flax.training.train_state import TrainState

from treevault import Zero
from treevault_schemas.errors import InvalidInput, Unsupported


class State(TrainState):
    decay: float = struct.field(pytree_node=False, default=0.9)


def make_tree(seed, scale):
    """The seed chooses the structure, and `scale` the values."""
    choose = random.Random(seed).choice

    def array():
        shape = choose([(), (3,), (7, 5), (2, 9, 4)])
        dtype = choose(["float32", "bfloat16", "int32", "float8_e4m3fn", "bool", "complex64"])
        values = (np.arange(np.prod(shape)).reshape(shape) % 5 * scale).astype(jnp.dtype(dtype))
        return choose([jnp.asarray, np.asarray])(values)

    def node(depth):
        kind = choose([dict, list, tuple, freeze, "leaf"] if depth else ["leaf"])
        if kind == "leaf":
            return choose([array, array, lambda: 7 * scale, lambda: 0.5 * scale, lambda: None])()
        children = [node(depth - 1) for _ in range(choose([1, 2, 3]))]
        if kind in (list, tuple):
            return kind(children)
        items = dict(zip(["w", "mlp/~/b", "c"], children, strict=False))
        return items if kind is dict else freeze(items)

    params = {"w": jnp.full((4, 2), 1.0 * scale)}
    state = State.create(apply_fn=print, params=params, tx=optax.adamw(0.1))
    return {"state": state.replace(step=scale), "rest": node(3), "empty": {}}


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert type(one) is type(other)
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("seed", range(8))
def test_flax_reads_a_msgpack_export_as_it_reads_its_own(local, tmp_path, seed):
    tree, template = make_tree(seed, 1), make_tree(seed, 0)
    local.export(local.save("run", tree), tmp_path / "x.msgpack")
    got = serialization.from_bytes(template, (tmp_path / "x.msgpack").read_bytes())
    assert_same(got, serialization.from_bytes(template, serialization.to_bytes(tree)))
    local.import_file(tmp_path / "x.msgpack", "again")
    assert local.inspect("again").content.digest == local.inspect("run").content.digest


def test_large_arrays_come_from_flax_and_go_to_it_in_parts(local, tmp_path, monkeypatch):
    monkeypatch.setattr("treevault.exchange.jax_tools.flax_msgpack._PART_BYTES", 2**22)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 2**22)
    tree = {"w": np.arange(6e5).reshape(4, -1), "z": 1j, "n": np.float32(2), "b": b"x"}
    (file := tmp_path / "x.msgpack").write_bytes(serialization.to_bytes(tree))
    assert_same(local.load(local.import_file(file, "run")), tree)
    local.export("run", file)
    assert_same(serialization.msgpack_restore(file.read_bytes()), tree)
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 2**21)
    file.write_bytes(serialization.to_bytes(tree))
    with pytest.raises(InvalidInput, match="parts of other sizes"):
        local.import_file(file, "run")


def test_what_flax_cannot_hold_is_refused_with_a_format_that_can(local, tmp_path):
    local.save("run", {"sizes": range(3)})
    with pytest.raises(Unsupported, match='format="msgpack"'):
        local.export("run", tmp_path / "x.msgpack")
    local.export("run", tmp_path / "x.msgpack", format="msgpack")
    assert local.load(local.import_file(tmp_path / "x.msgpack", "again")) == {"sizes": range(3)}


@pytest.mark.parametrize("seed", range(4))
def test_orbax_restores_an_export_as_it_restores_its_own(local, tmp_path, monkeypatch, seed):
    monkeypatch.setattr("treevault.exchange.jax_tools.orbax_writer._CHUNK_BYTES", 50)
    tree, template = make_tree(seed, 1), make_tree(seed, 0)
    local.export(local.save("run", tree), tmp_path / "ours", format="orbax")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "theirs", tree)
        checkpointer.wait_until_finished()
        assert_same(
            *(checkpointer.restore(tmp_path / side, template) for side in ("ours", "theirs"))
        )
    assert local.diff(
        *(local.import_file(tmp_path / side, side) for side in ("ours", "theirs"))
    ).same


def test_an_nnx_model_with_keys_goes_to_a_manager_on_another_mesh_and_to_flax(local, tmp_path):
    def model(seed):
        rngs = nnx.Rngs(seed)
        return nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def values(state):
        pure = nnx.to_pure_dict(state)
        return jax.tree.map(lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x, pure)

    local.save("run", {"model": model(1), "mu": Zero((8,), "float32")})
    for _ in range(2):
        local.export("run", tmp_path / "job/5/default", format="orbax", overwrite=True)
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    target = {"model": nnx.state(model(2)), "mu": jax.ShapeDtypeStruct((8,), "f4", sharding=split)}
    with ocp.CheckpointManager(tmp_path / "job") as manager:
        got = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target))
    assert got["mu"].sharding == split and not got["mu"].any()
    assert_same(values(got["model"]), values(nnx.state(model(1))))
    assert got["model"]["layers"][1]["rngs"]["key"].dtype == jax.random.key(0).dtype
    local.export("run", tmp_path / "x.msgpack", path="model")
    pure = serialization.from_bytes(values(target["model"]), (tmp_path / "x.msgpack").read_bytes())
    assert_same(jax.tree.map(jnp.asarray, pure), values(got["model"]))


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}], ids=str)
def test_large_arrays_are_streamed_from_orbax_in_any_layout(local, tmp_path, options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
    values = np.random.default_rng(0).normal(size=(512, 256))
    tree = {"numpy": values, "small": [jnp.ones(2), "text"]}
    for name, spec in {"rows": jax.P("x"), "columns": jax.P(None, "x")}.items():
        tree[name] = jax.device_put(values.astype(jnp.bfloat16), jax.NamedSharding(mesh, spec))
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(tmp_path / "in", tree)
    assert_same(local.load(local.import_file(tmp_path / "in", "run")), tree)
    if options == {"use_ocdbt": False}:
        (tmp_path / "in/rows/3.0").unlink()
        with pytest.raises(InvalidInput, match="Orbax cannot read"):
            local.import_file(tmp_path / "in", "run")
