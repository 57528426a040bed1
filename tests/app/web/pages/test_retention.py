from playwright.sync_api import expect

from tests.app.web.conftest import address, preview, steps, undo


def test_retention_removes_what_its_preview_showed(page, served, run):
    page.goto(address(run))
    page.get_by_label("This run").get_by_role("link", name="Retention").click()
    page.get_by_label("Keep the best").fill("1")
    page.get_by_label("By the metric").fill("lsos")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_role("alert")).to_contain_text("did you mean 'loss'")
    page.get_by_label("By the metric").fill("loss")
    page.get_by_role("button", name="Preview").click()
    expect(page.get_by_label("Preview").locator("tbody th")).to_have_text(["0"])
    assert steps(served, run) == [0, 1, 2, 3]
    page.wait_for_load_state()
    page.get_by_label("Keep the last").fill("2")
    expect(page.get_by_role("button", name="Apply")).to_have_count(0)
    page.get_by_role("button", name="Preview").click()
    page.get_by_role("button", name="Apply and remove 1").click()
    expect(page.locator(".tiles")).to_contain_text("the 1 with the lowest loss")
    assert steps(served, run) == [1, 2, 3]
    undo(page)
    assert steps(served, run) == [0, 1, 2, 3] and not served.retention(run).has_rules


def test_a_preview_that_a_save_has_outdated_is_made_anew(page, served, run):
    preview(page, run, {"Keep the last": "1"})
    apply = page.get_by_role("button", name="Apply and remove")
    expect(apply).to_have_text("Apply and remove 2")
    served.save(run, 0)
    apply.click()
    expect(page.get_by_role("status")).to_contain_text("nothing was done")
    expect(apply).to_have_text("Apply and remove 3")
    assert steps(served, run) == [0, 1, 2, 3, 4]
    apply.click()
    expect(page.get_by_role("status")).to_contain_text("3 checkpoints went to the trash")
    assert steps(served, run) == [2, 4]


def test_the_best_end_of_a_metric_is_the_curves_or_is_asked_for(page, served):
    for value in (0.9, 0.1, 0.5):
        served.save("graded", 0, metrics={"accuracy": value, "score": value})
    preview(page, "graded", {"Keep the best": "1", "By the metric": "accuracy"})
    expect(page.get_by_label("Preview").locator("tbody th")).to_have_text(["1"])
    preview(page, "graded", {"Keep the best": "1", "By the metric": "score"})
    expect(page.get_by_role("alert")).to_contain_text("Choose in “Best is”")


def test_a_rule_that_the_form_lacks_outlasts_the_form_and_its_undo(page, served):
    served.set_retention("thinned", thin={"opt": 5})
    for step in range(3):
        served.save("thinned", {"w": step, "opt": step})
    before = served.retention("thinned")
    preview(page, "thinned", {"Keep the last": "2"})
    page.get_by_role("button", name="Apply and remove 1").click()
    expect(page.get_by_role("status")).to_contain_text("1 checkpoint went to the trash")
    assert served.retention("thinned") == before.changed({"keep_last": 2})
    undo(page)
    assert served.retention("thinned") == before


def test_rules_that_were_set_after_the_preview_are_not_replaced(page, served, run):
    preview(page, run, {"Keep the last": "5"})
    expect(page.get_by_role("button", name="Apply")).to_be_visible()
    served.set_retention(run, keep_every=1)
    page.get_by_role("button", name="Apply").click()
    expect(page.get_by_role("status")).to_contain_text("It now keeps multiples of 1")
    assert served.retention(run).keep_every == 1
