import io
import subprocess
import uuid

import httpx
import numpy as np
import pytest
import safetensors.numpy

import treevault
from tests.app.server.probes import MiB, noise, problem
from tests.servers import Server

WEIGHTS = {"w": noise(5 * MiB).reshape(5, -1), "b": np.arange(3.0)}
FILES = {"config.json": b"{}", "a b/ü#%.html": b"<script>", "big": noise(5 * MiB, 1).tobytes()}
TARGETS = ["?format=safetensors", "?format=npy&path=['w']", "/files/big"]


@pytest.fixture(scope="module")
def client(shared):
    with treevault.open(shared.url) as vault:
        yield vault


@pytest.fixture(scope="module")
def saved(client):
    run = uuid.uuid4().hex
    client.save(run, WEIGHTS, step=3, files=FILES | {"empty": b""})
    return f"/v1/runs/{run}/checkpoints/3"


@pytest.fixture(params=TARGETS)
def url(request, saved):
    return saved + request.param


def test_head_has_the_headers_of_get(http, url):
    got, head = http.get(url), http.head(url)
    assert int(got.headers["content-length"]) == len(got.content) >= 5 * MiB
    for name in "content-length", "etag", "accept-ranges", "content-type", "treevault-id":
        assert head.headers[name] == got.headers[name]


def test_ranges_are_served(http, url):
    whole = http.get(url).content
    size = len(whole)
    for text, start, stop in [
        ("0-7", 0, 8),
        ("4194000-", 4194000, size),
        ("-5", size - 5, size),
        ("9-99999999", 9, size),
    ]:
        reply = http.get(url, headers={"range": f"bytes={text}"})
        assert (reply.status_code, reply.content) == (206, whole[start:stop])
        assert reply.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
    for text in f"{size}-", "-0":
        past = http.get(url, headers={"range": f"bytes={text}"})
        problem(past, 416, "bad_range")
        assert past.headers["content-range"] == f"bytes */{size}"
    for ignored in "bytes=0-1,4-5", "bytes=-", "items=0-1":
        reply = http.get(url, headers={"range": ignored})
        assert (reply.status_code, len(reply.content)) == (200, size)


def test_conditions_go_by_the_etag(http, url):
    etag = http.head(url).headers["etag"]
    for headers, status in [
        ({"if-none-match": f'"other", W/{etag}'}, 304),
        ({"if-none-match": "*"}, 304),
        ({"if-none-match": '"other"'}, 206),
        ({"if-range": etag}, 206),
        ({"if-range": f"W/{etag}"}, 200),
        ({"if-range": "Wed, 21 Oct 2026 07:28:00 GMT"}, 200),
        ({"if-match": etag}, 206),
        ({"if-match": '"other"'}, 412),
    ]:
        reply = http.get(url, headers=headers | {"range": "bytes=0-0"})
        assert reply.status_code == status, headers
        assert status == 412 or reply.headers["etag"] == etag


def test_curl_resumes(shared, http, saved, tmp_path):
    url, file = f"{shared.url}{saved}?format=safetensors", tmp_path / "model.safetensors"
    file.write_bytes(http.get(url).content[: 3 * MiB + 1])
    subprocess.run(["curl", "-fsS", "--noproxy", "*", "-C", "-", "-o", file, url], check=True)
    np.testing.assert_equal(safetensors.numpy.load_file(file), WEIGHTS)


def test_an_overwrite_changes_the_etag_and_ends_a_pinned_download(http, client, run, checkpoints):
    client.save(run, {"w": np.zeros(3)}, step=0, files={"f": b"old"})
    urls = f"{checkpoints}/0?format=safetensors&", f"{checkpoints}/0/files/f?"
    before = [http.head(url).headers for url in urls]
    assert http.get(f"{urls[0]}id={before[0]['treevault-id']}").status_code == 200
    client.save(run, {"w": np.ones(3)}, step=0, files={"f": b"new"}, overwrite=True)
    for url, old in zip(urls, before, strict=True):
        assert (
            http.get(url, headers={"range": "bytes=1-", "if-range": old["etag"]}).status_code == 200
        )
        problem(http.get(f"{url}id={old['treevault-id']}"), 409, "conflict")


