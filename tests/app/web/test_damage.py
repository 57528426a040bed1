"""A page that was right a moment ago must not hide what has happened to the bytes since."""

import html
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.damage import chunk_at, flip_a_bit, pack_file


def test_damage_shows_in_a_leaf_a_comparison_and_a_tree_that_were_viewed(site, http, served):
    for step in range(2):
        served.save("rotten", {"w": np.random.default_rng(step).normal(size=1000)})
    tree = http.get("runs/rotten/1").text
    leaf = html.unescape(re.search(r'data-leaf="/vault/(.*?)"', tree)[1])
    compare = "compare?a=rotten@0&b=rotten@1"
    assert [http.get(page).status_code for page in (leaf, compare)] == [200, 200]
    pack = pack_file(site.data, chunk_at(served, "rotten@1", "['w']"))

    flip_a_bit(served, site.data, "rotten@1", "['w']")
    for page in (leaf, compare):
        assert "rotten@1 is damaged" in http.get(page).text
    assert "rotten@1 is damaged" in http.get(compare, headers={"Treevault-Refine": "1"}).text

    pack.unlink()
    assert "the manifest of rotten@1 is damaged" in http.get("runs/rotten/1").text


@pytest.mark.slow
def test_damage_to_an_unchanged_array_shows_in_place_of_the_chart(site, page, served):
    frozen = np.random.default_rng(7).normal(size=1000)
    for step in range(2):
        served.save("adapted", {"layer": {"base": frozen, "adapter": np.full(2, step + 0.25)}})
    page.goto("compare?a=adapted@0&b=adapted@1")
    expect(page.locator(".layers a")).to_have_text(["layer"])
    flip_a_bit(served, site.data, "adapted@0", "['layer']['base']")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("adapted@0 is damaged")
    expect(page.locator("#changes a")).to_have_text(["['layer']['adapter']"])
