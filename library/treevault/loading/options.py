"""How a load may differ from what was saved. `Vault.load` describes each option."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from treevault_schemas.errors import InvalidInput

FrameworkName: TypeAlias = Literal["numpy", "torch", "jax"]
Missing: TypeAlias = Literal["error", "keep", "zeros"]
Extra: TypeAlias = Literal["error", "ignore"]
Unknown: TypeAlias = Literal["error", "opaque"]
Rename: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
"""From saved names to the template's: key prefixes, or a function of the path. None drops one."""
Transform: TypeAlias = Callable[[str, Any, Any], Any]
"""Takes a path of the template, the lazy checkpoint and the template's array there."""

_CHOICES = {
    "framework": (None, "numpy", "torch", "jax"),
    "missing": ("error", "keep", "zeros"),
    "extra": ("error", "ignore"),
    "unknown": ("error", "opaque"),
}


@dataclass(frozen=True)
class Options:
    framework: FrameworkName | None = None
    device: Any = None
    missing: Missing = "error"
    extra: Extra = "error"
    cast: bool = False
    rename: Rename | None = None
    unknown: Unknown = "error"
    transform: Transform | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                listed = ", ".join(repr(choice) for choice in choices if choice)
                raise InvalidInput(f"{name} is one of {listed}, not {getattr(self, name)!r}")
        if not (self.rename is None or callable(self.rename) or _are_prefixes(self.rename)):
            raise InvalidInput(
                "rename is a dict from key prefixes to new ones or None, or a function of the "
                f"path, not {self.rename!r:.200}"
            )
        if not (self.transform is None or callable(self.transform)):
            raise InvalidInput(
                f"transform is a function of (path, saved, target), not {self.transform!r:.200}"
            )


def _are_prefixes(rename: Any) -> bool:
    return isinstance(rename, Mapping) and all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    )
