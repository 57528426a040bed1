"""Type descriptions: enough to check, show and convert a node without its class."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias, get_args

from treevault_schemas.errors import InvalidInput, UnknownType, did_you_mean
from treevault_schemas.tree.nodes import (
    DEFAULT_DICT,
    DEQUE,
    DICT,
    LIST,
    ORDERED_DICT,
    TUPLE,
    ZERO,
    Node,
    zero_form,
)
from treevault_schemas.tree.scalars import (
    FUNCTION,
    Json,
    Member,
    Scalar,
    Value,
    decode_scalar,
    is_strict_json,
    show,
)

Kind: TypeAlias = Literal[
    "sequence", "mapping", "namedtuple", "dataclass", "custom", "enum", "value"
]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Description(NamedTuple):
    kind: Kind
    fields: tuple[str, ...] = ()
    """The field names of a namedtuple or a dataclass."""
    static: tuple[str, ...] = ()
    """The fields that JAX takes for static. Its own tools, such as Orbax, do not store them."""


Types: TypeAlias = Mapping[str, Description]

_VALUES = {
    "builtins": "bytearray ellipsis frozenset range set slice type",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PurePosixPath PureWindowsPath",
    "re": "Pattern",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
}
BUILT_IN: Types = {
    **dict.fromkeys((LIST, TUPLE, DEQUE), Description("sequence")),
    **dict.fromkeys(
        (DICT, ORDERED_DICT, DEFAULT_DICT, "collections.Counter"), Description("mapping")
    ),
    **dict.fromkeys((ZERO, "argparse.Namespace", "types.SimpleNamespace"), Description("custom")),
    FUNCTION: Description("value"),
    **{
        f"{module}.{name}": Description("value")
        for module, names in _VALUES.items()
        for name in names.split()
    },
}
"""Every reader knows these, so manifests and bodies leave their descriptions out."""

TREESPEC_NAMES = frozenset(
    {"collections.namedtuple", "treevault.dict", "treevault.OrderedDict", "treevault.defaultdict"}
)
"""Names that mean something else in a treespec, which no class can take."""


def describe(name: str, types: Types) -> Description:
    description = BUILT_IN.get(name) or types.get(name)
    if description is None:
        hint = did_you_mean(name[:200], [*BUILT_IN, *types])
        raise UnknownType(f"the type {name!r:.200} is neither known nor described{hint}")
    return description


def check_type_name(name: Json) -> str:
    if not (isinstance(name, str) and 1 <= len(name) <= 400 and name.isprintable()):
        raise InvalidInput(f"{name!r:.80} cannot name a type: use 1 to 400 printable characters")
    if name in TREESPEC_NAMES:
        raise InvalidInput(f"{name!r} cannot name a type: treespecs reserve it")
    return name


def encode_description(description: Description) -> dict[str, Json]:
    static = {"static": list(description.static)} if description.static else {}
    return {"kind": description.kind, "fields": list(description.fields), **static}


def decode_description(data: Json) -> Description:
    """Decode and check a type description.

    >>> decode_description({"kind": "dataclass", "fields": ["step"]})
    Description(kind='dataclass', fields=('step',), static=())
    """
    if not (
        isinstance(data, dict)
        and data.get("kind") in KINDS
        and set(data) <= {"kind", "fields", "static"}
    ):
        raise InvalidInput(
            f"a type description has a kind ({', '.join(KINDS)}) and may have fields"
        )
    fields = data.get("fields", [])
    if not (
        isinstance(fields, list) and all(isinstance(f, str) and f.isidentifier() for f in fields)
    ):
        raise InvalidInput("a type's fields are a list of identifiers")
    if len(set(fields)) < len(fields):
        raise InvalidInput("a type's fields must differ from each other")
    if fields and data["kind"] not in ("namedtuple", "dataclass"):
        raise InvalidInput("only a namedtuple or a dataclass has fields")
    static = data.get("static", [])
    if not (isinstance(static, list) and set(map(str, static)) <= set(fields)):
        raise InvalidInput("a type's static fields are a list of some of its fields")
    return Description(data["kind"], tuple(fields), tuple(map(str, static)))


def encode_types(types: Types) -> dict[str, Json]:
    return {name: encode_description(types[name]) for name in sorted(types) if name not in BUILT_IN}


def decode_types(data: Json) -> dict[str, Description]:
    if not isinstance(data, dict):
        raise InvalidInput("types are an object from each type name to its description")
    types = {check_type_name(name): decode_description(item) for name, item in data.items()}
    for name in types.keys() & BUILT_IN.keys():
        if types.pop(name) != BUILT_IN[name]:
            raise InvalidInput(f"the built-in type {name!r} cannot be described otherwise")
    return types


def type_names(value: Scalar) -> set[str]:
    """Collect the types that a scalar names, at any depth."""
    if type(value) is Member:
        return {value.type}
    if type(value) is Value:
        return {value.type} | type_names(value.data)
    if type(value) is tuple:
        return {name for item in value for name in type_names(item)}
    return set()


def check_scalar(value: Scalar, types: Types) -> None:
    for name in type_names(value):
        describe(name, types)


def check_keys(keys: Sequence[Scalar]) -> None:
    """Refuse keys that one dict could not hold apart, or that would share a path."""
    all_text = set(map(type, keys)) <= {str}
    for spelling in (keys,) if all_text else (keys, [show(key) for key in keys]):
        if len(set(spelling)) < len(keys):
            seen: set[Scalar] = set()
            for key, spelled in zip(keys, spelling, strict=True):
                if spelled in seen:
                    raise InvalidInput(f"the key {show(key):.200} occurs twice")
                seen.add(spelled)


def check_node(node: Node, types: Types) -> None:
    """Refuse a node that does not fit its type. Its children are not looked into."""
    kind, fields, _ = describe(node.type, types)
    keys = node.keys
    if keys is not None:
        if len(keys) != len(node.children):
            raise InvalidInput(
                f"{node.type} has {len(keys)} keys for {len(node.children)} children"
            )
        check_keys(keys)
        for key in keys:
            if type(key) is not str:
                if node.named:
                    raise InvalidInput(f"the attribute names of {node.type} must be strings")
                check_scalar(key, types)
    if kind in ("enum", "value"):
        raise InvalidInput(f"{node.type} is described as {kind!r}, so it has no children")
    if kind == "sequence" and keys is not None:
        raise InvalidInput(f"{node.type} has children by position, not keys or fields")
    if kind == "mapping" and (keys is None or node.named):
        raise InvalidInput(f"{node.type} has items, each a key and a value")
    if kind in ("namedtuple", "dataclass"):
        given = tuple(keys or ())
        if not node.named or (given if kind == "namedtuple" else given[: len(fields)]) != fields:
            raise InvalidInput(
                f"{node.type} has the fields {list(fields)}, not {list(given)!r:.400}"
            )
    _check_context(node, kind)


def _check_context(node: Node, kind: Kind) -> None:
    context = node.context
    if not is_strict_json(context):
        raise InvalidInput(f"the context of {node.type} is not strict JSON, or nests too deeply")
    if node.type == ZERO:
        zero_form(node)
        fits = not node.children and node.keys is None
    elif context is None:
        fits = True
    elif node.type == DEQUE:
        fits = type(context) is int and len(node.children) <= context < 2**63
    elif node.type == DEFAULT_DICT:
        factory = decode_scalar(context)
        fits = type(factory) is str or (type(factory) is Value and factory.type == FUNCTION)
    elif node.type == ORDERED_DICT:
        attributes = decode_scalar(context)
        fits = type(attributes) is Value and attributes.type == DICT
    else:
        fits = node.type not in BUILT_IN and kind not in ("namedtuple", "dataclass")
    if not fits:
        raise InvalidInput(
            f"{node.type} cannot have these children with the context {context!r:.200}"
        )
