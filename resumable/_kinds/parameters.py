"""The names of live parameters, also where an optimizer sees only a flat buffer that they are views of."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from .._compat.modules import storage_id
from .aliases import has_memory


class Slot(NamedTuple):
    """A named parameter, and the tensor through which an optimizer trains it: itself, or a fused buffer."""

    name: str
    tensor: Tensor
    owner: Tensor

    def view(self, like_owner: Tensor) -> Tensor:
        """This parameter's part of a contiguous tensor that has the fused buffer's shape."""
        offset = self.tensor.storage_offset() - self.owner.storage_offset() + like_owner.storage_offset()
        return like_owner.detach().as_strided(self.tensor.shape, self.tensor.stride(), offset)


def live_shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) and not is_lazy(value) else None


class Parameters:
    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self.by_name = dict(named)
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, tensor in self.by_name.items():
            self._names[id(tensor)].append(name)

    def names(self, tensor: Tensor) -> list[str]:
        """All full names of a tensor, the one that it is saved under first."""
        return self._names.get(id(tensor), [])

    def primary(self, name: str) -> str:
        return self.names(self.by_name[name])[0] if name in self.by_name else name

    def slots(self, optimized: Tensor) -> list[Slot]:
        """The named parameters that a tensor in an optimizer stands for. Empty if no entry owns it."""
        if names := self.names(optimized):
            return [Slot(names[0], optimized, optimized)]
        if not has_memory(optimized) or not optimized.is_contiguous():
            return []
        start = optimized.storage_offset()
        inside = [
            Slot(name, tensor, optimized)
            for name, tensor in self._by_storage.get(_storage(optimized), [])
            if start <= tensor.storage_offset() <= start + optimized.numel() - tensor.numel()
        ]
        return sorted(inside, key=lambda slot: slot.tensor.storage_offset())

    @cached_property
    def _by_storage(self) -> dict[object, list[tuple[str, Tensor]]]:
        found = defaultdict(list)
        for name, tensor in self.by_name.items():
            if has_memory(tensor) and tensor.numel() and self.names(tensor)[0] == name:
                found[_storage(tensor)].append((name, tensor))
        return found


def _storage(tensor: Tensor) -> object:
    return storage_id(tensor.untyped_storage()), tensor.dtype