def test_a_leaf_comes_under_its_own_name(http, saved):
    reply = http.get(f"{saved}?path=['w']&slice=1:3,:4", headers={"accept": "application/x-npy"})
    assert np.array_equal(np.load(io.BytesIO(reply.content)), WEIGHTS["w"][1:3, :4])
    assert reply.headers["content-disposition"].endswith("-3-w.npy")
    raw = http.get(f"{saved}?path=['b']&format=raw")
    assert raw.content == WEIGHTS["b"].tobytes()
    assert (raw.headers["treevault-dtype"], raw.headers["treevault-shape"]) == ("float64", "3")
    problem(http.get(f"{saved}?format=raw"), 422, "unsupported")


def test_a_format_of_unknown_length_answers_head_and_offers_no_ranges(http, saved):
    head = http.head(f"{saved}?format=npz")
    assert head.status_code == 200
    assert {"content-length", "accept-ranges"}.isdisjoint(head.headers)
    assert http.get(f"{saved}?path=['b']", headers={"range": "bytes=1-2"}).status_code == 200


def test_files_are_listed_a_page_at_a_time(http, saved):
    first = http.get(f"{saved}/files?limit=3").json()
    assert first["items"] == [{"name": name, "size": len(FILES[name])} for name in sorted(FILES)]
    rest = http.get(f"{saved}/files", params={"after": first["next"]}).json()
    assert rest == {"items": [{"name": "empty", "size": 0}], "next": None}


def test_a_file_is_never_a_page(http, saved):
    reply = http.get(f"{saved}/files/a%20b/%C3%BC%23%25.html", headers={"accept": "text/html"})
    assert reply.content == b"<script>"
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["content-disposition"] == "attachment; filename*=UTF-8''%C3%BC%23%25.html"
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in reply.headers.get_list("content-security-policy")


def test_an_empty_file_and_a_missing_one_differ(http, saved):
    assert http.get(f"{saved}/files/empty").raise_for_status().content == b""
    missing = problem(http.get(f"{saved}/files/config.jsn"), 404, "path_not_found")
    assert "did you mean 'config.json'" in missing["detail"]


@pytest.mark.parametrize("size", [0, 10, 9 * MiB])
@pytest.mark.parametrize("chunked", [False, True])
def test_a_file_is_added_later(http, client, run, checkpoints, size, chunked):
    client.save(run, {"step": 1}, step=1, files={"first": b"1"})
    data = noise(size, 2).tobytes()
    reply = http.put(
        f"{checkpoints}/latest/files/a/b%20c", content=iter([data]) if chunked else data
    )
    assert (reply.status_code, reply.headers["location"]) == (201, f"{checkpoints}/1/files/a/b%20c")
    assert (client.load(run), dict(client.files(run))) == (
        {"step": 1},
        {"a/b c": data, "first": b"1"},
    )
    assert http.get(f"{checkpoints}/1/files/a%2Fb%20c").content == data


def test_a_file_is_replaced_only_when_asked(http, client, run, checkpoints):
    client.save(run, 0, step=1, files={"f": b"old"}, tags=["prod"])
    url = f"{checkpoints}/1/files/f"
    assert http.put(url, content=b"old").status_code == 201
    problem(http.put(url, content=b"new"), 409, "conflict")
    problem(http.put(f"{url}?overwrite=true", content=b"new"), 409, "conflict")
    for name in "f/below", "%2E%2E/up", "a%5Cb", "":
        problem(http.put(f"{checkpoints}/1/files/{name}", content=b"new"), 422, "invalid_input")
    problem(http.put(f"{checkpoints}/2/files/f", content=b"new"), 404, "not_found")
    assert dict(client.files(run)) == {"f": b"old"}
    assert http.put(f"{url}?overwrite=true&force=true", content=b"new").status_code == 201
    assert http.get(url).content == b"new"


def test_a_kept_manifest_does_not_hide_damage(tmp_path):
    with Server(tmp_path / "data") as server:
        url = f"{server.url}/v1/runs/r/checkpoints"
        httpx.post(url, json=[1])
        assert httpx.get(f"{url}/0").json() == [1]
        for pack in [file for file in (server.data / "packs").rglob("*") if file.is_file()]:
            pack.unlink()
        problem(httpx.get(f"{url}/0"), 500, "damaged")
