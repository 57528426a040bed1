"""The adapter for NumPy. Start with `arrays.py`."""

import numpy as np

from treevault.adapters.numpy import generators, values
from treevault.adapters.numpy.arrays import NumpyArrays, region_of
from treevault.objects.codecs import Adapter, Zeros
from treevault_schemas.tree.dtypes import numpy_dtype

ADAPTER = Adapter(
    codecs=[*values.CODECS, *generators.CODECS],
    specials=[values.STRINGS],
    framework=NumpyArrays(),
    zeros=Zeros(object, np.zeros_like, lambda form: np.zeros(form.shape, numpy_dtype(form.dtype))),
    region_of=region_of,
    classes=values.SCALAR_TYPES,
    codec_for=values.codec_for,
    global_rng={"numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state)},
)
