"""The oracle is Lightning alone: the same training, uninterrupted and without the plugin."""

import argparse
import json
import pickle
import shutil

import fsspec
import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.tuner import Tuner
from omegaconf import DictConfig, OmegaConf

import treevault
from treevault.integrations.lightning import VaultCheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SCORES = [5.0, 2.0, 4.0, 1.0, 3.0]
STEPS_AN_EPOCH = 2
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Steps:
    stop_at = first_step = None

    def training_step(self, batch):
        if self.first_step is None:
            self.first_step = self.global_step
        if self.global_step == self.stop_at:
            raise InterruptedError
        self.log("score", SCORES[self.current_epoch % 5])
        return (self.net(batch) - batch[:, :1]).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


class Model(Steps, lightning.LightningModule):
    def __init__(self, width=4, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))


class Hydra(Steps, pytorch_lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)
        self.net = torch.nn.Linear(3, config.out)


def loader():
    rows = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def fit(folder, io, ckpt_path=None, seed=0, stop_at=None, epochs=5, before=(), more=(), **top_k):
    torch.manual_seed(seed)
    usual = {"monitor": "score", "save_top_k": 2, "save_last": True}
    callbacks = [*before, ModelCheckpoint(folder, **usual | top_k), *more]
    trainer = lightning.Trainer(
        max_epochs=epochs, plugins=io, callbacks=callbacks, default_root_dir=folder, **QUIET
    )
    model = Model()
    model.stop_at = stop_at
    trainer.fit(model, loader(), ckpt_path=ckpt_path)
    return trainer


def interrupt(folder, io, ckpt_path=None, stop_at=3 * STEPS_AN_EPOCH + 1, **options):
    with pytest.raises(InterruptedError):
        fit(folder, io, ckpt_path, stop_at=stop_at, **options)


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def assert_same(a, b):
    torch.testing.assert_close(dict(a), dict(b), rtol=0, atol=0)


def refs(vault):
    return [item.ref for run in vault.runs() for item in vault.checkpoints(run.name)]


