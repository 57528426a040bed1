import io
import json
import subprocess

import httpx
import msgpack
import numpy as np
import pytest
import safetensors.numpy

import treevault
from tests.app.server.probes import MiB, flip_a_bit, noise, problem
from treevault.formats import FORMATS

TREE = {
    "lr": 0.001,
    "layers": [64, 64],
    "w": {"$array": [[1, 2], [3, 4]], "dtype": "float32", "shape": [2, 2]},
    "betas": {"$type": "builtins.tuple", "children": [0.9, 0.999]},
    "by_id": {"$type": "builtins.dict", "items": [[0, "int keys stay int"]]},
}
JSON = {"content-type": "application/json"}


def test_a_save_answers_with_its_checkpoint_and_location(http, run, checkpoints):
    query = {"step": 7, "tag": ["a", "b"], "metric": ["val:loss:2.5", "x:nan"], "meta": '{"n": 1}'}
    reply = http.post(checkpoints, params=query, json=TREE)
    assert (reply.status_code, reply.headers["location"]) == (201, f"{checkpoints}/7")
    saved = reply.json()
    assert (saved["ref"], saved["tags"], saved["nbytes"]) == (f"{run}@7", ["a", "b"], 16)
    assert saved["metrics"] == {"val:loss": 2.5, "x": {"$float": "nan"}}
    assert saved["meta"] == {"n": 1}
    assert http.get(f"{checkpoints}/a/info").json() == saved
    loaded = http.get(f"{checkpoints}/latest")
    assert (loaded.json(), loaded.headers["treevault-step"]) == (TREE, "7")


@pytest.mark.parametrize("name", FORMATS)
def test_what_a_get_returns_posts_back_as_the_same_tree(http, checkpoints, name):
    http.post(checkpoints, json=TREE).raise_for_status()
    got = http.get(f"{checkpoints}/0", headers={"accept": FORMATS[name].media_type})
    assert got.headers["content-type"] == FORMATS[name].media_type
    headers = {"content-type": got.headers["content-type"]}
    http.post(checkpoints, content=got.content, headers=headers).raise_for_status()
    assert http.get(f"{checkpoints}/1").json() == TREE


def test_files_of_stock_libraries_stream_in_and_out(http, checkpoints):
    arrays = {"big": noise(9 * MiB), "small": np.arange(5.0)}
    body = safetensors.numpy.save(arrays)
    chunks = (body[at : at + 100_001] for at in range(0, len(body), 100_001))
    http.post(checkpoints, params={"format": "safetensors"}, content=chunks).raise_for_status()
    loaded = np.load(io.BytesIO(http.get(f"{checkpoints}/0?format=npz").content))
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)
    document = msgpack.unpackb(http.get(f"{checkpoints}/0?format=msgpack").content)
    assert document["big"]["$array"] == arrays["big"].tobytes()


def test_a_subtree_a_slice_and_the_flat_form(http, checkpoints):
    http.post(checkpoints, json=TREE).raise_for_status()

    def get(**query):
        return http.get(f"{checkpoints}/0", params=query)

    assert get(path="['layers']").json() == [64, 64]
    assert get(path="['w']", slice=":,1").json()["$array"] == [2, 4]
    assert get(flat=True).json()["$treespec"] == http.get(f"{checkpoints}/0/treespec").json()
    assert problem(get(path="['layer']"), 404, "path_not_found")["path"] == "['layer']"
    problem(get(path="['w']", slice="1:2:0"), 422, "invalid_input")


def test_a_step_is_replaced_only_on_request(http, checkpoints):
    assert http.post(f"{checkpoints}?step=1&tag=prod", json=[1]).status_code == 201
    assert http.post(f"{checkpoints}?step=1", json=[1]).status_code == 201
    problem(http.post(f"{checkpoints}?step=1", json=[2]), 409, "conflict")
    problem(http.post(f"{checkpoints}?step=1&overwrite=true", json=[2]), 409, "conflict")
    http.post(f"{checkpoints}?step=1&overwrite=true&force=true", json=[2]).raise_for_status()
    assert http.get(f"{checkpoints}/1").json() == [2]


def test_an_idempotency_key_saves_once_and_only_for_its_own_request(http, run, checkpoints):
    key = {"idempotency-key": run}
    problem(http.post(checkpoints, content="[", headers=key | JSON), 422, "invalid_input")
    first, second = (http.post(checkpoints, json=TREE, headers=key).json() for _ in range(2))
    assert first == second
    problem(http.post(checkpoints, json=[1], headers=key), 409, "conflict")
    problem(http.post(f"{checkpoints}?step=5", json=TREE, headers=key), 409, "conflict")
    problem(http.post(f"{checkpoints}?tag=t", json=TREE, headers=key), 409, "conflict")
    problem(http.post(f"/v1/runs/{run}2/checkpoints", json=TREE, headers=key), 409, "conflict")
    assert http.post(checkpoints, json=TREE, headers=key).json() == first
    assert http.get(checkpoints).json()["items"] == [first]


