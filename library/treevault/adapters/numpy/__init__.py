"""NumPy."""

import numpy as np

from treevault.adapters.numpy import generators, values
from treevault.adapters.numpy.arrays import NumpyArrays
from treevault.objects.codecs import Adapter

ADAPTER = Adapter(
    codecs=[*values.CODECS, *generators.CODECS],
    specials=[values.STRINGS],
    framework=NumpyArrays(),
    classes=values.SCALAR_TYPES,
    codec_for=values.codec_for,
    global_rng={"numpy": (lambda: np.random.get_state(legacy=False), np.random.set_state)},
)
