import json

import jsonschema_rs
import pytest


@pytest.mark.parametrize(
    ("route", "address"),
    [
        ("/v1/diff", "/v1/diff?a=gpt2@0&b=gpt2@2&layers=true"),
        ("/v1/runs/{run}/checkpoints/{at}/stats", "/v1/runs/gpt2/checkpoints/2/stats"),
        ("/v1/runs/{run}/nonfinite", "/v1/runs/gpt2/nonfinite"),
    ],
)
def test_replies_are_strict_json_and_fit_their_schemas(http, route, address):
    api = http.get("/openapi.json").json()
    schema = api["paths"][route]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    validator = jsonschema_rs.validator_for(schema | {"components": api["components"]})
    validator.validate(json.loads(http.get(address).text, parse_constant=pytest.fail))
    assert not validator.is_valid({}) and not validator.is_valid([{}])


def test_an_average_repeated_with_its_key_makes_one_checkpoint(http, served):
    body = {"refs": ["gpt2@0", "gpt2@1"], "metrics": {"loss": 2}}
    for _ in range(2):
        reply = http.post("/v1/runs/soup/average", json=body, headers={"Idempotency-Key": "k"})
        assert reply.status_code == 201
        assert reply.headers["location"] == "/vault/v1/runs/soup/checkpoints/0"
    assert [checkpoint.metrics for checkpoint in served.checkpoints("soup")] == [{"loss": 2}]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"refs": []}, "invalid_input"),
        ({"refs": ["absent"]}, "not_found"),
        ({"refs": ["gpt2"], "stpe": 1}, "invalid_input"),
        ({"refs": ["gpt2"], "step": -1}, "invalid_input"),
        ({"refs": ["gpt2"], "metrics": {"loss": "low"}}, "invalid_input"),
        ({"refs": ["gpt2"], "meta": {"$int": "1"}}, "invalid_input"),
    ],
)
def test_a_bad_average_is_a_problem_and_saves_nothing(http, served, body, code):
    assert http.post("/v1/runs/never/average", json=body).json()["code"] == code
    assert served.checkpoints("never") == []
