"""The way back from the user's load code. It avoids that code, since it is taken when the code has raised."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from .._format.tensors import is_sharded
from .._format.tree import identical
from .._generators import get_state, is_generator, set_state

WayBack = Callable[[], None]


def refill(container: Any, content: Any) -> None:
    """Give a dict, list, deque or set another content, in place."""
    container.clear()
    if type(container) is dict or isinstance(container, set):
        container.update(content)
    elif isinstance(container, dict):
        for key, item in content.items():  # A subclass's update() may do more, as a Counter's adds.
            container[key] = item
    else:
        container.extend(content)


def back_up(objects: Iterable[object], tensors: Iterable[object] = ()) -> WayBack:
    """Of these objects' attributes, of the dicts, lists and generators among those, and of these tensors' values."""
    tables = [item if isinstance(item, dict) else getattr(item, "__dict__", {}) for item in objects]
    containers = [(c, c.copy()) for table in tables for c in (table, *table.values()) if isinstance(c, (dict, list))]
    generators = [(item, get_state(item)) for table in tables for item in table.values() if is_generator(item)]
    values = [
        (tensor, tensor.data, tensor.detach().to(_backup_device(tensor), copy=True))
        for tensor in tensors
        if isinstance(tensor, Tensor) and not is_lazy(tensor)
    ]

    def restore() -> None:
        for container, content in containers:
            refill(container, content)
        for generator, state in generators:
            set_state(generator, state)
        for tensor, data, value in values:
            tensor.data = data
            if not identical(data, value):
                data.copy_(value)

    return restore


def _backup_device(tensor: Tensor) -> str:
    return str(tensor.device) if is_sharded(tensor) or tensor.is_meta else "cpu"
