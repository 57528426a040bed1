"""equinox: its modules are dataclasses, and need only names."""

import equinox.nn  # noqa: F401

from treevault.adapters.stable_names import stable_names
from treevault.objects.codecs import Adapter

name_of, class_named = stable_names(["equinox.nn", "equinox"])
ADAPTER = Adapter(name_of=name_of, class_named=class_named)
