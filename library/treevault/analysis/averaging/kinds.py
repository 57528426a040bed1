"""Which arrays an average takes the mean of, and which it takes from the last checkpoint."""

import math
import re

from treevault.adapters.casts import is_step_counter
from treevault.analysis.batches import is_inexact
from treevault_schemas.tree.arrays import Form

_GENERATOR_TYPES = re.compile(r"jax\.key|torch\.Generator|(numpy\.)?random\.\w+")
_GENERATOR_FORMS = {("uint8", (5056,)), ("uint32", (624,)), ("uint32", (2,))}
"""The states of torch's CPU generator and of a Mersenne Twister, and JAX's untyped key."""
_GENERATOR_PATH = re.compile(r"(?<![a-z])(p?rngs?|random)(?![a-z])|\['(cuda|keys?)'\](\[\d+\])?$")
_COUNTER_PATH = re.compile(r"(?<![a-z])(steps?|count|num_batches_tracked)('\])?$")
"""Names of integer counters that may have axes, as they do once `pmap` has replicated them."""
_TRAINING = re.compile(
    r"(?<![a-z])(lrs?|learning_rates?|weight_decay|wd|decay|momentums?|betas|beta[12]|warmup|clip"
    r"|optim(izer)?|schedulers?|milestones|batch_size|accum\w*|epochs?|steps?|iters?|patience|seed"
    r"|loss(es)?|acc|accuracy|metrics?|scores?|best|history|time|elapsed|augment\w*|smoothing"
    r"|log|logs|logging|wandb|eval|save|resume|run|\w*dir|devices?|gpus?|workers|local_rank)"
    r"(?![a-z]|_(scale|std|var|sigma|alpha|temp))",
    re.IGNORECASE,
)
_LAST_WORD = re.compile(r"\w+\W*$")


def is_generator(type_name: str) -> bool:
    return bool(_GENERATOR_TYPES.fullmatch(type_name))


def is_about_training(name: str) -> bool:
    """Whether a key or a path names a setting or a record of the training, and not of the model.

    >>> [is_about_training(name) for name in ("max_epochs", "['best_loss']", "['log_std']")]
    [True, True, False]
    """
    return bool(_TRAINING.search(name))


def comes_from_last(path: str, form: Form) -> bool:
    """Whether the array is a plain value, a counter or the state of a random generator.

    >>> comes_from_last("['opt']['state'][0]['step']", Form("float32", ()))
    True
    >>> comes_from_last("['fc.weight']", Form("int8", (8, 8)))
    False
    """
    if form.framework == "bytes":
        return True
    if form.scalar:  # NumPy's arithmetic turns a weight without axes into a scalar.
        return not is_inexact(form) or is_about_training(path)
    is_single = math.prod(form.shape) == 1
    if is_inexact(form):
        return is_step_counter(path, form)
    if form.dtype.startswith("uint") and (
        form[:2] in _GENERATOR_FORMS or _GENERATOR_PATH.search(path)
    ):
        return True
    if not form.dtype.startswith(("int", "uint", "bool")) or "zero_point" in path:
        return False
    return is_single or bool(_COUNTER_PATH.search(path))


def module_of(path: str) -> str:
    """Cut the last word off a path, which leaves what a weight and its scale have in common."""
    return _LAST_WORD.sub("", path)


def why_not_averaged(form: Form) -> str:
    if form.dtype.startswith("V"):
        return (
            f"it differs, and holds raw bytes ({form.dtype}), as NumPy writes bfloat16 to an npz; "
            "load it, view it as its real dtype and save it again"
        )
    return f"it differs, and {form.dtype} cannot be averaged"
