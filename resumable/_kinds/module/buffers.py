"""Buffers that take the saved shape or dtype, and the non-persistent ones that format version 1 stores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..._compat.modules import buffers_of, non_persistent_names
from ..._format.lazy import LazyTensor, realize
from ..._format.snapshot import SavedModule
from ..._graph.contents import fingerprints
from ..._graph.wrappers import clean_parameters, submodules
from ..._plan.names import dotted
from ..._plan.plan import Plan, Step
from ..aliases import has_memory, storage_of
from ..inplace import copy_into
from ..parameters import live_shape


class Buffers:
    """Those of one module as they are now, by name. An unset one is None."""

    def __init__(self, root: nn.Module) -> None:
        self.root, self.modules = root, {name: module for name, _, module in submodules(root)}
        self.persistent: dict[str, Tensor | None] = {}
        self.others: dict[str, Tensor | None] = {}
        for name, module in self.modules.items():
            for key, buffer in buffers_of(module).items():
                (self.others if key in non_persistent_names(module) else self.persistent)[dotted(name, key)] = buffer

    def owner(self, name: str) -> nn.Module | None:
        return self.modules.get(name.rpartition(".")[0])

    def has_room_for(self, name: str) -> bool:
        """Whether a buffer of this name could be registered."""
        owner = self.owner(name)
        return owner is not None and getattr(owner, name.rpartition(".")[2], None) is None

    def has_room_for_attribute(self, name: str) -> bool:
        owner, key = self.owner(name), name.rpartition(".")[2]
        return owner is not None and (key in vars(owner) or not hasattr(owner, key))

    def unset(self, saved: SavedModule) -> set[str]:
        """The persistent ones that training makes, fills, empties or gives another shape, and so take any shape."""
        emptied = {name for name, value in saved.weights.items() if 0 in getattr(value, "shape", ())}
        empty = {name for name, buffer in self.persistent.items() if buffer is None or 0 in (live_shape(buffer) or ())}
        grown = {name for name in saved.grown if name in self.persistent or self.has_room_for(name)}
        return {*grown, *empty, *emptied.intersection(self.persistent)}

    def retyped(self, weights: Mapping[str, object], saved: Mapping[str, object]) -> set[str]:
        """The persistent ones that were saved in another dtype. A norm's statistics get there only by a cast."""
        return {
            name
            for name, buffer in self.persistent.items()
            if buffer is not None and isinstance(value := saved.get(name), LazyTensor) and value.dtype != buffer.dtype
            if weights.get(name) is buffer
            and has_memory(buffer)
            and not hasattr(self.owner(name), "track_running_stats")
        }

    def put(self, name: str, saved: Any, *, keep_dtype: bool = False, persistent: bool = True) -> None:
        """Give a buffer the saved shape, dtype and values. One that exists keeps its identity."""
        module, key = self.modules[name.rpartition(".")[0]], name.rpartition(".")[2]
        buffer = buffers_of(module).get(key)
        if buffer is None or saved is None:
            vars(module).pop(key, None)  # A plain None may have kept its place.
            module.register_buffer(key, self._realized(module, saved), persistent)
        elif (buffer.shape, buffer.dtype) == (saved.shape, saved.dtype):
            copy_into([(saved, buffer)])
        else:
            buffer.data = realize(saved).to(buffer.device, buffer.dtype if keep_dtype else saved.dtype)

    def put_apart(self, name: str, saved: Any) -> None:
        """Make a non-persistent buffer a new tensor, and leave the old one to whatever else holds it."""
        self.put(name, None, persistent=False)
        self.put(name, saved, persistent=False)

    def put_attribute(self, name: str, saved: Any) -> None:
        module = self.modules[name.rpartition(".")[0]]
        setattr(module, name.rpartition(".")[2], self._realized(module, saved))

    def _realized(self, module: nn.Module, saved: Any) -> Any:
        """A tensor goes where the module's others are."""
        value = realize(saved)
        neighbour = next(chain(module.parameters(), module.buffers(), self.root.parameters()), None)
        return value.to(neighbour.device) if isinstance(value, Tensor) and neighbour is not None else value


def plan_non_persistent(
    plan: Plan, entry: str, buffers: Buffers, saved: Mapping[str, Any], weights: Mapping[str, Any], *, keep_dtype: bool
) -> None:
    """`saved` are those that had changed, and the attributes beside them, by live name. So are the `weights`."""
    live = {**dict(clean_parameters(buffers.root)), **buffers.persistent, **buffers.others} if saved else {}

    def has_parted(name: str) -> bool:
        """Whether the code builds it as one tensor with another, and training had replaced it."""
        twins = (other for other, tensor in live.items() if tensor is not None and tensor is buffers.others.get(name))
        return any(saved.get(other, weights.get(other)) is not saved[name] for other in twins)

    for name, value in saved.items():
        if isinstance(value, list):
            if buffers.has_room_for_attribute(name):
                plan.steps.append(Step(entry, partial(buffers.put_attribute, name, value[0])))
        elif has_parted(name):
            plan.steps.append(Step(entry, partial(buffers.put_apart, name, value)))
        elif name in buffers.others or buffers.has_room_for(name):
            put = partial(buffers.put, name, value, keep_dtype=keep_dtype, persistent=False)
            plan.steps.append(Step(entry, put))
        elif value is not None:
            plan.note("unexpected", entry, name, "a non-persistent buffer that is not here; dropped", warn=True)


def compare_constants(
    plan: Plan, entry: str, buffers: Buffers, saved: Mapping[str, str], restored: Callable[[], Iterable[object]]
) -> None:
    """`saved` are the fingerprints of the non-persistent buffers that were not stored, by live name.

    One that shares memory with something `restored` comes back with that.
    """
    live = fingerprints({name: buffers.others.get(name) for name in saved})
    differing = [name for name, text in live.items() if text != saved[name]]
    shared = set(map(storage_of, restored())) if differing else set()
    for name in differing:
        if storage_of(buffers.others[name]) not in shared:
            detail = "is not persistent, and differs from when it was saved; build it as before, or make it persistent"
            plan.note("unsaved", entry, name, detail, warn=True)
