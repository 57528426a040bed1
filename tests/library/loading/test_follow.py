import itertools
import threading

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import treevault
from treevault.attrs import track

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
