"""State in plain attributes, which no state dict holds."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from logging import Logger
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from .._compat.modules import forward_pre_hooks, pruned_name
from .._compat.optimizers import TRANSIENT
from .._format.tree import children, containers_and_leaves, identical, is_bulk, is_flat, leaves
from .._generators import get_state, global_generators, is_generator
from .._graph.wrappers import submodules
from .._kinds import Entry, Live
from .._kinds.aliases import place_of
from .._kinds.base import from_torch
from .._kinds.module.entry import ModuleEntry
from .._kinds.optimizer.entry import OptimizerEntry
from .._kinds.scheduler.entry import SchedulerEntry
from .._kinds.values.objects import StatefulEntry
from .._loader import ResumableLoader
from .._plan.names import dotted
from .finding import Finding

_MAX_DEPTH = 8
_NOT_STATE = TRANSIENT | {"state", "param_groups"}
_OPAQUE = (Tensor, nn.Module, type, ModuleType, Logger, Dataset, DataLoader, ResumableLoader)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_METRIC_CACHES = ("_defaults", "_computed", "_forward_cache", "_cache")  # torchmetrics'.


class Attribute(NamedTuple):
    """A value that is reached from a plain attribute, through any containers, helper objects and closures."""

    owner: object
    key: str  # The owner's attribute.
    name: str  # The attribute's full name.
    path: tuple[Any, ...]  # From the attribute to the value.
    value: Any
    is_held_directly: bool  # Through containers alone.

    @property
    def full_name(self) -> str:
        return "/".join([self.name, *map(str, self.path)])


def plain_attributes(entry: Entry, live: Live) -> Iterator[Attribute]:
    """Those of every submodule of a module, or of an optimizer, a scheduler or an object. Other entries end the way."""
    seen = {id(other.value) for other in live.entries.values()} | {id(live.values), *map(id, global_generators())}
    owners: list[tuple[str, Any]] = []
    if isinstance(entry, ModuleEntry):
        owners = [(path, module) for path, _, module in submodules(entry.value)]
    elif isinstance(entry, (OptimizerEntry, SchedulerEntry, StatefulEntry)):
        owners = [("", entry.value)]
    for path, owner in owners:
        for key, value in getattr(owner, "__dict__", {}).items():
            if not _is_bookkeeping(owner, key):
                for found in _reach(value, (), seen, direct=True):
                    yield Attribute(owner, key, f"{entry.name}/{dotted(path, key)}", *found)


def _is_bookkeeping(owner: object, key: str) -> bool:
    if not isinstance(owner, nn.Module):
        return key in _NOT_STATE
    # The old weight_norm, spectral_norm and pruning recompute an attribute before each forward pass.
    hooks = (hook for hook in forward_pre_hooks(owner).values() if from_torch(hook))
    derived = any(key in (getattr(hook, "name", None), getattr(hook, pruned_name.name, None)) for hook in hooks)
    torchs_own = key.startswith("_") and (from_torch(type(owner)) or isinstance(owner, nn.RNNBase))
    metric_cache = key in _METRIC_CACHES and hasattr(owner, "persistent")
    is_ddp = isinstance(owner, nn.parallel.DistributedDataParallel)
    return (
        key in _MODULE_INTERNALS
        or derived
        or metric_cache
        or is_ddp
        or (torchs_own and not is_generator(vars(owner)[key]))
    )


def _reach(value: Any, path: tuple[Any, ...], seen: set[int], *, direct: bool) -> Iterator[tuple[Any, Any, bool]]:
    if id(value) in seen and not is_flat([value]):
        return
    inner = None if is_bulk(value) else children(value)
    parts = _parts(value) if inner is None else dict(inner)
    if not parts or len(path) >= _MAX_DEPTH:
        yield path, value, direct
        return
    seen.add(id(value))
    for key, item in parts.items():
        if is_flat([key]) and (inner is not None or key not in _NOT_STATE):
            yield from _reach(item, (*path, key), seen, direct=direct and inner is not None)


def _parts(value: Any) -> dict[Any, Any]:
    """What an object that is no container holds. Data pipelines have rules of their own."""
    if is_generator(value) or isinstance(value, _OPAQUE):
        return {}
    if isinstance(value, partial):
        return {"func": value.func, **dict(enumerate(value.args)), **value.keywords}
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return {"self": value.__self__}
    if isinstance(value, FunctionType):
        cells = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # Not assigned yet.
                cells[name] = cell.cell_contents
        return cells
    return dict(getattr(value, "__dict__", {}))


def unregistered_state(live: Live) -> Iterator[Finding]:
    modules = live.of(ModuleEntry)
    inside = {id(module) for entry in modules for module in entry.value.modules()}
    known = {place_of(t) for entry in modules for t in (*entry.value.parameters(), *entry.value.buffers())}
    known.update(map(place_of, live.parameters.by_name.values()))
    known.update(place_of(leaf) for entry in modules for _, leaf in leaves(entry.weights()[0]))  # Extra state.
    for entry in live.entries.values():
        attributes = list(plain_attributes(entry, live))
        saved = entry.stored_names(live) if isinstance(entry, ModuleEntry) else None
        strays = {
            found.name: found
            for found in attributes
            if saved is not None and found.is_held_directly and found.name.removeprefix(f"{entry.name}/") not in saved
            if _is_stray(found.value, known, inside)
        }
        yield from map(_stray_finding, strays.values())
        for found in attributes:
            if is_generator(found.value) and not is_saved_with(entry, found.value, live):
                detail = "is a random generator that is not saved; register it as an entry, as in noise=generator"
                yield Finding("unregistered-generator", found.full_name, detail)


def _is_stray(value: object, known: set[object], inside: set[int]) -> bool:
    if isinstance(value, nn.Module):
        return id(value) not in inside and bool(value.state_dict())
    return isinstance(value, Tensor) and value.is_leaf and place_of(value) not in known


def _stray_finding(found: Attribute) -> Finding:
    is_metric_state = hasattr(found.owner, "persistent") and found.key in getattr(found.owner, _METRIC_CACHES[0], ())
    cure = "the metric's persistent(True)" if is_metric_state else "register_buffer, a Parameter, or a ModuleList"
    detail = f"is a plain attribute, which saving, .to() and DataParallel all miss; use {cure}"
    return Finding("unregistered-tensor", found.name, detail)


def is_saved_with(entry: Entry, generator: object, live: Live) -> bool:
    """Whether the entry's own state dict holds the generator's state. One that cannot be asked is taken at its word."""
    if isinstance(entry, StatefulEntry) and not entry.can_be_asked:
        return True
    state = get_state(generator)
    own = entry.value.state_dict() if isinstance(entry, OptimizerEntry) else entry.capture(live).content
    return any(type(part) is type(state) and identical(part, state) for part in containers_and_leaves(own))
