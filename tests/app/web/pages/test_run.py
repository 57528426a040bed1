import math
import re

from playwright.sync_api import expect

from tests.app.web.conftest import address, column


def test_a_curve_names_its_best_point_and_leads_to_any(page):
    page.goto("runs/gpt2")
    plot = page.get_by_role("img", name="loss by step")
    expect(plot.locator(".curve circle")).to_have_count(3)
    plot.locator(".off-scale").hover()
    expect(page.locator(".tip")).to_have_text("step 2: NaN")
    page.get_by_role("switch", name="Log scale for loss").click()
    expect(page.get_by_role("switch")).to_be_checked()
    plot.locator(".curve circle").last.click()
    expect(page.get_by_role("heading", level=1)).to_have_text("gpt2@3")
    page.go_back()
    expect(page.get_by_role("switch")).to_be_checked()
    for key in ("End", "ArrowLeft", "ArrowLeft"):
        plot.press(key)
    expect(page.locator(".tip")).to_have_text("step 1: 3")
    page.get_by_role("link", name="Best (lowest) 3 at step 1").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("gpt2@1")


def test_close_values_and_steps_can_be_told_apart(page, served):
    for n in (0, 2, 1):
        served.save("close", n, step=20_000_000 + n, metrics={"odd": 1 + n / 100_000})
    page.goto("runs/close")
    expect(column(page, 5)).to_have_text(["1.00002", "1.00001", "1"])
    expect(page.locator(".latest")).to_have_text("latest 1.00001")
    expect(page.locator(".plot text")).to_have_text([f"20,000,00{n}" for n in range(3)])
    expect(page.locator(".extremes a")).to_have_text(
        ["Lowest 1 at step 20000000", "Highest 1.00002 at step 20000002"]
    )


def test_a_long_run_is_paged_and_sorted_by_any_metric(page, served):
    for step in range(53):
        metrics = {f"m{n}": n for n in range(7)} | {"acc": math.nan if step == 9 else step % 10}
        served.save("long", step, metrics=metrics, tags=[f"t{step}"])
    page.goto("runs/long")
    expect(page.locator(".tags a")).to_have_count(53)
    page.get_by_label("Step 52 as A").check()
    page.get_by_role("link", name="Next").click()
    expect(column(page, 3)).to_have_text(["2", "1", "0"])
    page.locator("#metrics").click()
    page.get_by_role("checkbox", name="m6").check()
    page.get_by_role("button", name="Show").click()
    page.get_by_role("link", name="acc", exact=True).click()
    expect(column(page, 3).first).to_have_text("19")
    expect(column(page, 5).first).to_have_text("best 9")
    page.get_by_label("Step 29 as B").check()
    page.get_by_role("link", name="Last").click()
    expect(column(page, 5).last).to_have_text("NaN")
    page.get_by_role("button", name="Compare A with B").click()
    expect(page).to_have_title(re.compile("long@52 to long@29"))


def test_the_metric_of_the_retention_has_the_first_curve(page, served):
    served.set_retention("scored", metric="score", mode="max")
    for score in (2, 1):
        served.save("scored", 0, metrics={f"m{n}": n for n in range(7)} | {"score": score})
    page.goto("runs/scored")
    expect(page.locator(".extremes").first).to_have_text("Best (highest) 2 at step 0")


def test_the_first_nan_leads_to_its_leaf(page):
    page.goto("runs/gpt2")
    page.get_by_role("link", name="Find the first NaN").click()
    expect(page.locator("h1")).to_contain_text("first appears in gpt2@2, after step 1")
    expect(page.locator(".facts")).to_have_text("lossNaN")
    page.get_by_role("link", name="['nu']").click()
    expect(page.locator("#leaf td")).to_have_text(["1", "NaN"])
    expect(page.locator("#tree [aria-current]")).to_be_visible()


def test_the_first_bad_leaf_is_shown_beside_an_earlier_metric_and_the_search_goes_on(page, served):
    for step in range(5):
        metrics = {"grad_norm": math.inf if step == 1 else 1}
        served.save("diverged", {"w": math.nan if step == 3 else 1.0}, metrics=metrics)
    page.goto("nonfinite?run=diverged")
    firsts = ["The first bad metric is at step 1", "The first bad leaf is at step 3"]
    expect(page.locator("h2")).to_have_text(firsts)
    expect(page.get_by_role("link", name="['w']")).to_have_attribute("href", re.compile(r"/3\?"))
    page.get_by_role("link", name="Search on after step 1").click()
    expect(page.locator("h2")).to_have_text(["No metric has a NaN or an Inf", firsts[1]])
    page.get_by_role("link", name="Search on after step 3").click()
    expect(page.locator("h1")).to_have_text("No NaN or Inf appears in diverged after step 3")


def test_the_oldest_kept_step_is_not_called_the_first_with_a_nan(http, served):
    served.set_retention("pruned", keep_last=1)
    for _ in range(3):
        served.save("pruned", 0, metrics={"loss": math.nan})
    text = http.get("nonfinite?run=pruned").text
    assert "already in pruned@2, the oldest checkpoint" in text and "first appears" not in text


def test_a_run_page_shows_checkpoints_as_they_arrive(page, served, run):
    page.goto(address(run))
    expect(page.locator(".live")).to_be_visible()
    page.get_by_label("Step 0 as A").check()
    page.get_by_role("button", name="Rename…").click()
    page.get_by_label("New name").fill("half typed")
    served.save(run, 0, metrics={"loss": 0.5})
    page.wait_for_timeout(500)
    expect(page.get_by_label("New name")).to_have_value("half typed")
    page.keyboard.press("Escape")
    expect(page.locator(".extremes")).to_have_text("Best (lowest) 0.5 at step 4")
    expect(page.get_by_label("Step 0 as A")).to_be_checked()
    for control in (page.get_by_label("Step 1 as B"), page.get_by_role("link", name="Open the")):
        control.focus()
        step = served.save(run, 0).step
        expect(page.get_by_label(f"Step {step} as B")).to_be_visible()
        expect(control).to_be_focused()
