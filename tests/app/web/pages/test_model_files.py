import html
import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect
from safetensors.numpy import load

import treevault
from tests.app.web.conftest import TOKEN
from treevault_app.web.snippets import _loader


def snippets(text):
    return list(map(html.unescape, re.findall("<pre><code>(.*?)</code>", text, re.DOTALL)))


def run_in_shell(script, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "no_proxy": "*"}
    subprocess.run(["bash", "-ec", script], check=True, cwd=folder, env=environment)


def run_in_python(script):
    exec(script, namespace := {})
    namespace["vault"].close()
    return namespace


def download(page, link):
    with page.expect_download() as started:
        link.click()
    return Path(started.value.path()).read_bytes()


@pytest.mark.slow
def test_the_archive_and_both_snippets_give_the_model(page, served, tmp_path, monkeypatch):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16))
    model.config.architectures = ["GPT2LMHeadModel"]
    files = {"config.json": model.config.to_json_string().encode(), "extra/é.txt": b"kept"}
    served.save("-my llm v1.5", {"model": model.state_dict(), "step": 3}, files=files)
    page.goto("runs/-my llm v1.5/0")
    card = page.get_by_role("region", name="Model folder")
    archive = download(page, card.get_by_role("link", name="Download the folder"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        opened.extractall(tmp_path / "unpacked", filter="data")
    export, from_pretrained = card.locator("code").all_inner_texts()
    monkeypatch.setenv("TREEVAULT_TOKEN", TOKEN)
    run_in_shell(export, tmp_path)
    folders = tmp_path / "unpacked/_my_llm_v1.5-0", tmp_path / "_my_llm_v1.5-0"
    assert [(folder / "extra/é.txt").read_text() for folder in folders] == ["kept"] * 2
    loaded = [
        *map(GPT2LMHeadModel.from_pretrained, folders),
        run_in_python(from_pretrained)["model"],
    ]
    for each in loaded:
        torch.testing.assert_close(each.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_tree_with_two_models_offers_the_folder_of_the_chosen_one(page, served):
    tree = {"student": {"w": np.zeros(2)}, "teacher": {"w": np.ones(2)}}
    served.save("distilled", tree, files={"config.json": b"{}"})
    page.goto("runs/distilled/0")
    expect(page.get_by_label("Model folder")).to_contain_text("choose the subtree")
    page.locator("summary", has_text="teacher").click()
    archive = download(page, page.get_by_role("link", name="Download the folder"))
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        weights = load(opened.extractfile("distilled-0/model.safetensors").read())
    assert weights["w"].tolist() == [1, 1]


def test_a_subtree_downloads_in_the_formats_that_fit_it(page, served):
    tree = {"net": {"w": np.ones(2)}, "vocab": {"words": np.array(["a"])}, "args": {"lr": 1}}
    served.save("mixed", tree)
    page.goto("runs/mixed/0")
    links = page.locator("#leaf .downloads a")
    expect(page.locator("#load .downloads a")).to_have_text(["npz", "msgpack", "json"])
    for key, formats in {"args": [], "vocab": ["npz"], "net": ["safetensors", "npz"]}.items():
        page.locator("summary", has_text=key).click()
        expect(links).to_have_text([*formats, "msgpack", "json"])
    page.reload()
    assert list(load(download(page, links.first))) == ["w"]


def test_a_small_text_file_is_read_on_the_page(page, served):
    files = {"README.md": "\ufeff<b>né</b>".encode(), "a.bin": b"\0\1", "long.txt": b"a" * 300_000}
    served.save("described", 0, files=files)
    page.goto("runs/described/0")
    for name in ("a.bin", "long.txt"):
        page.get_by_role("link", name=name).click()
        expect(page.locator("#leaf h2")).to_have_text(name)
        expect(page.locator("#leaf")).to_contain_text("Only text files")
    page.get_by_role("link", name="README.md").click()
    page.reload()
    expect(page.locator("#leaf pre")).to_have_text("<b>né</b>")


@pytest.mark.slow
def test_the_load_snippet_runs_without_the_classes_of_the_jax_guide(http, served, monkeypatch):
    import equinox as eqx
    import jax
    import optax
    from flax import linen, nnx
    from flax.training.train_state import TrainState

    class Own(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 8, rngs=nnx.Rngs(0))

    key, adam, net, module = jax.random.key(0), optax.adam(1e-2), linen.Dense(8), Own()
    mlp = eqx.nn.MLP(4, 1, width_size=8, depth=1, key=key)
    params = net.init(key, np.ones((1, 4)))
    trees = {
        "linen": (TrainState.create(apply_fn=net.apply, params=params, tx=adam), key),
        "nnx": {"model": module, "opt": nnx.Optimizer(module, adam, wrt=nnx.Param)},
        "equinox": (mlp, adam.init(eqx.filter(mlp, eqx.is_array))),
    }
    monkeypatch.setenv("TREEVAULT_TOKEN", TOKEN)
    for run, tree in trees.items():
        served.save(run, tree)
        [snippet] = snippets(http.get(f"runs/{run}/0").text)
        assert len(run_in_python(snippet)["tree"]) == 2


@pytest.mark.slow
def test_the_snippets_of_an_empty_vault_run_in_any_order(server, tmp_path):
    python, file, curl = snippets(httpx.get(server.url, trust_env=False, timeout=60).text)
    run_in_shell(f"{curl} -fsS\n{file}", tmp_path)
    run_in_python(python)
    run_in_shell(f"{curl} -fsS", tmp_path)
    with treevault.open(server.url) as vault:
        assert [each.nbytes for each in vault.checkpoints("demo")] == [8, 32, 64 * 64 * 8, 8]


@pytest.mark.parametrize(
    ("names", "config", "loader"),
    [
        (["adapter_config.json"], {"task_type": "SEQ_CLS"}, "peft.AutoPeftModelForSequenceClass"),
        (["modules.json"], {"architectures": ["BertModel"]}, "sentence_transformers.Sentence"),
        ([], {"_diffusers_version": "1", "_class_name": "UNet2DModel"}, "diffusers.UNet2DModel."),
        ([], {"architectures": ["x; import os"], "model_type": "gpt2"}, "transformers.AutoModel."),
        ([], {"architectures": ["Mine"], "auto_map": {}}, "None"),
        ([], {}, "None"),
    ],
)
def test_the_files_choose_the_library_that_loads_them(names, config, loader):
    assert str(_loader(names, config)).startswith(loader)


@pytest.mark.slow
def test_the_api_page_shows_and_downloads_every_digit(tab, served):
    served.save("seeded", {"seed": 2**62 + 1, "rate": 1.0, "text": 'a,{"b":[]'})
    tab.goto("docs")
    load = tab.locator("#operations-checkpoints-load")
    load.locator(".opblock-summary-control").click()
    load.get_by_role("button", name="Try it out").click()
    load.get_by_placeholder("run", exact=True).fill("seeded")
    load.get_by_placeholder("at", exact=True).fill("0")
    load.get_by_role("button", name="Execute").click()
    reply = load.locator(".live-responses-table")
    expect(reply).to_contain_text(str(2**62 + 1))
    text = download(tab, reply.get_by_role("button", name="Download")).decode()
    assert str(2**62 + 1) in text and '"rate": 1.0' in text and r'"a,{\"b\":[]"' in text
