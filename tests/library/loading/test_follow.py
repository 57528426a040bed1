import copy
import itertools
import re
import shutil
import threading
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import treevault
from tests.forks import TORCH
from tests.library.ranks.ranks import launch
from treevault.attrs import track
from treevault_schemas.chunks.chunk import MAX_PATCHES

SHAPE = (256, 512)


@pytest.fixture
def fetched(monkeypatch):
    """Counts the bytes that a vault reads, from one call of the result to the next."""

    def count(vault):
        sizes, fetch = [], vault.store.fetch

        def counting(reads):
            sizes.extend(span.size for span, _ in reads)
            fetch(reads)

        monkeypatch.setattr(vault.store, "fetch", counting)
        return lambda: sum(sizes.pop() for _ in range(len(sizes)))

    return count


def trained():
    """Yield weights of which one in a hundred changes at each step."""
    random = np.random.default_rng(0)
    weights = random.standard_normal(SHAPE, np.float32)
    while True:
        yield weights.copy()
        weights.view(np.int32)[random.random(SHAPE) < 0.01] += 1


TARGETS = {
    "NumPy": lambda: {"into": {"weight": np.zeros(SHAPE, np.float32)}},
    "torch": lambda: {"into": {"weight": torch.zeros(SHAPE)}},
    "transposed": lambda: {"into": {"weight": torch.zeros(SHAPE[::-1]).T}},
    "cast": lambda: {"into": {"weight": np.zeros(SHAPE)}, "cast": True},
    "JAX": lambda: {"into": {"weight": jnp.zeros(SHAPE)}},
    "like": lambda: {"like": {"weight": torch.zeros(SHAPE)}},
    "no template": dict,
}


@pytest.mark.parametrize("name", TARGETS)
def test_only_what_the_target_lacks_is_fetched(local, fetched, name):
    count, follower = fetched(local), local.follow("run", timeout=0, **TARGETS[name]())
    for step, weights in enumerate(itertools.islice(trained(), 3)):
        local.save("run", {"weight": weights})
        assert next(follower).step == step
        assert np.array_equal(follower.tree["weight"], weights)
        assert 0 < count() <= weights.nbytes * (0.025 if step else 1)
    local.save("run", {"weight": weights})
    assert next(follower).step == 3 and count() == 0
    assert np.array_equal(follower.tree["weight"], weights) and list(follower) == []


def test_a_slow_consumer_skips_to_the_newest_and_sees_no_change_meanwhile(vault, fetched):
    model, steps = torch.nn.Linear(*SHAPE[::-1], bias=False), trained()
    vault.save("run", {"model": {"w": (first := next(steps))}})
    count = fetched(vault)
    follower = vault.follow("run", path="['model']", into=track(model), rename={"w": "weight"})
    assert next(follower).step == 0 and count()
    for _ in range(3):
        vault.save("run", {"model": {"w": (newest := next(steps))}})
    assert np.array_equal(model.weight.detach(), first)
    assert next(follower).step == 3 and count() < newest.nbytes * 0.075
    assert np.array_equal(model.weight.detach(), newest)


@pytest.mark.parametrize("name", ["torch", "transposed", "no template"])
def test_a_target_that_was_changed_still_ends_exact(local, name):
    follower, steps = local.follow("run", **TARGETS[name]()), trained()
    first, second = next(steps), next(steps)
    for weights in (first, second, second):
        local.save("run", {"weight": weights})
        next(follower)
        assert np.array_equal(follower.tree["weight"], weights)
        follower.tree["weight"][3, 4] += 1


def test_overlapping_targets_are_patched_once(local):
    whole = np.zeros(SHAPE, np.float32)
    follower = local.follow("run", into=[whole, whole.reshape(-1)])
    for weights in itertools.islice(trained(), 2):
        local.save("run", [weights, weights.reshape(-1)])
        assert next(follower) and np.array_equal(whole, weights)


@pytest.mark.parametrize("name", ["torch", "transposed"])
def test_a_step_that_is_stored_whole_costs_a_follower_only_its_patch(vault, fetched, name):
    count, follower, stored = fetched(vault), vault.follow("run", **TARGETS[name]()), []
    for step, weights in enumerate(itertools.islice(trained(), MAX_PATCHES + 2)):
        stored.append(vault.save_async("run", {"weight": weights}).result().new_bytes)
        count(), next(follower)
        assert np.array_equal(follower.tree["weight"], weights)
        assert count() <= weights.nbytes * (0.01 if step else 1)
    assert max(stored[1:]) > weights.nbytes
    assert np.array_equal(vault.load("run")["weight"], weights)


