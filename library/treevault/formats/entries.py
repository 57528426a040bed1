"""A tree in a flat file: named arrays, and a structure from which the tree is rebuilt.

The structure is JSON: `{"tree": <the document, with {"$entry": name} for each array>, "entries":
{name: <its form>}}`. Stock readers get bytes under every name, so a Zero's entry holds zeros
(`"zero": true`) and a tie's a second copy (`"copy_of": name`).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from treevault.formats.body import ARRAY_BYTES
from treevault.formats.decode import decode_document
from treevault.formats.encode import encode_document
from treevault.formats.json import pack
from treevault.formats.parsed import check_plain, parse_within, read_form, too_many
from treevault.formats.ties import PATH_LIMIT
from treevault.formats.view import View
from treevault.transfer.sources import Source
from treevault.transfer.writer import Writer
from treevault_schemas.budget import reserve
from treevault_schemas.errors import InvalidInput, TooLarge
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.manifest.content import Content
from treevault_schemas.tree.arrays import Array, Form, encode_form
from treevault_schemas.tree.nodes import DICT, Node, Tree, zero_form
from treevault_schemas.tree.paths import check_key_lengths, entry
from treevault_schemas.tree.scalars import Json, show
from treevault_schemas.tree.types import Types

MAX_INDEX_BYTES = 100_000_000
"""The limit on a flat file's header, directory or structure. safetensors has the same limit."""


class NamedArray(NamedTuple):
    name: str
    path: str
    array: Array
    zero: bool = False


def list_entries(
    view: View, clean: Callable[[str], str], claims: Callable[[str], Iterable[str]]
) -> list[NamedArray]:
    """List an entry for each array and Zero, named by its keys joined with dots.

    `clean` makes a name fit for the format. Two names clash if their `claims` meet; the root's own
    keys are served first, and a later name gets `~2`, `~3`, ….
    """
    found: list[tuple[int, NamedArray]] = []
    letters = size = 0
    for rank, item in _walk(view, view.tree, None, view.path, 0):
        found.append((rank, item))
        letters, size = letters + len(item.name), size + item.array.form.nbytes
        check_index(letters, "the list of names")
        if size > DEFAULT_LIMITS.checkpoint_bytes:
            cause = f"with a copy for each tie, it passes {DEFAULT_LIMITS.checkpoint_bytes} bytes"
            raise TooLarge.at(item.path, f"{cause}; use msgpack")
    taken = {"__metadata__", "__treevault__"}
    counts: dict[str, int] = {}
    names = [""] * len(found)
    for at in sorted(range(len(found)), key=lambda at: found[at][0]):
        wish = found[at][1].name.encode(errors="backslashreplace").decode()
        name = wish = clean(wish)
        while not taken.isdisjoint(claims(name)):
            counts[wish] = counts.get(wish, 1) + 1
            name = f"{wish}~{counts[wish]}"
        taken.update(claims(name))
        names[at] = name
    return [NamedArray(name, *item[1:]) for name, (_, item) in zip(names, found, strict=True)]


def _walk(
    view: View, tree: Tree, name: str | None, path: str, rank: int
) -> Iterator[tuple[int, NamedArray]]:
    if type(tree) is Array:
        yield rank, NamedArray("array" if name is None else name, path, tree)
    elif (form := zero_form(tree)) is not None:
        yield (
            rank,
            NamedArray("array" if name is None else name, path, view.zeros(form, path), True),
        )
    elif type(tree) is Node:
        for index, child in enumerate(tree.children):
            if type(child) in (Node, Array):
                key = index if tree.keys is None else tree.keys[index]
                part = key if type(key) is str else show(key)
                yield from _walk(
                    view,
                    child,
                    (part if name is None else f"{name}.{part}")[:PATH_LIMIT],
                    (path + entry(tree, index))[:PATH_LIMIT],
                    rank + (1 if type(key) is str else 2),
                )


def is_bare(tree: Tree, entries: list[NamedArray], read_as: Callable[[Form], Form]) -> bool:
    """Whether a file of these entries reads back as this tree even without a structure."""
    return (
        type(tree) is Node
        and tree.type == DICT
        and list(tree.keys or ()) == [item.name for item in entries]
        and len(set(map(id, tree.children))) == len(entries)
        and all(type(leaf) is Array and leaf.form == read_as(leaf.form) for leaf in tree.children)
    )


