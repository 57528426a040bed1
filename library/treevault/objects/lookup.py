"""Finding the codec for a class or a type name. A subclass never gets its base class's codec."""

from collections.abc import Callable
from typing import TypeAlias

from treevault.objects import adapters, registry
from treevault.objects.codecs import Adapter, Codec, Framework, NodeCodec
from treevault.objects.user_classes import custom_codec, record_codec
from treevault_schemas.errors import UnknownType, did_you_mean
from treevault_schemas.tree.types import BUILT_IN

ClassNamed: TypeAlias = Callable[[str], type]


def name_of(cls: type) -> str:
    if registration := registry.by_class(cls):
        return registration.name
    for adapter in adapters.in_use():
        listed = [codec.name for codec in adapter.codecs if codec.cls is cls]
        listed += [name for name, known in adapter.classes.items() if known is cls]
        if name := listed[0] if listed else adapter.name_of(cls):
            return name
    return registry.default_name(cls)


def codec_for(cls: type) -> Codec | None:
    registration = registry.by_class(cls)
    if registration and registration.functions:
        return custom_codec(cls, registration.name, registration.functions)
    in_use = adapters.in_use()
    for adapter in in_use:
        for codec in adapter.codecs:
            if codec.cls is cls:
                return codec
    name = name_of(cls)
    found = (adapter.codec_for(cls, name) for adapter in in_use)
    result = record_codec(cls, name) or next(filter(None, found), None)
    if isinstance(result, NodeCodec):
        for adapter in in_use:
            result = adapter.refine(result)
    return result


def framework_for(cls: type) -> Framework | None:
    """Find the framework whose arrays have this class, unless it is registered as a node."""
    frameworks = [adapter.framework for adapter in adapters.in_use() if adapter.framework]
    owners = (framework for framework in frameworks if framework.owns(cls))
    return None if registry.by_class(cls) else next(owners, None)


def class_named(name: str) -> type:
    """Find the class that a type name stands for, or raise UnknownType.

    The name only selects among the fixed adapters. No module is imported because a name says so.
    """
    if registration := registry.by_name(name):
        return registration.cls
    for adapter in _adapters_for(name):
        listed = [codec.cls for codec in adapter.codecs if codec.name == name]
        if cls := listed[0] if listed else adapter.classes.get(name) or adapter.class_named(name):
            return cls
    hint = did_you_mean(name, [*registry.names(), *BUILT_IN])
    raise UnknownType(
        f"{name} is not registered: pass the class to treevault.register (with aliases= if it was "
        f"renamed), pass an instance in like= or into=, or load with unknown='opaque'{hint}"
    )


def codec_named(name: str, find: ClassNamed = class_named) -> Codec:
    if registry.by_name(name) is None:
        for adapter in _adapters_for(name):
            for codec in (*adapter.codecs, *adapter.specials):
                if codec.name == name:
                    return codec
    found = codec_for(find(name))
    if found is None:
        raise UnknownType(f"{name} is neither a node nor a value")
    return found


def _adapters_for(name: str) -> list[Adapter]:
    library = name.partition(".")[0]
    if library in adapters.LIBRARIES:
        adapters.adapter(library)
    return adapters.in_use()
