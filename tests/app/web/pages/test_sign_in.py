import httpx
from playwright.sync_api import expect

from tests.app.web.conftest import TOKEN, sign_in
from tests.servers import Server


def test_signing_in_leads_back_to_the_page_and_signing_out_ends_it(stranger):
    stranger.goto("runs/gpt2?order=asc")
    sign_in(stranger, "guess")
    expect(stranger.get_by_role("alert")).to_contain_text("This token is wrong")
    sign_in(stranger, f" {TOKEN} ")
    assert stranger.url.endswith("/runs/gpt2?order=asc")
    stranger.get_by_role("button", name="Sign out").click()
    expect(stranger.get_by_role("heading")).to_have_text("Sign in")
    assert stranger.goto("runs/gpt2").status == 401


def test_signing_in_never_leads_to_another_site(tmp_path):
    with Server(tmp_path, token=TOKEN) as server:
        for target in ("//a.invalid", "/\\a.invalid", "/\t/a.invalid", "x:y", "/é\n"):
            form = {"token": TOKEN, "next": target}
            reply = httpx.post(f"{server.url}/sign-in", data=form, trust_env=False, timeout=60)
            assert reply.headers["location"] == "/"
        accept = {"Accept": "text/html"}
        reply = httpx.get(f"{server.url}//a.invalid/", headers=accept, trust_env=False, timeout=60)
        assert reply.headers["location"] == "/a.invalid"
