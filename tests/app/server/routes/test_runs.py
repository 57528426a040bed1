import pytest

from tests.app.server.probes import problem


def steps(http, checkpoints):
    return [item["step"] for item in http.get(checkpoints).json()["items"]]


def pages(http, path):
    page = http.get(path, params={"limit": 2}).json()
    yield page["items"]
    while page["next"]:
        page = http.get(path, params={"limit": 2, "after": page["next"]}).json()
        yield page["items"]


def test_lists_come_in_pages(http, run, checkpoints):
    for step in 10, 2, 33, 4, 5:
        http.post(checkpoints, params={"step": step}, json=step).raise_for_status()
    listed = [[item["step"] for item in page] for page in pages(http, checkpoints)]
    assert listed == [[2, 4], [5, 10], [33]]
    [ours] = [item for page in pages(http, "/v1/runs") for item in page if item["name"] == run]
    assert (ours["checkpoints"], ours["latest_step"]) == (5, 5)
    problem(http.get(checkpoints, params={"after": "x"}), 422, "invalid_input")


def test_a_tag_moves_and_protects(http, run, checkpoints):
    tag = f"/v1/runs/{run}/tags/prod"
    for value in "old", "new":
        http.post(checkpoints, json=value).raise_for_status()
    assert http.put(tag, json={"at": "latest"}).json()["step"] == 1
    assert http.put(tag, json={"at": 0}).json()["tags"] == ["prod"]
    assert http.get(f"{checkpoints}/prod").json() == "old"
    problem(http.delete(f"{checkpoints}/0"), 409, "conflict")
    assert http.delete(tag).status_code == 204
    problem(http.delete(tag), 404, "not_found")
    http.put(tag, json={"at": 1}).raise_for_status()
    assert http.delete(f"{checkpoints}/prod?force=true").status_code == 204
    assert steps(http, checkpoints) == [0]


def test_a_delete_by_id_spares_another_checkpoint_at_that_step(http, checkpoints):
    old = http.post(checkpoints, json="old").json()["id"]
    new = http.post(f"{checkpoints}?step=0&overwrite=true", json="new").json()["id"]
    problem(http.delete(f"{checkpoints}/0?id={old}"), 409, "conflict")
    problem(
        http.post(f"{checkpoints}?step=0&overwrite=true&replaces={old}", json=1), 409, "conflict"
    )
    assert http.delete(f"{checkpoints}/0?id={new}").status_code == 204


def test_a_body_is_not_ignored_where_a_route_takes_none(http, checkpoints):
    http.post(checkpoints, json="kept").raise_for_status()
    refused = http.request("DELETE", f"{checkpoints}/0", json={"id": "another"})
    assert "'id'] go in the URL" in problem(refused, 422, "invalid_input")["detail"]
    problem(http.post("/v1/gc", json={"dry_run": True}), 422, "invalid_input")
    assert http.request("DELETE", f"{checkpoints}/0", json={}).status_code == 204


def test_retention_has_a_dry_run_and_applies_after_each_commit(http, run, checkpoints):
    retention, policy = f"/v1/runs/{run}/retention", {"keep_best": 1, "metric": "loss"}
    for loss in 3, 1, 2, 4:
        http.post(f"{checkpoints}?metric=loss:{loss}", json=loss).raise_for_status()
    problem(http.put(f"{retention}?dryrun=true", json=policy), 422, "invalid_input")
    dry = http.put(f"{retention}?dry_run=true", json=policy).json()
    assert [item["step"] for item in dry["removed"]] == [0, 2]
    assert steps(http, checkpoints) == [0, 1, 2, 3]
    assert http.get(retention).json()["keep_best"] is None
    assert http.put(retention, json=policy).json()["removed"] == dry["removed"]
    http.post(checkpoints, json=5).raise_for_status()
    assert steps(http, checkpoints) == [1, 4]
    assert http.get(f"{checkpoints}/best").json() == 1


@pytest.mark.parametrize(
    "body",
    [
        '{"keep_lats": 1}',
        '{"keep_last": true}',
        '{"keep_last": 9, "keep_last": 1}',
        '{"keep_best": 1}',
        '{"metric": "\\ud800"}',
        '{"\\ud800": 1}',
        "[" * 100_000,
        b"\xff",
        "",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_bad_policy_is_refused(http, run, body):
    headers = {"content-type": "application/json"}
    reply = http.put(f"/v1/runs/{run}/retention", content=body, headers=headers)
    problem(reply, 422, "invalid_input")


def test_a_described_type_can_be_named_by_a_body(http, run, checkpoints):
    name, described = f"demo.State{run}", {"kind": "dataclass", "fields": ["step", "params"]}
    tree = {"$type": name, "fields": {"step": 7, "params": {}}}
    problem(http.post(checkpoints, json=tree), 422, "unknown_type")
    problem(http.get(f"/v1/types/{name}"), 404, "unknown_type")
    assert http.put(f"/v1/types/{name}", json=described).json() == described
    assert http.get(f"/v1/types/{name}").json() == described
    http.post(checkpoints, json=tree).raise_for_status()
    problem(http.post(checkpoints, json=tree | {"fields": {"step": 7}}), 422, "invalid_input")
    http.put(f"/v1/types/{name}", json={"kind": "dataclass", "fields": ["x"]}).raise_for_status()
    assert http.get(f"{checkpoints}/0/manifest").json()["content"]["types"] == {name: described}


def test_built_in_types_are_there_and_stay_as_they_are(http):
    listed = {item["name"]: item for page in pages(http, "/v1/types") for item in page}
    assert (listed["builtins.tuple"]["kind"], listed["treevault.Zero"]["built_in"]) == (
        "sequence",
        True,
    )
    problem(http.put("/v1/types/builtins.tuple", json={"kind": "mapping"}), 409, "conflict")
    problem(http.put("/v1/types/treevault.dict", json={"kind": "mapping"}), 422, "invalid_input")
