"""Each library's folder goes in and out, and its own `from_pretrained` gives equal outputs."""

import copy

import pytest
import safetensors.torch
import torch

pytestmark = pytest.mark.slow
TOKENS = torch.arange(8)[None]


def through(vault, folder, tmp_path):
    vault.import_file(folder, "run")
    vault.export("run", tmp_path / "out")
    return str(tmp_path / "out")


def download(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "model.safetensors"]
    return snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*/*", "onnx/*"])


def test_a_language_model_from_the_hub(local, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    original = download("distilbert/distilgpt2")
    outputs = [
        AutoModelForCausalLM.from_pretrained(folder)(
            **AutoTokenizer.from_pretrained(folder)("A model is a folder", return_tensors="pt")
        ).logits
        for folder in (original, through(local, original, tmp_path))
    ]
    assert torch.equal(*outputs)


def test_a_sentence_transformer_from_the_hub_with_a_pickled_dense_layer(local, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    model = SentenceTransformer(download("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    model.append(Dense(384, 8)).save(str(tmp_path / "in"), safe_serialization=False)
    assert list(tmp_path.glob("in/*_Dense/pytorch_model.bin"))
    loaded = SentenceTransformer(through(local, tmp_path / "in", tmp_path), device="cpu")
    assert (loaded.encode("A model is a folder") == model.encode("A model is a folder")).all()
    assert "embeddings.word_embeddings.weight" in local.load("run")


def test_a_sentence_transformer_from_a_loop_goes_out_module_by_module(local, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    model = SentenceTransformer(download("sentence-transformers/all-MiniLM-L6-v2"), device="cpu")
    model.append(Dense(384, 8)).save(str(tmp_path / "base"))
    for parameter in model.parameters():
        parameter.data.mul_(1.01)
    local.save("run", {"model": model.state_dict(), "step": 1}, files=tmp_path / "base")
    local.export("run", tmp_path / "out")
    loaded = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert (loaded.encode("A model is a folder") == model.encode("A model is a folder")).all()


def test_a_timm_folder_from_the_hub_comes_back_as_it_was(local, tmp_path):
    original = download("timm/resnet18.a1_in1k")
    out = through(local, original, tmp_path)
    tensors = [safetensors.torch.load_file(f"{f}/model.safetensors") for f in (original, out)]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)
    assert b'"architecture": "resnet18"' in (tmp_path / "out/config.json").read_bytes()


@pytest.mark.parametrize("way", ["safetensors", "pickle", "loop"])
def test_peft_adapters(local, tmp_path, way):
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    def base():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        return LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))

    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base(), config).eval()
    model.add_adapter("second", config)
    if way == "loop":
        config.save_pretrained(tmp_path / "in")
        tree = {"model": peft.get_peft_model_state_dict(model), "step": 1}
        local.export(local.save("run", tree, files=tmp_path / "in").ref, tmp_path / "out")
    else:
        model.save_pretrained(tmp_path / "in", safe_serialization=way == "safetensors")
        through(local, tmp_path / "in", tmp_path)
    for name, folder in [("default", "out"), ("second", "out/second")][: 1 + (way != "loop")]:
        model.set_adapter(name)
        loaded = peft.PeftModel.from_pretrained(base(), tmp_path / folder)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
        assert not torch.equal(loaded(TOKENS).logits, base()(TOKENS).logits)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}, {"max_shard_size": "20KB"}])
def test_a_diffusers_pipeline_with_a_variant(local, tmp_path, options):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    def pipeline():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
        unet = UNet2DModel(4, block_out_channels=[8], norm_num_groups=2, **blocks)
        return DDPMPipeline(unet, DDPMScheduler())

    def draw(pipeline):
        # Mapped weights lie at other alignments, where the CPU's kernels round otherwise.
        pipeline.unet = copy.deepcopy(pipeline.unet)
        return pipeline(1, torch.manual_seed(0), num_inference_steps=2, output_type="np").images

    variants = {None: pipeline(), "ema": pipeline()}
    for variant, made in variants.items():
        made.save_pretrained(tmp_path / "in", variant=variant, **options)
    out = through(local, tmp_path / "in", tmp_path)
    for variant, made in variants.items():
        assert (draw(DDPMPipeline.from_pretrained(out, variant=variant)) == draw(made)).all()
    local.export(local.import_file(tmp_path / "in/unet", "unet").ref, tmp_path / "unet")
    alone = DDPMPipeline(UNet2DModel.from_pretrained(tmp_path / "unet"), DDPMScheduler())
    assert (draw(alone) == draw(variants[None])).all()
