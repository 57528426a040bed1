"""Orbax's folders, against Orbax's own restore."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

from treevault_schemas.errors import Conflict, InvalidInput


def save_steps(folder, steps, scale=1, **options):
    options = ocp.CheckpointManagerOptions(best_fn=lambda logged: logged["loss"], **options)
    with ocp.CheckpointManager(folder, options=options, metadata={"model": "mlp"}) as manager:
        for step in steps:
            manager.save(
                step,
                args=ocp.args.StandardSave({"w": jnp.full(2, step * scale)}),
                metrics={"loss": 1 / step, "eval": {"top1": 0.5}, "split": "dev"},
                custom_metadata={"epoch": step // 10},
            )


def steps_of(vault):
    return [checkpoint.step for checkpoint in vault.checkpoints("run")]


def test_an_orbax_step_keeps_its_items_keys_and_wide_dtypes(local, tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    with jax.enable_x64():
        wide = jnp.array([0.1], jnp.float64)
        state = {"w": jax.device_put(np.arange(8, dtype="f4"), sharding), "wide": wide}
        state |= {"key": jax.random.key(7), "rest": [2, None, "text"]}
        items = {"state": ocp.args.PyTreeSave(state), "config": ocp.args.JsonSave({"lr": 0.1})}
        with ocp.CheckpointManager(tmp_path / "orbax") as manager:
            manager.save(5, args=ocp.args.Composite(**items))
    loaded = local.load(local.import_file(tmp_path / "orbax/5", "run").ref)
    assert loaded["config"] == {"lr": 0.1} and loaded["state"]["rest"] == state["rest"]
    assert isinstance(loaded["state"]["w"], jax.Array)
    assert loaded["state"]["w"].tolist() == list(range(8))
    assert loaded["state"]["wide"].tolist() == [0.1] and loaded["state"]["key"] == state["key"]
    assert local.import_file(tmp_path / "orbax", "run").ref == "run@5"


def test_an_orbax_tree_saved_without_a_name_is_the_root(local, tmp_path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "alone", {"w": jnp.ones(2)})
    with ocp.CheckpointManager(tmp_path / "managed") as manager:
        manager.save(0, args=ocp.args.StandardSave({"w": jnp.ones(2)}))
    for folder in ("alone", "managed/0"):
        assert local.load(local.import_file(tmp_path / folder, "run").ref)["w"].tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_every_kind_of_item_comes_as_orbax_restores_it(local, tmp_path):
    saves = {
        "array": ocp.args.ArraySave(np.arange(3.0)),
        "typed": ocp.args.JaxRandomKeySave(jax.random.key(1)),
        "raw": ocp.args.JaxRandomKeySave(jax.random.PRNGKey(2)),
        "numpy": ocp.args.NumpyRandomKeySave(np.random.RandomState(3).get_state()),
        "metrics": ocp.args.JsonSave({"mine": [1]}),
    }
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        checkpointer.save(tmp_path / "7", ocp.args.Composite(**saves))
        restored = checkpointer.restore(
            tmp_path / "7",
            ocp.args.Composite(
                array=ocp.args.ArrayRestore(),
                typed=ocp.args.JaxRandomKeyRestore(),
                raw=ocp.args.JaxRandomKeyRestore(),
                numpy=ocp.args.NumpyRandomKeyRestore(),
                metrics=ocp.args.JsonRestore(),
            ),
        )
    (tmp_path / "7/data").mkdir()
    (tmp_path / "7/data/process_0-of-1.json").write_text('{"next": 9}')
    loaded = local.load(local.import_file(tmp_path / "7", "run").ref)
    assert all(jax.tree.leaves(jax.tree.map(lambda a, b: np.all(a == b), loaded, dict(restored))))
    assert loaded["typed"].dtype == restored["typed"].dtype
    assert dict(local.files("run@7")) == {"data/process_0-of-1.json": b'{"next": 9}'}


def test_a_managers_folder_arrives_step_by_step_and_then_only_what_is_new(local, tmp_path, caplog):
    job = tmp_path / "job"
    save_steps(job, [20, 100], step_prefix="ckpt", step_format_fixed_length=4)
    last = local.import_file(job, "run", tags=["moved"])
    assert (last.ref, last.tags, last.metrics) == (
        "run@100",
        ("moved",),
        {"loss": 0.01, "eval/top1": 0.5},
    )
    assert {"model": "mlp", "epoch": 10, "split": "dev"}.items() <= last.meta.items()
    assert local.load("run@20")["w"].tolist() == [20, 20] and not caplog.text.count("Left out")

    save_steps(job, [1000], step_prefix="ckpt", step_format_fixed_length=4)
    shutil.copytree(job / "ckpt_1000", job / "ckpt_2000.orbax-checkpoint-tmp")
    upload, uploads = local.store.upload, []
    local.store.upload = lambda *given, **more: uploads.append(1) or upload(*given, **more)
    assert local.import_file(job, "run").ref == local.import_file(job, "run").ref == "run@1000"
    assert steps_of(local) == [20, 100, 1000] and len(uploads) == 1
    assert "'ckpt_2000.orbax-checkpoint-tmp/' (unfinished)" in caplog.text


def test_a_step_that_was_removed_is_not_brought_back_as_the_latest(local, tmp_path, caplog):
    save_steps(tmp_path / "job", [1, 2, 3])
    local.set_retention("run", keep_last=2)
    for _ in range(2):
        local.import_file(tmp_path / "job", "run")
        assert steps_of(local) == [2, 3] and local.load("run")["w"][0] == 3
    assert "'1' (run is past this step)" in caplog.text


def test_a_copy_of_the_folder_is_no_news_but_another_jobs_steps_are_a_conflict(local, tmp_path):
    save_steps(tmp_path / "job", [1, 2])
    save_steps(tmp_path / "other", [1, 2], scale=-1)
    shutil.copytree(tmp_path / "job", tmp_path / "copy", copy_function=shutil.copy)
    first = local.import_file(tmp_path / "job", "run")
    assert local.import_file(tmp_path / "copy", "run").id == first.id
    with pytest.raises(Conflict):
        local.import_file(tmp_path / "other", "run")
    with pytest.raises(InvalidInput, match="keep their own numbers"):
        local.import_file(tmp_path / "job", "run", step=5)
    local.import_file(tmp_path / "other", "run", overwrite=True)
    assert local.load("run")["w"][0] == -2


def test_a_step_that_is_not_whole_is_refused(local, tmp_path):
    save_steps(tmp_path, [1, 2, 3])
    shutil.rmtree(tmp_path / "1/default")
    (tmp_path / "2/default/_METADATA").unlink()
    (tmp_path / "3/commit_success.txt").unlink(missing_ok=True)
    marks = tmp_path / "3/_CHECKPOINT_METADATA"
    marks.write_text(json.dumps(json.loads(marks.read_text()) | {"commit_timestamp_nsecs": None}))
    for step, cause in [
        ("1", "'default' is missing"),
        ("2", "no _METADATA"),
        ("3", "not finished"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            local.import_file(tmp_path / step, "run")
    assert local.runs() == []


def test_the_folders_of_orbaxs_newer_interface_and_of_flax_are_steps_too(local, tmp_path):
    from flax import serialization
    from orbax.checkpoint import v1

    with v1.training.Checkpointer(tmp_path / "v1") as checkpointer:
        checkpointer.save_checkpointables(3, {"state": {"w": jnp.ones(1)}}, metrics={"loss": 2.0})
    assert local.import_file(tmp_path / "v1", "v1").metrics == {"loss": 2.0}
    assert local.load("v1@3")["state"]["w"].tolist() == [1]
    (tmp_path / "flax").mkdir()
    for step in (5, 10):
        (tmp_path / f"flax/checkpoint_{step}").write_bytes(serialization.to_bytes([jnp.ones(step)]))
    local.import_file(tmp_path / "flax", "run")
    assert steps_of(local) == [5, 10] and local.load("run")["0"].shape == (10,)
