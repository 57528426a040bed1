"""What `dtype=` casts in a save or an export, and how. It needs none of the frameworks."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np

from treevault.adapters.composites import INTEGERS_WITH_SCALES, VALUES_WITH_PATTERN
from treevault_schemas.errors import InvalidInput
from treevault_schemas.tree.arrays import Form
from treevault_schemas.tree.dtypes import NDArray, is_floating, numpy_dtype
from treevault_schemas.tree.nodes import Node, Tree, zero_form, zero_node
from treevault_schemas.tree.paths import entry

CastTo = Literal["bfloat16", "float16", "float32", "float64"]
_STEP_PATH = re.compile(r"(\['step'\]|\.step|state\.[^']+\.step'\])$")
_RATE_PATH = re.compile(
    r"\b(param_groups|hyperparams|base_lrs|_last_lr|(loss|dynamic)_scale)\b"
    r"|\bstate\b.*['.](mu_product|eta|mu)'\]$"
)
"""Where optimizers, schedulers and loss scalers keep their settings and running factors."""


def cast_name(dtype: Any) -> str:
    """Check a `dtype=`, which is a name or a dtype of torch, JAX or NumPy, and return its name."""
    name: str = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in get_args(CastTo):
        raise InvalidInput(f"dtype is one of {', '.join(get_args(CastTo))}, not {dtype!r:.80}")
    return name


def is_step_counter(path: str, form: Form) -> bool:
    """torch's optimizers count in a float tensor. Flattened, its key is `state.<name>.step`."""
    return math.prod(form.shape) == 1 and not form.parameter and bool(_STEP_PATH.search(path))


def recast(tree: Tree, dtype: str, cast: Callable[[Any, Form], Any], path: str = "") -> Tree:
    """Replace each array that is to be cast by `cast` of that array and its new form."""
    if (form := zero_form(tree) or getattr(tree, "form", None)) is None:
        if type(tree) is not Node or tree.type in INTEGERS_WITH_SCALES | VALUES_WITH_PATTERN:
            return tree
        children = enumerate(tree.children)
        below = [recast(child, dtype, cast, path + entry(tree, at)) for at, child in children]
        return replace(tree, children=below)
    # In bfloat16, a step could not count past 256, and a beta of 0.999 would become 1.
    if (
        form.dtype == dtype
        or not is_floating(form.dtype)
        or form.scalar
        or is_step_counter(path, form)
        or (math.prod(form.shape) == 1 and _RATE_PATH.search(path))
    ):
        return tree
    form = form._replace(dtype=dtype, big_endian=False)
    return zero_node(form) if type(tree) is Node else cast(tree, form)


@np.errstate(all="ignore")
def cast_values(values: NDArray, framework: str, dtype: str) -> NDArray:
    """Round as the framework's own cast does."""
    # torch rounds twice, by way of float32. Narrow dtypes have no direct cast between them.
    if dtype != "float64" and (framework == "torch" or values.itemsize < 4):
        values = values.astype(np.float32, copy=False)
    return values.astype(numpy_dtype(dtype))
