"""The adapter for NumPy: its arrays, scalars and random generators.

Start with `arrays.py`. `special_arrays.py` has dtypes, masked arrays and strings.
"""

from typing import Any

import numpy as np

from treevault.adapters.numpy import generators, special_arrays
from treevault.adapters.numpy.arrays import NumpyArrays, region_of
from treevault.objects.codecs import Adapter, Zeros
from treevault_schemas.tree.dtypes import numpy_dtype


def _zeros_like(like: Any) -> Any:
    """NumPy would take an object that only has a shape and a dtype for a single item."""
    return np.zeros_like(like) if hasattr(like, "__array__") else np.zeros(like.shape, like.dtype)


ADAPTER = Adapter(
    codecs=[*special_arrays.CODECS, *generators.CODECS],
    specials=[special_arrays.STRINGS],
    framework=NumpyArrays(),
    zeros=Zeros(object, _zeros_like, lambda form: np.zeros(form.shape, numpy_dtype(form.dtype))),
    region_of=region_of,
    classes=special_arrays.SCALAR_TYPES,
    codec_for=special_arrays.codec_for,
    global_rng={"numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state)},
)
