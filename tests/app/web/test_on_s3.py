"""One tour of a project's pages on S3, behind a token and under a prefix."""

import httpx
import pytest
from playwright.sync_api import expect

import treevault
from tests.app.web.conftest import PREFIX, TOKEN, act, fill, sign_in, watched
from tests.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture
def home(seaweed):
    settings = {"token": TOKEN, "prefix": PREFIX}
    with Server(seaweed.location(), fresh=True, **settings) as server:
        form, headers = {"name": "nlp"}, {"Authorization": f"Bearer {TOKEN}"}
        address = f"{server.url}{PREFIX}/projects"
        httpx.post(address, data=form, headers=headers, trust_env=False, timeout=60)
        yield f"{server.url}{PREFIX}/p/nlp"


def test_from_the_list_to_a_leaf_and_back_from_the_trash(browser, home):
    site = home.removesuffix("/p/nlp")
    with treevault.open(home, TOKEN) as vault, watched(browser.new_page(), site) as page:
        fill(vault, "tour")
        page.goto(f"{home}/")
        sign_in(page, TOKEN)
        page.get_by_label("Search runs").fill("tour")
        expect(page.get_by_role("status")).to_have_text("1 run matches")
        page.get_by_role("link", name="tour", exact=True).click()
        page.locator(".plot .off-scale").hover()
        expect(page.locator(".tip")).to_have_text("step 2: NaN")
        vault.label("tour@3", metrics={"loss": 0.5})
        expect(page.locator(".latest")).to_have_text("latest 0.5")
        page.get_by_role("link", name="Changes at step 3").click()
        expect(page.locator(".layers a").first).to_have_text("model.h.2")
        page.get_by_role("link", name="h.1.weight").click()
        page.get_by_label("Values at").fill("-1, ::-4")
        page.keyboard.press("Enter")
        expect(page.locator("#values td")).to_have_text(["256", "240"])
        page.get_by_label("Search paths").fill("nu")
        page.keyboard.press("Enter")
        expect(page.locator("#leaf h2")).to_have_text("['opt']['a']['b']['nu']")
        act(page, "Delete…")
        page.get_by_role("button", name="Undo").click()
        expect(page.get_by_label("Step 3 as B")).to_be_visible()
        page.get_by_label("This run").get_by_role("link", name="History").click()
        expect(page.locator(".sentence").first).to_have_text("restored from the trash")
        page.close()
