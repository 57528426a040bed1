import argparse
import ast
import io
import os
import re
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from treevault import Zero

LEAVES = 100_000 if os.environ.get("TREEVAULT_LONG") else 20_000


def focused(page):
    return page.locator(":focus")


def test_an_empty_vault_shows_a_first_save_that_works(page, server):
    page.goto(server.url)
    expect(page.get_by_role("heading", name="Save your first checkpoint")).to_be_visible()
    exec(page.locator("pre").first.inner_text(), namespace := {})
    namespace["vault"].close()
    page.reload()
    expect(page.get_by_role("link", name="demo")).to_be_visible()


def test_from_the_runs_to_the_values_of_a_leaf(page):
    page.goto("/")
    expect(page.get_by_role("row", name="gpt2")).to_contain_text(re.compile(r"3\.2 MB[\s\S]*75%"))
    page.get_by_role("link", name="gpt2", exact=True).click()
    curve = page.get_by_role("img", name="loss by step")
    expect(curve.locator("circle")).to_have_count(3)
    expect(curve.locator(".nonfinite")).to_have_text("step 2: NaN")
    page.get_by_role("link", name="warm").click()
    page.get_by_role("link", name="h.1.weight").click()
    leaf = page.get_by_role("region", name="Leaf")
    expect(leaf.get_by_role("img", name="Histogram from 2 to 128")).to_be_visible()
    expect(leaf.locator("tbody tr").nth(1).locator("td").first).to_have_text("18")
    leaf.get_by_label("Values at").fill("9")
    page.keyboard.press("Enter")
    expect(leaf.get_by_role("alert")).to_contain_text("outside an axis of size 8")
    leaf.get_by_label("Values at").fill("-1, ::-4")
    page.keyboard.press("Enter")
    expect(leaf.locator("td")).to_have_text(["128", "120"])
    page.reload()
    expect(leaf.get_by_role("heading")).to_have_text("['model']['h.1.weight']")
    with page.expect_download() as download:
        page.locator("#load").get_by_role("link", name="npz").click()
    arrays = np.load(io.BytesIO(Path(download.value.path()).read_bytes()))
    assert any(np.array_equal(array, np.arange(100_000.0)) for array in arrays.values())


def test_two_checkpoints_are_compared_by_layer(page):
    page.goto("/runs/gpt2")
    page.get_by_label("Step 0 as A").check()
    page.get_by_role("button", name="Compare A with B").click()
    expect(page.locator(".layers tr")).to_have_text([re.compile(r"h.1\s*300%"), "h.2600%"])
    widths = [bar.bounding_box()["width"] for bar in page.locator(".layers rect + rect").all()]
    assert widths[1] == pytest.approx(2 * widths[0], abs=1)
    page.get_by_label("Filter paths").fill("weight")
    page.get_by_label("Order").select_option("change")
    page.get_by_role("button", name="Apply").click()
    expect(page.locator("#changes a")).to_have_text([f"['model']['h.{n}.weight']" for n in (2, 1)])


def test_the_first_nan_leads_to_its_leaf(page):
    page.goto("/runs/gpt2")
    page.get_by_role("link", name="Find the first NaN").click()
    expect(page.get_by_role("heading")).to_contain_text("step 2")
    page.get_by_role("link", name="nu").click()
    expect(page.locator("#leaf td")).to_have_text(["1", "NaN"])
    expect(page.locator("#tree [aria-current]")).to_be_visible()


def test_the_tree_works_by_keyboard(page):
    page.goto("/runs/gpt2/0")
    press = page.keyboard.press
    press("Tab")
    expect(focused(page)).to_have_text("Skip to the content")
    for key in ("/", "ArrowDown", "ArrowLeft", "ArrowDown", *["ArrowRight"] * 3):
        press(key)
    expect(page.get_by_role("link", name="wte")).to_be_hidden()
    expect(page.get_by_role("link", name="nu")).to_be_visible()
    press("ArrowDown")
    press("Enter")
    expect(page.locator("#leaf h2")).to_have_text("['opt']['a']['b']['nu']")
    press("ArrowLeft")
    expect(focused(page)).to_contain_text("['b']")
    press("/")
    page.keyboard.type("MODEL h.2")
    expect(page.get_by_role("status")).to_have_text("1 leaf matches")
    press("ArrowDown")
    press("Enter")
    expect(page.locator("#leaf h2")).to_have_text("['model']['h.2.weight']")


