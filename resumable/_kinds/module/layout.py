"""A live module as a load sees it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..._compat.modules import buffers_of, parameters_of
from ..._plan.names import dotted
from ..parameters import live_shape
from .buffers import Buffers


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
