"""Paths that only one side has, and `rename=`."""

import re
from ast import literal_eval
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.corpus.classes import Pair
from tests.corpus.compare import differences
from treevault import InvalidInput, PerRank, TooLarge, TreeMismatch
from treevault.attrs import track, track_rng
from treevault.loading.rename import renamed
from treevault.objects.flatten import flatten

ANYTHING = {"missing": "keep", "extra": "ignore"}
W = np.ones(2)


def net(outputs=2):
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, outputs))


def wrapped(model):
    return nn.ModuleDict({"_orig_mod": model})


def refusal(vault, **options):
    with pytest.raises(TreeMismatch) as error:
        vault.load("run", **options)
    return str(error.value)


@pytest.mark.parametrize("options", [{}, ANYTHING, {"missing": "zeros", "extra": "ignore"}])
@pytest.mark.parametrize("target", [track, nn.Module.state_dict, lambda m: dict(m.state_dict())])
@pytest.mark.parametrize("wraps", [(wrapped, lambda m: m), (lambda m: m, wrapped)])
def test_a_prefix_is_named_and_the_advice_loads_the_weights(local, options, target, wraps):
    saved, fresh = net(), net()
    local.save("run", {"model": track(wraps[0](saved)), "other": W, "step": 3})
    job = {"model": target(wraps[1](fresh)), "other": np.zeros(2), "step": 0}
    message = refusal(local, into=job, **options)
    assert 'missing="keep"' not in message and 'extra="ignore"' not in message
    assert job["step"] == 0
    local.load("run", into=job, rename=literal_eval(re.search(r"rename=(\{.*?\})", message)[1]))
    assert differences(saved.state_dict(), fresh.state_dict()) == [] and job["step"] == 3


@pytest.mark.parametrize(
    ("saved", "template", "advice"),
    [
        ({"model": {"w": W}}, {"w": W}, "pass path=\"['model']\""),
        ({"w": W}, {"params": {"w": W}}, "load into the template's ['params']"),
        ({"a/w": W}, {"a": {"w": W}}, "the checkpoint has ['a/w']: pass a function as rename="),
        ({"Dense_0": W, "b": W}, {"dense0": W, "b": W}, "rename={'Dense_0': 'dense0'}"),
        ({"net": {"w": W}, "b": W}, {"params": {"w": W}, "b": W}, "the same arrays at ['net']"),
        ({0: W}, {"0": W}, "the checkpoint has [0]"),
        ({"l._orig_mod.w": W, "b": W}, {"l.w": W, "b": W}, "rename={'_orig_mod.': ''}"),
    ],
)
def test_paths_that_nearly_match_are_not_to_be_ignored(local, saved, template, advice):
    local.save("run", saved)
    message = refusal(local, like=template)
    assert advice in message and "keep" not in message and "ignore" not in message


@pytest.mark.parametrize(
    ("place", "advice"),
    [
        (lambda state: {"state_dict": state}, "the same arrays at ['state_dict']"),
        (lambda state: {"model_state_dict": state}, "checkpoint has ['model_state_dict']"),
        (lambda state: state, "load into the template's ['model']"),
    ],
)
def test_a_tracked_model_that_was_saved_elsewhere_is_not_to_be_kept(local, place, advice):
    local.save("run", {**place(net().state_dict()), "rng": track_rng()})
    message = refusal(local, into={"model": track(net()), "rng": track_rng()})
    assert advice in message and "keep" not in message and "ignore" not in message


def test_the_empty_prefix_reaches_each_weight_of_a_plain_dict(local):
    local.save("run", {"model": {"cls_token": W, "fc.weight": W}, "step": 1})
    loaded = local.load("run", rename={"": "module."})
    assert list(loaded["model"]) == ["module.cls_token", "module.fc.weight"] and loaded["step"] == 1


def test_a_load_that_takes_no_array_is_refused_whatever_the_options(local):
    local.save("run", {"a": W, "step": 1})
    for template in ({"b": W, "step": 0}, {"b": track(net()), "step": 0}):
        assert "nothing in the template matches" in refusal(local, into=template, **ANYTHING)
    assert local.load("run", like={"step": 0}, extra="ignore") == {"step": 1}


def test_a_tracked_object_that_takes_nothing_is_refused_whatever_the_options(local):
    local.save("run", {"it": {"other": torch.ones(1)}, "rng": track_rng()})
    hooked = net()
    hooked.register_load_state_dict_pre_hook(lambda *_: None)
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(net().parameters()), 2)
    lenient = SimpleNamespace(state_dict=lambda: {"shadow": W}, load_state_dict=lambda _: None)
    for it in (*map(track, (net(), hooked, schedule, lenient)), track(schedule, "last_epoch")):
        message = refusal(local, into={"it": it, "rng": track_rng()}, **ANYTHING)
        assert "['it']" in message and 'missing="keep"' not in message