@pytest.mark.parametrize("name", TARGETS)
def test_a_fetch_changes_nothing_and_applying_needs_no_store(tmp_path, name):
    steps = trained()
    with treevault.open(tmp_path / "vault") as vault:
        follower = vault.follow("run", timeout=0, **TARGETS[name]())
        assert follower.fetch() is None
        vault.save("run", {"weight": (first := next(steps))})
        follower.fetch().apply()
        vault.save("run", {"weight": (second := next(steps))})
        update = follower.fetch()
    shutil.rmtree(tmp_path / "vault")
    assert (update.checkpoint.step, update.changed) == (1, ["['weight']"])
    assert np.array_equal(follower.tree["weight"], first)
    assert np.array_equal(update.apply()["weight"], second)


def test_an_outage_during_a_fetch_leaves_the_target_and_the_last_update_whole(local, monkeypatch):
    follower, steps = local.follow("run", **TARGETS["torch"]()), trained()
    local.save("run", {"weight": (first := next(steps))})
    update = follower.fetch()
    local.save("run", {"weight": (second := next(steps))})
    with monkeypatch.context() as patch, pytest.raises(treevault.Unavailable):
        patch.setattr(local.store, "fetch", mock.Mock(side_effect=treevault.Unavailable("away")))
        follower.fetch()
    assert not follower.tree["weight"].any()
    assert np.array_equal(update.apply()["weight"], first)
    assert np.array_equal(follower.fetch().apply()["weight"], second)


@pytest.mark.parametrize("seed", range(6))
def test_updates_may_be_skipped_or_used_late_in_either_way(local, seed):
    """Few values at few places, so that changes often undo each other."""
    dice, shape = np.random.default_rng(seed), (128, 128)
    state = {name: np.zeros(shape, np.int32) for name in ("a", "b", "c")}
    target = {
        "a": np.ones(shape, np.int32),
        "b": np.ones(shape, np.int32).T,
        "c": np.ones(shape, np.int32),
    }
    follower, waiting, engine = local.follow("run", into=target), [], {}
    for _ in range(20):
        changing = state[dice.choice(list(state))]
        changing[: dice.choice([1, 1, 1, 128]), :64] = dice.integers(0, 2, 64)
        local.save("run", state)
        waiting.append((follower.fetch(), copy.deepcopy(state)))
        if dice.random() < 0.5:
            at = dice.integers(len(waiting))
            (update, expected), earlier, waiting = waiting[at], waiting[:at], waiting[at + 1 :]
            engine |= update.tensors()
            np.testing.assert_equal(engine, expected)
            if dice.random() < 0.7:
                np.testing.assert_equal(update.apply(), expected)
            for late, _ in earlier:
                with pytest.raises(treevault.Conflict, match="out of date"):
                    late.apply()


def test_a_target_that_is_wiped_after_the_fetch_is_refused_and_the_next_fetch_heals_it(local):
    follower, steps = local.follow("run", timeout=0, **TARGETS["torch"]()), trained()
    local.save("run", {"weight": next(steps)}), next(follower)
    local.save("run", {"weight": (second := next(steps))})
    update = follower.fetch()
    follower.tree["weight"].zero_()
    with pytest.raises(treevault.Conflict, match="fetch again"):
        update.apply()
    assert not follower.tree["weight"].any()
    assert np.array_equal(follower.fetch().apply()["weight"], second)


def test_two_arrays_with_one_dotted_name_are_refused(local):
    local.save("run", {"n": {"w": np.ones(2)}, "n.w": np.zeros(2)})
    with pytest.raises(treevault.InvalidInput, match=r"'n\.w'"):
        next(local.follow("run").fetch().tensors())


def test_changed_counts_from_the_last_update_that_was_used(local):
    follower, tree = (
        local.follow("run", path="['model']"),
        {"a": np.ones(2), "b": np.ones(2), "n": 0},
    )

    def fetched_after(**changes):
        tree.update(changes)
        local.save("run", {"model": tree, "other": np.ones(2)})
        return follower.fetch()

    assert [name for name, _ in fetched_after().tensors()] == ["a", "b"]
    assert fetched_after(n=1).changed == ["['model']['n']"]
    next(fetched_after(a=np.zeros(2), b=np.zeros(2)).tensors())
    assert [name for name, _ in fetched_after(a=np.ones(2)).tensors()] == ["a", "b"]
    assert fetched_after().changed == []


