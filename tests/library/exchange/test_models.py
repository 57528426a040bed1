"""Folders that transformers writes come in, and what goes out, transformers loads."""

import copy
import itertools
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GPT2Config, GPT2LMHeadModel

import treevault
from treevault.attrs import track
from treevault_schemas.errors import InvalidInput, Unsupported

POINTER = b"version https://git-lfs.github.com/spec/v1\nsize 5\n"


@pytest.fixture(scope="module")
def model():
    config = GPT2Config(
        vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    torch.manual_seed(0)
    return GPT2LMHeadModel(config).to(torch.bfloat16).eval()


def names_in(folder):
    return sorted(f.relative_to(folder).as_posix() for f in folder.rglob("*") if f.is_file())


def fill(folder, files):
    """Write each file, a number as one tensor `w` of that value, a dict as JSON."""
    for name, value in files.items():
        (file := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(value, dict):
            file.write_text(json.dumps(value))
        elif isinstance(value, bytes):
            file.write_bytes(value)
        elif name.endswith(".safetensors"):
            safetensors.torch.save_file({"w": torch.tensor([value])}, file, {"format": "pt"})
        else:
            torch.save({"w": torch.tensor([value])}, file)
    return folder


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
    local.export("gpt2", tmp_path / "gpt2-1.5B")
    assert names_in(tmp_path / "gpt2-1.5B") == [*sorted(local.files("gpt2")), "model.safetensors"]
    assert_loads(tmp_path / "gpt2-1.5B", model)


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


def test_the_weights_are_those_that_from_pretrained_picks(local, tmp_path, model):
    def write(folder, kind, value):
        state = {name: torch.full_like(w, value) for name, w in model.state_dict().items()}
        save = torch.save if "bin" in kind else safetensors.torch.save_file
        shard = kind.removesuffix(".index.json").replace(".", "-00001-of-00001.")
        save(state, folder / (shard if "index" in kind else kind))
        if "index" in kind:
            fill(folder, {kind: {"metadata": {}, "weight_map": dict.fromkeys(state, shard)}})

    kinds = ["model.safetensors", "pytorch_model.bin"]
    kinds += [f"{kind}.index.json" for kind in kinds]
    for number, pair in enumerate(itertools.combinations([*kinds, "value_head.safetensors"], 2)):
        model.config.save_pretrained(folder := tmp_path / f"in{number}")
        for value, kind in enumerate(pair):
            write(folder, kind, value)
        expected = GPT2LMHeadModel.from_pretrained(folder, dtype="auto")
        local.import_file(folder, "run")
        assert torch.equal(local.load("run")["lm_head.weight"], expected.lm_head.weight), pair
        local.export("run", tmp_path / f"out{number}")
        assert_loads(tmp_path / f"out{number}", expected)


@pytest.mark.parametrize(
    ("files", "exported"),
    [
        ({"pytorch_model.bin": 1, "value_head.safetensors": 2}, {"model": 1, "value_head": 2}),
        (
            {"adapter_model.bin": 1, "adapter_config.json": {}, "a.safetensors": 2},
            {"adapter_model": 1, "a": 2},
        ),
        (
            {"model.safetensors": 1, "adapter_model.bin": 2, "adapter_config.json": {}},
            {"model": 1, "adapter_model": 2},
        ),
        ({"model.safetensors": 1, "pytorch_model.fp16.bin": 2}, {"model": 1, "model.fp16": 2}),
        ({"model.fp16.safetensors": 1, "head.safetensors": 2}, {"model.fp16": 1, "head": 2}),
        (
            {"pytorch_model.bin": 1, "2_Dense/pytorch_model.bin": 2},
            {"model": 1, "2_Dense/model": 2},
        ),
        ({"open_clip_pytorch_model.bin": 1}, {"open_clip_model": 1}),
        ({"w.safetensors": 1, "._w.safetensors": b"\0\5"}, {"w": 1}),
        (
            {
                "config.json": {"_diffusers_version": "1"},
                "model.safetensors": 2,
                "diffusion_pytorch_model.bin": 1,
            },
            {"diffusion_pytorch_model": 1, "model": 2},
        ),
        (
            {
                "config.json": {"transformers_weights": "b.safetensors"},
                "model.safetensors": 2,
                "b.safetensors": 1,
            },
            {"b": 1, "model": 2},
        ),
        (
            {
                "model.safetensors.index.fp16.json": {
                    "weight_map": {"w": "model.fp16-00001-of-00001.safetensors"}
                },
                "model.fp16-00001-of-00001.safetensors": 1,
            },
            {"model.fp16": 1},
        ),
    ],
)
def test_the_models_weights_are_the_tree_and_the_others_are_kept(local, tmp_path, files, exported):
    local.import_file(fill(tmp_path / "in", files), "run")
    assert local.load("run") == {"w": 1}
    local.export("run", out := tmp_path / "out")
    assert {
        name.removesuffix(".safetensors"): safetensors.torch.load_file(out / name)["w"]
        for name in names_in(out)
        if not name.endswith("config.json")
    } == exported


def test_a_folder_of_models_has_each_under_its_files_name(local, tmp_path):
    files = {
        "model_index.json": {},
        "all-in-one.safetensors": 0,
        "unet/config.json": {"_diffusers_version": "1"},
        "unet/diffusion_pytorch_model.safetensors": 1,
        "unet/diffusion_pytorch_model.fp16.safetensors": 2,
        "text_encoder/pytorch_model.bin": 3,
    }
    local.import_file(fill(tmp_path / "in", files), "run")
    assert local.load("run") == {
        "text_encoder/pytorch_model.bin": {"w": 3},
        "unet/diffusion_pytorch_model.safetensors": {"w": 1},
    }
    local.export("run", tmp_path / "out")
    assert names_in(tmp_path / "out") == sorted(
        [*list(files)[:-1], "text_encoder/model.safetensors"]
    )


def test_what_is_left_out_is_named(local, tmp_path, caplog):
    left_out = {
        "pytorch_model.bin": 2,
        "training_args.bin": 3,
        "original/consolidated.00.pth": 4,
        "labels.dat": pickle.dumps(["cat"]),
        "onnx/model.onnx": POINTER,
        ".env": b"TOKEN=1",
    }
    kept = {"openvino/openvino_model.bin": b"\x80\2\0\0", "README.md": b"", ".gitattributes": b"*"}
    folder = fill(tmp_path / "in", {"model.safetensors": 1, ".git/HEAD": b"", **left_out, **kept})
    saved = local.import_file(folder, "run", files={"notes.txt": b"mine"})
    assert dict(local.files("run")) == kept | {"notes.txt": b"mine"}
    assert saved.meta["left_out"].keys() == {*left_out, ".git/"}
    assert all(name in caplog.text for name in left_out)


@pytest.mark.parametrize(
    ("files", "name", "cause"),
    [
        ({"model-00001-of-00002.safetensors": 1}, "", "one of 2 shards"),
        ({"model-00001-of-00002.safetensors": 1}, "model-00001-of-00002.safetensors", "2 shards"),
        ({"pytorch_model-00002-of-00003.bin": 1, "head.safetensors": 2}, "", "one of 3 shards"),
        ({"other-00001-of-00002.safetensors": 1}, "", "one of 2 shards"),
        ({"model_index.json": {}, "vae/model-00001-of-00002.fp16.safetensors": 1}, "", "2 shards"),
        ({"model.safetensors": POINTER, "pytorch_model.bin": 1}, "", "Git LFS pointer"),
        ({"checkpoint-5/model.safetensors": 1}, "", "no finished step: checkpoint-5"),
        ({"a.safetensors": 1, "b.safetensors": 2}, "", "several files of weights"),
        ({"config.json": {}, "tf_model.h5": b"x"}, "", "holds no model.*tf_model.h5"),
        ({".metadata": b"x", "__0_0.distcp": b"x"}, "", "DCP cannot read"),
    ],
)
def test_part_of_a_model_is_refused(local, tmp_path, files, name, cause):
    with pytest.raises(InvalidInput, match=cause):
        local.import_file(fill(tmp_path / "in", files) / name, "run")
    assert local.runs() == []


def test_large_weights_go_out_in_shards(local, tmp_path, model, monkeypatch):
    monkeypatch.setattr("treevault.exchange.folder.SHARD_BYTES", 4000)
    model.save_pretrained(tmp_path / "in", variant="bf16")
    local.import_file(tmp_path / "in", "run")
    local.export("run", tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 2
    assert_loads(tmp_path / "out", model, variant="bf16")


def test_a_loops_checkpoint_goes_out_with_its_own_weights(vault, tmp_path, model):
    base = GPT2LMHeadModel(copy.deepcopy(model.config)).half()
    base.save_pretrained(tmp_path / "base", max_shard_size="4KB")
    base.save_pretrained(tmp_path / "base", variant="fp16")
    outer = torch.nn.ModuleDict({"model": model, "loss": torch.nn.Linear(1, 1)})
    wrapped = {f"module._orig_mod.{name}": w for name, w in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters())
    for number, (tree, labels, options) in enumerate(
        [
            ({"model": track(model), "ema": {"w": torch.ones(1)}}, {}, {}),
            ({"net": wrapped, "opt": track(optimizer), "step": 5}, {}, {}),
            ({"a": {"w": torch.ones(1)}, "b": track(model)}, {}, {"path": "['b']"}),
            ({"state_dict": track(outer)}, {}, {"path": "['state_dict']['model']"}),
            ({"a": {"w": torch.ones(1)}, "b": wrapped}, {"meta": {"weights_path": "['b']"}}, {}),
        ]
    ):
        vault.save("run", tree, files=tmp_path / "base", **labels)
        vault.export("run", out := tmp_path / f"out{number}", **options)
        assert names_in(out) == ["config.json", "generation_config.json", "model.safetensors"]
        assert_loads(out, model)
        assert GPT2Config.from_pretrained(out).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("tree", "files", "cause"),
    [
        ({"a": {"w": np.ones(1)}, "b": {"w": np.ones(1)}}, [], r"such as \['a'\] or \['b'\]"),
        ({"params": {"a": {"w": np.ones(1)}}, "stats": {"w": np.ones(1)}}, [], "cannot tell"),
        ({"w": np.ones(1)}, ["model_index.json"], "weights_file"),
        ({"q.lora_A.default.weight": np.ones(1)}, ["adapter_config.json"], "get_peft_model_state"),
        ({"base_model.model.q.weight": np.ones(1)}, ["config.json"], "merge_and_unload"),
    ],
)
def test_weights_that_from_pretrained_would_miss_are_not_exported(
    local, tmp_path, tree, files, cause
):
    local.save("run", tree, files=dict.fromkeys(files, b"{}"))
    with pytest.raises(Unsupported, match=cause):
        local.export("run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_folder_of_safetensors_comes_and_goes_without_torch(local, tmp_path, model):
    from tests.forks import NUMPY

    model.save_pretrained(tmp_path / "in", max_shard_size="4KB")
    program = """if True:
        import sys, treevault
        with treevault.open("vault") as vault:
            vault.export(vault.import_file("in", "run").ref, "out")
        assert not {"torch", "jax"} & sys.modules.keys()
    """
    NUMPY.run("-c", program, cwd=tmp_path, check=True)
    assert_loads(tmp_path / "out", model)


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.tuples(
            st.sampled_from(["", "unet/", "a/b/"]),
            st.sampled_from(["model", "adapter_model", "diffusion_pytorch_model"]),
            st.sampled_from(["", ".fp16", ".ema"]),
        ),
        st.tuples(st.sampled_from([".safetensors", ".bin"]), st.booleans()),
        min_size=1,
        max_size=5,
    )
)
def test_any_mix_of_weights_goes_out_under_the_names_that_loaders_ask_for(tmp_path_factory, mix):
    root = tmp_path_factory.mktemp("mix")
    for value, ((inside, stem, variant), (suffix, sharded)) in enumerate(mix.items()):
        stem = "pytorch_model" if (stem, suffix) == ("model", ".bin") else stem
        name = f"{stem}{variant}{'-00001-of-00001' * sharded}{suffix}"
        index = {f"{stem}{suffix}.index{variant}.json": {"weight_map": {"w": name}}}
        fill(root / "in" / inside, {name: value, **(index if sharded else {})})
    with treevault.open(root / "vault") as vault:
        vault.export(vault.import_file(root / "in", "run").ref, root / "out")
    for value, (inside, stem, variant) in enumerate(mix):
        name, folder = f"{stem}{variant}.safetensors", root / "out" / inside
        if (index := folder / f"{stem}.safetensors.index{variant}.json").exists():
            name = json.loads(index.read_text())["weight_map"]["w"]
        assert safetensors.torch.load_file(folder / name) == {"w": value}
