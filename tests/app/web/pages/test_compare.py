import html
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from treevault.analysis import Layer
from treevault_app.web.pages.compare import layer_charts


def test_two_checkpoints_are_compared_by_layer(page):
    page.goto("runs/gpt2")
    page.get_by_label("Step 0 as A").check()
    page.get_by_role("button", name="Compare A with B").click()
    expect(page.locator(".layers tr")).to_have_text(["model.h.2 600%", "model.h.1 300%"])
    widths = [bar.bounding_box()["width"] for bar in page.locator(".layers rect + rect").all()]
    assert widths[0] == pytest.approx(2 * widths[1], abs=1)
    page.get_by_label("Filter paths").fill("weight")
    expect(page.locator("#changes a")).to_have_count(2)
    page.get_by_label("Order").select_option("change")
    expect(page.locator("#changes a")).to_have_text([f"['model']['h.{n}.weight']" for n in (2, 1)])
    page.get_by_role("link", name="model.h.1").click()
    expect(page.locator("#changes a")).to_have_text(["['model']['h.1.weight']"])


def test_of_32_layers_the_largest_mover_is_in_view(page, served):
    for step in range(2):
        moved = [1 + step * (0.5 if n == 29 else 0.01) for n in range(32)]
        served.save("deep", {f"h.{n}.w": np.full(2, value) for n, value in enumerate(moved)})
    page.goto("compare?a=deep@0&b=deep@1")
    expect(page.get_by_role("row", name="h.29 50%")).to_be_in_viewport()
    expect(page.locator(".columns rect")).to_have_count(32)


def test_a_mistyped_ref_keeps_the_form_and_an_untrimmed_one_works(page):
    page.goto("compare?a=gtp2@0&b=+gpt2@1%09")
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'gpt2'?")
    page.get_by_label("From", exact=True).fill("gpt2@0 ")
    page.keyboard.press("Enter")
    expect(page).to_have_title(re.compile("gpt2@0 to gpt2@1"))


def test_a_long_diff_is_paged(http, served):
    for step in range(2):
        served.save("wide", [step] * 130)
    first = http.get("compare?a=wide@0&b=wide@1").text
    second = http.get(html.unescape(re.search(r'"page-next" href="/vault(.*?)"', first)[1])).text
    assert [text.count("0 → 1") for text in (first, second)] == [100, 30]


def test_the_next_page_is_of_the_same_pair_after_another_save(page, served):
    for step in range(2):
        served.save("moving", [step] * 130)
    page.goto("compare?a=moving@0&b=moving")
    served.save("moving", [7] * 130)
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#changes td:last-child")).to_have_text(["0 → 1"] * 30)
    served.save("moving", [8] * 130, step=1, overwrite=True)
    page.get_by_label("Filter paths").fill("1")
    expect(page.get_by_role("alert")).to_contain_text("moving@1 is another checkpoint")
    expect(page.get_by_role("alert")).to_be_in_viewport()


def test_a_base_model_is_lined_up_with_its_fine_tune(page, served):
    base = {f"h.{n}.{name}": np.ones(2) for n in range(2) for name in ("weight", "bias")}
    tuned = {name: array * (1 + 0.5 * name.startswith("h.1")) for name, array in base.items()}
    served.save("base", base | {"lm_head": np.ones(2)})
    served.save("tuned", {"model.safetensors": tuned, "optimizer.pt": {"state": [np.ones(2)]}})
    page.goto("compare?a=base&b=tuned")
    page.get_by_role("link", name="Compare those").click()
    expect(page.get_by_label("Subtree of B")).to_have_value("['model.safetensors']")
    expect(page.locator(".layers tr")).to_have_text(["model.safetensors.h.1 50%"])
    page.get_by_label("Filter paths").fill("model.safetensors.h.1")
    expect(page.locator("#changes a")).to_have_count(2)
    page.get_by_label("Filter paths").fill("lm_head")
    page.get_by_role("link", name="lm_head").click()
    expect(page.locator("#leaf td")).to_have_text(["1", "1"])


def test_checkpoints_that_differ_only_in_a_file_are_not_called_the_same(page, served):
    for text in (b"old", b"new"):
        served.save("configured", 1, files={"config.json": text})
    page.goto("compare?a=configured@0&b=configured@1")
    expect(page.locator(".nothing")).to_contain_text("Only files differ")
    page.get_by_role("link", name="config.json changed").click()
    expect(page.locator("#leaf pre")).to_have_text("new")


def test_each_part_has_its_own_scale_and_optimizers_come_last():
    moves = [("opt", 9), ("opt", np.nan), ("m", 0.1), ("m", 0.4), ("m", 0), ("still", 0)]
    layers = [
        Layer(str(n), part, 1, bool(by), by, part == "opt") for n, (part, by) in enumerate(moves)
    ]
    lengths = [
        (chart.part, [(layer.name, chart.length(layer)) for layer in chart.ranked])
        for chart in layer_charts(layers)
    ]
    assert lengths == [("m", [("3", 100), ("2", 25)]), ("opt", [("1", 100), ("0", 100)])]


def test_the_five_parts_of_a_gan_get_a_chart_each():
    parts = ["opt_g", "g", "d", "opt_d", "g_ema"]
    layers = [Layer(f"{p}.{n}", p, 1, 1, 0.5, "opt" in p) for p in parts for n in range(2)]
    assert [chart.part for chart in layer_charts(layers)] == ["g", "d", "g_ema", "opt_g", "opt_d"]
