"""Optimizer state for a parameter that has changed its shape.

In new slots, factored moments and Adagrad's sum are treated as second moments. Rprop's step size starts at the rate,
and ASGD's average at the initial weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._format.lazy import ComputedTensor, LazyTensor
from ..._format.tensors import copy_overlap

# One number for the whole parameter, even where the parameter is itself a scalar.
SCALARS = frozenset({"step", "mu_product", "eta", "mu"})
_FIRST_MOMENTS = frozenset({"exp_avg", "momentum_buffer", "momentum", "grad_avg", "prev", "velocity"})
_SECOND_MOMENTS = frozenset(
    {"exp_avg_sq", "max_exp_avg_sq", "exp_avg_var", "exp_inf", "square_avg", "acc_delta", "sum", "variance"}
)
_FACTORS: dict[str, Callable[[tuple[int, ...]], tuple[int, ...]]] = {
    "row_var": lambda shape: (*shape[:-1], 1),
    "col_var": lambda shape: (*shape[:-2], 1, *shape[-1:]),
    "exp_avg_sq_row": lambda shape: shape[:-1],
    "exp_avg_sq_col": lambda shape: (*shape[:-2], *shape[-1:]),
}
_KNOWN = _FIRST_MOMENTS | _SECOND_MOMENTS | {"step_size", "ax", *_FACTORS}


def expected_shape(key: object, parameter: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that state of this name has for a parameter of this shape; None if its meaning is unknown."""
    if key not in _KNOWN:
        return None
    return _FACTORS[key](tuple(parameter)) if key in _FACTORS else tuple(parameter)


def is_scalar(value: object) -> bool:
    if isinstance(value, LazyTensor):
        return not value.shape
    return value is None or isinstance(value, (bool, int, float, str))


def starting_value(key: str, kept: Tensor, settings: Mapping[str, Any]) -> Tensor | float:
    """What new slots of this state start from."""
    if key == "step_size":  # Rprop's.
        return float(settings["lr"])
    # Zero under an old step count would make Adam's first updates several times the rate.
    if (key in _SECOND_MOMENTS or key in _FACTORS) and kept.numel():
        return kept.mean() if kept.dtype.itemsize >= 4 else kept.float().mean()
    return 0.0


def resize_state(
    state: Mapping[Any, Any], old: Sequence[int], new: Sequence[int], settings: Mapping[str, Any], weight: LazyTensor
) -> dict[Any, Any] | str:
    """The state for the new shape, or the name of a value whose meaning is unknown. `weight` is the resized weight."""

    def resized(key: str, value: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
        def compute() -> Tensor:
            kept = value.read()[tuple(map(slice, shape))]
            result = torch.empty(shape, dtype=value.dtype, device="cpu")
            if key == "ax":  # ASGD's average of the weights.
                result.copy_(weight.read())
            else:
                result.fill_(starting_value(key, kept, settings))
            copy_overlap(result, kept)
            return result

        return ComputedTensor(shape, value.dtype, compute)

    result = dict(state)
    for key, value in state.items():
        if is_scalar(value):
            continue
        shape = expected_shape(key, new)
        fits = isinstance(value, LazyTensor) and value.shape == expected_shape(key, old)
        if shape is None or not fits or not (value.dtype.is_floating_point or value.dtype.is_complex):
            return str(key)
        result[key] = resized(key, value, shape)
    return result