def test_a_huge_tree_comes_a_page_at_a_time(page, served):
    served.save("huge", {"all": {f"w{n}": np.array([n]) for n in range(LEAVES)}})
    assert len(page.goto("/runs/huge/latest").body()) < 10_000
    page.get_by_text("['all']").click()
    expect(page.locator("#tree a")).to_have_count(200)
    page.get_by_role("button", name=f"Show more ({LEAVES - 200:,} left)").click()
    expect(focused(page)).to_contain_text("['w200']")
    expect(page.locator("#tree a")).to_have_count(400)
    page.get_by_label("Search paths").fill(f"w{LEAVES - 1}")
    page.locator("#matches a", has_text=f"w{LEAVES - 1}").click()
    expect(page.locator("#leaf td")).to_have_text(str(LEAVES - 1))


def test_an_overwritten_checkpoint_asks_for_a_reload(page, served):
    served.save("redone", {"old": np.ones(2)})
    page.goto("/runs/redone/0")
    served.save("redone", {"new": np.zeros(2)}, step=0, overwrite=True)
    page.get_by_role("link", name="old").click()
    expect(page.get_by_role("alert")).to_contain_text("overwritten; reload")


def test_markup_in_names_stays_text_and_the_snippet_still_loads(page, served):
    text = "\"'><img src=x onerror=alert(1)> {{7*7}} \\ %2F ?#é😀"
    for step in range(2):
        tree = {
            text: np.array([text, str(step)]),
            "n": argparse.Namespace(**{text: np.ones(1) + step}),
        }
        served.save(text, tree, metrics={text: step}, meta={text: [text, "\ud800"]}, tags=[text])

    def check():
        expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)> {{7*7}}")
        expect(page.locator("main img")).to_have_count(0)

    page.goto("/")
    check()
    for link in (text, "Changes at step 1"):
        page.get_by_role("link", name=link).click()
        check()
    page.locator("#changes a").first.click()
    expect(page.locator("#leaf td")).to_have_count(2)
    page.get_by_label("Search paths").fill("<img")
    expect(page.locator("#matches a")).to_have_count(2)
    check()
    page.locator("#load").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    snippet = page.evaluate("navigator.clipboard.readText()")
    assert ast.literal_eval(ast.parse(snippet).body[-1].value.args[0]) == f"{text}@1"
    exec(page.locator("#leaf pre").inner_text(), namespace := {"vault": served})
    assert namespace["leaf"].tolist() == [text, "1"]
    page.goto("/runs/gpt2/0?path=<img src=x onerror=alert(1)> {{7*7}}")
    check()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_in_both_schemes_and_fits_a_phone(page, scheme):
    def luminance(colour):
        channels = [int(n) / 255 for n in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return np.dot(linear, [0.2126, 0.7152, 0.0722]) + 0.05

    colours = """() => [...document.querySelectorAll("body :not(svg *, option)")]
        .filter((e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()))
        .map((e) => {
            let behind = e;
            while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
                behind = behind.parentElement;
            return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor];
        })"""
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": 390, "height": 800})
    for address in ("/", "/runs/gpt2", "/runs/gpt2/2", "/compare?a=gpt2@0&b=gpt2@2"):
        page.goto(address)
        pairs = [list(map(luminance, pair)) for pair in page.evaluate(colours)]
        assert min(max(pair) / min(pair) for pair in pairs) >= 4.5, address
        assert (pairs[0][0] > pairs[0][1]) == (scheme == "dark")
        assert page.evaluate("document.documentElement.scrollWidth") == 390, address


def test_every_kind_of_leaf_has_a_panel(page, served):
    tree = {
        "zero": (Zero(3, "float32"), "Zero float32[3]"),
        "empty": (np.zeros((0, 2)), "float64[0, 2]"),
        "nothing": ([], "builtins.list"),
        "0-d": (np.array(1.5, ">f2"), "1.5"),
        "extremes": (np.array([-1.7e308, 1.7e308]), "-1.7e+308"),
        "integers": (np.array([[[2**62 + 1, 0]]]), str(2**62 + 1)),
        "complex": (np.array([1j, 2]), "0+1j"),
        "flags": (np.array([True, False]), "True"),
        "dates": (np.array(["2020-02"], "M8[M]"), "2020-02"),
        "records": (np.ones(1, [("x", "u1")]), "01"),
        "bytes": (b"a" * 100_000, "97"),
        "huge": (10**5000, "0x"),
        "surrogate": ("\ud800", r"'\ud800'"),
    }
    served.save("kinds", {name: leaf for name, (leaf, _) in tree.items()})
    page.goto("/runs/kinds/0")
    for name, (_, shown) in tree.items():
        page.get_by_role("link", name=f"['{name}']").click()
        expect(page.locator("#leaf h2")).to_have_text(f"['{name}']")
        expect(page.locator("#leaf")).to_contain_text(shown)
