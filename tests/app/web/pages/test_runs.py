from playwright.sync_api import expect

from tests.app.web.conftest import column


def test_runs_are_searched_ranked_and_charted_together(page, served):
    for n in range(52):
        served.save(f"sweep-{n:02}", 0, metrics={"val_loss": 2 + abs(n - 7) / 10})
    served.save("sweep-07", 0, metrics={"val_loss": 9})
    page.goto("./")
    page.get_by_label("Search runs").fill("SWEEP")
    expect(page.get_by_role("status")).to_have_text("52 runs match")
    page.get_by_role("link", name="val_loss lowest").click()
    expect(column(page, 2).first).to_have_text("sweep-07")
    page.get_by_label("Choose sweep-07").check()
    totals = page.locator(".tiles").text_content()
    page.get_by_role("link", name="Next").click()
    expect(column(page, 2)).to_have_text(["sweep-50", "sweep-51"])
    assert page.locator(".tiles").text_content() == totals
    page.get_by_label("Choose sweep-51").check()
    page.get_by_role("link", name="Previous").click()
    expect(page.get_by_label("Choose sweep-07")).to_be_checked()
    page.get_by_label("Which value").select_option("latest")
    expect(column(page, 2).first).to_have_text("sweep-06")
    page.get_by_role("button", name="Chart the chosen runs").click()
    expect(page.locator(".plot .curve")).to_have_count(2)
    expect(page.locator(".extremes")).to_have_text("Best (lowest) 2 at sweep-07@0")
    page.go_back()
    expect(page.get_by_role("link", name="val_loss latest")).to_be_visible()
    page.get_by_role("button", name="Chart the chosen runs").click()
    expect(page.locator(".plot .curve")).to_have_count(2)


def test_a_failed_search_says_so_in_view(page):
    page.set_viewport_size({"width": 1280, "height": 330})
    page.goto("./")
    page.route("**/*q=*", lambda route: route.abort(), times=1)
    page.get_by_label("Search runs").fill("g")
    expect(page.get_by_role("alert")).to_be_in_viewport()
    page.get_by_label("Search runs").fill("gpt")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_run_whose_name_is_a_space_has_a_link(page, served):
    served.save(" ", 0)
    page.goto("./?sort=name&order=asc")
    page.get_by_role("link", name="␣", exact=True).click()
    expect(page.get_by_role("heading", level=1)).to_have_text("␣")
