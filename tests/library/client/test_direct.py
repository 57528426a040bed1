"""A server on a bucket that hands out signed URLs, with honest clients and with one that lies."""

import uuid
from contextlib import closing
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import treevault
from tests.app.server.probes import bearer
from tests.app.server.services import ADMIN, Administered, base
from tests.servers import Server
from tests.storage.relay import Relay, refusal
from treevault.client import copies, direct
from treevault_schemas.chunks.chunk import Piece, chunk_hash
from treevault_schemas.limits import MiB

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running(seaweed):
    with closing(Relay(seaweed.port)) as relay:
        environment = seaweed.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.port}"}
        with Server(
            seaweed.location(), token=ADMIN, direct=True, environment=environment
        ) as server:
            yield Administered(server), relay


@pytest.fixture
def team(running):
    """A new project. `carried()` gives the bytes that the server has passed since the last call."""

    def carried():
        admin.get(project, ADMIN)  # The earlier requests are in the log once this is answered.
        routes = f"{base(project)}/v1/uploads", f"{base(project)}/v1/packs/read"
        lines = [line for line in admin.server.requests() if line["path"].startswith(routes)]
        totals.append(sum(line["received"] + line["sent"] for line in lines))
        return totals[-1] - totals[-2]

    def post(token, path, **body):
        return admin.http.post(base(project) + path, json=body, headers=bearer(token))

    (admin, relay), totals = running, [0]
    project = admin.project(quota=30 * MiB)
    yield SimpleNamespace(
        relay=relay,
        carried=carried,
        post=post,
        token=lambda role: admin.token(project, role),
        open=lambda role="save": admin.open(project, admin.token(project, role)),
    )
    relay.fault = lambda *_: None


def noise(size, seed):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def test_bytes_bypass_the_server_and_a_runs_frozen_arrays_are_stored_once(team):
    tree = {"frozen": noise(5 * MiB, 0), "small": [noise(8000, 10 + n) for n in range(40)]}
    with team.open() as trainer, team.open("read") as worker, team.open("write") as owner:
        for step in (1, 2):
            tree["head"] = noise(2 * MiB, step)
            saved = trainer.save("run", tree, step=step)
            np.testing.assert_equal(worker.load("run"), tree)
            assert team.carried() < 100_000
        assert saved.new_bytes == 2 * MiB
        owner.delete("run@1"), owner.gc()  # This rewrites the pack with the frozen array.
        assert owner.store.summary().stored_bytes < 8 * MiB
        for _ in range(2):  # The first load finds out that its URL is stale.
            team.carried(), np.testing.assert_equal(worker.load("run"), tree)
        assert team.carried() < 100_000 and owner.verify().ok and owner.verify(full=False).ok


def test_slowly_changing_weights_are_still_stored_and_followed_as_patches(team):
    weights = noise(MiB, 0)
    with team.open() as trainer, team.open("read") as worker:
        follower = worker.follow("run")
        for step in range(4):
            weights[step] += 1
            saved = trainer.save("run", weights)
            assert np.array_equal(follower.fetch().apply(), weights)
            assert step != 1 or saved.new_bytes < 1000


def test_a_signed_put_creates_only_its_one_object_at_its_size(team):
    signed = team.post(team.token("save"), f"/v1/uploads/{uuid.uuid4().hex}/sign", size=4).json()
    with httpx.Client(trust_env=False) as http:

        def put(data, url=signed["url"], headers=(("If-None-Match", "*"),)):
            return http.put(url, content=data, headers=headers).status_code

        assert put(b"longer") == put(b"data", headers=()) == 403
        assert put(b"data", signed["url"].replace(signed["pack"], "0" * 48)) == 403
        assert (put(b"data"), put(b"more"), put(b"more", headers=())) == (200, 412, 403)
        assert http.get(signed["url"]).status_code == 403


