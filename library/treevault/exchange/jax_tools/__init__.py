"""The checkpoints of Orbax and flax, in and out.

Start with `orbax_reader.py`, the only file here that needs Orbax. `orbax_writer.py` is the way out,
and `flax_msgpack.py` reads and writes flax's files without flax.
"""
