import html
import re

import httpx
import pytest


@pytest.mark.parametrize("address", ["/", "/runs/gpt2", "/runs/gpt2/0", "/compare?a=gpt2&b=gpt2"])
def test_pages_need_the_token(site, http, address):
    assert httpx.get(site.url + address, trust_env=False, timeout=60).status_code == 401
    assert http.get(address).status_code == 200


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("/runs/gtp2", 404, "did you mean 'gpt2'?"),
        ("/runs/gpt2/77", 404, "77"),
        ("/runs/gpt2?before=x", 422, "before"),
        ("/runs/%00", 422, "cannot be a run name"),
        ("/runs/gpt2/0/leaf?id=other&row=0", 409, "overwritten"),
        ("/compare?a=gpt2&b=@", 422, "cannot be a run name"),
        ("/assets/assets.py", 404, "no asset"),
    ],
)
def test_an_error_is_a_page_that_names_the_cause(http, address, status, message):
    reply = http.get(address)
    assert (reply.status_code, reply.headers["content-type"][:9]) == (status, "text/html")
    assert message in html.unescape(reply.text)


def test_a_long_run_is_paged_but_its_curve_is_whole(http, served):
    for step in range(53):
        served.save("long", step, metrics={"loss": step})
    address, pages = "/runs/long", []
    while address:
        text = http.get(address).text
        pages.append([int(step) for step in re.findall(r'name="a" value="long@(\d+)"', text)])
        assert text.count("<circle") == 53
        address = (re.findall(r'rel="next" href="(.*?)"', text) or [None])[0]
    assert pages == [list(range(52, 2, -1)), [2, 1, 0]]


def test_a_long_diff_is_paged(http, served):
    for step in range(2):
        served.save("wide", [step] * 130)
    first = http.get("/compare?a=wide@0&b=wide@1").text
    second = http.get(html.unescape(re.search(r'rel="next" href="(.*?)"', first)[1])).text
    assert [text.count("0 → 1") for text in (first, second)] == [100, 30]
