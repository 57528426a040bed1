"""What treevault knows of each library: torch, JAX, flax, NumPy, the standard library and others.

Each module or package has an `ADAPTER`, which `objects/adapters.py` loads once the program has
imported that library. `optax.py` is the smallest example. The packages name their files alike:
`arrays.py` for arrays, `memory.py` for their bytes, `pytree.py` for the registry of nodes.
"""