def test_a_module_with_loading_code_of_its_own_is_applied_without_the_store(local, fetched):
    class Doubling(torch.nn.Linear):
        def _load_from_state_dict(self, state, prefix, *rest):
            super()._load_from_state_dict({"weight": 2 * state["weight"]}, prefix, *rest)

    count, model = fetched(local), Doubling(*SHAPE[::-1], bias=False)
    follower = local.follow("run", into=track(model))
    for weights in itertools.islice(trained(), 2):
        local.save("run", {"weight": torch.from_numpy(weights)})
        update = follower.fetch()
        count(), update.apply()
        assert count() == 0 and np.array_equal(model.weight.detach(), 2 * weights)


class FusedWorker:
    """Holds a Llama's q, k and v in one matrix, and takes weights by name, as vLLM does."""

    def __init__(self, model):
        self.model, self.fused = model, {}
        for name, layer in model.named_modules():
            if name.endswith("self_attn"):
                parts = [layer.q_proj, layer.k_proj, layer.v_proj]
                self.fused[name] = torch.cat([part.weight.detach() for part in parts])
                for part, rows in zip(parts, self.fused[name].chunk(3), strict=True):
                    part.weight.data = rows

    def load_weights(self, weights):
        for name, tensor in weights:
            if found := re.fullmatch(r"(.*)\.([qkv])_proj\.weight", name):
                self.fused[found[1]].chunk(3)["qkv".index(found[2])].copy_(tensor)
            else:
                self.model.get_parameter(name).data.copy_(tensor)


@pytest.mark.slow
def test_a_worker_with_fused_projections_gives_the_trainers_logits(vault):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 2}
    torch.manual_seed(0)
    trainer, served = (LlamaForCausalLM(LlamaConfig(**sizes)).bfloat16() for _ in range(2))
    worker, follower, tokens = FusedWorker(served), vault.follow("policy"), torch.arange(8)[None]
    trained_ones = [p for name, p in trainer.named_parameters() if "k_proj" not in name]
    for step in range(4):
        vault.save("policy", track(trainer))
        update = follower.fetch()
        assert any("k_proj" in path for path in update.changed) == (step == 0)
        worker.load_weights(update.tensors())
        assert torch.equal(served(tokens).logits, trainer(tokens).logits)
        trainer(tokens, labels=tokens).loss.backward()
        torch.optim.SGD(trained_ones, 1e-3).step()


def test_the_target_goes_wherever_its_ref_goes(vault):
    job = {"n": None}
    latest, tagged = vault.follow("run", into=job, timeout=0), vault.follow("run@prod", timeout=0)
    assert list(latest) == list(tagged) == []
    for n in range(3):
        vault.save("run", {"n": n})
    assert [checkpoint.step for checkpoint in latest] == [2] and list(tagged) == []
    vault.tag("run@1", "prod")
    vault.add_files("run", {"notes": b"x"})
    assert next(tagged).step == tagged.tree["n"] == 1 and list(latest) == []
    vault.rollback("run@1")
    assert next(latest).step == job["n"] == 1
    assert list(vault.follow("run", after=1, timeout=0)) == []


def test_a_follower_waits_for_the_next_checkpoint(vault):
    follower = vault.follow("run", timeout=60)
    threading.Timer(0.1, vault.save, ["run", "first"]).start()
    assert next(follower).step == 0 and follower.tree == "first"


def test_a_checkpoint_that_does_not_fit_raises_and_the_next_one_loads(local):
    follower = local.follow("run", into=np.zeros(2))
    local.save("run", np.ones(3))
    with pytest.raises(treevault.TreeMismatch):
        next(follower)
    local.save("run", np.ones(2))
    assert next(follower).step == 1 and follower.tree.tolist() == [1, 1]


@pytest.mark.slow
def test_the_ranks_of_a_group_get_the_same_steps_and_timeouts(tmp_path):
    found = launch(TORCH, "tests.library.loading.follow_ranks", 2, tmp_path / "vault", "follow")
    assert found["follow"] == [[None, 1, True, 2, True, None, head] for head in (None, [2, 2])]
