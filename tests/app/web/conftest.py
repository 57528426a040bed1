"""One server behind a token and under a prefix, and one headless browser, for all the pages."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import httpx
import numpy as np
import pytest

import treevault
from tests.servers import Server

TOKEN, READ_TOKEN, PREFIX = "secret", "onlooker", "/vault"


@pytest.fixture(scope="package")
def site(tmp_path_factory):
    data = tmp_path_factory.mktemp("site")
    with Server(data, token=TOKEN, read_token=READ_TOKEN, prefix=PREFIX) as server:
        server.home = server.url.removesuffix(PREFIX) + PREFIX
        with treevault.open(server.home, TOKEN) as vault:
            fill(vault)
        yield server


def fill(vault, run="gpt2"):
    for step, loss in enumerate([4.0, 3.0, float("nan"), 3.5]):
        layers = {
            f"h.{n}.weight": np.arange(1.0, 65).reshape(8, 8) * (1 + n * step) for n in range(3)
        }
        broken = np.array([1, np.nan if step == 2 else 1])
        model = {"wte": np.arange(100_000.0), **layers}
        state = {"model": model, "opt": {"a": {"b": {"nu": broken}}}, "step": step}
        vault.save(run, state, step=step, metrics={"loss": loss}, tags=["warm"] * (step == 1))


@pytest.fixture(scope="package")
def served(site):
    with treevault.open(site.home, TOKEN) as vault:
        yield vault


@pytest.fixture(scope="package")
def http(site):
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "text/html"}
    with httpx.Client(base_url=site.home, headers=headers, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="package")
def playwright():
    """It runs an event loop in this thread, so it must end before other folders' tests begin."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="package")
def browser(playwright):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    return playwright.chromium.launch(executable_path=chromium)


@contextmanager
def watched(page, home):
    """A script error, a dialog, a CSP refusal or a request outside `home` fails the test."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "dialog": lambda dialog: (faults.append(dialog.message), dialog.dismiss()),
        "console": lambda log: "Content Security Policy" in log.text and faults.append(log),
        "request": lambda request: request.url.startswith(home) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_default_timeout(30_000)
    yield page
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert faults == []


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    with page.expect_navigation():
        page.get_by_role("button", name="Sign in").click()


def act(page, button, fields=None):
    """Open the button's dialog, fill it in, and send it."""
    page.get_by_role("button", name=button).click()
    dialog = page.get_by_role("dialog")
    for label, value in (fields or {}).items():
        field = dialog.get_by_label(label, exact=value is not True)
        field.check() if value is True else field.fill(value)
    dialog.locator(".primary").click()
    return dialog


@pytest.fixture(scope="package")
def tab(browser, site):
    page = browser.new_page(
        base_url=site.home + "/", permissions=["clipboard-read", "clipboard-write"]
    )
    page.goto("sign-in")
    sign_in(page, TOKEN)
    return page


@pytest.fixture
def page(tab, site):
    """The tab is signed in. Addresses are relative to the prefix: `page.goto("runs/a")`."""
    tab.set_viewport_size({"width": 1280, "height": 900})
    with watched(tab, site.home):
        yield tab
    tab.unroute_all()


@pytest.fixture
def stranger(browser, site):
    with browser.new_page(base_url=site.home + "/") as page, watched(page, site.home):
        yield page


@pytest.fixture
def run(served, request):
    name = request.node.name[5:35] + " #?é"
    for step, loss in enumerate([3, 1, 2, 4]):
        tags = ["good"] * (step == 2)
        served.save(name, np.full(2, step), step=step, metrics={"loss": loss}, tags=tags)
    return name


def address(run, *rest):
    return "/".join(["runs", run.replace("#", "%23").replace("?", "%3F"), *map(str, rest)])


def undo(page):
    with page.expect_navigation():
        page.get_by_role("button", name="Undo").click()


def steps(served, run):
    return [checkpoint.step for checkpoint in served.checkpoints(run)]


def preview(page, run, fields):
    page.goto("retention?" + urlencode({"run": run}))
    for label, text in fields.items():
        page.get_by_label(label).fill(text)
    page.get_by_role("button", name="Preview").click()


def column(page, number):
    return page.locator(f"#table tbody tr > :nth-child({number})")