def test_roles_projects_and_quotas_hold(team, running):
    with team.open() as vault:
        vault.save("run", noise(MiB, 0))
        pack = vault.inspect("run").content.listed()[0].pack
        with pytest.raises(treevault.StorageFull, match="quota"):
            vault.save("run", noise(31 * MiB, 1))
    assert team.post(team.token("read"), "/v1/packs/sign", pack=pack).json()["url"]
    route = f"/v1/uploads/{uuid.uuid4().hex}/sign"
    assert team.post(team.token("read"), route, size=1).status_code == 403
    other = base(running[0].project()) + "/v1/packs/sign"
    assert running[0].http.post(other, json={"pack": pack}).json()["url"] is None


def test_a_url_counts_against_the_quota_while_it_can_be_used(team):
    token, first, second = team.token("save"), uuid.uuid4().hex, uuid.uuid4().hex
    assert team.post(token, f"/v1/uploads/{first}/sign", size=20 * MiB).json()["url"]
    with team.open("write") as vault:
        vault.store.release(first), vault.gc()
    assert team.post(token, f"/v1/uploads/{second}/sign", size=20 * MiB).status_code == 507


@pytest.mark.parametrize("lie", ["whole", "patch"])
def test_a_false_claim_spoils_no_other_callers_checkpoint(team, monkeypatch, lie):
    honest = noise(MiB, 0)
    with team.open("write") as liar, team.open() as victim, monkeypatch.context() as patch:
        if lie == "patch":
            liar.save_async("run", honest).result()
            honest[7] += 1
            make = copies.make_patch
            patch.setattr(copies, "make_patch", lambda base, _, width: make(base, base, width))
        else:
            put = direct.Direct.put

            def put_zeros(self, route, pieces):
                zeros = [p._replace(data=bytes(len(p.data)), volatile=False) for p in pieces]
                return put(self, route, zeros)

            patch.setattr(direct.Direct, "put", put_zeros)
        liar.save("run", honest)
        patch.undo()
        victim.fork("run", "fork")
        for run in ("other", "fork", "run"):
            victim.save(run, honest)
            assert np.array_equal(victim.load(run), honest)
        assert len(liar.verify().damage) == 2


def test_an_array_that_changes_on_its_way_is_not_sent():
    array = noise(MiB, 0)
    piece = Piece(array.data, volatile=True, hash=chunk_hash(array.data))
    assert direct._md5([piece])
    array[0] += 1
    assert direct._md5([piece]) is None


def test_the_bucket_refuses_a_bit_that_flips_on_the_way(team, monkeypatch):
    def flip(method, path, headers, body, pass_on=team.relay.pass_on):
        if method == "PUT" and "X-Amz-Signature" in path:
            body = bytes([body[0] ^ 1]) + body[1:]
        return pass_on(method, path, headers, body)

    monkeypatch.setattr(team.relay, "pass_on", flip)
    with team.open() as vault:
        vault.save("run", noise(MiB, 0))
        assert team.carried() > MiB and np.array_equal(vault.load("run"), noise(MiB, 0))


@pytest.mark.parametrize(
    "fault", ["drop", "cut", refusal(403, "AccessDenied")], ids=["drop", "cut", "403"]
)
def test_what_the_bucket_fails_goes_through_the_server(team, fault, caplog):
    team.relay.fault = lambda method, path: fault if "X-Amz-Signature" in path else None
    with team.open() as vault:
        vault.save("run", noise(MiB, 0))
        assert np.array_equal(vault.load("run"), noise(MiB, 0))
    assert team.carried() > MiB and "Signature" not in caplog.text
    assert ("go through the server" in caplog.text) == (type(fault) is tuple)


def test_on_azure_only_reads_are_direct(azurite):
    with (
        Server(azurite.location(), direct=True, environment=azurite.environment) as server,
        treevault.open(server.url) as vault,
    ):
        vault.save("run", noise(MiB, 0))
        assert np.array_equal(vault.load("run"), noise(MiB, 0))
        vault.runs()
        routes = {line["path"].rpartition("/")[2] for line in server.requests()}
    assert "chunks" in routes and "read" not in routes
