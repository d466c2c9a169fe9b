"""Telling weights, optimizers and schedulers by their form, in data that another tool wrote."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor

from .._compat.modules import VERSIONS, versions_of
from .._format.lazy import LazyTensor
from .._format.tree import Record, children, is_flat, map_children

TENSORS = (LazyTensor, Tensor, np.ndarray)
SUBCLASS = "__tensor_subclass__"  # Marks the record of a tensor that only its own class can put together.
STEP_NAMES = ("step", "global_step", "global_steps")  # The likeliest first.
_MAX_DEPTH = 4
_MAX_ITEMS = 1000  # A longer container is a log or a vocabulary.
_GENERATORS = {"cpu": "torch", "torch_manual_seed": "torch", "random_state": "python", "numpy_random_seed": "numpy"}
_ACCELERATORS = ("cuda", "xpu", "mps")

Path = tuple[Any, ...]


def is_optimizer(value: Any) -> bool:
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return isinstance(groups, list) and all(isinstance(group, dict) and "params" in group for group in groups)


def is_scheduler(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return "_schedulers" in value or ("last_epoch" in value and not value.keys().isdisjoint({"base_lrs", "patience"}))


def _is_subclass(value: Any) -> bool:
    return type(value) is Record and SUBCLASS in value


def is_tensor(value: Any) -> bool:
    return isinstance(value, TENSORS) or _is_subclass(value)


def is_tensor_dict(value: Any) -> bool:
    """Whether this could be a module's state dict, in which a few values may be extra state."""
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        return False
    if _has_versions(value):
        return True
    if value and all(is_tensor(item) and not isinstance(item, np.ndarray) for item in value.values()):
        return True
    return 2 * sum(is_tensor(item) and _is_weight_name(key) for key, item in value.items()) > len(value)


def _has_versions(value: dict[str, Any]) -> bool:
    """Torch gives them to each state dict. A pickled object's field of that name is something else."""
    return versions_of(value) is not None and VERSIONS not in value


def _is_weight_name(key: str) -> bool:
    return "." in key or key.startswith(("weight", "bias"))


def is_weights(value: Any) -> bool:
    """Whether this surely is a state dict, and not just a dict of scores or of other tensors."""
    if not is_tensor_dict(value):
        return False
    not_scalars = (key for key, item in value.items() if _is_subclass(item) or bool(getattr(item, "shape", None)))
    return _has_versions(value) or any(map(_is_weight_name, not_scalars))


def is_scaler(value: Any) -> bool:
    return isinstance(value, dict) and "_growth_tracker" in value


def is_history(value: Any, *, or_number: bool) -> bool:
    if isinstance(value, (LazyTensor, np.ndarray)):
        return or_number or bool(value.shape)
    return isinstance(value, (list, tuple, deque)) or (or_number and isinstance(value, (int, float, np.number)))


def kind_of(value: Any) -> str:
    """As in `Saved.kind`."""
    if is_optimizer(value):
        return "optimizer"
    return "scheduler" if is_scheduler(value) else "module" if is_weights(value) else "value"


def places(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """The value and what is nested in it, down to weights, optimizers and schedulers but not into them."""
    yield path, value
    if len(path) >= _MAX_DEPTH or kind_of(value) != "value" or (isinstance(value, (list, tuple)) and is_flat(value)):
        return
    if isinstance(value, Sized) and children(value) is not None and len(value) > _MAX_ITEMS:
        return
    for key, item in children(value) or ():
        yield from places(item, (*path, key))


def unlinked(value: Any) -> Any:
    """A scheduler without its optimizer and its functions, which a pickled one has and old state dicts had."""
    if kind_of(value) != "scheduler":
        return value

    def plain(item: Any) -> Any:
        if isinstance(item, list):
            return map_children(item, lambda _, inner: plain(inner))
        if type(item) is Record and kind_of(item) == "value":
            return {key: field for key, field in item.items() if key != "args"} or None
        return unlinked(item)

    code = ("optimizer", "anneal_func", "is_better", "scale_fn", "_scale_fn_ref")
    return {key: plain(item) for key, item in value.items() if key not in code}


def generator_states(value: Any, rank: int = 0) -> dict[str, Any]:
    """The fields of a `SavedRandom`, from a dict of states under the names that people and tools give them."""
    states: dict[str, Any] = {}
    for key, state in value.items() if isinstance(value, dict) else ():
        name = _GENERATORS.get(key) or str(key).removeprefix("torch_").removesuffix("_manual_seed")
        if name in ("torch", "python", "numpy") or (name in _ACCELERATORS and isinstance(state, dict)):
            states[name] = state
        elif name in _ACCELERATORS and isinstance(state, (list, tuple)) and state:  # One for each device.
            states[name] = {**dict(enumerate(state)), "current": rank % len(state)}
        elif name in _ACCELERATORS and isinstance(state, TENSORS):
            states[name] = {0: state, "current": 0}
    return states


def holds_only_generators(value: Any) -> bool:
    """None and an empty list stand for the generators of an accelerator that was not there."""
    given = [item for _, item in children(value) or () if item is not None and (not isinstance(item, list) or item)]
    return 0 < len(generator_states(value)) == len(given)


def spell(path: Path) -> str:
    return "/".join(map(str, path))
