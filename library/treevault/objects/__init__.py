"""From Python objects to class-free nodes and scalars. Framework knowledge is in `adapters`."""
