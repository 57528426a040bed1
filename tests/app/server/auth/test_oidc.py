"""OIDC against a real provider on loopback: the certified `oidc-provider` for Node.js."""

import base64
import json
import os
import shutil
import subprocess
import time
from contextlib import closing
from pathlib import Path

import httpx
import pytest
from joserfc import jwt
from joserfc.jwk import OctKey, RSAKey

import treevault
from tests.app.server.probes import bearer, problem
from tests.app.server.services import ADMIN, Administered
from tests.servers import Server, free_port
from treevault_app.server.auth.rules import read_rules
from treevault_app.server.settings import read_settings
from treevault_schemas.errors import Forbidden, InvalidInput

RULES = """
[[rule]]
claims = { groups = "vision" }
project = "vision"
role = "write"

[[rule]]
claims = { email = "*@auditors.test" }
project = "*"
role = "read"

[[rule]]
claims = { client_id = "nightly" }
project = "vision"
role = "save"

[[rule]]
issuer = "CLUSTER"
claims = { "kubernetes.io" = { namespace = "speech" } }
project = "speech"
role = "save"
"""


class Provider:
    def __init__(self, callback):
        modules = (Path(folder).parent / "lib/node_modules" for folder in os.get_exec_path())
        found = [
            folder / "oidc-provider" for folder in modules if (folder / "oidc-provider").exists()
        ]
        self.module = (
            found[0] / "lib/index.js" if found else pytest.skip("needs oidc-provider (npm)")
        )
        self.port, self.callback = free_port(), callback
        self.url = f"http://localhost:{self.port}"

    def __enter__(self):
        """Start with a new key."""
        self.key = RSAKey.generate_key(2048, auto_kid=True)
        keys = json.dumps({"keys": [self.key.as_dict(private=True)]})
        script = Path(__file__).with_name("provider.mjs")
        command = ["node", script, self.module, str(self.port), self.callback, keys]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert b"listening\n" in self.process.stdout
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def issue(self, audience="treevault"):
        """A token that the provider itself gives to a job."""
        form = {"grant_type": "client_credentials", "resource": f"urn:{audience}"}
        reply = httpx.post(
            f"{self.url}/token", data=form, auth=("nightly", "hush"), trust_env=False
        )
        return reply.raise_for_status().json()["access_token"]

    def sign(self, key=None, alg="RS256", **claims):
        """A token with any claims. One that is None is left out."""
        usual = {"iss": self.url, "aud": "treevault", "sub": "ana", "groups": ["vision"]}
        claims = usual | {"exp": int(time.time()) + 3600, "email_verified": True} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": alg, "kid": self.key.kid}, claims, key or self.key)


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("oidc"), free_port()
    callback = f"http://127.0.0.1:{port}/vault/sign-in/callback"
    with Provider(callback) as provider, Provider(callback) as cluster:
        (folder / "rules.toml").write_text(RULES.replace("CLUSTER", cluster.url))
        oidc = {"issuer": provider.url, "audience": "treevault", "rules": folder / "rules.toml"}
        settings = {f"oidc_{name}": value for name, value in oidc.items()}
        settings |= {"oidc_client_secret": "hush", "token": ADMIN, "prefix": "/vault"}
        with Server(folder / "data", port=port, **settings) as server:
            service = Administered(server)
            service.provider, service.cluster = provider, cluster
            service.project(name="vision"), service.project(name="speech")
            with closing(service.http):
                yield service


pytestmark = pytest.mark.slow


def test_a_job_saves_with_the_providers_token_and_the_history_names_it(company):
    with company.open("vision", company.provider.issue) as vault:
        vault.save("job", 1)
        assert vault.history("job")[0].actor == "oidc:nightly"
        with pytest.raises(Forbidden):
            vault.delete("job@0")


def test_rules_decide_the_project_and_the_role(company):
    sign, pod = company.provider.sign, {"kubernetes.io": {"namespace": "speech"}}
    auditor = {"email": "al@auditors.test", "groups": None}

    def roles(token):
        def role(path):
            read = company.http.get(f"{path}/v1/runs", headers=bearer(token))
            save = company.http.post(f"{path}/v1/runs/r/checkpoints", json=1, headers=bearer(token))
            return {(403, 403): None, (200, 403): "read", (200, 201): "save"}[
                read.status_code, save.status_code
            ]

        return [role(path) for path in ("", "/p/vision", "/p/speech")]

    assert roles(sign()) == [None, "save", None]
    assert roles(sign(**auditor)) == ["read"] * 3
    assert roles(sign(email="al@auditors.test")) == ["read", "save", "read"]
    assert roles(company.cluster.sign(**pod)) == [None, None, "save"]
    for token in (
        sign(groups=["visionary"]),
        sign(**auditor, email_verified=False),
        sign(**auditor, email_verified=None),
        sign(groups=None, email="al@auditors.test.example.com"),
        sign(groups=None, **pod),
    ):
        assert roles(token) == [None] * 3


