"""Finding a path in a checkpoint that retention may have thinned."""

from treevault_schemas.errors import PathNotFound
from treevault_schemas.runs.checkpoints import Checkpoint
from treevault_schemas.tree.nodes import Tree
from treevault_schemas.tree.paths import locate


def locate_kept(checkpoint: Checkpoint, tree: Tree, path: str) -> tuple[str, Tree]:
    """`locate` a path in the checkpoint's tree, but not the None that thinning leaves behind."""
    note = f"retention has thinned {checkpoint.ref} of {', '.join(checkpoint.thinned)}"
    try:
        place, found = locate(tree, path)
    except PathNotFound as error:
        if not checkpoint.thinned:
            raise
        raise PathNotFound(f"{error}\n{note}", path=error.path) from error
    if place in checkpoint.thinned:
        raise PathNotFound(note, path=place)
    return place, found
