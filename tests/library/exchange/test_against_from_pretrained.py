"""A loop's checkpoint goes out as a folder that loads like the model's own `save_pretrained`."""

import copy
import random

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune

from treevault.attrs import track
from treevault.exchange.folder import folder_of
from treevault.transfer.reader import Reader
from treevault_schemas.errors import Unsupported
from treevault_schemas.runs.refs import Ref

TOKENS = torch.arange(1, 9)[None]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 32}
WIDE = {**SIZES, "intermediate_size": 24}
FAMILIES = {
    "LlamaForCausalLM": (WIDE, ["v_proj"]),
    "Qwen2Model": (WIDE | {"num_key_value_heads": 2}, ["v_proj"]),
    "GPT2LMHeadModel": (SIZES | {"n_positions": 8}, ["c_attn"]),
    "BertForSequenceClassification": (WIDE, ["value"]),
    "T5EncoderModel": (SIZES | {"d_ff": 8}, ["v"]),
}


def attribute(name):
    return lambda model: nn.ModuleDict({name: model})


WRAPPERS = {
    "plain": lambda model: model,
    "parallel": nn.DataParallel,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "checkpointed": lambda model: attribute("net")(checkpoint_wrapper(model)),
    "compiled": attribute("_orig_mod"),
    "self.net": attribute("net"),
    "self.model": attribute("model"),
    "nested": lambda model: nn.DataParallel(attribute("task")(attribute("encoder")(model))),
}
ADAPTERS = {
    "lora": {},
    "dora": {"use_dora": True},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only"},
}


def base(family="LlamaForCausalLM", dtype=torch.float32):
    torch.manual_seed(0)
    cls = getattr(transformers, family)
    return cls(cls.config_class(**FAMILIES[family][0])).to(dtype).eval()


def trained(model):
    for weight in model.parameters():
        weight.data += 0.2 * torch.randn_like(weight) * weight.requires_grad
    return model


