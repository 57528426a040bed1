"""optax: its states are namedtuples, and need only names."""

import optax.contrib

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter

name_of, class_named = stable_names(["optax.contrib", "optax"])
# A MultiSteps object takes the place of an optimizer's two functions, and holds no state.
ADAPTER = Adapter(name_of=name_of, class_named=class_named, function_classes=(optax.MultiSteps,))
