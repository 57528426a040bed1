"""A dense tensor's bytes: in place on the CPU, and through pinned buffers from and to a device."""

import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from treevault.transfer.boxes import Slices, pieces
from treevault.transfer.sources import Source, bytes_of, source_of
from treevault_schemas.chunks.chunk import CHUNK_SIZE, Buffer
from treevault_schemas.errors import Unsupported
from treevault_schemas.tree.dtypes import NUMERIC, RAW, NDArray

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in (*NUMERIC, *RAW)
    # torch has no kernels for its integers below a byte, not even a copy.
    if isinstance(getattr(torch, name, None), torch.dtype) and name[-4:] not in ("int2", "int4")
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HUGE_PAGE = 2 << 20
_LIBC = ctypes.CDLL(None)
_RAW_ITEMS = {dtype.itemsize: dtype for dtype in map(np.dtype, ("u1", "<u2", "<u4", "<u8", "V16"))}
_ONE_THREAD = threading.Lock()
_WORTH_PINNING = 64 << 20
"""A block of this size has pages of its own, which no other allocation shares."""
_FOR_ALL_GPUS = 1  # cudaHostRegisterPortable
_pinned: set[int] = set()


class _Exposed(ctypes.Array[ctypes.c_char]):
    """A buffer that starts at a tensor's address, and keeps the tensor's storage alive.

    `Tensor.numpy` would make the user's storage unresizable for good, which FSDP and quantization
    observers do not survive. The length is no real bound: the view's shape is.
    """

    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    __slots__ = ("storage",)
    storage: torch.UntypedStorage


def raw_view(tensor: torch.Tensor) -> NDArray:
    """View the memory of a CPU tensor as unsigned items."""
    dtype = _RAW_ITEMS[tensor.element_size()]
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    buffer: Any = _Exposed.from_address(tensor.data_ptr())
    buffer.storage = tensor.untyped_storage()
    strides = None if tensor.is_contiguous() else [s * dtype.itemsize for s in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, buffer, 0, strides)


def check_memory(tensor: torch.Tensor) -> None:
    """Refuse a tensor whose memory is not there, since that is about to be used by address."""
    if not (count := tensor.numel()):
        return
    if not tensor.is_contiguous():
        count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    try:
        end = (int(tensor.storage_offset()) + count) * tensor.element_size()
        present = tensor.untyped_storage().nbytes() >= end and (
            tensor.data_ptr() or not tensor.is_cpu
        )
    except (RuntimeError, NotImplementedError):
        present = False
    if not present:
        raise Unsupported(
            "this tensor has no memory: it was freed, or belongs to a transform such as vmap"
        )


def prefer_huge_pages(tensor: torch.Tensor) -> None:
    """Ask for huge pages for a new tensor, as NumPy does: faulting in small pages takes longer
    than reading and hashing what goes in them."""
    if tensor.nbytes >= _HUGE_PAGE and tensor.is_cpu and sys.platform == "linux":
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, size = tensor.data_ptr() + skipped, tensor.nbytes - skipped
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def source(tensor: torch.Tensor) -> Source:
    if is_addressable(tensor):
        return source_of(raw_view(tensor))
    tensor = tensor.detach()
    # Any other layout would need a temporary copy of the whole tensor on the GPU.
    direct = tensor.is_cuda and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    return Source(_downloads(tensor), download=partial(_download, tensor) if direct else None)


def _download(tensor: torch.Tensor, goal: NDArray) -> None:
    """Copy a contiguous tensor into a part of a snapshot's memory, on the current stream."""
    block = goal.base
    if tensor.is_cuda and isinstance(block, np.ndarray) and block.nbytes >= _WORTH_PINNING:
        _pin(block)
    if goal.size:
        torch.from_numpy(goal).copy_(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def _pin(block: NDArray) -> None:
    """Page-lock the memory for as long as it lives. torch's own would round its size up to 2^n."""
    address, cudart = block.ctypes.data, torch.cuda.cudart()  # type: ignore[no-untyped-call]
    if address not in _pinned:
        torch.cuda.check_error(cudart.cudaHostRegister(address, block.nbytes, _FOR_ALL_GPUS))
        _pinned.add(address)
        weakref.finalize(block, _unpin, address, os.getpid()).atexit = False


def _unpin(address: int, pid: int) -> None:
    _pinned.discard(address)
    if pid == os.getpid():  # A forked child cannot call CUDA.
        torch.cuda.cudart().cudaHostUnregister(address)  # type: ignore[no-untyped-call]


def _staging(like: torch.Tensor) -> torch.Tensor:
    # torch keeps freed pinned blocks, so the same few are used again and again.
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=like.is_cuda)


def _turn_on(tensor: torch.Tensor) -> AbstractContextManager[object]:
    """Take a turn to copy to this device. MPS crashes on several threads; CUDA need not wait."""
    return nullcontext() if tensor.is_cuda else _ONE_THREAD


def _downloads(tensor: torch.Tensor) -> Iterator[Buffer]:
    for piece in pieces(tuple(tensor.shape), CHUNK_SIZE // tensor.element_size()):
        with _turn_on(tensor):
            # A lazy device, such as XLA, cannot copy into a CPU tensor that exists.
            part = tensor[piece] if tensor.is_cuda else tensor[piece].cpu()
            staging = _staging(part).copy_(part)
        yield bytes_of(raw_view(staging))


class DeviceSink:
    """A Sink for a tensor that is not addressable."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.detach()
        if tensor.is_cuda:  # The workers use another stream than the program may.
            torch.cuda.synchronize(tensor.device)

    def __setitem__(self, index: Slices, values: NDArray) -> None:
        with _turn_on(self._tensor):
            goal: Any = self._tensor[index]
            staging = _staging(goal)
            raw = raw_view(staging)
            raw[...] = values.view(raw.dtype)
            with torch.inference_mode(goal.is_inference()):
                goal.copy_(staging)
