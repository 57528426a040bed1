"""The shortcut for ordinary tensors has to give what the general way gives."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import treevault
from treevault.adapters.torch import ADAPTER, memory
from treevault.objects.flatten import flatten

BASE = torch.arange(24.0).reshape(2, 3, 4, 1)
VIEWS = [
    lambda t: t,
    lambda t: t.detach(),
    lambda t: torch.nn.Parameter(t),
    lambda t: t[0],
    lambda t: t[1],
    lambda t: t.transpose(0, 1),
    lambda t: t.permute(0, 3, 1, 2),
    lambda t: t[:0],
    lambda t: torch._neg_view(t),
    lambda t: torch.view_as_complex(t.view(12, 2)).conj(),
    lambda t: t.to_sparse(),
    lambda t: t.to("meta"),
    lambda t: (view := t.detach(), setattr(view, "note", 1))[0],
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(VIEWS), max_size=6))
def test_forms_and_ties_are_the_same_either_way(views):
    def seen():
        flat = flatten(tree)
        numbers = {id(live): number for number, live in enumerate(flat.arrays)}
        return [live.form for live in flat.arrays], [numbers.get(id(c)) for c in flat.tree.children]

    tree = [view(BASE) for view in views]
    quick = seen()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(ADAPTER.framework), "dense", lambda *_: None)
        assert seen() == quick


@pytest.mark.parametrize("call", ["save", "save_async"])
def test_a_known_form_is_still_refused_once_its_memory_is_freed(local, call):
    tensor = torch.ones(8)[4:]
    local.save("run", tensor)
    tensor.untyped_storage().resize_(16)
    with pytest.raises(treevault.Unsupported, match="has no memory"):
        getattr(local, call)("run", tensor)


@pytest.mark.parametrize("tensor", [BASE.bfloat16(), torch.tensor(True), BASE[1, 1, 1:2, 0]])
def test_the_direct_copy_from_a_gpu_gives_the_tensors_bytes(tensor):
    block = np.zeros(1 + tensor.nbytes, np.uint8)
    memory._download(tensor, block[1:])
    assert block[1:].tobytes() == memory.raw_view(tensor).tobytes()
