"""Packs: the files that hold chunks, writing and reusing them, and counting their uses."""
