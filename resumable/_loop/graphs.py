"""Autograd graphs that outlive an iteration, as an episode's log-probabilities do. No checkpoint can hold one."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from torch import Tensor

from .._compat.modules import has_freed_its_tensors
from .._graph.forms import ATOMS, Holder, ModuleForm, form_of

_MOST_OBJECTS, _NEWEST_ITEMS, _MOST_NODES = 1000, 16, 100


class Graphs:
    """Of one `for` statement. A save waits for the backward pass, unless the script has shown that none comes."""

    def __init__(self) -> None:
        self._are_dropped = False
        self._awaited: tuple[Any, object] | None = None  # A graph, and the weights' counts when it was first seen.

    def awaits_backward(self, values: Mapping[str, Any], weights: object) -> bool:
        """`weights` differs after each optimizer step, and is None if nothing trains."""
        if self._awaited is not None and self._awaited[1] != weights:
            self._are_dropped, self._awaited = _is_unused(self._awaited[0]), None
        if self._are_dropped or weights is None:
            return False
        graph = next((tensor.grad_fn for tensor in _tensors(values) if _is_unused(tensor.grad_fn)), None)
        self._awaited = None if graph is None else self._awaited or (graph, weights)
        return graph is not None


def _is_unused(root: Any) -> bool:
    """Whether this is a graph that no backward pass has gone through."""
    nodes = [] if root is None else [root]
    for node in islice(nodes, _MOST_NODES):
        if has_freed_its_tensors(node):
            return False
        nodes += (before for before, _ in node.next_functions if before is not None)
    return root is not None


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
