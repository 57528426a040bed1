import pytest

import treevault
from tests.app.server.services import ADMIN, Administered
from tests.servers import Server
from treevault_schemas.errors import InvalidInput, Unauthorized


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("tokens") / "data", token=ADMIN) as server:
        administered = Administered(server)
        with administered.http:
            yield administered


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.delenv("TREEVAULT_TOKEN", raising=False)
    monkeypatch.setenv("TREEVAULT_TOKEN_FILE", str(tmp_path / "job.token"))
    return tmp_path / "job.token"


def test_a_token_file_is_read_again_and_may_be_empty_while_it_is_rewritten(service, file):
    file.write_text(service.token("", "save", "first") + "\r\n")
    with treevault.open(service.url) as vault:
        vault.save("run", 0)
        file.write_text("")
        vault.save("run", 1)
        file.write_text(service.token("", "save", "second"))
        vault.save("run", 2)
        actors = sorted((event.step, event.actor) for event in vault.history("run"))
    assert actors == [(0, "first"), (1, "first"), (2, "second")]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "cannot be read"),
        (b" \n", "is empty"),
        ("secret".encode("utf-8-sig"), "BOM"),
        ("secret".encode("utf-16"), "BOM"),
        (b"secret\nsecret", "one line"),
    ],
)
def test_a_bad_token_file_is_named(service, file, data, cause):
    if data:
        file.write_bytes(data)
    with pytest.raises(InvalidInput, match=f"job.token .*{cause}") as refused:
        treevault.open(service.url)
    assert "secret" not in str(refused.value).replace(str(file), "")


def test_a_function_is_asked_again_once_when_its_token_is_refused(service):
    with treevault.open(service.url, iter(["expired", ADMIN]).__next__) as vault:
        vault.runs()
    refused = pytest.raises(Unauthorized)
    with treevault.open(service.url, iter("abc").__next__) as vault, refused:
        vault.runs()
