"""The adapter for JAX: its arrays, keys and shardings, and its registered nodes.

Start with `arrays.py`. `pytree.py` has the classes that are registered as nodes, and `group.py` the
processes of a job.
"""

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.tree_util import PyTreeDef

from treevault.adapters.jax import pytree, special_types
from treevault.adapters.jax.arrays import JaxArrays
from treevault.adapters.jax.group import current_job
from treevault.objects.codecs import Adapter, Zeros
from treevault_schemas.tree.dtypes import numpy_dtype

ADAPTER = Adapter(
    codecs=special_types.CODECS,
    framework=JaxArrays(),
    zeros=Zeros(
        (jax.Array, jax.ShapeDtypeStruct),
        special_types.zeros_like,
        lambda form: jnp.zeros(form.shape, numpy_dtype(form.dtype)),
    ),
    specials=[special_types.KEY],
    classes=special_types.SCALAR_TYPES,
    function_classes=(PyTreeDef, Mesh, AbstractMesh),
    class_named=pytree.class_named,
    codec_for=pytree.codec_for,
    refine=pytree.refine,
    job=current_job,
)
