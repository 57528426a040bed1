"""Refusing to make a model of a checkpoint from which retention has taken weights."""

import re

from treevault_schemas.errors import Unsupported
from treevault_schemas.runs.checkpoints import Checkpoint

_FOR_A_RESUME = re.compile(r"(?<![a-z])(opt|optim\w*|scheduler|scaler|rng|random)(?![a-z])")


def refuse_thinned(checkpoint: Checkpoint, place: str, whole: bool = False) -> None:
    """Raise if the subtree at `place` has lost a weight, or with `whole` anything at all."""
    # A place may end in a submodule's name, which is the start of a state dict's keys.
    inside = [at for at in checkpoint.thinned if at.startswith((place, f"{place[:-2]}."))]
    if lost := [at for at in inside if whole or not _FOR_A_RESUME.search(at.removeprefix(place))]:
        raise Unsupported(
            f"retention has thinned {checkpoint.ref} of {', '.join(lost)}; take a checkpoint that "
            "was not thinned, or the path= of a subtree that is whole"
        )
