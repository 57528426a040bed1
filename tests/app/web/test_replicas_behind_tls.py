"""A project's pages on two replicas that share a bucket, behind a proxy that ends TLS.

The proxy sends each request to the other replica than the last, so nothing may live in one of them.
"""

import ssl
import tarfile

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

import treevault
from tests.app.server.probes import bearer, certify
from tests.app.server.relays import traefik
from tests.app.web.conftest import PREFIX, TOKEN, act, fill, preview, sign_in, steps, undo, watched
from tests.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(seaweed, tmp_path_factory):
    folder, location = tmp_path_factory.mktemp("proxy"), seaweed.location()
    tls = certify(folder, "IP:127.0.0.1")
    settings = {"token": TOKEN, "prefix": PREFIX, "environment": seaweed.environment}
    with (
        Server(location, **settings) as first,
        Server(location, **settings) as second,
        traefik([first, second], folder, PREFIX, tls) as url,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SSL_CERT_FILE", str(tls["ssl_certfile"]))
        trusted = ssl.create_default_context(cafile=tls["ssl_certfile"])
        options = {"headers": bearer(TOKEN), "verify": trusted, "trust_env": False, "timeout": 60}
        httpx.post(f"{url}/v1/projects", json={"name": "nlp"}, **options).raise_for_status()
        yield url
        assert min(len(first.requests()), len(second.requests())) > 5


@pytest.fixture
def vault(cluster):
    with treevault.open(f"{cluster}/p/nlp", TOKEN) as opened:
        yield opened


@pytest.fixture
def page(browser, cluster):
    options = {"base_url": f"{cluster}/p/nlp/", "ignore_https_errors": True}  # It is self-signed.
    with browser.new_page(**options) as page, watched(page, cluster):
        page.goto("./")
        sign_in(page, TOKEN)
        assert all(cookie["secure"] for cookie in page.context.cookies())
        yield page


def test_from_the_list_to_a_leaf_and_back_from_the_trash(page, vault):
    fill(vault, "tour")
    page.goto("./")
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
    undo(page)
    expect(page.get_by_label("Step 3 as B")).to_be_visible()
    page.get_by_label("This run").get_by_role("link", name="History").click()
    expect(page.locator(".sentence").first).to_have_text("restored from the trash")


def test_a_preview_from_one_replica_binds_the_other(page, vault):
    for step in range(3):
        vault.save("job", step)
    preview(page, "job", {"Keep the last": "1"})
    apply = page.get_by_role("button", name="Apply and remove")
    expect(apply).to_have_text("Apply and remove 2")
    vault.save("job", 3)
    apply.click()
    expect(apply).to_have_text("Apply and remove 3")
    apply.click()
    expect(page.get_by_role("status")).to_contain_text("3 checkpoints went to the trash")
    undo(page)
    assert steps(vault, "job") == [0, 1, 2, 3]


def test_a_models_folder_and_its_snippet_come_through_the_proxy(page, vault, cluster):
    weights = {"w": np.random.default_rng(0).normal(size=1_000_000)}
    vault.save("model", {"model": weights}, files={"tokenizer/vocab.txt": b"a"})
    page.goto("runs/model/latest")
    card = page.get_by_role("region", name="Model folder")
    expect(card.locator("code")).to_contain_text(f"--vault {cluster}/p/nlp")
    with page.expect_download() as download:
        card.get_by_role("link").click()
    with tarfile.open(download.value.path()) as archive:
        assert archive.getnames() == ["model-0/model.safetensors", "model-0/tokenizer/vocab.txt"]
        assert archive.extractfile(archive.getnames()[0]).read().endswith(weights["w"].tobytes())
