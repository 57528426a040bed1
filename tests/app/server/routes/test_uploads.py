"""The client's path, from a client that gets it wrong."""

import json

import pytest
import zstandard

from tests.app.server.probes import MiB, noise, problem
from treevault.client import wire
from treevault_schemas.chunks.chunk import Patches, Piece, chunk_hash

FRAMES = {"content-type": wire.FRAMES}
LEAF = {"type": None, "context": None, "children_spec": []}


def piece(data, **fields):
    return Piece(data, hash=chunk_hash(data))._replace(**fields)


def framed(*pieces, **members):
    texts = {name: json.dumps(value).encode() for name, value in members.items()}
    return b"".join(wire.frames(pieces, **texts))


def packed(text):
    frame = zstandard.compress(text)
    return wire.HEAD.pack(len(frame)) + frame


def commit_of(run, size, hash, pack, offset, stored, *pieces):
    """A dict of one uint8 array."""
    content = {
        "treespec": [1, {"type": "builtins.dict", "context": '["w"]', "children_spec": [LEAF]}],
        "types": {},
        "forms": [{"dtype": "uint8", "shape": [size]}],
        "leaves": [[0]],
        "files": {},
        "packs": [pack],
        "chunks": [[hash, 0, offset, stored]],
    }
    return framed(*pieces, commit={"run": run}, content=content)


@pytest.fixture
def post(http, run):
    return lambda to, body: http.post(f"/v1/uploads/{run}/{to}", content=body, headers=FRAMES)


def test_a_piece_is_stored_only_if_it_arrives_whole_and_with_its_hash(run, post):
    good = piece(run.encode())
    whole = framed(good)
    for bad in (
        framed(good._replace(data=b"x" * 32)),
        framed(good._replace(width=3)),
        framed(good._replace(hash="../x")),
        packed(b'{"pieces": [["%s", 4294967295, 1, false, "", null]]}' % (b"0" * 64)),
        *(whole[:length] for length in (1, 20, len(whole) - 1)),
        whole + b"more",
    ):
        problem(post("chunks", bad), 422, "invalid_input")
    asked = framed(wanted=[[good.hash, 32, ""]])
    assert post("look-up", asked).json()["answers"][0]["chunk"] is None
    (row,) = post("chunks", whole).json()["chunks"]
    post("commit", commit_of(run, *row)).raise_for_status()
    assert post("look-up", asked).json()["answers"][0]["chunk"] == row


def test_a_chunk_that_comes_with_the_commit_must_have_the_hash_of_its_bytes(
    http, run, checkpoints, post
):
    sent = piece(run.encode())
    for hash, number in [("0" * 32, 0), (sent.hash, 1)]:
        problem(
            post("commit", commit_of(run, 32, hash, "", number, 32, sent)), 422, "invalid_input"
        )
    assert http.get(checkpoints).json()["items"] == []
    assert post("commit", commit_of(run, 32, sent.hash, "", 0, 32, sent)).status_code == 201
    assert http.get(f"{checkpoints}/0").json()["w"]["$array"] == list(sent.data)


def test_a_manifest_must_fit_chunks_that_are_there(http, run, checkpoints, post):
    big = piece(noise(MiB, 77).tobytes())
    unsent = commit_of(run, MiB, big.hash, run + "0" * 16, 0, MiB)
    problem(post("commit", unsent), 409, "missing_chunks")
    ((size, hash, pack, offset, stored),) = post("chunks", framed(big)).json()["chunks"]
    for lie in [(size + 1, hash, pack, offset, stored), (size, "0" * 64, pack, offset, stored)]:
        problem(post("commit", commit_of(run, *lie)), 422, "invalid_input")
    problem(post("commit", commit_of(run, size, hash, pack, 1, stored)), 409, "missing_chunks")
    assert http.get(checkpoints).json()["items"] == []
    for _ in range(2):
        assert post("commit", commit_of(run, size, hash, pack, offset, stored)).json()["step"] == 0


def test_a_patch_needs_the_base_that_the_run_has(run, post):
    patch = piece(b"patch", slot=f"{MiB}#1.0", patches=Patches("0" * 64, "1" * 64, MiB))
    problem(post(f"chunks?run={run}", framed(patch)), 409, "missing_chunks")


def test_a_read_reaches_only_packs_and_a_false_report_harms_nothing(http, run, post):
    (row,) = post("chunks", framed(piece(run.encode()))).json()["chunks"]
    post("commit", commit_of(run, *row)).raise_for_status()
    pack = row[2]

    def read(*span):
        return http.post("/v1/packs/read", json={"spans": [span]})

    assert read(pack, 8, 16).content == run.encode()[8:24]
    assert read("0" * 48, 0, 4).content == b"\xa5" * 4
    for span in [("../treevault.json", 0, 4), (pack, -1, 4), (pack, 0, 5 * MiB)]:
        problem(read(*span), 422, "invalid_input")
    assert http.post("/v1/packs/suspect", json={"packs": [pack]}).status_code == 204
    assert post("look-up", framed(wanted=[[row[1], 32, ""]])).json()["answers"][0]["chunk"] == row


@pytest.mark.parametrize(
    "body",
    [
        b"",
        bytes(8),
        wire.HEAD.pack(30) + bytes(30),
        packed(b"{}")[:-1],
        packed(b"{}"),
        packed(b""),
        packed(b"\xff"),
        packed(b"[" * 100_000),
        framed(commit={"run": "r"}, content=None),
        framed(commit={"run": "r", "metrics": {"$float": "nan"}}, content=None),
        framed(commit={"run": "r", "metrics": {"loss": "low"}}, content=None),
        framed(commit={"run": "r", "original": {"id": 1}}, content=None),
    ],
    ids=lambda body: body[-8:].hex(),
)
def test_a_malformed_commit_is_refused(post, body):
    problem(post("commit", body), 422, "invalid_input")


def test_a_commit_is_measured_before_it_is_unpacked_or_parsed(post):
    problem(post("commit", wire.HEAD.pack(2**60)), 413, "too_large")
    claims_a_terabyte = bytes.fromhex("28b52ffde0") + (2**40).to_bytes(8, "little") + bytes(9)
    problem(post("commit", wire.HEAD.pack(22) + claims_a_terabyte), 413, "too_large")
    problem(post("commit", packed(b"[" + b"[]," * (6 * MiB) + b"[]]")), 413, "too_large")
