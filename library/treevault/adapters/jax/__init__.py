"""JAX."""

from jax.tree_util import PyTreeDef

from treevault.adapters.jax import pytree, values
from treevault.adapters.jax.arrays import JaxArrays
from treevault.adapters.jax.group import current_group
from treevault.objects.codecs import Adapter

ADAPTER = Adapter(
    codecs=values.CODECS,
    framework=JaxArrays(),
    specials=[values.KEY],
    classes=values.SCALAR_TYPES,
    function_classes=(PyTreeDef,),
    class_named=pytree.class_named,
    codec_for=pytree.codec_for,
    group=current_group,
)
