"""Finding a model's weights in a training loop's tree."""

import re
from collections.abc import Iterator

from treevault.exchange.models.file_names import WEIGHTS_PATH
from treevault.formats.safetensors import METADATA
from treevault.objects.state_dicts import saved_items
from treevault_schemas.errors import PathNotFound, Unsupported
from treevault_schemas.tree.nodes import DICT, Node, Tree, descendants, form_of
from treevault_schemas.tree.paths import entry, locate

USUAL_KEYS = ("model", "model_state_dict")
_LAST_KEY = re.compile(r"""(.*)\[['"]([^'"]+)['"]\]|(?:(.*)[./])?(\w+)""")


def locate_weights(root: Tree, path: str) -> tuple[str, Tree]:
    """Find the subtree at a path, whose last key may be a submodule's name in a state dict."""
    try:
        return locate(root, path)
    except PathNotFound:
        if not (parts := _LAST_KEY.fullmatch(path.strip())):
            raise
        place, parent = locate_weights(root, parts[1] or parts[3] or "")
        prefix = f"{parts[2] or parts[4]}."
        pairs = saved_items(parent).items() if _is_state_dict(parent) else ()
        if not (inner := {k.removeprefix(prefix): v for k, v in pairs if k.startswith(prefix)}):
            raise
        return f"{place}[{prefix[:-1]!r}]", Node(DICT, list(inner.values()), list(inner))


def find_weights(root: Tree) -> tuple[str, Tree]:
    """Find the one state dict that can be meant. Returns its path and its tree."""
    if _is_state_dict(root):
        return "", root
    keys = list(root.keys or ()) if type(root) is Node else []
    found = [at for at in range(len(keys)) if _is_state_dict(root.children[at])]
    usual = [at for at in range(len(keys)) if keys[at] in USUAL_KEYS]
    chosen = usual or [at for at in range(len(keys)) if _may_be_model(root.children[at])]
    if len(chosen) == 1 and chosen[0] in found:
        return entry(root, chosen[0]), root.children[chosen[0]]
    paths = [entry(root, at) for at in found or usual or range(len(keys))][:8] or ["['model']"]
    raise Unsupported(
        f"cannot tell where the model's weights are in the tree: give their path, such as "
        f"{' or '.join(paths)}, as path= to an export or as the checkpoint's meta[{WEIGHTS_PATH!r}]"
    )


def named_tensors(tree: Tree, path: str) -> dict[str, Tree]:
    """Name each array by its keys joined with dots, and refuse what safetensors could not hold."""
    tensors: dict[str, Tree] = {}
    faults = []
    for name, place, leaf in _leaves(tree, "", path):
        if form_of(leaf) is None:
            faults.append((place, "it is no array"))
        elif not name:
            faults.append((place, "it is one array, not a dict of them"))
        elif name in tensors:
            faults.append((place, f"another array is also called {name!r}"))
        tensors[name] = leaf
    if faults or not tensors:
        faults = faults or [(path, "it has no arrays")]
        raise Unsupported.at_each("the tree differs from a model's weights", faults)
    return tensors


def _is_state_dict(tree: Tree) -> bool:
    if type(tree) is not Node or not tree.keys:
        return False
    pairs = zip(tree.keys, tree.children, strict=True)
    return all(type(key) is str and (key == METADATA or form_of(child)) for key, child in pairs)


def _may_be_model(tree: Tree) -> bool:
    is_optimizer = type(tree) is Node and "param_groups" in (tree.keys or ())
    return not is_optimizer and any(map(form_of, descendants(tree)))


def _leaves(tree: Tree, name: str, path: str) -> Iterator[tuple[str, str, Tree]]:
    if type(tree) is not Node or form_of(tree):
        yield name, path, tree
        return
    for index, child in enumerate(tree.children):
        key = index if tree.keys is None else tree.keys[index]
        if name or key != METADATA:
            part = str(key)
            yield from _leaves(child, f"{name}.{part}" if name else part, path + entry(tree, index))
