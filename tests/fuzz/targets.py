"""Each parser that treevault has of its own, as a function of bytes, with inputs to start from.

A target may raise InvalidInput or PathNotFound. What it accepts must survive a round trip.
"""

import json
from contextlib import suppress

import numpy as np

from tests.library.formats.shelf import Socket, mapping
from tests.library.formats.trees import TYPES, awkward, noise
from treevault.formats import FORMATS
from treevault.formats.descriptions import used_types
from treevault.transfer.boxes import parse_slice
from treevault.transfer.writer import Writer
from treevault_schemas.errors import InvalidInput, PathNotFound, TooLarge, Unsupported
from treevault_schemas.limits import Limits
from treevault_schemas.manifest.content import Content, decode_content, encode_content
from treevault_schemas.tree.nodes import descendants, zero_form
from treevault_schemas.tree.paths import select, walk
from treevault_schemas.tree.treespec import decode_treespec, encode_treespec

NAMES = [*FORMATS, "content", "treespec", "slice", "path"]
LIMITS = Limits(nodes=10_000, checkpoint_bytes=1 << 22)
TREE = awkward()
SHAPE = (3, 0, 5), (4, 5, 6), ()


def seeds(name, shelf):
    if name == "slice":
        return [b"0:2,::4", b"[-1, ..., None]", b"::-2,1,"]
    if name == "path":
        return [path.encode(errors="replace") for path, _ in walk(TREE)]
    left_out = ("large", "long_bytes", "values")
    parts = [
        part for key, part in zip(TREE.keys, TREE.children, strict=True) if key not in left_out
    ]
    parts.append(mapping(a=noise("int8", (2, 2)), b=noise("float16", (2,))))
    refs = [shelf.save(part, used_types(part, TYPES)) for part in parts]
    if name == "content":
        return [json.dumps(encode_content(shelf.content(ref))).encode() for ref in refs]
    if name == "treespec":
        return [json.dumps(encode_treespec(part, TYPES)).encode() for part in parts]
    forms = [False, True] if name in ("json", "msgpack") else [False]
    return [shelf.get(name, ref, flat=flat) for ref in refs for flat in forms]


def run(name, shelf, data, every_format=False):
    """`every_format` also sends an accepted body out and in again in all four, which is slow."""
    if name in FORMATS:
        _body(name, shelf, data, every_format)
    else:
        {"content": _content, "treespec": _treespec, "slice": _slice, "path": _path}[name](data)


def _body(name, shelf, data, every_format):
    with Writer(shelf.repository, limits=LIMITS) as writer:
        try:
            content = FORMATS[name].read(Socket(data), writer, TYPES, shelf.repository.scratch)
        except InvalidInput:
            return
        writer.flush()
        _survives_its_manifest(content)
        if not every_format:
            return
        ref = shelf.commit(writer, content)
    zeros = sum(form.nbytes for form in map(zero_form, descendants(content.tree)) if form)
    for format in FORMATS if zeros < 1 << 22 else ("json", "msgpack"):
        try:
            body = shelf.get(format, ref)
        except (Unsupported, TooLarge):
            assert format in ("safetensors", "npz")
        else:
            assert shelf.digest(shelf.post(format, body)) == content.digest


def _survives_its_manifest(content):
    text = json.dumps(encode_content(content), allow_nan=False)
    assert decode_content(json.loads(text), LIMITS).digest == content.digest


def _parsed(data):
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _content(data):
    try:
        content = decode_content(_parsed(data), LIMITS)
    except InvalidInput:
        return
    _survives_its_manifest(content)


def _treespec(data):
    try:
        tree = decode_treespec(_parsed(data), TYPES, lambda: 0, LIMITS)
    except InvalidInput:
        return
    _survives_its_manifest(Content(tree, TYPES))


def _slice(data):
    for shape in SHAPE:
        with suppress(InvalidInput):
            selection, result = parse_slice(data.decode(errors="replace"), shape)
            slices = tuple(
                slice(r.start, None if r.stop < 0 else r.stop, r.step) for r in selection
            )
            assert not all(selection) or np.zeros(shape)[slices].size == np.zeros(result).size


def _path(data):
    with suppress(PathNotFound):
        found = select(TREE, data.decode(errors="replace"))
        assert any(found is item for item in descendants(TREE))
