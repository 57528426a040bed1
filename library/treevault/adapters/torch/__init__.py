"""PyTorch: its tensors, its plain values, and the objects that `track` takes.

Start with `arrays.py` for tensors, and with `tracking.py` for modules and optimizers.
"""

from functools import partial

import torch

from treevault.adapters.torch import pytree, special, subclasses, tracking, values
from treevault.adapters.torch.arrays import TorchArrays, region_of
from treevault.adapters.torch.group import current_job
from treevault.objects.codecs import Adapter, Zeros

ADAPTER = Adapter(
    codecs=values.CODECS,
    framework=TorchArrays(),
    specials=[*special.CODECS, subclasses.SUBCLASS],
    zeros=Zeros(
        torch.Tensor,
        torch.zeros_like,
        lambda form: torch.zeros(form.shape, dtype=getattr(torch, form.dtype)),
    ),
    dtype_named=partial(getattr, torch),
    region_of=region_of,
    state_of=tracking.state_of,
    name_of=pytree.name_of,
    class_named=pytree.class_named,
    codec_for=pytree.codec_for,
    live_arrays_of=tracking.live_arrays_of,
    state_template=tracking.state_template,
    is_split=tracking.is_split,
    buffers_of=tracking.buffers_of,
    global_rng=tracking.GLOBAL_RNG,
    job=current_job,
)