def assert_same_model(folder, other, cls):
    got, wanted = (cls.from_pretrained(each).state_dict() for each in (folder, other))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_wrapped_model(local, tmp_path, family, wrapper):
    choose = random.Random(family + wrapper).choice
    model = base(family, choose([torch.float32, torch.bfloat16]))
    model.save_pretrained(tmp_path / "base", max_shard_size=choose(["1GB", "2KB"]))
    files = choose([tmp_path / "base", {"config.json": tmp_path / "base/config.json"}])
    trained(model.to(choose([torch.float32, torch.float16]))).save_pretrained(tmp_path / "theirs")
    local.save("run", {"model": track(WRAPPERS[wrapper](model)), "step": 1}, files=files)
    local.export("run", tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "theirs", type(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_a_model_with_an_adapter(local, tmp_path, seed):
    choose = random.Random(seed).choice
    family, way = choose([*FAMILIES]), ["track", "peft", "added", "added peft", "merged"][seed % 5]
    options = {"r": 2, "target_modules": FAMILIES[family][1], **choose([*ADAPTERS.values()])}
    if family.startswith("Bert") and options.get("bias") != "all":
        options["modules_to_save"] = ["classifier"]
    elif family.startswith("Llama") and choose([True, False]):
        options["target_modules"] = ["q_proj", "embed_tokens"]
    config, model = peft.LoraConfig(**options), base(family)
    model.config.save_pretrained(tmp_path / "files")
    if way.startswith("added"):
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    config.save_pretrained(tmp_path / "files")
    model = trained(model).merge_and_unload() if way == "merged" else trained(model)
    model.save_pretrained(tmp_path / "theirs")
    wrap = WRAPPERS[choose(["plain", "parallel"] if way == "added" else [*WRAPPERS])]
    state = peft.get_peft_model_state_dict(model) if way.endswith("peft") else track(wrap(model))
    local.export(local.save("run", {"model": state}, files=tmp_path / "files"), tmp_path / "out")
    if way == "merged":
        assert not list(tmp_path.glob("out/adapter*"))
        assert_same_model(tmp_path / "out", tmp_path / "theirs", type(model))
        return
    files = (tmp_path / side / "adapter_model.safetensors" for side in ("out", "theirs"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


def test_each_adapter_goes_to_its_own_folder(local, tmp_path):
    model = peft.get_peft_model(base(), peft.IA3Config(target_modules=["v_proj"]))
    model.add_adapter("second", peft.IA3Config(target_modules=["k_proj"]))
    model.save_pretrained(tmp_path / "files")
    trained(model.requires_grad_()).save_pretrained(tmp_path / "theirs")
    local.export(local.save("run", track(model), files=tmp_path / "files"), tmp_path / "out")
    for name in ("adapter_model.safetensors", "second/adapter_model.safetensors"):
        files = (tmp_path / side / name for side in ("out", "theirs"))
        torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoHaConfig(r=2, target_modules=["v_proj"]),
        peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=[1]),
    ],
    ids=["loha", "prefix", "tokens"],
)
def test_the_advice_for_other_kinds_of_adapter_works(local, tmp_path, config):
    model = trained(peft.get_peft_model(base(), config))
    model.save_pretrained(tmp_path / "theirs")
    files = {"adapter_config.json": tmp_path / "theirs/adapter_config.json"}
    with pytest.raises(Unsupported, match="get_peft_model_state_dict"):
        local.export(local.save("run", track(model), files=files), tmp_path / "out")
    state = peft.get_peft_model_state_dict(model)
    local.export(local.save("run", state, files=files), tmp_path / "out")
    files = (tmp_path / side / "adapter_model.safetensors" for side in ("out", "theirs"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


def test_a_module_with_more_than_the_model_is_refused_with_a_path_that_works(local, tmp_path):
    model = trained(base())
    model.save_pretrained(tmp_path / "theirs")
    files = {"config.json": tmp_path / "theirs/config.json"}
    outer = nn.ModuleDict({"student": model, "teacher": base()})
    local.save("run", {"state_dict": track(outer)}, files=files)
    with pytest.raises(Unsupported, match=r"path=\['state_dict'\]\['student'\] or"):
        local.export("run", tmp_path / "out")
    for path in ("['state_dict']['student']", "state_dict.student"):
        local.export("run", tmp_path / "out", path=path, overwrite=True)
        assert_same_model(tmp_path / "out", tmp_path / "theirs", type(model))


@pytest.mark.parametrize(
    ("names", "kind", "cause"),
    [
        (["tok_embeddings.weight", "output.weight"], "llama", "would not find"),
        (["net.tok.weight", "net.out.weight"], "newer", "whether 'net'"),
        (["model.model.tok.weight", "model.lm_head.weight"], "newer", "whether 'model'"),
        (["model.tok.weight", "lm_head.weight"], "newer", None),
    ],
)
def test_names_that_are_not_the_familys(local, tmp_path, names, kind, cause):
    config = b'{"model_type": "%s"}' % kind.encode()
    local.save("run", dict.fromkeys(names, torch.ones(1)), files={"config.json": config})
    if cause is None:
        local.export("run", tmp_path / "out")
        assert sorted(safetensors.torch.load_file(tmp_path / "out/model.safetensors")) == sorted(
            names
        )
    else:
        with pytest.raises(Unsupported, match=cause):
            local.export("run", tmp_path / "out")


def as_a_server_would(vault, run):
    with Reader(vault.store, Ref(run)) as reader:
        return folder_of(reader)


def mlp(model):
    return model.model.layers[0].mlp


def in_sequential(parent, name):
    setattr(parent, name, nn.Sequential(getattr(parent, name)))


SURGERY = {
    "pruned": lambda model: prune.identity(mlp(model).up_proj, "weight"),
    "weight norm": lambda model: parametrizations.weight_norm(mlp(model).up_proj),
    "wrapped head": lambda model: in_sequential(model, "lm_head"),
    "wrapped block": lambda model: in_sequential(model.model.layers[0], "mlp"),
    "more layers": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
    "fewer layers": lambda model: setattr(model.config, "num_hidden_layers", 2),
    "vocabulary": lambda model: setattr(model.config, "vocab_size", 30),
    "dequantized": lambda model: setattr(model.config, "quantization_config", {"bits": 4}),
    "no head": lambda model: delattr(model, "lm_head"),
}
SUBTLE_SURGERY = {
    "no norm": lambda model: delattr(model.model, "norm"),
    "value head": lambda model: model.add_module("value", nn.Linear(16, 1)),
    "width": lambda model: setattr(model.config, "intermediate_size", 20),
    "biases": lambda model: setattr(model.config, "mlp_bias", True),
}


@pytest.mark.parametrize("change", SURGERY | SUBTLE_SURGERY)
def test_weights_that_would_be_ignored_or_made_random_are_refused(local, tmp_path, change):
    model = base()
    model.config.architectures = ["LlamaForCausalLM"]
    (SURGERY | SUBTLE_SURGERY)[change](model)
    local.save("run", track(model), files={"config.json": model.config.to_json_string().encode()})
    with pytest.raises(Unsupported, match="differ from the model of config"):
        local.export("run", tmp_path / "out")
    if change in SURGERY:
        with pytest.raises(Unsupported, match="differ from the model of config"):
            as_a_server_would(local, "run")


@pytest.mark.parametrize("absent", [None, "experts.1.w1"])
def test_names_that_the_loader_converts_are_its_own(local, tmp_path, absent):
    config = transformers.MixtralConfig(**WIDE, num_key_value_heads=2, num_local_experts=2)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "theirs")
    state = safetensors.torch.load_file(tmp_path / "theirs/model.safetensors")
    state = {name: tensor for name, tensor in state.items() if f".{absent}." not in name}
    local.save("run", state, files={"config.json": tmp_path / "theirs/config.json"})
    if absent:
        with pytest.raises(Unsupported, match="experts"):
            local.export("run", tmp_path / "out")
    else:
        local.export("run", tmp_path / "out")
        assert_same_model(tmp_path / "out", tmp_path / "theirs", transformers.MixtralForCausalLM)


@pytest.mark.parametrize(
    ("family", "named", "written"),
    [
        ("Qwen2Model", "Qwen2ForCausalLM", None),
        ("Qwen2Model", "Qwen2ForSequenceClassification", "Qwen2Model"),
        ("GPT2LMHeadModel", "GPT2Model", "GPT2LMHeadModel"),
        ("GPT2LMHeadModel", "OwnModel", "OwnModel"),
    ],
)
def test_a_config_that_names_another_class(local, tmp_path, family, named, written):
    model = base(family)
    model.config.architectures = [named]
    local.save("run", track(model), files={"config.json": model.config.to_json_string().encode()})
    if written is None:
        with pytest.raises(Unsupported, match=r"lm_head\.weight"):
            local.export("run", tmp_path / "out")
    else:
        seed = torch.get_rng_state()
        local.export("run", tmp_path / "out")
        assert torch.equal(torch.get_rng_state(), seed)
        assert transformers.AutoConfig.from_pretrained(tmp_path / "out").architectures == [written]


@pytest.mark.parametrize(
    "stale",
    [
        {"target_modules": ["q_proj"]},
        {"target_modules": ".*q_proj"},
        {"layers_to_transform": [1]},
        {"target_modules": ["q_proj", "k_proj", "v_proj"]},
        {"r": 4},
        {"use_dora": True},
        {"modules_to_save": None},
        {"modules_to_save": ["norm", "lm_head"]},
    ],
    ids=str,
)
def test_the_config_of_another_adapter_is_refused(local, tmp_path, stale):
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"]}
    model = peft.get_peft_model(base(), peft.LoraConfig(**options))
    peft.LoraConfig(**options | stale).save_pretrained(tmp_path / "files")
    # Only the whole model shows which modules the base has, and which were trained whole.
    needs_base = "modules_to_save" in stale or "k_proj" in stale.get("target_modules", ())
    for state in [track(model), peft.get_peft_model_state_dict(model)][: 1 if needs_base else 2]:
        with pytest.raises(Unsupported, match="differs from its adapter_config"):
            local.export(local.save("run", state, files=tmp_path / "files"), tmp_path / "out")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tokens", [32, 40])
def test_an_adapter_takes_resized_embeddings_along(local, tmp_path, tokens):
    base().save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(tokens, mean_resizing=False)
    model = trained(peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"])))
    model.save_pretrained(tmp_path / "theirs")
    files = {"adapter_config.json": tmp_path / "theirs/adapter_config.json"}
    local.export(local.save("run", track(model), files=files), tmp_path / "out")
    files = (tmp_path / side / "adapter_model.safetensors" for side in ("out", "theirs"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)
    served = as_a_server_would(local, "run")["adapter_model.safetensors"]
    assert b"embed_tokens" in b"".join(served)  # A server cannot look at the base.


@pytest.mark.parametrize("source", ["in", "in/model.safetensors"])
def test_imported_weights_that_their_library_did_not_write(local, tmp_path, source):
    model = base()
    model.save_pretrained(tmp_path / "theirs")
    (tmp_path / "in").mkdir()
    torch.save({"step": 0}, tmp_path / "in/random_states_0.pkl")
    state = nn.DataParallel(model).state_dict()
    safetensors.torch.save_file(state, tmp_path / "in/model.safetensors", {"format": "pt"})
    files = {"config.json": tmp_path / "theirs/config.json"}
    local.export(local.import_file(tmp_path / source, "run", files=files), tmp_path / "out")
    assert_same_model(tmp_path / "out", tmp_path / "theirs", type(model))
    if source == "in":
        local.export("run", tmp_path / "resume", optimizer=True)
        assert safetensors.torch.load_file(tmp_path / "resume/model.safetensors").keys() == {*state}


def test_no_other_copy_of_the_base_goes_out(local, tmp_path, caplog):
    model = base()
    stale = ["consolidated.safetensors", "onnx/model.onnx", "original/a.pth", "tf_model.h5"]
    kept = {"config.json": model.config.to_json_string().encode(), "value_head.safetensors": b"x"}
    files = dict.fromkeys(stale, b"x") | kept | {"pruned.ckpt": bytes(9000)}
    local.save("run", track(model), files=files)
    with pytest.raises(Unsupported, match=r"whether the file pruned\.ckpt"):
        local.export("run", tmp_path / "out")
    local.export("run", tmp_path / "out", exclude_files="*.ckpt")
    assert {file.name for file in tmp_path.glob("out/*")} == {*kept, "model.safetensors"}
    assert all(name in caplog.text for name in stale)


@pytest.mark.parametrize("narrow", ["lm_head", "model.embed_tokens"])
@pytest.mark.parametrize("named", [True, False])
def test_weights_of_two_dtypes_are_not_rounded(local, tmp_path, narrow, named):
    model = trained(base())
    config = copy.deepcopy(model.config)
    config.dtype = "bfloat16" if named else None
    model.get_submodule(narrow).bfloat16()
    local.save("run", track(model), files={"config.json": config.to_json_string().encode()})
    local.export("run", tmp_path / "out")
    got = type(model).from_pretrained(tmp_path / "out").state_dict()
    torch.testing.assert_close(got, model.float().state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_average_of_folders_is_the_average_of_their_models(local, tmp_path, family):
    models = [base(family), trained(base(family))]
    for step, model in enumerate(models):
        model.save_pretrained(tmp_path / str(step), max_shard_size=["1GB", "2KB"][step])
        model.save_pretrained(tmp_path / str(step), variant="ema")
        local.import_file(tmp_path / str(step), "parts")
    local.export(local.average(["parts@0", "parts@1"], "soup"), tmp_path / "out")
    one, other = (model.state_dict() for model in models)
    for variant in (None, "ema"):
        got = type(model).from_pretrained(tmp_path / "out", variant=variant).state_dict()
        torch.testing.assert_close(got, {name: (one[name] + other[name]) / 2 for name in one})


@pytest.mark.slow
def test_a_tuned_part_of_a_diffusers_pipeline(local, tmp_path):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, **blocks)
    for variant in (None, "fp16"):
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "base", variant=variant)
    meta = {"weights_file": "unet/diffusion_pytorch_model.safetensors"}
    local.save("run", track(attribute("net")(trained(unet))), files=tmp_path / "base", meta=meta)
    local.export("run", tmp_path / "out")
    got = DDPMPipeline.from_pretrained(tmp_path / "out").unet.state_dict()
    torch.testing.assert_close(got, unet.state_dict(), rtol=0, atol=0)
    assert not list(tmp_path.glob("out/unet/*fp16*"))
    del unet.conv_out
    local.save("run", track(unet), files=tmp_path / "base", meta=meta)
    with pytest.raises(Unsupported, match=r"conv_out\.bias +absent"):
        local.export("run", tmp_path / "other")
