"""DeepSpeed's checkpoints: the names of their files, and their few classes as plain dicts.

An instance is stored as `{"__class__": its name, **its attributes}`, and a member of an enum as
`{"__class__": its name, "__value__": its value}`. Neither direction imports DeepSpeed.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from treevault_schemas.errors import InvalidInput

CLASS, VALUE = "__class__", "__value__"
CLASSES = frozenset(
    {
        "deepspeed.checkpoint.universal_checkpoint.SubparamShape",
        "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
        "deepspeed.runtime.fp16.loss_scaler.LossScaler",
        "deepspeed.runtime.zero.config.ZeroStageEnum",
        "deepspeed.utils.tensor_fragment.fragment_address",
    }
)
LATEST = "latest"
"""The file that names the newest checkpoint's folder. DeepSpeed calls such a name a tag."""
STATES = re.compile(r"[^/]+/[^/]+_(model|optim)_states\.pt")
WHOLE_MODEL = "mp_rank_00_model_states.pt"
"""The file that has the model's weights, up to ZeRO stage 2."""

_PARTITION = re.compile(r"zero_pp_rank_(\d+)_mp_rank_\d+_optim_states\.pt")


class StandIn:
    """Takes the place of one of `CLASSES` while a file is unpickled."""

    def __init__(self, value: Any) -> None:
        vars(self)[VALUE] = value

    def as_dict(self) -> dict[str, Any]:
        return {CLASS: type(self).__name__, **vars(self)}


STAND_INS = {name: type(name, (StandIn,), {}) for name in CLASSES}


def is_tag(folder: Path) -> bool:
    return any(folder.glob("*mp_rank_*_model_states.pt"))


def check_partitions(file: Path, state: Any, names: Collection[str]) -> None:
    """Refuse one rank's optimizer state if `names`, the files beside it, lack another rank's."""
    optimizer = state.get("optimizer_state_dict") if isinstance(state, dict) else None
    if not (_PARTITION.search(file.name) and isinstance(optimizer, dict)):
        return
    counts = optimizer.get("partition_count", 1)
    count = max(counts, default=1) if isinstance(counts, list) else counts
    ranks = {found[1] for found in map(_PARTITION.search, names) if found}
    if len(ranks) < count:
        raise InvalidInput(
            f"{file.parent} has the optimizer state of {len(ranks)} of {count} ranks; wait until "
            "the job has written it, or gather the files of all nodes in one folder"
        )
