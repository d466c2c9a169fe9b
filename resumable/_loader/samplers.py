"""A loader's samplers, and what they remember.

A sampler's own `state_dict` is no help: it holds a position, which prefetching has moved past the training loop's.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from .._compat.loaders import is_instance
from .._format.tree import children
from .._generators import is_generator
from .memory import Memory

_DATA = ("dataset", "data_source")


def samplers(dataloader: DataLoader[Any]) -> dict[str, Any]:
    """The loader's sampler and those that it draws from, outermost first, by dotted path."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    queue = deque([("sampler", dataloader.sampler if dataloader.batch_sampler is None else dataloader.batch_sampler)])
    while queue:
        path, sampler = queue.popleft()
        if id(sampler) in seen:
            continue
        seen.add(id(sampler))
        found[path] = sampler
        for name, value in _attributes(sampler, dataloader):
            if is_sampler(value):
                queue.append((f"{path}.{name}", value))
            elif type(value) in (list, tuple, dict) and value and is_sampler(next(_items(value))[1]):
                queue.extend((f"{path}.{name}.{key}", item) for key, item in _items(value))
    return found


def generators(dataloader: DataLoader[Any]) -> dict[str, Any]:
    """The generators that the loader and its samplers were given, by dotted path."""
    held = {"generator": dataloader.generator}
    for path, sampler in samplers(dataloader).items():
        for name, value in _attributes(sampler, dataloader):
            held[f"{path}.{name}"] = value
            if isinstance(value, (list, tuple, dict)) and is_generator(next(_items(value), (None, None))[1]):
                held.update((f"{path}.{name}.{key}", item) for key, item in _items(value))
    return {path: value for path, value in held.items() if is_generator(value)}


def _items(container: Any) -> Iterator[tuple[Any, Any]]:
    return children(container) or iter(())


def _attributes(sampler: Any, dataloader: DataLoader[Any]) -> Iterator[tuple[str, Any]]:
    for name, value in list(getattr(sampler, "__dict__", {}).items()):
        if name not in _DATA and value is not dataloader.dataset:
            yield name, value


def is_sampler(value: Any) -> bool:
    duck = hasattr(type(value), "__iter__") and hasattr(value, "__dict__") and not hasattr(type(value), "__getitem__")
    return isinstance(value, Sampler) or (duck and not isinstance(value, Dataset))


def is_seedable(sampler: object) -> bool:
    return is_instance(sampler, "accelerate.data_loader", "SeedableRandomSampler")


class SamplerMemory(Memory):
    def __init__(self, dataloader: DataLoader[Any]) -> None:
        self._dataloader = dataloader
        super().__init__()
        # accelerate's sampler takes its seed from the process, so that is not the code's to decide.
        for path, sampler in self.owners().items():
            if is_seedable(sampler):
                self._built.pop(f"{path}.initial_seed", None)

    def owners(self) -> dict[str, Any]:
        return samplers(self._dataloader)

    def attributes(self, owner: object) -> Iterator[tuple[str, Any]]:
        return _attributes(owner, self._dataloader)

    def generators(self) -> dict[str, Any]:
        return generators(self._dataloader)
