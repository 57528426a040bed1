"""The values that every layer shares, and pure functions on them. Nothing here does I/O."""
