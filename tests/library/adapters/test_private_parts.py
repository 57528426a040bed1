"""What the adapters use of other libraries that has no public way. Each fails if that moves."""

import jax
import numpy as np
import torch
from flax.core import FrozenDict
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils import _pytree

from treevault.adapters.jax.private import NODE_TYPES
from treevault.adapters.torch.private import has_load_hooks, loading_code


def test_jax_lists_its_nodes_with_the_functions_that_build_them():
    class Box:
        pass

    jax.tree_util.register_pytree_node(Box, lambda box: ((), None), lambda *parts: parts)
    assert list(NODE_TYPES)[-1] is Box
    assert NODE_TYPES[Box].from_iter("context", [1]) == ("context", [1])


def test_torch_lists_its_nodes_and_their_serialized_names():
    assert _pytree.SUPPORTED_NODES[list].unflatten_fn((1,), None) == [1]
    assert _pytree.SUPPORTED_SERIALIZED_TYPES[list].serialized_type_name == "builtins.list"


def test_torch_has_strided_shards_and_builds_quantized_tensors_from_integers():
    assert _StridedShard(0, split_factor=2).split_factor == 2
    integers = torch.tensor([4], dtype=torch.int8)
    assert torch._make_per_tensor_quantized_tensor(integers, 0.5, 0).dequantize().item() == 2


def test_torch_lists_the_code_that_runs_in_a_load():
    module = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(module.parameters())
    assert not loading_code(module) and not has_load_hooks(optimizer)
    module.register_load_state_dict_pre_hook(min)
    module.register_load_state_dict_post_hook(max)
    optimizer.register_load_state_dict_pre_hook(min)
    assert loading_code(module) == [min, max] and has_load_hooks(optimizer)
    assert len(loading_code(torch.nn.BatchNorm1d(1))) == 1


def test_a_frozen_dict_holds_its_items_unwrapped_and_in_order():
    assert list(FrozenDict(z={}, a=1)._dict.items()) == [("z", {}), ("a", 1)]


def test_a_masked_array_says_whether_its_fill_value_is_set():
    assert np.ma.MaskedArray([1])._fill_value is None
