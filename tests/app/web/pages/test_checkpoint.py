import io
import os
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

from treevault import Zero

LEAVES = 100_000 if os.environ.get("TREEVAULT_LONG") else 5000


def focused(page):
    return page.locator(":focus")


def test_from_a_tag_to_the_values_of_a_leaf(page):
    page.goto("runs/gpt2")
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
    leaf.get_by_label("Values at").fill("3:3")
    page.keyboard.press("Enter")
    expect(leaf.get_by_role("status")).to_have_text("This slice holds no values.")
    page.reload()
    expect(leaf.get_by_role("heading")).to_have_text("['model']['h.1.weight']")
    with page.expect_download() as download:
        page.locator("#load").get_by_role("link", name="npz").click()
    arrays = np.load(io.BytesIO(Path(download.value.path()).read_bytes()))
    assert any(np.array_equal(array, np.arange(100_000.0)) for array in arrays.values())


def test_the_tree_works_by_keyboard(page):
    page.goto("runs/gpt2/0")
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
    press("Enter")
    expect(page.locator("#leaf h2")).to_have_text("['model']['h.2.weight']")
    press("Tab")
    expect(focused(page)).to_have_id("leaf")
    press("Shift+Tab")
    expect(focused(page)).to_contain_text("h.2.weight")
    press("Shift+Tab")
    expect(focused(page)).to_have_id("search")


@pytest.mark.slow
def test_a_huge_tree_comes_a_page_at_a_time(page, served):
    served.save("huge", {"all": {f"w{n}": np.array([n]) for n in range(LEAVES)}})
    assert len(page.goto("runs/huge/latest").body()) < 10_000
    page.get_by_text("['all']").click()
    expect(page.locator("#tree a")).to_have_count(200)
    more = page.get_by_role("button", name=f"Show more ({LEAVES - 200:,} left)")
    page.route("**/children?*", lambda route: route.abort(), times=1)
    more.click()
    expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
    more.click()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(focused(page)).to_contain_text("['w200']")
    expect(page.locator("#tree a")).to_have_count(400)
    page.get_by_label("Search paths").fill("w1")
    page.locator("#matches a").last.scroll_into_view_if_needed()
    page.get_by_label("Search paths").fill("w2")
    expect(page.locator("#matches a", has_text="['w2']")).to_be_in_viewport()
    page.get_by_label("Search paths").fill(f"w{LEAVES - 1}")
    page.locator("#matches a", has_text=f"w{LEAVES - 1}").click()
    expect(page.locator("#leaf td")).to_have_text(str(LEAVES - 1))

    page.goto('runs/huge/0?path=["all"]["w450"]')
    expect(page.locator("#leaf td")).to_have_text("450")
    expect(page.locator("#tree [aria-current]")).to_be_in_viewport()
    for left in (400, 200):
        page.get_by_role("button", name=f"Show earlier ({left} left)").click()
    expect(page.locator("#tree a .key")).to_have_text([f"['w{n}']" for n in range(600)])


def test_an_overwritten_checkpoint_asks_for_a_reload(page, served):
    served.save("redone", {"old": np.ones(2)})
    page.goto("runs/redone/0")
    served.save("redone", {"new": np.zeros(2)}, step=0, overwrite=True)
    page.get_by_role("link", name="old").click()
    expect(page.get_by_role("alert")).to_contain_text("has changed since this page was opened")
    with page.expect_response("**/v1/**") as download:
        page.locator("#load").get_by_role("link", name="npz").click()
    assert download.value.status == 409


def test_a_leaf_and_a_file_download_under_their_own_names(page, served):
    served.save("named", {"a": np.arange(3.0)}, files={"sub dir/50%.txt": b"text"})
    page.goto("runs/named/0?path=['a']")
    saved = {}
    for link in ("npy", "msgpack", "json", "Download the file"):
        if link == "Download the file":
            page.get_by_role("link", name="50%.txt").click()
        with page.expect_download() as download:
            page.get_by_role("link", name=link).first.click()
        saved[download.value.suggested_filename] = Path(download.value.path())
    assert list(saved) == ["named-0-a.npy", "named-0-a.msgpack", "named-0-a.json", "50%.txt"]
    assert np.load(saved["named-0-a.npy"]).tolist() == [0, 1, 2]
    assert saved["50%.txt"].read_bytes() == b"text"


def test_a_path_that_the_step_lacks_still_shows_the_checkpoint(page):
    page.goto("runs/gpt2/0?path=['modle']")
    expect(page.get_by_role("alert")).to_contain_text("did you mean")
    page.get_by_label("Search paths").fill("model.h.1")
    expect(page.locator("#matches a .key")).to_have_text(["['model']['h.1.weight']"])


def test_every_kind_of_leaf_has_a_panel(page, served):
    tree = {
        "zero": (Zero(3, "float32"), "Zero float32[3]"),
        "empty": (np.zeros((0, 2)), "float64[0, 2]"),
        "nothing": ([], "builtins.list"),
        "0-d": (np.array(1.5, ">f2"), "1.5"),
        "extremes": (np.array([-1.7e308, 1.7e308]), "-1.7e+308"),
        "integers": (np.array([[[2**62 + 1, 0]]]), str(2**62 + 1)),
        "complex": (np.array([1j, 2]), "1j"),
        "close": (np.array([0.99999], np.float32), "0.99999"),
        "flags": (np.array([True, False]), "True"),
        "dates": (np.array(["2020-02"], "M8[M]"), "2020-02"),
        "records": (np.ones(1, [("x", "u1")]), "01"),
        "bytes": (b"a" * 100_000, "97"),
        "huge": (10**5000, "0x"),
        "surrogate": ("\ud800", r"'\ud800'"),
    }
    served.save("kinds", {name: leaf for name, (leaf, _) in tree.items()})
    page.goto("runs/kinds/0")
    for name, (_, shown) in tree.items():
        page.get_by_role("link", name=f"['{name}']").click()
        expect(page.locator("#leaf h2")).to_have_text(f"['{name}']")
        expect(page.locator("#leaf")).to_contain_text(shown)
