"""The adapter for the standard library, and for treevault's own Zero and PartitionSpec.

Start with `containers.py`. `plain_values.py` has the values without children, such as dates.
"""

import random

from treevault.adapters.standard import containers, plain_values
from treevault.objects.codecs import Adapter
from treevault.objects.freezing import NATIVE

ADAPTER = Adapter(
    codecs=[*containers.CODECS, *plain_values.CODECS],
    classes={f"builtins.{cls.__name__}": cls for cls in NATIVE},
    global_rng={"python": (random.getstate, random.setstate)},
)
