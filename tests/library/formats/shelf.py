"""A real repository, with a body in and a body out in one call each."""

import io
import json
from itertools import count

from treevault.formats import FORMATS
from treevault.transfer.reader import Reader
from treevault.transfer.sources import source_of
from treevault.transfer.writer import Writer
from treevault_schemas.limits import DEFAULT_LIMITS
from treevault_schemas.manifest.content import Content, decode_content, encode_content
from treevault_schemas.runs.checkpoints import Commit
from treevault_schemas.runs.refs import Ref
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.dtypes import dtype_name
from treevault_schemas.tree.nodes import DICT, Node, map_leaves
from treevault_schemas.tree.paths import select
from treevault_storage.repository import Repository


class Socket(io.RawIOBase):
    """Gives a few bytes at a time and cannot seek."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[:40_001])


class Given:
    """A NumPy array that is to be stored with these flags."""

    def __init__(self, values, **flags):
        self.values = values
        self.form = Form(dtype_name(values.dtype), values.shape)._replace(**flags)


def mapping(**children):
    return Node(DICT, list(children.values()), list(children))


class Shelf:
    def __init__(self, root):
        self.root, self.repository, self._steps = root, Repository(str(root)), count()
        self.repository.create()

    def save(self, tree, types=None):
        with Writer(self.repository) as writer:
            arrays = {}

            def store(leaf):
                if type(leaf) is Given and leaf not in arrays:
                    arrays[leaf] = writer.array(leaf.form, source_of(leaf.values))
                return arrays[leaf] if type(leaf) is Given else leaf

            return self.commit(writer, Content(map_leaves(store, tree), types or {}))

    def post(self, format, body, known=None, limits=DEFAULT_LIMITS):
        stream = Socket(body.encode() if type(body) is str else body)
        with Writer(self.repository, limits=limits) as writer:
            content = FORMATS[format].read(stream, writer, known or {}, self.repository.scratch)
            ref = self.commit(writer, content)
        text = json.dumps(encode_content(content), allow_nan=False)
        assert decode_content(json.loads(text), limits).digest == content.digest
        return ref

    def commit(self, writer, content):
        return Ref("run", writer.commit(Commit("run", next(self._steps)), content).step)

    def get(self, format, ref, **options):
        with Reader(self.repository, ref) as reader:
            return b"".join(FORMATS[format].write(reader, **options))

    def json(self, ref, **options):
        return json.loads(self.get("json", ref, **options), parse_constant=_not_strict)

    def content(self, ref):
        return self.repository.manifest(ref).content

    def digest(self, ref):
        return self.content(ref).digest

    def leaf(self, ref, path=""):
        with Reader(self.repository, ref) as reader:
            leaf = select(reader.content.tree, path)
            return reader.array(leaf) if type(leaf) is Array else leaf


def _not_strict(name):
    raise AssertionError(f"{name} is not strict JSON")
