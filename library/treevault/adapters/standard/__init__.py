"""Python's own containers and values, and treevault's."""

import random

from treevault.adapters.standard import containers, values
from treevault.codecs.constants import NATIVE
from treevault.codecs.kinds import Adapter

ADAPTER = Adapter(
    codecs=[*containers.CODECS, *values.CODECS],
    classes={f"builtins.{cls.__name__}": cls for cls in NATIVE},
    global_rng={"python": (random.getstate, random.setstate)},
)
