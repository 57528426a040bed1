"""`dtype=`: arrays are cast a chunk at a time, on their way into the writer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from treevault.adapters.casts import cast_values, recast
from treevault.objects.codecs import Shards
from treevault.objects.flatten import Live
from treevault.saving.assignment import Listing
from treevault.saving.capture import Captured, Captures
from treevault.saving.prepare import Prepared
from treevault.transfer.sources import Source, bytes_of, in_chunks
from treevault_schemas.chunks.chunk import Buffer
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import numpy_dtype
from treevault_schemas.tree.nodes import leaves


def cast(prepared: Prepared, dtype: str) -> Prepared:
    """Return the save with its floating-point arrays in `dtype`."""
    casts: dict[Live, Live] = {}

    def cast_array(live: Live, form: Form) -> Live:
        return casts.setdefault(live, replace(live, form=form))

    def capture(live: Live) -> Captured:
        if (original := originals.get(live)) is None:
            return prepared.captured[live]
        held, source = prepared.captured[original], partial(_cast_source, original.form, dtype)
        if isinstance(held, Shards):
            return held._replace(held=[(at, shape, source(own)) for at, shape, own in held.held])
        return source(held)

    tree = recast(prepared.flat.tree, dtype, cast_array)
    originals = {new: old for old, new in casts.items()}
    arrays = list(dict.fromkeys(leaf for leaf in leaves(tree) if type(leaf) is Live))
    flat = replace(prepared.flat, tree=tree, arrays=arrays)
    listing = prepared.listing and Listing(
        *(
            {casts.get(a, a): at for a, at in kind.items()}
            for kind in vars(prepared.listing).values()
        )
    )
    return replace(prepared, flat=flat, captured=Captures(arrays, capture), listing=listing)


def _cast_source(form: Form, dtype: str, source: Source) -> Source:
    def buffers() -> Iterator[Buffer]:
        for chunk in in_chunks(source.buffers):
            values = np.frombuffer(chunk, numpy_dtype(form.dtype))
            yield bytes_of(cast_values(values, form.framework, dtype))

    return Source(buffers())
