"""All that knows torch, JAX, flax, NumPy and the standard library: one adapter for each."""
