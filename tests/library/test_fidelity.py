"""The corpus through every route, each loaded in a new process."""

import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import httpx
import numpy as np
import pytest
import torch

import treevault
from tests import corpus
from tests.corpus.compare import differences
from tests.library import load_elsewhere
from tests.servers import Server
from treevault.formats import FORMATS

SAVED = corpus.EXACT | corpus.WITH_FUNCTIONS
QUERIES = {
    "json": "format=json",
    "flat json": "format=json&flat=true",
    "msgpack": "format=msgpack",
    "safetensors": "format=safetensors",
    "npz": "format=npz",
}
FLAT_FORMATS = ("safetensors", "npz")


def repost(http, source, run, route):
    """GET a checkpoint in a format and POST that. Returns the refusal, if there is one."""
    reply = http.get(f"/v1/runs/{quote(source)}/checkpoints/latest?{QUERIES[route]}")
    if reply.is_success:
        headers = {"Content-Type": FORMATS[route.split()[-1]].media_type}
        reply = http.post(
            f"/v1/runs/{quote(run)}/checkpoints", content=reply.content, headers=headers
        )
        return None if reply.is_success else [f"the POST failed: {reply.text}"]
    return reply.json()


def outcomes_of(names, folder, load):
    """For each `route: case`, a list of differences or the problem document of a refusal."""
    directory, refusals = str(folder / "directory"), {}
    with (
        Server(folder / "served") as server,
        treevault.open(directory) as local,
        treevault.open(server.url) as remote,
        httpx.Client(base_url=server.url, timeout=120) as http,
    ):
        runs = {directory: {}, server.url: {}}
        for name in names:
            make = SAVED[name]
            runs[directory][local.save(f"directory: {name}", make()).run] = name
            runs[directory][local.save_async(f"async: {name}", make()).result().run] = name
            runs[server.url][remote.save(f"url: {name}", make()).run] = name
            for route in QUERIES:
                if refusal := repost(http, f"url: {name}", f"{route}: {name}", route):
                    refusals[f"{route}: {name}"] = refusal
                else:
                    runs[server.url][f"{route}: {name}"] = name
        return load(runs) | refusals


def in_a_new_process(runs):
    loader = subprocess.run(
        [sys.executable, "-m", "tests.library.load_elsewhere"],
        input=json.dumps(runs),
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(loader.stdout)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_of(SAVED, tmp_path_factory.mktemp("fidelity"), in_a_new_process)


@pytest.mark.slow
@pytest.mark.parametrize("name", SAVED)
def test_a_tree_comes_back_exactly_by_every_route(outcomes, name):
    for route in ("directory", "async", "url", *QUERIES):
        outcome = outcomes[f"{route}: {name}"]
        if route in FLAT_FORMATS and isinstance(outcome, dict):
            assert outcome["status"] in (413, 422) and "path" in outcome, route
        else:
            assert outcome == [], route


def test_every_route_holds_a_whole_training_state(tmp_path):
    names = ("torch state_dict", "torch optimizer and scheduler", "optax adamw", "torch tied")
    outcomes = outcomes_of(names, tmp_path, load_elsewhere.check_all)
    assert list(outcomes.values()) == [[]] * len(names) * (3 + len(QUERIES))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with treevault.open(tmp_path_factory.mktemp("vault")) as vault:
        yield vault


@pytest.mark.parametrize("name", corpus.REFUSED)
def test_what_cannot_come_back_is_refused_with_its_path(shared, name):
    with pytest.raises(treevault.Unsupported) as refusal:
        shared.save("refused", corpus.REFUSED[name]())
    assert refusal.value.path.startswith("['a']")
    assert shared.checkpoints("refused") == []


@pytest.mark.parametrize("name", SAVED)
def test_a_tree_is_its_own_template_and_target(shared, name):
    shared.save(f"own: {name}", SAVED[name]())
    assert differences(SAVED[name](), shared.load(f"own: {name}", like=SAVED[name]())) == []
    assert differences(SAVED[name](), shared.load(f"own: {name}", into=SAVED[name]())) == []


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * bool(n % 5)) for n, name in enumerate(SAVED)],
)
def test_a_tree_loaded_without_its_classes_saves_as_the_same_content(shared, name):
    first = shared.save(f"opaque: {name}", SAVED[name](), step=0)
    assert shared.save(first.run, shared.load(first.ref, unknown="opaque"), step=0).id == first.id


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({1: 0}, {True: 0}),
        ((1,), [1]),
        (0.0, -0.0),
        (np.float32(1), np.array(1, np.float32)),
        (np.ones((2, 2), order="F"), np.ones((2, 2))),
        (torch.ones(2, 3).T, torch.ones(3, 2)),
        (torch.ones(1), torch.zeros(1)),
        ([torch.ones(1)] * 2, [torch.ones(1), torch.ones(1)]),
        (np.random.default_rng(0), np.random.default_rng(1)),
    ],
)
def test_the_comparison_notices(expected, actual):
    assert differences(expected, actual)
