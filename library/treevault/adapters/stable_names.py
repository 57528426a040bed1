"""Names for a library's classes that do not change when its private modules move."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache

import jax

from treevault.objects.registry import describes_itself


def stable_names(
    packages: Sequence[str],
) -> tuple[Callable[[type], str | None], Callable[[str], type | None]]:
    """Make an adapter's `name_of` and `class_named`.

    A node class of the library goes by `<package>.<qualname>`, with the first of `packages` that
    holds it. The last package holds them all.
    """

    def package_of(cls: type) -> str | None:
        return next((p for p in packages if f"{cls.__module__}.".startswith(f"{p}.")), None)

    @lru_cache(maxsize=1)
    def table(modules_loaded: int) -> dict[str, type]:
        modules = sorted(
            name for name in list(sys.modules) if f"{name}.".startswith(f"{packages[-1]}.")
        )
        found: dict[str, type] = {}
        # Shallow modules first: if two classes have the same name, the public class gets it.
        for module in sorted(modules, key=lambda name: (name not in packages, name.count("."))):
            for cls in list(vars(sys.modules[module]).values()):
                if isinstance(cls, type) and (package := package_of(cls)) and _is_node(cls):
                    holder = found.setdefault(f"{package}.{cls.__qualname__}", cls)
                    if holder is not cls:
                        found[f"{cls.__module__}.{cls.__qualname__}"] = cls
        return found

    def name_of(cls: type) -> str | None:
        if package_of(cls) is None:
            return None
        return next((name for name, known in table(len(sys.modules)).items() if known is cls), None)

    def class_named(name: str) -> type | None:
        return table(len(sys.modules)).get(name) if name.startswith(packages[-1]) else None

    return name_of, class_named


def _is_node(cls: type) -> bool:
    return describes_itself(cls) or jax.tree_util.is_tree_node(cls)
