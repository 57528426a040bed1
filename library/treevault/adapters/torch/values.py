"""torch's plain values, and its generators."""

from typing import Any

import torch
from torch.torch_version import TorchVersion

from treevault.adapters.standard.containers import stateful_codec
from treevault.objects.codecs import Codec, ValueCodec


def _constants(cls: type) -> ValueCodec:
    """Make the codec for a class whose few instances are attributes of `torch`."""
    known = {str(v).removeprefix("torch."): v for v in vars(torch).values() if type(v) is cls}
    return ValueCodec(
        cls, f"torch.{cls.__name__}", lambda v: str(v).removeprefix("torch."), known.__getitem__
    )


def _build_generator(device: Any, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(state.cpu())


CODECS: list[Codec] = [
    *map(_constants, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)),
    ValueCodec(torch.device, "torch.device", str, torch.device),
    ValueCodec(torch.Size, "torch.Size", tuple, torch.Size),
    ValueCodec(TorchVersion, "torch.TorchVersion", str, TorchVersion),
    stateful_codec(
        torch.Generator,
        "torch.Generator",
        lambda generator: {"device": generator.device, "state": generator.get_state()},
        _build_generator,
        lambda generator, loaded: generator.set_state(loaded.get_state()),
    ),
]