def test_a_wrong_token_is_refused(company):
    provider, now = company.provider, int(time.time())
    _, payload, _ = provider.sign().split(".")
    unsigned = base64.urlsafe_b64encode(b'{"alg":"none"}').decode().rstrip("=")
    public = OctKey.import_key(provider.key.as_dict()["n"])
    wrong = {
        "issuer": provider.sign(iss=f"{provider.url}/other"),
        "another issuer's key": provider.sign(company.cluster.key),
        "audience": provider.issue("other"),
        "no audience": provider.sign(aud=None),
        "expired": provider.sign(exp=now - 1),
        "no expiry": provider.sign(exp=None),
        "early": provider.sign(nbf=now + 3600),
        "no subject": provider.sign(sub=None),
        "hmac": provider.sign(public, "HS256"),
        "none": f"{unsigned}.{payload}.",
        "no JSON": "eyJhbGciOiJSUzI1NiJ9.eA.eA",
        "no object": "eyJhbGciOiJSUzI1NiJ9.W10.eA",
    }
    found = {why: company.get("vision", token).status_code for why, token in wrong.items()}
    assert found == dict.fromkeys(wrong, 401)


def test_known_keys_serve_while_the_issuer_is_away_and_new_ones_when_it_is_back(company):
    provider = company.provider
    old = provider.issue()
    assert company.get("vision", old).is_success
    provider.__exit__()
    try:
        assert company.get("vision", old).is_success
        provider.key = RSAKey.generate_key(2048, auto_kid=True)
        problem(company.get("vision", provider.sign()), 503, "unavailable")
    finally:
        provider.__enter__()
    assert company.get("vision", provider.issue()).is_success
    problem(company.get("vision", old), 401, "unauthorized")


def test_a_browser_signs_in_at_the_provider(company):
    from playwright.sync_api import expect, sync_playwright

    def sign_in(who):
        page = browser.new_context().new_page()
        page.goto(wanted)
        page.get_by_role("link", name="company account").click()
        page.get_by_label("Who").fill(who)
        page.keyboard.press("Enter")
        return page

    wanted = f"{company.url}/vault/p/vision/history"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        expect(sign_in("eve").get_by_role("alert")).to_contain_text("no rule", timeout=60_000)
        page = sign_in("ana")
        page.wait_for_url(wanted)
        assert page.request.post(wanted.replace("history", "v1/runs/own/checkpoints"), data={}).ok
        assert page.request.get(f"{company.url}/vault/p/speech/v1/runs").status == 403
        page.get_by_role("button", name="Sign out").click()
        page.wait_for_url("**/sign-in")
        assert page.request.get(wanted).status == 401
    with treevault.open(f"{company.url}/p/vision", ADMIN) as vault:
        assert vault.history("own")[0].actor == "ana@example.com"


def test_a_code_works_only_in_the_browser_that_asked_for_it(company):
    with httpx.Client(trust_env=False) as browser, httpx.Client(trust_env=False) as other:
        start = f"{company.url}/vault/sign-in/oidc"
        reply = browser.get(f"{browser.get(start, follow_redirects=True).url}?who=ana")
        callback = browser.send(reply.next_request).headers["location"]
        assert other.get(callback).status_code == 401
        other.get(start)
        assert other.get(callback).status_code == 401
        assert browser.get(callback).headers["location"] == "/vault/p/vision/"
        assert browser.get(callback).status_code == 401


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[[rule]]\nclaims = {}\nproject = "a"\nrole = "read"', "claims"),
        ('[[rule]]\nclaims = {a = 1}\nrole = "read"', "needs a project"),
        ('[[rule]]\nclaims = {a = 1}\nproject = "a"\nrole = "owner"', "role"),
        ('[[rules]]\nrole = "read"', "nothing else"),
        ("[[rule]", "line 1"),
    ],
)
def test_a_bad_rule_is_named_with_its_file(tmp_path, text, cause):
    (file := tmp_path / "rules.toml").write_text(text)
    settings = read_settings(oidc_issuer="https://id.test", oidc_audience="a", oidc_rules=file)
    with pytest.raises(InvalidInput, match=f"rules.toml: .*{cause}"):
        read_rules(settings)


def test_an_issuer_needs_https_and_an_audience():
    with pytest.raises(InvalidInput, match="https://"):
        read_settings(oidc_issuer="http://id.test", oidc_audience="a")
    with pytest.raises(InvalidInput, match="oidc_audience"):
        read_settings(oidc_issuer="https://id.test")
