import pickle
import shutil

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import treevault
from treevault.integrations.lightning import VaultCheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

SCORES = [5.0, 2.0, 4.0, 1.0, 3.0]
STEPS_AN_EPOCH = 2


class Model(lightning.LightningModule):
    def __init__(self, width=4, stop_at=None):
        super().__init__()
        self.save_hyperparameters("width")
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width))
        self.stop_at = stop_at

    def training_step(self, batch):
        if self.global_step == self.stop_at:
            raise InterruptedError
        self.log("score", SCORES[self.current_epoch])
        return (self.net(batch) - batch[:, :1]).square().mean()

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def loader():
    rows = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(rows, batch_size=4)


def fit(folder, io, ckpt_path=None, seed=0, stop_at=None, epochs=5, save_last=True, more=()):
    torch.manual_seed(seed)
    top_two = ModelCheckpoint(folder, monitor="score", save_top_k=2, save_last=save_last)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        plugins=io,
        callbacks=[top_two, *more],
        default_root_dir=folder,
        accelerator="cpu",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Model(stop_at=stop_at), loader(), ckpt_path=ckpt_path)
    return trainer


def interrupt(folder, io, **options):
    with pytest.raises(InterruptedError):
        fit(folder, io, stop_at=3 * STEPS_AN_EPOCH + 1, **options)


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


@pytest.fixture
def local(tmp_path):
    with treevault.open(tmp_path / "vault") as opened:
        yield opened


def test_top_k_last_and_best_are_what_lightning_alone_gives(vault, tmp_path, plain):
    folder, io = tmp_path / "out", VaultCheckpointIO(vault, "run")
    trainer = fit(folder, io)
    assert names(folder) == names(plain[0])
    for file in plain[0].iterdir():
        assert (folder / file.name).stat().st_size < 300
        saved = io.load_checkpoint(folder / file.name)
        assert_same(saved["state_dict"], torch.load(file)["state_dict"])
    assert refs(vault) == ["run@4", "run@8"]
    assert [item.metrics for item in vault.checkpoints("run")] == [{"score": 2}, {"score": 1}]
    trainer.test(dataloaders=loader(), ckpt_path="best", verbose=False)
    assert_same(trainer.model.state_dict(), vault.load("run@8", path="['state_dict']"))


@pytest.mark.parametrize("start", ["last", "run", "{}/epoch=1-step=4.ckpt"])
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


@pytest.mark.parametrize("by_name", [False, True])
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


def test_paths_that_differ_at_one_step_keep_their_own_trees(local, tmp_path):
    io = VaultCheckpointIO(local, "run")
    weights_only = ModelCheckpoint(tmp_path / "small", "weights", save_weights_only=True)
    first = fit(tmp_path / "a", io, epochs=1, more=[weights_only])
    second = fit(tmp_path / "b", io, epochs=1, seed=1)
    assert "optimizer_states" not in io.load_checkpoint(tmp_path / "small/weights.ckpt")
    for trainer, folder in ((first, "a"), (second, "b")):
        saved = io.load_checkpoint(tmp_path / folder / "last.ckpt")
        assert_same(saved["state_dict"], trainer.model.state_dict())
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
