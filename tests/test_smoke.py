"""One pass through every dependency but torch. `.ci/lowest` runs it on their lowest versions."""

import json

import httpx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import treevault
from tests.servers import Server
from treevault import tree
from treevault.attrs import jax_getattr, jvp
from treevault_app.cli import main

STATE = {
    "w": np.arange(1 << 18, dtype="float32").reshape(512, -1),
    "half": np.ones(3, ml_dtypes.bfloat16),
    "n": 3,
}


def assert_same(loaded, saved=STATE):
    assert tree.tree_structure(loaded) == tree.tree_structure(saved)
    tree.tree_map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, saved)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("smoke"), token="secret") as server,
        treevault.open(server.url, "secret", compress=True) as vault,
        httpx.Client(base_url=server.url, auth=("", "secret"), trust_env=False) as http,
    ):
        for step in (1, 2):
            vault.save("run", STATE | {"n": step + 1}, step=step, metrics={"loss": 1 / step})
        yield vault, http


def test_a_tree_comes_back_from_a_server(served):
    assert_same(served[0].load("run"))


@pytest.mark.parametrize("format", ["json", "msgpack", "safetensors", "npz"])
def test_a_download_can_be_uploaded(served, format):
    vault, http = served
    got = http.get("/v1/runs/run/checkpoints/2", params={"format": format}).raise_for_status()
    headers = {"Content-Type": got.headers["Content-Type"]}
    sent = http.post(f"/v1/runs/{format}/checkpoints", content=got.content, headers=headers)
    assert sent.status_code == 201, sent.text
    assert_same(vault.load(format))


def test_pages_and_reports_are_served(served):
    pages = ["/", "/runs/run", "/docs", "/openapi.json", "/metrics", "/healthz", "/v1/runs"]
    for path in [*pages, "/v1/diff?a=run@1&b=run@2", "/v1/runs/run/checkpoints/2/stats"]:
        assert served[1].get(path).status_code == 200, path
    assert served[1].get("/v1/runs/absent/checkpoints/1").json()["code"] == "not_found"


@pytest.mark.slow
def test_a_server_starts_with_several_workers(tmp_path):
    with Server(tmp_path / "data", workers=2) as server, treevault.open(server.url) as vault:
        assert_same(vault.load(vault.save("run", STATE).ref))


def test_the_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with treevault.open("checkpoints") as vault:
        vault.save("run", STATE)
    commands = ["--help", "export run w.safetensors", "import w.safetensors copy", "show copy"]
    for command in [*commands, "diff run copy", "ls", "gc", "verify"]:
        assert main(command.split()) == 0, capsys.readouterr().err
    capsys.readouterr()
    assert main(["ls", "copy", "--json"]) == 0 and len(json.loads(capsys.readouterr().out)) == 1


def test_sharded_jax_arrays_and_keys_come_back(local):
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    sharding = NamedSharding(mesh, PartitionSpec("x", "y"))
    state = {"w": jax.device_put(STATE["w"], sharding), "key": jax.random.key(7)}
    with jax.set_mesh(mesh):
        local.save_async("run", state).result()
        loaded = local.load("run", like=state)
    assert loaded["w"].sharding == sharding and loaded["key"] == state["key"]
    assert_same(np.asarray(loaded["w"]), STATE["w"])
    spec = treevault.PartitionSpec("x", unreduced={"y"})
    assert treevault.PartitionSpec.from_jax(spec.to_jax()) == spec


def test_jax_differentiates_through_an_attribute():
    class Meter:
        total = jnp.float32(2)

    def scaled(x):
        return x * jax_getattr(Meter, "total")

    assert jvp(scaled, (3.0,), (1.0,), [(Meter, "total", jnp.float32(1))])[:2] == (6, 5)


@pytest.mark.slow
@pytest.mark.parametrize("emulator", ["seaweed", "azurite"])
def test_a_tree_comes_back_from_a_bucket(emulator, request):
    location = request.getfixturevalue(emulator).location()
    with treevault.open(location) as vault:
        assert_same(vault.load(vault.save("run", STATE).ref))
        assert vault.verify().ok
