"""A live module as a load sees it, with the buffers that take the saved shape or dtype."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..._compat.modules import buffers_of, non_persistent_names, parameters_of
from ..._format.lazy import LazyTensor, realize
from ..._format.snapshot import SavedModule
from ..._graph.wrappers import submodules
from ..._plan.names import dotted
from ..aliases import has_memory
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


class Layout:
    """All names are without wrappers' segments."""

    def __init__(self, entry: str, root: nn.Module, weights: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.entry, self.root, self.weights, self.metadata = entry, root, weights, metadata
        self.shapes = {name: live_shape(value) for name, value in weights.items()}
        self.buffers = Buffers(root)

    @cached_property
    def ties(self) -> list[list[str]]:
        names = defaultdict(list)
        for name, value in self.weights.items():
            if isinstance(value, Tensor):
                names[id(value)].append(name)
        return [tied for tied in names.values() if len(tied) > 1]

    def tensors(self, *, with_attributes: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Those that the submodules hold. A state dict may leave some out, and show others that it has computed."""
        for name, module in self.buffers.modules.items():
            for table in (parameters_of(module), buffers_of(module), vars(module) if with_attributes else {}):
                yield from ((dotted(name, key), value) for key, value in table.items() if isinstance(value, Tensor))