def test_a_forgotten_content_type_is_named(shared, run, checkpoints):
    for method, path in ("POST", checkpoints), ("PUT", f"/v1/runs/{run}/retention"):
        command = ["curl", "-s", "-X", method, "-d", "{}", shared.url + path]
        document = json.loads(subprocess.check_output(command))
        assert document["status"] == 415
        assert "-H 'Content-Type: application/json'" in document["detail"]


@pytest.mark.parametrize(
    ("body", "code", "path"),
    [
        ('{"w": {"$array": [300], "dtype": "int8"}}', "invalid_input", "['w']"),
        ('{"w": {"$array": "AAAA", "dtype": "float32", "shape": [9]}}', "invalid_input", "['w']"),
        ('{"w": {"$array": [1], "dtype": "float33"}}', "invalid_input", "['w']"),
        ('{"s": {"$type": "no.Such", "fields": {}}}', "unknown_type", "['s']"),
        ('{"a": {"b": 1, "b": 2}}', "invalid_input", "['a']"),
        ('{"\\ud800": {"$array": [null], "dtype": "int8"}}', "invalid_input", "['\\ud800']"),
        ('{"a": [1, 2', "invalid_input", None),
        ("", "invalid_input", None),
    ],
)
def test_a_bad_body_names_its_place_and_leaves_nothing(http, checkpoints, body, code, path):
    document = problem(http.post(checkpoints, content=body, headers=JSON), 422, code)
    assert document.get("path") == path
    assert http.get(checkpoints).json()["items"] == []


@pytest.mark.parametrize(
    "query",
    [
        "setp=1",
        "step=1&step=2",
        "step=-1",
        f"step={2**63}",
        "metric=loss",
        "metric=2.3",
        "metric=a:1&metric=a:2",
        "metric=a:1e999",
        "meta=[1]",
        "meta={",
        'meta={"a":1,"a":2}',
        'meta={"a":1e999}',
        "meta=" + "[" * 5000,
        "tag=latest",
        "tag=%FF",
        "format=pickle",
    ],
    ids=lambda query: query[:30],
)
def test_a_bad_query_saves_nothing(http, checkpoints, query):
    problem(http.post(f"{checkpoints}?{query}", json=1), 422, "invalid_input")
    assert http.get(checkpoints).json()["items"] == []


def test_only_a_missing_checkpoint_is_not_found(http, checkpoints):
    problem(http.get(f"{checkpoints}/latest"), 404, "not_found")
    problem(http.get("/v1/nothing"), 404, "no_route")
    problem(http.patch(checkpoints), 405, "method_not_allowed")
    problem(http.get("/v1/runs/a%2Fb/checkpoints"), 422, "invalid_input")


def test_damage_is_a_500_or_a_broken_transfer(shared, http, run, checkpoints, tmp_path):
    with treevault.open(shared.url) as vault:
        vault.save(run, {"good": noise(12 * MiB, 1), "bad": noise(MiB, 2)})
    flip_a_bit(shared, run, "['bad']")
    reply = http.get(f"{checkpoints}/0", params={"path": "['bad']"})
    assert problem(reply, 500, "damaged")["path"] == "['bad']"
    for name in FORMATS:
        url = f"{shared.url}{checkpoints}/0?format={name}"
        curl = subprocess.run(
            ["curl", "-s", "-o", tmp_path / name, "-w", "%{http_code}", url], capture_output=True
        )
        assert (curl.stdout, curl.returncode) == (b"200", 18)  # 18: a partial file.
        with pytest.raises(httpx.RemoteProtocolError):
            http.get(url)
    found = http.post("/v1/verify").json()
    assert not found["ok"]
    assert [item["paths"] for item in found["damage"] if item["ref"] == f"{run}@0"] == [["['bad']"]]
    assert http.delete(f"{checkpoints}/0").status_code == 204


def test_a_download_may_be_cast(http, checkpoints):
    http.post(checkpoints, json=TREE)
    whole = http.get(f"{checkpoints}/latest", params={"dtype": "float16"}).json()
    assert whole == TREE | {"w": TREE["w"] | {"dtype": "float16"}}
    query = {"path": "w", "slice": "1", "format": "raw"}
    plain = http.get(f"{checkpoints}/latest", params=query)
    query["dtype"] = "float64"
    cast = http.get(f"{checkpoints}/latest", params=query, headers={"range": "bytes=3-"})
    assert cast.content == np.array([3.0, 4.0]).tobytes()[3:]
    assert cast.headers["etag"] != plain.headers["etag"]
    assert http.get(f"{checkpoints}/latest", params={"dtype": "int8"}).status_code == 422
