import numpy as np
import pytest
from playwright.sync_api import expect

import treevault
from tests.app.web.conftest import act, sign_in


def test_a_project_gets_a_quota_and_a_token_that_works_until_it_is_revoked(page, stranger, site):
    page.goto("projects")
    dialog = act(page, "New project…", {"Name": "vision", "Quota": "1,5 GB"})
    expect(dialog.get_by_role("alert")).to_contain_text("a quota is a size")
    dialog.get_by_label("Quota").fill("8 MB")
    page.keyboard.press("Enter")
    act(page, "Set the quota of vision", {"Quota": "4 MB"})
    expect(page.get_by_role("row", name="vision")).to_contain_text("4.0 MB")
    page.get_by_role("link", name="Tokens of vision").click()
    page.get_by_role("button", name="New token…").click()
    page.get_by_label("Role").select_option("save")
    page.get_by_label("Name").fill("ci")
    page.keyboard.press("Enter")
    secret, address = (page.get_by_label("The new token").locator("code").nth(n) for n in (0, 2))
    secret, address = secret.inner_text(), address.inner_text()
    assert address == f"{site.home}/p/vision"
    with treevault.open(address, secret) as vault:
        vault.save("resnet", np.random.default_rng(0).bytes(1_000_000))

    stranger.goto("./")
    sign_in(stranger, secret)
    expect(stranger.locator(".tiles")).to_contain_text("1.0 MB of 4.0 MB allowed")
    stranger.goto("./")
    assert stranger.url == f"{address}/"
    assert stranger.goto("trash").status == 403
    stranger.get_by_role("link", name="Open the project vision").click()
    expect(stranger.get_by_role("link", name="resnet")).to_be_visible()
    stranger.goto("p/vision/runs/resnet/0")
    expect(stranger.locator("main [data-opens]")).to_have_text(["Tag…", "Label…", "Fork…"])
    act(stranger, "Tag…", {"Tag": "first"})
    expect(stranger.locator(".heading .tag")).to_have_text("first")
    stranger.get_by_role("link", name="History").click()
    expect(stranger.get_by_role("row", name="got the tag first").locator("td").nth(3)).to_have_text(
        "ci"
    )

    assert secret not in page.reload().text()
    act(page, "Revoke ci")
    expect(page.get_by_text("There are no tokens yet")).to_be_visible()
    assert stranger.reload().status == 401
    with pytest.raises(treevault.Unauthorized), treevault.open(address, secret) as vault:
        vault.runs()
    page.goto("projects")
    expect(page.get_by_role("row", name="vision")).to_contain_text("25%")


def test_an_expired_token_looks_expired(page, http):
    for name, seconds in {"brief": 1, "lasting": 3600}.items():
        new = {"name": name, "role": "read", "expires_in": seconds}
        http.post("v1/tokens", json=new).raise_for_status()
    page.wait_for_timeout(1100)
    page.goto("tokens")
    expect(page.get_by_role("row").filter(has_text="expired").locator("th")).to_have_text(["brief"])
