"""The state that an optimizer keeps for one parameter: its shapes, its devices and its dtypes."""

from collections.abc import Collection
from math import prod
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from treevault.adapters.torch.dtensor import is_dtensor_class
from treevault.adapters.torch.memory import DTYPES, NAMES
from treevault.adapters.torch.subclasses import flattens_itself
from treevault.objects.markers import AsSaved
from treevault_schemas.tree.arrays import Form

_ELEMENTWISE = {
    "acc_delta",
    "ax",
    "exp_avg",
    "exp_avg_sq",
    "exp_inf",
    "grad_avg",
    "max_exp_avg_sq",
    "momentum_buffer",
    "prev",
    "square_avg",
    "step_size",
    "sum",
}
"""The state of torch's optimizers that has exactly its parameter's shape."""
_MAIN_ENTRY = {
    "adadelta": "acc_delta",
    "adagrad": "sum",
    "adam": "exp_avg_sq",
    "adamax": "exp_inf",
    "adamw": "exp_avg_sq",
    "asgd": "ax",
    "nadam": "mu_product",
    "radam": "exp_avg_sq",
    "rmsprop": "square_avg",
    "rprop": "prev",
    "sgd": "momentum_buffer",
}
"""For each module of `torch.optim`, an entry that its optimizer has kept in every version."""


def is_torchs_own(optimizer: Any) -> bool:
    return bool(type(optimizer).step.__module__.startswith("torch.optim."))


def lacking_entry(saved: Collection[Any], optimizer: Any) -> str | None:
    """Name an entry that the optimizer needs, if a parameter's saved state is another kind's."""
    needed = _MAIN_ENTRY.get(type(optimizer).step.__module__.removeprefix("torch.optim."))
    is_foreign = needed not in saved and any(key in saved for key in _MAIN_ENTRY.values())
    return needed if is_foreign and is_torchs_own(optimizer) else None


def entry_template(form: Form | None, held: Any, parameter: torch.Tensor) -> Any:
    """Make the template for one saved entry, such as `exp_avg`. `held` is its present value."""
    if form is None or form.framework == "bytes":
        return AsSaved(otherwise=held)
    if isinstance(held, torch.Tensor) and (held.shape, NAMES.get(held.dtype)) == (
        form.shape,
        form.dtype,
    ):
        return held
    if is_lazy(parameter) or not form.shape or form.shape != parameter.shape:
        return AsSaved(beside=torch.empty(0, device="cpu"))
    if flattens_itself(type(parameter)) and not is_dtensor_class(type(parameter)):
        return AsSaved(beside=torch.empty(0, device=parameter.device))
    return AsSaved(beside=parameter.detach())


def transform_target(form: Form, held: Any, parameter: torch.Tensor) -> torch.Tensor:
    """Make the array that `transform=` is asked to fill for one entry. A new optimizer has none."""
    if isinstance(held, torch.Tensor) and NAMES.get(held.dtype) == form.dtype:
        return held
    return torch.zeros_like(parameter.detach(), dtype=DTYPES.get(form.dtype))


def fits(key: Any, form: Form, is_zero: bool, parameter: torch.Tensor, optimizer: Any) -> bool:
    if is_lazy(parameter):
        return not is_zero
    if is_zero and prod(form.shape) > parameter.numel():  # Nothing stored bounds its size.
        return False
    # Another library's optimizer may keep any shape under any name, such as a low-rank `exp_avg`.
    if not is_torchs_own(optimizer):
        return True
    if key in _ELEMENTWISE:
        return form.shape == parameter.shape
    # L-BFGS keeps one flat vector for all parameters; factored state keeps some of the axes.
    if isinstance(optimizer, torch.optim.LBFGS) or len(form.shape) != parameter.ndim:
        return True
    return set(form.shape) <= {1, *parameter.shape}


def dtype_to_record(entries: Any, parameter: torch.Tensor, optimizer: Any) -> str | None:
    """Return the parameter's dtype, unless a load can tell that dtype from the state itself."""
    if not entries or _implied_dtype(entries, optimizer) == parameter.dtype:
        return None
    return NAMES.get(parameter.dtype) if _floating(entries) else None


def undo_conversions(
    optimizer: Any, parameter: torch.Tensor, loaded: Any, held: Any, recorded: Any, cast: bool
) -> None:
    """Undo where `load_state_dict` went too far in giving all state its parameter's dtype and
    device: it rounds the float32 moments of a bfloat16 model, and moves offloaded ones to the GPU.

    `loaded` is what it was given, `held` the state before, and `recorded` the name of the dtype
    that the parameter was saved with, if the checkpoint has it.
    """
    then = DTYPES.get(recorded) if type(recorded) is str else _implied_dtype(loaded, optimizer)

    def keeps_dtype(saved: torch.Tensor) -> bool:
        if not saved.is_floating_point():
            return True
        if then is None or (cast and saved.dtype.itemsize > then.itemsize):
            return not cast
        # State that had its parameter's dtype follows the parameter to another precision.
        return then == parameter.dtype or (saved.dtype != then and saved.ndim > 0)

    def undo(state: Any, given: Any, before: Any) -> None:
        if type(state) is not type(given) or type(state) not in (dict, list):
            return
        is_dict = type(state) is dict
        for key in state.keys() & given.keys() if is_dict else range(min(len(state), len(given))):
            now, saved = state[key], given[key]
            if not (isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor)):
                undo(now, saved, {})
            elif now.dtype == parameter.dtype and now.shape == saved.shape and key != "step":
                device = saved.device if saved is before.get(key) else now.device
                state[key] = (saved if keeps_dtype(saved) else now).to(device)

    undo(optimizer.state.get(parameter), loaded, held)


def _floating(entries: Any) -> list[torch.Tensor]:
    values = entries.items() if isinstance(entries, dict) else ()
    tensors = (value for key, value in values if key != "step" and isinstance(value, torch.Tensor))
    return [tensor for tensor in tensors if tensor.is_floating_point()]


def _implied_dtype(entries: Any, optimizer: Any) -> torch.dtype | None:
    """Return the dtype of the parameter that this state was made for, if the state shows it.
    torch's own optimizers make all their state but some scalars in the parameter's dtype."""
    tensors = _floating(entries)
    dtypes = {tensor.dtype for tensor in [t for t in tensors if t.ndim] or tensors}
    return dtypes.pop() if len(dtypes) == 1 and is_torchs_own(optimizer) else None
