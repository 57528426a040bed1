"""The real huggingface_hub against a server on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import httpx
import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

import treevault
from tests.app.server.probes import MiB, noise, problem
from tests.servers import Server

TOKEN = "secret"
FILES = {"config.json": b'{"model_type": "demo"}', "tokenizer/a b#ü.txt": b"words", "empty": b""}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("hub") / "data", token=TOKEN, prefix="/vault") as server:
        server.endpoint = f"{server.url}/vault"
        yield server


@pytest.fixture
def store(hub):
    with treevault.open(hub.endpoint, token=TOKEN) as vault:
        yield vault


@pytest.fixture
def api(hub, tmp_path, monkeypatch):
    """A client whose defaults, too, lead to this server and to a scratch cache."""
    template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for name, value in {
        "ENDPOINT": hub.endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": template,
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    return HfApi(hub.endpoint, token=TOKEN)


def save(store, run, value, step, **options):
    store.save(run, {"w": np.full(3, float(value))}, step=step, files=FILES, **options)


def value_in(file):
    return safetensors.numpy.load_file(file)["w"][0]


def download(api, run, revision):
    """The value of the weights, which a snapshot and a single download must agree on."""
    single = value_in(api.hf_hub_download(run, "model.safetensors", revision=revision))
    assert (
        value_in(Path(api.snapshot_download(run, revision=revision), "model.safetensors")) == single
    )
    return single


def test_a_snapshot_is_the_folder(api, store, run, tmp_path):
    save(store, run, 1, 1)
    for repo, options in (run, {}), (f"treevault/{run}", {"local_dir": tmp_path / "out"}):
        folder = Path(api.snapshot_download(repo, **options))
        assert {name: (folder / name).read_bytes() for name in FILES} == FILES
        assert value_in(folder / "model.safetensors") == 1


def test_a_revision_is_a_tag_a_step_main_or_a_commit(api, store, run):
    save(store, run, 1, 10, tags=["prod"])
    save(store, run, 2, 20)
    commit = api.model_info(run, revision="prod").sha
    revisions = commit, "prod", "10", "20", "main", None
    assert [download(api, run, revision) for revision in revisions] == [1, 1, 1, 2, 2, 2]


def test_a_moved_tag_and_an_overwritten_step_give_the_new_weights(api, store, run):
    save(store, run, 1, 1, tags=["prod"])
    save(store, run, 2, 2)
    assert (download(api, run, "prod"), download(api, run, "2")) == (1, 2)
    store.tag(f"{run}@2", "prod")
    assert download(api, run, "prod") == 2
    save(store, run, 3, 2, overwrite=True, force=True)
    assert download(api, run, "2") == 3


def test_a_tag_that_moves_to_no_model_does_not_give_the_cached_one(api, store, run):
    save(store, run, 1, 1, tags=["prod"])
    download(api, run, "prod")
    store.save(run, [[np.zeros(2)], 3], step=2, tags=["prod"])
    with pytest.raises(RevisionNotFoundError):
        api.hf_hub_download(run, "model.safetensors", revision="prod")
    with pytest.raises(RevisionNotFoundError):
        api.snapshot_download(run, revision="prod")
    with pytest.raises(RevisionNotFoundError):
        api.resolve_revision(run, revision="prod")
    assert api.list_repo_refs(run).tags == []


def test_one_download_never_mixes_two_checkpoints(api, store, run):
    save(store, run, 1, 1, tags=["prod"])
    url = huggingface_hub.hf_hub_url(run, "model.safetensors", revision="prod")
    described = huggingface_hub.get_hf_file_metadata(url, token=TOKEN)
    save(store, run, 2, 2, tags=["prod"])
    with httpx.Client(headers={"authorization": f"Bearer {TOKEN}"}, trust_env=False) as http:
        assert safetensors.numpy.load(http.get(described.location).content)["w"][0] == 1
        save(store, run, 3, 1, overwrite=True)
        problem(http.get(described.location), 404, "not_found")
    with pytest.raises(RevisionNotFoundError, match="no longer has the files"):
        api.snapshot_download(run, revision=described.commit_hash)


def test_each_absence_has_its_exception(api, store, run):
    save(store, run, 1, 1, tags=["f" * 40])
    for repo in "absent", f"google/{run}":
        with pytest.raises(RepositoryNotFoundError):
            api.snapshot_download(repo)
        with pytest.raises(RepositoryNotFoundError):
            api.hf_hub_download(repo, "config.json")
    for revision in "7", "prød", "f" * 40, "0" * 64:
        with pytest.raises(RevisionNotFoundError):
            api.hf_hub_download(run, "config.json", revision=revision)
    with pytest.raises(EntryNotFoundError, match="has no 'vocab"):
        api.hf_hub_download(run, "vocab.json")
    with pytest.raises(EntryNotFoundError):
        list(api.list_repo_tree(run, "token"))


def test_the_hubs_token_is_ours(api, store, run):
    save(store, run, 1, 1)
    api.auth_check(run)
    assert api.whoami()["auth"]["accessToken"]["role"] == "read"
    for ask in api.snapshot_download, api.model_info:
        with pytest.raises(HfHubHTTPError, match="401"):
            ask(run, token="wrong")


def test_listings_and_partial_reads(api, store, run, hub):
    save(store, run, 1, 1, tags=["prod"])
    assert sorted(api.list_repo_files(run)) == sorted([*FILES, "model.safetensors"])
    top = [entry.path for entry in api.list_repo_tree(run)]
    assert top == ["config.json", "empty", "model.safetensors", "tokenizer"]
    (file,) = api.get_paths_info(run, ["tokenizer/a b#ü.txt", "absent"])
    assert file.size == 5
    assert [entry.path for entry in api.list_repo_tree(run, "tokenizer")] == [file.path]
    refs, commit = api.list_repo_refs(run), api.model_info(run).sha
    named = {ref.name: ref.target_commit for ref in refs.branches + refs.tags}
    assert named == {"main": commit, "prod": commit}
    assert [model.id for model in api.list_models(search=run)] == [run]
    assert api.get_safetensors_metadata(run).parameter_count == {"F64": 3}
    files = HfFileSystem(endpoint=hub.endpoint, token=TOKEN)
    assert files.cat_file(f"treevault/{run}@prod/config.json", 2, 12) == b"model_type"


@pytest.mark.parametrize("name", ["runs", "v1", "api", "p", "static", "treevault", "resolve"])
def test_a_run_may_have_the_name_of_a_route(api, store, name):
    save(store, name, 4, 1)
    assert download(api, f"treevault/{name}", "main") == 4


PROGRAM = """
import sys, tempfile, torch, treevault
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

