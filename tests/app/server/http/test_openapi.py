import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.app.server.probes import LONG
from tests.servers import Server
from treevault_app.server.settings import Settings
from treevault_schemas.errors import BY_CODE

DOCS = Path(__file__).parents[4] / "docs"


def test_the_reference_lists_exactly_the_routes_and_their_parameters(http):
    served = {
        (
            method.upper(),
            path,
            frozenset(p["name"] for p in route.get("parameters", []) if p["in"] == "query"),
        )
        for path, methods in http.get("/openapi.json").json()["paths"].items()
        for method, route in methods.items()
    }
    rows = re.findall(r"^\| `([A-Z]+) (/\S*)` \|([^|]*)\|", (DOCS / "http.md").read_text(), re.M)
    listed = {
        (method, path, frozenset(re.findall(r"`(\w+)`", query))) for method, path, query in rows
    }
    assert listed == served


def test_the_reference_lists_every_error_code():
    page = (DOCS / "http.md").read_text()
    assert [
        code for code, error in BY_CODE.items() if f"| {error.status} | `{code}` |" not in page
    ] == []


def test_the_deployment_page_lists_exactly_the_settings():
    listed = re.findall(r"^\| `TREEVAULT_(\w+)` \|", (DOCS / "deployment.md").read_text(), re.M)
    assert sorted(listed) == sorted(name.upper() for name in Settings.model_fields)


def test_the_examples_of_trees_can_be_saved(http, checkpoints):
    route = http.get("/openapi.json").json()["paths"]["/v1/runs/{run}/checkpoints"]["post"]
    examples = route["requestBody"]["content"]["application/json"]["examples"].values()
    assert [http.post(checkpoints, json=item["value"]).status_code for item in examples] == [
        201
    ] * 2


@pytest.mark.timeout(3600)
@pytest.mark.slow
def test_schemathesis_finds_no_500_and_no_reply_that_breaks_its_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance"
    checks += ",content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --seed 1 --generation-database none --no-color"
    options += " --exclude-path-regex ^/v1/events"  # These wait for news.
    options += (
        " --max-examples 50 --phases examples,coverage,fuzzing"
        if LONG
        else " --max-examples 5 --phases examples,fuzzing"
    )
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    for step in range(20):  # The run of the document's examples, so that replies are not all 404.
        tree = {"model": {"w": {"$array": [[step, 2], [3, 4]], "dtype": "float32"}}, "step": step}
        httpx.post(f"{server.url}/v1/runs/gpt2/checkpoints?step={step * 100}", json=tree)
    environment = os.environ | {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("schemathesis_hooks.py"))
    }
    done = subprocess.run(
        [*command, *options.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    print(done.stdout[-6000:])
    assert done.returncode == 0, done.stderr
    assert [record for record in server.requests() if record["status"] >= 500] == []


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
@pytest.mark.slow
def test_the_docs_page_works_offline_and_behind_the_token(tmp_path):
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with Server(tmp_path / "data", token="secret") as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(extra_http_headers={"authorization": "Bearer secret"})
        urls, complaints = [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on(
            "console", lambda message: message.type == "error" and complaints.append(message.text)
        )
        page.set_default_timeout(120_000)
        page.goto(f"{server.url}/docs")
        save = page.locator("#operations-checkpoints-save")
        save.locator(".opblock-summary-control").click()
        save.get_by_role("button", name="Try it out").click()
        save.get_by_placeholder("run", exact=True).fill("gpt2")
        save.get_by_role("button", name="Execute").click()
        expect(save.locator(".live-responses-table")).to_contain_text('"gpt2@0"', timeout=60_000)
        page.screenshot(path=tmp_path / "docs.png", full_page=True)
        browser.close()
    assert complaints == []
    assert [url for url in urls if not url.startswith((server.url, "data:"))] == []