def test_a_new_optimizers_state_dict_is_not_advised_to_drop_the_moments(local):
    model = net()
    stepped, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
    model(torch.rand(2, 3)).sum().backward()
    stepped.step()
    local.save("run", stepped.state_dict())
    message = refusal(local, like=fresh.state_dict())
    assert "track(it)" in message and "ignore" not in message


def test_a_resized_head_stays_fresh_and_one_line_says_so(local, caplog):
    saved, fresh = net(), net(5)
    head = fresh[2].weight.clone()
    local.save("run", track(saved))
    assert "pass rename={'2.weight': None}" in refusal(local, into=track(fresh))
    local.load("run", into=track(fresh), rename={"2.": None}, missing="keep")
    assert torch.equal(fresh[0].weight, saved[0].weight) and torch.equal(fresh[2].weight, head)
    local.load("run", into=track(saved))
    assert caplog.messages == [
        "loading run@0 kept what only the template has: ['2.weight'], ['2.bias']"
    ]


def test_a_wrapper_is_renamed_inside_keys_too_and_other_prefixes_are_not(local):
    saved, fresh = wrapped(nn.Sequential(wrapped(net()), net())), nn.Sequential(net(), net())
    local.save("run", track(saved))
    local.load("run", into=track(fresh), rename={"_orig_mod.": ""})
    assert all(map(torch.equal, saved.parameters(), fresh.parameters()))
    local.save("run", {"head.w": 1, "body.head.w": 2})
    assert local.load("run", rename={"head.": None}) == {"body.head.w": 2}


def test_per_rank_state_that_a_resized_job_keeps_is_logged(local, caplog):
    local.save("run", {"data": [500, 501], "step": 7})
    job = local.load("run", into={"data": PerRank(0, if_resized="keep"), "step": 0})
    assert (job["data"].tree, job["step"]) == (0, 7)
    assert "['data'] (saved by 2 ranks, loaded by 1)" in caplog.text


def test_a_tracked_model_that_was_not_saved_is_not_reported_as_zeroed(local):
    local.save("run", {"w": W})
    job = {"w": W.copy(), "ema": track(net())}
    assert "cannot zero" in refusal(local, into=job, missing="zeros")


def test_the_longest_prefix_wins_once_at_every_depth(local):
    local.save("run", {"a": {"a.x": 1, "a.b.x": 2, "b.x": 3, "gone": 4}, 5: [6]})
    rename = {"a.": "b.", "a.b.": "", "b.": "a.", "go": None}
    assert local.load("run", rename=rename) == {"a": {"b.x": 1, "x": 2, "a.x": 3}, 5: [6]}


def test_a_function_moves_leaves_between_levels(local):
    local.save("run", {"top": {"a/w": 1, "pair": Pair(2, 3), (1, "]"): [4, 5], "x": 6}})

    def rename(path):
        return None if "'x'" in path else path.replace("a/", "a']['").replace("pair", "p")

    expected = {"a": {"w": 1}, "p": Pair(2, 3), (1, "]"): [4, 5]}
    template = {"a": {"w": 0}, "p": Pair(0, 0), (1, "]"): []}
    assert local.load("run", path="['top']", like=template, rename=rename) == expected


def test_a_renamed_field_fits_its_class(local):
    @dataclass
    class Layer:
        kernel: int

    local.save("run", Pair(1, 2))
    assert local.load("run", like=Layer(0), rename={"first": "kernel", "second": None}) == Layer(1)


@pytest.mark.parametrize(
    ("rename", "cause"),
    [
        ({"a": "b"}, r"the place \['b'\], which another has"),
        (lambda path: path.replace("['b']", "['a'][0]"), "which another has"),
        (lambda path: "a", "rename gave 'a'"),
        (lambda path: "[print()]", "rename gave"),
        (lambda path: 1, "rename gave 1"),
        ({"c": None}, "no saved key starts with that"),
        ("a", "rename is a dict"),
        ({1: 2}, "rename is a dict"),
    ],
)
def test_a_rename_that_means_nothing_is_refused(local, rename, cause):
    local.save("run", {"a": 1, "b": 2})
    with pytest.raises(InvalidInput, match=cause):
        local.load("run", rename=rename)


KEYS = (
    st.text("ab.'\"\\[]é", max_size=3) | st.integers(-2, 2) | st.tuples(st.text("]'", max_size=2))
)
TREES = st.recursive(st.integers(), lambda t: st.lists(t, max_size=3) | st.dictionaries(KEYS, t))


@settings(max_examples=60)
@given(TREES)
def test_moving_a_whole_tree_changes_nothing_in_it(tree):
    saved, expected = flatten({"old": tree}).tree, flatten({"new": {"in": tree}}).tree
    move = lambda path: "['new']['in']" + path.removeprefix("['old']")  # noqa: E731
    assert renamed(saved, "", move, {}) == expected


def test_a_key_past_the_limit_is_refused_when_saved(local):
    with pytest.raises(TooLarge, match="the limit is 1024"):
        local.save("run", {"k" * 1025: 1})