endpoint, run = sys.argv[1:]
vault, words = treevault.open(endpoint, token="secret"), torch.tensor([[1, 2, 3]])
config = GPT2Config(vocab_size=50, n_positions=8, n_embd=8, n_layer=1, n_head=2)
first, second = GPT2LMHeadModel(config).eval(), GPT2LMHeadModel(config).eval()

def check(loaded, model):
    assert torch.equal(loaded.eval()(words).logits, model.eval()(words).logits)

with tempfile.TemporaryDirectory() as folder:
    first.save_pretrained(folder, max_shard_size="2KB")
    vault.import_file(folder, run, step=1, tags=["prod"])
check(AutoModelForCausalLM.from_pretrained(run, revision="prod"), first)

state = {"model": second, "optimizer": torch.optim.Adam(second.parameters())}
files = {"config.json": config.to_json_string().encode()}
state = {name: part.state_dict() for name, part in state.items()}
vault.save(run, state, step=2, files=files, tags=["prod"])
check(AutoModelForCausalLM.from_pretrained(run, revision="prod"), second)

lora = LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(run), lora)
with tempfile.TemporaryDirectory() as folder:
    adapted.save_pretrained(folder)
    vault.import_file(folder, f"{run}-lora")
check(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(run), f"{run}-lora"), adapted)
"""


@pytest.mark.slow
def test_from_pretrained_gives_equal_outputs(hub, run, tmp_path):
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("HF_", "TRANSFORMERS_"))
    }
    environment |= {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path), "HF_TOKEN": TOKEN}
    command = [sys.executable, "-c", PROGRAM, hub.endpoint, run]
    subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    assert "libtorch" not in Path(f"/proc/{hub.pid}/maps").read_text()


def test_the_clients_checksums_pass_a_download_and_find_a_changed_file(api, store, run, tmp_path):
    store.save(run, {"w": noise(33 * MiB)}, files=FILES)
    folder = Path(api.snapshot_download(run, local_dir=tmp_path / "model"))
    found = api.verify_repo_checksums(run, local_dir=folder)
    assert (found.checked_count, found.mismatches) == (len(FILES) + 1, [])
    (folder / "config.json").write_text("{}")
    [changed] = api.verify_repo_checksums(run, local_dir=folder).mismatches
    assert changed["path"] == "config.json"
