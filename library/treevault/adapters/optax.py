"""optax: its states are namedtuples, and need only names."""

import optax.contrib

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter

name_of, class_named = stable_names(["optax.contrib", "optax"])
# MultiSteps stands where a pair of functions does, and keeps its state outside as they do.
ADAPTER = Adapter(name_of=name_of, class_named=class_named, function_classes=(optax.MultiSteps,))