def names(folder):
    return sorted(file.name for file in folder.iterdir())


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The folder and the weights of the same training without treevault, uninterrupted."""
    folder = tmp_path_factory.mktemp("plain")
    return folder, fit(folder, None).model.state_dict()


def test_top_k_last_and_best_are_what_lightning_alone_gives(vault, tmp_path, plain):
    folder, io = tmp_path / "out", VaultCheckpointIO(vault, "run")
    trainer = fit(folder, io)
    assert names(folder) == names(plain[0])
    for file in plain[0].iterdir():
        assert (folder / file.name).stat().st_size < 2000
        saved = io.load_checkpoint(folder / file.name)
        assert_same(saved["state_dict"], torch.load(file)["state_dict"])
    assert refs(vault) == ["run@4", "run@8"]
    assert [item.metrics for item in vault.checkpoints("run")] == [{"score": 2}, {"score": 1}]
    assert vault.inspect("run@best").checkpoint.step == 8 and not vault.trash()
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert_same(trainer.model.state_dict(), vault.load("run@8", path="['state_dict']"))


@pytest.mark.parametrize("start", ["last", *slow("run", "{}/epoch=1-step=4.ckpt")])
def test_an_interrupted_training_resumes_to_the_same_weights(tmp_path, plain, start):
    folder = tmp_path / "out"
    interrupt(folder, VaultCheckpointIO(tmp_path / "vault", "run"))
    io = pickle.loads(pickle.dumps(VaultCheckpointIO(tmp_path / "vault", "run")))
    assert_same(fit(folder, io, start.format(folder), seed=1).model.state_dict(), plain[1])


def test_last_as_a_link_works(local, tmp_path, plain):
    folder, io = tmp_path / "out", VaultCheckpointIO(local, "run")
    interrupt(folder, io, save_last="link")
    assert (folder / "last.ckpt").is_symlink()
    assert_same(fit(folder, io, "last", seed=1, save_last="link").model.state_dict(), plain[1])
    assert refs(local) == ["run@4", "run@8"]


@pytest.mark.parametrize("by_name", [*slow(False), True])
def test_it_resumes_after_the_folder_is_lost(local, tmp_path, plain, by_name):
    folder, io = tmp_path / "out", VaultCheckpointIO(local, "run")
    interrupt(folder, io)
    before = names(folder)
    shutil.rmtree(folder)
    if by_name:
        io.restore_pointers(folder)
        assert names(folder) == before
    trainer = fit(folder, io, "last" if by_name else folder / "last.ckpt", seed=1)
    assert_same(trainer.model.state_dict(), plain[1])
    assert refs(local) == ["run@4", "run@8"]


def test_it_resumes_from_a_file_of_lightnings_own(local, tmp_path, plain):
    folder = tmp_path / "out"
    interrupt(folder, None)
    trainer = fit(folder, VaultCheckpointIO(local, "run"), "last", seed=1)
    assert_same(trainer.model.state_dict(), plain[1])
    assert names(folder) == names(plain[0])


@pytest.mark.parametrize("where", ["{}/old.ckpt", "memory://{}/old.ckpt"])
def test_a_file_of_lightnings_own_may_hold_plain_data(local, tmp_path, where):
    saved = {"hyper_parameters": {"args": argparse.Namespace(data=tmp_path)}}
    with fsspec.open(where.format(tmp_path), "wb") as file:
        torch.save(saved, file)
    assert VaultCheckpointIO(local, "run").load_checkpoint(where.format(tmp_path)) == saved


def test_paths_that_differ_at_one_step_keep_their_own_trees(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    weights_only = ModelCheckpoint(tmp_path / "small", "weights", save_weights_only=True)
    first = fit(tmp_path / "a", io, epochs=1, more=[weights_only])
    trained = {name: value.clone() for name, value in first.model.state_dict().items()}
    torch.nn.init.zeros_(first.model.net[0].weight)
    first.save_checkpoint(tmp_path / "pruned.ckpt")
    assert "optimizer_states" not in io.load_checkpoint(tmp_path / "small/weights.ckpt")
    assert_same(
        io.load_model(Model, tmp_path / "pruned.ckpt").state_dict(), first.model.state_dict()
    )
    for saved in map(io.load_checkpoint, [tmp_path / "a/last.ckpt", io.latest()]):
        assert_same(saved["state_dict"], trained)
        assert saved["optimizer_states"]


def test_a_checkpoint_stays_while_a_path_or_the_user_needs_it(local, tmp_path):
    io, a, b = VaultCheckpointIO(local, "run"), tmp_path / "a@1.ckpt", tmp_path / "b.ckpt"
    local.set_retention("run", keep_last=1)
    for path in (a, b):
        io.save_checkpoint({"global_step": 1}, path)
    io.save_checkpoint({"global_step": 2, "first": True}, b)
    io.save_checkpoint({"global_step": 2}, b)
    assert refs(local) == ["run@1", "run@2"] and io.load_checkpoint(b) == {"global_step": 2}
    local.tag("run@2", "prod")
    for path in (a, b):
        io.remove_checkpoint(path)
    assert refs(local) == ["run@2"] and not a.exists()


def test_a_pointer_never_leads_to_other_weights(local, tmp_path):
    io, path = VaultCheckpointIO(local, "run"), tmp_path / "last.ckpt"
    io.save_checkpoint({"global_step": 1, "w": 1}, path)
    shutil.copy(path, tmp_path / "copy.ckpt")
    io.save_checkpoint({"global_step": 1, "w": 2}, path)
    with pytest.raises(treevault.NotFound, match=r"copy\.ckpt"):
        io.load_checkpoint(tmp_path / "copy.ckpt")
    path.write_bytes(b"")  # As a power cut may leave it.
    assert io.load_checkpoint(path)["w"] == 2


@pytest.mark.parametrize("save_last", [True, *slow("link", False)])
def test_one_line_starts_and_resumes_in_any_directory(local, tmp_path, plain, save_last):
    def job(name, train=fit, **options):
        io = VaultCheckpointIO(local, "run")
        return train(tmp_path / name, io, io.latest(), save_last=save_last, **options)

    assert VaultCheckpointIO(local, "run").latest() is None
    job("a", interrupt)
    shutil.rmtree(tmp_path / "a")
    job("b", interrupt, seed=1)
    trainer = job("c", seed=2)
    assert trainer.model.first_step == 6
    assert_same(trainer.model.state_dict(), plain[1])
    assert refs(local) == ["run@4", "run@8"] and not local.trash()


def test_the_best_model_from_before_a_move_stays_the_best(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    interrupt(tmp_path / "a", io, mode="max")
    shutil.rmtree(tmp_path / "a")
    trainer = fit(tmp_path / "b", io, io.latest(), mode="max")
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert_same(trainer.model.state_dict(), local.load("run@2", path="['state_dict']"))
    assert local.inspect("run@best").checkpoint.step == 2


def test_best_is_right_when_another_callback_saves_each_step_first(local, tmp_path, plain):
    io = VaultCheckpointIO(local, "run")
    small = ModelCheckpoint(tmp_path / "small", save_weights_only=True)
    interrupt(tmp_path / "a", io, before=[small], save_top_k=1, save_last=False)
    assert local.inspect("run@best").checkpoint.step == 4
    small = ModelCheckpoint(tmp_path / "small", save_weights_only=True)
    trainer = fit(tmp_path / "a", io, io.latest(), before=[small], save_top_k=1, save_last=False)
    assert trainer.model.first_step == 4
    assert_same(trainer.model.state_dict(), plain[1])
    assert local.inspect("run@best").checkpoint.step == 8
    assert refs(local) == ["run@8", "run@10", "run~1@8"]


@pytest.mark.parametrize(("save_last", "folder"), [("link", "a"), (True, "b")])
def test_last_never_restarts_a_run_at_0(local, tmp_path, plain, save_last, folder):
    io = VaultCheckpointIO(local, "run")
    interrupt(tmp_path / "a", io, save_last=save_last)
    shutil.rmtree(tmp_path / "a")
    before = refs(local)
    for plugin in io, VaultCheckpointIO(local, "run"):
        with pytest.raises(treevault.Conflict, match=r"starts from step 0.*io\.latest"):
            fit(tmp_path / folder, plugin, "last", save_last=save_last)
    assert refs(local) == before
    io.restore_pointers(tmp_path / folder)
    trainer = fit(tmp_path / folder, io, "last", seed=1, save_last=save_last)
    assert_same(trainer.model.state_dict(), plain[1])


def test_a_job_under_way_is_not_restarted_by_latest(local, tmp_path):
    interrupt(tmp_path / "out", None)
    io = VaultCheckpointIO(local, "run")
    with pytest.raises(treevault.Conflict, match=r"last\.ckpt is there"):
        fit(tmp_path / "out", io, io.latest())
    assert fit(tmp_path / "out", io, io.latest() or "last").model.first_step == 6


def test_overwrite_moves_the_earlier_training_to_the_trash(local, tmp_path):
    fit(tmp_path / "a", VaultCheckpointIO(local, "run"))
    fit(tmp_path / "b", VaultCheckpointIO(local, "run", overwrite=True), epochs=2, seed=1)
    assert refs(local) == ["run@2", "run@4"]
    assert [item.step for item in local.trash("run")[0].checkpoints] == [4, 8]


def test_going_back_rolls_the_run_back(vault, tmp_path):
    io, every = VaultCheckpointIO(vault, "run"), {"save_top_k": -1}
    fit(tmp_path / "out", io, **every)
    vault.tag("run@10", "prod")
    with pytest.raises(treevault.Conflict, match=r"run@10.*'prod'"):
        fit(tmp_path / "out", io, "run@4", **every)
    vault.untag("run", "prod")
    interrupt(tmp_path / "out", io, "run@4", stop_at=5, **every)
    assert io.latest() == "run@10"
    trainer = fit(tmp_path / "out", io, "run@4", epochs=3, more=[Perturb()], **every)
    assert refs(vault) == ["run@2", "run@4", "run@6"] and io.latest() == "run@6"
    assert_same(vault.load("run")["state_dict"], trainer.model.state_dict())
    assert [item.step for item in vault.trash("run")[0].checkpoints] == [6, 8, 10]
    assert vault.inspect("run@best").checkpoint.step == 4


class Perturb(lightning.Callback):
    def on_train_start(self, trainer, model):
        torch.nn.init.ones_(model.net[0].weight)


def test_loads_that_are_no_resume_roll_nothing_back(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    trainer = fit(tmp_path / "out", io)
    trainer.test(dataloaders=loader(), ckpt_path="run@4", verbose=False)
    io.load_checkpoint("run@4")
    trainer.save_checkpoint(tmp_path / "final.ckpt")
    other = lightning.Trainer(plugins=io, **QUIET)
    other.test(Model(), loader(), ckpt_path="run@4", verbose=False)
    other.save_checkpoint(tmp_path / "tested.ckpt")
    assert refs(local) == ["run@4", "run@8", "run@10", "run~1@0"] and io.latest() == "run@10"


def test_a_resume_that_fails_leaves_the_run_as_it_was(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    interrupt(tmp_path / "out", io)
    before = local.checkpoints("run")
    trainer = lightning.Trainer(plugins=io, callbacks=[OnExceptionCheckpoint(tmp_path)], **QUIET)
    with pytest.raises(RuntimeError, match="size mismatch"):
        trainer.fit(Model(width=5), loader(), ckpt_path="run@4")
    assert io.load_checkpoint(tmp_path / "on_exception.ckpt")["global_step"] == 0
    assert local.checkpoints("run") == before and io.latest() == "run@6"


def test_a_failed_resume_leaves_the_checkpoint_whose_path_it_saves_to(local, tmp_path, monkeypatch):
    io = VaultCheckpointIO(local, "run")
    interrupt(tmp_path, io, stop_at=3, more=[OnExceptionCheckpoint(tmp_path)])
    monkeypatch.setattr(Model, "on_load_checkpoint", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit(tmp_path, io, io.latest(), more=[OnExceptionCheckpoint(tmp_path)])
    assert io.latest() == "run@3"


def test_a_callback_that_keeps_the_last_few_does_not_say_which_is_best(local, tmp_path):
    last_few = ModelCheckpoint(tmp_path / "last", monitor="step", mode="max", save_top_k=2)
    fit(tmp_path / "best", VaultCheckpointIO(local, "run"), before=[last_few])
    assert local.inspect("run@best").checkpoint.step == 8


@pytest.mark.parametrize("folder", ["a", *slow("b")])
def test_a_fork_records_its_parent_and_leaves_it_whole(local, tmp_path, plain, folder):
    base = VaultCheckpointIO(local, "base")
    interrupt(tmp_path / "a", base)
    before = local.checkpoints("base")
    io = VaultCheckpointIO(local, "fork")
    interrupt(tmp_path / folder, io, io.latest() or "base@6")
    assert local.inspect("fork").checkpoint.parent == "base@6"
    trainer = fit(tmp_path / folder, io, io.latest() or "base@6", seed=1)
    assert_same(trainer.model.state_dict(), plain[1])
    assert local.checkpoints("base") == before
    assert base.load_checkpoint(tmp_path / "a/last.ckpt")["global_step"] == 6
    with pytest.raises(treevault.Conflict, match="starts from base@4"):
        fit(tmp_path / folder, io, "base@4")


def test_a_run_whose_new_work_went_to_a_side_run_resumes_from_that(local, tmp_path, plain):
    """Version 0.1 left a run so after going back, and wrote pointers as text."""
    folder = tmp_path / "out"
    interrupt(folder, None)
    tree = torch.load(folder / "last.ckpt")
    for step in 6, 10:
        local.save("run", tree | {"state_dict": {}, "global_step": step}, step=step)
    saved = local.save("run~1", tree, step=6)
    pointer = json.dumps({"ref": saved.ref, "id": saved.id})
    (folder / "last.ckpt").write_text(f"# A treevault pointer. Load it with ...\n{pointer}\n")
    io = VaultCheckpointIO(local, "run")
    assert io.load_checkpoint(folder / "last.ckpt")["state_dict"] and io.latest() == "run~1@6"
    assert_same(fit(folder, io, io.latest(), seed=1).model.state_dict(), plain[1])
    assert_same(local.load("run")["state_dict"], io.load_model(Model, "run@best").state_dict())


def test_load_model_gives_what_load_from_checkpoint_gives(local, tmp_path, plain):
    io = VaultCheckpointIO(local, "run")
    path = fit(tmp_path / "out", io).checkpoint_callback.best_model_path
    expected = Model.load_from_checkpoint(plain[0] / "epoch=3-step=8.ckpt", lr=0.5)
    for ref in "run@best", path, None:
        model = io.load_model(Model, ref, lr=0.5)
        assert_same(model.state_dict(), expected.state_dict())
        assert model.hparams == expected.hparams == {"width": 4, "lr": 0.5}
    with pytest.raises(ValueError, match=r"treevault pointer: use .*load_model") as raised:
        Model.load_from_checkpoint(path)
    assert "weights_only" not in str(raised.value)
    with pytest.raises(treevault.InvalidInput, match="LightningModule"):
        io.load_model("run@best", Model)


def test_load_model_imports_nothing_that_a_checkpoint_names(local):
    named = {"_instantiator": "os.system", "_class_path": "a.B", "lr": {"class_path": "a.C"}}
    local.save("run", {"hyper_parameters": named, "state_dict": Model().state_dict()})
    io = VaultCheckpointIO(local, "run")
    with pytest.raises(treevault.Unsupported, match="'lr'"):
        io.load_model(Model)
    assert io.load_model(Model, lr=1).hparams.lr == 1


def test_pytorch_lightning_resumes_with_hydras_hyperparameters(local, tmp_path):
    def train(io, epochs, seed=0):
        torch.manual_seed(seed)
        model = Hydra(OmegaConf.create({"width": 2, "out": "${width}", "sizes": [1, 2]}))
        trainer = pytorch_lightning.Trainer(
            max_epochs=epochs, plugins=io, default_root_dir=tmp_path / str(seed), **QUIET
        )
        trainer.fit(model, loader(), ckpt_path=io and io.latest())
        return model

    io = VaultCheckpointIO(local, "run")
    train(io, 1)
    resumed = train(io, 3, seed=1)
    assert_same(resumed.state_dict(), train(None, 3).state_dict())
    model = io.load_model(Hydra)
    assert_same(model.state_dict(), resumed.state_dict())
    assert type(model.hparams) is DictConfig and model.hparams == resumed.hparams
    assert refs(local) == ["run@6"]


def test_the_tuners_scratch_files_stay_out_of_the_run(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    interrupt(tmp_path / "out", io)
    before = local.history("run")
    trainer = lightning.Trainer(plugins=io, max_epochs=5, default_root_dir=tmp_path, **QUIET)
    Tuner(trainer).lr_find(Model(), loader(), num_training=3, update_attr=False)
    assert local.history("run") == before


def test_it_resumes_behind_an_async_checkpoint_io(local, tmp_path, plain):
    io = VaultCheckpointIO(local, "run")
    fit(tmp_path / "a", AsyncCheckpointIO(io), epochs=3, save_top_k=-1)
    io = VaultCheckpointIO(local, "run")
    trainer = fit(tmp_path / "b", AsyncCheckpointIO(io), io.latest(), seed=1, save_top_k=-1)
    assert_same(trainer.model.state_dict(), plain[1])
    with pytest.raises(treevault.Conflict, match="starts from step 0"):
        fit(tmp_path / "c", AsyncCheckpointIO(VaultCheckpointIO(local, "run")), epochs=1)


@pytest.mark.slow
def test_spawned_processes_fork_a_run_and_go_on(local, tmp_path):
    fit(tmp_path / "base", VaultCheckpointIO(local, "base"), epochs=1, save_last=False)
    io, model = VaultCheckpointIO(tmp_path / "local", "fork"), Model()
    trainer = lightning.Trainer(
        max_epochs=3,
        plugins=io,
        devices=2,
        strategy="ddp_spawn",
        default_root_dir=tmp_path,
        **QUIET,
    )
    trainer.fit(model, loader(), ckpt_path=io.latest() or "base")
    assert refs(local) == ["base@2", "fork@2", "fork@4"]
    assert_same(local.load("fork")["state_dict"], model.state_dict())


def test_what_could_not_be_saved_is_refused_before_the_first_step(local, tmp_path):
    def refusal(model, error, match):
        io = VaultCheckpointIO(local, "run")
        trainer = lightning.Trainer(max_epochs=1, plugins=io, default_root_dir=tmp_path, **QUIET)
        with pytest.raises(error, match=match):
            trainer.fit(model, loader())
        assert model.first_step is None

    refusal(Model(lr=torch.nn.ReLU()), treevault.Unsupported, r"(?s)ignore=.*\['lr'\]")
    fit(tmp_path / "out", VaultCheckpointIO(local, "run"), epochs=1)
    refusal(Model(), treevault.Conflict, "starts from step 0")


@pytest.mark.slow
def test_deepspeeds_strategy_is_refused(local):
    strategy = lightning.pytorch.strategies.DeepSpeedStrategy()
    strategy.checkpoint_io = VaultCheckpointIO(local, "run")
    with pytest.raises(treevault.Unsupported, match="the vault would stay empty"):
        strategy.setup(None)
    strategy = lightning.fabric.strategies.DeepSpeedStrategy()
    strategy.checkpoint_io = VaultCheckpointIO(local, "run")
    with pytest.raises(treevault.Unsupported, match="the vault would stay empty"):
        strategy.setup_environment()