def encode_structure(view: View, entries: list[NamedArray]) -> bytes:
    first: dict[Array, str] = {}
    listed: dict[str, Json] = {}
    flags_of = cache(encode_form)
    for name, _, array, zero in entries:
        listed[name] = dict(flags_of(array.form))
        if zero:
            listed[name]["zero"] = True
        elif first.setdefault(array, name) != name:
            listed[name]["copy_of"] = first[array]
    structure = {"tree": encode_document(view.tree, view.types), "entries": listed}
    return pack(structure, lambda array: {"$entry": first[array]})


def check_index(size: int, what: str) -> None:
    if size > MAX_INDEX_BYTES:
        raise TooLarge(f"{what} has {size} bytes, past the limit of {MAX_INDEX_BYTES}; use msgpack")


class Assembly:
    """A tree being put together from a file's arrays, checked against its structure, if any."""

    def __init__(
        self,
        writer: Writer,
        names: list[str],
        structure: str | None,
        stored_as: Callable[[Form], Form],
    ) -> None:
        """`stored_as` gives the dtype and shape that the file shows for an array of some form."""
        self._writer, self._names, self._stored_as = writer, names, stored_as
        self._arrays: dict[str, Array] = {}
        self._copies: dict[str, Json] = {}
        self._structure: Json = None
        if len(names) >= writer.limits.nodes + (structure is not None):
            raise too_many(writer.limits)
        reserve(ARRAY_BYTES * len(names))
        if structure is None:
            check_key_lengths(names, writer.limits)
        else:
            self._structure = _decode_structure(structure, writer, names)

    def add(self, name: str, form: Form, source: Source) -> None:
        if self._structure is None:
            self._arrays[name] = self._writer.array(form, source)
            return
        listed = self._structure["entries"][name]
        zero, original = listed.pop("zero", False), listed.pop("copy_of", None)
        saved = read_form(listed)
        if self._stored_as(saved)[:2] != form[:2] or saved.nbytes != form.nbytes:
            raise _misfit(f"it is {form}, but was saved as {saved}")
        if zero:
            if any(bytes(buffer).count(0) < len(buffer) for buffer in source.buffers):
                raise _misfit("it was saved as a Zero, but holds other values")
            return
        self._arrays[name] = self._writer.array(saved, source)
        if original is not None:
            self._copies[name] = original

    def content(self, known_types: Types) -> Content:
        if self._structure is None:
            return Content(Node(DICT, [self._arrays[name] for name in self._names], self._names))
        copies = {name: self._arrays.pop(name) for name in self._copies}
        if copies:
            self._writer.flush()
        for name, original in self._copies.items():
            tied = self._arrays.get(original) if type(original) is str else None
            if tied is None or not tied.same_bytes(copies[name]):
                raise at_name(name, _misfit(f"it differs from {original!r:.200}, its tie"))
        content = decode_document(self._structure["tree"], self._writer, known_types, self._arrays)
        placed = set(content.arrays)
        for name, array in self._arrays.items():
            if array not in placed:
                raise at_name(name, _misfit("it has no place in the tree"))
        return content


def at_name(name: str, error: InvalidInput) -> InvalidInput:
    """Prefix the error with the entry's name, written as a path."""
    return type(error).at(f"[{name!r}]", str(error))


def _decode_structure(text: str, writer: Writer, names: list[str]) -> Mapping[str, Json]:
    try:
        structure = parse_within(text, writer.limits)
        if not (
            type(structure) is dict
            and structure.keys() == {"tree", "entries"}
            and type(listed := structure["entries"]) is dict
        ):
            raise InvalidInput("it must be an object with a tree and entries")
        check_plain(listed, strict=True)
        if not all(type(form) is dict for form in listed.values()):
            raise InvalidInput("each of its entries must be an object")
    except InvalidInput as error:
        raise type(error)(f"the file's treevault structure cannot be read: {error}") from None
    for name in sorted(listed.keys() ^ set(names)):
        raise at_name(name, _misfit("it was removed" if name in listed else "it was added"))
    return structure


def _misfit(cause: str) -> InvalidInput:
    return InvalidInput(
        f"{cause}, so the file no longer fits its treevault structure; "
        "without that, it is read as a plain dict of arrays"
    )
