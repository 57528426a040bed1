"""PyTorch."""

from treevault.adapters.torch import pytree, special, state, values
from treevault.adapters.torch.arrays import TorchArrays
from treevault.adapters.torch.group import current_group
from treevault.objects.codecs import Adapter

ADAPTER = Adapter(
    codecs=values.CODECS,
    framework=TorchArrays(),
    specials=special.CODECS,
    name_of=pytree.name_of,
    class_named=pytree.class_named,
    codec_for=pytree.codec_for,
    state_template=state.state_template,
    global_rng=state.GLOBAL_RNG,
    group=current_group,
)
