"""OmegaConf's containers, as Hydra gives them. Interpolations are kept as text, unresolved."""

from collections.abc import Iterator
from typing import Any

import omegaconf
from omegaconf import Container, DictConfig, OmegaConf

from treevault.objects.codecs import Adapter, ValueCodec
from treevault_schemas.errors import Unsupported


def _to_data(config: Any) -> Any:
    # An interpolation may point out of a part of a config, so such a part takes its root along.
    root = config._get_root() if "${" in repr(OmegaConf.to_container(config)) else config
    parts = list(_parts(root, ()))
    place = next((keys for keys, part in parts if part is config), None)
    if place is None:
        raise Unsupported("this config interpolates from a parent that does not hold it any more")
    flags = [(keys, OmegaConf.is_struct(part), OmegaConf.is_readonly(part)) for keys, part in parts]
    # The cache holds the results of resolvers such as Hydra's `now`, which would differ next time.
    cache = {name: dict(held) for name, held in OmegaConf.get_cache(root).items() if held}
    return OmegaConf.to_container(root), place, flags, cache


def _from_data(data: Any) -> Any:
    content, place, flags, cache = data
    if type(content) not in (dict, list, tuple):  # A string would be parsed as YAML.
        raise TypeError("its content is no container")
    root = OmegaConf.create(content)
    parts = dict(_parts(root, ()))
    for keys, struct, readonly in flags:
        # A flag that a part inherits stays unset, so that `open_dict` on its parent reaches it.
        if OmegaConf.is_struct(parts[keys]) != struct:
            OmegaConf.set_struct(parts[keys], struct)
        if OmegaConf.is_readonly(parts[keys]) != readonly:
            OmegaConf.set_readonly(parts[keys], readonly)
    OmegaConf.get_cache(root).update(cache)
    return parts[place]


def _parts(config: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield each container in a config with its keys, parents first, resolving nothing."""
    yield keys, config
    children: Any = config if isinstance(config, DictConfig) else range(len(config))
    for key in children:
        unresolved = OmegaConf.is_interpolation(config, key) or OmegaConf.is_missing(config, key)
        if not unresolved and isinstance(config[key], Container):
            yield from _parts(config[key], (*keys, key))


ADAPTER = Adapter(
    codecs=[
        ValueCodec(cls, f"omegaconf.{cls.__name__}", _to_data, _from_data)
        for cls in vars(omegaconf).values()
        if isinstance(cls, type) and cls is not Container and issubclass(cls, Container)
    ]
)
