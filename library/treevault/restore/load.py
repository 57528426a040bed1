"""One load, from a leased checkpoint to the tree that the caller gets."""

from typing import Any

from treevault.progress import progress
from treevault.restore.match import Matcher
from treevault.restore.options import Options
from treevault.restore.rebuild import Rebuilder
from treevault.transfer.reader import Reader
from treevault_schemas.errors import TreeMismatch, TreevaultError
from treevault_schemas.paths import select


def load(reader: Reader, path: str, template: Any, in_place: bool, options: Options) -> Any:
    ref = reader.checkpoint.ref
    saved = select(reader.content.tree, path)
    rebuilder = Rebuilder(reader.content.types, options, template)
    if template is None:
        plan = rebuilder.rebuild(saved, path)
    else:
        plan = Matcher(rebuilder, in_place).match(saved, template, path)
    if rebuilder.faults:
        kinds = [type(error) for _, error in rebuilder.faults]
        misfit = template is not None and TreeMismatch in kinds
        headline = f"{ref} does not fit the template" if misfit else f"{ref} cannot be loaded"
        raise (TreeMismatch if misfit else kinds[0]).at_each(
            headline, [(at, str(error)) for at, error in rebuilder.faults]
        )
    try:
        with progress(f"loading {ref}", rebuilder.slots.nbytes) as reader.progress:
            rebuilder.slots.read(reader)
        return plan()
    except TreevaultError as error:
        if not rebuilder.slots.overwrites:
            raise
        message = f"{error}\nThe target is partly written: load into it again before using it."
        raise type(error)(message, path=error.path) from error
