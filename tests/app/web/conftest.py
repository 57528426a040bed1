"""One server behind a token, and one headless Chromium, for all the pages."""

import shutil

import httpx
import numpy as np
import pytest

import treevault
from tests.servers import Server

TOKEN = "secret"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("site"), token=TOKEN) as server:
        with treevault.open(server.url, TOKEN) as vault:
            for step, loss in enumerate([4.0, 3.0, float("nan"), 2.0]):
                tags = ["warm"] * (step == 1)
                vault.save("gpt2", _state(step), step=step, metrics={"loss": loss}, tags=tags)
        yield server


def _state(step):
    layers = {f"h.{n}.weight": np.arange(1.0, 65).reshape(8, 8) * (1 + n * step) for n in range(3)}
    frozen = np.arange(100_000.0)
    broken = np.array([1, np.nan if step == 2 else 1])
    return {"model": {"wte": frozen, **layers}, "opt": {"a": {"b": {"nu": broken}}}, "step": step}


@pytest.fixture(scope="module")
def served(site):
    with treevault.open(site.url, TOKEN) as vault:
        yield vault


@pytest.fixture(scope="module")
def http(site):
    options = {"base_url": site.url, "timeout": 120, "trust_env": False}
    with httpx.Client(headers={"Authorization": f"Bearer {TOKEN}"}, **options) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser, site):
    """Signed in. A script error, a dialog, a CSP refusal or another origin fails the test."""
    context = browser.new_context(
        base_url=site.url,
        http_credentials={"username": "", "password": TOKEN, "origin": site.url},
        permissions=["clipboard-read", "clipboard-write"],
    )
    context.set_default_timeout(60_000)
    page, faults, requests = context.new_page(), [], []
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda log: "Content Security Policy" in log.text and faults.append(log))
    context.on("request", lambda request: requests.append(request.url))
    yield page
    context.close()
    assert faults == []
    assert len({httpx.URL(url).netloc for url in requests}) == 1
