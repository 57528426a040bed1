"""The client's path, from a client that gets it wrong."""

import json

import pytest
import zstandard

from tests.app.server.probes import MiB, noise, problem
from treevault.client import wire
from treevault_schemas.chunks import Blob, Chunk, hash_of

FRAMES = {"content-type": wire.FRAMES}
LEAF = {"type": None, "context": None, "children_spec": []}


def chunk(data):
    return Chunk(Blob(hash_of(data), len(data)), data)


def framed(*chunks):
    return b"".join(wire.blob_frames(chunks))


def packed(text):
    frame = zstandard.compress(text)
    return wire.COMMIT_HEAD.pack(len(frame)) + frame


def commit_of(run, blob, size, row):
    """A dict of one uint8 array."""
    content = {
        "treespec": [1, {"type": "builtins.dict", "context": '["w"]', "children_spec": [LEAF]}],
        "types": {},
        "blobs": [blob],
        "forms": [{"dtype": "uint8", "shape": [size]}],
        "leaves": [[0, *row]],
    }
    return packed(json.dumps({"run": run, "content": content}).encode())


@pytest.fixture
def post(http, run):
    return lambda to, body: http.post(f"/v1/uploads/{run}/{to}", content=body, headers=FRAMES)


def test_a_blob_is_missing_until_it_arrives_with_its_hash(http, run, post):
    good = chunk(run.encode())

    def missing():
        return http.post(f"/v1/uploads/{run}/missing", json={"blobs": [good.blob]}).json()["blobs"]

    problem(post("blobs", framed(good._replace(data=b"x" * 32))), 422, "invalid_input")
    for length in 1, 37, 40:
        problem(post("blobs", framed(good)[:length]), 422, "invalid_input")
    problem(post("blobs", framed(good._replace(planes=3))), 422, "invalid_input")
    problem(post("blobs", wire.BLOB_HEAD.pack(bytes(32), 2**32 - 1, 0)), 422, "invalid_input")
    assert missing() == [list(good.blob)]
    assert post("blobs", framed(good)).status_code == 204
    assert missing() == []


@pytest.mark.parametrize("inline", [True, False])
def test_a_small_leaf_must_have_the_hash_of_its_bytes(http, run, checkpoints, post, inline):
    pack = chunk(run.encode())
    if not inline:
        post("blobs", framed(pack)).raise_for_status()

    def commit(offset):
        row = [0, offset, hash_of(pack.data[8:24])[:32]]
        return post("commit", commit_of(run, pack.blob, 16, row) + framed(pack) * inline)

    for offset in 9, 17:
        assert problem(commit(offset), 422, "invalid_input")["path"] == "['w']"
    assert http.get(checkpoints).json()["items"] == []
    assert commit(8).status_code == 201
    assert http.get(f"{checkpoints}/0").json()["w"]["$array"] == list(pack.data[8:24])


def test_a_manifest_must_fit_blobs_that_are_there(http, run, checkpoints, post):
    big = chunk(noise(MiB, 77).tobytes())
    problem(post("commit", commit_of(run, big.blob, MiB, [[0]])), 409, "missing_blobs")
    problem(post("commit", commit_of(run, big.blob, 1, [0, 0, "0" * 32])), 409, "missing_blobs")
    post("blobs", framed(big)).raise_for_status()
    problem(post("commit", commit_of(run, big.blob, MiB + 1, [[0]])), 422, "invalid_input")
    lied = post("commit", commit_of(run, [big.blob.hash, 2 * MiB], 2 * MiB, [[0]]))
    assert lied.status_code in (409, 422)
    assert http.get(checkpoints).json()["items"] == []
    post("commit", commit_of(run, big.blob, MiB, [[0]])).raise_for_status()
    assert post("commit", commit_of(run, big.blob, MiB, [[0]])).json()["step"] == 0


def test_a_wrong_size_does_not_mark_a_good_blob_as_damaged(http, run, post):
    good = chunk(run.encode())
    post("blobs", framed(good)).raise_for_status()
    hash = good.blob.hash
    for wrong in [hash, 31, 0, 31, hash], [hash, 32, 0, 8, "0" * 32], [hash, 32, 0, 32, "0" * 64]:
        reply = http.post("/v1/blobs/read", json={"extents": [wrong]})
        assert reply.content == wire.DAMAGED + bytes(wrong[3])
    assert (
        http.post(f"/v1/uploads/{run}/missing", json={"blobs": [good.blob]}).json()["blobs"] == []
    )
    outside = http.post("/v1/blobs/read", json={"extents": [[hash, 32, 30, 8, hash]]})
    problem(outside, 422, "invalid_input")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        bytes(8),
        wire.COMMIT_HEAD.pack(30) + bytes(30),
        packed(b"{}")[:-1],
        packed(b"{}"),
        packed(b""),
        packed(b"\xff"),
        packed(b"[" * 100_000),
        packed(b'{"run": "r", "content": null}'),
        packed(b'{"run": "r", "content": null, "metrics": {"$float": "nan"}}'),
        packed(b'{"run": "r", "content": null, "metrics": {"loss": "low"}}'),
    ],
    ids=lambda body: body[-8:].hex(),
)
def test_a_malformed_commit_is_refused(post, body):
    problem(post("commit", body), 422, "invalid_input")


def test_a_commit_is_measured_before_it_is_unpacked_or_parsed(post):
    problem(post("commit", wire.COMMIT_HEAD.pack(2**60)), 413, "too_large")
    claims_a_terabyte = bytes.fromhex("28b52ffde0") + (2**40).to_bytes(8, "little") + bytes(9)
    problem(post("commit", wire.COMMIT_HEAD.pack(22) + claims_a_terabyte), 413, "too_large")
    problem(post("commit", packed(b"[" + b"[]," * (6 * MiB) + b"[]]")), 413, "too_large")
