"""How a load may differ from what was saved."""

from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from treevault_schemas.errors import InvalidInput

_CHOICES = {
    "framework": (None, "numpy", "torch", "jax"),
    "missing": ("error", "keep", "zeros"),
    "extra": ("error", "ignore"),
    "unknown": ("error", "opaque"),
}


class LoadOptions(TypedDict, total=False):
    """The keyword arguments of `load` and `follow`."""

    framework: Literal["numpy", "torch", "jax"] | None
    device: Any
    missing: Literal["error", "keep", "zeros"]
    extra: Literal["error", "ignore"]
    cast: bool
    unknown: Literal["error", "opaque"]


@dataclass(frozen=True)
class Options:
    framework: Literal["numpy", "torch", "jax"] | None = None
    device: Any = None
    missing: Literal["error", "keep", "zeros"] = "error"
    extra: Literal["error", "ignore"] = "error"
    cast: bool = False
    unknown: Literal["error", "opaque"] = "error"

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(repr(choice) for choice in choices if choice)
                raise InvalidInput(f"{name} is one of {listed}, not {getattr(self, name)!r}")
