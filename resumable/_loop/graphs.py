"""Autograd graphs that outlive an iteration, as an episode's log-probabilities do. No checkpoint can hold one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from .._compat.modules import has_freed_its_tensors, write_count
from .._graph.forms import ATOMS, Holder, ModuleForm, form_of

_MOST_OBJECTS, _NEWEST_ITEMS, _MOST_NODES = 1000, 16, 100
_MOST_WAITS = 10_000  # In steps. An episode is shorter.


class Graphs:
    """Of one `for` statement. A save waits for the backward pass, unless the script has shown that none comes."""

    def __init__(self) -> None:
        self._are_dropped = False
        self._awaited: _Awaited | None = None

    def awaits_backward(self, values: Mapping[str, Any]) -> bool:
        awaited = self._awaited
        if awaited is not None and (awaited.has_seen_training() or awaited.waits > _MOST_WAITS):
            self._are_dropped, awaited = _is_unused(awaited.graph), None
        graphs = () if self._are_dropped else (tensor.grad_fn for tensor in _tensors(values))
        graph = next(filter(_is_unused, graphs), None)
        self._awaited = None if graph is None else awaited or _Awaited(graph)
        if self._awaited is not None:
            self._awaited.waits += 1
        return graph is not None


class _Awaited:
    def __init__(self, graph: Any) -> None:
        self.graph, self.waits = graph, 0
        weights = (node.variable for node in _nodes(graph) if hasattr(node, "variable"))
        self._before = [(weight, weight.grad, _writes(weight)) for weight in weights]

    def has_seen_training(self) -> bool:
        """Whether a backward pass or an optimizer has touched its weights since."""
        return any(weight.grad is not grad or _writes(weight) != writes for weight, grad, writes in self._before)


def _writes(weight: Tensor) -> list[int]:
    return [write_count(tensor) for tensor in (weight, weight.grad) if tensor is not None]


def _nodes(root: Any) -> Iterator[Any]:
    nodes = [root]
    for node in islice(nodes, _MOST_NODES):
        yield node
        nodes += (before for before, _ in node.next_functions if before is not None)


def _is_unused(graph: Any) -> bool:
    """Whether this is a graph that no backward pass has gone through."""
    return graph is not None and not any(map(has_freed_its_tensors, _nodes(graph)))


def _tensors(values: Mapping[str, Any]) -> Iterator[Tensor]:
    pending, seen = list(values.values()), set()
    for value in islice(pending, _MOST_OBJECTS):
        form = form_of(value)
        if id(value) in seen or not isinstance(form, Holder):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple, deque, dict)):
            newest = islice(reversed(value.values() if isinstance(value, dict) else value), _NEWEST_ITEMS)
            pending += (item for item in newest if type(item) not in ATOMS)
        elif type(form) is ModuleForm:  # A tensor that a layer holds directly is what its last forward pass computed.
            pending += (item for item in vars(value).values() if type(item) in (list, deque) and item)
        elif form.is_data:
            pending += (item for item in form.attributes(value).values() if type(item) not in ATOMS)
