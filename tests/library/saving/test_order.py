"""The order of a whole model's names, from the orders of its ranks."""

import random

import pytest

from treevault.saving.order import merged


def moe(layers, experts):
    inner = ["norm2.w", "gate.w", *(f"experts.{e}.{w}" for e in experts for w in "wb"), "norm1.w"]
    return [f"layers.{layer}.{name}" for layer in layers for name in inner]


@pytest.mark.parametrize("seed", range(20))
def test_stages_and_experts_come_in_the_models_order_however_they_are_dealt(seed):
    rng = random.Random(seed)
    layers, experts = rng.sample(range(12), 12), rng.sample(range(12), 12)
    stages = [sorted(layers[n::3]) for n in range(3)]
    orders = [
        ["embed"] * (0 in own) + moe(own, sorted(experts[n::4])) + ["head"] * (11 in own)
        for own in stages
        for n in range(4)
    ]
    rng.shuffle(orders)
    assert merged(orders) == (["embed", *moe(range(12), range(12)), "head"], True)


@pytest.mark.parametrize(
    "orders",
    [
        ["a b", "b a"],
        ["up.3 up.2", "up.1 up.0"],
        ["l.0 l.1 l.2", "l.10 l.11"],
        ["l.0.w l.1.w l.0.b l.1.b", "l.2.w l.3.w l.2.b l.3.b"],
        ["l.0 l.1 norm", "l.2 l.3 head"],
    ],
)
def test_an_order_that_the_ranks_leave_open_is_not_certain(orders):
    names, is_certain = merged(order.split() for order in orders)
    assert sorted(names) == sorted({*" ".join(orders).split()}) and not is_certain
