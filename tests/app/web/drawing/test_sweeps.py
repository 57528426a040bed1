import math
from itertools import product

import pytest
from playwright.sync_api import expect


@pytest.fixture(scope="module", autouse=True)
def sweep(served):
    for n, (lr, opt) in enumerate(product((1e-4, 1e-3, 1e-2), ("adam", "sgd + nesterov")), 7):
        run, meta = f"Gríd-{n}", {"train": {"lr": lr, "opt": opt}, "data": "c4"}
        served.set_retention(run, metric="score", mode="max")
        served.save(run, 0, metrics={"score": n % 9, "loss": 3.0}, meta=meta | {"data": f"old{n}"})
        metrics = {"epoch": 1, "grad_norm": 2, "score": 0, "loss": math.nan if n == 12 else n / 10}
        served.save(run, 1, metrics=metrics, meta={"data": "c4"})


def names(page):
    return page.locator("tbody th a:first-child")


def test_a_sweep_is_sorted_and_filtered_by_the_settings_that_differ(page):
    page.goto("./?q=GRI\u0301D&sort=name&order=asc")
    expect(names(page)).to_have_text([f"Gríd-{n}" for n in range(7, 13)])
    headings = ["Run", "train.lr", "train.opt", "score highest", "loss lowest", "epoch latest"]
    expect(page.locator("thead th:nth-child(-n+7)")).to_have_text(headings)
    expect(page.locator("tbody th:has(.tag)")).to_have_text(["Gríd-12 NaN"])
    page.get_by_role("link", name="score highest").click()
    expect(names(page).first).to_have_text("Gríd-8")
    page.get_by_role("link", name="sgd + nesterov").first.click()
    expect(names(page)).to_have_count(3)
    page.get_by_role("link", name="train.lr").click()
    expect(names(page)).to_have_text(["Gríd-8", "Gríd-10", "Gríd-12"])
    page.get_by_label("Search runs").fill("gríd train.lr >= 1e-3 loss<1.05")
    expect(page.get_by_role("status")).to_have_text("2 runs match")
    assert set(names(page).all_inner_texts()) == {"Gríd-9", "Gríd-10"}
    page.locator("#settings").click()
    page.get_by_role("checkbox", name="data").check()
    page.locator(".menu[open] .primary").click()
    expect(page.get_by_role("link", name="c4")).to_have_count(2)


def test_one_setting_is_plotted_against_one_metric(page):
    page.goto("./?q=gríd")
    page.get_by_label("Plotted metric").select_option("loss")
    plot = page.get_by_role("img", name="loss by train.lr")
    expect(plot.locator("text")).to_have_text(["0.0001", "0.001", "0.01"])
    expect(plot.locator(".curve circle")).to_have_count(6)
    plot.locator('[cx="50.0%"]').last.hover()
    expect(page.locator(".tip")).to_have_text("Gríd-9: train.lr 0.001, loss 0.9")
    page.get_by_label("Plotted setting").select_option("train.opt")
    plot = page.get_by_role("img", name="loss by train.opt")
    expect(plot.locator("text")).to_have_text(["adam", "sgd + nesterov"])
    plot.locator('[cy="100.0%"]').click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Gríd-7")


def test_long_names_that_differ_at_their_ends_are_shown_whole(page, served):
    served.save("llama-" * 20 + "seed1", 0)
    page.goto("./?q=seed1")
    assert names(page).evaluate("link => link.scrollWidth <= link.clientWidth")


def test_a_number_saved_as_text_is_filtered_sorted_and_plotted_as_a_number(page, served):
    for n, lr in enumerate([1e-5, "2e-4", 1e-3, "0.1"]):
        served.save(f"yaml-{n}", 0, metrics={"loss": n}, meta={"lr": lr})
    page.goto("./?q=yaml&sort=setting:lr&order=asc")
    expect(page.locator("td.setting")).to_have_text(["1e-05", "2e-4", "0.001", "0.1"])
    expect(page.locator('.curve circle[cx="50.0%"]')).to_have_count(1)
    for search, found in [("lr<1e-3", [0, 1]), ("lr==0.0002", [1]), ("lr>0,loss>=3", [3])]:
        page.goto(f"./?sort=name&order=asc&q=yaml {search}")
        expect(names(page)).to_have_text([f"yaml-{n}" for n in found])
    page.get_by_label("Search runs").fill("yaml lr!=0.1,0.001")
    expect(page.get_by_role("alert")).to_contain_text("lr is compared with one number")
    expect(names(page)).to_have_count(0)
