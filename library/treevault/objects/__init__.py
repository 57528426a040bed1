"""Python objects to class-free nodes and back.

Start with `flatten.py`, which takes a tree apart. `codecs.py` defines how a class is saved,
`lookup.py` finds a class's codec, and `registry.py` holds the classes that users have registered.
"""
