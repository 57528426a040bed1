"""The adapter for the standard library, with Zero and PartitionSpec. Start with `containers.py`."""

import random

from treevault.adapters.standard import containers, plain_values
from treevault.objects.codecs import Adapter
from treevault.objects.freezing import NATIVE

ADAPTER = Adapter(
    codecs=[*containers.CODECS, *plain_values.CODECS],
    classes={f"builtins.{cls.__name__}": cls for cls in NATIVE},
    global_rng={"python": (random.getstate, random.setstate)},
)
