"""Folders that transformers writes come in, and what goes out, transformers loads."""

import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from treevault_schemas.errors import InvalidInput


@pytest.fixture(scope="module")
def model():
    config = GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config).to(torch.bfloat16).eval()


def assert_loads(folder, model, **given):
    loaded, report = GPT2LMHeadModel.from_pretrained(
        folder, dtype="auto", output_loading_info=True, **given
    )
    assert not any(report.values())
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    tokens = torch.arange(8)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("shard_size", ["1GB", "4KB"])
def test_a_folder_comes_back_as_torch_tensors_and_goes_out_again(
    local, tmp_path, model, shard_size
):
    model.save_pretrained(tmp_path / "in", max_shard_size=shard_size)
    assert (tmp_path / "in/model.safetensors").exists() == (shard_size == "1GB")
    saved = local.import_file(tmp_path / "in", "gpt2", step=3, meta={"from": "hub"})
    assert (saved.step, saved.meta) == (3, {"__metadata__": {"format": "pt"}, "from": "hub"})
    fresh = GPT2LMHeadModel(model.config).to(torch.bfloat16)
    result = fresh.load_state_dict(local.load("gpt2"), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["lm_head.weight"], [])
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    local.export("gpt2", tmp_path / "out/model.safetensors")
    model.config.save_pretrained(tmp_path / "out")
    assert_loads(tmp_path / "out", model)


@pytest.mark.parametrize("prefixed", [True, False])
def test_from_pretrained_takes_an_import_whose_names_are_not_the_models(
    local, tmp_path, model, prefixed
):
    (model if prefixed else model.transformer).save_pretrained(tmp_path / "in")
    local.import_file(tmp_path / "in", "gpt2")
    assert ("transformer.wte.weight" in local.load("gpt2")) == prefixed
    assert_loads(None, model, config=model.config, state_dict=local.load("gpt2"))


def test_a_saved_state_dict_with_tied_weights_exports_for_transformers(local, tmp_path, model):
    local.save("job", {"model": model.state_dict(), "step": 5})
    local.export("job", tmp_path / "out/model.safetensors", path="['model']")
    model.config.save_pretrained(tmp_path / "out")
    assert_loads(tmp_path / "out", model)
    tensors = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    GPT2LMHeadModel(model.config).load_state_dict(tensors, strict=True)
    local.import_file(tmp_path / "out", "again")
    again = local.load("again")
    assert again["lm_head.weight"].data_ptr() == again["transformer.wte.weight"].data_ptr()


def test_sharded_torch_files_are_joined(local, tmp_path):
    for name in "ab":
        torch.save({name: torch.ones(2)}, tmp_path / f"{name}.bin")
    index = {"weight_map": {"a": "a.bin", "b": "b.bin"}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    local.import_file(tmp_path, "run")
    torch.testing.assert_close(local.load("run"), {"a": torch.ones(2), "b": torch.ones(2)})


def test_unlabelled_weights_are_torchs_only_in_a_models_folder(local, tmp_path):
    safetensors.numpy.save_file({"w": np.ones(2)}, tmp_path / "w.safetensors")
    assert (
        type(local.load(local.import_file(tmp_path / "w.safetensors", "run").ref)["w"])
        is np.ndarray
    )
    (tmp_path / "config.json").write_text("{}")
    assert type(local.load(local.import_file(tmp_path, "run").ref)["w"]) is torch.Tensor


@pytest.mark.parametrize(
    ("weight_map", "cause"),
    [
        ({"w": "../outside.safetensors"}, "outside its folder"),
        ({"w": "{root}/outside.safetensors"}, "outside its folder"),
        ({"w": "..\\outside.safetensors"}, "outside its folder"),
        ({"w": "inside.bin"}, "no .safetensors file"),
        ({"w": "absent.safetensors"}, "missing"),
        ({"v": "inside.safetensors"}, "only in the index"),
        ({}, "no weight_map"),
    ],
)
def test_an_index_must_fit_its_folder(local, tmp_path, weight_map, cause):
    (folder := tmp_path / "model").mkdir()
    for file in (tmp_path / "outside.safetensors", folder / "inside.safetensors"):
        safetensors.numpy.save_file({"w": np.ones(2)}, file)
    places = {name: place.format(root=tmp_path) for name, place in weight_map.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(InvalidInput, match=cause):
        local.import_file(folder, "run")
    assert local.runs() == []
