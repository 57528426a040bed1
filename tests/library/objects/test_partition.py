import copy
import pickle
from itertools import permutations, product

import jax
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from treevault.objects.partition import PartitionSpec
from treevault_schemas.errors import InvalidInput, Unsupported

names = st.sampled_from("abcdef")
partitions = (
    st.none() | names | st.lists(names, max_size=3) | st.lists(names, max_size=3).map(tuple)
)
arguments = st.tuples(
    st.lists(partitions | st.just(...), max_size=3),
    st.sets(names, max_size=1),
    st.frozensets(names, max_size=1),
)


def build(cls, parts, unreduced, reduced):
    parts = [cls.UNCONSTRAINED if part is ... else part for part in parts]
    return cls(*parts, unreduced=unreduced, reduced=reduced)


def outcome(operation, cls):
    try:
        result = operation(cls)
    except (ValueError, TypeError) as error:
        return isinstance(error, ValueError), "raised"
    return result.to_jax() if isinstance(result, PartitionSpec) else result


@given(arguments, arguments, partitions)
def test_it_behaves_as_jaxs_class_does(a, b, part):
    for operation in [
        lambda cls: build(cls, *a),
        lambda cls: len(build(cls, *a)),
        lambda cls: repr(build(cls, *a).partitions),
        lambda cls: build(cls, *a) == build(cls, *b),
        lambda cls: build(cls, *a) + build(cls, *b),
        lambda cls: build(cls, *a) + (part,),  # noqa: RUF005
        lambda cls: (part,) + build(cls, *a),  # noqa: RUF005
        lambda cls: build(cls, *a).index(part),
        lambda cls: build(cls, *a).count(part),
        lambda cls: build(cls, *a).update(partitions=[part]),
        lambda cls: build(cls, *a).update(unreduced=b[1], reduced=b[2]),
        lambda cls: cls(unreduced="ab"),
        lambda cls: cls(reduced={None}),
    ]:
        assert outcome(operation, PartitionSpec) == outcome(operation, jax.P)


def test_it_survives_jax_pickle_and_copy():
    spec = PartitionSpec(PartitionSpec.UNCONSTRAINED, ("a", "b"), unreduced={"c"}, reduced={"d"})
    copies = [PartitionSpec.from_jax(spec.to_jax()), pickle.loads(pickle.dumps(spec))]
    assert {*copies, copy.deepcopy(spec)} == {spec}
    assert (spec[1], spec[1:], spec.padded(3)[-1]) == (("a", "b"), (("a", "b"),), None)
    with pytest.raises(AttributeError):
        spec.partitions = ()
    with pytest.raises(InvalidInput, match="2 axes or more"):
        spec.padded(1)


def test_placements_convert_both_ways():
    spec = PartitionSpec(None, ("a", "c"), unreduced={"b"})
    placements = (Shard(1), Partial(), Shard(1), Replicate())
    assert spec.to_placements(list("abcd")) == placements
    assert PartitionSpec.from_placements(placements, list("abcd")) == spec


@pytest.mark.parametrize("order", list(permutations("abc")))
def test_each_device_holds_the_same_rows_in_torch_as_in_jax(order):
    axes, shape, rows = ("a", "b", "c"), (2, 2, 2), torch.arange(16)
    spec = PartitionSpec(order)
    placements = spec.to_placements(axes, shape)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), shape), axes)
    boxes = jax.NamedSharding(mesh, spec.to_jax()).devices_indices_map((16,))
    for coordinate in product(range(2), repeat=3):
        held = rows
        for placement, index in zip(placements, coordinate, strict=True):
            held = placement._split_tensor(held, 2, with_padding=False)[0][index]
        assert held.tolist() == rows[boxes[mesh.devices[coordinate]]].tolist()
    assert PartitionSpec.from_placements(placements, axes, shape) == spec


@pytest.mark.parametrize(
    ("placements", "shape"),
    [
        ([_StridedShard(0, split_factor=2), Shard(0)], None),
        ([_StridedShard(0, split_factor=2), Shard(0)], (2, 4)),
        ([_StridedShard(0, split_factor=2), Replicate()], (2, 2)),
        ([Partial("avg"), Replicate()], None),
        ([Shard(-1), Replicate()], None),
    ],
)
def test_placements_that_it_cannot_say_are_refused(placements, shape):
    with pytest.raises(Unsupported, match="'dp'"):
        PartitionSpec.from_placements(placements, ("dp", "tp"), shape)


@pytest.mark.parametrize("parts", [["x"], ["dp", "dp"], [("tp", "dp")], [...]])
def test_specs_that_torch_cannot_place_are_refused(parts):
    with pytest.raises(InvalidInput):
        build(PartitionSpec, parts, set(), set()).to_placements(("dp", "tp"))
