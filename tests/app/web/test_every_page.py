import argparse
import ast
import html
import re

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.app.web.conftest import PREFIX, TOKEN

ADDRESSES = [
    "./",
    "curves?run=gpt2",
    "runs/gpt2",
    "runs/gpt2/2",
    "compare?a=gpt2@0&b=gpt2@2",
    "nonfinite?run=gpt2",
    "history",
    "trash?run=gpt2",
    "retention?run=gpt2&preview=1&keep_last=1",
    "projects",
    "tokens",
]


@pytest.mark.parametrize("address", ADDRESSES)
def test_a_page_needs_a_token_and_links_only_under_the_prefix(site, http, address):
    refused = httpx.get(f"{site.home}/{address}", trust_env=False, timeout=60)
    assert refused.status_code == 401 and "<h1>Sign in" in refused.text
    links = re.findall(
        r'(?:href|src|action|data-\w+)="(/.*?)"', http.get(address).raise_for_status().text
    )
    assert links and all(link.startswith(f"{PREFIX}/") for link in links)


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("runs/gtp2", 404, "did you mean 'gpt2'?"),
        ("runs/gpt2/77", 404, "77"),
        ("runs/gpt2?start=x", 422, "start"),
        ("runs/gpt2?sort=__class__", 422, "sort"),
        ("run/gpt2", 404, "There is no page at this address"),
        ("curves?run=gtp2", 200, "no such run"),
        ("v1/runs/gpt2/checkpoints/0?format=npz&id=other", 409, "gpt2@0"),
        ("runs/%00", 422, "cannot be a run name"),
        ("runs/gpt2/0/leaf?id=other&row=0", 409, "reload the page"),
        ("compare?a=gpt2&b=@", 422, "cannot be a run name"),
        ("runs/gpt2?start=50", 200, "past the end of the list"),
        ("./?q=nothing+like+it", 200, "No run matches"),
    ],
)
def test_an_error_or_an_empty_list_is_a_page_that_names_the_cause(http, address, status, message):
    reply = http.get(address)
    assert (reply.status_code, reply.headers["content-type"][:9]) == (status, "text/html")
    assert message in html.unescape(reply.text)


@pytest.mark.parametrize(
    ("address", "title"), [("runs", "Runs"), ("runs/", "Runs"), ("runs/gpt2/1/?path=", "gpt2@1")]
)
def test_a_trimmed_address_or_a_trailing_slash_leads_to_the_page(http, address, title):
    assert f"<title>{title} ·" in http.get(address, follow_redirects=True).text


def test_a_snippet_has_the_address_that_the_proxy_offers(http):
    headers = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "tools.example, inner"}
    text = html.unescape(http.get("runs/gpt2/0", headers=headers).text)
    assert 'treevault.open("https://tools.example/vault")' in text


def test_markup_in_names_stays_text_and_the_snippet_still_loads(page, served, monkeypatch):
    text = "\"'><img src=x onerror=alert(1)> {{7*7}} \\ %2F ?#é😀"
    for step in range(2):
        tree = {
            text: np.array([text, str(step)]),
            "n": argparse.Namespace(**{text: np.ones(1) + step}),
        }
        served.save(text, tree, metrics={text: step}, meta={text: [text, "\ud800"]}, tags=[text])

    def check():
        expect(page.locator("main")).to_contain_text("<img src=x onerror=alert(1)> {{7*7}}")
        expect(page.locator("main img")).to_have_count(0)

    page.goto("./")
    check()
    for link in (text, "Changes at step 1"):
        page.locator("tbody").get_by_role("link", name=link).click()
        check()
    page.locator("#changes a").first.click()
    expect(page.locator("#leaf td")).to_have_count(2)
    page.get_by_label("Search paths").fill("<img")
    expect(page.locator("#matches a")).to_have_count(2)
    check()
    page.locator("#load").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    snippet = page.evaluate("navigator.clipboard.readText()")
    assert ast.literal_eval(ast.parse(snippet).body[-1].value.args[0]) == f"{text}@1"
    monkeypatch.setenv("TREEVAULT_TOKEN", TOKEN)
    exec(page.locator("#leaf pre").inner_text(), namespace := {})
    namespace["vault"].close()
    assert namespace["leaf"].tolist() == [text, "1"]
    page.goto("runs/gpt2/0?path=<img src=x onerror=alert(1)> {{7*7}}")
    check()


@pytest.mark.parametrize("address", ADDRESSES)
def test_text_has_contrast_in_both_schemes_and_fits_a_phone(page, address):
    def luminance(colour):
        channels = [int(n) / 255 for n in re.findall(r"\d+", colour)[:3]]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return np.dot(linear, [0.2126, 0.7152, 0.0722]) + 0.05

    colours = """() => [...document.querySelectorAll("body :not(svg *, option)")]
        .filter((e) => [...e.childNodes].some((n) => n.nodeType === 3 && n.data.trim()))
        .map((e) => {
            let behind = e;
            while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)")
                behind = behind.parentElement;
            return [getComputedStyle(e).color, getComputedStyle(behind).backgroundColor];
        })"""
    page.goto(address)
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        pairs = [list(map(luminance, pair)) for pair in page.evaluate(colours)]
        assert min(max(pair) / min(pair) for pair in pairs) >= 4.5
        assert (pairs[0][0] > pairs[0][1]) == (scheme == "dark")
    for width in (900, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width
        heights = "(all) => all.map((each) => each.getBoundingClientRect().height)"
        assert max(page.locator(".tag, thead th").evaluate_all(heights), default=0) < 40
