"""The tensors of a safetensors file that is stored beside a tree."""

import io

from treevault.formats.safetensors import Tensor, list_tensors
from treevault.transfer.reader import Reader
from treevault_schemas.chunks.chunk import CHUNK_SIZE
from treevault_schemas.tree.dtypes import NDArray

PIECE = 2 * CHUNK_SIZE
"""How many bytes of a tensor to read at a time."""


def tensors_in(reader: Reader, name: str) -> dict[str, Tensor]:
    size = reader.content.files[name].form.nbytes
    listed = list_tensors(lambda n: io.BytesIO(read_bytes(reader, name, 0, n).data), size)
    return {tensor.name: tensor for tensor in listed}


def read_bytes(reader: Reader, name: str, start: int, size: int) -> NDArray:
    file = reader.content.files[name]
    return reader.array(file, (range(file.form.nbytes)[start : start + size],))
