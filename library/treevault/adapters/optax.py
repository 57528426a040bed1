"""optax: its states are namedtuples, and need only names."""

import optax.contrib  # noqa: F401

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter

name_of, class_named = stable_names(["optax.contrib", "optax"])
ADAPTER = Adapter(name_of=name_of, class_named=class_named)
