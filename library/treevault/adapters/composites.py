"""The stored node types whose children are the parts of one array.

They are listed apart from their adapters, because a server averages them without their library.
"""

INTEGERS_WITH_SCALES = frozenset({"torch.quantized", "torch.subclass"})
"""The floats of these nodes scale the integers beside them, and mean nothing alone."""

VALUES_WITH_PATTERN = frozenset({"torch.sparse", "numpy.MaskedArray"})
"""The floats of these nodes sit where the indexes or the mask beside them say."""
