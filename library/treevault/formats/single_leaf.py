"""One leaf alone: as a .npy file, or as its bare bytes."""

import numpy as np

from treevault.formats.npy import npy_header
from treevault.formats.view import View
from treevault.formats.virtual_file import VirtualFile
from treevault_schemas.errors import Unsupported
from treevault_schemas.manifest.files import file_form
from treevault_schemas.tree.arrays import Array, Form
from treevault_schemas.tree.nodes import form_of

_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}


def leaf_form(view: View) -> Form:
    """The dtype and shape of the one leaf in view. Bytes are uint8, and a number has no axes."""
    leaf = view.tree
    if form := form_of(leaf):
        return form
    if type(leaf) is bytes:
        return file_form(len(leaf))
    if type(leaf) in _NUMBERS and (type(leaf) is not int or -(2**63) <= leaf < 2**63):
        return Form(_NUMBERS[type(leaf)], ())
    raise Unsupported.at(
        view.path, "npy and raw hold one array, number or bytes; give its path, or use json"
    )


def write_npy(view: View) -> VirtualFile:
    return _behind(npy_header(leaf_form(view)), view)


def write_raw(view: View) -> VirtualFile:
    """Lay out the items little-endian and in C order, with no header."""
    return _behind(b"", view)


def _behind(header: bytes, view: View) -> VirtualFile:
    leaf, form = view.tree, leaf_form(view)
    if form_of(leaf):
        return VirtualFile(
            view, header, [leaf if type(leaf) is Array else view.zeros(form, view.path)]
        )
    data = leaf if type(leaf) is bytes else np.array(leaf, form.dtype).tobytes()
    return VirtualFile(view, header + data)
